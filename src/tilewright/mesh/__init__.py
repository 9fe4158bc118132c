"""Whole models on the mesh: operators own rectangles of cores, and those that are resident together are a pipeline."""

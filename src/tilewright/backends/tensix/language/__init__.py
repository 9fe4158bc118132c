"""Tile programs on Tensix: a reader, a compute and a writer kernel for each, on a rectangle of cores."""

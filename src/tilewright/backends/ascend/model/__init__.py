"""Whole models on Ascend, a kernel at a time."""

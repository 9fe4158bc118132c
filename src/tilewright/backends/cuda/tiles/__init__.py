"""Tile programs on NVIDIA GPUs: their threads, their price, and the CUDA C++ printed from their scheduled form."""

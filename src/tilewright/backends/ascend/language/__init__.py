"""Tile programs on Ascend: products on the cube cores, and all else on the vector cores."""

"""The ways to choose grids and to end epochs."""

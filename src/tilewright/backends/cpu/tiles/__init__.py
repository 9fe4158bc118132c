"""Tile programs on the CPU. A task takes one parallel iteration, and keeps its tiles in its thread's scratch."""

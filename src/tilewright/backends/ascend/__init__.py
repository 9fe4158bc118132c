"""Ascend: PTO's tiles and instructions, programs made of them, and the kernels that the planner writes."""

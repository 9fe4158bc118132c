"""Ascend: PTO's tiles and instructions, programs made of them, and the kernels that the planners write."""

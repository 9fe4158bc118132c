"""Matrix instructions as data: which thread holds which element."""

from tilewright.layout.core import Layout


def wgmma_accumulator(width: int) -> Layout:
    """(thread, value) to a column-major offset in the 64 × `width` result of one wgmma."""
    return Layout(((4, 8, 4), (2, 2, width // 8)), ((128, 1, 16), (64, 8, 512)))

"""Tile extents for machines whose kernels have their sizes compiled in."""

from collections.abc import Callable

from tilewright.ops.tensor import round_up
from tilewright.tile.passes.edges import TileExtents, divided_loops
from tilewright.tile.passes.ranges import integer_ranges
from tilewright.tile.program import LOOPS, TileProgram


def known_extents(program: TileProgram, multiple: Callable[[int], int]) -> TileExtents:
    """Each axis is rounded up to its `multiple`, or to the largest among axes of its name or extent.

    A loop that its tiles divide evenly needs no mask.
    """
    extents: dict[str | int, int] = {}
    for axis in {axis for node in program.nodes for axis in node.axes} | set(program.find(*LOOPS)):
        key, size = (-axis, -axis) if axis < 0 else (program[axis].text, program[axis].number)
        extents[key] = max(extents.get(key, 0), round_up(size, multiple(axis)))
    return TileExtents(extents, divided_loops(program, integer_ranges(program)))

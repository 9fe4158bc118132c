"""A microtile of one or two tile registers each way, for matmul, convolution, bytes and tile programs alike."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from tilewright.backends.cpu.amx.tiles import DEPTH, ROW_BYTES, SIDE, Tiles
from tilewright.backends.cpu.ir import Number, Value
from tilewright.backends.cpu.memory import Pointer

_FIRST_A, _FIRST_B = 4, 6  # registers, after those of the sums
_PANELS_TO_PREFETCH = 4

Prefetch = Callable[[Value, Value], None]  # runs at each step of each microtile, and is given its column and depth


class Rows(NamedTuple):
    start: Pointer
    pitch: Number

    def at(self, row: Number, column: Number) -> Pointer:
        return self.start + self.start.address.function.constant(row) * self.pitch + column


def microtile_side(extent: int) -> int:
    return SIDE if extent <= SIDE else 2 * SIDE


def packed_pairs(panel: Pointer, depth: Value) -> Callable[[int, Value], Rows]:
    """The tiles of b, where `pack_pairs` has left each SIDE columns at a whole number of steps' `depth`."""
    return lambda column, k: Rows(panel + depth * column + k * SIDE, DEPTH)


def multiply(
    tiles: Tiles,
    shape: tuple[int, int],
    a: Rows,
    b: Callable[[int, Value], Rows],
    depth: Value,
    sums: Rows,
    resumes: Value,
    prefetch: Callable[[Value], None] = lambda k: None,
) -> None:
    """Writes the `sums`, or adds to them if it `resumes`. `b` gives the tile at a column and a depth.

    Depth counts the elements of `a`, and is taken in whole steps of ROW_BYTES.
    """
    f, dtype = tiles.f, a.start.dtype
    corners = list(product(range(0, shape[0], SIDE), range(0, shape[1], SIDE)))
    for is_resumed in f.either(resumes):
        for register, corner in enumerate(corners):
            if is_resumed:
                tiles.load(register, sums.at(*corner), sums.pitch, is_reused=False)
            else:
                tiles.zero(register)
    with f.loop(0, depth, ROW_BYTES // dtype.itemsize) as k:
        for register, (row, column) in enumerate(corners):
            a_register, b_register = _FIRST_A + row // SIDE, _FIRST_B + column // SIDE
            if column == 0:
                tiles.load(a_register, a.at(row, k), a.pitch)
            if row == 0:
                tiles.load(b_register, *b(column, k), is_reused=False)
            tiles.multiply(register, a_register, b_register, dtype)
        prefetch(k)
    for register, corner in enumerate(corners):
        tiles.store(register, sums.at(*corner), sums.pitch)


def strip_prefetcher(upcoming: Rows, exists: Value, shape: tuple[int, int], width: Value) -> Prefetch:
    """Each panel asks for a few rows of the next strip of a. With few panels, the hardware alone does better."""
    (mr, nr), f = shape, width.function
    panels = width.blocks_of(nr)
    rows = (exists & (panels >= _PANELS_TO_PREFETCH)).select(f.constant(mr).blocks_of(panels.at_least(1)), 0)

    def prefetch(j: Value, k: Value) -> None:
        first = j // nr * rows
        with f.loop(first, (first + rows).at_most(mr)) as row:
            upcoming.at(row, k).prefetch(level=2)

    return prefetch

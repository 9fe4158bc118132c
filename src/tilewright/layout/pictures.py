"""Layouts, TiledMMAs and TiledCopies as grids of cells."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tilewright.errors import InputError
from tilewright.layout.algebra import size
from tilewright.layout.core import Layout, notebook_svg
from tilewright.layout.grids import GREY, PALETTE, Cell, Diagram, Grid, to_svg
from tilewright.layout.mma import AXES, MAX_VALUES, OPERAND_AXES, TiledMMA
from tilewright.layout.swizzle import SwizzledLayout
from tilewright.layout.tiled_copy import TiledCopy

MAX_SIDE, MAX_CELLS = 256, 16384


def _check_readable(what: str, rows: int, columns: int) -> None:
    if not 0 < rows * columns <= MAX_CELLS or max(rows, columns) > MAX_SIDE:
        raise InputError(
            f"a picture of {what} would have {rows} × {columns} cells; one that can be read has 1 to {MAX_SIDE} on "
            f"a side and at most {MAX_CELLS} in all, so draw one tile or a slice"
        )


def layout_figures(layout: Layout | SwizzledLayout) -> list[Diagram]:
    """The first mode runs down and the others across; a lone mode runs across."""
    shape = Layout(layout.shape)
    height = size(shape[0]) if len(shape.modes) > 1 else 1
    _check_readable(str(layout), height, size(shape) // max(height, 1))
    # Under a swizzle, a colour follows the pieces that it moves.
    piece = layout.swizzle.base if isinstance(layout, SwizzledLayout) else 0
    cells = [Cell((str(offset),), PALETTE[(offset >> piece) % 8]) for offset in layout.offsets().tolist()]
    return [Diagram(str(layout), [(0, 0, Grid("", [cells[row::height] for row in range(height)]))])]


def _operand_grid(mma: TiledMMA, operand: str, extents: Sequence[int]) -> Grid:
    """Where several threads hold an element, the lowest is shown. B is drawn as K × N, to stand above C."""
    first, second = OPERAND_AXES[operand]
    rows, columns = shape = mma.whole_tiles(operand, (extents[first], extents[second]))
    _check_readable(operand, rows, columns)
    owners: dict[tuple[int, int], Cell] = {}
    in_shared_memory = mma.atom.reads_shared_memory(operand)
    starts, seen = mma.unpermuted(operand, rows, columns)[0], set()
    for thread, slot in () if in_shared_memory else mma.thread_slots.items():
        if (start := starts(slot)) not in seen:
            seen.add(start)
            for value, at in enumerate(mma.partition(operand, shape, thread)):
                owners.setdefault(at, Cell((f"T{thread}", f"V{value}"), PALETTE[thread % 8]))
    cells = [[owners.get((row, column), Cell(("-",), GREY)) for column in range(columns)] for row in range(rows)]
    if operand == "B":
        first, second, cells = second, first, [list(row) for row in zip(*cells, strict=True)]
    return Grid(f"{operand} ({AXES[first]} x {AXES[second]}){', shared' if in_shared_memory else ''}", cells)


def mma_figures(mma: TiledMMA) -> list[Diagram]:
    """A to the left of C and B above it: before and after the permutation, if that moves anything."""
    extents = (*mma.whole_tiles("C"), mma.whole_tiles("A")[1])

    def grids(each: TiledMMA) -> list[tuple[int, int, Grid]]:
        c, a, b = (_operand_grid(each, operand, extents) for operand in "CAB")
        top, left = len(b.rows) + 2, a.width + 2
        return [(top, 0, a), (0, left, b), (top, left, c)]

    after, before = grids(mma), grids(TiledMMA(mma.atom, mma.atom_layout))
    if after == before:
        return [Diagram(mma.atom.name, after)]
    return [Diagram("Before the permutation", before), Diagram("After the permutation", after)]


def _copy_grid(title: str, held: Layout, rows: int, columns: int) -> Grid:
    owners: dict[int, Cell] = {}
    for thread, offsets in enumerate(held.offsets().reshape(-1, size(held[0])).T.tolist()):
        for value, offset in enumerate(offsets):
            owners.setdefault(offset, Cell((f"T{thread}", f"V{value}"), PALETTE[thread % 8]))
    cells = [owners.get(offset, Cell(("-",), GREY)) for offset in range(rows * columns)]
    return Grid(title, [cells[row::rows] for row in range(rows)])


def copy_figures(copy: TiledCopy) -> list[Diagram]:
    """Who reads each element and, if that differs, who receives it."""
    rows, columns = copy.tiler[0], prod(copy.tiler[1:])
    _check_readable("the copy's tile", rows, columns)
    if size(copy.layout_TV) > MAX_VALUES:
        raise InputError(f"{copy.layout_TV} has too many values to draw; the limit is {MAX_VALUES}")
    if copy.layout_S == copy.layout_D:
        return [Diagram(str(copy.atom), [(0, 0, _copy_grid("Source and destination", copy.layout_S, rows, columns))])]
    source = _copy_grid("Source", copy.layout_S, rows, columns)
    destination = _copy_grid("Destination", copy.layout_D, rows, columns)
    return [Diagram(str(copy.atom), [(0, 0, source), (0, columns + 2, destination)])]


@notebook_svg.register
def _notebook_svg(value: Layout | SwizzledLayout | TiledMMA | TiledCopy) -> str | None:
    try:
        if isinstance(value, TiledCopy):
            return to_svg(copy_figures(value))
        return to_svg(mma_figures(value) if isinstance(value, TiledMMA) else layout_figures(value))
    except InputError:  # it is too large to draw
        return None

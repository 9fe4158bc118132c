"""Bank conflicts in NVIDIA's shared memory, and the swizzle or padding that removes them.

A *tile* sends (row, column) to an offset in elements. An *access* is a Layout from (thread, value, ...) to a
column-major index into the tile: the values are what one thread moves in one instruction, and any further modes
count instructions. Three names stand for the usual accesses, each covering the whole of a two-mode tile:

- "ldmatrix": threads take 16 bytes each from successive rows. It serves `.trans` and `stmatrix` too.
- "copy": threads take successive 16 bytes along the rows, as `cp.async` does.
- "column": threads take one element each from successive rows.
"""

from __future__ import annotations

from itertools import product
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError, unknown
from tilewright.layout.algebra import cosize, size
from tilewright.layout.core import Layout, as_layout, concatenate, from_leaves, integer, padded
from tilewright.layout.swizzle import Swizzle, SwizzledLayout

BANKS, BANK_BYTES, WIDEST = 32, 4, 16
_WIDTHS = (1, 2, 4, 8, 16)
MAX_ELEMENTS = 1 << 18
ACCESS_NAMES = ("ldmatrix", "copy", "column")

Access: TypeAlias = Layout | str
Table: TypeAlias = NDArray[np.int64]


def _plain(tile: Layout | SwizzledLayout) -> Layout:
    return tile.layout if isinstance(tile, SwizzledLayout) else as_layout(tile)


def _element(nbytes: int) -> int:
    if (nbytes := integer(nbytes, "the size of an element")) not in _WIDTHS:
        raise InputError(f"an element must be 1, 2, 4, 8 or 16 bytes, not {nbytes}")
    return nbytes


def _row_axis(tile: Layout) -> int:
    """The mode along which elements are neighbours in memory."""
    if len(tile.modes) != 2:
        raise InputError(f"{tile} must have two modes, rows and columns")
    return min((0, 1), key=lambda axis: abs(tile[axis](1)) if size(tile[axis]) > 1 else float("inf"))


def _named(name: str, tile: Layout, element_bytes: int) -> Layout:
    if name not in ACCESS_NAMES:
        raise unknown("access", name, ACCESS_NAMES)
    axis = _row_axis(tile)
    index = Layout([size(mode) for mode in tile.modes])
    (length, step), rows = index.leaves[axis], index.leaves[1 - axis]
    run = 1 if name == "column" else WIDEST // element_bytes
    if length % run:
        raise InputError(f"{name} moves {run} elements at a time, but the rows of {tile} hold {length}")
    values, pieces = Layout(run, step), (length // run, run * step)
    if name == "copy":
        return concatenate(from_leaves([pieces, rows]), values)
    return concatenate(Layout(*rows), values, Layout(*pieces))


def _indices(tile: Layout, element_bytes: int, accesses: tuple[Access, ...]) -> list[Table]:
    """For each access, the tile's indices by (instruction, thread, value)."""
    if not accesses:
        raise InputError(f"give at least one access: a (thread, value) layout or one of {', '.join(ACCESS_NAMES)}")
    tables = []
    for given in accesses:
        named = isinstance(given, str) and given.isidentifier()
        access = padded(_named(str(given), tile, element_bytes) if named else as_layout(given), 2)
        for layout in (tile, access):
            if not 0 < size(layout) <= MAX_ELEMENTS:
                raise InputError(f"{layout} has {size(layout)} elements; the analysis takes 1 to {MAX_ELEMENTS}")
        table = access.offsets().reshape(-1, size(access[1]), size(access[0])).transpose(0, 2, 1)
        if table.min() < 0 or table.max() >= size(tile):
            raise InputError(f"access {access} reaches outside the {size(tile)} elements of {tile}")
        if (width := table.shape[2] * element_bytes) not in _WIDTHS:
            raise InputError(f"access {access} moves {width} bytes a thread; an instruction moves 1, 2, 4, 8 or 16")
        tables.append(table)
    return tables


def _ways(offsets: Table, element_bytes: int) -> int | None:
    """The most words that one bank serves in one phase, or None if a thread's values are not one aligned vector."""
    _, threads, run = offsets.shape
    first = offsets[..., :1]
    if (first % run).any() or (offsets != first + np.arange(run)).any():
        return None
    # A wide access goes in phases of 128 bytes. Its aligned vectors collide wholly or not at all.
    unit = max(BANK_BYTES, run * element_bytes)
    lanes = slots = BANKS * BANK_BYTES // unit
    units = np.pad(first[..., 0] * element_bytes // unit, ((0, 0), (0, -threads % lanes)), "edge")
    phases = np.sort(units.reshape(-1, lanes))
    distinct = np.diff(phases, prepend=phases[:, :1] - 1) != 0  # threads that share a word get it by broadcast
    return int(np.bincount((phases % slots + slots * np.arange(len(phases))[:, None])[distinct]).max())


def _is_free(offsets: Table, tables: list[Table], element_bytes: int) -> bool:
    return all(_ways(offsets[table], element_bytes) == 1 for table in tables)


def bank_conflicts(tile: Layout | SwizzledLayout, element_bytes: int, *accesses: Access) -> int:
    """How many ways the worst phase of the `accesses` conflicts: 1 means not at all."""
    tile, element_bytes = Layout.parse(tile) if isinstance(tile, str) else tile, _element(element_bytes)
    tables = _indices(_plain(tile), element_bytes, accesses)
    offsets, worst = (tile if isinstance(tile, SwizzledLayout) else _plain(tile)).offsets(), 1
    for access, table in zip(accesses, tables, strict=True):
        if (ways := _ways(offsets[table], element_bytes)) is None:
            raise InputError(
                f"access {access} needs each thread's {table.shape[2]} values adjacent and aligned in {tile}"
            )
        worst = max(worst, ways)
    return worst


def find_swizzle(tile: Layout, element_bytes: int, *accesses: Access) -> Swizzle:
    """The swizzle of element offsets, with the fewest bits, under which all the `accesses` are free of conflicts.

    It has 0 bits if they are free already, and never moves an element past the end of the tile. An access is a
    (thread, value, ...) Layout to a column-major index into the tile, or "ldmatrix", "copy" or "column":
    `find_swizzle(Layout((128, 64), (64, 1)), 2, "ldmatrix", "copy")` is `Sw<3,3,3>`.
    """
    tile, element_bytes = _plain(tile), _element(element_bytes)
    bank_conflicts(tile, element_bytes, *accesses)
    tables, offsets, end = _indices(tile, element_bytes, accesses), tile.offsets(), cosize(tile)
    lowest = max(table.shape[2] for table in tables).bit_length() - 1
    bank_bits = (BANKS * BANK_BYTES // element_bytes).bit_length() - 1
    if _is_free(offsets, tables, element_bytes):
        return Swizzle(0, lowest, 3)
    top = min(end.bit_length(), 32)
    for bits, base, shift in product(range(1, 6), range(lowest, bank_bits), range(1, top)):
        if bits <= shift and base + bits <= bank_bits and base + shift + bits <= top:
            moved = (swizzle := Swizzle(bits, base, shift))(offsets)
            if moved.max() < end and _is_free(moved, tables, element_bytes):
                return swizzle
    raise InputError(f"no swizzle frees these accesses to {tile} of conflicts; try padding, or a power-of-two pitch")


def find_padding(tile: Layout, element_bytes: int, *accesses: Access) -> Layout:
    """`tile` with the least padding after each row that frees all the `accesses` of conflicts."""
    tile, element_bytes = _plain(tile), _element(element_bytes)
    tables = _indices(tile, element_bytes, accesses)
    pitch = max(1, tile[1 - _row_axis(tile)](1))

    def widened(layout: Layout, extra: int) -> Layout:
        if isinstance(layout.stride, int):
            return Layout(layout.shape, layout.stride + layout.stride // pitch * extra)
        return concatenate(*(widened(mode, extra) for mode in layout.modes))

    for extra in range(BANKS * BANK_BYTES // element_bytes):
        if _is_free((candidate := widened(tile, extra)).offsets(), tables, element_bytes):
            return candidate
    raise InputError(f"no padding frees these accesses to {tile} of conflicts; try a swizzle")

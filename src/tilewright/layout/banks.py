"""Bank conflicts in NVIDIA's shared memory, and the swizzle or padding that removes them.

A *tile* sends (row, column) to an offset in elements. An *access* is a Layout from (thread, value, ...) to a
column-major index into the tile: the values are what one thread moves in one instruction, and any further modes
count instructions. A TiledCopy is an access too, and so is a TiledMMA's thread-value layout, whose values are
regrouped into the widest vectors that the tile allows.

Three names stand for the usual accesses, each covering the whole of a two-mode tile:

- "ldmatrix": threads take 16 bytes each from successive rows. It serves `.trans` and `stmatrix` too.
- "copy": threads take successive 16 bytes along the rows, as `cp.async` does.
- "column": threads take one element each from successive rows.
"""

from __future__ import annotations

from itertools import product
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError, unknown
from tilewright.layout.algebra import coalesce, composition, cosize, size
from tilewright.layout.core import Layout, as_layout, concatenate, from_leaves, integer, padded, rank, read, show
from tilewright.layout.slices import plain_layout
from tilewright.layout.swizzle import Swizzle, SwizzledLayout

BANKS, BANK_BYTES, WIDEST = 32, 4, 16
_WIDTHS = (1, 2, 4, 8, 16)
WARP, SECTOR_BYTES = 32, 32
MAX_ELEMENTS = 1 << 18
ACCESS_NAMES = ("ldmatrix", "copy", "column")


@runtime_checkable
class Copy(Protocol):
    def access(self, tile: Layout) -> Layout: ...


class BrokenVector(InputError):
    """A thread's values are not one aligned vector in the tile."""


Access: TypeAlias = Layout | Copy | str
Table: TypeAlias = NDArray[np.int64]


def _element(nbytes: int) -> int:
    if (nbytes := integer(nbytes, "the size of an element")) not in _WIDTHS:
        raise InputError(f"an element must be 1, 2, 4, 8 or 16 bytes, not {nbytes}")
    return nbytes


def row_axis(tile: Layout) -> int:
    """The mode along which elements are neighbours in memory."""
    if len(tile.modes) != 2:
        raise InputError(f"{tile} must have two modes, rows and columns")
    return min((0, 1), key=lambda axis: abs(tile[axis](1)) if size(tile[axis]) > 1 else float("inf"))


def _named(name: str, tile: Layout, element_bytes: int) -> Layout:
    if name not in ACCESS_NAMES:
        raise unknown("access", name, ACCESS_NAMES)
    axis = row_axis(tile)
    index = Layout([size(mode) for mode in tile.modes])
    (length, step), rows = index.leaves[axis], index.leaves[1 - axis]
    run = 1 if name == "column" else WIDEST // element_bytes
    if length % run:
        raise InputError(f"{name} moves {run} elements at a time, but the rows of {tile} hold {length}")
    values, pieces = Layout(run, step), (length // run, run * step)
    if name == "copy":
        return concatenate(from_leaves([pieces, rows]), values)
    return concatenate(Layout(*rows), values, Layout(*pieces))


def _table(access: Layout) -> Table:
    """By (instruction, thread, value)."""
    return access.offsets().reshape(-1, size(access[1]), size(access[0])).transpose(0, 2, 1)


def _check_size(*layouts: Layout) -> None:
    for layout in layouts:
        if not 0 < size(layout) <= MAX_ELEMENTS:
            raise InputError(f"{layout} has {size(layout)} elements; the analysis takes 1 to {MAX_ELEMENTS}")


def _are_vectors(offsets: Table) -> bool:
    first, run = offsets[..., :1], offsets.shape[2]
    return not (first % run).any() and bool((offsets == first + np.arange(run)).all())


def in_vectors(held: Layout, tile: Layout, longest: int) -> Layout:
    """(thread, value) regrouped as (thread, vector, instruction), in the longest aligned runs that `tile` allows."""
    _check_size(tile, held)
    threads, values = held.modes
    digits = sorted(coalesce(values).leaves, key=lambda leaf: abs(tile(leaf[1])) or float("inf"))
    ordered, offsets, run = coalesce(from_leaves(digits)), tile.offsets(), longest
    while run > 1:
        if size(ordered) % run == 0:
            table = concatenate(threads, ordered).offsets().reshape(-1, run, size(threads)).transpose(0, 2, 1)
            if _are_vectors(offsets[table]):
                break
        run //= 2
    return concatenate(threads, *composition(ordered, Layout((run, size(ordered) // run))).modes)


def _as_access(given: Access, tile: Layout, element_bytes: int) -> Layout:
    if isinstance(given, str) and given.isidentifier():
        return _named(given, tile, element_bytes)
    if isinstance(given := read(given), Copy):
        return given.access(tile)
    access = padded(as_layout(given), 2)
    _check_size(tile, access)
    if rank(access) > 2 or len(access[1].leaves) == 1 or cosize(access) > size(tile):
        return access
    if size(access[1]) * element_bytes in _WIDTHS and _are_vectors(tile.offsets()[_table(access)]):
        return access
    if cosize(access) < size(tile):
        shape = show([size(mode) for mode in tile.modes])
        raise InputError(
            f"access {access} covers {cosize(access)} of the tile's {size(tile)} elements, so it was made for another "
            f"shape; use thread_value_layout(operand, {shape})"
        )
    return in_vectors(access, tile, WIDEST // element_bytes)


def _indices(tile: Layout, element_bytes: int, accesses: tuple[Access, ...]) -> list[Table]:
    """For each access, the tile's indices by (instruction, thread, value)."""
    if not accesses:
        raise InputError(f"give at least one access: a (thread, value) layout or one of {', '.join(ACCESS_NAMES)}")
    tables = []
    for given in accesses:
        access = _as_access(given, tile, element_bytes)
        _check_size(tile, access)
        table = _table(access)
        if table.min() < 0 or table.max() >= size(tile):
            raise InputError(f"access {access} reaches outside the {size(tile)} elements of {tile}")
        if (width := table.shape[2] * element_bytes) not in _WIDTHS:
            raise InputError(f"access {access} moves {width} bytes a thread; an instruction moves 1, 2, 4, 8 or 16")
        tables.append(table)
    return tables


def _ways(offsets: Table, element_bytes: int) -> int | None:
    """The most words that one bank serves in one phase, or None if a thread's values are not one aligned vector."""
    _, threads, run = offsets.shape
    if not _are_vectors(offsets):
        return None
    # A wide access goes in phases of 128 bytes. Its aligned vectors collide wholly or not at all.
    unit = max(BANK_BYTES, run * element_bytes)
    lanes = slots = BANKS * BANK_BYTES // unit
    units = np.pad(offsets[..., 0] * element_bytes // unit, ((0, 0), (0, -threads % lanes)), "edge")
    phases = np.sort(units.reshape(-1, lanes))
    distinct = np.diff(phases, prepend=phases[:, :1] - 1) != 0  # threads that share a word get it by broadcast
    return int(np.bincount((phases % slots + slots * np.arange(len(phases))[:, None])[distinct]).max())


def _is_free(offsets: Table, tables: list[Table], element_bytes: int) -> bool:
    return all(_ways(offsets[table], element_bytes) == 1 for table in tables)


def bank_conflicts(tile: Layout | SwizzledLayout, element_bytes: int, *accesses: Access) -> int:
    """How many ways the worst phase of the `accesses` conflicts: 1 means not at all."""
    tile, element_bytes = Layout.parse(tile) if isinstance(tile, str) else tile, _element(element_bytes)
    tables = _indices(plain_layout(tile), element_bytes, accesses)
    offsets, worst = (tile if isinstance(tile, SwizzledLayout) else plain_layout(tile)).offsets(), 1
    for access, table in zip(accesses, tables, strict=True):
        if (ways := _ways(offsets[table], element_bytes)) is None:
            raise BrokenVector(
                f"access {access} needs each thread's {table.shape[2]} values adjacent and aligned in {tile}"
            )
        worst = max(worst, ways)
    return worst


def coalescing(offsets: Table, element_bytes: int, access: Layout) -> float:
    """Of the sectors of global memory that each instruction of a warp touches, the share of the bytes that it uses."""
    addresses = offsets[_table(access)] * element_bytes
    count, threads, _ = addresses.shape
    by_warp = np.pad(addresses, ((0, 0), (0, -threads % WARP), (0, 0)), "edge")
    by_warp = np.sort(by_warp.reshape(count * by_warp.shape[1] // WARP, -1))
    elements, sectors = (len(by_warp) + np.count_nonzero(np.diff(by_warp // unit)) for unit in (1, SECTOR_BYTES))
    return float(elements * element_bytes / (sectors * SECTOR_BYTES))


def find_swizzle(tile: Layout, element_bytes: int, *accesses: Access) -> Swizzle:
    """The swizzle of element offsets, with the fewest bits, under which all the `accesses` are free of conflicts.

    It has 0 bits if they are free already, and never moves an element past the end of the tile. An access is a
    (thread, value, ...) Layout to a column-major index into the tile, or "ldmatrix", "copy" or "column":
    `find_swizzle(Layout((128, 64), (64, 1)), 2, "ldmatrix", "copy")` is `Sw<3,3,3>`.
    """
    tile, element_bytes = plain_layout(tile), _element(element_bytes)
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
    tile, element_bytes = plain_layout(tile), _element(element_bytes)
    tables = _indices(tile, element_bytes, accesses)
    pitch = max(1, tile[1 - row_axis(tile)](1))

    def widened(layout: Layout, extra: int) -> Layout:
        if isinstance(layout.stride, int):
            return Layout(layout.shape, layout.stride + layout.stride // pitch * extra)
        return concatenate(*(widened(mode, extra) for mode in layout.modes))

    for extra in range(BANKS * BANK_BYTES // element_bytes):
        if _is_free((candidate := widened(tile, extra)).offsets(), tables, element_bytes):
            return candidate
    raise InputError(f"no padding frees these accesses to {tile} of conflicts; try a swizzle")

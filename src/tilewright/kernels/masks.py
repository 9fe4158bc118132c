"""What a mask of attention hides altogether: tile programs that survey it, and how the others read what they found.

A short mask is reduced to bounds, in one launch. Half of it is two blocks at most, so the bounds of its halves enclose
no hidden block. A long one is reduced to runs of blocks, in two launches. The gradients of k and v take the runs of a
mask's transpose, whose rows are then keys.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from math import inf
from typing import Any, NamedTuple, TypeAlias

from tilewright.dtypes import DType
from tilewright.sizes import is_open
from tilewright.tile.lang import functions as tl
from tilewright.tile.lang.values import TensorRef, TileValue

BOUNDED_ROWS = 64  # that share their bounds
BLOCK = 128  # the side of a square that is seen or hidden as a whole
SHORT = 4 * BLOCK  # the most keys of a short mask
HALF = SHORT // 2
START, STOP, COUNT, END = COLUMNS = range(4)  # of a table of runs

Interval: TypeAlias = tuple[Any, Any]


class Band(NamedTuple):
    """The rows of a mask that a tile spans, in `heads` heads from `head` on. None is for rows that are all alike."""

    batch: TileValue
    head: TileValue
    rows: Interval | None
    heads: int = 1

    def groups(self, size: int) -> Iterator[tuple[Any, ...]]:
        """A loop over its entries in a table that has one for so many rows."""
        for head in tl.range(self.head, self.head + self.heads) if self.heads > 1 else [self.head]:
            for group in tl.range(self.rows[0] // size, (self.rows[1] - 1) // size + 1) if self.rows else [0]:
                yield self.batch, head, group


def _is_seen(mask: TensorRef, *index: Any) -> TileValue:
    return mask[index] if mask.dtype is DType.bool else mask[index] != -inf


def count_halves(keys: int) -> int:
    return 2 if is_open(keys) or keys > HALF else 1


def mask_bounds(mask: TensorRef, bounds: TensorRef) -> None:
    """For each few rows, the first key that any of them sees and the one after the last: in all, or in each half."""
    (batches, heads, queries, length), halves = mask.shape, bounds.shape[3] // 2
    groups = tl.tiles(queries, size=BOUNDED_ROWS if queries > 1 else 1)
    for batch, head, rows, half in tl.parallel(batches, heads, groups, halves):
        first, stop = tl.full((rows, 1), length, "i64"), tl.zeros((rows, 1), "i64")
        for keys in tl.tiles(half * HALF, tl.where(half == 0, HALF, length)) if halves > 1 else tl.tiles(length):
            is_seen = _is_seen(mask, batch, head, rows, keys)
            first = tl.minimum(first, tl.where(is_seen, keys.index, length).min(1, keepdims=True))
            stop = tl.maximum(stop, tl.where(is_seen, keys.index + 1, 0).max(1, keepdims=True))
        bounds[batch, head, rows.start // BOUNDED_ROWS, 2 * half + START] = first.min()
        bounds[batch, head, rows.start // BOUNDED_ROWS, 2 * half + STOP] = stop.max()


def _clamped(loaded: TileValue, end: int) -> TileValue:
    """Which tells the compiler that it fits in 32 bits."""
    return tl.minimum(tl.maximum(loaded, 0), end)


def band_bounds(bounds: TensorRef, band: Band, end: int) -> tuple[Interval, Interval | None]:
    """From the first key that it sees to the last, and the hole between its halves, if they were bounded apart."""
    columns = range(0, bounds.shape[3], 2)
    starts, stops = ([tl.full((), fill, "i64") for _ in columns] for fill in (end, 0))
    for group in band.groups(BOUNDED_ROWS):
        starts = [tl.minimum(start, bounds[*group, at + START]) for start, at in zip(starts, columns, strict=True)]
        stops = [tl.maximum(stop, bounds[*group, at + STOP]) for stop, at in zip(stops, columns, strict=True)]
    starts, stops = ([_clamped(each, end) for each in ends] for ends in (starts, stops))
    hole = (stops[0], starts[1]) if len(columns) > 1 else None
    return (reduce(tl.minimum, starts), reduce(tl.maximum, stops)), hole


def mask_blocks(mask: TensorRef, blocks: TensorRef) -> None:
    """1 for each block in which anything is seen."""
    batches, heads, queries, length = mask.shape
    down, across = tl.tiles(queries, size=BLOCK if queries > 1 else 1), tl.tiles(length, size=BLOCK)
    for batch, head, rows, keys in tl.parallel(batches, heads, down, across):
        seen = tl.where(_is_seen(mask, batch, head, rows, keys), 1, 0)
        blocks[batch, head, rows.start // BLOCK, keys.start // BLOCK] = seen.max()


def mask_runs(blocks: TensorRef, runs: TensorRef) -> None:
    """From each block on along its row: where the next run starts and stops, how many are left, and where they end."""
    *matrices, length = blocks.shape
    for *row, own in tl.parallel(*matrices, tl.tiles(length + 1)):
        start, stop = tl.full((own, 1), length, "i64"), tl.full((own, 1), length, "i64")
        count, end = tl.zeros((own, 1), "i64"), tl.zeros((own, 1), "i64")
        for later in tl.tiles(length):
            is_seen = (blocks[*row, later] != 0) & (later.index >= own.index[:, None])
            is_last = is_seen & (blocks[*row, later + 1] == 0)
            start = tl.minimum(start, tl.where(is_seen, later.index, length).min(1, keepdims=True))
            stop = tl.minimum(stop, tl.where(is_last, later.index + 1, length).min(1, keepdims=True))
            count += tl.where(is_last, 1, 0).sum(1, keepdims=True)
            end = tl.maximum(end, tl.where(is_last, later.index + 1, 0).max(1, keepdims=True))
        for column, value in (START, start), (STOP, stop), (COUNT, count), (END, end):
            runs[*row, own, column] = value.sum(1)


def within_runs(runs: TensorRef, band: Band, low: Any, high: Any, end: int) -> Interval:
    """The part of `low` to `high` from the start of the first run that the band sees to the end of the last."""
    first, last = tl.full((), runs.shape[3], "i64"), tl.zeros((), "i64")
    for group in band.groups(BLOCK):
        first = tl.minimum(first, runs[*group, 0, START])
        last = tl.maximum(last, runs[*group, 0, END])
    return tl.maximum(_clamped(first * BLOCK, end + BLOCK), low), tl.minimum(_clamped(last * BLOCK, end), high)


def runs_seen(runs: TensorRef, band: Band, low: Any, high: Any, end: int) -> Iterator[Interval]:
    """A loop over the parts of `low` to `high` that the band sees, in order. The last few may be empty.

    It may lie in several rows of blocks. Each part finishes the run that stops first, and those that touch it.
    """
    length, count = runs.shape[3] - 1, tl.zeros((), "i64")
    reached, last = tl.zeros((), "i64") + low // BLOCK, (high - 1) // BLOCK
    for group in band.groups(BLOCK):
        ending_earlier = runs[*group, reached, COUNT] - runs[*group, last, COUNT]
        count += ending_earlier + tl.where(runs[*group, last, START] == last, 1, 0)
    for _ in replace(tl.range(count), usually_once=True):
        start, earliest = tl.full((), length, "i64"), tl.full((), length, "i64")
        for group in band.groups(BLOCK):
            start = tl.minimum(start, runs[*group, reached, START])
            earliest = tl.minimum(earliest, runs[*group, reached, STOP])
        stop = earliest + 0
        for group in band.groups(BLOCK):
            own_start, own_stop = (runs[*group, reached, column] for column in (START, STOP))
            stop = tl.maximum(stop, tl.where((own_start <= earliest) & (own_start < length), own_stop, 0))
        reached = stop
        yield tl.maximum(_clamped(start * BLOCK, end + BLOCK), low), tl.minimum(_clamped(stop * BLOCK, end), high)

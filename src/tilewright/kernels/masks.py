"""What a mask of attention hides altogether: tile programs that survey it, and how the others read what they found.

A short mask is reduced to bounds, in one launch. A long one is reduced to runs of blocks, in two, so that its holes are
skipped too. The gradients of k and v take the runs of its transpose, whose rows are then keys.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf
from typing import Any, TypeAlias

from tilewright.dtypes import DType
from tilewright.tile.lang import functions as tl
from tilewright.tile.lang.values import TensorRef, TileValue

BOUNDED_ROWS = 64  # that share their bounds
BLOCK = 128  # the side of a square that is seen or hidden as a whole
START, STOP, COUNT, END = COLUMNS = range(4)  # of a table of runs

Matrix: TypeAlias = tuple[TileValue, TileValue]  # its sequence and its head
Interval: TypeAlias = tuple[Any, Any]


def _is_seen(mask: TensorRef, *index: Any) -> TileValue:
    return mask[index] if mask.dtype is DType.bool else mask[index] != -inf


def mask_bounds(mask: TensorRef, bounds: TensorRef) -> None:
    """For each few rows, the first key that any of them sees, and the one after the last."""
    batches, heads, queries, length = mask.shape
    for batch, head, rows in tl.parallel(batches, heads, tl.tiles(queries, size=BOUNDED_ROWS if queries > 1 else 1)):
        first, stop = tl.full((rows, 1), length, "i64"), tl.zeros((rows, 1), "i64")
        for keys in tl.tiles(length):
            is_seen = _is_seen(mask, batch, head, rows, keys)
            first = tl.minimum(first, tl.where(is_seen, keys.index, length).min(1, keepdims=True))
            stop = tl.maximum(stop, tl.where(is_seen, keys.index + 1, 0).max(1, keepdims=True))
        bounds[batch, head, rows.start // BOUNDED_ROWS, START] = first.min()
        bounds[batch, head, rows.start // BOUNDED_ROWS, STOP] = stop.max()


def within_bounds(bounds: TensorRef, matrix: Matrix, rows: Interval | None, low: Any, high: Any, end: int) -> Interval:
    """The part of `low` to `high` that `rows` may see. None stands for a mask whose rows are all alike."""
    first = rows[0] // BOUNDED_ROWS if rows else 0
    lowest, highest = bounds[*matrix, first, START], bounds[*matrix, first, STOP]
    for group in tl.range(first + 1, (rows[1] - 1) // BOUNDED_ROWS + 1) if rows else ():
        lowest = tl.minimum(lowest, bounds[*matrix, group, START])
        highest = tl.maximum(highest, bounds[*matrix, group, STOP])
    return tl.maximum(_clamped(lowest, end), low), tl.minimum(tl.maximum(highest, 0), high)


def _clamped(loaded: TileValue, end: int) -> TileValue:
    """Which tells the compiler that it fits in 32 bits."""
    return tl.minimum(tl.maximum(loaded, 0), end)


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


def _rows_of_blocks(rows: Interval | None) -> Iterable[Any]:
    return tl.range(rows[0] // BLOCK, (rows[1] - 1) // BLOCK + 1) if rows else [0]


def within_runs(runs: TensorRef, matrix: Matrix, rows: Interval | None, low: Any, high: Any, end: int) -> Interval:
    """The part of `low` to `high` from the start of the first run that any of `rows` sees to the end of the last."""
    first, last = tl.full((), runs.shape[3], "i64"), tl.zeros((), "i64")
    for group in _rows_of_blocks(rows):
        first = tl.minimum(first, runs[*matrix, group, 0, START])
        last = tl.maximum(last, runs[*matrix, group, 0, END])
    return tl.maximum(_clamped(first * BLOCK, end + BLOCK), low), tl.minimum(_clamped(last * BLOCK, end), high)


def runs_seen(
    runs: TensorRef, matrix: Matrix, rows: Interval | None, low: Any, high: Any, end: int
) -> Iterator[Interval]:
    """A loop over the parts of `low` to `high` that any of `rows` sees, in order. The last few may be empty.

    The rows may lie in several rows of blocks. Each part finishes the run that stops first, and those that touch it.
    """
    groups, length, count = _rows_of_blocks(rows), runs.shape[3] - 1, tl.zeros((), "i64")
    reached, last = tl.zeros((), "i64") + low // BLOCK, (high - 1) // BLOCK
    for group in groups:
        ending_earlier = runs[*matrix, group, reached, COUNT] - runs[*matrix, group, last, COUNT]
        count += ending_earlier + tl.where(runs[*matrix, group, last, START] == last, 1, 0)
    for _ in replace(tl.range(count), usually_once=True):
        start, earliest = tl.full((), length, "i64"), tl.full((), length, "i64")
        for group in groups:
            start = tl.minimum(start, runs[*matrix, group, reached, START])
            earliest = tl.minimum(earliest, runs[*matrix, group, reached, STOP])
        stop = earliest + 0
        for group in groups:
            own_start, own_stop = (runs[*matrix, group, reached, column] for column in (START, STOP))
            stop = tl.maximum(stop, tl.where((own_start <= earliest) & (own_start < length), own_stop, 0))
        reached = stop
        yield tl.maximum(_clamped(start * BLOCK, end + BLOCK), low), tl.minimum(_clamped(stop * BLOCK, end), high)

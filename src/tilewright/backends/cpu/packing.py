"""Copies a block of an operand into dense rows, widening it on the way."""

from tilewright.backends.cpu.ir import Number, Value
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import accumulator


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, transposed by swapping ever smaller off-diagonal blocks."""
    lanes = block = len(rows)
    rows = list(rows)
    while block := block // 2:
        low = [lane + (lanes - block) * bool(lane & block) for lane in range(lanes)]
        high = [lane + block for lane in low]
        for top in (row for row in range(lanes) if not row & block):
            upper, lower = rows[top], rows[top + block]
            rows[top], rows[top + block] = upper.shuffle(lower, low), upper.shuffle(lower, high)
    return rows


def pack(
    source: Pointer,
    strides: tuple[Number, Number],
    shape: tuple[Value, Value],
    target: Pointer,
    pitch: Number,
    lanes: int,
) -> None:
    """Writes whole vectors: rows are filled up to a multiple of `lanes` with zeros."""
    f, dtype = source.address.function, accumulator(target.dtype)
    (rows, columns), (row_stride, column_stride) = shape, strides
    squares: Number = 0
    if row_stride == 1:
        squares = rows - rows % lanes
        with f.loop(0, columns, lanes) as column, f.loop(0, squares, lanes) as row:
            # Columns past the end read the last one again, and are masked off after the transposition.
            starts = [(column + lane).at_most(columns - 1) * column_stride for lane in range(lanes)]
            square = transposed([(source + start + row).load(dtype, lanes) for start in starts])
            live = f.constant(list(range(lanes)), lanes=lanes) < columns - column
            for lane, values in enumerate(square):
                (target + (row + lane) * pitch + column).store(live.select(values, 0))
    with f.loop(squares, rows) as row, f.loop(0, columns, lanes) as column:
        start, left = source + row * row_stride + column * column_stride, columns - column
        for whole in f.either(left >= lanes):
            (target + row * pitch + column).store(start.load(dtype, lanes, None if whole else left, column_stride))

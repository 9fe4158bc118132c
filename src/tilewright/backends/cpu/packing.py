"""Copies a block of an operand into dense rows, widening it on the way."""

from collections.abc import Callable

from tilewright.backends.cpu.ir import Number, Value
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType, accumulator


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


def carrier(source: Pointer, target: Pointer) -> DType:
    """The type in which elements are copied. bf16 that stays bf16 need not be rounded again."""
    return DType.bf16 if source.dtype is target.dtype is DType.bf16 else accumulator(target.dtype)


def pack(
    source: Pointer,
    strides: tuple[Number, Number],
    shape: tuple[Value, Value],
    target: Pointer,
    pitch: Number,
    lanes: int,
    place: Callable[[Value], Value] = lambda row: row,
) -> None:
    """Writes whole vectors: rows are filled up to a multiple of `lanes` with zeros. Each goes to row `place(row)`."""
    f, dtype = source.address.function, carrier(source, target)
    (rows, columns), (row_stride, column_stride) = shape, strides
    transposable: Number = 0
    if row_stride == 1 and column_stride != 1:
        transposable = (rows >= lanes).select(rows, 0)
        with f.loop(0, columns, lanes) as column, f.loop(0, transposable, lanes) as next_row:
            # The last square steps back to fit. Columns past the end read the last one again, and are masked off.
            row = next_row.at_most(rows - lanes)
            starts = [(column + lane).at_most(columns - 1) * column_stride for lane in range(lanes)]
            square = transposed([(source + start + row).load(dtype, lanes) for start in starts])
            live = f.lane_numbers(lanes) < columns - column
            for lane, values in enumerate(square):
                (target + place(row + lane) * pitch + column).store(live.select(values, 0))
    with f.loop(transposable, rows) as row, f.loop(0, columns, lanes) as column:
        start, left = source + row * row_stride + column * column_stride, columns - column
        for whole in f.either(left >= lanes):
            values = start.load(dtype, lanes, None if whole else left, column_stride)
            (target + place(row) * pitch + column).store(values)

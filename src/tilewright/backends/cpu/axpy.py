"""The dot kernel's twin, for a b that is dense along n: its rows are scaled and added to sums that wait in L1."""

from functools import cache

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.epilogue import OutputWriter
from tilewright.backends.cpu.ir import Value
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.dtypes import DType
from tilewright.scalar.expr import Expr

MOST_COLUMNS = 4096  # whose sums wait at a time


def streams(mr: int) -> int:
    """The rows of b that are read side by side. Each takes a register for each row of a."""
    return 8 if mr == 1 else 4


@cache
def source(forms: tuple[Form, ...], dtype: DType, lanes: int, mr: int, expr: Expr, scalars: int) -> str:
    with new_task("axpy") as f:
        block, task, scratch = f.arguments
        (a, b, *outputs), scalar_values, (inner_batch, m, n, k, mc, nc) = unpack(block, forms, scalars, 6)
        output, across, down = OutputWriter(expr, dtype, outputs, scalar_values), n.blocks_of(nc), m.blocks_of(mc)
        left, top, matrix = task % across * nc, task // across % down * mc, task // across // down
        batch, right, bottom = (matrix // inner_batch, matrix % inner_batch), n.at_most(left + nc), m.at_most(top + mc)

        def sums(row: int, column: Value) -> Pointer:
            return Pointer(scratch, dtype) + column * mr + row * lanes

        with f.loop(left, right, MOST_COLUMNS) as j, f.loop(top, bottom, mr) as i:
            width = (right - j).at_most(MOST_COLUMNS)
            whole = width - width % lanes

            def add_rows(depth: Value, steps: int) -> None:
                # Rows of a past the end repeat the last one, and are never stored.
                starts = [a.at(*batch, (i + row).at_most(bottom - 1), depth) for row in range(mr)]
                factors = [
                    [(start + depth.like(step) * a.strides[3]).load(dtype).splat(lanes) for step in range(steps)]
                    for start in starts
                ]
                rows = [b.at(*batch, j, depth + step) for step in range(steps)]

                def add(column: Value, count: Value | None) -> None:
                    values = [(row + column).load(dtype, lanes, count) for row in rows]
                    for row, scales in enumerate(factors):
                        part = scales[0] * values[0]
                        for scale, value in zip(scales[1:], values[1:], strict=True):
                            part = scale.fma(value, part)
                        sums(row, column).store(sums(row, column).load(dtype, lanes) + part)

                with f.loop(0, whole, lanes) as column:
                    add(column, None)
                with f.when(whole < width):
                    add(whole, width - whole)

            with f.loop(0, width, lanes) as column:
                sums(0, column).store(f.constant(0, STORAGE[dtype], mr * lanes))
            together = k - k % streams(mr)
            with f.loop(0, together, streams(mr)) as depth:
                add_rows(depth, streams(mr))
            with f.loop(together, k) as depth:
                add_rows(depth, 1)
            for row in range(mr):
                with f.when(i + row < bottom), f.loop(0, width, lanes) as column:
                    start = output.row(*batch, i + row, j + column)
                    output.store(sums(row, column).load(dtype, lanes), start, width - column)
    return f.source

"""The kernel for matrix-vector products and their like: vectors run along k, and nothing is packed.

A few rows of b at a time meet all of the task's rows of a. The lanes of each sum are added up at the end. Those rows
are neighbours if b is cached. Otherwise they lie far apart, since b is fetched fastest as a few long streams.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

from tilewright.backends.cpu import axpy
from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.blocked.schedule import SwappableSchedule
from tilewright.backends.cpu.choices import DotChoices
from tilewright.backends.cpu.epilogue import OutputWriter, instructions
from tilewright.backends.cpu.ir import I64, Number, Value, Variable
from tilewright.backends.cpu.launch import LINE_BYTES, Job
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.backends.cpu.schedule import core_bandwidth, fma_cycles, l2_bytes_per_cycle
from tilewright.dtypes import DType
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import Expr
from tilewright.sizes import example
from tilewright.tile.parts import Group

_MOST_COLUMNS = 4
_WAITING_PASSES = 16  # of mr rows, whose sums wait at a time
_NEAR_BYTES = 4 << 20  # of b, that stay near the cores even beyond L2
_UNHIDDEN = 0.3  # the share of the shorter of fetching and multiplying that the longer does not hide
_SHORT_ROW_BYTES = 3072  # the hardware prefetches longer rows better than we can
_ROW_START, _RUN_START_BYTES = 20, 512  # in cycles, and in bytes that could have been read


@dataclass(frozen=True)
class DotSchedule(SwappableSchedule[DotChoices]):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_registers((self.choices.mr + 1) * (self.columns + 1) - self.columns)

    @property
    def columns(self) -> int:
        return min(_MOST_COLUMNS, self.lanes)

    @property
    def in_streams(self) -> bool:
        c, nbytes = self.choices, example(self.oriented[1].tensor.distinct_bytes)
        return c.mr == 1 or nbytes > max(c.threads * self.machine.l2.nbytes // 2, _NEAR_BYTES)

    @cached_property
    def blocks(self) -> Group:
        m, n = self.oriented[2].tensor.shape[2:]
        return Group("tasks", ceil_div(m, self.choices.mc), ceil_div(n, self.choices.nc))

    @property
    def parts(self) -> list[Group]:
        return [self.blocks]

    @cached_property
    def launches(self) -> list[Job]:
        c, epilogue, (batch, _, _, k) = self.choices, self.problem.epilogue, self.problem.extents
        forms = tuple(Form.of(operand.tensor) for operand in self.oriented)
        _, inner_batch, m, n = self.oriented[2].tensor.shape
        if forms[1].strides[-2] == 1:
            name, method, limits = "axpy", "add up scaled rows", self._axpy_limits()
            source = partial(axpy.source, forms, self.dtype, self.lanes, c.mr, epilogue.expr, epilogue.scalars)
        else:
            name, method, limits = "dot", "take dot products of rows", self._limits()
            prefetch = not self.in_streams and k * self.oriented[1].tensor.dtype.itemsize <= _SHORT_ROW_BYTES
            shape = self.lanes, c.mr, self.columns, self.in_streams, prefetch
            source = partial(_source, forms, self.dtype, *shape, epilogue.expr, epilogue.scalars)
        step = f"{method}{', as the transpose' if self.swap else ''}, packing nothing"
        sizes = [inner_batch, m, n, k, c.mc, c.nc]
        return [self.launch(name, step, source, self.oriented, sizes, batch * self.blocks.size, limits)]

    def _axpy_limits(self) -> dict[str, float]:
        machine, c, (batch, _, _, k) = self.machine, self.choices, self.problem.extents
        b, (m, n), streams = self.oriented[1].tensor, self.oriented[2].tensor.shape[2:], axpy.streams(c.mr)
        step = max(streams + c.mr, c.mr * (streams + 1)) * machine.vector_bytes / machine.fma_bytes_per_cycle
        passes = ceil_div(m, c.mr)
        cycles = ceil_div(k, streams) * (ceil_div(n, self.lanes) * step + self.blocks.n * _ROW_START)
        multiply = batch * passes * cycles / machine.clock_hz
        # The hardware's prefetcher takes some lines to notice each run.
        run_bytes = min(c.nc, n) * b.dtype.itemsize
        fetch = b.distinct_bytes * passes / self.bandwidth * (1 + _RUN_START_BYTES / max(run_bytes, 1) * (c.nc < n))
        return {"FMA units": multiply, "memory": max(fetch - multiply, 0) + _UNHIDDEN * min(fetch, multiply)}

    def _limits(self) -> dict[str, float]:
        machine, mr, columns = self.machine, self.choices.mr, self.columns
        (batch, _, _, k), (a, b, out) = self.problem.extents, (operand.tensor for operand in self.oriented[:3])
        m, n = out.shape[2:]
        loads = sum(rows * (1 if t.is_contiguous_along(-1) else 3 * self.lanes) for t, rows in ((a, mr), (b, columns)))
        rows = min(m, self.choices.mc)  # b's are still in L1 for each later pass of these
        from_l2 = (mr + columns / max(1, rows / mr)) * machine.vector_bytes * (rows * k * 8 > machine.l1.nbytes)
        step = max(fma_cycles(machine, mr * columns, loads), from_l2 / l2_bytes_per_cycle(machine))
        cycles = ceil_div(k, self.lanes) * step + mr * (25 + instructions(self.problem.epilogue.expr)) + 20
        multiply = batch * ceil_div(m, mr) * ceil_div(n, columns) * cycles / machine.clock_hz
        fetch = (a.distinct_bytes + b.distinct_bytes * self.blocks.m) / self.bandwidth
        rereading = core_bandwidth(machine, a.distinct_bytes, self.choices.threads)
        fetch += a.distinct_bytes * (self.blocks.n - 1) / rereading
        return {"FMA units": multiply, "memory": max(fetch - multiply, 0) + _UNHIDDEN * min(fetch, multiply)}


def _totals(sums: Sequence[Value]) -> Value:
    """A vector whose lane i is the total of sums[i]. Their number is a power of two, and at most their lanes."""

    def added_in_pairs(first: Value, second: Value, lanes: int) -> Value:
        return first.shuffle(second, range(0, 2 * lanes, 2)) + first.shuffle(second, range(1, 2 * lanes, 2))

    level = list(sums)
    while len(level) > 1:
        level = [added_in_pairs(x, y, x.lanes) for x, y in zip(level[::2], level[1::2], strict=True)]
    (total,) = level
    while total.lanes > len(sums):
        total = added_in_pairs(total, total, total.lanes // 2)
    return total


@cache
def _source(
    forms: tuple[Form, ...],
    dtype: DType,
    lanes: int,
    mr: int,
    columns: int,
    in_streams: bool,
    prefetch: bool,
    expr: Expr,
    scalars: int,
) -> str:
    with new_task("dot") as f:
        block, task, scratch = f.arguments
        (a, b, *outputs), scalar_values, (inner_batch, m, n, k, mc, nc) = unpack(block, forms, scalars, 6)
        output, across, down = OutputWriter(expr, dtype, outputs, scalar_values), n.blocks_of(nc), m.blocks_of(mc)
        left, top, matrix = task % across * nc, task // across % down * mc, task // across // down
        batch, right, bottom = (matrix // inner_batch, matrix % inner_batch), n.at_most(left + nc), m.at_most(top + mc)

        def load(start: Pointer, stride: Number, count: Value | None) -> Value:
            """A stride that is 0 when compiling would fill the lanes past the count too."""
            return start.load(dtype, lanes, count, stride if stride == 1 else f.constant(stride))

        def products(i: Value, j: Value, spacing: Number) -> list[Value]:
            """For each of mr rows, its sums with the rows of b that lie `spacing` apart from j on."""
            sums = [[Variable(f.constant(0, STORAGE[dtype], lanes)) for _ in range(columns)] for _ in range(mr)]

            def step(depth: Value, count: Value | None) -> None:
                # Rows past the end repeat the last one, and are never stored.
                rows = [a.at(*batch, (i + row).at_most(bottom - 1), depth) for row in range(mr)]
                values = [load(row, a.strides[3], count) for row in rows]
                for column in range(columns):
                    weights = b.at(*batch, (j + spacing * column).at_most(right - 1), depth)
                    if prefetch and column * lanes * forms[1].dtype.itemsize % LINE_BYTES == 0:
                        # The next rows, in the order of their addresses if they are dense. Bringing them only as far
                        # as L2 is slower on Zen 5 than not asking at all.
                        b.at(*batch, j + columns, depth * columns + column * lanes).prefetch()
                    factor = load(weights, b.strides[3], count)
                    for value, totals in zip(values, sums, strict=True):
                        totals[column].set(value.fma(factor, totals[column].get()))

            whole = k - k % lanes
            with f.loop(0, whole, lanes) as depth:
                step(depth, None)
            with f.when(whole < k):
                step(whole, k - whole)
            return [_totals([total.get() for total in totals]) for totals in sums]

        def streams(top: Value, height: Value, j: Value, width: Value) -> None:
            waiting, spacing, pitch = Pointer(scratch, dtype), width.blocks_of(columns), width.blocks_of(lanes) * lanes
            with f.loop(0, spacing) as first, f.loop(0, height, mr) as i:
                for row, totals in enumerate(products(top + i, j + first, spacing)):
                    for column in range(columns):
                        cell = waiting + (i + row) * pitch + first + spacing * column
                        cell.store(f.emit("extract_element", totals, I64(column)))
            with f.loop(0, height) as i, f.loop(0, width, lanes) as at:
                sums = (waiting + i * pitch + at).load(dtype, lanes)
                output.store(sums, output.row(*batch, top + i, j + at), width - at)

        if in_streams:
            with f.loop(left, right, axpy.MOST_COLUMNS) as j, f.loop(top, bottom, _WAITING_PASSES * mr) as i:
                streams(i, (bottom - i).at_most(_WAITING_PASSES * mr), j, (right - j).at_most(axpy.MOST_COLUMNS))
        else:
            with f.loop(left, right, columns) as j, f.loop(top, bottom, mr) as i:
                for row, totals in enumerate(products(i, j, 1)):
                    with f.when(i + row < bottom):
                        output.store(totals, output.row(*batch, i + row, j), right - j)
    return f.source

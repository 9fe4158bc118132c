"""The kernel for a few rows: b is read once and expanded in registers, and each group's sums are scaled at its end."""

from collections.abc import Callable
from functools import cache, reduce
from itertools import chain
from operator import add
from typing import NamedTuple

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.epilogue import OutputWriter
from tilewright.backends.cpu.ir import BIT, F32, Number, Value, Variable, vector
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.quantized.decoder import Decoder, Group, in_column_order
from tilewright.dtypes import DType
from tilewright.ops.coding import PANEL
from tilewright.scalar.expr import Expr

_RUN = 128  # steps that stay in L1 while each strip of the panel takes its turn
_AHEAD_BYTES = 6144


class _Run(NamedTuple):
    """A group's steps `first` to `last`, for `nr` columns from `strip` on. The `rows` of a start with the group."""

    group: Group
    strip: Value
    nr: int
    rows: list[Pointer]
    stride: Number
    first: Value
    last: Value

    def sums(self, expand: Callable[[Value], list[list[Value]]]) -> list[list[Value]]:
        """For each row and vector. `expand` gives each vector's weights at each step in a row of bytes."""
        f, lanes, in_byte = self.first.function, self.group.decoder.lanes, self.group.decoder.coding.steps_in_byte
        sums = [[Variable(f.constant(0, F32, lanes)) for _ in range(self.nr // lanes)] for _ in self.rows]

        def accumulate(byte_row: Value, steps: int) -> None:
            weights = expand(byte_row)
            for step in range(steps):
                for row, totals in zip(self.rows, sums, strict=True):
                    factor = (row + (byte_row * in_byte + step) * self.stride).load(DType.f32).splat(lanes)
                    for total, each in zip(totals, weights, strict=True):
                        total.set(factor.fma(each[step], total.get()))

        # Each strip asks for its share of the next run, so that memory is never idle. An eighth more covers headers.
        first, last, pace = self.first // in_byte, self.last // in_byte, self.nr * 9 // 8
        ahead = self.group.rows + first * PANEL + self.strip // self.nr * (last - first) * pace + _AHEAD_BYTES
        with f.loop(first, last) as byte_row:
            (ahead + (byte_row - first) * pace).prefetch()
            accumulate(byte_row, in_byte)
        with f.when(self.last % in_byte > 0):
            accumulate(self.last // in_byte, 1)
        return [[total.get() for total in totals] for totals in sums]

    def add_scaled(self, sums: list[list[Value]], totals: Pointer) -> None:
        lanes = self.group.decoder.lanes
        for row, vectors in enumerate(sums):
            for column, values in zip(range(0, self.nr, lanes), vectors, strict=True):
                cell = totals + row * PANEL + column
                cell.store(values.fma(self.group.scales(column), cell.load(DType.f32, lanes)))

    def add_to(self, totals: Pointer) -> None:
        f, group, lanes = self.first.function, self.group, self.group.decoder.lanes
        is_left = Variable(f.constant(1, BIT))
        if group.decoder.coding.format == "int4" and self.nr == 4 * lanes:
            zeros, are_bytes = group.zero_bytes()
            with f.when(are_bytes):
                sums = [in_column_order(row) for row in self.sums(lambda row: group.centred_bytewise(row, zeros))]
                probe = reduce(add, chain(*sums)) * 0
                is_left.set(f.emit("fcmp_unordered", "uno", probe, probe).any())  # its larger terms may overflow
                with f.when(f.emit("not_", is_left.get())):
                    self.add_scaled(sums, totals)
        with f.when(is_left.get()):
            columns = range(0, self.nr, lanes)
            self.add_scaled(self.sums(lambda row: [group.centred(row, column) for column in columns]), totals)


@cache
def source(forms: tuple[Form, ...], lanes: int, mr: int, nr: int, expr: Expr, scalars: int) -> str:
    coding = forms[1].coding
    assert coding
    with new_task("streaming") as f:
        block, task = f.arguments[:2]
        (a, b, *outputs), scalar_values, (inner_batch, m, n, k, mc, nc, group) = unpack(block, forms, scalars, 7)
        output, decoder = (
            OutputWriter(expr, DType.f32, outputs, scalar_values),
            Decoder(coding, lanes, b.base, group, k),
        )
        across, down = n.blocks_of(nc), m.blocks_of(mc)
        left, top, matrix = task % across * nc, task // across % down * mc, task // across // down
        batch, right, bottom = (matrix // inner_batch, matrix % inner_batch), n.at_most(left + nc), m.at_most(top + mc)
        totals = Pointer(f.stack(vector(F32, mr * PANEL)), DType.f32)
        with f.loop(left, right, PANEL) as j, f.loop(top, bottom, mr) as i:
            totals.store(f.constant(0, F32, mr * PANEL))
            with f.loop(0, k.blocks_of(group)) as index:
                # Rows past the end repeat the last one, and are never stored.
                rows = [a.at(*batch, (i + row).at_most(bottom - 1), index * group) for row in range(mr)]
                depth, whole = (k - index * group).at_most(group), decoder.group_at(j, index)
                with f.loop(0, depth, _RUN) as step, f.loop(0, PANEL, nr) as strip:
                    part = Group(decoder, whole.header + strip, whole.rows + strip)
                    _Run(part, strip, nr, rows, a.strides[3], step, depth.at_most(step + _RUN)).add_to(totals + strip)
            with f.loop(0, (bottom - i).at_most(mr)) as row, f.loop(0, (right - j).at_most(PANEL), lanes) as column:
                sums = (totals + row * PANEL + column).load(DType.f32, lanes)
                output.store(sums, output.row(*batch, i + row, j + column), right - j - column)
    return f.source

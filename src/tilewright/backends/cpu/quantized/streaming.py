"""The kernel for a few rows: b is read once, and each group's sums are scaled at its end.

A task first widens its rows of a. Codes are expanded in registers or, if a microtile's sums leave none for that,
once for all rows into L1.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from itertools import product
from operator import add
from typing import NamedTuple

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.epilogue import OutputWriter
from tilewright.backends.cpu.ir import BIT, F32, Number, Value, Variable
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.quantized.decoder import Decoder, Group, in_column_order
from tilewright.backends.cpu.sweep_code import across_lanes
from tilewright.dtypes import DType
from tilewright.ops.coding import PANEL, Coding
from tilewright.scalar.expr import Expr

RUN = 128  # steps that stay in L1 while each strip of the panel takes its turn
LINE = 16  # floats
_AHEAD_BYTES = 6144
# See `Group.masked`. Steps that share a chain need the same place. One row has registers for two chains, which spares
# an operation. The top code always moves, as it would make its word negative.
_SHARED_PLACES = (0, 0), (8, 8), (16, 16), (24, 24)
_OWN_PLACES = (0, 4), (8, 12), (16, 20), (24, 0)


class _Microtile:
    """Sums for each row and vector. Steps take its chains in turn."""

    def __init__(self, rows: list[Pointer], vectors: int, lanes: int, chains: int = 1) -> None:
        self.rows, self.vectors, self.lanes = rows, vectors, lanes
        zero = rows[0].address.function.constant(0, F32, lanes)
        self.chains = [[[Variable(zero) for _ in range(vectors)] for _ in rows] for _ in range(chains)]

    def add(self, step: Value, weights: Callable[[int], Value], turn: int = 0) -> None:
        """The longer side is the outer loop, so that only the shorter waits in registers."""
        factor = cache(lambda row: (self.rows[row] + step).load(DType.f32).splat(self.lanes))
        weights, cells = cache(weights), list(product(range(len(self.rows)), range(self.vectors)))
        for row, vector in cells if len(self.rows) > self.vectors else sorted(cells, key=lambda cell: cell[1]):
            total = self.chains[turn % len(self.chains)][row][vector]
            total.set(factor(row).fma(weights(vector), total.get()))

    def sums(self, turn: int = 0) -> list[list[Value]]:
        return [[total.get() for total in totals] for totals in self.chains[turn]]


class _Run(NamedTuple):
    """A group's steps `first` to `last`, for `nr` columns from `strip` on. Rows of a start with the group."""

    group: Group
    strip: Value
    nr: int
    first: Value
    last: Value

    @property
    def lanes(self) -> int:
        return self.group.decoder.lanes

    def steps(self) -> Iterator[tuple[Value, Value, int]]:
        """The body of a loop: each step, its row of bytes, and its place in those."""
        f, in_byte = self.first.function, self.group.decoder.coding.steps_in_byte
        # Each strip asks for its share of the next run, so that memory is never idle. An eighth more covers headers.
        first, last, pace = self.first // in_byte, self.last // in_byte, self.nr * 9 // 8
        start = self.group.rows + first * PANEL + self.strip // self.nr * (last - first) * pace + _AHEAD_BYTES
        ahead = Variable(start.address)
        with f.loop(first, last) as byte_row:
            Pointer(ahead.get(), DType.i8).prefetch()
            ahead.set((Pointer(ahead.get(), DType.i8) + pace).address)
            for place in range(in_byte):
                yield byte_row * in_byte + place, byte_row, place
        with f.when(self.last % in_byte > 0):
            yield self.last - 1, last, 0

    def centred_sums(self, rows: list[Pointer]) -> list[list[Value]]:
        tile = _Microtile(rows, self.nr // self.lanes, self.lanes)
        for step, byte_row, place in self.steps():
            tile.add(step, lambda vector: self.group.centred(byte_row, vector * self.lanes)[place])  # noqa: B023
        return tile.sums()

    def masked_sums(self, rows: list[Pointer], row_sums: Pointer) -> list[list[Value]]:
        """Of int4 codes that stay where they lie in their words. That factor and the zero points come off the sums."""
        places, chains = (_OWN_PLACES, 2) if len(rows) == 1 else (_SHARED_PLACES, 1)
        tile, found = _Microtile(rows, len(places), self.lanes, chains), []
        for step, byte_row, half in self.steps():
            tile.add(step, lambda j: self.group.masked(byte_row, j, half, places[j][half]), half)  # noqa: B023
        for row in range(len(rows)):
            plain = [
                reduce(add, (tile.sums(half)[row][j] * 2.0 ** -places[j][half] for half in range(chains)))
                for j in range(len(places))
            ]
            less, ordered = ((row_sums + row).load(DType.f32) * -1).splat(self.lanes), in_column_order(plain)
            found.append([less.fma(self.group.zeros(j * self.lanes), each) for j, each in enumerate(ordered)])
        return found

    def stage(self, staging: Pointer) -> None:
        for step, byte_row, place in self.steps():
            for column in range(0, self.nr, self.lanes):
                (staging + (step - self.first) * self.nr + column).store(self.group.centred(byte_row, column)[place])

    def staged_sums(self, rows: list[Pointer], staging: Pointer) -> list[list[Value]]:
        tile = _Microtile(rows, self.nr // self.lanes, self.lanes)
        with self.first.function.loop(self.first, self.last) as step:
            line = staging + (step - self.first) * self.nr
            tile.add(step, lambda vector: (line + vector * self.lanes).load(DType.f32, self.lanes))
        return tile.sums()

    def add_scaled(self, sums: list[list[Value]], totals: Pointer) -> None:
        for row, vectors in enumerate(sums):
            for column, values in zip(range(0, self.nr, self.lanes), vectors, strict=True):
                cell = totals + row * PANEL + column
                cell.store(values.fma(self.group.scales(column), cell.load(DType.f32, self.lanes)))


def is_masked(coding: Coding, nr: int, lanes: int) -> bool:
    return coding.format == "int4" and nr == 4 * lanes


def _widen(source: Pointer, stride: Number, k: Value, target: Pointer, lanes: int) -> None:
    f = k.function
    with f.loop(0, k, lanes) as step:
        for is_whole in f.either(k - step >= lanes):
            count = None if is_whole else k - step
            (target + step).store((source + step * stride).load(DType.f32, lanes, count, stride))


def _sum_of(row: Pointer, first: Value, last: Value, lanes: int) -> tuple[Value, Value]:
    """And whether the values are small enough for `masked_sums`, whose terms are up to 2²⁴ times too large."""
    total, size = (Variable(first.function.constant(0, F32, lanes)) for _ in range(2))
    with first.function.loop(first, last, lanes) as step:
        values = (row + step).load(DType.f32, lanes, last - step)
        total.set(total.get() + values)
        size.set(size.get() + values.intrinsic("fabs"))
    return across_lanes(add, total.get()), across_lanes(add, size.get()) < 2.0**96


@cache
def source(forms: tuple[Form, ...], lanes: int, mr: int, nr: int, is_staged: bool, expr: Expr, scalars: int) -> str:
    coding = forms[1].coding
    assert coding
    with new_task("streaming") as f:
        block, task, scratch = f.arguments
        (a, b, *outputs), scalar_values, (inner_batch, m, n, k, mc, nc, group) = unpack(block, forms, scalars, 7)
        output = OutputWriter(expr, DType.f32, outputs, scalar_values)
        decoder, across, down = Decoder(coding, lanes, b.base, group, k), n.blocks_of(nc), m.blocks_of(mc)
        left, top, matrix = task % across * nc, task // across % down * mc, task // across // down
        batch, right, height = (matrix // inner_batch, matrix % inner_batch), n.at_most(left + nc), mc.at_most(m - top)
        staging, whole_height = Pointer(scratch, DType.f32), height.blocks_of(mr) * mr
        wide, pitch = staging + RUN * nr, (k.blocks_of(LINE) | 1) * LINE  # rows spread over the sets of L1
        totals, has_row_sums = wide + height * pitch, is_masked(coding, nr, lanes) and not is_staged

        def row_at(i: Value, index: Value) -> Pointer:
            """Those past the end repeat the last one, and are never stored."""
            return wide + i.at_most(height - 1) * pitch + index * group

        def runs() -> Iterator[tuple[Value, Value, Value, Pointer]]:
            """The body of a loop: the group, the first and last steps, and where the rows' sums over those lie."""
            with f.loop(0, k.blocks_of(group)) as index:
                depth = (k - index * group).at_most(group)
                with f.loop(0, depth, RUN) as step:
                    number = index * group.blocks_of(RUN) + step // RUN
                    yield index, step, depth.at_most(step + RUN), totals + (number + PANEL) * whole_height

        with f.loop(0, height) as i:
            _widen(a.at(*batch, top + i, f.constant(0)), a.strides[3], k, wide + i * pitch, lanes)
        may_mask = Variable(f.constant(1, BIT))
        for index, first, last, row_sums in runs() if has_row_sums else ():
            with f.loop(0, whole_height) as i:
                total, is_modest = _sum_of(row_at(i, index), first, last, lanes)
                (row_sums + i).store(total)
                may_mask.set(may_mask.get() & is_modest)
        with f.loop(left, right, PANEL) as j:
            with f.loop(0, whole_height) as row:
                (totals + row * PANEL).store(f.constant(0, F32, PANEL))
            for index, first, last, row_sums in runs():
                whole = decoder.group_at(j, index)
                with f.loop(0, PANEL, nr) as strip:
                    part = Group(decoder, whole.header + strip, whole.rows + strip)
                    run = _Run(part, strip, nr, first, last)
                    if is_staged:
                        run.stage(staging)
                    with f.loop(0, height, mr) as i:
                        rows, cells = [row_at(i + row, index) for row in range(mr)], totals + i * PANEL + strip
                        if is_staged:
                            run.add_scaled(run.staged_sums(rows, staging), cells)
                        else:
                            for is_masking in f.either(may_mask.get()) if has_row_sums else [False]:
                                found = run.masked_sums(rows, row_sums + i) if is_masking else run.centred_sums(rows)
                                run.add_scaled(found, cells)
            with f.loop(0, height) as row, f.loop(0, (right - j).at_most(PANEL), lanes) as column:
                sums = (totals + row * PANEL + column).load(DType.f32, lanes)
                output.store(sums, output.row(*batch, top + row, j + column), right - j - column)
    return f.source

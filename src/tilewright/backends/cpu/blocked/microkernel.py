"""One microtile: mr × nr sums in registers, and their way to the output."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.backends.cpu.arguments import Form
from tilewright.backends.cpu.epilogue import OutputWriter, instructions
from tilewright.backends.cpu.ir import BF16, Function, Number, Value, Variable, vector
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.dtypes import DType
from tilewright.scalar.expr import Expr

UNROLL = 4
_MOST_UNROLLED_INSTRUCTIONS = 8


@dataclass(frozen=True)
class Code:
    """All that the generated code depends on."""

    forms: tuple[Form, ...]
    dtype: DType
    lanes: int
    mr: int
    nr: int
    epilogue: Expr
    scalars: int
    pack_a: bool = False
    pack_b: bool = False
    prefetch_b: bool = False
    streams_b: int = 0  # lines of the next prepacked block that are asked for in each UNROLL steps
    dense_taps: bool = False
    skips_padding: bool = False  # a tap that finds only padding under a microtile is left out
    pairs: bool = False  # the operands stay bf16, and one instruction takes two steps
    interleaves: bool = False  # the block of b is put in pairs once, in place of each time that it is read
    halves_last_panel: bool = False  # a panel that is at most half full takes half of the microkernel
    scales: tuple[tuple[str, Form], ...] = ()  # named operands that follow the `forms`

    @property
    def factors(self) -> DType:
        return DType.bf16 if self.pairs else self.dtype

    @property
    def finishes_in_registers(self) -> bool:
        """A long epilogue would take too long to compile once for every register."""
        out, *sides = (form.strides[-1] for form in self.forms[2:])
        return out == 1 and None not in sides and instructions(self.epilogue) <= _MOST_UNROLLED_INSTRUCTIONS


class Panel(NamedTuple):
    """nr columns of b. Each step along k is `pitch` elements on, and each tap of a filter `tap_pitch`.

    Columns from `seam` on, if there is one, lie in a second prepacked panel, `apart` elements after the first.
    """

    start: Pointer
    pitch: Number
    tap_pitch: Number = 0
    seam: int = 0
    apart: Number = 0

    def at(self, k: Value, column: int) -> Pointer:
        row = self.start + k * self.pitch
        return row + self.apart + (column - self.seam) if 0 < self.seam <= column else row + column

    def at_tap(self, tap: Value) -> "Panel":
        return Panel(self.start + tap * self.tap_pitch, self.pitch)

    def interleaved(self, k: Value, column: int, lanes: int) -> Value:
        """A vector of bf16 from each of two steps, with each column's two side by side."""
        first, second = (self.at(k + step, column).load(DType.bf16, lanes) for step in (0, 1))
        return first.shuffle(second, [step * lanes + lane for lane in range(lanes) for step in (0, 1)])


class Microtile:
    def __init__(self, f: Function, code: Code) -> None:
        self.f, self.code = f, code
        zero = f.constant(0, STORAGE[code.dtype], code.lanes)
        self.columns = range(0, code.nr, code.lanes)
        self.sums = [[Variable(zero) for _ in self.columns] for _ in range(code.mr)]

    def left_half(self) -> "Microtile":
        half, vectors = copy(self), len(self.columns) // 2
        half.columns, half.sums = self.columns[:vectors], [sums[:vectors] for sums in self.sums]
        return half

    def add_products(self, a: Sequence[Pointer], b: Sequence[Value]) -> None:
        """One step: an element for each row, times a vector for each column."""
        for element, sums in zip(a, self.sums, strict=True):
            factor = element.load(self.code.dtype).splat(self.code.lanes)
            for columns, total in zip(b, sums, strict=True):
                total.set(factor.fma(columns, total.get()))

    def add_pair_products(self, a: Sequence[Pointer], b: Sequence[Value]) -> None:
        """The same for two steps of bf16, which lie side by side."""
        f, pairs = self.f, vector(BF16, 2 * self.code.lanes)
        for pair, sums in zip(a, self.sums, strict=True):
            factor = pair.to(DType.f32).load(DType.f32).splat(self.code.lanes)
            for columns, total in zip(b, sums, strict=True):
                operands = (f.emit("bitcast", operand, pairs) for operand in (factor, columns))
                total.set(f.intrinsic("x86.avx512bf16.dpbf16ps.512", [], total.type, total.get(), *operands))

    def _step(self, rows: Sequence[Pointer], panel: Panel, k: Value) -> None:
        b = [panel.at(k, column).load(self.code.dtype, self.code.lanes) for column in self.columns]
        self.add_products([row + k for row in rows], b)

    def _two_steps(self, rows: Sequence[Pointer], panel: Panel, k: Value) -> None:
        lanes = self.code.lanes
        if self.code.interleaves:
            b = [panel.at(k, 2 * column).load(DType.bf16, 2 * lanes) for column in self.columns]
        else:
            b = [panel.interleaved(k, column, lanes) for column in self.columns]
        self.add_pair_products([row + k for row in rows], b)

    def multiply(
        self, rows: Sequence[Pointer], panel: Panel, depth: Value, prefetch: Callable[[Value], None] = lambda k: None
    ) -> None:
        """sums[i, j] += Σ rows[i][k] · panel[k, j], for k below `depth`. `prefetch` runs every UNROLL steps.

        Panels are left to the hardware's prefetcher: asking for the next block too was measured to cost up to a fifth.
        """
        advance, stride = (self._two_steps, 2) if self.code.pairs else (self._step, 1)
        unrolled = depth - depth % UNROLL
        with self.f.loop(0, unrolled, UNROLL) as k:
            prefetch(k)
            for offset in range(0, UNROLL, stride):
                advance(rows, panel, k + offset)
        with self.f.loop(unrolled, depth - depth % stride, stride) as k:
            advance(rows, panel, k)
        if self.code.pairs:
            with self.f.when(depth % 2 > 0):
                self._step(rows, panel, depth - 1)

    def cells(self, memory: Pointer) -> list[tuple[Pointer, Variable]]:
        flat = (total for sums in self.sums for total in sums)
        return [(memory + index * self.code.lanes, total) for index, total in enumerate(flat)]

    def add(self, memory: Pointer) -> None:
        for cell, total in self.cells(memory):
            total.set(total.get() + cell.load(self.code.dtype, self.code.lanes))

    def spill(self, memory: Pointer) -> None:
        for cell, total in self.cells(memory):
            cell.store(total.get())

    def finish(self, output: OutputWriter, rows: Sequence[Sequence[Pointer]], height: Value) -> None:
        """Straight from the registers, for a tile of full width."""
        for index, (row, sums) in enumerate(zip(rows, self.sums, strict=True)):
            with self.f.when(height > index):
                for column, total in zip(self.columns, sums, strict=True):
                    output.store(total.get(), output.moved(row, self.f.constant(column)))


def prefetch_rows(first: Pointer, pitch: Number, mr: int, step: Value) -> None:
    """Of the next strip of a, every UNROLL steps. They take turns, so that each line is asked for once."""
    for row in range(0, mr, UNROLL):
        (first + (step // UNROLL % UNROLL + row) * pitch + step).prefetch(level=2)


def row_pieces(code: Code, width: Value) -> Iterator[tuple[Value, int, Value | None]]:
    """Emits its caller's loop body for a row of a microtile, and gives it the column, the lanes and their count.

    A whole row is one long vector, so that the long chains of an epilogue run side by side.
    """
    f = width.function
    for is_whole in f.either(width >= code.nr):
        if is_whole:
            yield f.constant(0), code.nr, None
        else:
            with f.loop(0, width, code.lanes) as column:
                yield column, code.lanes, width - column


def finish_spilled(
    code: Code,
    tile: Pointer,
    height: Value,
    width: Value,
    output: OutputWriter,
    row_at: Callable[[Value], list[Pointer]],
) -> None:
    f, column_stride = height.function, output.views[0].strides[-1]
    with f.loop(0, height) as i:
        row = row_at(i)
        for j, lanes, count in row_pieces(code, width):
            cell = tile + i * code.nr + j
            arguments = cell.load(code.dtype, lanes), output.moved(row, j), count
            if column_stride == 1:
                output.store(*arguments)
            else:
                cell.store(output.result(*arguments))
    if column_stride != 1:
        # A scatter is slower than single stores, and these run down the columns, where the output is likely dense.
        indices = [(height - 1).at_most(i) for i in range(code.mr)]
        targets = [row_at(i)[0] for i in indices]
        with f.loop(0, width) as j:
            for i, target in zip(indices, targets, strict=True):
                (target + j * column_stride).store((tile + i * code.nr + j).load(code.dtype))

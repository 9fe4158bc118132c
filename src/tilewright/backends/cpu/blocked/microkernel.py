"""One microtile: mr × nr sums in registers, and their way to the output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.backends.cpu.arguments import Form
from tilewright.backends.cpu.epilogue import Output, instructions
from tilewright.backends.cpu.ir import Function, Number, Value, Variable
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
    pack_a: bool
    pack_b: bool
    epilogue: Expr
    scalars: int
    prefetch_b: bool
    dense_taps: bool

    @property
    def finishes_in_registers(self) -> bool:
        """A long epilogue would take too long to compile once for every register."""
        out, *sides = (form.strides[-1] for form in self.forms[2:])
        return out == 1 and None not in sides and instructions(self.epilogue) <= _MOST_UNROLLED_INSTRUCTIONS


class Panel(NamedTuple):
    """nr columns of b. Each step along k is `pitch` elements on, and each tap of a filter `tap_pitch`."""

    start: Pointer
    pitch: Number
    tap_pitch: Number = 0


class Microtile:
    def __init__(self, f: Function, code: Code) -> None:
        self.f, self.code = f, code
        zero = f.constant(0, STORAGE[code.dtype], code.lanes)
        self.columns = range(0, code.nr, code.lanes)
        self.sums = [[Variable(zero) for _ in self.columns] for _ in range(code.mr)]

    def multiply(
        self, rows: Sequence[Pointer], panel: Panel, depth: Value, prefetch: Callable[[Value], None] = lambda k: None
    ) -> None:
        """sums[i, j] += Σ rows[i][k] · panel[k, j], for k below `depth`. `prefetch` runs every UNROLL steps.

        Panels are left to the hardware's prefetcher: asking for the next block too was measured to cost up to a fifth.
        """
        dtype, lanes = self.code.dtype, self.code.lanes

        def step(k: Value) -> None:
            b = [(panel.start + k * panel.pitch + column).load(dtype, lanes) for column in self.columns]
            for row, sums in zip(rows, self.sums, strict=True):
                a = (row + k).load(dtype).splat(lanes)
                for factor, total in zip(b, sums, strict=True):
                    total.set(a.fma(factor, total.get()))

        unrolled = depth - depth % UNROLL
        with self.f.loop(0, unrolled, UNROLL) as k:
            prefetch(k)
            for offset in range(UNROLL):
                step(k + offset)
        with self.f.loop(unrolled, depth) as k:
            step(k)

    def cells(self, memory: Pointer) -> list[tuple[Pointer, Variable]]:
        flat = (total for sums in self.sums for total in sums)
        return [(memory + index * self.code.lanes, total) for index, total in enumerate(flat)]

    def add(self, memory: Pointer) -> None:
        for cell, total in self.cells(memory):
            total.set(total.get() + cell.load(self.code.dtype, self.code.lanes))

    def spill(self, memory: Pointer) -> None:
        for cell, total in self.cells(memory):
            cell.store(total.get())

    def finish(self, output: Output, rows: Sequence[Sequence[Pointer]], height: Value) -> None:
        """Straight from the registers, for a tile of full width."""
        for index, (row, sums) in enumerate(zip(rows, self.sums, strict=True)):
            with self.f.when(height > index):
                for column, total in zip(self.columns, sums, strict=True):
                    output.store(total.get(), output.moved(row, self.f.constant(column)))


def finish_spilled(
    code: Code, tile: Pointer, height: Value, width: Value, output: Output, row_at: Callable[[Value], list[Pointer]]
) -> None:
    f, lanes, column_stride = height.function, code.lanes, output.views[0].strides[-1]
    with f.loop(0, height) as i:
        row = row_at(i)
        with f.loop(0, width, lanes) as j:
            cell = tile + i * code.nr + j
            for whole in f.either(width - j >= lanes):
                arguments = cell.load(code.dtype, lanes), output.moved(row, j), None if whole else width - j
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

"""Convolution whose groups are narrower than a vector: depthwise, and groups of 2, 4 or 8 channels.

Vectors run along the channels, across groups. A group of `width` channels keeps `width` sums for each vector: in sum
d, lane c gathers what input channel c gives to filter c xor d. So the inner loop needs no shuffle, and the sums are
brought to their filters' lanes once, at the end. Depthwise convolution is the case of width 1.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import product
from operator import add
from typing import NamedTuple

from tilewright.backends.cpu.arguments import Form, StridedPointer, new_task, unpack
from tilewright.backends.cpu.choices import DepthwiseChoices
from tilewright.backends.cpu.epilogue import OutputWriter, instructions
from tilewright.backends.cpu.ir import Value, Variable
from tilewright.backends.cpu.launch import Job
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.backends.cpu.schedule import FMA_LATENCY, fma_cycles
from tilewright.backends.cpu.windows import AXIS_WORDS, WindowAxis, WindowSchedule
from tilewright.dtypes import DType
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import require
from tilewright.scalar.expr import Expr
from tilewright.tile.parts import Group

_MOST_UNROLLED_TAPS = 7
_SCATTERED_ELEMENT = 6  # cycles


class _Code(NamedTuple):
    forms: tuple[Form, ...]
    dtype: DType
    lanes: int
    pixels: int
    vectors: int
    width: int
    columns: tuple[int, int, int]  # how many taps of a filter's row are unrolled, the stride and the dilation
    epilogue: Expr
    scalars: int

    @property
    def panel(self) -> int:
        return self.forms[1].panel

    @property
    def reach(self) -> list[int]:
        """The input pixels under a microtile's unrolled taps. Each is loaded once."""
        taps, stride, dilation = self.columns
        return sorted({pixel * stride + tap * dilation for pixel, tap in product(range(self.pixels), range(taps))})


@dataclass(frozen=True)
class DepthwiseSchedule(WindowSchedule[DepthwiseChoices]):
    """A microtile is mr pixels of a row by nr channels. A task is about mc pixels, in whole rows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        c, lanes = self.choices, self.lanes
        require(c.nr % lanes == 0, f"nr={c.nr} must be whole vectors of {lanes}")
        self.require_registers(c.mr * (c.nr // lanes * self.width + 1) + 1)

    @property
    def copies_filters(self) -> bool:
        return not self.problem.b.panel

    @property
    def repeats(self) -> int:
        return self.problem.b.shape[0] // (self.problem.groups * self.width)

    @property
    def width(self) -> int:
        return self.problem.b.shape[1]

    @property
    def rows(self) -> int:
        return ceil_div(self.choices.mc, self.problem.out.shape[3])

    @property
    def parts(self) -> list[Group]:
        images, _, height, _ = self.problem.out.shape
        return [Group("tasks", ceil_div(images * height, self.rows))]

    @cached_property
    def launches(self) -> list[Job]:
        c, epilogue, (images, channels, height, _) = self.choices, self.problem.epilogue, self.problem.out.shape
        operands, tasks, across = [self.images, self.filters, *self.outputs], self.parts[0].size, self.axes[1]
        forms = tuple(Form.of(operand.tensor) for operand in operands)
        columns = (across.taps if across.taps <= _MOST_UNROLLED_TAPS else 1, across.stride, across.dilation)
        microtile = c.mr, c.nr // self.lanes, self.width
        code = _Code(forms, self.dtype, self.lanes, *microtile, columns, epilogue.expr, epilogue.scalars)
        launch = self.launch(
            "depthwise",
            "convolve with vectors across the groups",
            partial(_source, code),
            operands,
            [*self.axes[0], *self.axes[1], images * height, self.rows, channels],
            tasks,
            self._limits(code),
        )
        return [*self.copies, launch]

    def _limits(self, code: _Code) -> dict[str, float]:
        images, channels, height, width = self.problem.out.shape
        rounds, results = self.axes[0].taps * self.axes[1].taps // code.columns[0], code.pixels * code.vectors
        weights, inputs = code.columns[0] * code.width * code.vectors, len(code.reach)
        alive = min(inputs, code.pixels * code.columns[1] + 1) + 1  # the inputs under one tap, and its weight
        spilled = max(0, results * code.width + alive - self.machine.vector_registers)
        step = fma_cycles(self.machine, weights * code.pixels, weights + inputs * code.vectors) + 8 * spilled
        step = max(step, code.columns[0] * FMA_LATENCY)
        scattered = _SCATTERED_ELEMENT * code.lanes * sum(form.strides[-1] is None for form in code.forms[2:])
        cycles = rounds * step + results * (2 * code.width + instructions(code.epilogue) + scattered) + 30
        tiles = images * height * ceil_div(width, code.pixels) * ceil_div(channels, self.choices.nr)
        return {
            "FMA units": tiles * cycles / self.machine.clock_hz,
            "memory": 0.4 * self.problem.least_bytes / self.bandwidth,
        }


@dataclass(frozen=True)
class _Row:
    """Emits the microtiles of one row of the output."""

    code: _Code
    images: StridedPointer
    weights: Pointer
    zeros: Pointer
    output: OutputWriter
    vertical: WindowAxis[Value]
    horizontal: WindowAxis[Value]
    image: Value
    p: Value

    def microtile(self, q: Value, channel: Value, vectors: int, count: Value | None = None) -> None:
        f, code, vertical, horizontal = q.function, self.code, self.vertical, self.horizontal
        zero, offsets = f.constant(0, STORAGE[code.dtype], code.lanes), range(0, vectors * code.lanes, code.lanes)
        sums = [[[Variable(zero) for _ in range(code.width)] for _ in offsets] for _ in range(code.pixels)]
        unrolled, stride, dilation = code.columns
        with f.loop(0, vertical.taps) as r:
            y = self.p * vertical.stride + r * vertical.dilation - vertical.before
            with f.when(y.within(vertical.extent)), f.loop(0, horizontal.taps, unrolled) as s:
                first = q * stride + s * dilation - horizontal.before
                pixels = {
                    x: self.zeros.unless(
                        (first + x).within(horizontal.extent), self.images.at(self.image, y, first + x, channel)
                    )
                    for x in code.reach
                }
                row = self.weights + (r * horizontal.taps + s) * code.width * code.panel
                for vector, offset in enumerate(offsets):
                    values = {x: (pixel + offset).load(code.dtype, code.lanes, count) for x, pixel in pixels.items()}
                    lane = (channel + offset) % code.panel
                    column = (channel + offset - lane) * vertical.taps * horizontal.taps * code.width + lane
                    for tap, diagonal in product(range(unrolled), range(code.width)):
                        start = row + column + (tap * code.width + diagonal) * code.panel
                        weight = start.load(code.dtype, code.lanes, count)
                        for pixel, totals in enumerate(sums):
                            total = totals[vector][diagonal]
                            total.set(values[pixel * stride + tap * dilation].fma(weight, total.get()))
        for pixel, totals in enumerate(sums):
            with f.when(q + pixel < horizontal.positions):
                for offset, diagonals in zip(offsets, totals, strict=True):
                    where = self.output.row(self.image, self.p, q + pixel, channel + offset)
                    self.output.store(_to_their_filters([total.get() for total in diagonals]), where, count)


def _to_their_filters(sums: list[Value]) -> Value:
    return reduce(add, (x.shuffle(x, [lane ^ diagonal for lane in range(x.lanes)]) for diagonal, x in enumerate(sums)))


@cache
def _source(code: _Code) -> str:
    lanes, nr = code.lanes, code.vectors * code.lanes
    with new_task("depthwise") as f:
        block, task, scratch = f.arguments
        (images, weights, *outputs), scalars, sizes = unpack(block, code.forms, code.scalars, 2 * AXIS_WORDS + 3)
        vertical, horizontal = WindowAxis(*sizes[:AXIS_WORDS]), WindowAxis(*sizes[AXIS_WORDS:-3])
        all_rows, rows, channels = sizes[-3:]
        output, zeros = OutputWriter(code.epilogue, code.dtype, outputs, scalars), Pointer(scratch, images.base.dtype)
        for offset in range(0, nr, lanes):
            (zeros + offset).store(f.constant(0, STORAGE[code.dtype], lanes))
        with f.loop(task * rows, all_rows.at_most(task * rows + rows)) as index:
            where = index // vertical.positions, index % vertical.positions
            row = _Row(code, images, weights.base, zeros, output, vertical, horizontal, *where)
            whole = channels - channels % nr
            # Wide groups have many weights, which stay in L1 if each vector of channels does the whole row.
            stretch = code.pixels if code.width == 1 else horizontal.positions
            with f.loop(0, horizontal.positions, stretch) as start:
                with f.loop(0, whole, nr) as channel, f.loop(start, start + stretch, code.pixels) as q:
                    row.microtile(q, channel, code.vectors)
                with f.loop(whole, channels, lanes) as channel, f.loop(start, start + stretch, code.pixels) as q:
                    row.microtile(q, channel, 1, channels - channel)
    return f.source

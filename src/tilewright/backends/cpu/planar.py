"""Convolution of channels-first images where they lie: vectors run along their rows, and nothing is copied.

A microtile is mr filters by nc pixels. So no lane is idle for want of channels or filters, as it would be in a blur.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.blocked.microkernel import Code, Microtile, finish_spilled
from tilewright.backends.cpu.choices import PlanarChoices
from tilewright.backends.cpu.epilogue import OutputWriter, instructions
from tilewright.backends.cpu.ir import I32, Function, Value
from tilewright.backends.cpu.launch import Job
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.schedule import CpuSchedule, fma_cycles, l2_bytes_per_cycle
from tilewright.backends.cpu.windows import AXIS_WORDS, WindowAxis, axes_of
from tilewright.ops.conv import Conv
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import require
from tilewright.tile.parts import Group

_MOST_WIDTH = 1 << 30  # lanes are numbered in 32 bits
_MICROTILE_CYCLES, _TAP_CYCLES = 60, 4


def suits_planar(problem: Conv) -> bool:
    has_dense_rows = all(tensor.is_contiguous_along(3) for tensor in (problem.a, problem.out))
    width = problem.a.shape[3] + problem.horizontal.before + problem.horizontal.after
    return has_dense_rows and problem.horizontal.stride == 1 and not problem.b.panel and width < _MOST_WIDTH


@dataclass(frozen=True)
class PlanarSchedule(CpuSchedule[Conv, PlanarChoices]):
    """A task is about mc pixels, in whole rows, for all the filters of one group."""

    def __post_init__(self) -> None:
        super().__post_init__()
        c = self.choices
        require(c.nc % self.lanes == 0, f"nc={c.nc} must be whole vectors of {self.lanes}")
        self.require_registers((c.mr + 1) * (c.nc // self.lanes) + 1)

    @property
    def rows(self) -> int:
        return ceil_div(self.choices.mc, self.problem.out.shape[3])

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.choices.mc, max(self.problem.extents[2], 1)

    @property
    def parts(self) -> list[Group]:
        images, _, height, _ = self.problem.out.shape
        return [Group("tasks", images * ceil_div(height, self.rows), self.problem.groups)]

    @cached_property
    def launches(self) -> list[Job]:
        c, problem, tasks = self.choices, self.problem, self.parts[0].size
        forms, epilogue = tuple(map(Form.of, problem.tensors)), problem.epilogue
        vertical, horizontal = axes_of(problem)
        launch = self.launch(
            "planar",
            "convolve with vectors along the rows",
            partial(_source, Code(forms, self.dtype, self.lanes, c.mr, c.nc, epilogue.expr, epilogue.scalars)),
            self.given,
            [*vertical, *horizontal, problem.groups, problem.extents[2], problem.b.shape[1], self.rows],
            tasks,
            self._limits(),
        )
        return [launch]

    def _limits(self) -> dict[str, float]:
        c, problem, machine, vectors = self.choices, self.problem, self.machine, self.choices.nc // self.lanes
        (groups, _, filters, depth), (images, _, height, width) = problem.extents, problem.out.shape
        _, channels, r, s = problem.b.shape
        # A vector of pixels mostly straddles two cache lines, and so counts as two loads.
        step = fma_cycles(machine, c.mr * vectors, c.mr + 2 * vectors) + 1
        if channels * r * (vectors + 1) * machine.vector_bytes > machine.l1.nbytes // 2:
            step += (vectors + 1) * machine.vector_bytes / l2_bytes_per_cycle(machine) / 2
        finish = c.mr * vectors * (3 + instructions(problem.epilogue.expr))
        cycles = depth * step + r * s * _TAP_CYCLES + finish + _MICROTILE_CYCLES
        cycles *= images * groups * height * ceil_div(width, c.nc) * ceil_div(filters, c.mr)
        return {"FMA units": cycles / machine.clock_hz, "memory": 0.4 * problem.least_bytes / self.bandwidth}


class _Task:
    def __init__(self, f: Function, code: Code) -> None:
        block, index, scratch = f.arguments
        (self.x, self.w, *outputs), scalars, sizes = unpack(block, code.forms, code.scalars, 2 * AXIS_WORDS + 4)
        self.f, self.code, self.scratch = f, code, Pointer(scratch, code.dtype)
        self.output = OutputWriter(code.epilogue, code.dtype, outputs, scalars)
        self.vertical, self.horizontal = WindowAxis(*sizes[:AXIS_WORDS]), WindowAxis(*sizes[AXIS_WORDS:-4])
        groups, self.filters, self.channels, self.rows = sizes[-4:]
        down = self.vertical.positions.blocks_of(self.rows)
        self.image, self.group, self.top = index // down // groups, index // down % groups, index % down * self.rows

    def emit(self) -> None:
        f, code, width, first = self.f, self.code, self.horizontal.positions, self.group * self.filters
        with (
            f.loop(self.top, self.vertical.positions.at_most(self.top + self.rows)) as p,
            f.loop(0, width, code.nr) as q,
            f.loop(first, first + self.filters, code.mr) as k,
        ):
            count, pixels = (first + self.filters - k).at_most(code.mr), (width - q).at_most(code.nr)
            self._multiply(k, count, p, q).spill(self.scratch)
            finish_spilled(code, self.scratch, count, pixels, self.output, partial(self._output_row, k, p, q))

    def _output_row(self, k: Value, p: Value, q: Value, row: Value) -> list[Pointer]:
        return self.output.row(self.image, k + row, p, q)

    def _multiply(self, k: Value, count: Value, p: Value, q: Value) -> Microtile:
        """Filters past the `count` repeat the last one, and are never stored."""
        f, code, vertical, horizontal = self.f, self.code, self.vertical, self.horizontal
        tile, filters = Microtile(f, code), [k + (count - 1).at_most(row) for row in range(code.mr)]
        width = horizontal.extent.convert("trunc", I32)
        with f.loop(0, horizontal.taps) as s:
            x = q + s * horizontal.dilation - horizontal.before
            xs = f.lane_numbers(code.lanes, I32) + x.convert("trunc", I32)
            for is_inside in f.either((x >= 0) & (horizontal.extent >= x + code.nr)):
                masks = [(column, None if is_inside else (xs + column).within(width)) for column in tile.columns]
                with f.loop(0, self.channels) as channel, f.loop(0, vertical.taps) as r:
                    y = p * vertical.stride + r * vertical.dilation - vertical.before
                    with f.when(y.within(vertical.extent)):
                        row = self.x.at(self.image, self.group * self.channels + channel, y, x)
                        pixels = [(row + column).load_where(code.dtype, code.lanes, live) for column, live in masks]
                        tile.add_products([self.w.at(each, channel, r, s) for each in filters], pixels)
        return tile


@cache
def _source(code: Code) -> str:
    with new_task("planar") as f:
        _Task(f, code).emit()
    return f.source

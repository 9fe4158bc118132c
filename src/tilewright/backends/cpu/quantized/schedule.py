"""Products with quantised weights: what is legal, and what each kernel costs."""

from dataclasses import dataclass
from functools import cached_property, partial

from tilewright.backends.cpu.arguments import Form
from tilewright.backends.cpu.blocked.schedule import MatmulSchedule
from tilewright.backends.cpu.choices import StreamingChoices
from tilewright.backends.cpu.launch import Job
from tilewright.backends.cpu.quantized import streaming
from tilewright.backends.cpu.quantized.blocked import ExpandingTask
from tilewright.backends.cpu.schedule import CpuSchedule, fma_cycles
from tilewright.dtypes import DType
from tilewright.ops.coding import PANEL, Coding
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import require
from tilewright.tile.parts import Group

_EXPANDING = 2.5  # FMAs take as long as expanding one vector


def _coding(problem: Matmul) -> Coding:
    assert problem.b.coding
    require(problem.dtype is not DType.f64, "quantised weights multiply bf16, f16 or f32, not f64")
    return problem.b.coding


@dataclass(frozen=True)
class ExpandingSchedule(MatmulSchedule):
    def __post_init__(self) -> None:
        super().__post_init__()
        is_whole = self.kc % _coding(self.problem).steps_in_byte == 0 or self.kc >= self.extents[3]
        require(is_whole, f"kc={self.kc} must be even, as a byte holds two steps")

    @cached_property
    def pack_b(self) -> bool:
        return True

    @cached_property
    def launches(self) -> list[Job]:
        coding = _coding(self.problem)
        sizes = [self.problem.out.shape[1], *self.a_block.shape, coding.group]
        return [
            self.blocked_launch("matmul", f"multiply, expanding b from {coding} block by block", ExpandingTask, sizes)
        ]


@dataclass(frozen=True)
class StreamingSchedule(CpuSchedule[Matmul, StreamingChoices]):
    def __post_init__(self) -> None:
        super().__post_init__()
        c, _ = self.choices, _coding(self.problem)
        require(
            c.nr in (self.lanes, 2 * self.lanes, 4 * self.lanes), f"nr={c.nr} must be 1, 2 or 4 vectors of {self.lanes}"
        )
        require(c.nc % PANEL == 0, f"nc={c.nc} must be a multiple of the {PANEL} columns of a panel")
        self.require_registers(c.mr * (c.nr // self.lanes + 2) + 3)

    @cached_property
    def blocks(self) -> Group:
        _, m, n, _ = self.problem.extents
        return Group("tasks", ceil_div(m, self.choices.mc), ceil_div(n, self.choices.nc))

    @property
    def parts(self) -> list[Group]:
        return [self.blocks]

    @cached_property
    def launches(self) -> list[Job]:
        c, problem, coding = self.choices, self.problem, _coding(self.problem)
        (batch, m, n, k), vectors = problem.extents, c.nr // self.lanes
        step = fma_cycles(self.machine, vectors * (c.mr + _EXPANDING), c.mr * (1 + 2 * (problem.a.dtype.itemsize < 4)))
        multiply = (
            batch * ceil_div(m, c.mr) * ceil_div(n, PANEL) * (PANEL // c.nr) * k * (step + 0.5) / self.machine.clock_hz
        )
        fetch = batch * self.blocks.m * problem.b.distinct_bytes / self.bandwidth
        limits = {"vector units": multiply, "memory": max(fetch - multiply, 0)}
        forms, epilogue = tuple(map(Form.of, problem.tensors)), problem.epilogue
        source = partial(streaming.source, forms, self.lanes, c.mr, c.nr, epilogue.expr, epilogue.scalars)
        sizes, words = (
            [problem.out.shape[1], m, n, k, c.mc, c.nc, coding.group],
            f"multiply, expanding b from {coding} in registers",
        )
        return [self.launch("streaming", words, source, self.given, sizes, batch * self.blocks.size, limits)]

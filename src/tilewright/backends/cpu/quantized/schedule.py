"""Products with quantised weights: what is legal, and what each kernel costs."""

from dataclasses import dataclass
from functools import cached_property, partial

from tilewright.backends.cpu.arguments import Form
from tilewright.backends.cpu.blocked.schedule import MatmulSchedule
from tilewright.backends.cpu.choices import StreamingChoices
from tilewright.backends.cpu.launch import Job
from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.backends.cpu.quantized import streaming
from tilewright.backends.cpu.quantized.blocked import ExpandingTask
from tilewright.backends.cpu.schedule import CpuSchedule, fma_cycles
from tilewright.dtypes import DType
from tilewright.hardware.machine import Cpu
from tilewright.ops.coding import PANEL, Coding
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import require
from tilewright.tile.parts import Group

_EXPANDING, _MASKING = 1.6, 0.8  # FMAs take as long as expanding one vector
_STAGING = 1.8  # cycles, for one vector


def _coding(problem: Matmul) -> Coding:
    assert problem.b.coding
    require(problem.dtype is not DType.f64, "quantised weights multiply bf16, f16 or f32, not f64")
    return problem.b.coding


def rows_beside_codes(machine: Cpu, vectors: int) -> int:
    """The most whose sums leave registers in which to expand weights."""
    return (machine.vector_registers - 3) // (vectors + 2)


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
        c, coding = self.choices, _coding(self.problem)
        require(
            c.nr in (self.lanes, 2 * self.lanes, 4 * self.lanes), f"nr={c.nr} must be 1, 2 or 4 vectors of {self.lanes}"
        )
        require(c.nc % PANEL == 0, f"nc={c.nc} must be a multiple of the {PANEL} columns of a panel")
        self.require_registers((c.mr + 1) * (c.nr // self.lanes) + 2)
        _, m, _, k = self.problem.extents
        runs = ceil_div(k, coding.group) * ceil_div(coding.group, streaming.RUN)
        scratch = 4 * (streaming.RUN * c.nr + (min(c.mc, m) + c.mr) * (k + 2 * streaming.LINE + PANEL + runs))
        require(scratch <= SCRATCH_BYTES, f"at k={k}, rows and sums take {scratch:,} bytes, of {SCRATCH_BYTES:,}")

    @property
    def is_staged(self) -> bool:
        return self.choices.mr > rows_beside_codes(self.machine, self.choices.nr // self.lanes)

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
        passes = ceil_div(m, c.mr)
        if self.is_staged:
            step = fma_cycles(self.machine, vectors * c.mr, c.mr // 2 + vectors) + _STAGING * vectors / max(passes, 1)
        else:
            expanding = _MASKING if streaming.is_masked(coding, c.nr, self.lanes) else _EXPANDING
            step = fma_cycles(self.machine, vectors * (c.mr + expanding), c.mr)
        multiply = batch * passes * ceil_div(n, PANEL) * (PANEL // c.nr) * k * (step + 0.5) / self.machine.clock_hz
        fetch = batch * self.blocks.m * problem.b.distinct_bytes / self.bandwidth
        limits = {"vector units": multiply, "memory": max(fetch - multiply, 0)}
        forms, epilogue = tuple(map(Form.of, problem.tensors)), problem.epilogue
        source = partial(
            streaming.source, forms, self.lanes, c.mr, c.nr, self.is_staged, epilogue.expr, epilogue.scalars
        )
        sizes, words = (
            [problem.out.shape[1], m, n, k, c.mc, c.nc, coding.group],
            f"multiply, expanding b from {coding} in {'L1' if self.is_staged else 'registers'}",
        )
        return [self.launch("streaming", words, source, self.given, sizes, batch * self.blocks.size, limits)]

"""How a matmul is blocked for registers, caches and threads, and what that costs."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.dtypes import DType, accumulator
from tilewright.hardware.machine import Count, Cpu
from tilewright.layout import Layout
from tilewright.tiling.parts import Group, Tile
from tilewright.tiling.problem import Matmul
from tilewright.tiling.schedule import Choices, Price, Schedule, require
from tilewright.tiling.tensor import ceil_div, round_up


class CpuChoices(Choices, frozen=True):
    """Block sizes under their names in BLIS."""

    mr: Count
    nr: Count
    mc: Count
    nc: Count
    kc: Count
    threads: Count


def lanes_of(machine: Cpu, dtype: DType) -> int:
    return machine.vector_bytes // accumulator(dtype).itemsize


@dataclass(frozen=True)
class CpuSchedule(Schedule[Matmul, Cpu, CpuChoices]):
    def __post_init__(self) -> None:
        c, lanes, registers = self.choices, self.lanes, self.machine.vector_registers
        require(c.nr in (lanes, 2 * lanes, 4 * lanes), f"nr={c.nr} must be 1, 2 or 4 vectors of {lanes}")
        needed = (c.mr + 1) * (c.nr // lanes) + 1
        require(needed <= registers, f"mr={c.mr} × nr={c.nr} needs {needed} vector registers, of {registers}")
        require(c.mc % c.mr == 0, f"mc={c.mc} must be a multiple of mr={c.mr}")
        require(c.nc % c.nr == 0, f"nc={c.nc} must be a multiple of nr={c.nr}")
        require(c.threads <= self.machine.cores, f"threads={c.threads} is over the {self.machine.cores} cores")
        scratch = self.sums_offset * self.dtype.itemsize + self.sums.nbytes
        require(scratch <= SCRATCH_BYTES, f"the blocks take {scratch:,} bytes a thread, of {SCRATCH_BYTES:,}")

    @cached_property
    def dtype(self) -> DType:
        return accumulator(self.problem.dtype)

    @cached_property
    def lanes(self) -> int:
        return lanes_of(self.machine, self.dtype)

    @property
    def pack_a(self) -> bool:
        """The microkernel reads rows of A where they lie, if they are dense and need no widening."""
        return self.problem.a.dtype != self.dtype or not self.problem.a.is_contiguous_along(-1)

    @property
    def pack_b(self) -> bool:
        return self.problem.b.panel != self.choices.nr or self.problem.b.dtype != self.dtype

    @cached_property
    def a_block(self) -> Tile:
        """Enough rows for whole microtiles and whole transposed squares, an odd number of lines apart."""
        line = self.machine.l1.line_bytes // self.dtype.itemsize
        pitch = round_up((ceil_div(self.choices.kc, line) | 1) * line, self.lanes)
        return Tile("a", "L2", self.dtype, Layout((self.choices.mr * self.lanes, pitch), (pitch, 1)))

    @cached_property
    def b_block(self) -> Tile:
        c = self.choices
        return Tile("b", "L2", self.dtype, Layout(((c.nr, c.nc // c.nr), c.kc), ((1, c.nr * c.kc), c.nr)))

    @cached_property
    def sums(self) -> Tile:
        """One microtile, or all of the block's if they must wait for another depth."""
        c = self.choices
        down, across = (c.mc // c.mr, c.nc // c.nr) if self.problem.extents[3] > c.kc else (1, 1)
        layout = Layout(((c.mr, down), (c.nr, across)), ((c.nr, c.mr * c.nc), (1, c.mr * c.nr)))
        return Tile("sums", "L3" if down * across > 1 else "L1", self.dtype, layout)

    @property
    def b_offset(self) -> int:
        return self.a_block.nbytes // self.dtype.itemsize

    @property
    def sums_offset(self) -> int:
        return self.b_offset + self.b_block.nbytes // self.dtype.itemsize

    @cached_property
    def blocks(self) -> Group:
        _, m, n, _ = self.problem.extents
        return Group("tasks", ceil_div(m, self.choices.mc), ceil_div(n, self.choices.nc))

    @property
    def tasks(self) -> int:
        return self.problem.extents[0] * self.blocks.size

    @property
    def parts(self) -> list[Tile | Group]:
        return [*[self.a_block] * self.pack_a, *[self.b_block] * self.pack_b, self.sums, self.blocks]

    @property
    def steps(self) -> list[str]:
        packed = " and ".join(["a"] * self.pack_a + ["b"] * self.pack_b) or "nothing"
        return [f"{self.tasks} tasks on {self.choices.threads} threads, packing {packed} block by block"]

    @cached_property
    def price(self) -> Price:
        c, machine, (batch, m, n, k) = self.choices, self.machine, self.problem.extents
        size, vectors = self.dtype.itemsize, c.nr // self.lanes
        # One step of the microkernel waits for its FMAs, their four-cycle latency, its loads, or B from L2.
        step = max(c.mr * c.nr * size / machine.fma_bytes_per_cycle, 4, (c.mr + vectors) / 2, c.nr * size / 24)
        microtiles = batch * ceil_div(m, c.mr) * ceil_div(n, c.nr)
        multiply = microtiles * (k * step + ceil_div(k, c.kc) * (30 + 2 * c.mr * vectors)) / machine.clock_hz
        a_bytes = batch * m * k * size * self.blocks.n * (2 if self.pack_a else 0.5)
        b_bytes = batch * n * k * size * self.blocks.m * (2 if self.pack_b else 0.5)
        move = (a_bytes + b_bytes + self.problem.out.distinct_bytes) / machine.core_bandwidth
        share = ceil_div(self.tasks, c.threads) / max(self.tasks, 1)
        limits = {
            "FMA units": multiply * share,
            "memory": max(move * share, self.problem.least_bytes / machine.memory_bandwidth),
            "waking threads": machine.wake_seconds * (c.threads > 1),
        }
        return Price(sum(limits.values()), limits)

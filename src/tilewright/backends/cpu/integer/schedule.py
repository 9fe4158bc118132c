"""What is legal for a product of bytes, what it costs, and the layout of its prepacked weights."""

from dataclasses import dataclass
from functools import cached_property, partial

from tilewright.backends.cpu.amx import cost as amx
from tilewright.backends.cpu.amx.schedule import check_amx, check_sides
from tilewright.backends.cpu.amx.tiles import ROW_BYTES
from tilewright.backends.cpu.arguments import Form
from tilewright.backends.cpu.choices import AmxIntegerChoices, IntegerChoices
from tilewright.backends.cpu.epilogue import instructions
from tilewright.backends.cpu.integer import kernel
from tilewright.backends.cpu.integer.words import Words
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.backends.cpu.prepack import panel_widths
from tilewright.backends.cpu.schedule import CpuSchedule, fma_cycles, shared_among
from tilewright.dtypes import DType
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cpu
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.tile.parts import Group

_PACK, _MICROTILE = 6, 80  # cycles: for a vector of words, and to start and end a microtile


def check_vnni(machine: Cpu) -> None:
    """A machine file may describe another processor."""
    host = host_cpu()
    can_run = not machine.vnni or (host.vnni and machine.vector_bytes <= host.vector_bytes)
    require(can_run, f"{machine.name} has vnni, which this processor lacks; set it to false")


def has_amx_bytes(machine: Cpu) -> bool:
    """AMX reads the words that VNNI does."""
    return machine.amx and machine.vnni and machine.vector_bytes == ROW_BYTES


def prepacked_bytes(matrix: Tensor, machine: Cpu) -> tuple[Tensor, int, Job]:
    """An (n, k) matrix as panels, their bytes, and the job that lays them out."""
    (n, k), words, panel = matrix.shape, Words.on(machine), panel_widths(machine, matrix.dtype)[0]
    panels, rows = ceil_div(n, panel), words.panel_rows(k)
    operands = [JobOperand(matrix, 0), JobOperand(Tensor.dense(DType.i32, [panels * rows * panel]), 1)]
    limits = shared_among(machine, panels, machine.cores, {"packing": matrix.size / machine.clock_hz})

    def source() -> str:
        check_vnni(machine)
        return kernel.prepacking_source(Form.of(matrix), words, panel)

    job = Job("weights", "lay w out", source, operands, [n, k, rows], panels, machine.cores, limits)
    # The pitch of a step tells the two lengths of words apart.
    return Tensor(matrix.dtype, (n, k), (1, words.steps), panel=panel), 4 * panels * rows * panel, job


@dataclass(frozen=True)
class IntegerSchedule(CpuSchedule[Matmul, IntegerChoices]):
    def __post_init__(self) -> None:
        super().__post_init__()
        c, b, k = self.choices, self.problem.b, self.problem.extents[3]
        require(not (reason := self.problem.why_not_typed()), str(reason))
        require(c.nr % self.lanes == c.nc % c.nr == 0, f"nc={c.nc} and nr={c.nr} must hold whole panels and vectors")
        require(b.panel % c.nr == 0, f"nr={c.nr} must divide the {b.panel} columns of the prepacked panels")
        require(not b.panel or b.strides[3] == self.words.steps, "b was prepacked for another processor; pack it again")
        if self.on_amx:
            check_sides(c.mr, c.nr)
        else:
            self.require_registers((c.mr + 1) * (c.nr // self.lanes) + 2)
        tile, strip = c.mr * kernel.finished_columns(self.words, c.nr), c.mr * self.words.row_pitch(k)
        scratch = 4 * (tile + strip + (strip if b.panel else c.nc * self.words.panel_rows(k)))
        require(scratch <= SCRATCH_BYTES, f"at k={k}, blocks take {scratch:,} bytes, of {SCRATCH_BYTES:,}")

    def check_host(self) -> None:
        check_vnni(self.machine)
        if self.on_amx:
            check_amx(self.machine)

    @property
    def on_amx(self) -> bool:
        return isinstance(self.choices, AmxIntegerChoices)

    @cached_property
    def words(self) -> Words:
        return Words.on(self.machine)

    @cached_property
    def blocks(self) -> Group:
        _, m, n, _ = self.problem.extents
        return Group("tasks", ceil_div(m, self.choices.mc), ceil_div(n, self.choices.nc))

    @property
    def parts(self) -> list[Group]:
        return [self.blocks]

    @property
    def peak_flops(self) -> float:
        if self.on_amx:
            return 2 * amx.FLOPS_PER_CYCLE * self.machine.cores * self.machine.clock_hz
        return self.words.steps * super().peak_flops

    def _limits(self) -> dict[str, float]:
        c, problem, blocks, hertz = self.choices, self.problem, self.blocks, self.machine.clock_hz
        (batch, m, n, k), vectors, steps = problem.extents, c.nr // self.lanes, self.words.steps
        if self.on_amx:
            is_in_l1 = c.mr * k <= self.machine.l1.nbytes * 0.7
            microtile = amx.product_cycles(c.mr, c.nr, ceil_div(k, ROW_BYTES), is_in_l1) + amx.MICROTILE
        else:
            microtile = ceil_div(k, steps) * (fma_cycles(self.machine, c.mr * vectors, c.mr + vectors) + 1) + _MICROTILE
        microtile += c.mr * vectors * instructions(problem.epilogue.expr)
        a_bytes, b_bytes = batch * k * m * blocks.n, batch * k * round_up(n, self.lanes) * blocks.m
        return {
            "AMX" if self.on_amx else "vector units": batch * ceil_div(m, c.mr) * ceil_div(n, c.nr) * microtile / hertz,
            "packing": (a_bytes + b_bytes * (not problem.b.panel)) / (steps * self.lanes) * _PACK / hertz,
            "memory": (a_bytes + b_bytes + problem.out.distinct_bytes) / self.bandwidth,
        }

    @cached_property
    def launches(self) -> list[Job]:
        c, problem, words, (batch, m, n, k) = self.choices, self.problem, self.words, self.problem.extents
        forms, epilogue = tuple(map(Form.of, problem.tensors)), problem.epilogue
        source = partial(kernel.source, forms, words, c.mr, c.nr, self.on_amx, epilogue.expr, epilogue.scalars)
        sizes = [problem.out.shape[1], m, n, k, c.mc, c.nc, words.row_pitch(k), words.panel_rows(k)]
        method = "on AMX" if self.on_amx else "four bytes at a time" if words.steps == 4 else "in pairs of 16 bits"
        step = f"multiply {method}, packing {'a' if problem.b.panel else 'a and b'} block by block"
        return [self.launch("integer", step, source, self.given, sizes, batch * self.blocks.size, self._limits())]

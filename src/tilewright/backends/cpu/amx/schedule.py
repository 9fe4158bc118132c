"""Matmul and convolution on AMX: what is legal, and where their blocks lie."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.cpu.amx import cost
from tilewright.backends.cpu.amx.loops import AmxConvTask, AmxMatmulTask
from tilewright.backends.cpu.amx.tiles import DEPTH, SIDE
from tilewright.backends.cpu.blocked.conv_schedule import ConvSchedule
from tilewright.backends.cpu.blocked.schedule import BlockedSchedule, Blocks, MatmulSchedule
from tilewright.backends.cpu.choices import GemmChoices, MatmulChoices
from tilewright.backends.cpu.launch import Job
from tilewright.backends.cpu.schedule import P
from tilewright.dtypes import DType
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cpu
from tilewright.layout import Layout
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.tile.parts import Tile


def suits_amx(problem: Contraction, machine: Cpu) -> bool:
    is_bf16 = problem.a.dtype is problem.b.dtype is DType.bf16 and not problem.b.coding
    return machine.amx and machine.vector_bytes == 64 and is_bf16


def check_amx(machine: Cpu) -> None:
    require(host_cpu().amx, f"{machine.name} has amx, which this system lacks or refuses; set it to false")


def check_sides(mr: int, nr: int) -> None:
    require({mr, nr} <= {SIDE, 2 * SIDE}, f"with amx, mr={mr} and nr={nr} must each be 16 or 32")


@dataclass(frozen=True)
class AmxSchedule(BlockedSchedule[P, Blocks]):
    def check_microtile(self) -> None:
        check_sides(self.choices.mr, self.choices.nr)

    def check_host(self) -> None:
        check_amx(self.machine)

    @cached_property
    def factors(self) -> DType:
        return DType.bf16

    @property
    def interleaves(self) -> bool:
        return True

    @property
    def halves_last_panel(self) -> bool:
        return False

    @cached_property
    def a_block(self) -> Tile:
        pitch = (ceil_div(self.kc, DEPTH) * self.extents[4] | 1) * DEPTH
        return Tile("a", "L1", DType.bf16, Layout((self.choices.mr, pitch), (pitch, 1)))

    @cached_property
    def b_block(self) -> Tile:
        depth = round_up(self.kc, DEPTH) * self.extents[4]
        shape = (SIDE, self.choices.nc // SIDE), (2, depth // 2)
        return Tile("b", "L2", DType.bf16, Layout(shape, ((2, SIDE * depth), (1, 2 * SIDE))))

    @property
    def limits(self) -> dict[str, float]:
        return cost.limits(self.problem, self.machine, self.code, self.sizes, self.choices.threads, self.crowding)

    @property
    def peak_flops(self) -> float:
        return cost.FLOPS_PER_CYCLE * self.machine.cores * self.machine.clock_hz


@dataclass(frozen=True)
class AmxMatmulSchedule(AmxSchedule[Matmul, MatmulChoices], MatmulSchedule):
    @cached_property
    def launches(self) -> list[Job]:
        step = f"multiply on AMX{' as the transpose' if self.swap else ''}"
        return [self.blocked_launch("matmul", step, AmxMatmulTask, [self.problem.out.shape[1], *self.a_block.shape])]


@dataclass(frozen=True)
class AmxConvSchedule(AmxSchedule[Conv, GemmChoices], ConvSchedule):
    @property
    def pack_a(self) -> bool:
        return True

    @cached_property
    def copies_filters(self) -> bool:
        """Pairs are packed from whole runs of channels, or from panels."""
        filters = self.problem.b
        return not filters.panel and (self.joins_columns or not filters.is_contiguous_along(1))

    @cached_property
    def launches(self) -> list[Job]:
        sizes = [*self.axes[0], *self.axes[1], 1]
        return [*self.copies, self.blocked_launch("conv", "convolve on AMX, gathering strips", AmxConvTask, sizes)]

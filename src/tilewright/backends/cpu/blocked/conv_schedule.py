"""How a convolution is blocked, as an implicit GEMM or by Winograd's method."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod

from tilewright.backends.cpu.blocked import cost
from tilewright.backends.cpu.blocked.conv import ConvTask
from tilewright.backends.cpu.blocked.schedule import BlockedSchedule
from tilewright.backends.cpu.blocked.winograd import OUTPUTS, POINTS, TAPS, WinogradTask
from tilewright.backends.cpu.choices import GemmChoices
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.backends.cpu.prepack import TAPS_FIRST, has_dense_taps
from tilewright.backends.cpu.schedule import lanes_of
from tilewright.backends.cpu.windows import WindowSchedule
from tilewright.dtypes import DType
from tilewright.hardware.machine import Cpu
from tilewright.layout import Layout
from tilewright.ops.conv import Conv
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.padding import spread_pitch
from tilewright.tile.parts import Group, Tile


def joins_columns(problem: Conv, machine: Cpu) -> bool:
    """A few channels make too short a loop for the microkernel, but a whole row of the filter does not."""
    window, (_, channels, _, columns) = problem.horizontal, problem.b.shape
    is_plain = problem.groups == 1 and window.dilation == 1 and min(window.before, window.after) >= 0
    return is_plain and columns > 1 and channels < lanes_of(machine, problem.dtype)


@dataclass(frozen=True)
class ConvSchedule(BlockedSchedule[Conv, GemmChoices], WindowSchedule[GemmChoices]):
    @cached_property
    def joins_columns(self) -> bool:
        return joins_columns(self.problem, self.machine)

    @property
    def copies_images(self) -> bool:
        return super().copies_images or self.joins_columns or self.problem.a.dtype != self.factors

    @cached_property
    def copies_filters(self) -> bool:
        """A block holds every tap, which for the very largest filters is too much for a thread's scratch memory."""
        filters = self.problem.b
        taps = prod(filters.shape[1:] if self.joins_columns else filters.shape[2:])
        return not filters.panel and taps * self.machine.vector_bytes > SCRATCH_BYTES // 8

    @cached_property
    def operands(self) -> list[JobOperand]:
        return [self.images, self.filters._replace(tensor=self.filters.tensor.permuted(*TAPS_FIRST)), *self.outputs]

    @cached_property
    def extents(self) -> tuple[int, int, int, int, int]:
        groups, m, n, k = self.problem.extents
        taps = prod(axis.taps for axis in self.axes)
        return groups, m, n, k // taps, taps

    @property
    def dense_taps(self) -> bool:
        return self.pack_b and has_dense_taps(self.problem.b)

    @property
    def skips_padding(self) -> bool:
        """A dilated filter may be nearly as large as its image."""
        return self.problem.vertical.dilation > 1

    @property
    def kc(self) -> int:
        return max(self.extents[3], 1) if self.joins_columns else self.choices.kc

    @cached_property
    def a_block(self) -> Tile:
        return Tile("zeros", "L1", self.factors, Layout(self.kc, 1))

    @cached_property
    def launches(self) -> list[Job]:
        filters, (vertical, horizontal) = self.problem.b, self.axes
        step = f"convolve through pointers to the pixels{', packing w block by block' if self.pack_b else ''}"
        sizes = [*vertical, *horizontal, filters.shape[3] // horizontal.taps]
        return [*self.copies, self.blocked_launch("conv", step, ConvTask, sizes)]


def suits_winograd(problem: Conv) -> bool:
    is_plain = all(window.stride == window.dilation == 1 for window in (problem.vertical, problem.horizontal))
    return is_plain and problem.b.shape[2:] == (3, 3)


def winograd_tiles(problem: Conv) -> int:
    images, _, height, width = problem.out.shape
    return images * ceil_div(height, 2) * ceil_div(width, 2)


@dataclass(frozen=True)
class WinogradSchedule(ConvSchedule):
    """mr and mc count tiles of 2×2 pixels."""

    @cached_property
    def joins_columns(self) -> bool:
        return False

    @cached_property
    def factors(self) -> DType:
        return self.dtype

    @property
    def halves_last_panel(self) -> bool:
        return False

    @cached_property
    def extents(self) -> tuple[int, int, int, int, int]:
        groups, _, n, _ = self.problem.extents
        return groups, winograd_tiles(self.problem), n, self.problem.b.shape[1], TAPS

    @cached_property
    def buffers(self) -> list[Tile]:
        """The transformed tiles, the transformed filters and their products: a slab for each point."""
        c, size, row = self.choices, self.dtype.itemsize, round_up(self.kc, self.lanes)
        tiles, filters = (spread_pitch(count * size, self.machine.l1) // size for count in (c.mr * row, c.nc * self.kc))
        return [
            Tile("tiles", "L1", self.dtype, Layout((POINTS, c.mr, row), (tiles, row, 1))),
            Tile("filters", "L2", self.dtype, Layout((POINTS, c.nc * self.kc), (filters, 1))),
            Tile("products", "L1", self.dtype, Layout((POINTS, c.mr * c.nr), (c.mr * c.nr + self.lanes, 1))),
        ]

    @cached_property
    def offsets(self) -> list[int]:
        """Of each buffer and of their end. They follow the zeros."""
        lengths = [self.kc, *(tile.nbytes // self.dtype.itemsize for tile in self.buffers)]
        return list(accumulate(round_up(length, self.lanes) for length in lengths))

    @cached_property
    def a_block(self) -> Tile:
        return Tile("zeros and buffers", "L2", self.dtype, Layout(self.offsets[-1], 1))

    @cached_property
    def accumulators(self) -> Tile:
        c = self.choices
        cells = round_up(c.mc, c.mr) * c.nc if self.extents[3] > self.kc else c.mr * c.nr
        return Tile("accumulators", "L2", self.dtype, Layout((c.nr, OUTPUTS, cells // c.nr), (1, c.nr, OUTPUTS * c.nr)))

    @property
    def parts(self) -> list[Tile | Group]:
        return [*self.buffers, *super().parts]

    @property
    def limits(self) -> dict[str, float]:
        return cost.winograd_limits(self.problem, self.machine, self.code, self.sizes, self.choices.threads)

    @cached_property
    def launches(self) -> list[Job]:
        tiles, filters, _ = (tile.layout for tile in self.buffers)
        step = f"convolve by Winograd's F(2×2, 3×3){', packing w block by block' if self.pack_b else ''}"
        sizes = [*self.axes[0], *self.axes[1], 1, *self.offsets[:3], tiles(0, 1, 0), tiles(1, 0, 0), filters(1, 0)]
        return [*self.copies, self.blocked_launch("winograd", step, WinogradTask, sizes)]

"""The direct kernel for depthwise and narrowly grouped convolution."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.choices import DirectChoices
from tilewright.backends.cuda.images import ImageSchedule
from tilewright.backends.cuda.launch import Launch
from tilewright.dtypes import accumulator
from tilewright.hardware.calibration import small_kernel_costs
from tilewright.hardware.machine import Gpu
from tilewright.layout import Layout
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.tensor import MAX_ALIGNMENT, ceil_div
from tilewright.planning.schedule import Price, require
from tilewright.tile.parts import Group, Tile

_THREADS, _BLOCKS_PER_SM = 128, 4
_STATIC_SHARED_BYTES = 48 << 10
_VALUE_REGISTERS = 64  # with room for those blocks, for a thread's sums and the pixels that it holds
_WIDEST_GROUP = 16  # from here on a group fills a tensor-core instruction


def candidates(problem: Contraction, machine: Gpu) -> Iterator[DirectChoices]:
    """`block_m` and `block_n` are one thread's pixels and filters."""
    if isinstance(problem, Conv) and problem.groups > 1 and problem.b.shape[1] <= _WIDEST_GROUP:
        filters, group_filters = problem.b.shape[0], problem.extents[2]
        is_channels_last = problem.a.is_contiguous_along(1)
        # Along pixels, a warp's threads are a whole strip apart, and long strips would scatter its loads.
        strips = (8, 4, 2, 1) if is_channels_last else (4, 2, 1)
        for run in (8, 4, 2, 1) if is_channels_last else (gcd(group_filters, 4),):
            if filters % run == 0:
                yield from (DirectChoices(block_m=pixels, block_n=run) for pixels in strips)


@dataclass(frozen=True)
class DirectSchedule(ImageSchedule):
    def __post_init__(self) -> None:
        super().__post_init__()
        c, (filters, channels, *_), group_filters = self.choices, self.conv.b.shape, self.conv.extents[2]
        require(channels > 0 and filters > 0, "the direct kernel needs channels and filters")
        fits = filters % c.block_n == 0 and lcm(c.block_n, group_filters) in (c.block_n, group_filters)
        require(fits, f"block_n={c.block_n} must cut {filters} filters evenly into or along groups of {group_filters}")
        sums = c.block_m * c.block_n * accumulator(self.conv.dtype).itemsize // 4
        held = (
            self.span * ceil_div(self.inputs, self.load_run) * ceil_div(self.load_run * self.conv.a.dtype.itemsize, 4)
        )
        require(sums + held <= _VALUE_REGISTERS, f"a thread needs {sums + held} registers, of {_VALUE_REGISTERS}")
        nbytes = self.weights.nbytes
        require(nbytes <= _STATIC_SHARED_BYTES, f"the weights take {nbytes:,} bytes, of {_STATIC_SHARED_BYTES:,}")

    @property
    def inputs(self) -> int:
        """The channels that one thread reads."""
        return ceil_div(self.choices.block_n, self.conv.extents[2]) * self.conv.b.shape[1]

    @property
    def span(self) -> int:
        """The pixels of a line that one thread reads."""
        window, pixels, taps = self.conv.horizontal, self.choices.block_m, self.conv.b.shape[3]
        return window.reach(pixels, taps) if window.dilation == 1 else pixels * taps

    @cached_property
    def load_run(self) -> int:
        x, size = self.conv.a, self.conv.a.dtype.itemsize
        return max(1, gcd(x.row_alignment(1), MAX_ALIGNMENT, self.inputs * size) // size) if x.strides[1] == 1 else 1

    @cached_property
    def team(self) -> Group:
        """Adjacent threads take adjacent channels, if those are adjacent in memory, up to a cache line or four."""
        across = self.conv.b.shape[0] // self.choices.block_n
        most = 32 if self.conv.b.shape[1] == 1 else 8
        slab = ceil_div(across, ceil_div(across, most)) if self.conv.a.is_contiguous_along(1) else 1
        return Group("threads of a block", m=_THREADS // slab, n=slab)

    @cached_property
    def weights(self) -> Tile:
        """Rows are an odd number of pieces apart, so that filling a column spreads over the banks."""
        filters, depth = self.team.n * self.choices.block_n, self.conv.extents[3]
        pitch = (filters // self.piece | 1) * self.piece
        return Tile("weights", "shared memory", accumulator(self.conv.dtype), Layout((pitch, depth), (1, pitch)))

    @property
    def piece(self) -> int:
        """The weights that a thread reads at once."""
        return gcd(self.choices.block_n, MAX_ALIGNMENT // accumulator(self.conv.dtype).itemsize)

    @property
    def slabs(self) -> int:
        return ceil_div(self.conv.b.shape[0], self.team.n * self.choices.block_n)

    @property
    def strips(self) -> int:
        images, _, lines, pixels = self.conv.out.shape
        return images * lines * ceil_div(pixels, self.choices.block_m)

    @property
    def blocks_in_slab(self) -> int:
        """Each block loads the weights, so it should take several rounds of strips."""
        needed = max(1, ceil_div(self.strips, self.team.m))
        return ceil_div(needed, ceil_div(needed * self.slabs, self.machine.sms * _BLOCKS_PER_SM))

    @property
    def parts(self) -> list[Tile | Group]:
        return [self.weights, self.team]

    @property
    def summary(self) -> str:
        c = self.choices
        blocks = f"{self.slabs * self.blocks_in_slab} blocks of {self.team.size} threads"
        return f"direct kernel: {blocks}, each thread with {c.block_m} pixels of {c.block_n} filters at a time"

    @cached_property
    def price(self) -> Price:
        c, machine, (_, _, r, _), depth = self.choices, self.machine, self.conv.b.shape, self.conv.extents[3]
        loads, costs = r * self.span * self.inputs, small_kernel_costs()
        multiplying = depth * c.block_n * (c.block_m + 0.5)  # with the loads of the weights
        loading, storing = loads * (1 + 8 / self.load_run), 20 * c.block_m + 60
        warps = max(self.strips * self.slabs * self.team.n / machine.sms / _THREADS, 1)  # of one scheduler
        limits = {
            "FMA units": costs.direct_issue * (multiplying + loading + storing) * warps / machine.clock_hz,
            "latency": ceil_div(self.strips, self.blocks_in_slab * self.team.m) * (r + 1) * costs.direct_line,
            "memory": self.conv.least_bytes / machine.memory_bandwidth,
        }
        return self.priced(limits, overlap=2)

    def launch(self) -> Launch:
        c, conv = self.choices, self.conv
        _, channels, r, s = conv.b.shape
        definitions = [
            codegen.aliases(Image=conv.a.dtype, Weight=conv.b.dtype),
            codegen.constants(THREADS=self.team.size, SLAB=self.team.n, PIXELS=c.block_m, FILTERS=c.block_n),
            codegen.constants(GROUP_CHANNELS=channels, GROUP_FILTERS=conv.extents[2], LOAD_RUN=self.load_run),
            codegen.constants(TAPS_DOWN=r, TAPS_ACROSS=s, BLOCKS_PER_SM=_BLOCKS_PER_SM),
            codegen.constants(STRIDE=conv.horizontal.stride, DILATION=conv.horizontal.dilation),
            codegen.constants(PIECE=self.piece, WEIGHTS_PITCH=self.weights.shape[0]),
            *self.output.definitions(run=c.block_n),
        ]
        fields = self.tensor_fields() | {
            "vertical_stride": params.int32(conv.vertical.stride),
            "vertical_dilation": params.int32(conv.vertical.dilation),
            "slabs": params.divisor(self.slabs),
            "strips": params.int32(self.strips),
            "strips_in_line": params.divisor(ceil_div(conv.out.shape[3], c.block_m)),
            "strips_at_once": params.int32(self.blocks_in_slab * self.team.m),
        }
        blocks = self.slabs * self.blocks_in_slab
        return Launch(
            "contraction", "direct.cuh", definitions, fields, blocks, self.team.size, dependent=c.dependent_launch
        )

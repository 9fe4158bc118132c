"""The diagonal kernel, for depthwise and narrowly grouped convolution in 16 bits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.choices import DiagonalChoices
from tilewright.backends.cuda.images import ImageSchedule
from tilewright.backends.cuda.index_maps import coordinate_maps
from tilewright.backends.cuda.instructions import MmaInstruction
from tilewright.backends.cuda.launch import Launch, resident_blocks
from tilewright.backends.cuda.operands import why_unaddressable
from tilewright.backends.cuda.pricing import SHARED_BYTES_PER_CYCLE, operations
from tilewright.dtypes import DType
from tilewright.hardware.calibration import small_kernel_costs
from tilewright.hardware.machine import Gpu
from tilewright.layout import Layout
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import Price, require
from tilewright.tile.parts import Group, Tile

_PIXELS, _OCTET = 16, 8  # one instruction's
_MOST_LINES, _MOST_OCTETS, _MOST_WEIGHT_REGISTERS, _OTHER_REGISTERS = 8, 8, 96, 56


def candidates(problem: Contraction, machine: Gpu) -> Iterator[DiagonalChoices]:
    if isinstance(problem, Conv) and problem.groups > 1 and problem.b.shape[1] <= _OCTET and problem.out.size:
        height = problem.out.shape[2]
        for most in _MOST_LINES, _MOST_LINES // 2:
            lines = ceil_div(height, ceil_div(height, most))
            for octets in 8, 4, 2:  # other counts would load the SM's four schedulers unevenly
                yield DiagonalChoices(block_m=_PIXELS * lines, block_n=_OCTET * octets)


@dataclass(frozen=True)
class DiagonalSchedule(ImageSchedule):
    def __post_init__(self) -> None:
        super().__post_init__()
        c, x, w = self.choices, self.conv.a, self.conv.b
        require(x.dtype == w.dtype and x.dtype.itemsize == 2, "the diagonal kernel multiplies bf16 or f16 alone")
        is_square = w.shape[0] == x.shape[1] and w.shape[0] % _OCTET == 0 and w.shape[1] in (1, 2, 4, 8)
        require(is_square, "the diagonal kernel needs as many filters as channels, in groups that fill octets")
        reason = why_unaddressable(x, 1, distinct_from=4)
        require(not reason, f"the diagonal kernel reads x in pieces of 16 bytes along its channels, but {reason}")
        for key, value, unit, most in (("m", c.block_m, _PIXELS, _MOST_LINES), ("n", c.block_n, _OCTET, _MOST_OCTETS)):
            fits = value % unit == 0 and value <= unit * most
            require(fits, f"block_{key}={value} must be a multiple of {unit}, up to {unit * most}")
        needed = self.weight_registers
        require(needed <= _MOST_WEIGHT_REGISTERS, f"the weights need {needed} registers, of {_MOST_WEIGHT_REGISTERS}")
        self.check_shared_bytes(self.shared_bytes)

    @property
    def lines(self) -> int:
        return self.choices.block_m // _PIXELS

    @property
    def warps(self) -> Group:
        return Group("warps of a block", n=self.choices.block_n // _OCTET)

    @property
    def weight_registers(self) -> int:
        return self.conv.b.shape[2] * round_up(self.conv.b.shape[3], 2)

    @property
    def pitch(self) -> int:
        """Pixels lie an odd number of octets apart, so that eight of them fall in different banks."""
        return (self.warps.n | 1) * _OCTET

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The lines and the pixels across that a tile reads."""
        conv, (r, s) = self.conv, self.conv.b.shape[2:]
        return conv.vertical.reach(self.lines, r), conv.horizontal.reach(_PIXELS, s)

    @cached_property
    def patch(self) -> Tile:
        """(channel, pixel across, line). The pixels that one tap reads, a stride apart, are stored side by side."""
        (lines, across), stride, pitch = self.reach, self.conv.horizontal.stride, self.pitch
        phase = ceil_div(across, stride)
        layout = Layout(
            (self.choices.block_n, (stride, phase), lines), (1, (phase * pitch, pitch), stride * phase * pitch)
        )
        return Tile("patch", "shared memory", self.conv.dtype, layout)

    @cached_property
    def sums(self) -> Tile:
        """(filter, pixel)."""
        c = self.choices
        return Tile("sums", "shared memory", DType.f32, Layout((c.block_n, c.block_m), (1, self.pitch)))

    @property
    def shared_bytes(self) -> int:
        return self.sums.nbytes + self.patch.nbytes

    @cached_property
    def blocks_per_sm(self) -> int:
        registers = self.weight_registers + 4 * self.lines + _OTHER_REGISTERS
        return resident_blocks(self.machine, 32 * self.warps.n, registers, self.shared_bytes)

    @property
    def slabs(self) -> int:
        return ceil_div(self.conv.b.shape[0], self.choices.block_n)

    @property
    def tiles_in_image(self) -> tuple[int, int]:
        return ceil_div(self.conv.out.shape[2], self.lines), ceil_div(self.conv.out.shape[3], _PIXELS)

    @property
    def tiles(self) -> int:
        """Of one slab."""
        return self.conv.out.shape[0] * self.tiles_in_image[0] * self.tiles_in_image[1]

    @property
    def blocks_in_slab(self) -> int:
        return max(1, min(self.tiles, self.machine.sms * self.blocks_per_sm // self.slabs))

    @property
    def parts(self) -> list[Tile | Group]:
        return [self.patch, self.sums, self.warps]

    @property
    def summary(self) -> str:
        blocks = f"{self.slabs * self.blocks_in_slab} blocks of {self.warps.n} warps"
        return f"diagonal kernel: {blocks} take {self.slabs * self.tiles} tiles of {self.lines} × {_PIXELS} pixels"

    @cached_property
    def price(self) -> Price:
        c, machine, (lines, across), costs = self.choices, self.machine, self.reach, small_kernel_costs()
        rounds = ceil_div(self.tiles, self.blocks_in_slab)
        tiles = rounds * ceil_div(self.slabs * self.blocks_in_slab, machine.sms)  # of the busiest SM
        flops = 2 * c.block_m * c.block_n * _OCTET * self.weight_registers
        finishing = c.block_m * c.block_n * operations(self.conv.epilogue.expr) / 128
        moving = costs.diagonal_passes * self.shared_bytes / SHARED_BYTES_PER_CYCLE
        work = flops / self.flops_per_cycle + moving + finishing
        pixel_bytes = 2 * c.block_n + costs.diagonal_request_bytes
        limits = {
            "SMs": tiles * work / machine.clock_hz,
            "latency": (rounds - 0.5) * costs.diagonal_round,
            "L2": self.slabs * self.tiles * lines * across * pixel_bytes / machine.l2_bandwidth,
            "memory": self.conv.least_bytes / machine.memory_bandwidth,
        }
        return self.priced(limits, overlap=3)

    def launch(self) -> Launch:
        conv, instruction = self.conv, MmaInstruction(self.conv.dtype)
        (_, group, r, s), down, across, atom = conv.b.shape, conv.vertical, conv.horizontal, instruction.atom
        definitions = [
            codegen.constants(OCTETS=self.warps.n, LINES=self.lines, GROUP=group, BLOCKS_PER_SM=self.blocks_per_sm),
            codegen.constants(TAPS_DOWN=r, STRIDE_DOWN=down.stride, DILATION_DOWN=down.dilation),
            codegen.constants(TAPS_ACROSS=s, STRIDE_ACROSS=across.stride, DILATION_ACROSS=across.dilation),
            codegen.constants(PATCH_LINES=self.reach[0], PATCH_ACROSS=self.reach[1], PATCH_OFFSET=self.sums.nbytes),
            f"// {self.patch}\n" + codegen.byte_offset("patch_offset", self.patch, "channel", "across", "line"),
            f"// {self.sums}\n" + codegen.byte_offset("sums_offset", self.sums, "filter", "pixel"),
            instruction.multiply_source(),
            *coordinate_maps(("weight_filter", "weight_k"), atom.b, atom.shape[1:]),
            *coordinate_maps(("sum_row", "sum_column"), atom.c, atom.shape[:2]),
            *self.output.definitions(run=_OCTET),
        ]
        fields = self.tensor_fields() | {
            "slabs": params.divisor(self.slabs),
            "tiles": params.int32(self.tiles),
            "tiles_down": params.divisor(self.tiles_in_image[0]),
            "tiles_across": params.divisor(self.tiles_in_image[1]),
            "tiles_at_once": params.int32(self.blocks_in_slab),
        }
        shape = self.slabs * self.blocks_in_slab, 32 * self.warps.n, self.shared_bytes
        return Launch(
            "contraction", "diagonal.cuh", definitions, fields, *shape, dependent=self.choices.dependent_launch
        )

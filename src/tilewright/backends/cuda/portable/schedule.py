"""A problem on the portable kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.instructions import Instruction
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.order import Grid
from tilewright.backends.cuda.portable.maps import Maps, maps
from tilewright.backends.cuda.product import Product, product
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.dtypes import DType, accumulator
from tilewright.hardware.machine import Gpu
from tilewright.tiling.parts import Ring, Tile
from tilewright.tiling.problem import Problem
from tilewright.tiling.schedule import Price, require
from tilewright.tiling.tensor import MAX_ALIGNMENT, ceil_div

_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64))
_ROW_BYTES = (128, 64)


def candidates(problem: Problem, machine: Gpu) -> Iterator[GpuChoices]:
    for block_m, block_n in _TILES:
        for row_bytes in _ROW_BYTES:
            stages = max(2, min(512 // row_bytes, machine.shared_bytes // ((block_m + block_n) * row_bytes), 4))
            block_k = row_bytes // problem.dtype.itemsize
            yield GpuChoices(
                kernel="portable", block_m=block_m, block_n=block_n, block_k=block_k, stages=stages, permute=True
            )


@dataclass(frozen=True)
class PortableSchedule(GpuSchedule):
    def __post_init__(self) -> None:
        c, size = self.choices, self.problem.dtype.itemsize
        require((c.block_m, c.block_n) in _TILES, f"block_m × block_n must be one of {_TILES}")
        depths = [row_bytes // size for row_bytes in _ROW_BYTES]
        require(c.block_k in depths, f"block_k={c.block_k} must be {depths[0]} or {depths[1]} for {self.problem.dtype}")
        most = 128 * 256 if size == 2 or (self.problem.precision == "tf32" and size == 4) else 128 * 128
        require(c.block_m * c.block_n <= most, f"a {c.block_m}×{c.block_n} tile does not fit in registers")
        needed, limit = c.stages * self.stage_bytes, self.machine.shared_bytes
        require(c.stages >= 2 and needed <= limit, f"stages={c.stages} must be from 2 to {limit // self.stage_bytes}")
        self.grid.check()

    @cached_property
    def product(self) -> Product:
        return product(self.problem, k_major=(True, True))

    @property
    def instruction(self) -> Instruction:
        tensor_core = self.problem.dtype is not DType.f32 or self.problem.precision == "tf32"
        return Instruction(self.problem.dtype, tensor_core, self.machine.capability)

    @property
    def stage_bytes(self) -> int:
        return (self.choices.block_m + self.choices.block_n) * self.choices.block_k * self.problem.dtype.itemsize

    @property
    def warps(self) -> int:
        is_small = self.choices.block_m * self.choices.block_n < 128 * 128
        return 4 if is_small and self.instruction.tensor_core else 8

    @cached_property
    def maps(self) -> Maps:
        c = self.choices
        widest_run = MAX_ALIGNMENT // self.problem.out.dtype.itemsize if c.permute else 1
        return maps(self.instruction, (c.block_m, c.block_n, c.block_k), self.warps, widest_run)

    @cached_property
    def grid(self) -> Grid:
        return Grid.over(self.product.output.extents, self.choices.block_m, self.choices.block_n)

    @property
    def parts(self) -> list[Tile | Ring]:
        tiles = tuple(map(self.maps.tile, "AB"))
        return [*tiles, Ring("ring", tiles, self.choices.stages)]

    @property
    def summary(self) -> str:
        return f"portable kernel: {self.grid.tiles} blocks of {self.warps} warps, each a {self.maps.mma!r}"

    @cached_property
    def price(self) -> Price:
        c, machine, dtype = self.choices, self.machine, self.problem.dtype
        unit = "tensor cores" if self.instruction.tensor_core else "FMA units"
        steps, waves = self.product.steps(c.block_k), ceil_div(self.grid.tiles, machine.sms)
        # Each step ends in a barrier, and no other work hides a tile's first loads or its stores.
        step = 2 * c.block_m * c.block_n * c.block_k / self.flops_per_cycle + self.stage_bytes / 256 + 60
        cycles = waves * (steps * step + 1500 + c.block_m * c.block_n * accumulator(dtype).itemsize / 64)
        limits = {
            unit: cycles / machine.clock_hz,
            "L2": self.grid.tiles * steps * self.stage_bytes / machine.l2_bandwidth,
            "memory": self.problem.least_bytes / machine.memory_bandwidth,
        }
        return self.priced(limits, overlap=3)

    def launch(self) -> Launch:
        c, product = self.choices, self.product
        whole_pieces = product.depth * self.problem.dtype.itemsize % MAX_ALIGNMENT == 0
        definitions = [
            *["#define IM2COL"] * bool(product.gather),
            *self.maps.definitions(),
            codegen.constants(STAGES=c.stages, STAGE_BYTES=self.stage_bytes, WHOLE_PIECES=whole_pieces),
            *product.output.definitions(self.maps.run),
        ]
        fields = product.view_fields() | product.output.fields() | self.grid.fields(self.machine.sms)
        fields["steps"] = params.int32(product.steps(c.block_k))
        if product.gather:
            height, width = map(params.int32, product.a.tensor.shape[1:3])
            fields |= product.gather.fields(c.block_k) | {"height": height, "width": width}
        shape = self.grid.tiles, 32 * self.warps, c.stages * self.stage_bytes
        return Launch("contraction", "portable.cuh", definitions, fields, *shape, dependent=c.dependent_launch)

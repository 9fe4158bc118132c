"""The matrix-vector kernel, for products of a few rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.choices import GemvChoices
from tilewright.backends.cuda.gemm import Gemm, product
from tilewright.backends.cuda.index_maps import coordinate_maps
from tilewright.backends.cuda.instructions import MmaInstruction
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.rasterisation import TileGrid
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.dtypes import DType
from tilewright.hardware.calibration import small_kernel_costs
from tilewright.hardware.machine import Gpu
from tilewright.layout import Layout
from tilewright.ops.contraction import Contraction
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import Price, require
from tilewright.tile.parts import Group, Tile

_WARP_DEPTH = 32  # four lanes of eight elements


def candidates(problem: Contraction, machine: Gpu) -> Iterator[GemvChoices]:
    _, m, n, k = problem.extents
    if isinstance(problem, Matmul) and problem.dtype.itemsize == 2 and (m <= 16 or m * n <= 128 * machine.sms):
        block_m, stages = 8 if m <= 8 else 16, 8 if 1024 < k <= 2048 else 4  # one round of loads, if that covers k
        for block_n in 8, 16:
            yield GemvChoices(block_m=block_m, block_n=block_n, block_k=256, stages=stages)


@dataclass(frozen=True)
class GemvSchedule(GpuSchedule[GemvChoices]):
    def __post_init__(self) -> None:
        c = self.choices
        require(self.problem.dtype.itemsize == 2 and not self.product.gather, "gemv is for bf16 or f16 matmul")
        require(self.product.depth % 8 == 0, f"gemv needs k={self.product.depth} to be a multiple of 8")
        require(c.block_m in (8, 16) and c.block_n in (8, 16, 32), "gemv takes block_m 8 or 16, block_n 8, 16 or 32")
        least = c.block_m * c.block_n
        require(c.block_k in range(least, 513, 32), f"block_k={c.block_k} must be a multiple of 32 from {least} to 512")
        require(c.stages <= 8, f"stages={c.stages} is over the 8 that fit in registers")
        self.grid.check()

    @cached_property
    def product(self) -> Gemm:
        return product(self.problem, k_major=(True, True))

    @cached_property
    def grid(self) -> TileGrid:
        return TileGrid.over(self.product.output.extents, self.choices.block_m, self.choices.block_n)

    @property
    def warps(self) -> Group:
        return Group("warps of a block", k=self.choices.block_k // _WARP_DEPTH)

    @property
    def parts(self) -> list[Tile | Group]:
        m, n = self.choices.block_m, self.choices.block_n
        return [
            Tile("partial sums", "shared memory", DType.f32, Layout((self.warps.k, m, n), (m * n, n, 1))),
            self.warps,
        ]

    @property
    def summary(self) -> str:
        return f"gemv kernel: {self.grid.tiles} blocks of {self.warps.size} warps read straight into registers"

    @cached_property
    def price(self) -> Price:
        c, machine, k, costs = self.choices, self.machine, self.product.depth, small_kernel_costs()
        loaded = (min(c.block_m, self.product.output.extents[1]) + c.block_n) * k * 2
        limits = {
            "latency": ceil_div(k, c.stages * c.block_k) * costs.gemv_round - costs.gemv_head_start,
            "later blocks": max(0, self.grid.tiles / machine.sms - 1) * costs.gemv_round,
            "L2": ceil_div(self.grid.tiles, machine.sms) * loaded / costs.gemv_bytes_per_cycle / machine.clock_hz,
            "memory": self.problem.least_bytes / machine.memory_bandwidth,
        }
        return self.priced(limits, overlap=1.15, launches=costs.gemv_launch)

    def launch(self) -> Launch:
        c, product, instruction = self.choices, self.product, MmaInstruction(self.problem.dtype)
        threads = 32 * self.warps.size
        definitions = [
            codegen.constants(THREADS=threads, BLOCK_M=c.block_m, BLOCK_N=c.block_n, STAGES=c.stages),
            instruction.multiply_source(),
            *coordinate_maps(("sum_row", "sum_column"), instruction.atom.c, instruction.atom.shape[:2]),
            *product.output.definitions(run=1),
        ]
        fields = product.view_fields() | product.output.fields() | self.grid.fields(self.machine.sms)
        fields["prefetch_depth"] = params.int32(
            product.depth * (c.dependent_launch and product.depth <= c.stages * c.block_k)
        )
        return Launch(
            "contraction", "gemv.cuh", definitions, fields, self.grid.tiles, threads, dependent=c.dependent_launch
        )

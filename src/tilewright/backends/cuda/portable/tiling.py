"""A problem on the portable kernel."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from tilewright.backends.cuda.choices import PortableChoices
from tilewright.backends.cuda.gemm import Gemm, product
from tilewright.backends.cuda.instructions import MmaInstruction, is_strict_f32
from tilewright.backends.cuda.launch import has_dependent_launch, resident_blocks, shared_bytes_each
from tilewright.backends.cuda.portable.maps import Maps, maps
from tilewright.backends.cuda.rasterisation import TileGrid
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.dtypes import DType, accumulator
from tilewright.ops.tensor import ceil_div
from tilewright.planning.assignment import Assignment
from tilewright.planning.schedule import require
from tilewright.tile.parts import Ring, Tile

# Each tile's warps, down and across.
TILES = {
    (128, 256): (2, 4),
    (256, 128): (2, 4),
    (128, 128): (2, 4),
    (128, 64): (2, 2),
    (64, 128): (2, 2),
    (64, 64): (2, 2),
    (32, 64): (2, 2),
    (32, 32): (2, 2),
    (16, 64): (1, 4),
    (64, 16): (4, 1),
    (16, 16): (1, 1),
}
ROW_BYTES = (128, 64)
_MOST_ACCUMULATOR_REGISTERS, _OTHER_REGISTERS, _GATHER_REGISTERS = 128, 64, 24


@dataclass(frozen=True)
class PortableTiling(GpuSchedule[PortableChoices]):
    def __post_init__(self) -> None:
        c, dtype = self.choices, self.problem.dtype
        require((c.block_m, c.block_n) in TILES, f"block_m × block_n must be one of {tuple(TILES)}")
        require(not c.widen or is_strict_f32(self.problem), "widen is for fp32 that is not multiplied as TF32")
        depths = [row_bytes // dtype.itemsize for row_bytes in ROW_BYTES]
        require(c.block_k in depths, f"block_k={c.block_k} must be {depths[0]} or {depths[1]} for {dtype}")
        most = _MOST_ACCUMULATOR_REGISTERS if self.instruction.tensor_core else _MOST_ACCUMULATOR_REGISTERS // 2
        require(self.accumulator_registers <= most, f"a {c.block_m}×{c.block_n} tile does not fit in registers")
        needed, limit = c.stages * self.stage_bytes, self.machine.shared_bytes
        require(c.stages >= 2 and needed <= limit, f"stages={c.stages} must be from 2 to {limit // self.stage_bytes}")
        self.product.check_shards(c.block_k)
        self.grid.check()

    @cached_property
    def instruction(self) -> MmaInstruction:
        dtype = DType.f64 if self.choices.widen else self.problem.dtype
        return MmaInstruction(dtype, self.choices.widen or not is_strict_f32(self.problem), self.machine.capability)

    @cached_property
    def product(self) -> Gemm:
        reads_along_k = not self.instruction.tensor_core
        return product(self.problem, k_major=(reads_along_k, reads_along_k), shards=self.choices.shards)

    @property
    def stage_bytes(self) -> int:
        return (self.choices.block_m + self.choices.block_n) * self.choices.block_k * self.problem.dtype.itemsize

    @cached_property
    def warps(self) -> tuple[int, int]:
        c = self.choices
        return TILES[c.block_m, c.block_n] if self.instruction.tensor_core else (2, 4)

    @property
    def threads(self) -> int:
        return 32 * prod(self.warps)

    @property
    def accumulator_registers(self) -> int:
        sum_bytes = accumulator(self.instruction.dtype).itemsize
        return self.choices.block_m * self.choices.block_n * sum_bytes // 4 // self.threads

    @cached_property
    def fragment_rows(self) -> tuple[int, int]:
        """The rows of a and of b that one warp fetches."""
        c, (down, across) = self.choices, self.warps if self.instruction.tensor_core else (8, 1)
        return c.block_m // down, c.block_n // across

    @cached_property
    def blocks_per_sm(self) -> int:
        c = self.choices
        held = sum(self.fragment_rows) // 2 if self.instruction.tensor_core else (c.block_m + c.block_n) // 2
        registers = self.accumulator_registers + held + _OTHER_REGISTERS + _GATHER_REGISTERS * bool(self.product.gather)
        return resident_blocks(self.machine, self.threads, registers, c.stages * self.stage_bytes)

    @property
    def shared_bytes(self) -> int:
        """A dependent launch takes places as they fall free, so spare ones would let some SMs take too many blocks."""
        share = ceil_div(self.grid.tiles, self.machine.sms)
        is_uneven = (
            self.choices.dependent_launch and has_dependent_launch(self.machine) and 0 < share <= self.blocks_per_sm
        )
        return shared_bytes_each(self.machine, share) if is_uneven else self.choices.stages * self.stage_bytes

    @property
    def widest_run(self) -> int:
        """Permuting the columns moves b's rows in its tile, so those must not lie side by side."""
        return self.product.output.run if self.choices.permute and self.product.b.k_major else 1

    @cached_property
    def maps(self) -> Maps:
        c, k_major = self.choices, (self.product.a.k_major, self.product.b.k_major)
        block = c.block_m, c.block_n, c.block_k
        return maps(self.instruction, self.problem.dtype, block, self.warps, k_major, self.widest_run)

    @cached_property
    def grid(self) -> TileGrid:
        return TileGrid.over(self.product.output.extents, self.choices.block_m, self.choices.block_n)

    @property
    def assignment(self) -> Assignment:
        """Blocks start in order, as places come free."""
        sms = self.machine.sms
        return self.grid.assignment("block", self.product.output.extents[1:], sms, sms * self.blocks_per_sm)

    @property
    def parts(self) -> list[Tile | Ring]:
        tiles = self.maps.a.tile, self.maps.b.tile
        return [*tiles, Ring("ring", tiles, self.choices.stages)]

    @property
    def summary(self) -> str:
        return f"portable kernel: {self.grid.tiles} blocks of {self.threads // 32} warps, each a {self.maps.a.mma!r}"

    @property
    def flops_per_cycle(self) -> float:
        return self.machine.f64_flops_per_cycle if self.choices.widen else super().flops_per_cycle

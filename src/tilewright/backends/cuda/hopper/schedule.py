"""A problem on the wgmma kernel: its operands, its tiles and the order in which blocks take them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import sqrt

from tilewright.backends.cuda import output
from tilewright.backends.cuda.hopper import cost, emit
from tilewright.backends.cuda.hopper.block import RESERVED_BYTES, Block, block
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.operands import Operand, operands, why_unaddressable
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.tiling.parts import Group, Ring, Tile
from tilewright.tiling.problem import Matmul
from tilewright.tiling.schedule import Price, require
from tilewright.tiling.tensor import MAX_ALIGNMENT, Tensor, ceil_div

_transposed = lru_cache(16)(Matmul.transposed)


@lru_cache(64)
def _suits_tma(tensor: Tensor) -> bool:
    """As an output. TMA clips a store only to 16 bytes, so a row must end on that boundary."""
    is_whole = tensor.shape[3] * tensor.dtype.itemsize % MAX_ALIGNMENT == 0
    is_distinct = all(stride for extent, stride in tensor.axes if extent > 1)
    return is_whole and is_distinct and why_unaddressable(tensor, 3) is None


def stageable_side(product: Matmul) -> int | None:
    """The first of the epilogue's tensors that TMA could load into the output's own slots."""
    sides = enumerate(product.epilogue.tensors if _suits_tma(product.out) else ())
    fitting = (i for i, side in sides if side.dtype == product.out.dtype and side.strides[2] and _suits_tma(side))
    return next(fitting, None)


def half_of_shared(shared_bytes: int) -> int:
    return (shared_bytes - RESERVED_BYTES) // 2


@dataclass(frozen=True)
class HopperSchedule(GpuSchedule):
    def __post_init__(self) -> None:
        needed, limit, split = self.block.shared_bytes, self.machine.shared_bytes, self.choices.split_k
        require(needed <= limit, f"it needs {needed:,} bytes of shared memory, of {limit:,}")
        require(split <= self.k_steps, f"split_k={split} is over the {self.k_steps} steps along k")
        require(self.block.group.size <= len(self.machine.resident_clusters), "the machine has no such clusters")
        require(self.tiles < 2**30, f"{self.tiles:,} tiles are over the limit of 2³⁰")

    @cached_property
    def product(self) -> Matmul:
        """The product that the kernel computes: the problem, or its transpose."""
        return _transposed(self.problem) if self.choices.swap else self.problem

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        c = self.choices
        narrow = c.block_n % (16 * c.group_m) != 0  # a box across rows is at least 32 bytes wide
        if c.swap:
            return operands(self.problem, narrow, False)[::-1]
        return operands(self.problem, False, narrow)

    @cached_property
    def block(self) -> Block:
        a, b = self.operands
        return block(self.choices, self.problem.dtype, self.problem.out.dtype, a.k_major, b.k_major)

    @cached_property
    def k_steps(self) -> int:
        return ceil_div(self.operands[0].tensor.shape[3], self.choices.block_k)

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """Matrices, and the clusters' tiles down and across each."""
        c, (batch, m, n, _) = self.choices, self.product.extents
        return batch, ceil_div(m, c.block_m * c.group_m), ceil_div(n, c.block_n * c.group_n)

    @cached_property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def resident(self) -> int:
        return self.machine.resident_clusters[self.block.group.size - 1]

    @property
    def clusters(self) -> int:
        """Under split_k a cluster takes one tile, because its inbox is filled once."""
        return self.tiles if self.choices.split_k > 1 else min(self.tiles, self.resident)

    @property
    def band_height(self) -> int:
        """Makes the tiles in flight cover a square of the output, which reads the least."""
        c = self.choices
        height = sqrt(self.resident * c.block_n * c.group_n / (c.block_m * c.group_m))
        return ceil_div(self.grid[1], max(1, round(self.grid[1] / height)))

    @property
    def blocks_per_sm(self) -> int:
        """With room for two, the next dependent launch sets up beside this one."""
        fits = self.block.shared_bytes <= half_of_shared(self.machine.shared_bytes)
        return 2 if fits and self.block.warps.fit_twice else 1

    @property
    def tma_store(self) -> bool:
        return self.choices.slots > 0 and _suits_tma(self.product.out)

    @cached_property
    def accesses(self) -> list[output.Access]:
        staged = stageable_side(self.product) if self.choices.slots == self.block.chunks else None
        sides = enumerate(self.product.epilogue.tensors)
        return ["staged" if index == staged else output.access(side) for index, side in sides]

    @property
    def parts(self) -> list[Tile | Ring | Group]:
        b = self.block
        staging = [b.slot, b.staging] if self.choices.slots else [b.staging] if b.staging.nbytes else []
        return [b.a.tile, b.b.tile, b.ring, *staging, b.group]

    @property
    def summary(self) -> str:
        b, c = self.block, self.choices
        store = "TMA" if self.tma_store else "coalesced rows" if c.slots else "registers"
        return (
            f"wgmma kernel: {self.clusters * b.group.size} blocks of {b.warps.threads} threads and "
            f"{b.shared_bytes:,} shared bytes take {self.tiles * b.group.m * b.group.n} tiles of "
            f"{self.k_steps} steps, and store through {store}"
        )

    @cached_property
    def price(self) -> Price:
        return cost.price(self)

    def launch(self) -> Launch:
        return emit.launch(self)

"""A problem on the wgmma kernel: its operands, its tiles and the order in which blocks take them."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

import msgspec

from tilewright.backends.cuda.choices import WgmmaChoices
from tilewright.backends.cuda.gemm import Gemm, Im2col, product
from tilewright.backends.cuda.hopper.block import ThreadBlock, block
from tilewright.backends.cuda.hopper.patches import SQUARE, Patches, squares
from tilewright.backends.cuda.hopper.stream_k import LastWave
from tilewright.backends.cuda.hopper.variant import Variant, Whole
from tilewright.backends.cuda.instructions import suits_wgmma
from tilewright.backends.cuda.launch import shared_bytes_each
from tilewright.backends.cuda.operands import why_unaddressable
from tilewright.backends.cuda.output import Access, Output
from tilewright.backends.cuda.rasterisation import TileGrid
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.ops.contraction import Contraction
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div
from tilewright.planning.assignment import Assignment
from tilewright.planning.schedule import require
from tilewright.tile.parts import Group, Ring, Tile

_SHORT_STEPS, _PREFETCHED_STEPS = 16, 4
_FEW_READERS = 2  # clusters, which are then neighbours, and read a tile at the same time
_IM2COL_CORNERS, _IM2COL_REACH, _IM2COL_STRIDE = range(-128, 128), 254, 8


@lru_cache(64)
def _suits_tma(tensor: Tensor) -> bool:
    """As an output. TMA clips a store only to 16 bytes, so a row must end on that boundary."""
    is_whole = tensor.shape[3] * tensor.dtype.itemsize % MAX_ALIGNMENT == 0
    is_distinct = all(stride for extent, stride in tensor.axes if extent > 1)
    return len(tensor.shape) == 4 and is_whole and is_distinct and why_unaddressable(tensor, 3) is None


@lru_cache(64)
def stageable_side(output: Output) -> int | None:
    """The first of the epilogue's tensors that TMA could load into the output's own slots."""
    sides = enumerate(output.sides if _suits_tma(output.out) else ())
    alike = ((i, side) for i, side in sides if (side.dtype, side.shape) == (output.out.dtype, output.out.shape))
    return next((i for i, side in alike if side.strides[2] and _suits_tma(side)), None)


def suits_column_slots(seen: Gemm) -> bool:
    """stmatrix transposes only 16-bit elements."""
    out = seen.output.out
    return not seen.gather and out.dtype.itemsize == 2 and _suits_tma(out.permuted(0, 1, 3, 2))


def needs_k_major(problem: Contraction, variant: Variant, swap: bool) -> tuple[bool, bool]:
    """For the kernel's a and b. wgmma transposes only 16 bits, and a box across tokens must start on 16 bytes."""
    both = problem.dtype.itemsize != 2 or bool(variant.coding) or variant.products > 1
    return both or (variant.experts > 0 and not swap), both or (variant.experts > 0 and swap)


def among_experts(seen: Gemm) -> Gemm:
    """They share one output, and so any tensor of the epilogue that is not each expert's own."""
    tensors = (
        each.with_axes([each.axes[0], (each.shape[1] if each.strides[1] else 1, each.strides[1]), *each.axes[2:]])
        for each in seen.output.tensors
    )
    return replace(seen, output=replace(seen.output, tensors=tuple(tensors)))


def why_not_im2col(gather: Im2col) -> str | None:
    for window, taps in zip((gather.vertical, gather.horizontal), gather.taps, strict=True):
        reach = (taps - 1) * window.dilation
        if window.stride > _IM2COL_STRIDE or reach > _IM2COL_REACH:
            return f"TMA takes strides up to {_IM2COL_STRIDE}, and filters that span up to {_IM2COL_REACH + 1}"
        if -window.before not in _IM2COL_CORNERS or window.after - reach not in _IM2COL_CORNERS:
            return "TMA takes padding only within 128 pixels of the filter's size"
    return None


@dataclass(frozen=True)
class HopperTiling(GpuSchedule[WgmmaChoices]):
    whole: Whole | None = None  # the op of which the problem is the matmul

    def __post_init__(self) -> None:
        require(
            self.machine.capability == 90, f"wgmma needs compute capability 9.0, not {self.machine.capability / 10}"
        )
        require(suits_wgmma(self.problem), f"wgmma multiplies bf16, f16 or TF32, not {self.problem.dtype}")
        c, gather = self.choices, self.product.gather
        if gather and self.problem.extents[0] > 1:
            is_even = gather.channels % c.block_k == 0
            require(is_even, f"block_k={c.block_k} must divide a group's {gather.channels} channels")
        self.product.check_shards(c.block_k)
        if c.resident:
            is_shared = not gather and self.grid.batch * self.grid.across <= 1
            require(is_shared, "resident needs one matrix b, whose columns block_n × group_n covers")
        if c.patches:
            self._check_patches()
        elif gather:
            require(not (reason := why_not_im2col(gather)), str(reason))
            require(not (c.slots and self.product.output.scattered), "slots need a channels-last output")
        self.check_shared_bytes(self.block.shared_bytes)
        require(c.split_k <= self.steps_in_shard, f"split_k={c.split_k} is over the {self.k_steps} steps along k")
        require(self.block.group.size <= len(self.machine.resident_clusters), "the machine has no such clusters")
        self.grid.check()

    def _check_patches(self) -> None:
        (groups, _, n), width = self.product.output.extents, self.choices.block_n
        require(self.patches, "patches are for convolution with a filter over 1×1")
        require(n <= width, f"patches need block_n={width} to cover all {n} filters of a group")
        if self.choices.slots:
            is_plain = self.tma_store and set(self.accesses) <= {"per_column", "staged"}
            require(is_plain, "patches with slots need an output that TMA can store, and at most a bias and a residual")
            require(groups == 1 or n == width, f"patches with slots need block_n={width} to be a group's {n} filters")

    @cached_property
    def variant(self) -> Variant:
        return Variant.of(self.problem, self.whole, self.choices.swap)

    @property
    def has_few_tokens(self) -> bool:
        """So few that each warp multiplies its expanded weights alone, with mma.sync, and so in another order."""
        return bool(self.variant.coding) and self.choices.block_n == 8 and not self.choices.batch_invariant

    @property
    def gate_side(self) -> int | None:
        return len(self.whole.up.epilogue.tensors) - 1 if isinstance(self.whole, GatedMatmul) else None

    @property
    def weight_slots(self) -> tuple[int, ...]:
        return self.whole.weight_slots if isinstance(self.whole, GatedMatmul) else (1,)

    @cached_property
    def product(self) -> Gemm:
        c = self.choices
        narrow = c.block_n % (16 * c.group_m) != 0  # a box across rows is at least 32 bytes wide
        a_k_major, b_k_major = needs_k_major(self.problem, self.variant, c.swap)
        seen = product(self.problem, c.swap, (a_k_major, b_k_major or narrow), c.shards)
        if self.variant.experts:
            return among_experts(seen)
        if c.patches and seen.gather and not c.slots:  # the warps then find each pixel of a square themselves
            return replace(seen, output=Output.of(self.problem, scattered=True))
        return seen

    @cached_property
    def patches(self) -> Patches | None:
        gather = self.product.gather
        return Patches(gather, self.problem.dtype, self.choices.block_k) if gather and self.choices.patches else None

    @cached_property
    def block(self) -> ThreadBlock:
        a, b = self.operands
        dtypes, kept_steps = (self.problem.dtype, self.product.output.out.dtype), self.k_steps * self.choices.resident
        c = self.choices
        if c.column_slots != self.column_slots:
            c = msgspec.structs.replace(c, column_slots=0)
        return block(c, *dtypes, a.k_major, b.k_major, self.patches, kept_steps, self.variant)

    @cached_property
    def column_slots(self) -> int:
        """None for an output that does not suit them, so that a pinned plan takes any."""
        wanted = self.choices.column_slots
        return wanted if wanted and suits_column_slots(self.product) else 0

    @cached_property
    def k_steps(self) -> int:
        depth = self.choices.block_k
        return ceil_div(self.product.depth, depth) if self.patches else self.product.steps(depth)

    @cached_property
    def steps_in_shard(self) -> int:
        return self.k_steps if self.patches else self.product.steps_in_shard(self.choices.block_k)

    @property
    def rows(self) -> int:
        """Under `patches`, those of whole squares."""
        return prod(squares(self.problem)) * SQUARE**2 if self.patches else self.product.output.extents[1]

    @cached_property
    def grid(self) -> TileGrid:
        """Of the clusters' tiles."""
        c, (batch, _, n) = self.choices, self.product.output.extents
        batch = self.variant.experts or batch  # as if each had all the tokens
        return TileGrid.over((batch, self.rows, n), c.block_m * c.group_m, c.block_n * c.group_n)

    @cached_property
    def tiles(self) -> int:
        return self.grid.tiles

    @property
    def places(self) -> int:
        """The clusters that the GPU runs at once."""
        return self.machine.resident_clusters[self.block.group.size - 1]

    @property
    def clusters(self) -> int:
        c, groups = self.choices, self.grid.batch
        if c.split_k * c.shards > 1:
            return self.tiles  # a cluster's steps are fixed, and its inbox is filled once
        if c.patches:
            return min(self.tiles, max(1, self.places // groups) * groups)  # a block keeps one group's filters
        return min(self.tiles + (self.last_wave.helpers if self.last_wave else 0), self.places)

    @cached_property
    def last_wave(self) -> LastWave | None:
        parts = self.choices.stream_k
        return LastWave.of(self.tiles, self.places, self.k_steps, parts) if parts else None

    @property
    def cluster_warps(self) -> int:
        """Those that hold accumulators."""
        return 4 * self.block.warps.consumers * self.block.group.size

    @property
    def workspace_bytes(self) -> int:
        donations = self.last_wave.nbytes(self.cluster_warps, self.block.warps.accumulators) if self.last_wave else 0
        return self.product.workspace_bytes + donations

    @cached_property
    def waves(self) -> int:
        """The tiles that the busiest SM takes."""
        return ceil_div(self.tiles, self.clusters) * ceil_div(self.clusters, self.places) if self.tiles else 1

    @property
    def blocks_per_sm(self) -> int:
        """With room for two, the next dependent launch sets up beside this one."""
        fits = self.block.shared_bytes <= shared_bytes_each(self.machine, 2)
        return 2 if fits and self.block.warps.fit_twice else 1

    @property
    def prefetch_steps(self) -> int:
        """A block that sets up early has time to warm L2, but in a long kernel that holds up the real loads."""
        c = self.choices
        if self.variant.experts:
            return 0
        is_short = self.tiles <= self.places and self.steps_in_shard <= _SHORT_STEPS * c.split_k
        is_short |= bool(self.variant.coding)  # whose steps are small
        return c.dependent_launch * (_PREFETCHED_STEPS * is_short if self.blocks_per_sm == 2 else 1)

    @property
    def streamed(self) -> tuple[bool, bool]:
        """For each of the kernel's operands, whether it is weights that would only push all else out of L2."""
        swap, weights = self.choices.swap, self.problem.b
        readers = ceil_div(self.grid.across if swap else self.grid.down, self.variant.experts or 1)
        is_streamed = readers <= _FEW_READERS and weights.distinct_bytes > self.machine.l2_bytes // 2
        return is_streamed and swap, is_streamed and not swap

    @property
    def tma_store(self) -> bool:
        return self.column_slots > 0 or (self.choices.slots > 0 and _suits_tma(self.product.output.out))

    @cached_property
    def accesses(self) -> list[Access]:
        output = self.product.output
        staged = stageable_side(output) if self.choices.slots == self.block.chunks else None
        is_narrow = self.problem.dtype.itemsize == 1

        def access(index: int, usual: Access) -> Access:
            if index in (staged, self.gate_side):
                return "staged" if index == staged else "gate"
            is_one_scale = is_narrow and not any(output.sides[index].strides[2:])
            return "per_row" if is_one_scale else usual  # which need not pass between lanes

        return [access(*each) for each in enumerate(output.accesses)]

    @property
    def parts(self) -> list[Tile | Ring | Group]:
        b = self.block
        staging = (
            [b.slot, b.staging] if self.tma_store or self.choices.slots else [b.staging] if b.staging.nbytes else []
        )
        return [b.a.tile, b.weights or b.b.tile, *b.scales, b.ring, *staging, b.group]

    @property
    def summary(self) -> str:
        b, c = self.block, self.choices
        loads = " on patches" if self.patches else " with TMA im2col" if self.product.gather else ""
        store = "TMA" if self.tma_store else "coalesced rows" if c.slots else "registers"
        last = self.last_wave
        helped = f"; idle blocks take {last.parts * last.piece_steps} steps of each in the last wave" if last else ""
        return (
            f"wgmma kernel{loads}: "
            f"{self.clusters * b.group.size} blocks of {b.warps.threads} threads and "
            f"{b.shared_bytes:,} shared bytes take {self.tiles * b.group.m * b.group.n} tiles of "
            f"{self.steps_in_shard} steps, and store through {store}{helped}"
        )

    @property
    def output_tile(self) -> tuple[int, int]:
        c = self.choices
        return (c.block_n, c.block_m) if c.swap else (c.block_m, c.block_n)

    @property
    def assignment(self) -> Assignment:
        group, extents = self.block.group, (self.rows, self.product.output.extents[2])
        workers = min(self.clusters, self.places) // (self.grid.batch if self.patches else 1) or 1
        found = self.grid.assignment("cluster" if group.size > 1 else "SM", extents, self.places, workers)
        shared = f"{found.shared}, and within a cluster of {group.m} × {group.n} blocks by multicast"
        found = found._replace(
            shared=shared if group.m * group.n > 1 else found.shared, square=SQUARE if self.patches else 0
        )
        return found.transposed() if self.choices.swap else found

    @property
    def flops_per_cycle(self) -> float:
        return self.machine.tensor_flops_per_cycle * 2 / self.problem.dtype.itemsize

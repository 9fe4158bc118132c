"""The wgmma schedules that are worth pricing."""

from collections.abc import Iterator
from functools import cache
from itertools import product

from msgspec.structs import replace

from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.hopper.block import MAX_STAGES, block
from tilewright.backends.cuda.hopper.schedule import half_of_shared, stageable_side
from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.hardware.machine import Gpu
from tilewright.tiling.problem import Matmul
from tilewright.tiling.tensor import ceil_div

_WIDTHS = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_ENOUGH_STAGES = 12


@cache
def _filled(c: GpuChoices, out_dtype: DType, budget: int, stages_side: bool) -> GpuChoices:
    """`c` with the slots that its output wants, and then all the stages that fit in `budget`."""
    try:
        bare = block(c, DType.f16, out_dtype, True, True)
    except PlanError:
        return c  # the search records the reason
    if c.slots:
        c = replace(c, slots=bare.chunks if stages_side else min(bare.chunks, 4096 // bare.slot.nbytes))
        bare = block(c, DType.f16, out_dtype, True, True)
    more = (budget - bare.shared_bytes) // (bare.ring.stage_bytes + 16)
    return replace(c, stages=max(2, min(c.stages + more, _ENOUGH_STAGES, MAX_STAGES)))


def _shapes(problem: Matmul, machine: Gpu, swap: bool) -> Iterator[GpuChoices]:
    batch, m, n, k = problem.extents
    m, n = (n, m) if swap else (m, n)
    row_major = problem.out.is_contiguous_along(2 if swap else 3) and problem.out.dtype.itemsize <= 4
    heights = [height for height in (64, 128, 192, 256) if height < m + 64 or height == 64]
    widths = [width for width, below in zip(_WIDTHS, (-1, *_WIDTHS), strict=False) if below < n]
    for block_m, block_n in product(heights, widths):
        down, across = ceil_div(m, block_m), ceil_div(n, block_n)
        tiles = batch * down * across
        if tiles > 2 * machine.sms and block_m * block_n < 8192 and block_n < widths[-1]:
            continue  # small tiles only serve to fill the SMs
        base = GpuChoices(block_m=block_m, block_n=block_n, stages=2, swap=swap)
        for split in (2, 3, 4, 6, 8):
            if tiles * split <= machine.sms * 1.25 and 2 * split * base.block_k <= k:
                yield replace(base, split_k=split)
        base = replace(base, slots=int(row_major and block_n % 16 == 0))
        groups = [(1, 1), *[(2, 1)] * (down > 1), *[(1, 2)] * (across > 1)] if tiles >= machine.sms / 2 else [(1, 1)]
        for (group_m, group_n), pingpong in product(
            groups, [False, *[True] * (tiles > machine.sms and block_m <= 128)]
        ):
            yield replace(base, group_m=group_m, group_n=group_n, pingpong=pingpong)


def candidates(problem: Matmul, machine: Gpu) -> Iterator[GpuChoices]:
    _, m, n, _ = problem.extents
    column_major = not problem.out.is_contiguous_along(3)
    stages_side = stageable_side(problem) is not None
    for swap in (False, True) if column_major or m < min(n, 129) else (False,):
        for shape in _shapes(problem, machine, swap):
            yield _filled(shape, problem.out.dtype, machine.shared_bytes, stages_side)
            if shape.block_m + shape.block_n <= 192 and not shape.pingpong:
                yield _filled(shape, problem.out.dtype, half_of_shared(machine.shared_bytes), stages_side)

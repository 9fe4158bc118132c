"""The wgmma schedules that are worth pricing."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from math import gcd

from msgspec.structs import replace

from tilewright.backends.cuda.choices import WgmmaChoices
from tilewright.backends.cuda.gemm import Gemm, Im2col, product
from tilewright.backends.cuda.hopper.block import MAX_STAGES, block
from tilewright.backends.cuda.hopper.patches import Patches
from tilewright.backends.cuda.hopper.stream_k import LastWave
from tilewright.backends.cuda.hopper.tiles import depths
from tilewright.backends.cuda.hopper.tiling import stageable_side, suits_column_slots
from tilewright.backends.cuda.hopper.variant import PLAIN, Variant, Whole
from tilewright.backends.cuda.launch import shared_bytes_each
from tilewright.backends.cuda.shards import shard_counts
from tilewright.dtypes import BYTES, DType, accumulator
from tilewright.errors import PlanError
from tilewright.hardware.machine import Gpu
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.contraction import Contraction
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div, round_up

_WIDTHS = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_TALL = (64, True), (128, True), (128, False)  # block_m and pingpong, for blocks that keep b
_SPLITS = (2, 3, 4, 6, 8)
_FOURS = (4, 1), (2, 2), (1, 4)
_STREAMED_WAVES, _MOST_DONATIONS, _FEWEST_DONATED_STEPS = 4, 3, 8
_SHALLOW_STEPS, _TINY = 16, 16
_DEEP_STEPS = 64  # with fewer, shards cannot repay their second launch
_FEW_STAGES = 4
_ENOUGH_BYTES = 1536  # of each row, in flight


@lru_cache(8192)
def _filled(
    c: WgmmaChoices,
    dtype: DType,
    out_dtype: DType,
    budget: int,
    stages_side: bool,
    variant: Variant = PLAIN,
    gather: Im2col | None = None,
    kept_steps: int = 0,
) -> WgmmaChoices:
    """`c` with the slots that its output wants, and then all the stages that fit in `budget`."""
    if c.shards > 1:
        out_dtype, stages_side = accumulator(dtype), False
    try:
        patches = Patches(gather, dtype, c.block_k) if gather else None
        bare = block(c, dtype, out_dtype, True, True, patches, kept_steps, variant)
    except PlanError:
        return c  # the search records the reason
    row_bytes = c.block_k // variant.coding.steps_in_byte if variant.coding else c.block_k * dtype.itemsize

    def with_stages(slotted: WgmmaChoices) -> WgmmaChoices:
        left = budget - block(slotted, dtype, out_dtype, True, True, patches, kept_steps, variant).shared_bytes
        stages = min(c.stages + left // (bare.stage_pitch + 16), _ENOUGH_BYTES // row_bytes, MAX_STAGES)
        return replace(slotted, stages=max(2, stages))

    slots = c.slots and (bare.chunks if stages_side else min(bare.chunks, 4096 // bare.slot.nbytes))
    roomy = with_stages(replace(c, slots=slots, column_slots=c.column_slots and min(bare.chunks, 2)))
    is_cramped = bare.scales and roomy.stages < _FEW_STAGES and not stages_side  # scales may cost a whole stage
    return with_stages(c) if is_cramped and with_stages(c).stages > roomy.stages else roomy


def _idles(blocks: int, steps: int, machine: Gpu) -> bool:
    """Whether most SMs would wait through a long mainloop, which a finer cut along k shortens."""
    return 3 * blocks <= machine.sms and 2 * steps > _DEEP_STEPS


def _along_k(base: WgmmaChoices, tiles: int, steps: int, machine: Gpu) -> Iterator[WgmmaChoices]:
    splits = [split for split in _SPLITS if tiles <= machine.resident_clusters[:split][-1] and 2 * split <= steps]
    for split in splits:
        if split == splits[-1] or not _idles(tiles * split, steps // split, machine):
            yield replace(base, split_k=split, slots=0, column_slots=0)
    for count in shard_counts(tiles, steps, machine.sms) if steps >= _DEEP_STEPS else ():
        yield replace(base, shards=count, column_slots=0)


def _donations(tiles: int, places: int, steps: int) -> list[int]:
    """The values of `stream_k` that would shorten the last wave by enough to matter."""
    waves, last = divmod(tiles, places)
    if not last or waves > _STREAMED_WAVES:
        return []
    parts = min(max(1, places // last - 1), _MOST_DONATIONS)
    wave = LastWave.of(tiles, places, steps, parts)
    return [parts] if wave.parts * wave.piece_steps >= _FEWEST_DONATED_STEPS else []


def _usual_widths(n: int) -> list[int]:
    widths = [width for width, below in zip(_WIDTHS, (-1, *_WIDTHS), strict=False) if below < n]
    if n > 64 and (whole := round_up(n, 64)) in _WIDTHS[len(widths) :]:
        widths.append(whole)  # its slots are whole lines of L2
    return widths


def _even_widths(n: int) -> list[int]:
    """Column slots take any multiple of 8, so these cut n into equal parts with next to nothing over."""
    widths = {round_up(ceil_div(n, ceil_div(n, most)), 8) for most in range(32, _WIDTHS[-1] + 1, 8)}
    return sorted(widths)


def _filling_widths(n: int, machine: Gpu) -> list[int]:
    """Those that give each SM an equal part of the columns, in as few tiles as can be."""
    each = ceil_div(max(n, 1), machine.sms)
    return [round_up(ceil_div(each, ceil_div(each, _WIDTHS[-1])), 8)]


def _shapes(seen: Gemm, machine: Gpu, swap: bool, variant: Variant) -> Iterator[WgmmaChoices]:
    (batch, m, n), row_major = seen.output.extents, _is_row_major(seen)
    block_k = SCALE_BLOCK if variant.coding or variant.is_scaled else _depth(seen)
    steps = seen.steps(block_k)
    heights = [height for height in (64, 128, 192, 256) if height < m + 64 or height == 64]
    by_columns = not row_major and suits_column_slots(seen)
    widths = _even_widths(n) if by_columns and n > _WIDTHS[3] else _usual_widths(n)
    if row_major and m <= 64 and batch == 1:
        widths = sorted({*widths, *_filling_widths(n, machine)})
    if seen.b.tensor.dtype in BYTES:
        widths = sorted({round_up(width, 16) if width > 24 else width for width in widths})
    if variant.quantizes:
        widths = [width for width in (SCALE_BLOCK, 2 * SCALE_BLOCK) if width <= n]
    is_large = min(m, n) > 2 * _WIDTHS[-1] and steps > _SHALLOW_STEPS
    # Promotion hides only in large tiles, unless it takes the registers of scales too.
    least_area = 8192 if not is_large else 21504 if variant.is_fp8 and not variant.is_scaled else 12288
    for block_m, block_n in itertools.product(heights, widths):
        down, across = ceil_div(m, block_m), ceil_div(n, block_n)
        tiles = batch * down * across
        if tiles > 2 * machine.sms and variant.products * block_m * block_n < least_area and block_n < widths[-1]:
            continue  # small tiles only serve to fill the SMs
        slots = int(row_major and block_n % 16 == 0 and not variant.quantizes)
        base = WgmmaChoices(block_m=block_m, block_n=block_n, block_k=block_k, stages=2, slots=slots, swap=swap)
        base = replace(base, column_slots=int(by_columns))
        for cut in _along_k(base, tiles, steps, machine):
            # Where the choice is free, a wide tile of shards is up to a fifth quicker than a tall one.
            if cut.shards == 1 or block_n >= min(block_m, n):
                yield cut
        if _idles(tiles, steps, machine) and block_n > 32 and not variant.quantizes:
            continue  # narrower tiles would at least make more blocks
        # Over many waves, multicast was never measured to lose, unless it leaves a block without a partner.
        is_free = tiles > 2 * machine.sms and down * across % 2 == 0
        if variant.coding or (variant.experts and (down if swap else across) == 1):  # these pair up in one way at most
            is_free = False
        clusters = [] if is_free else [(1, 1)]
        if tiles >= machine.sms / 4:
            clusters += [pair for pair, count in (((2, 1), down), ((1, 2), across)) if count > 1]
            if tiles <= machine.sms or min(down, across) == 1:  # fours leave 12 SMs idle, which only a wait can afford
                clusters += [(tall, wide) for tall, wide in _FOURS if down % tall == across % wide == 0]
        for group_m, group_n in clusters:
            yield replace(base, group_m=group_m, group_n=group_n)
            cluster_tiles = batch * ceil_div(down, group_m) * ceil_div(across, group_n)
            for parts in _donations(cluster_tiles, machine.resident_clusters[: group_m * group_n][-1], steps):
                yield replace(base, group_m=group_m, group_n=group_n, stream_k=parts)
            if tiles > machine.sms and block_m <= 128:
                yield replace(base, group_m=group_m, group_n=group_n, pingpong=True)


def _with_resident_b(seen: Gemm, machine: Gpu) -> Iterator[WgmmaChoices]:
    """Tall products, whose blocks would otherwise read the same b again and again."""
    (batch, m, n), depth = seen.output.extents, _depth(seen)
    if seen.gather or batch > 1 or m <= 32 * machine.sms:
        return
    base = WgmmaChoices(block_m=64, block_n=16, block_k=depth, stages=2, slots=int(_is_row_major(seen)), resident=True)
    for group_n in (1, 2) if n >= 128 else (1,):
        columns = ceil_div(n, group_n)
        if columns <= _WIDTHS[-1] and columns * seen.depth < machine.shared_bytes // 2:
            widths = sorted({round_up(max(columns, 1), multiple) for multiple in (16, 32, 64)})
            for block_n, (block_m, pingpong) in itertools.product(widths, (*_TALL, (256, False))):
                yield replace(base, block_m=block_m, block_n=block_n, group_n=group_n, pingpong=pingpong)


def _is_row_major(seen: Gemm) -> bool:
    out = seen.output.out
    return out.is_contiguous_along(-1) and out.dtype.itemsize <= 4 and not seen.output.scattered


def _depth(seen: Gemm) -> int:
    """The deepest step that wastes little on each tap's last channels. A group's must divide evenly."""
    options = depths(seen.b.tensor.dtype)
    if seen.gather and seen.output.extents[0] > 1:
        return gcd(seen.gather.channels, options[0])
    return min(options, key=lambda depth: ceil_div(seen.depth, depth) * (depth + options[-1]))


def _on_patches(seen: Gemm) -> Iterator[WgmmaChoices]:
    n = seen.output.extents[2]
    for slots in (1, 0) if seen.gather and 0 < n <= _WIDTHS[-1] else ():
        width = round_up(n, 16 if slots else 8)
        base = WgmmaChoices(block_m=64, block_n=width, block_k=_depth(seen), stages=2, slots=slots, patches=True)
        for block_m, pingpong in (*_TALL, (192, False)):
            yield replace(base, block_m=block_m, pingpong=pingpong)


def _may_leave_room(c: WgmmaChoices, variant: Variant) -> bool:
    """For the next launch. Clusters of three or six then crowd onto few SMs, which those that expand cannot afford."""
    if variant.coding:
        return c.block_n <= 32 and c.split_k % 3 > 0 and not c.stream_k
    return variant.products * c.block_m + c.block_n <= 192 and not (c.pingpong or c.stream_k)


def candidates(problem: Contraction, machine: Gpu, whole: Whole | None = None) -> Iterator[WgmmaChoices]:
    plain, dtypes = product(problem), (problem.dtype, problem.out.dtype)
    (batch, m, n), is_narrow = plain.output.extents, isinstance(problem, Matmul) and problem.is_quantized
    if max(m, n) <= _TINY and batch > machine.sms and not (plain.gather or is_narrow or whole):
        return  # the producer takes longer to find such a tile than the portable kernel to multiply it
    may_swap = not plain.gather and (
        m < min(n, 129) or not plain.output.out.is_contiguous_along(-1) or suits_column_slots(product(problem, True))
    )
    for swap in (True,) if problem.b.coding else (False, True) if may_swap else (False,):
        seen, variant = product(problem, swap), Variant.of(problem, whole, swap)
        stages_side = stageable_side(seen.output) is not None
        for shape in _on_patches(seen):
            yield _filled(shape, *dtypes, machine.shared_bytes, stages_side, gather=seen.gather)
        for shape in () if swap or is_narrow or whole else _with_resident_b(seen, machine):
            yield _filled(shape, *dtypes, machine.shared_bytes, stages_side, kept_steps=seen.steps(shape.block_k))
        for shape in _shapes(seen, machine, swap, variant):
            yield _filled(shape, *dtypes, machine.shared_bytes, stages_side, variant)
            if _may_leave_room(shape, variant):
                yield _filled(shape, *dtypes, shared_bytes_each(machine, 2), stages_side, variant)

"""The portable schedules that are worth pricing."""

from collections.abc import Iterator
from itertools import product as combinations

from msgspec.structs import replace

from tilewright.backends.cuda.choices import PortableChoices
from tilewright.backends.cuda.gemm import product
from tilewright.backends.cuda.instructions import is_strict_f32
from tilewright.backends.cuda.portable.tiling import ROW_BYTES, TILES
from tilewright.backends.cuda.rasterisation import TileGrid
from tilewright.backends.cuda.shards import shard_counts
from tilewright.hardware.machine import Gpu
from tilewright.ops.contraction import Contraction

_STAGES, _SMALL_TILE = 4, 32 * 64


def candidates(problem: Contraction, machine: Gpu) -> Iterator[PortableChoices]:
    seen = product(problem)
    _, m, n = seen.output.extents
    may_widen = is_strict_f32(problem) and machine.f64_flops_per_cycle >= machine.f32_flops_per_cycle
    for (block_m, block_n), row_bytes in combinations(TILES, ROW_BYTES):
        tiles = TileGrid.over(seen.output.extents, block_m, block_n).tiles
        if block_m >= 2 * max(m, 16) or block_n >= 2 * max(n, 64):
            continue
        if block_m * block_n < _SMALL_TILE and tiles >= machine.sms and min(m, n) >= 64:
            continue  # small tiles only serve narrow products, or to fill the SMs
        stages = max(2, min(machine.shared_bytes // ((block_m + block_n) * row_bytes), _STAGES))
        block_k = row_bytes // problem.dtype.itemsize
        base = PortableChoices(block_m=block_m, block_n=block_n, block_k=block_k, stages=stages, permute=True)
        counts = {1, *shard_counts(tiles, seen.steps(block_k), *(machine.sms * each for each in (1, 2, 3, 4)))}
        for shards, widen in combinations(sorted(counts), {False, may_widen}):
            yield replace(base, shards=shards, widen=widen)

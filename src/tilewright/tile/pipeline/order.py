"""Rasterisation: the order in which persistent workers take a program's parallel iterations."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from tilewright.ops.tensor import ceil_div
from tilewright.sizes import example
from tilewright.tile.passes.work import grid, visits
from tilewright.tile.program import TileProgram

_MOST_SIMULATED = 1 << 13
_TOLERANCE = 1.015
_BAND_RATIO, _BAND_CHOICES = 1.5, 10
_MISS_PENALTY = 0.15  # as a power of how far a band overflows the cache


class TileOrder(NamedTuple):
    """The axes other than `minor` are flattened into one, and cut into bands. A band goes along `minor` abreast.

    `counts` are of tiles or, along the axis `paired`, of pairs of them.
    """

    counts: tuple[int, ...]
    minor: int
    band: int = 1
    backwards: bool = False
    paired: int | None = None

    @property
    def tiles(self) -> int:
        return prod(self.counts)

    @property
    def majors(self) -> int:
        return prod(count for axis, count in enumerate(self.counts) if axis != self.minor)

    def coordinates(self, tile: Any) -> list[Any]:
        """Of one tile, or of an array of them."""
        if not self.counts:
            return []
        band, within = divmod(tile, self.band * self.counts[self.minor])
        along, across = divmod(within, np.minimum(self.band, self.majors - band * self.band))
        major = band * self.band + across
        found = {self.minor: self.counts[self.minor] - 1 - along if self.backwards else along}
        for axis in reversed(range(len(self.counts))):
            if axis != self.minor:
                major, found[axis] = divmod(major, self.counts[axis])
        return [found[axis] for axis in range(len(self.counts))]

    def taken_by(self, worker: int, workers: int) -> Iterator[int]:
        """Every other round goes backwards, which evens out tiles that grow shorter."""
        for round_ in range(ceil_div(self.tiles, workers)):
            if (tile := round_ * workers + (workers - 1 - worker if round_ % 2 else worker)) < self.tiles:
                yield tile

    def makespan(self, cost: Any, workers: int) -> float:
        """What the busiest worker's tiles cost together. `cost` is a tile's, at samples of the parallel axes."""
        if cost.size == 1 or self.tiles > _MOST_SIMULATED:
            return float(cost.mean()) * ceil_div(self.tiles, workers)
        tiles = np.arange(self.tiles)
        places = zip(self.coordinates(tiles), cost.shape, self.counts, strict=True)
        owners = np.where(tiles // workers % 2, workers - 1 - tiles % workers, tiles % workers)
        return float(np.bincount(owners, cost[tuple(at * samples // count for at, samples, count in places)], 1).max())


def _balanced(order: TileOrder, work: Any, workers: int, cached: float) -> TileOrder:
    """The narrowest band under which the workers end nearly together. The cache holds the operands of `cached`."""
    widths = sorted({ceil_div(order.majors, round(_BAND_RATIO**power)) for power in range(_BAND_CHOICES)})
    orders = [order._replace(band=max(width, 1)) for width in widths]
    spans = [each.makespan(work, workers) * max(each.band / cached, 1) ** _MISS_PENALTY for each in orders]
    return next(each for each, span in zip(orders, spans, strict=True) if span <= _TOLERANCE * min(spans))


@lru_cache(64)
def tile_order(program: TileProgram, workers: int, cache_bytes: int, paired: int | None) -> TileOrder:
    """Uneven iterations go longest first, as many abreast as the cache holds. Even ones cover a square."""
    counts = grid(program)
    if paired is not None:
        counts[paired] = ceil_div(counts[paired], 2)
    return _order(program, tuple(map(example, counts)), workers, cache_bytes, paired)._replace(counts=tuple(counts))


def _order(
    program: TileProgram, counts: tuple[int, ...], workers: int, cache_bytes: int, paired: int | None
) -> TileOrder:
    axes = program.find("parallel")
    tiled = [number for number, axis in enumerate(axes) if program[axis].number > 1]
    order = TileOrder(counts, tiled[-1] if tiled else len(axes) - 1, paired=paired)
    work: Any = sum(visits(program).values())
    for number in tiled:
        first, last = (np.take(work, end, number).sum() for end in (0, -1))
        if first != last:
            order = order._replace(minor=number, backwards=bool(last > first))
            streamed = {program[load].number for load in program.find("load") if axes[number] not in program[load].axes}
            nbytes = example(sum(program.tensors[slot].distinct_bytes for slot in streamed))
            return _balanced(order, work, workers, (order.majors + 1) * cache_bytes / 3 / (nbytes + 1))
    if len(tiled) > 1:
        down, across = (program[axes[number]].number * (2 if number == paired else 1) for number in tiled[-2:])
        bands = max(1, round(order.majors / sqrt(workers * across / down)))
        return order._replace(band=max(1, ceil_div(order.majors, bands)))
    return order

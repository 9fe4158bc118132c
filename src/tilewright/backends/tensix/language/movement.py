"""What a load or a store costs its mover, from the moves that a few of its tiles would take."""

from functools import lru_cache
from random import Random
from statistics import fmean
from typing import NamedTuple

from tilewright.backends.tensix.device.dataflow import CLEAR_CYCLES
from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.language import movers
from tilewright.backends.tensix.language.stores import Stored, place_in_tile
from tilewright.hardware.tensix import Tensix
from tilewright.ops.tensor import ceil_div
from tilewright.tile.program import NOWHERE

_SAMPLES = 6


def round_trip(machine: Tensix, from_dram: bool) -> float:
    """Of a read. It goes round both rings of the torus, unless its ends share a row or a column."""
    noc = machine.noc
    return noc.round_trip_cycles + (noc.width + noc.height) * noc.hop_cycles + from_dram * machine.dram.latency_cycles


def multicast_cycles(machine: Tensix, nbytes: float, cores: int) -> float:
    """From when a leader has a block until its line has."""
    noc = machine.noc
    flight = noc.round_trip_cycles / 2 + noc.multicast_cycles + cores * noc.hop_cycles
    return nbytes / noc.bytes_per_cycle + noc.issue_cycles + flight


class Access(NamedTuple):
    """A load or a store as the mover sees it. `extents` are all the rows and columns that its loops cover."""

    stored: Stored
    writes: bool
    manner: str
    along: tuple[int, ...]
    steps: tuple[int, int]
    extents: tuple[int, int]
    trims: int


class TileCost(NamedTuple):
    cycles: float = 0
    moves: float = 0
    nbytes: float = 0


class Movement(NamedTuple):
    """Of a `tile` as full as any, and what one in the last row or in the last column takes beyond that."""

    tile: TileCost
    edges: tuple[float, float]
    latency: float  # of the wait at the end of a block

    def cycles(self, rows: float, columns: float, last_rows: float, last_columns: float) -> float:
        """Of so many rows and columns of tiles, some of which are the last."""
        edges = last_rows * columns * self.edges[0] + last_columns * rows * self.edges[1]
        return max(rows * columns * self.tile.cycles + edges, 0)


def _piece(machine: Tensix, access: Access, first: int, shape: tuple[int, int], own: tuple[int, int]) -> TileCost:
    noc, nbytes = machine.noc, access.stored.format.tile_bytes
    size, latency = nbytes // TILE**2, round_trip(machine, access.stored.is_clean)
    found = list(movers.moves(access.stored, first, access.steps, shape, own))
    if not found[0].columns:
        is_trimmed = access.trims & ((shape[0] < TILE) | (shape[1] < TILE) << 1)
        return TileCost(nbytes / noc.bytes_per_cycle + bool(is_trimmed) * (CLEAR_CYCLES + latency), 1, nbytes)
    cycles = moved = 0.0
    alignment = machine.dram.read_alignment if access.stored.is_clean else noc.alignment
    for spot, row, column, run in found:
        ends = place_in_tile(spot.row, spot.column) * size, place_in_tile(row, column) * size
        is_direct = movers.is_direct(access.writes, *ends, run * size, alignment)
        bounced = movers.COPY_CYCLES * run * size / 2 + latency / (1 if access.writes else movers.STAGED)
        cycles += noc.issue_cycles + (0 if is_direct else bounced)
        moved += run * size if is_direct else movers.CHUNK
    return TileCost(cycles, len(found), moved)


def _tile(machine: Tensix, access: Access, last: tuple[bool, bool], rng: Random) -> TileCost:
    """One at random, which is the `last` down or across if so asked."""
    tensor, nbytes = access.stored.tensor, access.stored.format.tile_bytes
    shape = [
        (extent - 1) % TILE + 1 if is_last else min(extent, TILE)
        for extent, is_last in zip(access.extents, last, strict=True)
    ]
    piece = {"box": shape, "rows": [1, shape[1]], "elements": [1, 1]}[access.manner]
    first = access.stored.offset
    own = [rng.randrange(whole) if part < whole else 0 for part, whole in zip(piece, shape, strict=True)]
    for side, (extent, stride) in zip(access.along, tensor.axes, strict=True):
        if side == NOWHERE or piece[side] < shape[side]:
            first += rng.randrange(extent) * stride
            continue
        reach = min(extent, access.extents[side])
        start = TILE * ((reach - 1) // TILE if last[side] else rng.randrange(max(reach // TILE, 1)))
        first, piece[side] = first + start * stride, min(piece[side], extent - start)
    times = {"box": 1, "rows": shape[0], "elements": shape[0] * shape[1]}[access.manner]
    cycles, moves, moved = (
        times * each for each in _piece(machine, access, first, (piece[0], piece[1]), (own[0], own[1]))
    )
    if not access.writes and (access.manner != "box" or (moved != nbytes and shape != [TILE, TILE])):
        cycles += ceil_div(nbytes, movers.ZERO_BYTES) * machine.noc.issue_cycles + machine.noc.round_trip_cycles
    return TileCost(cycles, moves, moved)


@lru_cache(1024)
def movement(machine: Tensix, access: Access) -> Movement:
    latency = 0 if access.writes else round_trip(machine, access.stored.is_clean)
    if not access.stored.stores or not access.stored.tensor.size:
        return Movement(TileCost(), (0, 0), latency)

    def mean(*last: bool) -> TileCost:
        rng = Random(0)
        samples = [_tile(machine, access, (last[0], last[1]), rng) for _ in range(_SAMPLES)]
        return TileCost(*map(fmean, zip(*samples, strict=True)))

    tile = mean(False, False)
    down, across = (
        mean(side == 0, side == 1).cycles - tile.cycles if extent > TILE and extent % TILE else 0
        for side, extent in enumerate(access.extents)
    )
    return Movement(tile, (down, across), latency)

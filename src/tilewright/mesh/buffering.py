"""What the edges within an epoch must hold, and where.

Every operator gets a lag, in inputs, at which it can keep pace with those before it. An edge that holds the
difference between the lags at its ends lets that schedule run, so no fork and join can stall it.
"""

from collections.abc import Mapping
from functools import lru_cache
from math import ceil, lcm
from typing import NamedTuple

from tilewright.backends.tensix.formats import TILE
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.l1 import usable_l1
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator, Read, inner_reads
from tilewright.mesh.placer import Seats
from tilewright.ops.tensor import ceil_div

_EPSILON = 1e-9


class Choice(NamedTuple):
    """What a policy decides for an epoch: its operators, and the `reason` for their grids.

    The operators in `cuts` take all their operands through DRAM, each for its own reason. Buffers may grow until
    they fill `l1_share` of L1.
    """

    seats: Seats
    reason: str = ""
    cuts: Mapping[Operator, str] = {}
    l1_share: float = 1


class Edge(NamedTuple):
    """A read of what the same epoch makes. It must hold `capacity` inputs, more if it `is_shortcut` past a longer path.

    They wait in the producer's ring: its output buffer, and `l1_bytes` on each core of the consumer. If that leaves
    a `deficit` of bytes, or the edge is cut, it goes through a queue, and `spill` says why.
    """

    producer: Operator
    read: Read
    halo: float
    capacity: float
    is_shortcut: bool
    l1_bytes: int
    deficit: int
    spill: str


def slot_bytes(source: Operator, maker: OpModel, cores: int) -> int:
    """What one of a producer's slices takes on each of so many cores."""
    return ceil_div(maker.mblock_tiles * maker.cores, cores) * source.out.tile_bytes


def _banding(model: OpModel) -> tuple[int, int, int]:
    """Its matrices, their rows, and the rows that its slices cover with their padding."""
    matrices, rows, _ = model.shape
    padded = model.t[0] * model.split[0] * model.block_tiles[0] * TILE if model.t[0] > 1 else rows
    return 1 if model.streaming.is_z_major else matrices, rows, padded


def _halo(maker: OpModel, taker: OpModel, halo: float, z_halo: float, is_nop: bool) -> float:
    """Slices that are z-major at either end change the order of making or of taking, and padding shifts their ends."""
    if taker.streaming.is_z_major or (maker.streaming.is_z_major and is_nop):
        return 1
    if maker.streaming.is_z_major:
        halo = z_halo + 1 / maker.t[0]
    ends = _banding(maker), _banding(taker)
    if ends[0] != ends[1]:
        halo += max((1 - rows / padded) / matrices for matrices, rows, padded in ends)
    return min(halo, 1)


class _Pace(NamedTuple):
    """In inputs: how far a consumer must `trail` its producer, and the `least` that the edge then holds.

    A `roomy` edge also allows for their slices not to begin together.
    """

    halo: float
    trail: float
    least: float
    roomy: float


@lru_cache(1 << 15)  # a search meets the same pairs of models in many epochs
def _pace(maker: OpModel, taker: OpModel, read_halo: float, z_halo: float, is_nop: bool) -> _Pace:
    """The consumer trails by a slice of each and the halo, less what is saved where their slices end together.

    The edge also holds the slice that is being made, and the one that is being taken.
    """
    halo, made, taken = _halo(maker, taker, read_halo, z_halo, is_nop), maker.row_slices, taker.row_slices
    in_step = 0 if halo else 1 / lcm(made, taken)
    trail = min(1, 1 / made + 1 / taken + halo - in_step)
    roomy = trail + 1 / made + min(1, 1 / taken + halo)
    return _Pace(halo, trail, min(2, roomy - in_step), roomy)


class Pipeline:
    """An epoch's operators in time, which their buffers do not change.

    It takes `fill` cycles, in which it is also `loading` its constants.
    """

    def __init__(self, seats: Seats, machine: Tensix) -> None:
        self.models = models = {op: seat.model for op, seat in seats.items()}
        self.feeds = {
            op: [
                (source, read, _pace(models[source], models[op], read.halo, read.z_halo, op.kind == "nop"))
                for source, read in inner
            ]
            for op, inner in inner_reads(models).items()
        }
        self.slowest = max(model.cycles for model in models.values())
        self._longest_preload = max(model.preload for model in models.values())
        held = sum(read.nbytes for op, model in models.items() for read in op.reads if model.storage.preloads(read))
        from_banks = held / (machine.bank_bytes_per_cycle * len(machine.dram.banks))
        self.loading = max(from_banks, self._longest_preload)
        self.fill = self._latency() - self.slowest

    def _latency(self) -> float:
        """The cycles of the first input, for which no operator can be faster than those that feed it.

        Each first loads its constants, and the largest take the `loading` of them all. Times are as consumers see them.
        """
        starts: dict[Operator, float] = {}
        ends: dict[Operator, float] = {}
        slowdown = max(self.loading / (self._longest_preload or 1), 1)
        for op, model in self.models.items():
            start, end = model.preload * slowdown, 0.0
            for source, _, pace in self.feeds[op]:
                start = max(start, starts[source] + pace.trail * (ends[source] - starts[source]))
                end = max(end, ends[source] + pace.trail * model.cycles + model.delay)
            starts[op] = model.delay + start
            ends[op] = max(starts[op] + model.cycles, end)
        return max(ends.values())


class Buffering:
    """Gives each operator its `edges` and the mblocks of its output buffer."""

    def __init__(self, choice: Choice, pipeline: Pipeline, machine: Tensix) -> None:
        self._models = models = pipeline.models
        self._cuts, most = choice.cuts, int(choice.l1_share * usable_l1(machine))
        self._room = {op: max(0, most - model.l1_bytes) for op, model in models.items()}
        self._upstream: dict[Operator, float] = {}  # the inputs that can wait before a nop
        self.output_mblocks = {op: 2 * model.streaming.stacks for op, model in models.items()}
        self._lent = dict.fromkeys(models, 0)  # the mblocks that its consumers have room for
        self.edges: dict[Operator, list[Edge]] = {}
        lags: dict[Operator, float] = {}
        for op, feeds in pipeline.feeds.items():
            lags[op] = max((lags[source] + pace.trail for source, _, pace in feeds), default=0)
            self.edges[op] = [
                self._edge(source, op, read, pace, lags[op] - lags[source] - pace.trail)
                for source, read, pace in sorted(feeds, key=lambda feed: -lags[feed[0]])
            ]

    def _grown_output(self, source: Operator, op: Operator, wanted_mblocks: int) -> int:
        """The mblocks that are wanted, as far as L1 and a limit of two inputs allow.

        A nop has no such limit, and what feeds a nop takes all that it can.
        """
        had, maker = self.output_mblocks[source], self._models[source]
        mblocks = had + self._room[source] // (maker.mblock_tiles * source.out.tile_bytes)
        if source.kind != "nop":
            mblocks = min(mblocks, 2 * maker.row_slices * maker.t[1])
        if op.kind != "nop":
            mblocks = min(mblocks, max(had, wanted_mblocks))
        return mblocks

    def _edge(self, source: Operator, op: Operator, read: Read, pace: _Pace, lead: float) -> Edge:
        """`lead` is how much longer the longest path to `op` is.

        The producer's output buffer grows first, and what is `beyond` it waits at the consumer. An edge that is no
        shortcut makes do with the least, if it must.
        """
        is_shortcut = lead > _EPSILON
        maker, cores, upstream = self._models[source], self._models[op].cores, self._upstream.get(source, 0)
        wanted, bands = pace.roomy + max(0, lead - upstream), maker.row_slices

        def missing(capacity: float) -> int:
            """In mblocks, for whole bands of rows."""
            return ceil(capacity * bands - _EPSILON) * maker.t[1] - self._lent[source]

        mblocks = self._grown_output(source, op, missing(wanted))
        for capacity in (wanted,) if is_shortcut else (wanted, pace.least):
            beyond = missing(capacity) - mblocks
            nbytes = max(0, beyond) * slot_bytes(source, maker, cores)
            if not (deficit := max(0, nbytes - self._room[op]) * cores):
                break
        spill = self._cuts.get(op) or ("L1 is too small at both ends" if deficit else "")
        if not spill:
            self._room[source] -= (mblocks - self.output_mblocks[source]) * maker.mblock_tiles * source.out.tile_bytes
            self._room[op] -= nbytes
            self.output_mblocks[source] = mblocks
            self._lent[source] += max(0, beyond)
        if op.kind == "nop":
            self._upstream[op] = upstream + max(0, -beyond) // maker.t[1] / bands
        return Edge(source, read, pace.halo, capacity, is_shortcut, nbytes, deficit, spill)

"""One epoch: the buffers between its operators, and an estimate of its time.

Every operator gets a lag, in inputs, at which it can keep pace with those before it. An edge that holds the
difference between the lags at its ends lets that schedule run, so no fork and join can stall it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, lcm
from typing import NamedTuple

from tilewright.backends.tensix.mesh.l1 import Buffer, Need, lay_out, usable_l1
from tilewright.backends.tensix.mesh.legaliser import OpModel, passes
from tilewright.backends.tensix.mesh.operators import Operator, Read, Tensor
from tilewright.backends.tensix.mesh.placer import Seat, Seats
from tilewright.hardware.tensix import Coordinate, Tensix

REPROGRAM_CYCLES = 20_000  # assumed: Tenstorrent publishes no figure
HOST_BYTES_PER_CYCLE = 24


class Edge(NamedTuple):
    """A read of what the same epoch makes. It holds `capacity` inputs: two mblocks at the producer, and `l1_bytes`
    on each core of the consumer. If that is more than they have, it is `spilled` through a queue."""

    producer: Operator
    read: Read
    capacity: float
    l1_bytes: int
    is_spilled: bool


@dataclass(frozen=True, eq=False)
class PlacedOp:
    """`cores` are (x, y) on NoC 0, and `cycles` what one input takes when nothing is in its way."""

    operator: Operator
    seat: Seat
    edges: Sequence[Edge]
    machine: Tensix

    @property
    def name(self) -> str:
        return self.operator.name

    @cached_property
    def cores(self) -> list[Coordinate]:
        return self.seat.cores(self.machine)

    @property
    def cycles(self) -> int:
        return ceil(self.model.cycles)

    @property
    def model(self) -> OpModel:
        return self.seat.model

    @property
    def slices(self) -> int:
        return _slices(self.operator, self.model)

    @cached_property
    def buffers(self) -> Sequence[Buffer]:
        held = (edge for edge in self.edges if edge.l1_bytes and not edge.is_spilled)
        waiting = (Need("fork-join", self.operator.reads.index(edge.read), edge.l1_bytes) for edge in held)
        return lay_out(self.operator, [*self.model.needs, *waiting], self.machine)

    @property
    def l1_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    @cached_property
    def queued_reads(self) -> list[Read]:
        direct = [edge.read for edge in self.edges if not edge.is_spilled]
        return [read for read in self.operator.reads if read not in direct]

    def __repr__(self) -> str:
        return f"<{self.name} on {len(self.cores)} cores, {self.cycles:,} cycles>"


@dataclass(frozen=True, eq=False)
class Epoch:
    """`limits` are cycles for each input, and `overheads` cycles for the epoch. It `stores` tensors in queues."""

    ops: Sequence[PlacedOp]
    stores: Sequence[Tensor]
    limits: Mapping[str, float]
    overheads: Mapping[str, float]
    microbatch: int
    reason: str

    @property
    def cycles(self) -> float:
        return self.microbatch * max(self.limits.values()) + sum(self.overheads.values())

    @property
    def slowest(self) -> PlacedOp:
        return max(self.ops, key=lambda op: op.cycles)

    def __repr__(self) -> str:
        return f"<Epoch of {len(self.ops)} operators, {self.cycles:,.0f} cycles>"


def is_on_host(tensor: Tensor, machine: Tensix) -> bool:
    is_input = not tensor.producer and not tensor.is_constant
    return tensor.is_output or (is_input and machine.architecture != "grayskull")


def _slices(op: Operator, model: OpModel) -> int:
    return op.out.tiles[0] * model.t[0]


def _lag(made: int, taken: int, halo: float) -> float:
    """How far a consumer with `taken` slices an input must trail a producer with `made`."""
    return min(1, 1 / made + 1 / taken + (halo or -1 / lcm(made, taken)))


def _buffered(seats: Seats, machine: Tensix) -> tuple[list[PlacedOp], float]:
    """The operators with their edges, and the cycles that the pipeline takes to fill and drain."""
    lags: dict[Operator, float] = {}
    starts: dict[Operator, float] = {}
    placed, slowest = [], max(seat.model.cycles for seat in seats.values())
    for op, seat in seats.items():
        slices, room, edges = _slices(op, seat.model), usable_l1(machine) - seat.model.l1_bytes, []
        inner = [(source, read) for read in op.reads if (source := read.tensor.producer) and source in seats]
        made = {source: _slices(source, seats[source].model) for source, _ in inner}
        trails = [(source, _lag(made[source], slices, read.halo)) for source, read in inner]
        lags[op] = max((lags[source] + lag for source, lag in trails), default=0)
        starts[op] = max((starts[source] + lag * seats[source].model.cycles for source, lag in trails), default=0)
        for source, read in sorted(inner, key=lambda each: -lags[each[0]]):
            capacity = lags[op] - lags[source] + 1 / made[source] + min(1, 1 / slices + read.halo)
            at_source = 2 / made[source] / seats[source].model.t[1]
            nbytes = read.tensor.in_whole_tiles(max(0, capacity - at_source) * read.nbytes / seat.model.cores)
            edges.append(Edge(source, read, capacity, nbytes, nbytes > room))
            room -= nbytes * (nbytes <= room)
        placed.append(PlacedOp(op, seat, edges, machine))
    return placed, max(starts[op] + seat.model.cycles for op, seat in seats.items()) - slowest


def build_epoch(seats: Seats, machine: Tensix, microbatch: int, reason: str = "") -> Epoch:
    ops, fill = _buffered(seats, machine)
    spilled = {edge.read.tensor for op in ops for edge in op.edges if edge.is_spilled}
    stores = [
        op.out
        for op in seats
        if op.out.is_output or op.out in spilled or any(user not in seats for user in op.out.consumers)
    ]
    moved, preloaded, narrowest = {"DRAM": 0.0, "host": 0.0}, 0, 0.0
    for op in ops:
        traffic = [(op.operator.out, float(op.operator.out.nbytes))] * (op.operator.out in stores)
        for read in op.queued_reads:
            if op.model.is_preloaded(read):
                preloaded += read.nbytes
            else:
                traffic.append((read.tensor, read.nbytes * passes(op.operator, read, op.model.t)))
        for tensor, nbytes in traffic:
            moved["host" if is_on_host(tensor, machine) else "DRAM"] += nbytes
            narrowest = max(narrowest, nbytes / op.model.cores)
    bank_rate = machine.bank_bytes_per_cycle
    dram_rate = bank_rate * len(machine.dram.banks)
    limits = {
        "operator": max(op.model.cycles for op in ops),
        "DRAM": max(moved["DRAM"] / dram_rate, narrowest / bank_rate),
        "host": moved["host"] / HOST_BYTES_PER_CYCLE,
    }
    overheads = {"reprogramming": REPROGRAM_CYCLES, "weights": preloaded / dram_rate, "fill": fill}
    return Epoch(ops, stores, limits, overheads, microbatch, reason)

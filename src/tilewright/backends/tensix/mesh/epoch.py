"""One epoch: its operators with their buffers, and an estimate of its time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from tilewright.backends.tensix.mesh.buffering import Buffering, Choice, Edge
from tilewright.backends.tensix.mesh.l1 import Buffer, Need, lay_out
from tilewright.backends.tensix.mesh.op_model import OpModel
from tilewright.backends.tensix.mesh.operators import Operator, Read, Tensor
from tilewright.backends.tensix.mesh.placer import Seat
from tilewright.hardware.tensix import Coordinate, Tensix


@dataclass(frozen=True, eq=False)
class PlacedOp:
    """`cores` are (x, y) on NoC 0, and `cycles` what one input takes when nothing is in its way."""

    operator: Operator
    seat: Seat
    edges: Sequence[Edge]
    output_mblocks: int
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
    def mblock_bytes(self) -> int:
        return self.model.mblock_tiles * self.operator.out.tile_bytes

    @property
    def direct_edges(self) -> list[Edge]:
        return [edge for edge in self.edges if not edge.spill]

    @property
    def queued_reads(self) -> list[Read]:
        direct = [edge.read for edge in self.direct_edges]
        return [read for read in self.operator.reads if read not in direct]

    @property
    def feeds(self) -> list[tuple[Operator, Read]]:
        """What comes from L1, and whose: a producer's, or its own for the weights that its cores share."""
        shared = [(self.operator, read) for read in self.operator.reads if self.model.storage.shares(read)]
        return [(edge.producer, edge.read) for edge in self.direct_edges] + shared

    @cached_property
    def buffers(self) -> list[Buffer]:
        needs = [need for need in self.model.needs if need.purpose != "output"]
        for edge in (edge for edge in self.direct_edges if edge.l1_bytes):
            needs.append(Need("fork-join", self.operator.reads.index(edge.read), edge.l1_bytes))
        needs.append(Need("output", None, self.output_mblocks * self.mblock_bytes))
        return lay_out(self.operator, needs, self.machine)

    @property
    def l1_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def arriving(self, read: Read) -> float:
        """The bytes of an operand that go to the kernels for one input."""
        return read.nbytes * self.model.intakes[self.operator.reads.index(read)].passes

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
    def pace(self) -> float:
        return max(self.limits.values())

    @property
    def cycles(self) -> float:
        return self.microbatch * self.pace + sum(self.overheads.values())

    @property
    def slowest(self) -> PlacedOp:
        return max(self.ops, key=lambda op: op.cycles)

    def __repr__(self) -> str:
        return f"<Epoch of {len(self.ops)} operators, {self.cycles:,.0f} cycles>"


def build_epoch(choice: Choice, machine: Tensix, microbatch: int) -> Epoch:
    seats, buffering = choice.seats, Buffering(choice, machine)
    ops = [PlacedOp(op, seat, buffering.edges[op], buffering.output_mblocks[op], machine) for op, seat in seats.items()]
    spilled = {edge.read.tensor for op in ops for edge in op.edges if edge.spill}
    stores = [
        op.out
        for op in seats
        if op.out.is_output or op.out in spilled or any(user not in seats for user in op.out.consumers)
    ]
    moved, preloaded, narrowest = {"DRAM": 0.0, "host": 0.0}, 0, 0.0
    for op in ops:
        traffic = [(op.operator.out, float(op.operator.out.nbytes))] * (op.operator.out in stores)
        for read in op.queued_reads:
            if op.model.storage.preloads(read):
                preloaded += read.nbytes
            else:
                traffic.append((read.tensor, op.arriving(read)))
        for tensor, nbytes in traffic:
            moved["host" if tensor.is_on_host(machine) else "DRAM"] += nbytes
            narrowest = max(narrowest, nbytes / op.model.cores)
    bank_rate = machine.bank_bytes_per_cycle
    dram_rate = bank_rate * len(machine.dram.banks)
    limits = {
        "operator": max(op.model.cycles for op in ops),
        "DRAM": max(moved["DRAM"] / dram_rate, narrowest / bank_rate),
        "host": moved["host"] / machine.mesh.host_bytes_per_cycle,
    }
    overheads = {
        "reprogramming": machine.mesh.reprogram_cycles,
        "weights": preloaded / dram_rate,
        "fill": buffering.fill,
    }
    return Epoch(ops, stores, limits, overheads, microbatch, choice.reason)

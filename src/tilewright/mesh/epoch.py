"""One epoch: its operators with their buffers, and an estimate of its time."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from tilewright.backends.tensix.language.pages import Blocks, Cores, Segment, SliceRing
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.mesh.buffering import Buffering, Choice, Edge, Pipeline, slot_bytes
from tilewright.mesh.l1 import L1Buffer, Need, heap_start, lay_out
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import MeshTensor, Operator, Read, Role
from tilewright.mesh.placer import Seat


class Access(NamedTuple):
    """An operator reads or writes `nbytes` of a tensor's queue for each input, or once if it `is_preload`.

    What `is_shared` is dealt among the cores, and not multicast.
    """

    tensor: MeshTensor
    role: Role
    nbytes: float
    is_preload: bool = False
    is_shared: bool = False
    is_write: bool = False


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
    def rectangle(self) -> Cores:
        (top, left), is_transposed, _ = self.seat.spot
        down, across = self.model.grid[::-1] if is_transposed else self.model.grid
        return Cores(left, top, across, down, is_transposed)

    @property
    def blocks(self) -> Blocks:
        model = self.model
        return Blocks(
            self.operator.out.tiles[0], model.split, model.t, model.mblock, model.ublock, model.streaming.is_z_major
        )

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
    def buffers(self) -> list[L1Buffer]:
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

    def accesses(self, stores: Container[MeshTensor]) -> Iterator[Access]:
        """Of queues. It writes one if its epoch `stores` what it makes."""
        storage = self.model.storage
        for read in self.queued_reads:
            if storage.preloads(read):
                yield Access(read.tensor, read.role, read.nbytes, is_preload=True, is_shared=storage.shares(read))
            else:
                yield Access(read.tensor, read.role, self.arriving(read))
        if (out := self.operator.out) in stores:
            yield Access(out, "side", out.nbytes, is_write=True)

    def __repr__(self) -> str:
        rows, columns = self.model.grid
        return f"<{self.name} on {rows}×{columns} cores, {self.cycles:,} cycles>"


@dataclass(frozen=True, eq=False)
class Epoch:
    """`limits` are cycles for each input, and `overheads` cycles for the epoch. It `stores` tensors in queues."""

    ops: Sequence[PlacedOp]
    stores: Sequence[MeshTensor]
    limits: Mapping[str, float]
    overheads: Mapping[str, float]
    microbatch: int
    reason: str
    loading: float  # the cycles that the fill allows for loading constants

    @property
    def pace(self) -> float:
        return max(self.limits.values())

    @property
    def cycles(self) -> float:
        return self.microbatch * self.pace + sum(self.overheads.values())

    @property
    def cores(self) -> int:
        return sum(op.model.cores for op in self.ops)

    @property
    def slowest(self) -> PlacedOp:
        return max(self.ops, key=lambda op: op.cycles)

    @cached_property
    def placed(self) -> dict[Operator, PlacedOp]:
        return {op.operator: op for op in self.ops}

    @cached_property
    def streams(self) -> list[tuple[Operator | None, Operator | None, Role, float]]:
        """Who holds and who takes how many bytes for each input, with None for a queue."""
        found: list[tuple[Operator | None, Operator | None, Role, float]] = []
        for op in self.ops:
            found += [(holder, op.operator, read.role, op.arriving(read)) for holder, read in op.feeds]
            for access in (each for each in op.accesses(self.stores) if not each.is_preload):
                holder, taker = (op.operator, None) if access.is_write else (None, op.operator)
                found.append((holder, taker, access.role, access.nbytes))
        return found

    @cached_property
    def preloads(self) -> list[tuple[Operator, Role, float]]:
        """Who takes how many bytes from queues, once."""
        accesses = ((op, access) for op in self.ops for access in op.accesses(self.stores) if access.is_preload)
        return [(op.operator, "side" if each.is_shared else each.role, each.nbytes) for op, each in accesses]

    def ring(self, source: PlacedOp) -> SliceRing:
        """Where an operator's slices wait: in its output buffer, and in the fork-join buffers of its consumers."""
        rooms = [(source, buffer) for buffer in source.buffers if buffer.purpose == "output"]
        for op in self.ops:
            reads = [edge.read for edge in op.direct_edges if edge.producer is source.operator]
            rooms += [(op, buffer) for buffer in op.buffers if buffer.purpose == "fork-join" and buffer.read in reads]
        segments = (
            Segment(
                op.rectangle,
                buffer.address - heap_start(op.machine),
                buffer.nbytes // slot_bytes(source.operator, source.model, op.model.cores),
            )
            for op, buffer in rooms
        )
        return SliceRing(source.blocks, tuple(segments))

    def __repr__(self) -> str:
        return f"<Epoch of {self.cycles:,.0f} cycles, from {self.ops[0].name}>"


def _stores(ops: Sequence[PlacedOp]) -> list[MeshTensor]:
    """What is wanted outside the epoch, or goes through DRAM within it."""
    inside, spilled = {op.operator for op in ops}, {edge.read.tensor for op in ops for edge in op.edges if edge.spill}
    made = (op.operator.out for op in ops)
    return [out for out in made if out.is_output or out in spilled or not inside.issuperset(out.consumers)]


def _queue_limits(ops: Sequence[PlacedOp], stores: Sequence[MeshTensor], machine: Tensix) -> dict[str, float]:
    """For one input. A core's share of a queue comes no faster than one bank gives it."""
    accesses = [(op, access) for op in ops for access in op.accesses(stores) if not access.is_preload]
    in_dram = sum(access.nbytes for _, access in accesses)
    of_one_core = max((access.nbytes / op.model.cores for op, access in accesses), default=0)
    on_host = sum(tensor.nbytes for tensor in {each.tensor for _, each in accesses} if tensor.is_on_host(machine))
    return {
        "DRAM": max(in_dram / len(machine.dram.banks), of_one_core) / machine.bank_bytes_per_cycle,
        "host": on_host / machine.mesh.host_bytes_per_cycle,
    }


def build_epoch(choice: Choice, machine: Tensix, microbatch: int) -> Epoch:
    seats, pipeline = choice.seats, Pipeline(choice.seats, machine)
    buffering = Buffering(choice, pipeline, machine)
    ops = [PlacedOp(op, seat, buffering.edges[op], buffering.output_mblocks[op], machine) for op, seat in seats.items()]
    stores = _stores(ops)
    limits = {"operator": pipeline.slowest, **_queue_limits(ops, stores, machine)}
    overheads = {"reprogramming": machine.mesh.reprogram_cycles, "fill": pipeline.fill}
    return Epoch(ops, stores, limits, overheads, microbatch, choice.reason, pipeline.loading)

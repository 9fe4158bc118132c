"""Queues: the tensors that are not in L1, and where their buffers lie."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.backends.tensix.mesh.blocking import Blocking
from tilewright.backends.tensix.mesh.epoch import Epoch, PlacedOp, is_on_host
from tilewright.backends.tensix.mesh.legaliser import passes
from tilewright.backends.tensix.mesh.operators import TILE_HEADER, Role, Tensor
from tilewright.backends.tensix.mesh.options import Options
from tilewright.backends.tensix.mesh.placer import hops
from tilewright.errors import PlanError
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.tiling.tensor import round_up

HUGEPAGE_BYTES = 1 << 30
QUEUE_HEADER = 32  # the read and write pointers
_ALIGNMENT = 64
_HOP_PRICE = 0.05  # of a byte's hop, against a byte in a busy bank


class Use(NamedTuple):
    """An operator reads or writes `nbytes` of a queue over one epoch."""

    epoch: int
    op: PlacedOp
    role: Role
    nbytes: float


class Place(NamedTuple):
    bank: int  # or the hugepage
    address: int


@dataclass(eq=False)
class Queue:
    """Each buffer is a header and `entries` inputs, whole in one bank. It is live during the epochs `live`."""

    tensor: Tensor
    blocking: Blocking
    entries: int
    live: range
    uses: Sequence[Use]
    is_on_host: bool
    places: list[Place] = field(default_factory=list)

    @property
    def entry_bytes(self) -> int:
        return self.blocking.buffer_tiles * self.tensor.tile_bytes

    @property
    def buffer_bytes(self) -> int:
        return round_up(QUEUE_HEADER + self.entries * self.entry_bytes, _ALIGNMENT)

    def core_for(self, buffer: int, op: PlacedOp) -> Coordinate:
        """The core whose part of the tensor lies where the buffer's does."""
        (row, column), (rows, columns) = divmod(buffer, self.blocking.grid[1]), self.blocking.grid
        bands, across = op.model.split
        return op.cores[row * bands // rows * across + column * across // columns]

    def hops_to(self, bank: int, buffer: int, machine: Tensix) -> list[int]:
        return [nearest_port(machine, bank, self.core_for(buffer, use.op))[0] for use in self.uses]

    def total_hops(self, machine: Tensix) -> int:
        return sum(sum(self.hops_to(place.bank, buffer, machine)) for buffer, place in enumerate(self.places))


@cache
def nearest_port(machine: Tensix, bank: int, core: Coordinate) -> tuple[int, Coordinate]:
    return min((hops(machine, port, core), port) for port in machine.dram.ports(bank))


def _shaped(epochs: Sequence[Epoch], machine: Tensix, microbatch: int) -> list[Queue]:
    """A queue is blocked for its first reader, or else for its writer."""
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    for number, epoch in enumerate(epochs):
        for op in epoch.ops:
            for read in op.queued_reads:
                times = 1 if op.model.is_preloaded(read) else microbatch * passes(op.operator, read, op.model.t)
                uses[read.tensor].append(Use(number, op, read.role, read.nbytes * times))
            if (out := op.operator.out) in epoch.stores:
                uses[out].append(Use(number, op, "side", microbatch * out.nbytes))
    queues = []
    for tensor, own in uses.items():
        first = own[1] if tensor.producer and len(own) > 1 else own[0]
        on_host = is_on_host(tensor, machine)
        is_passing = tensor.producer and not on_host
        live = range(own[0].epoch, own[-1].epoch + 1) if is_passing else range(len(epochs))
        entries = 1 if tensor.is_constant else microbatch * (1 if is_passing else 2)
        least = min(max(use.op.model.cores for use in own), len(machine.dram.banks))
        blocking = Blocking.expected_by(first.op.model, first.role, tensor, least)
        queues.append(Queue(tensor, blocking, entries, live, own, on_host))
    return queues


def _place_on_host(queues: Sequence[Queue], machine: Tensix) -> None:
    """After the queue's header and a tile's, the values start on a multiple of 64 bytes."""
    ends = [(QUEUE_HEADER + TILE_HEADER) % _ALIGNMENT] * (1 if machine.architecture == "grayskull" else 4)
    for queue in queues:
        for _ in range(prod(queue.blocking.grid)):
            page = next((page for page, end in enumerate(ends) if end + queue.buffer_bytes <= HUGEPAGE_BYTES), None)
            if page is None:
                raise PlanError(f"{queue.tensor.name} does not fit in {len(ends)} GiB of hugepages; lower microbatch")
            queue.places.append(Place(page, ends[page]))
            ends[page] += queue.buffer_bytes


class _Dram:
    def __init__(self, machine: Tensix, epochs: int, options: Options) -> None:
        self.machine, self.options, self.banks = machine, options, list(range(len(machine.dram.banks)))
        self.taken: list[list[tuple[int, int, range]]] = [[] for _ in self.banks]
        self.used, self.traffic = np.zeros((2, len(self.banks), epochs))
        self.turns = Counter[tuple[int, ...]]()

    def _in_turn(self, banks: Sequence[int]) -> list[int]:
        self.turns[*banks] += 1
        first = banks[(self.turns[*banks] - 1) % len(banks)]
        return self.banks[first:] + self.banks[:first]

    def _preferences(self, queue: Queue, buffer: int) -> list[int]:
        """The banks, best first."""
        allocator, half = self.options.dram, len(self.banks) // 2
        if allocator == "flip_flop" and queue.tensor.producer and half:
            return self._in_turn(self.banks[half:] if queue.live.start % 2 else self.banks[:half])
        if allocator in ("round_robin", "flip_flop"):
            return self._in_turn(self.banks)
        used = self.used[:, queue.live.start : queue.live.stop].max(axis=1)
        if allocator == "greatest_capacity":
            return sorted(self.banks, key=lambda bank: used[bank])
        distances = np.array([queue.hops_to(bank, buffer, self.machine) for bank in self.banks])
        if allocator == "closest":
            own = Counter(place.bank for place in queue.places)
            return sorted(self.banks, key=lambda bank: (own[bank], distances[bank].sum()))
        shares = np.array([use.nbytes for use in queue.uses]) / prod(queue.blocking.grid)
        crowding = self.traffic[:, [use.epoch for use in queue.uses]].sum(axis=1)
        price = crowding + _HOP_PRICE * distances @ shares + shares.sum() * used / self.machine.dram.bank_bytes
        return sorted(self.banks, key=lambda bank: price[bank])

    def _best_fit(self, bank: int, queue: Queue) -> int | None:
        """The top of the smallest hole that stays free while the queue lives."""
        dram, first, last = self.machine.dram, queue.live.start, queue.live.stop
        others = sorted(
            (start, end) for start, end, live in self.taken[bank] if live.start < last and first < live.stop
        )
        holes, free = [], dram.first_address
        for start, end in [*others, (dram.bank_bytes // _ALIGNMENT * _ALIGNMENT, 0)]:
            if start - free >= queue.buffer_bytes:
                holes.append((start - free, start - queue.buffer_bytes))
            free = max(free, end)
        return min(holes)[1] if holes else None

    def place(self, queue: Queue) -> None:
        name, count = queue.tensor.name, prod(queue.blocking.grid)
        for buffer in range(count):
            for bank in [self.options.bank[name]] if name in self.options.bank else self._preferences(queue, buffer):
                if (address := self._best_fit(bank, queue)) is not None:
                    break
            else:
                where = f"bank {self.options.bank[name]} has no" if name in self.options.bank else "no bank has"
                raise PlanError(f"{where} room for {queue.buffer_bytes:,} more bytes of {name}; lower microbatch")
            queue.places.append(Place(bank, address))
            self.taken[bank].append((address, address + queue.buffer_bytes, queue.live))
            self.used[bank, queue.live.start : queue.live.stop] += queue.buffer_bytes
            for use in queue.uses:
                self.traffic[bank, use.epoch] += use.nbytes / count


def allocate(epochs: Sequence[Epoch], machine: Tensix, options: Options) -> dict[Tensor, Queue]:
    queues, dram = _shaped(epochs, machine, options.microbatch), _Dram(machine, len(epochs), options)
    in_dram = {queue.tensor.name: queue for queue in queues if not queue.is_on_host}
    for name, bank in options.bank.items():
        if name not in in_dram:
            raise PlanError(f"{name} is not in DRAM, so it has no bank; these are: {', '.join(list(in_dram)[:8])}")
        if bank not in dram.banks:
            raise PlanError(f"{name} cannot be in bank {bank}; {machine.name} has banks 0 to {dram.banks[-1]}")
    _place_on_host([queue for queue in queues if queue.is_on_host], machine)
    for queue in sorted(in_dram.values(), key=lambda queue: -queue.buffer_bytes):
        dram.place(queue)
    return {queue.tensor: queue for queue in queues}

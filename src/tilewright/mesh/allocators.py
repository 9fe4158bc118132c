"""Where the buffers of queues lie: their banks and addresses in DRAM, or their hugepages on the host."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from tilewright.errors import PlanError
from tilewright.hardware.tensix import MeshRuntime, Tensix
from tilewright.mesh.options import Options
from tilewright.mesh.queues import Place, Queue
from tilewright.ops.tensor import round_up

_HOP_PRICE = 0.05  # of a byte's hop, against a byte in a busy bank


class _Extent(NamedTuple):
    start: int
    end: int
    first_epoch: int
    end_epoch: int


def _remedy(queue: Queue) -> str:
    """A queue holds at most two microbatches, so a deeper one has a microbatch above 1."""
    return "lower microbatch" if queue.entries > 2 else "use smaller shapes"


def _place_on_host(queues: Iterable[Queue], runtime: MeshRuntime) -> None:
    """One after another, in the first hugepage with room."""
    ends, size = [0] * runtime.hugepages, runtime.hugepage_bytes
    for queue in queues:
        for _ in range(queue.form.buffers):
            page = next((page for page, end in enumerate(ends) if end + queue.buffer_bytes <= size), None)
            if page is None:
                room = f"the host's hugepages, {len(ends)} of {size:,} bytes"
                raise PlanError(
                    f"no room for {queue.buffer_bytes:,} more bytes of {queue.tensor.name} in {room}; {_remedy(queue)}"
                )
            queue.places.append(Place(page, ends[page]))
            ends[page] += queue.buffer_bytes


class _Dram:
    """The extents that are taken in each bank, and by bank and epoch, the bytes held and moved."""

    def __init__(self, machine: Tensix, epochs: int, options: Options) -> None:
        self._machine, self._options, self._banks = machine, options, list(range(len(machine.dram.banks)))
        self._taken: list[list[_Extent]] = [[] for _ in self._banks]
        self._used, self._traffic = np.zeros((2, len(self._banks), epochs))
        self._turns = Counter[tuple[int, ...]]()
        for bank in (bank for bank in self._banks if machine.dram.banks[bank].channel == 0):
            size, offset = machine.dram.bank_bytes, machine.dram.offset(bank)
            start, end = (min(max(address - offset, 0), size) for address in machine.mesh.host_window)
            self._take(bank, _Extent(start, end, 0, epochs))

    def _take(self, bank: int, extent: _Extent) -> None:
        self._taken[bank].append(extent)
        self._used[bank, extent.first_epoch : extent.end_epoch] += extent.end - extent.start

    def _in_turn(self, banks: Sequence[int]) -> list[int]:
        """The next of some banks, and if it is full, all that follow it."""
        self._turns[*banks] += 1
        first = banks[(self._turns[*banks] - 1) % len(banks)]
        return self._banks[first:] + self._banks[:first]

    def _preferences(self, queue: Queue, buffer: int) -> list[int]:
        """The banks, best first."""
        allocator, banks, half = self._options.dram, self._banks, len(self._banks) // 2
        if queue.tensor.name in self._options.bank:
            return [self._options.bank[queue.tensor.name]]
        if allocator == "flip_flop" and queue.tensor.producer and half:
            return self._in_turn(banks[half:] if queue.live.start % 2 else banks[:half])
        if allocator in ("round_robin", "flip_flop"):
            return self._in_turn(banks)
        used = self._used[:, queue.live.start : queue.live.stop].max(axis=1)
        if allocator == "greatest_capacity":
            return sorted(banks, key=lambda bank: used[bank])
        distances = np.array([queue.hops_to(bank, buffer) for bank in banks])
        if allocator == "closest":
            own = Counter(place.bank for place in queue.places)
            return sorted(banks, key=lambda bank: (own[bank], distances[bank].sum()))
        shares = np.array([use.nbytes for use in queue.uses]) / queue.form.buffers
        crowding = self._traffic[:, [use.epoch for use in queue.uses]].sum(axis=1)
        fullness = shares.sum() * used / self._machine.dram.bank_bytes
        price = crowding + _HOP_PRICE * distances @ shares + fullness
        return sorted(banks, key=lambda bank: price[bank])

    def _best_fit(self, banks: Iterable[int], queue: Queue) -> int | None:
        """The start of the smallest hole that stays free, in all of the banks, while the queue lives."""
        dram, alignment, live = self._machine.dram, self._machine.mesh.queue_alignment, queue.live
        extents = (extent for bank in banks for extent in self._taken[bank])
        others = sorted(
            [(start, end) for start, end, first, last in extents if first < live.stop and live.start < last]
        )
        holes, free, nbytes = [], dram.first_address, queue.buffer_bytes
        top = min(dram.bank_bytes, self._machine.mesh.host_window[0])  # what is in use stays low, and so in one piece
        for start, end in [*others, (dram.bank_bytes, 0)]:
            if (address := round_up(free, alignment)) + nbytes <= start:
                holes.append((start - free if start < top else inf, address))
            free = max(free, end)
        return min(holes)[1] if holes else None

    def _no_room(self, queue: Queue) -> PlanError:
        name, nbytes, bank = queue.tensor.name, queue.buffer_bytes, self._options.bank.get(queue.tensor.name)
        where = "no bank has" if bank is None else f"bank {bank} has no"
        return PlanError(f"{where} room for {nbytes:,} more bytes of {name}; {_remedy(queue)}")

    def _put(self, queue: Queue, bank: int, address: int) -> None:
        queue.places.append(Place(bank, address))
        self._take(bank, _Extent(address, address + queue.buffer_bytes, queue.live.start, queue.live.stop))
        for use in queue.uses:
            self._traffic[bank, use.epoch] += use.nbytes / queue.form.buffers

    def place(self, queue: Queue) -> None:
        """Interleaved pages start at one address in every bank."""
        if queue.is_interleaved:
            if (address := self._best_fit(self._banks, queue)) is None:
                raise self._no_room(queue)
            for bank in self._banks:
                self._put(queue, bank, address)
            return
        for buffer in range(queue.form.buffers):
            for bank in self._preferences(queue, buffer):
                if (address := self._best_fit([bank], queue)) is not None:
                    self._put(queue, bank, address)
                    break
            else:
                raise self._no_room(queue)


def allocate(queues: Sequence[Queue], epochs: int, machine: Tensix, options: Options) -> None:
    """Fills in their places: the interleaved ones, which need room everywhere, and then the largest buffers first."""
    _place_on_host((queue for queue in queues if queue.is_on_host), machine.mesh)
    dram, in_dram = _Dram(machine, epochs, options), (queue for queue in queues if not queue.is_on_host)
    for queue in sorted(in_dram, key=lambda queue: (not queue.is_interleaved, -queue.buffer_bytes)):
        dram.place(queue)

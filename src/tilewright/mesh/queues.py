"""Queues: the tensors that are not in L1, and the form that each has."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import lcm
from statistics import fmean
from typing import NamedTuple

from tilewright.errors import PlanError
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.mesh.blocking import Interleaved, MeshBlocking
from tilewright.mesh.epoch import Epoch, PlacedOp
from tilewright.mesh.links import Spread, pieces
from tilewright.mesh.operators import MeshTensor, Role
from tilewright.mesh.options import Options, some_of
from tilewright.mesh.placer import hops
from tilewright.ops.tensor import ceil_div, round_up

_HOT = 0.25  # of an epoch's time, for one queue in one bank
_UNEVEN = 1.25  # the busiest bank over the mean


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
    """Each buffer is `entries` inputs, whole in one bank. It is live during the epochs `live`.

    `reason` is why it has that form.
    """

    tensor: MeshTensor
    form: MeshBlocking | Interleaved
    reason: str
    entries: int
    live: range
    uses: Sequence[Use]
    machine: Tensix
    places: list[Place] = field(default_factory=list)

    @property
    def is_on_host(self) -> bool:
        return self.tensor.is_on_host(self.machine)

    @property
    def is_interleaved(self) -> bool:
        return isinstance(self.form, Interleaved)

    @property
    def entry_bytes(self) -> int:
        return self.form.buffer_tiles * self.tensor.tile_bytes

    @property
    def buffer_bytes(self) -> int:
        return round_up(self.entries * self.entry_bytes, lcm(self.machine.mesh.queue_alignment, 64))

    @property
    def total_hops(self) -> int:
        return sum(sum(self.hops_to(place.bank, buffer)) for buffer, place in enumerate(self.places))

    @property
    def spread(self) -> Spread:
        banks = tuple(place.bank for place in self.places)
        return Spread(self.form.grid, [banks] if self.is_interleaved else [(bank,) for bank in banks])

    def hops_to(self, bank: int, buffer: int) -> list[int]:
        """For each use, from the core whose part lies where the buffer's does. Pages go to all the cores."""
        if self.is_interleaved:
            return [round(fmean(_hops(self.machine, bank, core) for core in use.op.cores)) for use in self.uses]
        (row, column), (rows, columns), found = divmod(buffer, self.form.grid[1]), self.form.grid, []
        for use in self.uses:
            down, across = use.op.model.split
            core = use.op.cores[row * down // rows * across + column * across // columns]
            found.append(_hops(self.machine, bank, core))
        return found


@cache
def _hops(machine: Tensix, bank: int, core: Coordinate) -> int:
    return min(hops(machine, port, core) for port in machine.dram.ports(bank))


def _uses(epochs: Sequence[Epoch]) -> dict[MeshTensor, list[Use]]:
    uses = defaultdict(list)
    for number, epoch in enumerate(epochs):
        for op in epoch.ops:
            for access in op.accesses(epoch.stores):
                nbytes = access.nbytes * (1 if access.is_preload else epoch.microbatch)
                uses[access.tensor].append(Use(number, op, access.role, nbytes))
    return uses


def _readers(tensor: MeshTensor, uses: Sequence[Use]) -> Sequence[Use]:
    return uses[1:] if tensor.producer else uses


def _blocked(tensor: MeshTensor, uses: Sequence[Use], epochs: int, machine: Tensix, microbatch: int) -> Queue:
    """For its first reader, or else its writer, with a buffer for each core.

    Buffers are cut narrower if another user has more cores, as each is only as fast as its bank.
    """
    first = (_readers(tensor, uses) or uses)[0]
    model = first.op.model
    least = min(max(use.op.model.cores for use in uses), len(machine.dram.banks))
    split = model.split[0], model.split[1] * ceil_div(least, model.cores)
    if tensor.is_constant:
        entries, live = 1, range(epochs)
    elif tensor.is_input or tensor.is_output:  # the host works on one microbatch while the chip has the other
        entries, live = 2 * microbatch, range(epochs)
    else:
        entries, live = microbatch, range(uses[0].epoch, uses[-1].epoch + 1)
    form, reason = MeshBlocking.expected_by(model, first.role, tensor, split), f"as {first.op.name} expects it"
    return Queue(tensor, form, reason, entries, live, uses, machine)


def _buffers_read(queue: Queue, use: Use) -> int:
    """By the core that reads the most."""
    return max(Counter(piece.cores.start for piece in pieces(queue.form.grid, use.op.model.split, use.role)).values())


def _why_interleave(queue: Queue, epochs: Sequence[Epoch], options: Options) -> str:
    """Nothing, if it is better in blocks. Only `balanced` interleaves by choice, as TT-BUDA's allocators never do."""
    machine, name, banks = queue.machine, queue.tensor.name, len(queue.machine.dram.banks)
    if name in options.interleave or name in options.bank:
        return "set by an override" if options.interleave.get(name) else ""
    if queue.buffer_bytes > machine.dram.bank_bytes - machine.dram.first_address:
        return "in blocks, one buffer would be larger than a bank"
    for use in _readers(queue.tensor, queue.uses):
        if (count := _buffers_read(queue, use)) > machine.mesh.queue_buffers:
            limit = machine.mesh.queue_buffers
            return f"in blocks, a core of {use.op.name} would read {count} buffers, and the most is {limit}"
    busiest = ceil_div(queue.form.buffers, banks) / queue.form.buffers
    if options.dram == "balanced" and busiest >= _UNEVEN / banks:
        for number in dict.fromkeys(use.epoch for use in queue.uses):
            nbytes = busiest * sum(use.nbytes for use in queue.uses if use.epoch == number)
            if (busy := nbytes / machine.bank_bytes_per_cycle / epochs[number].cycles) > _HOT:
                return f"in blocks, it alone would keep a bank busy for {busy:.0%} of epoch {number}"
    return ""


def queues_of(epochs: Sequence[Epoch], machine: Tensix, options: Options) -> list[Queue]:
    queues = []
    for tensor, uses in _uses(epochs).items():
        queue = _blocked(tensor, uses, len(epochs), machine, options.microbatch)
        if not queue.is_on_host and (reason := _why_interleave(queue, epochs, options)):
            queue = replace(queue, form=Interleaved(tensor.tiles, len(machine.dram.banks)), reason=reason)
        queues.append(queue)
    in_dram = [queue.tensor.name for queue in queues if not queue.is_on_host]
    for name in (*options.bank, *options.interleave):
        if name not in in_dram:
            raise PlanError(f"{name} is not in DRAM, so it has no bank; among those that are: {some_of(in_dram)}")
    return queues

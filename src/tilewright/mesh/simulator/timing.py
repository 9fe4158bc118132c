"""The pipeline in time. An operator starts a slice when its operands have come and its consumers have room.

The slices under way share links and banks fairly, and so slow each other down.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from heapq import heappop, heappush
from math import ceil, inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import SimulationError
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.buffering import Edge
from tilewright.mesh.epoch import Epoch
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.simulator.traffic import Load, Traffic, route

_EPSILON = 1e-7


class EpochTiming(NamedTuple):
    """`busy` is the share of the time for which each link and bank is in use."""

    cycles: float
    busy: Mapping[str, float]
    bottleneck: str


class _Edge(NamedTuple):
    """Between operators by their numbers, with its halo and capacity in inputs."""

    producer: int
    consumer: int
    halo: float
    capacity: float


def _capacity(epoch: Epoch, edge: Edge) -> float:
    """The inputs that the planned buffers hold."""
    if edge.spill:
        return inf
    ring = epoch.ring(epoch.placed[edge.producer])
    return ring.slots // ring.blocks.t[1] / ring.blocks.row_slices


def _fair_speeds(demand: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each takes ever more of what it needs most, at one rate, until it is at full speed or something is saturated.

    So one that needs little of a full link has all of that, as an arbiter would give it.
    """
    most = demand.max(axis=1, initial=0)
    speeds, rising = np.where(most > 0, 0.0, 1.0), most > 0
    while rising.any():
        gains = np.divide(1, most, out=np.zeros(len(most)), where=rising)
        wanted = gains @ demand
        room = np.divide(1 - speeds @ demand, wanted, out=np.full(len(wanted), inf), where=wanted > 0)
        step = min(room.min(), ((1 - speeds) * most)[rising].min())
        speeds += step * gains
        rising &= (speeds < 1 - _EPSILON) & ~demand[:, room <= step + _EPSILON].any(axis=1)
    return speeds


class _Pipeline:
    """An operator takes `alone` cycles for an input, and then has a `demand` for a share of each link and bank.

    Of the slices that it has `done`, its consumers have `seen` those whose delay is over.
    """

    def __init__(self, epoch: Epoch, loads: Sequence[Load]) -> None:
        self.epoch, self.done, self.seen = epoch, [0] * len(epoch.ops), [0] * len(epoch.ops)
        self.slices = [op.model.row_slices for op in epoch.ops]
        index = {op.operator: number for number, op in enumerate(epoch.ops)}
        edges = [
            _Edge(index[edge.producer], number, edge.halo, _capacity(epoch, edge))
            for number, op in enumerate(epoch.ops)
            for edge in op.edges
        ]
        self.inputs = [[edge for edge in edges if edge.consumer == number] for number in index.values()]
        self.outputs = [[edge for edge in edges if edge.producer == number] for number in index.values()]
        names = sorted({name for load in loads for name in load})
        self.alone = [max([op.model.kernel_cycles, *load.values()]) for op, load in zip(epoch.ops, loads, strict=True)]
        demand = np.array([[load.get(name, 0) for name in names] for load in loads]) / np.array(self.alone)[:, None]
        self.demand = demand[:, demand.sum(axis=0) > 1]  # the others can never be full
        self.rates = cache(self._rates)

    def _rates(self, active: tuple[int, ...]) -> list[float]:
        """Slices for each cycle."""
        speeds = _fair_speeds(self.demand[list(active)]).tolist()
        return [speed * self.slices[op] / self.alone[op] for op, speed in zip(active, speeds, strict=True)]

    def obstacle(self, op: int) -> _Edge | None:
        """The edge that keeps the operator from its next slice."""
        done, slices = self.done, self.slices
        entry, part = divmod(done[op], slices[op])
        for edge in self.inputs[op]:
            needed = entry + min(1, (part + 1) / slices[op] + edge.halo)
            if self.seen[edge.producer] < ceil(needed * slices[edge.producer] - _EPSILON):
                return edge
        for edge in self.outputs[op]:
            whole, rest = divmod(done[edge.consumer], slices[edge.consumer])
            freed = whole + max(0, rest / slices[edge.consumer] - edge.halo)
            if (done[op] + 1) / slices[op] - freed > edge.capacity + _EPSILON:
                return edge
        return None

    def run(self, loaded: Sequence[float]) -> float:
        """The cycles of a microbatch, in which each operator starts once it has `loaded` its constants.

        Each step ends a slice, of those that have some share `left`, or else a wait that is `pending`.
        """
        totals = [count * self.epoch.microbatch for count in self.slices]
        pending = sorted((time, op, 0) for op, time in enumerate(loaded))  # each with the slices that are then seen
        now, left, woken = 0.0, dict[int, float](), set[int]()
        while left or pending:
            active = tuple(sorted(left))
            paces = list(zip(active, self.rates(active), strict=True)) if left else []
            step = min([left[op] / rate for op, rate in paces] + [time - now for time, *_ in pending[:1]])
            now += step
            for op, rate in paces:
                left[op] -= step * rate
                if left[op] < _EPSILON:
                    del left[op]
                    self.done[op] += 1
                    woken |= {op, *(edge.producer for edge in self.inputs[op])}
                    heappush(pending, (now + self.epoch.ops[op].model.delay, op, 1))
            while pending and pending[0][0] <= now + _EPSILON:
                _, op, slices = heappop(pending)
                self.seen[op] += slices
                woken |= {op, *(edge.consumer for edge in self.outputs[op])}
            for op in woken:
                if (
                    op not in left
                    and self.done[op] < totals[op]
                    and loaded[op] <= now + _EPSILON
                    and not self.obstacle(op)
                ):
                    left[op] = 1.0
            woken.clear()
        if stuck := [self._complaint(op) for op, total in enumerate(totals) if self.done[op] < total]:
            raise SimulationError("\n  ".join(["deadlock:", *stuck]))
        return now

    def _complaint(self, op: int) -> str:
        edge, names = self.obstacle(op), [each.name for each in self.epoch.ops]
        assert edge
        what = f"data from {names[edge.producer]}" if edge.consumer == op else f"room in {names[edge.consumer]}"
        return f"{names[op]} waits for {what}, after {self.done[op]} slices"


def least_cycles(epoch: Epoch, machine: Tensix) -> float:
    """A floor under `time_epoch`, wherever the operators and queues are put: links and banks only ever delay them."""
    unhindered = _Pipeline(replace(epoch, microbatch=1), [{} for _ in epoch.ops])
    first_input = unhindered.run([op.model.preload for op in epoch.ops])
    return machine.mesh.reprogram_cycles + max(first_input, epoch.microbatch * max(unhindered.alone))


def _preloaded(own: Traffic, everyone: Sequence[Traffic]) -> float:
    """Loads share a link or a bank fairly, so each ends when the others have had as much of it, or all they need."""
    ends = (sum(min(each.preload.get(name, 0), cycles) for each in everyone) for name, cycles in own.preload.items())
    return max(ends, default=0)


def time_epoch(mapping: MeshMapping, epoch: Epoch) -> EpochTiming:
    traffic = route(mapping, epoch)
    steady, preload = Counter[str](), Counter[str]()
    for each in traffic:
        steady.update(each.steady)
        preload.update(each.preload)
    loaded = [max(op.model.preload, _preloaded(own, traffic)) for op, own in zip(epoch.ops, traffic, strict=True)]
    cycles = mapping.machine.mesh.reprogram_cycles + _Pipeline(epoch, [each.steady for each in traffic]).run(loaded)
    busy = {name: (epoch.microbatch * steady[name] + preload[name]) / cycles for name in steady + preload}
    paces = {f"the kernel of {op.name}": op.model.kernel_cycles for op in epoch.ops} | dict(steady)
    return EpochTiming(cycles, busy, max(paces, key=paces.__getitem__))

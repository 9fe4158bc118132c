"""The pipeline in time. An operator starts a slice when its operands have come and its consumers have room.

The slices under way share links and banks fairly, and so slow each other down.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil, inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import SimulationError
from tilewright.mesh.buffering import Edge
from tilewright.mesh.epoch import Epoch, PlacedOp
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.simulator.traffic import Load, route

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


def _capacity(producer: PlacedOp, consumer: PlacedOp, edge: Edge) -> float:
    """The inputs that the planned buffers hold."""
    if edge.spill:
        return inf
    mblocks = sum(each.nbytes for each in producer.buffers if each.purpose == "output") // producer.mblock_bytes
    waiting = sum(each.nbytes for each in consumer.buffers if (each.purpose, each.read) == ("fork-join", edge.read))
    at_source = mblocks / producer.model.row_slices(producer.operator) / producer.model.t[1]
    return at_source + waiting * len(consumer.cores) / edge.read.nbytes


def _fair_speeds(demand: NDArray[np.float64]) -> NDArray[np.float64]:
    """All speed up alike, to full speed or until something that they use is saturated."""
    speeds, rising = np.zeros(len(demand)), np.ones(len(demand), bool)
    while rising.any():
        wanted = demand[rising].sum(axis=0)
        room = np.divide(1 - speeds @ demand, wanted, out=np.full(len(wanted), inf), where=wanted > 0)
        step = room.min(initial=inf)
        if step >= 1 - speeds[rising][0]:
            speeds[rising] = 1
            break
        speeds[rising] += step
        rising &= ~demand[:, room <= step + _EPSILON].any(axis=1)
    return speeds


class _Pipeline:
    """An operator takes `alone` cycles for an input, and then has a `demand` for a share of each link and bank."""

    def __init__(self, epoch: Epoch, loads: Sequence[Load]) -> None:
        self.epoch, self.done = epoch, [0] * len(epoch.ops)
        self.slices = [op.model.row_slices(op.operator) for op in epoch.ops]
        index = {op.operator: number for number, op in enumerate(epoch.ops)}
        edges = [
            _Edge(index[edge.producer], number, edge.halo, _capacity(epoch.ops[index[edge.producer]], op, edge))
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
            if done[edge.producer] < ceil(needed * slices[edge.producer] - _EPSILON):
                return edge
        for edge in self.outputs[op]:
            whole, rest = divmod(done[edge.consumer], slices[edge.consumer])
            freed = whole + max(0, rest / slices[edge.consumer] - edge.halo)
            if (done[op] + 1) / slices[op] - freed > edge.capacity + _EPSILON:
                return edge
        return None

    def run(self) -> float:
        """The cycles of a microbatch. Each step ends a slice, of those that have some share `left`."""
        totals = [count * self.epoch.microbatch for count in self.slices]
        neighbours = [
            {end for edge in (*ins, *outs) for end in (edge.producer, edge.consumer)}
            for ins, outs in zip(self.inputs, self.outputs, strict=True)
        ]
        now, left, woken = 0.0, dict[int, float](), set(range(len(totals)))
        while True:
            left |= {op: 1.0 for op in woken if op not in left and self.done[op] < totals[op] and not self.obstacle(op)}
            if not left:
                break
            active, woken = tuple(sorted(left)), set()
            paces = list(zip(active, self.rates(active), strict=True))
            step = min([left[op] / rate for op, rate in paces])
            now += step
            for op, rate in paces:
                left[op] -= step * rate
                if left[op] < _EPSILON:
                    del left[op]
                    self.done[op] += 1
                    woken |= {op, *neighbours[op]}
        if stuck := [self._complaint(op) for op, total in enumerate(totals) if self.done[op] < total]:
            raise SimulationError("\n  ".join(["deadlock:", *stuck]))
        return now

    def _complaint(self, op: int) -> str:
        edge, names = self.obstacle(op), [each.name for each in self.epoch.ops]
        assert edge
        what = f"data from {names[edge.producer]}" if edge.consumer == op else f"room in {names[edge.consumer]}"
        return f"{names[op]} waits for {what}, after {self.done[op]} slices"


def time_epoch(mapping: MeshMapping, epoch: Epoch) -> EpochTiming:
    traffic = route(mapping, epoch)
    steady, preload = Counter[str](), Counter[str]()
    for each in traffic:
        steady.update(each.steady)
        preload.update(each.preload)
    cycles = mapping.machine.mesh.reprogram_cycles + max(preload.values(), default=0)
    cycles += _Pipeline(epoch, [each.steady for each in traffic]).run()
    busy = {name: (epoch.microbatch * steady[name] + preload[name]) / cycles for name in steady + preload}
    paces = {f"the kernel of {op.name}": op.model.kernel_cycles for op in epoch.ops} | dict(steady)
    return EpochTiming(cycles, busy, max(paces, key=paces.__getitem__))

"""`optimal` against the other policies. They all choose by estimates, so the timing model has the last word.

A rival is arranged and timed only if a floor under its time leaves it a chance.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from tilewright.errors import PlanError
from tilewright.graph.nodes import Graph
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.mapping import Mapper, MeshMapping
from tilewright.mesh.options import RIVALS
from tilewright.mesh.simulator.timing import EpochTiming, least_cycles, time_epoch

_FASTEST_GRIDS = [("window", 1), ("nlp", 1)]  # with a target that nothing meets, which can suit a small model


class TimedMapping:
    """It is timed on first use."""

    def __init__(self, mapping: MeshMapping) -> None:
        self.mapping = mapping

    @cached_property
    def timings(self) -> list[EpochTiming]:
        return [time_epoch(self.mapping, epoch) for epoch in self.mapping.epochs]

    @property
    def cycles(self) -> float:
        return sum(timing.cycles for timing in self.timings)


def timed_if_under(mapper: Mapper, rival: str, target_cycles: int | None, cycles: float) -> TimedMapping | None:
    """The rival's mapping, if it takes fewer than so many `cycles`."""
    choices, floor = [], 0.0
    for choice in mapper.choices(rival, target_cycles):
        choices.append(choice)
        floor += least_cycles(mapper.balancer(rival).estimate(choice), mapper.machine)
        if floor >= cycles:
            return None
    timed = TimedMapping(mapper.arranged(rival, choices))
    return timed if timed.cycles < cycles else None


def _overshoot(mapping: MeshMapping) -> int:
    """The cycles of the slowest operator that misses `target_cycles`, or 0."""
    return max((op.cycles for op in mapping.over_target), default=0)


def map_graph(graph: Graph, machine: Tensix, overrides: Mapping[str, Any]) -> TimedMapping:
    """A `target_cycles` asks for a pace and not for the least time, so a mapping that meets it stands.

    If it cannot be met, a rival may not win by missing it further.
    """
    mapper = Mapper(graph, machine, overrides)
    own = best = TimedMapping(mapper.mapping(mapper.options.policy))
    wanted = mapper.options.target_cycles
    if mapper.options.policy != "optimal" or (wanted and not own.mapping.over_target):
        return own
    for rival, target in [*((rival, wanted) for rival in RIVALS), *_FASTEST_GRIDS]:
        with suppress(PlanError):  # it cannot follow the overrides, or its queues do not fit
            faster = timed_if_under(mapper, rival, target, best.cycles)
            if faster and _overshoot(faster.mapping) <= _overshoot(own.mapping):
                best = faster
    return best

"""The optimal policy: dynamic programming over the ends of epochs.

The cheapest way to run the first j operators is the cheapest for some i, and then i to j as one epoch. Only an
arranged epoch knows its links, and arranging is slow. So epochs are first priced as packed, those of the cheapest
plan are arranged, and the search runs again with their true prices.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from tilewright.backends.tensix.mesh.arranger import pattern
from tilewright.backends.tensix.mesh.balancer import Balancer
from tilewright.backends.tensix.mesh.buffering import Choice
from tilewright.backends.tensix.mesh.epoch import Epoch
from tilewright.backends.tensix.mesh.legaliser import Models, fineness
from tilewright.backends.tensix.mesh.op_model import OpModel
from tilewright.backends.tensix.mesh.operators import Operator
from tilewright.backends.tensix.mesh.placer import Seat

_LONGEST_EPOCH = 32
_TARGETS_TRIED = 12
_ROUNDS = 6


class _Packing(NamedTuple):
    cycles: float
    seats: Sequence[Seat]


def _within(op: Operator, models: Models, target: float) -> list[OpModel]:
    """The fewest cores first, and of those, the soonest to pass a slice on."""
    fast_enough = (model for model in models if model.cycles <= target)
    return sorted(fast_enough, key=lambda model: (model.cores, model.cycles / fineness(op, model), model.l1_bytes))


class _Candidate:
    """Any run of operators of one pattern, as an epoch. It takes no less than `floor` cycles."""

    def __init__(self, balancer: Balancer, ops: Sequence[Operator]) -> None:
        self._balancer, self._ops, self._targets = balancer, ops, balancer.targets(ops)[:_TARGETS_TRIED]
        self.floor = self._floor(self._targets[0]) if self._targets else inf
        if (wanted := balancer.options.target_cycles) and self._targets:
            if self._targets[0] <= wanted:
                self._targets = [wanted]
            elif len(ops) > 1:  # an operator that cannot meet it has an epoch to itself
                self.floor = inf
        self._packing: _Packing | None = None
        self._arranged: float | None = None

    def _floor(self, target: float) -> float:
        return self._balancer.options.microbatch * target + self._balancer.machine.mesh.reprogram_cycles

    def _packed(self) -> _Packing:
        """Tries targets from the tightest up, until none could beat the best so far."""
        if not self._packing:
            balancer, self._packing = self._balancer, _Packing(inf, ())
            for target in self._targets:
                if self._floor(target) >= self._packing.cycles:
                    break
                seats = balancer.placer.pack({op: _within(op, balancer.legal[op], target) for op in self._ops})
                if seats and (cycles := balancer.estimate(Choice(seats)).cycles) < self._packing.cycles:
                    self._packing = _Packing(cycles, list(seats.values()))
        return self._packing

    @property
    def cycles(self) -> float:
        return self._arranged or self._packed().cycles

    def arranged(self, ops: Sequence[Operator]) -> Epoch:
        """Grids may change too, unless the user has set their target."""
        balancer, choice = self._balancer, Choice(dict(zip(ops, self._packed().seats, strict=True)))
        epoch = balancer.arranger.arrange(choice, {} if balancer.options.target_cycles else balancer.legal)
        self._arranged = epoch.cycles
        pace = f"the pace of {epoch.slowest.cycles:,} cycles"
        return replace(epoch, reason=f"optimal takes the grid that packs, fills and routes best within {pace}")


def _candidates(balancer: Balancer) -> dict[int, dict[int, _Candidate]]:
    """By the end of the run and its start."""
    known: dict[Hashable, _Candidate] = {}
    found: dict[int, dict[int, _Candidate]] = {end + 1: {} for end in range(len(balancer.operators))}
    for start in reversed(range(len(balancer.operators))):
        run = balancer.run_from(start)[:_LONGEST_EPOCH]
        for length in range(1, len(run) + 1):
            if (key := pattern(run[:length], balancer.options)) not in known:
                known[key] = _Candidate(balancer, run[:length])
            found[start + length][start] = known[key]
    return found


def _cheapest(candidates: dict[int, dict[int, _Candidate]]) -> list[tuple[int, int]]:
    """The start and the end of each epoch."""
    cost, starts = {0: 0.0}, {}
    for end, own in candidates.items():
        cost[end] = inf
        for start, candidate in own.items():
            if cost[start] + candidate.floor < cost[end] and cost[start] + candidate.cycles < cost[end]:
                cost[end], starts[end] = cost[start] + candidate.cycles, start
    spans, end = [], len(candidates)
    while end:
        spans.append((starts[end], end))
        end = starts[end]
    return spans[::-1]


def optimal(balancer: Balancer) -> Iterator[Epoch]:
    candidates, plans = _candidates(balancer), dict[Hashable, list[Epoch]]()
    while len(plans) < _ROUNDS and (spans := tuple(_cheapest(candidates))) not in plans:
        plans[spans] = [candidates[end][start].arranged(balancer.operators[start:end]) for start, end in spans]
    return iter(min(plans.values(), key=lambda epochs: sum(epoch.cycles for epoch in epochs)))

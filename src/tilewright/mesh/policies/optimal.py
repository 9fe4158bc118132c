"""The optimal policy: dynamic programming over the ends of epochs.

The cheapest way to run the first j operators is the cheapest for some i, and then i to j as one epoch. Only an
arranged epoch knows its links, and arranging is slow. So epochs are first priced as packed, those of the cheapest
plan are arranged, and the search runs again with their true prices.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from math import inf
from typing import NamedTuple

from tilewright.mesh.arranger import pattern
from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buffering import Choice
from tilewright.mesh.epoch import Epoch
from tilewright.mesh.legaliser import Models, fineness
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator
from tilewright.mesh.placer import Seat
from tilewright.mesh.policies.window import window

_SHORT_EPOCH = 32  # operators
_STRIDE = 4  # longer epochs are tried only from and to every so many operators
_TARGETS_TRIED = 12
_PATIENCE = 3  # targets that pack, but are no cheaper
_ROUNDS = 6


class _Packing(NamedTuple):
    cycles: float
    seats: Sequence[Seat]


_NONE = _Packing(inf, ())


class _Preferences:
    """Each operator's models in order: the fewest cores first, then those that stream their weights or hold them, as
    `streams` wants, and then the soonest to pass a slice on."""

    def __init__(self, legal: Mapping[Operator, Models], streams: bool) -> None:
        def rank(op: Operator, model: OpModel) -> tuple[float, ...]:
            return model.cores, model.preloads_weights(op) == streams, model.cycles / fineness(model), model.l1_bytes

        self._ranked = {op: sorted(models, key=partial(rank, op)) for op, models in legal.items()}
        self.within = cache(self._within)

    def _within(self, op: Operator, target: float) -> list[OpModel]:
        return [model for model in self._ranked[op] if model.cycles <= target]


class _Candidate:
    """Any run of operators of one pattern, as an epoch. It takes no less than `floor` cycles."""

    def __init__(self, balancer: Balancer, ops: Sequence[Operator], preferred: Sequence[_Preferences]) -> None:
        self._balancer, self._ops, self._preferred = balancer, ops, preferred
        self._targets, wanted = balancer.targets(ops)[:_TARGETS_TRIED], balancer.options.target_cycles
        self.floor = self._floor(self._targets[0]) if self._targets else inf
        if wanted and self._targets:
            if self._targets[0] <= wanted:
                self._targets = [wanted]
            elif len(ops) > 1:  # an operator that cannot meet it has an epoch to itself
                self.floor = inf
        self._estimates: dict[tuple[OpModel, ...], float] = {}
        self._arranged_cycles = 0.0

    def _floor(self, target: float) -> float:
        return self._balancer.options.microbatch * target + self._balancer.machine.mesh.reprogram_cycles

    @cached_property
    def _packed(self) -> _Packing:
        lean = min(map(self._packed_by, self._preferred), key=lambda packing: packing.cycles)
        return min(lean, self._spread(lean), key=lambda packing: packing.cycles)

    def _packing(self, choices: Mapping[Operator, Sequence[OpModel]]) -> _Packing:
        """Neighbouring targets often give the same models, which cost the same wherever they lie."""
        if not (seats := self._balancer.placer.pack(choices)):
            return _NONE
        if (models := tuple(seat.model for seat in seats.values())) not in self._estimates:
            self._estimates[models] = self._balancer.estimate(Choice(seats)).cycles
        return _Packing(self._estimates[models], list(seats.values()))

    def _packed_by(self, preferred: _Preferences) -> _Packing:
        """Tries targets from the tightest up, for as long as they could be cheaper, and one has lately been."""
        best, misses = _NONE, 0
        for target in self._targets:
            if self._floor(target) >= best.cycles or misses > _PATIENCE:
                break
            packing = self._packing({op: preferred.within(op, target) for op in self._ops})
            best, misses = (packing, 0) if packing.cycles < best.cycles else (best, misses + bool(packing.seats))
        return best

    def _spread(self, lean: _Packing) -> _Packing:
        """Cores that the pace leaves idle are shared out, as they shorten the fill and read queues faster."""
        spare = self._balancer.cores - sum(seat.model.cores for seat in lean.seats)
        if not lean.seats or spare < len(self._ops) or self._balancer.options.target_cycles:
            return lean
        pace, choices = max(seat.model.cycles for seat in lean.seats), {}
        for op, seat in zip(self._ops, lean.seats, strict=True):
            most = seat.model.cores + spare // len(self._ops)
            models = (model for model in self._preferred[0].within(op, pace) if model.cores <= most)
            choices[op] = sorted(models, key=lambda model: (sum(each.passes for each in model.intakes), model.cycles))
        return self._packing(choices)

    @property
    def cycles(self) -> float:
        return self._arranged_cycles or self._packed.cycles

    def arranged(self, ops: Sequence[Operator]) -> Epoch:
        """Grids may change too, unless the user has set their target."""
        balancer, choice = self._balancer, Choice(dict(zip(ops, self._packed.seats, strict=True)))
        epoch = balancer.arranger.arrange(choice, {} if balancer.options.target_cycles else balancer.legal)
        self._arranged_cycles = epoch.cycles
        return epoch


def _lengths(start: int, most: int) -> Iterator[int]:
    yield from range(1, min(most, _SHORT_EPOCH) + 1)
    if most > _SHORT_EPOCH and not start % _STRIDE:
        yield from (*range(_SHORT_EPOCH + _STRIDE, most, _STRIDE), most)


def _candidates(balancer: Balancer) -> dict[int, dict[int, _Candidate]]:
    """By the end of the run and its start."""
    known: dict[Hashable, _Candidate] = {}
    preferred = [_Preferences(balancer.legal, streams) for streams in (False, True)]
    found: dict[int, dict[int, _Candidate]] = {end + 1: {} for end in range(len(balancer.operators))}
    for start in reversed(range(len(balancer.operators))):
        run = balancer.run_from(start)
        for length in _lengths(start, len(run)):
            if (key := pattern(run[:length], balancer.options)) not in known:
                known[key] = _Candidate(balancer, run[:length], preferred)
            found[start + length][start] = known[key]
    return found


def _cheapest(candidates: dict[int, dict[int, _Candidate]]) -> list[tuple[int, int]]:
    """The start and the end of each epoch."""
    cost, starts = {0: 0.0}, {}
    for end, own in candidates.items():
        cost[end] = inf
        for floor, start in sorted((cost[start] + candidate.floor, start) for start, candidate in own.items()):
            if floor < cost[end] and (total := cost[start] + own[start].cycles) < cost[end]:
                cost[end], starts[end] = total, start
    spans, end = [], len(candidates)
    while end:
        spans.append((starts[end], end))
        end = starts[end]
    return spans[::-1]


def optimal(balancer: Balancer) -> Iterator[Epoch]:
    """Until the search repeats itself, as arranging an epoch changes its candidate's price.

    In a small model that decides much, and hangs on where it starts. So `window`'s epochs are another start.
    """
    candidates, plans = _candidates(balancer), dict[Hashable, list[Epoch]]()
    while len(plans) < _ROUNDS and (spans := tuple(_cheapest(candidates))) not in plans:
        plans[spans] = [candidates[end][start].arranged(balancer.operators[start:end]) for start, end in spans]
    found = list(plans.values())
    if len(candidates) <= _SHORT_EPOCH and not balancer.options.target_cycles:
        found.append([balancer.arranger.arrange(choice, balancer.legal) for choice in window(balancer)])
    for epoch in min(found, key=lambda epochs: sum(epoch.cycles for epoch in epochs)):
        pace = f"the pace of {epoch.slowest.cycles:,} cycles"
        yield replace(epoch, reason=f"optimal takes the grid that packs, fills and routes best within {pace}")

"""TT-BUDA's ribbon: for each epoch, the common height of grids that keeps the cores busiest."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from math import prod

from tilewright.backends.tensix.mesh.balancer import Balancer, Choice
from tilewright.backends.tensix.mesh.buda import preferring, preloads
from tilewright.backends.tensix.mesh.legaliser import PHASES, OpModel
from tilewright.backends.tensix.mesh.limiter import Rates, limiter_cycles, rates_of
from tilewright.backends.tensix.mesh.operators import Operator
from tilewright.backends.tensix.mesh.placer import Seats
from tilewright.backends.tensix.mesh.streams import Feeds, feeds_of, fill, takes

_TARGET = 95_000
_ROUNDS, _FAILURES = 10, 3
Timed = tuple[OpModel, float]  # with its limiter cycles


def _pruned(op: Operator, models: Sequence[OpModel]) -> Sequence[OpModel]:
    models = preferring(models, partial(preloads, op))
    models = preferring(models, lambda model: op.depth < 8 or model.u_kt >= 4)
    return preferring(models, lambda model: op.kind != "windows" or model.grid[1] == 1)


def _better(target: float, one: Timed, other: Timed) -> Timed:
    """Of two models of one height."""
    both_meet = max(one[1], other[1]) <= target

    def rank(timed: Timed) -> tuple[float, ...]:
        model, ratio = timed[0], timed[1] / target
        return (
            model.grid[1] * both_meet,
            bisect_left((2, 5, 10, 20), ratio),
            0 < model.u_kt < 4,
            model.t != (1, 1) and model.mblock_tiles < 8,
            bisect_left((0.8, 1.0, 1.2), ratio),
            ratio if ratio > 1.2 else -model.mblock_tiles,
            -model.kernel_cycles / timed[1],
        )

    return min(one, other, key=rank)


def _models(seats: Seats) -> dict[Operator, OpModel]:
    return {op: seat.model for op, seat in seats.items()}


class _Ribbon:
    def __init__(self, balancer: Balancer) -> None:
        self.balancer, self.target = balancer, balancer.options.target_cycles or _TARGET
        self._rates = partial(rates_of, machine=balancer.machine, microbatch=balancer.options.microbatch)
        self._first_rates = self._rates(balancer.operators, {})
        first: dict[int, Operator] = {}  # operators that are alike share one list of models, and so one answer
        self._alike = {op: first.setdefault(id(models), op) for op, models in balancer.legal.items()}
        self._legal = {op: _pruned(op, balancer.legal[op]) for op in first.values()}
        self._best, self._fastest_first = cache(self._best_near), cache(self._by_speed)

    def _best_near(self, op: Operator, height: int, feeds: Feeds, rates: Rates) -> OpModel:
        models = preferring(self._legal[op], partial(takes, feeds=feeds))
        rows = min((model.grid[0] for model in models), key=lambda rows: (abs(rows - height), rows))
        timed = ((model, limiter_cycles(op, model, rates)) for model in models if model.grid[0] == rows)
        return reduce(partial(_better, self.target), timed)[0]

    def _by_speed(self, op: Operator, height: int, rates: Rates) -> list[Timed]:
        timed = ((model, limiter_cycles(op, model, rates)) for model in self._legal[op] if model.grid[0] == height)
        return sorted(timed, key=lambda each: each[1])

    def _choose(self, height: int, op: Operator, feeds: Feeds) -> OpModel:
        return self._best(self._alike[op], height, feeds, self._first_rates[op])

    def _worst(self, models: Mapping[Operator, OpModel]) -> float:
        return max(limiter_cycles(op, models[op], rates) for op, rates in self._rates(models, models).items())

    def _sped_up(self, own: dict[Operator, OpModel], height: int, banned: set[OpModel]) -> dict[Operator, OpModel]:
        """The slowest operators take the free cores. The others keep their models, or the closest that is legal."""
        models, slow = dict(own), 0.9 * self._worst(own)
        for op, rates in self._rates(own, own).items():
            feeds, model = feeds_of(op, models), own[op]
            most = self.balancer.cores - sum(each.cores for each in models.values()) + model.cores
            if not takes(model, feeds):
                same = (m for m in self._legal[self._alike[op]] if m.grid == model.grid and takes(m, feeds))
                models[op] = min(same, key=lambda m: abs(m.kernel_cycles - model.kernel_cycles), default=model)
            if (cycles := limiter_cycles(op, model, rates)) > slow:
                faster = (m for m, time in self._fastest_first(self._alike[op], height, rates) if time < cycles)
                models[op] = next(
                    (m for m in faster if m.cores <= most and m not in banned and takes(m, feeds)), models[op]
                )
        return models

    def _refined(self, seats: Seats, height: int) -> Seats:
        banned, failures = set[OpModel](), 0
        for _ in range(_ROUNDS):
            own = _models(seats)
            if sum(model.cores for model in own.values()) >= 0.98 * self.balancer.cores or failures == _FAILURES:
                break
            if (models := self._sped_up(own, height, banned)) == own:
                break
            trial = self.balancer.placer.in_order(iter(models.items()))
            if len(trial) == len(seats) and self._worst(models) < self._worst(own):
                seats, failures = trial, 0
            else:
                banned |= {model for op, model in models.items() if model is not own[op]}
                failures += 1
        return seats

    def _score(self, seats: Seats) -> float:
        """Useful work over time. Matmuls count in full, and copies of windows hardly at all."""
        tile_cycles = PHASES * (32 if self.balancer.machine.architecture == "grayskull" else 16)

        def useful(op: Operator, model: OpModel) -> float:
            if op.kind == "matmul":
                return prod(op.out.tiles) * op.depth * tile_cycles
            return model.kernel_cycles * model.cores / (128 if op.kind == "windows" else 8)

        return sum(useful(op, seat.model) for op, seat in seats.items()) / self._worst(_models(seats))

    def epoch_from(self, start: int) -> Choice:
        heights = range(1, self.balancer.machine.grid[0] + 1)
        trials = {h: self._refined(fill(self.balancer, start, partial(self._choose, h)), h) for h in heights}
        height = max(trials, key=lambda h: self._score(trials[h]))
        return trials[height], f"ribbon takes grids {height} high, the busiest height here, for {self.target:,} cycles"


def ribbon(balancer: Balancer) -> Iterator[Choice]:
    return balancer.greedily(_Ribbon(balancer).epoch_from)

"""TT-BUDA's ribbon: for each epoch, the common height of grids that keeps the cores busiest."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.first_fit import Nops, closed, fill
from tilewright.mesh.buda.limiter import Rates, limiter_cycles, rates_of
from tilewright.mesh.buda.listing import preferring
from tilewright.mesh.buda.nops import with_nops
from tilewright.mesh.buda.solver import Chooser, Solver
from tilewright.mesh.buffering import Choice
from tilewright.mesh.legaliser import Models
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator
from tilewright.mesh.placer import Seats, taken_by

_TARGET = 95_000
_ROUNDS, _FAILURES = 10, 3
_FULL, _SLOW = 0.98, 0.9  # of the cores, and of the worst time
_DEEP = 4  # a u_kt
_LARGE = 8  # an mblock's tiles
_COARSE_BANDS, _FINE_BANDS = (2, 5, 10, 20), (0.8, 1.0, 1.2)  # of cycles over the target
_DISCOUNTS = {"windows": 128, "map": 8, "reduce": 8}  # of an operator's work, beside a matmul's


class _Timed(NamedTuple):
    model: OpModel
    cycles: float  # of its limiter


class _Trial(NamedTuple):
    """An epoch at one height. Only `seats` has the nops."""

    seats: Seats
    cuts: dict[Operator, str]
    rates: dict[Operator, Rates]
    cycles: dict[Operator, float]

    @property
    def worst(self) -> float:
        return max(self.cycles.values())


def _pruned(op: Operator, models: Models) -> Models:
    models = preferring(models, lambda model: model.preloads_weights(op))
    models = preferring(models, lambda model: op.depth < 2 * _DEEP or model.u_kt >= _DEEP)
    return preferring(models, lambda model: op.kind != "windows" or model.grid[1] == 1)


def _better(target: float, one: _Timed, other: _Timed) -> _Timed:
    """Of two models of one height. It is no order, as columns count only if both meet the target."""
    both_meet = max(one.cycles, other.cycles) <= target

    def rank(timed: _Timed) -> tuple[float, ...]:
        model, ratio = timed.model, timed.cycles / target
        return (
            model.grid[1] if both_meet else 0,
            bisect_left(_COARSE_BANDS, ratio),
            0 < model.u_kt < _DEEP,
            model.t != (1, 1) and model.mblock_tiles < _LARGE,
            bisect_left(_FINE_BANDS, ratio),
            ratio if ratio > _FINE_BANDS[-1] else -model.mblock_tiles,
            -model.kernel_cycles / timed.cycles,
        )

    return min(one, other, key=rank)


class _Ribbon:
    def __init__(self, balancer: Balancer, whole: Solver, wanted: int | None) -> None:
        self._balancer, self._target = balancer, wanted or _TARGET
        self._rates = partial(rates_of, machine=balancer.machine, microbatch=balancer.options.microbatch)
        self._first_rates = self._rates(balancer.operators, {})
        first = {op.likeness: op for op in balancer.operators}
        self._alike = {op: first[op.likeness] for op in balancer.operators}  # so that layers share their answers
        self._pruned, self._best = cache(_pruned), cache(self._best_near)
        self._whole = whole

    def _best_near(self, op: Operator, models: Models, height: int, rates: Rates) -> OpModel:
        rows = min((model.grid[0] for model in models), key=lambda rows: (abs(rows - height), rows))
        timed = (_Timed(model, limiter_cycles(op, model, rates)) for model in models if model.grid[0] == rows)
        return reduce(partial(_better, self._target), timed).model

    def _choose(self, height: int, op: Operator, live: Models) -> OpModel:
        return self._best(self._alike[op], self._pruned(self._alike[op], live), height, self._first_rates[op])

    def _sped_up(self, trial: _Trial, height: int, banned: set[OpModel], changed: set[OpModel]) -> Chooser:
        """The slowest operators take the free cores. The others keep their models, or the closest that is legal.

        What is new is added to `changed`.
        """
        free = self._balancer.cores - taken_by(trial.seats).bit_count()

        def choose(op: Operator, live: Models) -> OpModel:
            nonlocal free
            model = own = trial.seats[op].model
            if own not in live:
                same = preferring(live, lambda model: model.grid == own.grid)
                model = min(same, key=lambda m: (abs(m.cores - own.cores), abs(m.kernel_cycles - own.kernel_cycles)))
            if trial.cycles[op] > _SLOW * trial.worst:
                pruned = self._pruned(self._alike[op], live)
                fitting = (m for m in pruned if m.grid[0] == height and m.cores <= own.cores + free and m not in banned)
                model = min([model, *fitting], key=lambda model: limiter_cycles(op, model, trial.rates[op]))
            free -= model.cores - own.cores
            changed.update({model} - {own})
            return model

        return choose

    def _tried(self, solver: Solver, run: Sequence[Operator], nops: Nops, choose: Chooser) -> _Trial:
        solver = solver.branch()
        seats = fill(self._balancer.placer, solver.picks(run, choose), nops)
        models = {op: seat.model for op, seat in seats.items() if op.kind != "nop"}
        rates = self._rates(models, models)
        return _Trial(seats, solver.cuts, rates, {op: limiter_cycles(op, models[op], rates[op]) for op in models})

    def _refined(self, solver: Solver, run: Sequence[Operator], nops: Nops, height: int) -> _Trial:
        """Speeds up the slowest for as long as all still fit and the worst time falls. What fails is banned."""
        best, banned, failures = self._tried(solver, run, nops, partial(self._choose, height)), set[OpModel](), 0
        for _ in range(_ROUNDS):
            if taken_by(best.seats).bit_count() >= _FULL * self._balancer.cores or failures == _FAILURES:
                break
            changed = set[OpModel]()
            trial = self._tried(solver, list(best.cycles), nops, self._sped_up(best, height, banned, changed))
            if not changed:
                break
            if len(trial.seats) == len(best.seats) and trial.worst < best.worst:
                best, failures = trial, 0
            else:
                banned, failures = banned | changed, failures + 1
        return best

    def _score(self, trial: _Trial) -> float:
        """Useful work over time."""

        def useful(op: Operator, model: OpModel) -> float:
            if op.kind == "matmul":
                return op.tile_products * op.phases * self._balancer.machine.mesh.ideal_phase_cycles
            return model.kernel_cycles * model.cores / _DISCOUNTS[op.kind]

        return sum(useful(op, trial.seats[op].model) for op in trial.cycles) / trial.worst

    def _solve(self, solver: Solver, run: Sequence[Operator], nops: Nops) -> Choice:
        trials = {h: self._refined(solver, run, nops, h) for h in range(1, self._balancer.machine.grid[0] + 1)}
        height = max(trials, key=lambda h: self._score(trials[h]))
        reason = f"ribbon takes grids {height} high, the busiest height here, for {self._target:,} cycles"
        return closed(self._balancer, trials[height].seats, trials[height].cuts, reason)

    def epoch_from(self, start: int) -> Choice:
        solver = self._whole.over(self._balancer.operators[start:])
        return with_nops(self._balancer, start, partial(self._solve, solver), are_tall=True)


def ribbon(balancer: Balancer, whole: Solver, wanted: int | None) -> Iterator[Choice]:
    return balancer.greedily(_Ribbon(balancer, whole, wanted).epoch_from)

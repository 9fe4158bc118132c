"""TT-BUDA's policies. Each chooses a grid for one operator after another, and ends an epoch when the chip is full."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, partial
from math import prod

from tilewright.backends.tensix.mesh.balancer import Balancer, Choice
from tilewright.backends.tensix.mesh.legaliser import PHASES, OpModel
from tilewright.backends.tensix.mesh.operators import Operator
from tilewright.backends.tensix.mesh.placer import Seats

_NLP_TARGETS = (45_000, 125_000)
_RIBBON_TARGET = 95_000
_WINDOWS_CORES = 40


def _preloading(models: Sequence[OpModel]) -> Sequence[OpModel]:
    return [model for model in models if model.weights != "streamed"] or models


def _preferred_rows(op: Operator) -> int:
    return max(1, op.out.tiles[1] // 6)


def _nlp_target(balancer: Balancer) -> float:
    fastest, smallest = [0.0], []
    for op in (op for op in balancer.operators if op.kind == "matmul"):
        models = _preloading(balancer.legal[op])
        preferred = [model for model in models if model.grid[0] == _preferred_rows(op)]
        roomy = [m.kernel_cycles for m in preferred if m.t[0] * m.block_tiles[0] >= 4 and m.block_tiles[1] >= 3]
        fastest.append(min(roomy, default=0))
        smallest.append((preferred or models)[0].kernel_cycles)
    floor = 0.85 * max(fastest)
    target = 1.2 * min((cycles for cycles in smallest if cycles >= floor), default=floor)
    return min(max(target, _NLP_TARGETS[0]), _NLP_TARGETS[1])


def nlp(balancer: Balancer) -> Iterator[Choice]:
    target = balancer.options.target_cycles or _nlp_target(balancer)

    def rank(op: Operator, model: OpModel) -> tuple[float, ...]:
        (rows, columns), cycles, wanted = model.grid, model.kernel_cycles, _preferred_rows(op)
        if cycles > target:
            return 2, cycles
        has_rows = rows == wanted or (op.kind != "matmul" and wanted == columns < rows)
        return not has_rows, -prod(model.block_tiles) * (cycles >= 0.8 * target), -cycles

    def choose(op: Operator) -> OpModel:
        return min(_preloading(balancer.legal[op]), key=partial(rank, op))

    reason = f"nlp takes the slowest grid within the model's target of {target:,.0f} cycles, or else the fastest"
    return balancer.greedily(lambda start: (balancer.fill(start, choose), reason))


def cnn(balancer: Balancer) -> Iterator[Choice]:
    def choose(op: Operator) -> OpModel:
        models = _preloading(balancer.legal[op])
        capped = [model for model in models if op.kind != "windows" or model.cores <= _WINDOWS_CORES]
        return max(capped or models, key=lambda model: (model.grid[0], model.kernel_cycles))

    reason = "cnn takes the slowest of the tallest grids that keep their weights in L1"
    return balancer.greedily(lambda start: (balancer.fill(start, choose), reason))


def _worst(seats: Seats) -> float:
    return max(seat.model.cycles for seat in seats.values())


def _ribbon_score(seats: Seats) -> float:
    """Useful work over time. Matmuls count in full, and copies of windows hardly at all."""

    def useful(op: Operator, model: OpModel) -> float:
        if op.kind == "matmul":
            return prod(op.out.tiles) * op.depth * PHASES * 16
        return model.kernel_cycles * model.cores / (128 if op.kind == "windows" else 8)

    return sum(useful(op, seat.model) for op, seat in seats.items()) / _worst(seats)


def _ribbon_rank(height: int, target: float, model: OpModel) -> tuple[float, ...]:
    (rows, columns), ratio, tiles = model.grid, model.cycles / target, prod(model.block_tiles)
    return (
        abs(rows - height),
        rows,
        columns if ratio <= 1 else float("inf"),
        bisect_left((2, 5, 10, 20), ratio),
        0 < model.u_kt < 4,
        model.t != (1, 1) and tiles < 8,
        bisect_left((0.8, 1.0, 1.2), ratio),
        ratio if ratio > 1.2 else -tiles,
        -model.kernel_cycles / model.cycles,
    )


def _refined(balancer: Balancer, seats: Seats, height: int) -> Seats:
    """Gives the free cores to the slowest operators, for as long as the epoch gets faster."""
    banned: set[OpModel] = set()
    failures = 0
    for _ in range(10):
        models, worst = {op: seat.model for op, seat in seats.items()}, _worst(seats)
        free, changed = balancer.cores - sum(model.cores for model in models.values()), set()
        if free <= 0.02 * balancer.cores or failures == 3:
            break
        for op, own in models.items():
            larger = (m for m in _preloading(balancer.legal[op]) if m.grid[0] == height and m.cores - own.cores <= free)
            best = min((own, *(model for model in larger if model not in banned)), key=lambda model: model.cycles)
            if own.cycles > 0.9 * worst and best is not own:
                models[op], free = best, free - best.cores + own.cores
                changed.add(best)
        trial = balancer.placer.in_order(iter(models.items()))
        if len(trial) == len(seats) and _worst(trial) < worst:
            seats, failures = trial, 0
        else:
            banned, failures = banned | changed, failures + 1
    return seats


def ribbon(balancer: Balancer) -> Iterator[Choice]:
    target = balancer.options.target_cycles or _RIBBON_TARGET

    @cache
    def choose(height: int, op: Operator) -> OpModel:
        models = _preloading(balancer.legal[op])
        deep = [model for model in models if op.depth < 8 or model.u_kt >= 4]
        return min(deep or models, key=partial(_ribbon_rank, height, target))

    def epoch_from(start: int) -> Choice:
        heights = range(1, balancer.machine.grid[0] + 1)
        trials = {h: _refined(balancer, balancer.fill(start, partial(choose, h)), h) for h in heights}
        height = max(trials, key=lambda h: _ribbon_score(trials[h]))
        return trials[height], f"ribbon takes grids {height} high, the busiest height here, for {target:,} cycles"

    return balancer.greedily(epoch_from)

"""The policies that size the grids of an epoch together."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from math import inf

from tilewright.backends.tensix.mesh.balancer import Balancer, Choice
from tilewright.backends.tensix.mesh.epoch import REPROGRAM_CYCLES, build_epoch
from tilewright.backends.tensix.mesh.legaliser import OpModel
from tilewright.backends.tensix.mesh.operators import Operator
from tilewright.backends.tensix.mesh.placer import Seat, Seats

_LEAST_UTILISATION = 0.6
_LONGEST_EPOCH = 32
_TARGETS_TRIED = 12


def _smallest(models: Sequence[OpModel], target: float) -> OpModel | None:
    return next((model for model in models if model.cycles <= target), None)


def _targets(balancer: Balancer, ops: Sequence[Operator]) -> list[float]:
    """The times for one input at which the operators' cores add up to no more than the chip's, from the least up."""
    legal = [balancer.legal[op] for op in ops]

    def fits(target: float) -> bool:
        return sum(model.cores if (model := _smallest(each, target)) else inf for each in legal) <= balancer.cores

    times = sorted({model.cycles for models in legal for model in models})
    return times[bisect_left(times, True, key=fits) :]


def _utilisation(balancer: Balancer, seats: Seats) -> float:
    models = [seat.model for seat in seats.values()]
    return sum(m.cores * m.kernel_cycles for m in models) / balancer.cores / max(m.cycles for m in models)


def window(balancer: Balancer) -> Iterator[Choice]:
    """Takes the operators that are likely to fit, and sizes them all to a grid of the slowest.

    An epoch that leaves that one out, or idles too much, is rejected, and the window shrinks.
    """

    def epoch_from(start: int) -> Choice:
        ops, cores, rejected = list[Operator](), 0, list[Choice]()
        for op in balancer.run_from(start):
            models = balancer.legal[op]
            cores += next((model for model in models if model.weights != "streamed"), models[0]).cores
            if ops and cores > balancer.cores // 2:  # the other half is for the slow ones to grow into
                break
            ops.append(op)
        while ops:
            slowest = max(ops, key=lambda op: balancer.legal[op][0].cycles * balancer.legal[op][0].cores)
            least = min(_targets(balancer, ops), default=inf)
            own = (model.cycles for model in balancer.legal[slowest] if model.cycles >= least)
            target = balancer.options.target_cycles or min(own, default=least)
            sized = {
                op: _smallest(balancer.legal[op], target) or min(balancer.legal[op], key=lambda model: model.cycles)
                for op in balancer.run_from(start)
            }
            seats = balancer.placer.in_order(iter(sized.items()))
            choice = seats, f"window takes the smallest grid within {target:,.0f} cycles, set by {slowest.name}"
            if slowest in seats:
                if _utilisation(balancer, seats) >= _LEAST_UTILISATION:
                    return choice
                rejected.append(choice)
            ops.pop()
        return max(rejected, key=lambda choice: _utilisation(balancer, choice[0]))

    return balancer.greedily(epoch_from)


def _cheapest_epoch(balancer: Balancer, ops: Sequence[Operator], budget: float) -> tuple[float, Sequence[Seat]]:
    """Tries targets from the tightest up, until none could beat the best so far or the `budget`."""
    best: tuple[float, Sequence[Seat]] = (inf, ())
    microbatch, wanted, targets = balancer.options.microbatch, balancer.options.target_cycles, _targets(balancer, ops)
    if wanted and targets:  # an operator that cannot meet it has an epoch to itself
        targets = [wanted] if targets[0] <= wanted else targets if len(ops) == 1 else []
    for target in targets[:_TARGETS_TRIED]:
        if not wanted and microbatch * target + REPROGRAM_CYCLES >= min(best[0], budget):
            break
        choices = {op: [model for model in balancer.legal[op] if model.cycles <= target] for op in ops}
        if seats := balancer.placer.pack(choices):
            cycles = build_epoch(seats, balancer.machine, microbatch).cycles
            best = min(best, (cycles, list(seats.values())), key=lambda each: each[0])
    return best


def optimal(balancer: Balancer) -> Iterator[Choice]:
    """The cheapest way to run the first j operators is the cheapest for some i, and then i to j as one epoch."""
    operators = balancer.operators
    cost, last = [0.0] + [inf] * len(operators), dict[int, Seats]()
    reach = [start + min(len(balancer.run_from(start)), _LONGEST_EPOCH) for start in range(len(operators))]
    for end in range(1, len(operators) + 1):
        for start in (start for start in reversed(range(end)) if reach[start] >= end):
            ops = operators[start:end]
            cycles, seats = _cheapest_epoch(balancer, ops, cost[end] - cost[start])
            if cost[start] + cycles < cost[end]:
                cost[end], last[end] = cost[start] + cycles, dict(zip(ops, seats, strict=True))
    epochs, end = [], len(operators)
    while end:
        epochs.append(last[end])
        end -= len(last[end])
    for chosen in reversed(epochs):
        worst = max(seat.model.cycles for seat in chosen.values())
        yield chosen, f"optimal takes the smallest grid that packs within {worst:,.0f} cycles, the best pace here"

"""The window policy: the slowest of the next few operators sets the pace of all."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf

from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buffering import Choice
from tilewright.mesh.operators import Operator

_LEAST_UTILISATION = 0.6


def _likely_to_fit(balancer: Balancer, run: Sequence[Operator]) -> list[Operator]:
    ops, cores = list[Operator](), 0
    for op in run:
        models = balancer.legal[op]
        cores += next((model for model in models if model.storage.weights != "streamed"), models[0]).cores
        if ops and cores > balancer.cores // 2:  # the other half is for the slow ones to grow into
            break
        ops.append(op)
    return ops


def _utilisation(balancer: Balancer, choice: Choice) -> float:
    models = [seat.model for seat in choice.seats.values()]
    return sum(m.cores * m.kernel_cycles for m in models) / balancer.cores / max(m.cycles for m in models)


def _epoch_from(balancer: Balancer, wanted: int | None, start: int) -> Choice:
    """An epoch that leaves out the slowest, or idles too much, is rejected, and the window shrinks."""
    run, legal, rejected = balancer.run_from(start), balancer.legal, list[Choice]()
    ops = _likely_to_fit(balancer, run)
    while ops:
        slowest = max(ops, key=lambda op: legal[op][0].cycles * legal[op][0].cores)
        # Its fastest time at which the whole window still fits.
        least = min(balancer.targets(ops), default=inf)
        own = (model.cycles for model in legal[slowest] if model.cycles >= least)
        target = wanted or min(own, default=least)
        sized = [(op, balancer.smallest(op, target) or min(legal[op], key=lambda model: model.cycles)) for op in run]
        reason = f"window takes the smallest grid within {target:,.0f} cycles, set by {slowest.name}"
        choice = Choice(balancer.placer.in_order(sized), reason)
        if slowest in choice.seats:
            if _utilisation(balancer, choice) >= _LEAST_UTILISATION:
                return choice
            rejected.append(choice)
        ops.pop()
    return max(rejected, key=partial(_utilisation, balancer))


def window(balancer: Balancer, wanted: int | None = None) -> Iterator[Choice]:
    return balancer.greedily(partial(_epoch_from, balancer, wanted))

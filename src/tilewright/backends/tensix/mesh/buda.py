"""TT-BUDA's nlp and cnn. Each chooses for one operator after another, and ends an epoch when the chip is full."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from tilewright.backends.tensix.mesh.balancer import Balancer, Choice
from tilewright.backends.tensix.mesh.legaliser import OpModel
from tilewright.backends.tensix.mesh.operators import Operator, Read
from tilewright.backends.tensix.mesh.streams import Feeds, fill, takes

_NLP_TARGETS = (45_000, 125_000)
_WINDOWS_CORES = 40


def preferring(models: Sequence[OpModel], is_good: Callable[[OpModel], bool]) -> Sequence[OpModel]:
    """The good ones, if there are any."""
    return list(filter(is_good, models)) or models


def weights_of(op: Operator) -> list[Read]:
    return [read for read in op.reads if read.role == "right" and read.tensor.is_constant]


def preloads(op: Operator, model: OpModel) -> bool:
    """True also of an operator that has no weights to stream."""
    return all(model.is_preloaded(read) for read in weights_of(op))


def _preferred_rows(op: Operator) -> int:
    return max(1, op.out.tiles[1] // 6)


def _least_cores(balancer: Balancer, op: Operator) -> int:
    """The fewest on which its weights stay in L1, for every matmul that shares them."""
    users = (user for read in weights_of(op) for user in read.tensor.consumers if user.kind == "matmul")
    return max((next((m.cores for m in balancer.legal[user] if preloads(user, m)), 1) for user in users), default=1)


def _nlp_target(balancer: Balancer) -> float:
    fastest, smallest = [0.0], []
    for op in (op for op in balancer.operators if op.kind == "matmul"):
        least, rows = _least_cores(balancer, op), _preferred_rows(op)
        models = [model for model in balancer.legal[op] if model.cores >= least] or balancer.legal[op]
        preferred = [model for model in models if model.grid[0] == rows]
        roomy = (m for m in preferred if m.t[0] * m.block_tiles[0] >= 4 and m.t[1] * m.block_tiles[1] >= 3)
        fastest.append(min((model.kernel_cycles for model in roomy), default=0))
        smallest.append((preferred or models)[0].kernel_cycles)
    floor = 0.85 * max(fastest)
    target = 1.2 * min((cycles for cycles in smallest if cycles >= floor), default=floor)
    return min(max(target, _NLP_TARGETS[0]), _NLP_TARGETS[1])


def nlp(balancer: Balancer) -> Iterator[Choice]:
    target = balancer.options.target_cycles or _nlp_target(balancer)

    def rank(op: Operator, least: int, model: OpModel) -> tuple[float, ...]:
        (rows, columns), cycles, wanted = model.grid, model.kernel_cycles, _preferred_rows(op)
        streams = not preloads(op, model) or model.cores < least
        if cycles > target:
            return streams, 2, cycles
        has_rows = rows == wanted or (op.kind != "matmul" and wanted == columns < rows)
        return streams, not has_rows, -model.mblock_tiles * (cycles >= 0.8 * target), -cycles

    def choose(op: Operator, feeds: Feeds) -> OpModel:
        models = preferring(balancer.legal[op], partial(takes, feeds=feeds))
        return min(models, key=partial(rank, op, _least_cores(balancer, op)))

    reason = f"nlp takes the slowest blocking within the model's target of {target:,.0f} cycles, or else the fastest"
    return balancer.greedily(lambda start: (fill(balancer, start, choose), reason))


def cnn(balancer: Balancer) -> Iterator[Choice]:
    @cache
    def choose(op: Operator, feeds: Feeds) -> OpModel:
        models = preferring(balancer.legal[op], partial(takes, feeds=feeds))
        models = preferring(models, lambda model: op.kind != "windows" or model.cores <= _WINDOWS_CORES)
        return max(models, key=lambda model: (preloads(op, model), model.grid[0], model.kernel_cycles))

    reason = "cnn takes the slowest blocking of the tallest grids that keep their weights in L1"
    return balancer.greedily(lambda start: (fill(balancer, start, choose), reason))

"""TT-BUDA's nlp: one target for the whole model, in kernel cycles."""

from collections.abc import Iterator, Sequence
from functools import partial

from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.first_fit import Nops, closed, fill
from tilewright.mesh.buda.nops import with_nops
from tilewright.mesh.buda.solver import Solver
from tilewright.mesh.buffering import Choice
from tilewright.mesh.legaliser import Models
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator

_LEAST_TARGET, _MOST_TARGET = 45_000, 125_000
_TILE_ROWS_FOR_A_CORE = 6
_ROOMY = (4, 3)  # tiles on a core, down and across
_FLOOR, _HEADROOM = 0.85, 1.2
_NEAR_TARGET = 0.8


def _preferred_rows(op: Operator) -> int:
    return max(1, op.out.tiles[1] // _TILE_ROWS_FOR_A_CORE)


def _least_cores(balancer: Balancer, op: Operator) -> int:
    """The fewest on which its weights stay in L1, for every matmul that shares them."""
    users = (user for read in op.reads if read.is_weights for user in read.tensor.consumers if user.kind == "matmul")
    fewest = (next((m.cores for m in balancer.legal[user] if m.preloads_weights(user)), 1) for user in users)
    return max(fewest, default=1)


def _is_roomy(model: OpModel) -> bool:
    return all(t * tiles >= least for t, tiles, least in zip(model.t, model.block_tiles, _ROOMY, strict=True))


def _target(balancer: Balancer) -> float:
    """A little over the least of the matmuls' times on their smallest grids, of those that all could nearly meet."""
    fastest, smallest = [0.0], []
    for op in (op for op in balancer.operators if op.kind == "matmul"):
        least, rows = _least_cores(balancer, op), _preferred_rows(op)
        models = [model for model in balancer.legal[op] if model.cores >= least] or balancer.legal[op]
        preferred = [model for model in models if model.grid[0] == rows]
        fastest.append(min((model.kernel_cycles for model in preferred if _is_roomy(model)), default=0))
        smallest.append((preferred or models)[0].kernel_cycles)
    floor = _FLOOR * max(fastest)
    target = _HEADROOM * min((cycles for cycles in smallest if cycles >= floor), default=floor)
    return min(max(target, _LEAST_TARGET), _MOST_TARGET)


def _choose(balancer: Balancer, target: float, op: Operator, models: Models) -> OpModel:
    least, wanted = _least_cores(balancer, op), _preferred_rows(op)

    def rank(model: OpModel) -> tuple[float, ...]:
        """Weights in L1 come first. Then those within the target on the wanted rows, on others, and over it."""
        (rows, columns), cycles = model.grid, model.kernel_cycles
        streams = not model.preloads_weights(op) or model.cores < least
        if cycles > target:
            return streams, 2, cycles
        has_rows = rows == wanted or (op.kind != "matmul" and wanted == columns < rows)
        mblock_tiles = model.mblock_tiles if cycles >= _NEAR_TARGET * target else 0
        return streams, 0 if has_rows else 1, -mblock_tiles, -cycles

    return min(models, key=rank)


def nlp(balancer: Balancer, whole: Solver, wanted: int | None) -> Iterator[Choice]:
    target = wanted or _target(balancer)
    reason = f"nlp takes the slowest blocking within the model's target of {target:,.0f} cycles, or else the fastest"

    def solve(start: int, run: Sequence[Operator], nops: Nops) -> Choice:
        solver = whole.over(balancer.operators[start:])
        seats = fill(balancer.placer, solver.picks(run, partial(_choose, balancer, target)), nops)
        return closed(balancer, seats, solver.cuts, reason)

    return balancer.greedily(lambda start: with_nops(balancer, start, partial(solve, start)))

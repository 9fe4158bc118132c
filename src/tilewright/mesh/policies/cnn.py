"""TT-BUDA's cnn: no target. All the models are chosen first, and placed afterwards."""

from collections.abc import Iterator, Sequence

from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.first_fit import Nops, closed, fill
from tilewright.mesh.buda.listing import preferring
from tilewright.mesh.buda.nops import with_nops
from tilewright.mesh.buda.solver import Solver
from tilewright.mesh.buffering import Choice
from tilewright.mesh.legaliser import Models
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator

_WINDOWS_CORES = 40
_REASON = "cnn takes the slowest blocking of the tallest grids that keep their weights in L1"


def _choose(op: Operator, models: Models) -> OpModel:
    models = preferring(models, lambda model: op.kind != "windows" or model.cores <= _WINDOWS_CORES)
    return max(models, key=lambda model: (model.preloads_weights(op), model.grid[0], model.kernel_cycles))


def cnn(balancer: Balancer, whole: Solver) -> Iterator[Choice]:
    solver = whole.over(balancer.operators)
    chosen = dict(solver.picks(balancer.operators, _choose))

    def place(run: Sequence[Operator], nops: Nops) -> Choice:
        return closed(balancer, fill(balancer.placer, ((op, chosen[op]) for op in run), nops), solver.cuts, _REASON)

    return balancer.greedily(lambda start: with_nops(balancer, start, place))

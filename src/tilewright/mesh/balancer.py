"""What every policy works with: the operators in order, their legal models, and the means to place them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from math import inf

from tilewright.hardware.tensix import Tensix
from tilewright.mesh.arranger import Arranger
from tilewright.mesh.buffering import Choice
from tilewright.mesh.epoch import Epoch, build_epoch
from tilewright.mesh.legaliser import Lister, Models, legalise
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator
from tilewright.mesh.options import Options
from tilewright.mesh.placer import Placer


def _frontier(models: Models) -> list[OpModel]:
    """Those that are faster than all before them."""
    frontier = [models[0]]
    for model in models:
        if model.cycles < frontier[-1].cycles:
            frontier.append(model)
    return frontier


class Balancer:
    def __init__(self, operators: Sequence[Operator], machine: Tensix, options: Options, lister: Lister) -> None:
        self.operators, self.machine, self.options = operators, machine, options
        self.placer, self.cores = Placer(machine, options), machine.grid[0] * machine.grid[1]
        self.legal = legalise(operators, lister, self.placer, options)
        self.arranger = Arranger(self.placer, options)
        self._frontiers = {op: _frontier(models) for op, models in self.legal.items()}
        self._times = {op: {model.cycles for model in models} for op, models in self.legal.items()}

    def run_from(self, start: int) -> Sequence[Operator]:
        """The operators that might share an epoch with the one at `start`."""
        run = self.operators[start : start + self.cores]
        breaks = (index for index, op in enumerate(run) if index and self.options.epoch_break.get(op.name))
        return run[: next(breaks, None)]

    def smallest(self, op: Operator, target: float) -> OpModel | None:
        return next((model for model in self._frontiers[op] if model.cycles <= target), None)

    def targets(self, ops: Sequence[Operator]) -> list[float]:
        """The times for one input at which the operators' cores add up to no more than the chip's, from the least."""

        def fits(target: float) -> bool:
            return sum(model.cores if (model := self.smallest(op, target)) else inf for op in ops) <= self.cores

        times = sorted(set[float]().union(*(self._times[op] for op in ops)))
        return times[bisect_left(times, True, key=fits) :]

    def estimate(self, choice: Choice) -> Epoch:
        """Before it is arranged, and so without its links."""
        return build_epoch(choice, self.machine, self.options.microbatch)

    def greedily(self, epoch_from: Callable[[int], Choice]) -> Iterator[Choice]:
        """Each epoch starts where the last ended, and is never reconsidered."""
        start = 0
        while start < len(self.operators):
            yield (choice := epoch_from(start))
            start += sum(op.kind != "nop" for op in choice.seats)

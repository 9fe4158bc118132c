"""What every policy works with."""

from collections.abc import Callable, Iterator, Sequence

from tilewright.backends.tensix.mesh.legaliser import legalise
from tilewright.backends.tensix.mesh.operators import Operator
from tilewright.backends.tensix.mesh.options import Options
from tilewright.backends.tensix.mesh.placer import Placer, Seats
from tilewright.errors import PlanError
from tilewright.hardware.tensix import Tensix

Choice = tuple[Seats, str]  # an epoch's operators, and why they have those grids


class Balancer:
    def __init__(self, operators: Sequence[Operator], machine: Tensix, options: Options) -> None:
        self.operators, self.machine, self.options = operators, machine, options
        self.placer, self.cores = Placer(machine, options), machine.grid[0] * machine.grid[1]
        self.legal = legalise(operators, machine, options)
        for op in filter(self.placer.is_pinned, operators):
            smallest = self.legal[op][0]
            self.legal[op] = [model for model in self.legal[op] if self.placer.spots(op, model)]
            if not self.legal[op]:
                (rows, columns), (height, width) = smallest.grid, machine.grid
                raise PlanError(
                    f"{op.name} does not fit there, or that way round, on {height}x{width} cores; upright, its grid "
                    f"{rows}x{columns} can have positions from 0,0 to {height - rows},{width - columns}"
                )

    def run_from(self, start: int) -> Sequence[Operator]:
        """The operators that might share an epoch with the one at `start`."""
        run = self.operators[start : start + self.cores]
        breaks = (index for index, op in enumerate(run) if index and self.options.epoch_break.get(op.name))
        return run[: next(breaks, None)]

    def greedily(self, epoch_from: Callable[[int], Choice]) -> Iterator[Choice]:
        start = 0
        while start < len(self.operators):
            yield (choice := epoch_from(start))
            start += len(choice[0])

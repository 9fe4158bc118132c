"""What a schedule for a simulated machine adds to any other, and what running it tells."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from tilewright.errors import PlanError
from tilewright.hardware.machine import Machine
from tilewright.ops.contraction import Epilogue
from tilewright.ops.op import outputs_of
from tilewright.ops.tensor import Tensor
from tilewright.planning.schedule import C, Kernel, M, P, Schedule
from tilewright.runtime.arrays import array_at
from tilewright.scalar.activations import ACTIVATIONS
from tilewright.tile.trace import Trace


@dataclass(frozen=True)
class Timing:
    """Simulated time. `busy` is the share of it for which the busiest unit of each kind worked."""

    seconds: float
    busy: Mapping[str, float]
    trace: Trace | None = None


class SimulatedSchedule(Schedule[P, M, C]):
    @property
    @abstractmethod
    def tolerance(self) -> float:
        """The relative error against float64 that its number formats allow."""

    @property
    def capacities(self) -> Mapping[str, int]:
        """The bytes of each memory in `parts`, where the tiles have all of it to themselves."""
        return {}

    @abstractmethod
    def check_simulable(self, with_data: bool) -> None:
        """Raises InputError, with the limit, if simulating would take too long."""

    @abstractmethod
    def simulate(
        self, arrays: Sequence[NDArray[Any]] | None, scalars: Sequence[float] = (), trace: Trace | None = None
    ) -> Timing:
        """`arrays` are the problem's tensors, of which the output is written. Without them it only keeps time."""

    def build(self, device: int) -> Kernel:
        """Simulates on operands in host memory."""
        self.check_simulable(with_data=True)

        def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int, /) -> None:
            if any(tensor.size for tensor in outputs_of(self.problem)):
                self.simulate(list(map(array_at, addresses, self.problem.tensors)), scalars)

        return run


@lru_cache(64)
def activation_of(epilogue: Epilogue) -> str | None:
    """These machines have an instruction for each part of `Epilogue.standard`, and compute no other expression."""
    for name in (None, *ACTIVATIONS):
        if epilogue == Epilogue.standard(epilogue.tensors, name, bool(epilogue.scalars)):
            return name
    raise PlanError("only alpha, a bias, a residual and an activation, in that order, are fused on this machine")


def plain_copy(weights: Tensor, groups: int, machine: Machine, device: int) -> tuple[Tensor, int, Kernel]:
    """Stands for `prepack`: a simulated machine is loaded afresh for every call, and that is not timed."""
    packed = Tensor.dense(weights.dtype, weights.shape)

    def copy(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int, /) -> None:
        if weights.size:
            array_at(addresses[1], packed)[...] = array_at(addresses[0], weights)

    return packed, len(packed.span), copy

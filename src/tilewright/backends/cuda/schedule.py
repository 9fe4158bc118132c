"""What every GPU schedule shares: its operands' copies come first, then one kernel."""

from abc import abstractmethod
from dataclasses import dataclass

from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.operands import Operand
from tilewright.backends.cuda.product import Product
from tilewright.hardware.calibration import hopper_costs
from tilewright.hardware.machine import Gpu
from tilewright.tiling.problem import Problem
from tilewright.tiling.schedule import Price, Schedule


@dataclass(frozen=True)
class GpuSchedule(Schedule[Problem, Gpu, GpuChoices]):
    @property
    def product(self) -> Product | None:
        """None for a kernel that reads any operand where it lies."""
        return None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.product.a, self.product.b) if self.product else ()

    @property
    @abstractmethod
    def summary(self) -> str:
        """The main launch, in words."""

    @abstractmethod
    def launch(self) -> Launch: ...

    def launches(self) -> list[Launch]:
        if not self.problem.out.size:
            return []
        copies = [launch for operand in self.operands for launch in operand.launches(self.choices.dependent_launch)]
        return [*copies, self.launch()]

    @property
    def steps(self) -> list[str]:
        return [*(str(operand.copy) for operand in self.operands if operand.copy), self.summary]

    @property
    def workspace_bytes(self) -> int:
        return max((operand.workspace_end for operand in self.operands), default=0)

    def with_copies(self, seconds: float, limits: dict[str, float]) -> Price:
        copies = sum(operand.copy.seconds(self.machine) for operand in self.operands if operand.copy)
        return Price(seconds + copies, limits | {"copies": copies} if copies else limits)

    def priced(self, limits: dict[str, float], overlap: float) -> Price:
        """Limits overlap the better the higher `overlap` is: 1 adds their times, infinity takes the longest."""
        launch = hopper_costs().launch / self.machine.clock_hz  # the one GPU on which it was measured
        overlapped = sum(seconds**overlap for seconds in limits.values()) ** (1 / overlap)
        return self.with_copies(overlapped + launch, limits | {"launch": launch})

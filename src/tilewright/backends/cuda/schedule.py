"""What every GPU schedule shares: its operands' copies come first, then one kernel."""

from abc import abstractmethod
from dataclasses import dataclass

from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.operands import Operand
from tilewright.hardware.machine import Gpu
from tilewright.tiling.problem import Matmul
from tilewright.tiling.schedule import Schedule


@dataclass(frozen=True)
class GpuSchedule(Schedule[Matmul, Gpu, GpuChoices]):
    @property
    @abstractmethod
    def operands(self) -> tuple[Operand, Operand]: ...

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
        return max(operand.workspace_end for operand in self.operands)

    @property
    def copy_seconds(self) -> float:
        return sum(operand.copy.seconds(self.machine) for operand in self.operands if operand.copy)

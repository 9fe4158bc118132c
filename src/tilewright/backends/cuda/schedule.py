"""What every GPU schedule shares: its operands' copies come first, then one kernel."""

from abc import abstractmethod
from dataclasses import dataclass

from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.launch import Launch, launch_seconds
from tilewright.backends.cuda.operands import Operand
from tilewright.backends.cuda.product import Product
from tilewright.dtypes import DType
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
    def output_tile(self) -> tuple[int, int]:
        c = self.choices
        return (c.block_n, c.block_m) if c.swap else (c.block_m, c.block_n)

    @property
    def flops_per_cycle(self) -> float:
        """Of one SM, at best."""
        machine, dtype = self.machine, self.problem.dtype
        if dtype is DType.f64:
            return machine.f64_flops_per_cycle
        if dtype is DType.f32 and self.problem.precision is None:
            return machine.f32_flops_per_cycle
        rate = machine.tensor_flops_per_cycle if self.choices.kernel == "wgmma" else machine.mma_sync_flops_per_cycle
        return rate * 2 / dtype.itemsize

    @property
    def peak_flops(self) -> float:
        return self.flops_per_cycle * self.machine.sms * self.machine.clock_hz

    @property
    def workspace_bytes(self) -> int:
        return max((operand.workspace_end for operand in self.operands), default=0)

    def with_copies(self, seconds: float, limits: dict[str, float]) -> Price:
        copies = sum(operand.copy.seconds(self.machine) for operand in self.operands if operand.copy)
        return Price(seconds + copies, limits | {"copies": copies} if copies else limits)

    def priced(self, limits: dict[str, float], overlap: float) -> Price:
        """Limits overlap the better the higher `overlap` is: 1 adds their times, infinity takes the longest."""
        launch = launch_seconds(self.machine)
        overlapped = sum(seconds**overlap for seconds in limits.values()) ** (1 / overlap)
        return self.with_copies(overlapped + launch, limits | {"launch": launch})

"""A contraction on a GPU: its operands' copies come first, then one kernel, then the sum of any split-K shards."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TypeVar

from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.gemm import Gemm
from tilewright.backends.cuda.instructions import is_strict_f32
from tilewright.backends.cuda.launch import Launch, LaunchSchedule, launch_seconds
from tilewright.backends.cuda.operands import GemmOperand
from tilewright.backends.cuda.pricing import longest
from tilewright.backends.cuda.shards import Shards
from tilewright.dtypes import DType
from tilewright.ops.contraction import Contraction
from tilewright.planning.schedule import Price, require
from tilewright.scalar.expr import telling_operations

C = TypeVar("C", bound=GpuChoices, covariant=True)


@dataclass(frozen=True)
class GpuSchedule(LaunchSchedule[Contraction, C]):
    @property
    def product(self) -> Gemm | None:
        """None for a kernel that reads any operand where it lies."""
        return None

    @property
    def operands(self) -> tuple[GemmOperand, ...]:
        return (self.product.a, self.product.b) if self.product else ()

    @property
    def shards(self) -> Shards | None:
        return self.product.shards if self.product else None

    @property
    @abstractmethod
    def summary(self) -> str:
        """The main launch, in words."""

    @abstractmethod
    def launch(self) -> Launch: ...

    def launches(self) -> list[Launch]:
        if not self.problem.out.size:
            return []
        dependent = self.choices.dependent_launch
        copies = [launch for operand in self.operands for launch in operand.launches(dependent)]
        words = [type(self.problem).__name__.lower(), str(self.choices.SELECTED_BY["kernel"]), self.problem.dtype]
        name = "_".join([*words, "x".join(map(str, self.output_tile)), *telling_operations(self.problem.epilogue.expr)])
        return [
            *copies,
            self.launch().named(name),
            *([self.shards.launch(self.machine, dependent)] if self.shards else []),
        ]

    @property
    def steps(self) -> list[str]:
        return [str(step) for step in (*(each.copy for each in self.operands), self.summary, self.shards) if step]

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.choices.block_m, self.choices.block_n

    @property
    def flops_per_cycle(self) -> float:
        """Of one SM, at best."""
        machine, dtype = self.machine, self.problem.dtype
        if dtype is DType.f64:
            return machine.f64_flops_per_cycle
        if is_strict_f32(self.problem):
            return machine.f32_flops_per_cycle
        return machine.mma_sync_flops_per_cycle * 2 / dtype.itemsize

    @property
    def peak_flops(self) -> float:
        return self.flops_per_cycle * self.machine.sms * self.machine.clock_hz

    @property
    def workspace_bytes(self) -> int:
        return self.product.workspace_bytes if self.product else 0

    def check_shared_bytes(self, needed: int) -> None:
        limit = self.machine.shared_bytes
        require(needed <= limit, f"it needs {needed:,} bytes of shared memory, of {limit:,}")

    def from_cycles(self, total: float, limits: dict[str, float]) -> Price:
        hertz = self.machine.clock_hz
        return self._with_other_launches(total / hertz, {name: limit / hertz for name, limit in limits.items()})

    def priced(self, limits: dict[str, float], overlap: float, launches: float = 1) -> Price:
        """Limits overlap the better the higher `overlap` is: 1 adds their times, infinity takes the longest."""
        launch = launches * launch_seconds(self.machine)
        return self._with_other_launches(longest(overlap, *limits.values()) + launch, limits | {"launch": launch})

    @property
    def other_launches(self) -> dict[str, float]:
        """Their seconds."""
        copies = sum(operand.copy.seconds(self.machine) for operand in self.operands if operand.copy)
        times = {"copies": copies, "adding the shards": self.shards.seconds(self.machine) if self.shards else 0}
        return {name: seconds for name, seconds in times.items() if seconds}

    def _with_other_launches(self, seconds: float, limits: dict[str, float]) -> Price:
        others = self.other_launches
        return Price(seconds + sum(others.values()), limits | others)

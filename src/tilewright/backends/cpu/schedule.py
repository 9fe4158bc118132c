"""What the schedules of all CPU kernels share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log2
from typing import Any, TypeVar

from tilewright.backends.cpu.choices import CpuChoices
from tilewright.backends.cpu.launch import LINE_BYTES, WORKSPACE, Job, JobOperand, commands, kernel
from tilewright.dtypes import DType, accumulator
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cpu
from tilewright.ops.contraction import Contraction
from tilewright.ops.op import Op
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import Choices, Command, Facade, Kernel, Price, Schedule, require

P = TypeVar("P", bound=Contraction, covariant=True)
C = TypeVar("C", bound=CpuChoices, covariant=True)
AnyOp = TypeVar("AnyOp", bound=Op, covariant=True)
AnyChoices = TypeVar("AnyChoices", bound=Choices, covariant=True)
FMA_LATENCY = 4  # cycles
OVERHEAD = "calling and waking threads"  # among the limits of a price
_BLOCK_BITS = 62  # kernels add a block to an extent in a signed 64-bit word
_CLAIM_SECONDS = 1.5e-6  # a task that follows another starts with cold prefetchers
_STRAGGLER = 0.16  # of a task, for each doubling of the threads: they start late and run unevenly


def lanes_of(machine: Cpu, dtype: DType) -> int:
    return machine.vector_bytes // accumulator(dtype).itemsize


def factor_dtype(problem: Contraction, machine: Cpu) -> DType:
    """The type in which the blocked kernel reads its operands: bf16 if it can multiply that in pairs."""
    is_paired = machine.bf16_pairs and machine.vector_bytes == 64 and problem.a.dtype is problem.b.dtype is DType.bf16
    return DType.bf16 if is_paired and not problem.b.coding else accumulator(problem.dtype)


def check_pairs(machine: Cpu) -> None:
    require(host_cpu().bf16_pairs, f"{machine.name} has bf16_pairs, which this processor lacks; set it to false")


def core_bandwidth(machine: Cpu, footprint: int, threads: int) -> float:
    """What each thread can draw from the nearest memory that holds `footprint` bytes."""
    if footprint <= machine.l2.nbytes // 2:
        return l2_bytes_per_cycle(machine) * machine.clock_hz
    if footprint <= machine.l3_bytes * 3 // 4:
        return machine.l3_bandwidth
    return min(machine.core_bandwidth, machine.memory_bandwidth / threads)


def l2_bytes_per_cycle(machine: Cpu) -> float:
    return machine.l2.line_bytes * 0.4


def fma_cycles(machine: Cpu, sums: float, loads: int) -> float:
    """One step of an inner loop waits for its FMAs, for their latency, or for its loads from L1."""
    return max(max(sums, loads) * machine.vector_bytes / machine.fma_bytes_per_cycle, FMA_LATENCY)


def shared_among(machine: Cpu, tasks: int, threads: int, limits: dict[str, float]) -> dict[str, float]:
    """The seconds that the busiest thread spends, given those that one thread would."""
    share = (ceil_div(tasks, threads) + _STRAGGLER * log2(threads)) / max(tasks, 1)
    later_tasks = min(max(tasks / threads - 1, 0), 8)
    overhead = machine.call_seconds + (machine.wake_seconds + _CLAIM_SECONDS * later_tasks) * (threads > 1)
    return {name: seconds * share for name, seconds in limits.items()} | {OVERHEAD: overhead}


@dataclass(frozen=True)
class JobSchedule(Schedule[AnyOp, Cpu, AnyChoices]):
    """Any op on the CPU is a few jobs for the thread pool, run in order."""

    @property
    @abstractmethod
    def launches(self) -> Sequence[Job]: ...

    def sources(self) -> dict[str, str]:
        return {f"{launch.name}.ll": launch.source() for launch in self.launches}

    def check_host(self) -> None:
        """A machine file may describe another processor."""

    def build(self, device: int) -> Kernel:
        self.check_host()
        return kernel(self.launches, len(self.problem.tensors))

    def commands(self) -> list[Command]:
        self.check_host()
        return commands(self.launches, len(self.problem.tensors))

    @property
    def steps(self) -> list[str]:
        return [f"{each.step}: {each.tasks} tasks on {each.threads} threads" for each in self.launches]

    @property
    def workspace_bytes(self) -> int:
        operands = (operand for launch in self.launches for operand in launch.operands)
        # Strides do not give the span of panels, but the launch that writes them sees plain memory.
        ends = (at + tensor.ends[1] for tensor, slot, at in operands if slot == WORKSPACE and not tensor.panel)
        # A line to spare at each end: one for alignment, one for a last whole vector.
        return max((end + 2 * LINE_BYTES for end in ends), default=0)

    @cached_property
    def price(self) -> Price:
        limits: dict[str, float] = {}
        for launch in self.launches:
            for name, seconds in launch.limits.items():
                limits[name] = limits.get(name, 0) + seconds
        return Price(sum(limits.values()), limits)


@dataclass(frozen=True)
class CpuSchedule(JobSchedule[P, C]):
    """Of a contraction."""

    def __post_init__(self) -> None:
        threads, cores = self.choices.threads, self.machine.cores
        require(threads <= cores, f"threads={threads} is over the {cores} cores")
        for key in ("mc", "nc", "kc"):
            block = getattr(self.choices, key, 1)
            require(block.bit_length() <= _BLOCK_BITS, f"{key}={block} must be under 2^{_BLOCK_BITS}")

    def require_registers(self, needed: int) -> None:
        c, registers = self.choices, self.machine.vector_registers
        microtile = f"mr={c.mr} × nr={c.nr}" if hasattr(c, "nr") else f"mr={c.mr}"
        require(needed <= registers, f"{microtile} needs {needed} vector registers, of {registers}")

    def check_host(self) -> None:
        if factor_dtype(self.problem, self.machine) is DType.bf16:
            check_pairs(self.machine)

    @cached_property
    def dtype(self) -> DType:
        return accumulator(self.problem.dtype)

    @property
    def factors(self) -> DType:
        """The type of the operands' copies."""
        return self.dtype

    @cached_property
    def lanes(self) -> int:
        return lanes_of(self.machine, self.dtype)

    @cached_property
    def given(self) -> list[JobOperand]:
        return [JobOperand(tensor, slot) for slot, tensor in enumerate(self.problem.tensors)]

    @cached_property
    def bandwidth(self) -> float:
        return core_bandwidth(self.machine, self.problem.least_bytes, self.choices.threads)

    def launch(
        self,
        name: str,
        step: str,
        source: Callable[[], str],
        operands: Sequence[JobOperand],
        sizes: Sequence[int],
        tasks: int,
        limits: dict[str, float],
    ) -> Job:
        """The one that multiplies, and applies the epilogue. `limits` are for one thread alone."""
        threads = self.choices.threads
        shared = shared_among(self.machine, tasks, threads, limits)
        return Job(name, step, source, operands, sizes, tasks, threads, shared, self.problem.epilogue.scalars)

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.choices.mc, getattr(self.choices, "nc", max(self.problem.extents[2], 1))

    @property
    def peak_flops(self) -> float:
        machine = self.machine
        return 2 * machine.fma_bytes_per_cycle / self.factors.itemsize * machine.cores * machine.clock_hz


@dataclass(frozen=True)
class Restated(Facade[AnyOp, Cpu, AnyChoices], JobSchedule[AnyOp, AnyChoices]):
    inner: JobSchedule[Any, Any]

    @property
    def launches(self) -> Sequence[Job]:
        return self.inner.launches

    def check_host(self) -> None:
        self.inner.check_host()

"""A launch as a value, and turning launches into something to call."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.backends.cuda import nvrtc, params
from tilewright.backends.cuda.linking import Form, link
from tilewright.backends.cuda.linking import has_dependent_launch as has_dependent_launch
from tilewright.dtypes import DType
from tilewright.hardware.calibration import small_kernel_costs
from tilewright.hardware.machine import Gpu
from tilewright.ops.tensor import round_up
from tilewright.planning.schedule import C, Command, Kernel, P, Price, Schedule

# What every GPU from compute capability 8.0 on has at least
REGISTERS_PER_LANE = 512  # in each of an SM's four schedulers
_SM_THREADS, _SM_BLOCKS = 1536, 16
_RESERVED_SHARED_BYTES = 1024  # which the driver takes for each block


@dataclass(frozen=True)
class Launch:
    """`header` holds the kernel `entry`, and reads the generated `definitions` and `Params` put before it.

    A kernel that is itself generated is the `body`, which follows the header.
    """

    entry: str
    header: str
    definitions: Sequence[str]
    fields: Mapping[str, params.Field]
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    dependent: bool = True
    name: str = ""
    body: str = ""

    @property
    def source(self) -> str:
        parts = ['#include "types.cuh"', *self.definitions, params.declaration(self.fields)]
        if any(DType.e4m3 in text for text in (*self.definitions, self.body)):
            parts.insert(1, '#include "fp8.cuh"')
        return "\n\n".join([*parts, f'#include "{self.header}"\n']) + self.body

    @property
    def command(self) -> Command:
        kinds, values, slots = zip(*params.words(self.fields), strict=True)
        shape = map(int, (self.threads, self.shared_bytes, self.cluster))
        return Command(
            self.source, Form(self.name or self.entry, kinds, slots, self.dependent, *shape), (self.blocks, values)
        )

    def named(self, name: str) -> "Launch":
        """For profilers, which would otherwise show the header's one entry for all its kernels."""
        return replace(self, name=name, definitions=[*self.definitions, f"#define {self.entry} {name}"])


def launch_seconds(machine: Gpu) -> float:
    """What a launch with no work takes. Hopper is the one GPU on which it was measured."""
    return small_kernel_costs().launch / machine.clock_hz


def streaming_price(machine: Gpu, nbytes: int) -> Price:
    """Of one launch that only waits for memory."""
    limits = {"launch": launch_seconds(machine), "memory": nbytes / machine.memory_bandwidth}
    return Price(sum(limits.values()), limits)


def shared_bytes_each(machine: Gpu, blocks: int) -> int:
    """The most that each of so many blocks can have on one SM."""
    return (machine.shared_bytes + _RESERVED_SHARED_BYTES) // blocks // 128 * 128 - _RESERVED_SHARED_BYTES


def resident_blocks(machine: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    """How many fit on one SM, if each thread has so many registers."""
    warps = 4 * (REGISTERS_PER_LANE // min(round_up(registers, 8), 256))
    most = min(warps * 32, _SM_THREADS) // threads
    counts = range(1, min(most, _SM_BLOCKS) + 1)
    return max((count for count in counts if shared_bytes <= shared_bytes_each(machine, count)), default=1)


def kernel(launches: Sequence[Launch], device: int) -> Kernel:
    commands = [launch.command for launch in launches]
    return link(commands, device)([command.numbers for command in commands])


class LaunchSchedule(Schedule[P, Gpu, C]):
    """Any op on a GPU is a few launches, in order."""

    @abstractmethod
    def launches(self) -> Sequence[Launch]: ...

    def sources(self) -> dict[str, str]:
        files = {f"{step}_{each.entry}.cu": each.source for step, each in enumerate(self.launches(), 1)}
        return files | nvrtc.headers("\n".join(files.values()))

    def build(self, device: int) -> Kernel:
        return kernel(self.launches(), device)

    def commands(self) -> list[Command]:
        return [launch.command for launch in self.launches()]

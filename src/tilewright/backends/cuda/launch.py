"""A launch as a value, and turning launches into something to call."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from tilewright.backends.cuda import nvrtc, params
from tilewright.errors import DeviceError
from tilewright.hardware.calibration import hopper_costs
from tilewright.hardware.machine import Gpu
from tilewright.ops.tensor import round_up
from tilewright.planning.schedule import C, Kernel, P, Schedule
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.driver import check

# What every GPU from compute capability 8.0 on has at least
REGISTERS_PER_LANE = 512  # in each of an SM's four schedulers
_SM_THREADS, _SM_BLOCKS = 1536, 16
_RESERVED_SHARED_BYTES = 1024  # which the driver takes for each block
_REMEMBERED_CALLS = 128


@dataclass(frozen=True)
class Launch:
    """`header` holds the kernel `entry`, and reads the generated `definitions` and `Params` put before it."""

    entry: str
    header: str
    definitions: Sequence[str]
    fields: Mapping[str, params.Field]
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    dependent: bool = True

    @property
    def source(self) -> str:
        parts = ['#include "types.cuh"', *self.definitions, params.declaration(self.fields)]
        return "\n\n".join([*parts, f'#include "{self.header}"\n'])


def launch_seconds(machine: Gpu) -> float:
    """What a launch with no work takes. Hopper is the one GPU on which it was measured."""
    return hopper_costs().launch / machine.clock_hz


def has_dependent_launch(machine: Gpu) -> bool:
    return machine.capability >= 90


def shared_bytes_each(machine: Gpu, blocks: int) -> int:
    """The most that each of so many blocks can have on one SM."""
    return (machine.shared_bytes + _RESERVED_SHARED_BYTES) // blocks // 128 * 128 - _RESERVED_SHARED_BYTES


def resident_blocks(machine: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    """How many fit on one SM, if each thread has so many registers."""
    warps = 4 * (REGISTERS_PER_LANE // min(round_up(registers, 8), 256))
    most = min(warps * 32, _SM_THREADS) // threads
    counts = range(1, min(most, _SM_BLOCKS) + 1)
    return max((count for count in counts if shared_bytes <= shared_bytes_each(machine, count)), default=1)


@cache
def _function(source: str, entry: str, shared_bytes: int, device: int) -> Any:
    if nvrtc.major_version() > driver.version() // 1000:
        raise DeviceError(
            f"NVRTC {nvrtc.major_version()} is newer than the driver's CUDA {driver.version() // 1000}; "
            "uninstall nvidia-cuda-nvrtc and install the extra 'cuda12', or update the driver"
        )
    cubin = nvrtc.cubin(source, driver.detect(device).capability)
    with driver.current(device) as cuda:
        function = check(cuda.cuModuleGetFunction(check(cuda.cuModuleLoadData(cubin)), entry.encode()))
        keys = cuda.CUfunction_attribute
        check(cuda.cuFuncSetAttribute(function, keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes))
    return function


def _config(launch: Launch, stream: int, device: int) -> Any:
    cuda, attributes = driver.api(), []
    if launch.cluster > 1:
        attributes.append(cluster := cuda.CUlaunchAttribute())
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = launch.cluster, 1, 1
    if launch.dependent and has_dependent_launch(driver.detect(device)):
        attributes.append(dependent := cuda.CUlaunchAttribute())
        dependent.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, cuda.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _binder(launch: Launch, device: int) -> Callable[..., tuple[Any, ...]]:
    """Gives the driver's arguments for some addresses and scalars, and then what keeps those alive."""
    function = _function(launch.source, launch.entry, launch.shared_bytes, device)
    encode = params.encoder(launch.fields)
    config = lru_cache(8)(lambda stream: _config(launch, stream, device))

    def bind(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> tuple[Any, ...]:
        pointer = ctypes.c_char_p(encode(addresses, scalars))
        return config(stream), function, ctypes.addressof(pointer), pointer

    return bind


def kernel(launches: Sequence[Launch], device: int) -> Kernel:
    cuda, context = driver.api(), int(driver.context(device))
    start, current_context = cuda.cuLaunchKernelEx, cuda.cuCtxGetCurrent
    binders = [_binder(launch, device) for launch in launches]

    # Allocators hand out the same few addresses again and again.
    @lru_cache(_REMEMBERED_CALLS)
    def bound(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> list[tuple[Any, ...]]:
        return [bind(addresses, scalars, stream) for bind in binders]

    def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> None:
        if int(current_context()[1]) != context:
            with driver.current(device):
                return run(addresses, scalars, stream)
        for config, function, arguments, _ in bound(addresses, scalars, stream):
            check(start(config, function, arguments, 0))
        return None

    return run


class LaunchSchedule(Schedule[P, Gpu, C]):
    """Any op on a GPU is a few launches, in order."""

    @abstractmethod
    def launches(self) -> Sequence[Launch]: ...

    def sources(self) -> dict[str, str]:
        files = {f"{step}_{each.entry}.cu": each.source for step, each in enumerate(self.launches(), 1)}
        return files | nvrtc.headers("\n".join(files.values()))

    def build(self, device: int) -> Kernel:
        return kernel(self.launches(), device)

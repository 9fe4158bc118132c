"""From commands to something to call. It needs none of the planners, so a saved model loads without them."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tilewright.backends.cuda import nvrtc
from tilewright.errors import DeviceError
from tilewright.hardware.machine import Gpu
from tilewright.planning.schedule import Command, Kernel
from tilewright.runtime.cache import find, key_of
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.driver import Recording, check

# Each kind of word in a kernel's parameters, as `struct` spells it
FORMATS = {"int32": "i", "int64": "q", "pointer": "Q", "scalar": "d", "divisor": "12s"}
FORMATS |= {"tensor_map": "128s", "no_tensor_map": "q120x"}
_LARGEST_ALIGNMENT = 64  # so much more covers the struct's own padding
_REMEMBERED_CALLS = 128
PORTABLE_CLUSTER = 8  # blocks


class Form(NamedTuple):
    """A command's numbers are its blocks, and a value for each word."""

    entry: str
    kinds: tuple[str, ...]
    slots: tuple[int, ...]
    dependent: bool
    threads: int = 1
    shared_bytes: int = 0
    cluster: int = 1


def has_dependent_launch(machine: Gpu) -> bool:
    return machine.capability >= 90


@lru_cache(1024)
def _divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return struct.pack("3I", value, (((1 << shift) - value) << 32) // value + 1, shift)


@cache
def _map_options(element: str, row_bytes: int) -> tuple[Any, ...]:
    cuda = driver.api()
    return (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(
            cuda.CUtensorMapSwizzle,
            f"CU_TENSOR_MAP_SWIZZLE_{row_bytes}B" if row_bytes else "CU_TENSOR_MAP_SWIZZLE_NONE",
        ),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@lru_cache(4096)
def tensor_map(description: tuple[Any, ...], address: int) -> bytes:
    """With corners, it is for im2col. Layers share their activations' maps, and sizes share those of the weights."""
    offset, element, extents, strides, span_bytes, row_bytes, (box, steps, *corners) = description
    cuda, (data_type, *options) = driver.api(), _map_options(element, row_bytes)
    short, long = cuda.cuuint32_t, cuda.cuuint64_t
    tensor = data_type, short(len(extents)), address + offset, [*map(long, extents)], [*map(long, strides)]
    if corners:
        answer = cuda.cuTensorMapEncodeIm2col(
            *tensor, *map(list, corners), *map(short, box), [*map(short, steps)], *options
        )
    else:
        answer = cuda.cuTensorMapEncodeTiled(*tensor, [*map(short, box)], [*map(short, steps)], *options)
    words = (ctypes.c_uint64 * 16).from_address(check(answer).getPtr())
    if driver.version() <= 13010 and span_bytes < 128 << 10:
        words[1] &= ~(1 << 21)  # CUTLASS clears this bit for small tensors under these drivers
    return bytes(words)


@cache
def _function(source: str, entry: str, shared_bytes: int, cluster: int, device: int) -> Any:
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
        if cluster > PORTABLE_CLUSTER:
            check(cuda.cuFuncSetAttribute(function, keys.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    return function


@cache
def _attributes(cluster_size: int, dependent: bool, device: int) -> list[Any]:
    cuda, attributes = driver.api(), []
    if cluster_size > 1:
        attributes.append(cluster := cuda.CUlaunchAttribute())
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = cluster_size, 1, 1
    if dependent and has_dependent_launch(driver.detect(device)):
        attributes.append(serial := cuda.CUlaunchAttribute())
        serial.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        serial.value.programmaticStreamSerializationAllowed = 1
    return attributes


@lru_cache(4096)
def _config(blocks: int, shape: tuple[Any, ...], stream: int, device: int) -> Any:
    cuda, (dependent, threads, shared_bytes, cluster) = driver.api(), shape
    config, attributes = cuda.CUlaunchConfig(), _attributes(cluster, dependent, device)
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cuda.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Linked:
    """Its parameters are filled in two steps: for the sizes, and then for each set of addresses."""

    def __init__(self, command: Command, device: int) -> None:
        form, self.device = Form(*command.form), device
        self.function = _function(command.source, form.entry, form.shared_bytes, form.cluster, device)
        self.shape = form.dependent, form.threads, form.shared_bytes, form.cluster
        self.pack = struct.Struct(f"={''.join(FORMATS[kind] for kind in form.kinds)}{_LARGEST_ALIGNMENT}x").pack
        self.divisors, self.pointers, self.scalars, self.maps = (
            [(position, form.slots[position]) for position, own in enumerate(form.kinds) if own == kind]
            for kind in ("divisor", "pointer", "scalar", "tensor_map")
        )

    def sized(self, blocks: int, values: Sequence[Any]) -> tuple["_Linked", int, list[Any]]:
        words = list(values)
        for position, _ in self.divisors:
            words[position] = _divisor(words[position])
        return self, blocks, words

    def arguments(
        self, blocks: int, sized: list[Any], addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int
    ) -> tuple[Any, ...]:
        """The driver's, and then what keeps those alive."""
        words = sized.copy()
        for position, slot in self.pointers:
            words[position] += addresses[slot]
        for position, slot in self.scalars:
            words[position] = scalars[slot]
        for position, slot in self.maps:
            words[position] = tensor_map(words[position], addresses[slot])
        pointer = ctypes.c_char_p(self.pack(*words))
        return _config(blocks, self.shape, stream, self.device), self.function, ctypes.addressof(pointer), pointer


def link(commands: Sequence[Command], device: int) -> Callable[[Sequence[Any]], Kernel]:
    """What makes a kernel from a value for each command's `numbers`."""
    cuda, context = driver.api(), int(driver.context(device))
    start, current_context = cuda.cuLaunchKernelEx, cuda.cuCtxGetCurrent
    linked = [_Linked(command, device) for command in commands]

    def bind(numbers: Sequence[Any]) -> Kernel:
        launches = [each.sized(*own) for each, own in zip(linked, numbers, strict=True)]
        known: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}  # allocators hand out the same few addresses

        def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> None:
            if int(current_context()[1]) != context:
                with driver.current(device):
                    return run(addresses, scalars, stream)
            if (calls := known.get(call := (addresses, scalars, stream))) is None:
                if len(known) >= _REMEMBERED_CALLS:
                    known.clear()
                calls = known[call] = [each.arguments(blocks, words, *call) for each, blocks, words in launches]
            if type(stream) is Recording:
                return stream.launches.extend(calls)
            for config, function, arguments, _ in calls:
                check(start(config, function, arguments, 0))
            return None

        return run

    return bind


def is_compiled(machine: Gpu, source: str) -> bool:
    return find(source, nvrtc.target(source, machine.capability)) is not None


def compile_all(sources: Sequence[str], machine: Gpu, advance: Callable[[int], object]) -> dict[str, bytes]:
    """The binaries by their keys in the cache. NVRTC compiles on all cores, and needs no GPU."""
    binaries, capability = {}, machine.capability
    with ThreadPoolExecutor() as threads:
        for source, cubin in zip(sources, threads.map(nvrtc.cubin, sources, [capability] * len(sources)), strict=True):
            binaries[key_of(source, nvrtc.target(source, capability))] = cubin
            advance(1)
    return binaries

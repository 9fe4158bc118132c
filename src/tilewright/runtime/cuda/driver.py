"""The CUDA driver: loading it, checking its answers, and finding out what it drives."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from tilewright.errors import DeviceError
from tilewright.hardware.catalog import load_machine, machine_names
from tilewright.hardware.machine import Gpu

_REACHABLE = 0.9  # of the memory bus's peak, as on the GPUs of the catalogue
INSTALL_HINT = "install the extra with `pip install '.[cuda]'`, or '.[cuda12]' for a CUDA 12 driver"


class Recording(int):
    """A stream's handle, for which kernels only list their launches."""

    def __init__(self, stream: int) -> None:
        self.launches: list[tuple[Any, ...]] = []


def bindings(name: str) -> Any:
    try:
        return import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise DeviceError(f"NVIDIA GPUs need cuda-bindings and NVRTC; {INSTALL_HINT}") from None


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status."""
    if result[0]:
        raise DeviceError(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def api() -> Any:
    cuda = bindings("driver")
    try:
        check(cuda.cuInit(0))
    except (RuntimeError, DeviceError):  # the bindings raise when there is no driver at all
        raise DeviceError(
            "found no NVIDIA driver with a usable GPU; use machine 'cpu', or plan for a named GPU such as 'h100'"
        ) from None
    return cuda


def is_available() -> bool:
    try:
        api()
    except DeviceError:
        return False
    return True


@cache
def version() -> int:
    """13000 for CUDA 13.0."""
    return int(check(api().cuDriverGetVersion()))


@cache
def context(device: int) -> Any:
    """The primary context, which PyTorch and CuPy use too."""
    return check(api().cuDevicePrimaryCtxRetain(check(api().cuDeviceGet(device))))


@contextmanager
def current(device: int) -> Iterator[Any]:
    """Makes `device` current for this thread, and then puts back what was."""
    cuda = api()
    check(cuda.cuCtxPushCurrent(context(device)))
    try:
        yield cuda
    finally:
        cuda.cuCtxPopCurrent()


@cache
def detect(device: int) -> Gpu:
    """The device's own sizes. Its rates are the catalogue's or, for another model, those of its clocks and its bus."""
    cuda = api()
    handle = check(cuda.cuDeviceGet(device))

    def attribute(name: str) -> int:
        key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cuda.cuDeviceGetAttribute(key, handle)))

    name = check(cuda.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    gpus = [machine for machine in map(load_machine, machine_names()) if isinstance(machine, Gpu)]
    words = re.findall(r"[a-z\d]+", name.lower())  # whole ones, for an L40S is no L4
    nearest = min(gpus, key=lambda gpu: (abs(gpu.capability - capability), gpu.name not in words))
    sms = attribute("MULTIPROCESSOR_COUNT")
    own = replace(
        nearest,
        name=name,
        capability=capability,
        sms=sms,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        resident_clusters=tuple(max(1, count * sms // nearest.sms) for count in nearest.resident_clusters),
    )
    if nearest.name in words:
        return own
    clock_hz = attribute("CLOCK_RATE") * 1e3 or nearest.clock_hz
    peak_bandwidth = 2 * attribute("MEMORY_CLOCK_RATE") * 1e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    # Only a model that we know is trusted with fast fp64: some cut-down ones share a capability with it.
    slow_f64 = max(1, nearest.f32_flops_per_cycle // max(2, attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO")))
    return replace(
        own,
        clock_hz=clock_hz,
        memory_bandwidth=_REACHABLE * peak_bandwidth or nearest.memory_bandwidth,
        l2_bandwidth=nearest.l2_bandwidth * sms * clock_hz / (nearest.sms * nearest.clock_hz),
        f64_flops_per_cycle=slow_f64,
    )

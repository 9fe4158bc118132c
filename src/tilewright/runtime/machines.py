"""From a `machine` argument and the operands' device to a machine and its back end."""

import os
import warnings
from importlib import import_module
from typing import TypeAlias, cast

from tilewright.errors import Error, InputError
from tilewright.hardware import system
from tilewright.hardware.catalog import load_machine
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import OLDEST_CAPABILITY, AmdGpu, Gpu, Machine
from tilewright.planning.backend import Backend, Linker
from tilewright.runtime.arrays import HOST, Device

MachineName: TypeAlias = str | os.PathLike[str] | None


def backend_of(machine: Machine) -> Backend:
    """Back ends are imported on first use: their compilers are slow to load."""
    if isinstance(machine, AmdGpu):
        raise InputError(f"machine {machine.name!r} has padding advice only; use `tilewright pad` or advise_padding")
    with system.importing:
        return cast(Backend, import_module(f"tilewright.backends.{machine.kind}.backend"))


def linker_of(machine: Machine) -> Linker:
    with system.importing:
        return cast(Linker, import_module(f"tilewright.backends.{machine.kind}.linking"))


def best_device() -> Device:
    with system.importing:
        from tilewright.runtime.cuda import driver

        if not driver.is_available():
            return HOST
    if (gpu := driver.detect(0)).capability < OLDEST_CAPABILITY:
        warnings.warn(
            f"using the CPU: the {gpu.name} has compute capability {gpu.capability / 10}, "
            f"and our kernels need {OLDEST_CAPABILITY / 10}",
            stacklevel=1,
        )
        return HOST
    return Device("cuda")


def device_of(machine: Machine) -> Device:
    """Where the operands of a run on `machine` lie. Simulated machines read them from the host."""
    return Device("cuda") if isinstance(machine, Gpu) else HOST


def find_machine(name: MachineName | Machine, device: Device | None = None) -> Machine:
    """With no name, the machine is that of `device`, or else the best one present."""
    if isinstance(name, Machine):
        return name
    if name is None:
        device = device or best_device()
        if device.kind not in ("cpu", "cuda"):
            raise InputError(f"operands on {device} cannot be run; move them to the CPU or an NVIDIA GPU")
        name = device.kind
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"machine={name!r} must be a name such as 'cpu' or 'h100', or the path of a .toml file")
    if str(name).strip().lower() == "cpu":
        return host_cpu()
    if str(name).strip().lower() == "cuda":
        from tilewright.runtime.cuda import driver

        return driver.detect(device.number if device else 0)
    return load_machine(name)


def is_present(machine: Machine) -> bool:
    try:
        check_runs_on(machine, device_of(machine))
    except Error:
        return False
    return True


def check_runs_on(machine: Machine, device: Device) -> None:
    if device_of(machine).kind != device.kind:
        raise InputError(
            f"machine {machine.name!r} does not match operands on {device}; "
            f"move them to {device_of(machine)}, or leave machine and plan out"
        )
    if isinstance(machine, Gpu):
        present = cast(Gpu, find_machine(None, device))
        if machine.capability != present.capability:
            raise InputError(f"machine {machine.name!r} is not like the {present.name} at {device}; use 'cuda'")

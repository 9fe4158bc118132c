"""Advice on row padding, and arrays that follow it."""

import re
import sys
from collections.abc import Mapping
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.dtypes import DType, parse_dtype
from tilewright.errors import DeviceError, InputError
from tilewright.frontends.workload import parse_workload, product_parts
from tilewright.hardware.catalog import load_machine, machine_names
from tilewright.hardware.machine import AmdGpu, Machine
from tilewright.ops.matmul import Matmul
from tilewright.planning.padding import OperandPadding, ProductSizes, pad_operands, preferred_pitch
from tilewright.report.padding import explain_padding
from tilewright.runtime.arrays import aligned_bytes, library_of
from tilewright.runtime.machines import MachineName, find_machine

_FIRST_ROW_ALIGNMENT = 128  # the longest cache line; PyTorch and CuPy align their own allocations
_ONE_BYTE = re.compile(r"(?:s?i|u|int|uint)8|(?:b?f|fp|float)8(?:_?e[45]m[23]\w*)?|e[45]m[23]\w*")


class PaddingAdvice:
    """What `advise_padding` returns."""

    def __init__(self, problem: Matmul | ProductSizes, machine: Machine) -> None:
        self._problem, self._machine = problem, machine
        if isinstance(problem, Matmul):
            itemsizes = problem.a.dtype.itemsize, problem.b.dtype.itemsize
            problem = ProductSizes(str(problem), *problem.extents[1:], itemsizes)
        self._sizes = problem
        self._operands: Mapping[str, OperandPadding] = pad_operands(problem, machine)

    @property
    def pad_bytes(self) -> dict[str, int]:
        """The bytes to add to each row of `a` and of `b`: zero where padding is declined."""
        return {name: operand.pitch.pad_bytes for name, operand in self._operands.items()}

    def explain(self) -> str:
        """The pitches, the cache sets that they use, what padding costs, and the reasons."""
        return explain_padding(self._sizes, self._machine, self._operands)

    def __repr__(self) -> str:
        return f"<PaddingAdvice for {self._sizes.title} on {self._machine.name}: {self.pad_bytes}>"


def _product_of_bytes(workload: str, dtype: Any) -> ProductSizes | None:
    """One with an fp8 or int8 operand, for which advice needs no kernel."""
    if not (parts := product_parts(workload)):
        return None
    given = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    (m, n, k), names = parts[0], parts[1][:2] or (given, given)
    if not any(map(_ONE_BYTE.fullmatch, names)):
        return None
    a, b = (1 if _ONE_BYTE.fullmatch(name) else parse_dtype(name).itemsize for name in names)
    return ProductSizes(f"matmul {m}x{n}x{k}, {' × '.join(names)}", m, n, k, (a, b))


def advise_padding(workload: str, *, machine: MachineName = None, dtype: Any = None) -> PaddingAdvice:
    """Says whether the rows of a matmul's operands should be padded on `machine`, which need not be present."""
    if not isinstance(workload, str):
        raise InputError(f"workload={workload!r} must be a string, such as '2048x1280x5120_f16xf16xf32'")
    target = find_machine(machine)
    problem = _product_of_bytes(workload, dtype) or parse_workload(workload, target, dtype).lower().problem
    if not isinstance(problem, Matmul | ProductSizes):
        raise InputError(f"padding advice is for matmul, not {workload!r}; write MxNxK, such as 2048x1280x5120")
    return PaddingAdvice(problem, target)


def pad_rows(array: Any, pad_bytes: int | None = None, *, machine: MachineName = None) -> Any:
    """Copies a NumPy, PyTorch or CuPy array onto a row pitch that is `pad_bytes` more than a row.

    The result has the same values, shape, type and device. A transposed matrix stays transposed, and has its columns
    padded. Without `pad_bytes`, the pitch is the one that `machine` wants, or else the array's own device.

    Given a PyTorch module, it moves the weight matrices in place, keeps tied ones tied, and returns the module.
    """
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.nn.Module):
        return _pad_module(array, pad_bytes, machine)
    return _padded(array, pad_bytes, machine, always_copy=True)


def _pad_module(module: Any, pad_bytes: int | None, machine: MachineName) -> Any:
    from tilewright.frontends.pytorch.padding import repitch_weights

    if pad_bytes is not None:  # before any weight has moved
        _check_pad_bytes(pad_bytes, max((weight.itemsize for weight in module.parameters()), default=1))
    repitch_weights(module, lambda weight: _padded(weight, pad_bytes, machine, always_copy=False))
    return module


def _check_pad_bytes(pad_bytes: object, itemsize: int) -> None:
    if not isinstance(pad_bytes, Integral) or not 0 <= int(pad_bytes) < 2**31 or not itemsize or pad_bytes % itemsize:
        raise InputError(
            f"pad_bytes={pad_bytes!r} must be whole {itemsize}-byte elements, under 2 GiB, such as {32 * itemsize}"
        )


def _padded(array: Any, pad_bytes: int | None, machine: MachineName, always_copy: bool) -> Any:
    library = library_of(type(array))
    if array.ndim == 0:
        raise InputError("array has no axes, so no rows to pad; pass a matrix")
    array, _, (_, shape, strides, _, device, _) = library.inspect(array)
    if len(shape) > 1 and min(shape[-2:]) > 1 and 0 < abs(strides[-2]) < abs(strides[-1]):
        return _padded(array.swapaxes(-1, -2), pad_bytes, machine, always_copy).swapaxes(-1, -2)
    itemsize, row = array.itemsize, shape[-1]
    if pad_bytes is None:
        where = library.device(device)
        target = _amd_machine(device) if where.kind == "rocm" and machine is None else find_machine(machine, where)
        pad_bytes = preferred_pitch(target, DType.u8, row * itemsize).pad_bytes
    _check_pad_bytes(pad_bytes, itemsize)
    pitch = row + int(pad_bytes) // itemsize
    if not always_copy and (shape[0] == 1 or strides == (pitch, 1)):
        return array
    try:
        padded = _zeros(array, (*shape[:-1], pitch))[..., :row]
    except (MemoryError, RuntimeError) as error:  # the second is PyTorch's
        nbytes = prod(shape[:-1]) * pitch * itemsize
        raise DeviceError(f"out of memory on {library.device(device)}: {nbytes:,} bytes of padded rows") from error
    padded[...] = array
    return padded


def _zeros(like: Any, shape: tuple[int, ...]) -> Any:
    if hasattr(like, "new_zeros"):
        return like.new_zeros(shape)
    if not isinstance(like, np.ndarray):
        with like.device:
            return sys.modules["cupy"].zeros(shape, like.dtype)
    if like.dtype.hasobject:
        raise InputError("array holds Python objects; convert it to a number type, such as float32")
    memory = aligned_bytes(prod(shape) * like.itemsize, _FIRST_ROW_ALIGNMENT)
    memory[:] = 0
    return memory.view(like.dtype).reshape(shape)


def _amd_machine(device: Any) -> Machine:
    architecture = sys.modules["torch"].cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    for machine in map(load_machine, machine_names()):
        if isinstance(machine, AmdGpu) and machine.architecture == architecture:
            return machine
    raise InputError(f"there is no machine file for {architecture}; give pad_bytes=128, or machine='mi300x'")

"""Matmul on ttnn tensors, which lie tile by tile on a Tenstorrent card and so have no strides to read."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from msgspec.structs import asdict

from tilewright.backends.tensix import backend
from tilewright.backends.tensix.formats import FORMATS, TILE
from tilewright.backends.tensix.group.program import GroupProgram
from tilewright.backends.tensix.group.team import SIDES
from tilewright.backends.tensix.launch import TTNN_DTYPES, TtnnLaunch, machine_of
from tilewright.backends.tensix.schedule import TensixSchedule
from tilewright.dtypes import DType
from tilewright.errors import InputError, PlanError, unknown
from tilewright.hardware.tensix import Tensix
from tilewright.ops.contraction import Epilogue
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor
from tilewright.planning.search import Decision, search
from tilewright.runtime.log import CHOICES, log
from tilewright.runtime.machines import MachineName, find_machine


def ttnn_matmul(
    a: Any,
    b: Any,
    out: Any,
    addends: Mapping[str, Any],
    scalars: tuple[float, ...],
    activation: str | None,
    out_dtype: Any,
    precision: str | None,
    machine: MachineName,
    plan: Decision | None,
) -> Any:
    ttnn = sys.modules["ttnn"]
    for name, tensor in {"a": a, "b": b, "out": a if out is None else out}.items():
        _check(name, tensor, a)
        if len(tensor.shape) < 2 or 0 in list(tensor.shape):
            raise InputError(f"{name} has shape {tuple(tensor.shape)}; it needs at least two axes, and none empty")
    (*rows, depth), (*batch, b_depth, columns) = a.shape, b.shape
    if depth != b_depth or prod(batch) != 1:
        raise InputError(f"b of shape {tuple(b.shape)} must be one matrix, with as many rows as a's {depth} columns")
    shape = [*[1] * (len(batch) + 1 - len(rows)), *rows, columns]
    if out is not None and (
        list(out.shape) != shape or out.buffer_address() in (a.buffer_address(), b.buffer_address())
    ):
        raise InputError(f"out of shape {tuple(out.shape)} must have shape {tuple(shape)}, and be neither a nor b")
    natural = out.dtype if out is not None else a.dtype if a.dtype == b.dtype else _widest(a.dtype, b.dtype)
    formats = tuple(map(_format, (a.dtype, b.dtype, natural if out_dtype is None else out_dtype)))
    if out is not None and formats[2] != _format(out.dtype):
        raise InputError(f"out is {_format(out.dtype)} but out_dtype is {formats[2]}; leave out_dtype out")

    device, sizes = a.device(), (prod(list(a.padded_shape)[:-1]), columns, depth)
    added = tuple(_addend(name, tensor, a, shape, sizes[0]) for name, tensor in addends.items())
    epilogue = Epilogue.standard(added, activation, bool(scalars))
    group = _group(_machine(device, machine), sizes, formats, epilogue, precision, plan)
    if out is None:
        dtype = getattr(ttnn, TTNN_DTYPES[formats[2]])
        out = ttnn.allocate_tensor_on_device(
            ttnn.Shape(shape), dtype, ttnn.TILE_LAYOUT, device, ttnn.DRAM_MEMORY_CONFIG
        )
    TtnnLaunch(group, device)(a, b, out, *addends.values(), alpha=scalars[0] if scalars else 1)
    return out


def _check(name: str, tensor: Any, first: Any) -> None:
    ttnn = sys.modules["ttnn"]
    if not isinstance(tensor, ttnn.Tensor) or tensor.device() is None or tensor.device().id() != first.device().id():
        raise InputError(f"{name} must be a ttnn tensor on the same device as the others; use ttnn.to_device")
    if tensor.layout != ttnn.TILE_LAYOUT or list(tensor.tile.tile_shape) != [TILE, TILE]:
        raise InputError(f"{name} must be in tiles of {TILE} × {TILE}; use ttnn.to_layout({name}, ttnn.TILE_LAYOUT)")
    if tensor.is_sharded() or tensor.memory_config().buffer_type != ttnn.BufferType.DRAM:
        raise InputError(f"{name} must be interleaved in DRAM; use ttnn.to_memory_config with DRAM_MEMORY_CONFIG")


def _addend(name: str, tensor: Any, first: Any, shape: list[int], rows: int) -> Tensor:
    """As it is added to a result of `shape`, which has `rows` when its matrices are padded and stacked."""
    _check(name, tensor, first)
    own, dtype = [1] * (len(shape) - len(tensor.shape)) + list(tensor.shape), FORMATS[_format(tensor.dtype)].dtype
    is_row = own == [1] * (len(shape) - 1) + shape[-1:]
    if dtype is None or not (is_row or own == shape):
        raise InputError(
            f"{name} is {_format(tensor.dtype)} of shape {tuple(tensor.shape)}; it must be bf16 or fp32, and one row "
            f"of {shape[-1]} or of the result's shape {tuple(shape)}"
        )
    return Tensor(dtype, (1, 1, rows, shape[-1]), (0, 0, 0 if is_row else shape[-1], 1))


def _format(dtype: Any) -> str:
    for name, theirs in TTNN_DTYPES.items():
        if dtype in (name, theirs) if isinstance(dtype, str) else dtype == getattr(sys.modules["ttnn"], theirs):
            return name
    raise unknown("dtype", dtype, TTNN_DTYPES.values())


def _widest(*dtypes: Any) -> Any:
    return max(dtypes, key=lambda dtype: FORMATS[_format(dtype)].precision)


def _machine(device: Any, name: MachineName) -> Tensix:
    present = machine_of(device)
    named = present if name is None else find_machine(name)
    if not isinstance(named, Tensix) or named.architecture != present.architecture:
        raise InputError(f"machine {named.name!r} is not like the {present.architecture} that holds a; leave it out")
    return present


@lru_cache(256)
def _group(
    machine: Tensix,
    sizes: tuple[int, int, int],
    formats: tuple[str, ...],
    epilogue: Epilogue,
    precision: str | None,
    plan: Decision | None,
) -> GroupProgram:
    """The tensors fix their own places and formats. A plan pins the other choices."""
    m, n, k = sizes
    a, b, out = (
        Tensor.dense(FORMATS[format].dtype or DType.bf16, (1, 1, *shape))
        for format, shape in zip(formats, ((m, k), (n, k), (m, n)), strict=True)
    )
    problem, pinned = Matmul(a, b, out, epilogue, precision), {}
    if plan is not None:
        own = plan.schedule
        if not isinstance(own, TensixSchedule) or own.problem.extents[2:] != (n, k):
            raise PlanError(f"plan must be a Tenstorrent plan for {problem}; only m may differ")
        if own.choices.mode == "independent":
            raise PlanError("mode='independent' writes an output for each core, and a call has one; use 'split'")
        pinned = asdict(own.choices)
    for side, format in zip(SIDES, formats, strict=True):
        pinned |= {side: "interleaved", f"{side}_format": format}
    schedule = search(backend, problem, machine, pinned).schedule
    log(CHOICES, f"{problem} on {machine.name}: {schedule.choices}")
    assert isinstance(schedule, TensixSchedule)
    # ttnn leaves the padding of a tile undefined, and along k it would be summed.
    return GroupProgram(replace(schedule.blocking, k_tail=k % TILE))

"""Plans for workloads of every kind."""

import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from math import prod
from typing import Any

from tilewright.api.call import describe, inspect, refuse_unhashable
from tilewright.api.compile import compile, is_model_path
from tilewright.api.lowering import Lowered
from tilewright.api.machines import MachineName, backend_of, find_machine
from tilewright.api.matmul import scalars_of
from tilewright.api.plan import Plan
from tilewright.api.workload import OPERATIONS, parse_workload
from tilewright.errors import InputError
from tilewright.hardware.machine import Machine
from tilewright.hardware.tensix import Tensix
from tilewright.tiling.search import search


def plan(
    workload: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    machine: MachineName = None,
    dtype: Any = None,
    shapes: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    tune: bool = False,
) -> Plan:
    """Plans a workload string or an .onnx file; or `matmul`, `conv2d` or a PyTorch module on `args` and `kwargs`.

    A named machine need not be present. `overrides` fix some of the back end's choices.
    `shapes` fixes the open sizes of an ONNX model's inputs. No kernel runs, unless `tune` asks for the
    cheapest few candidates to be timed.
    """
    if not isinstance(overrides, Mapping | None):
        raise InputError(f"overrides={overrides!r} must be a mapping, such as {{'block_n': 128}}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs={kwargs!r} must be a mapping, such as {{'activation': 'gelu'}}")
    is_module = callable(workload) and workload not in OPERATIONS and "torch" in sys.modules
    if tune and (is_module or is_model_path(workload)):
        raise InputError("tune applies to one matmul or convolution, not to a model; leave it out")
    if is_model_path(workload):
        return compile(workload, machine=machine, dtype=dtype, shapes=shapes, overrides=overrides).plan
    if shapes is not None:
        raise InputError(f"shapes={shapes!r} applies to the inputs of an .onnx model; leave it out")
    if dtype is not None and callable(workload):
        raise InputError(f"dtype={dtype!r} applies to workload strings and files; example operands bring their own")
    if is_module:
        from tilewright.api.pytorch.backend import plan_module

        return plan_module(workload, args, kwargs or {}, machine, overrides or {})
    if isinstance(workload, str):
        target = find_machine(machine)
        lowered = parse_workload(workload, target, dtype).lower()
    elif callable(workload) and workload in OPERATIONS:
        lowered, target = _lower_example(workload, args, kwargs or {}, machine)
    else:
        raise InputError(f"cannot plan {workload!r}; give a string such as '4096x4096x4096', or tilewright.matmul")
    return plan_lowered(lowered, target, overrides, tune)


def plan_lowered(lowered: Lowered, machine: Machine, overrides: Mapping[str, Any] | None, tune: bool = False) -> Plan:
    if isinstance(machine, Tensix) and overrides and ("policy" in overrides or "dram" in overrides):
        from tilewright.api.models.mesh import plan_product

        if tune:
            raise InputError("tune goes with neither policy nor dram; leave it out")
        return plan_product(lowered, machine, overrides)
    decision = search(backend_of(machine), lowered.problem, machine, overrides)
    if tune:
        from tilewright.api.tuning import tuned

        decision = tuned(decision)
    return Plan(decision, runs=prod(extent for extent, _ in lowered.repeats))


def _lower_example(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], machine: MachineName
) -> tuple[Lowered, Machine]:
    operation = OPERATIONS[function]
    try:
        given = signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise InputError(f"args and kwargs do not fit {function.__name__}: {error}") from None
    tensors, device = describe(operation, inspect(operation, [given.pop(name, None) for name in operation.arrays])[2])
    named = given.pop("machine", None)
    given.pop("plan", None)
    given = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    refuse_unhashable(*given.values())
    if "alpha" in given:
        given["scaled"] = bool(scalars_of(given.pop("alpha")))
    return operation.lower(*tensors, **given), find_machine(named if machine is None else machine, device)

"""Plans for workloads of every kind."""

import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from math import prod
from typing import Any

from tilewright.api.attention import attention
from tilewright.api.compile import compile, is_model_path
from tilewright.api.conv2d import conv2d
from tilewright.api.kernel import Kernel
from tilewright.api.matmul import matmul
from tilewright.api.plan import Plan
from tilewright.errors import InputError
from tilewright.frontends.eager.attention import ATTENTION
from tilewright.frontends.eager.call import EagerCall, describe, inspect, refuse_unhashable
from tilewright.frontends.eager.conv2d import CONV2D
from tilewright.frontends.eager.extended_matmul import EXTENDED_MATMUL, with_numbers_as_alpha
from tilewright.frontends.eager.lowering import Lowered
from tilewright.frontends.workload import parse_workload
from tilewright.hardware.machine import Machine
from tilewright.hardware.tensix import Tensix
from tilewright.planning.search import search
from tilewright.runtime.machines import MachineName, backend_of, find_machine

OPERATIONS: dict[Callable[..., Any], EagerCall] = {matmul: EXTENDED_MATMUL, conv2d: CONV2D, attention: ATTENTION}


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
    """Plans a workload string or an .onnx file; or `matmul`, `conv2d`, a kernel or a PyTorch module on `args`.

    A named machine need not be present. `overrides` fix some of the back end's choices.
    `shapes` fixes the open sizes of an ONNX model's inputs. No kernel runs, unless `tune` asks for the
    cheapest few candidates to be timed.
    """
    if not isinstance(overrides, Mapping | None):
        raise InputError(f"overrides={overrides!r} must be a mapping, such as {{'block_n': 128}}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs={kwargs!r} must be a mapping, such as {{'activation': 'gelu'}}")
    is_operation = isinstance(workload, Kernel) or (callable(workload) and workload in OPERATIONS)
    is_module = callable(workload) and not is_operation and "torch" in sys.modules
    if tune and (is_module or is_model_path(workload)):
        raise InputError("tune applies to one matmul, convolution or kernel, not to a model; leave it out")
    if is_model_path(workload):
        return compile(workload, machine=machine, dtype=dtype, shapes=shapes, overrides=overrides).plan
    if shapes is not None:
        raise InputError(f"shapes={shapes!r} applies to the inputs of an .onnx model; leave it out")
    if dtype is not None and callable(workload):
        raise InputError(f"dtype={dtype!r} applies to workload strings and files; example operands bring their own")
    if is_module:
        return _plan_module(workload, args, kwargs or {}, machine, overrides or {})
    if isinstance(workload, str):
        target = find_machine(machine)
        lowered = parse_workload(workload, target, dtype).lower()
    elif isinstance(workload, Kernel):
        lowered, target = workload._lower(args, kwargs or {}, machine)
    elif is_operation:
        lowered, target = _lower_example(workload, args, kwargs or {}, machine)
    else:
        raise InputError(f"cannot plan {workload!r}; give a string such as '4096x4096x4096', or tilewright.matmul")
    return plan_lowered(lowered, target, overrides, tune)


def _plan_module(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], machine: MachineName, overrides: Mapping[str, Any]
) -> Plan:
    from tilewright.api.model_plan import ModelPlan, SplitPlan
    from tilewright.frontends.pytorch.backend import graphs_of

    choices = {key: value for key, value in overrides.items() if key != "freeze"}
    graphs = graphs_of(function, args, kwargs, machine, freeze=bool(overrides.get("freeze")))
    plans = [ModelPlan.of(graph, target, choices) for graph, target in graphs]
    if not plans:
        raise InputError(f"{function!r} does nothing with PyTorch tensors that could be planned")
    return plans[0] if len(plans) == 1 else SplitPlan(plans)


def plan_lowered(lowered: Lowered, machine: Machine, overrides: Mapping[str, Any] | None, tune: bool = False) -> Plan:
    if isinstance(machine, Tensix) and overrides and ("policy" in overrides or "dram" in overrides):
        from tilewright.api.mesh_plan import plan_product

        if tune:
            raise InputError("tune goes with neither policy nor dram; leave it out")
        return plan_product(lowered, machine, overrides)
    decision = search(backend_of(machine), lowered.problem, machine, overrides)
    if tune:
        from tilewright.runtime.tuning import tuned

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
    arrays = tuple(given.pop(name, None) for name in operation.arrays)
    if function is matmul:
        arrays, scalars, given["has_scales"] = with_numbers_as_alpha(arrays, given.pop("alpha", 1))
        given["scaled"] = bool(scalars)
    tensors, device = describe(operation, inspect(operation, arrays)[2])
    named = given.pop("machine", None)
    given.pop("plan", None)
    given = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    refuse_unhashable(*given.values())
    return operation.lower(*tensors, **given), find_machine(named if machine is None else machine, device)

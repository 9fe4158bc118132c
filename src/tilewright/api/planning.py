"""Plans for workloads of every kind."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from math import prod
from typing import Any

from tilewright.api.call import describe, inspect
from tilewright.api.lowering import Lowered
from tilewright.api.machines import MachineName, backend_of, find_machine
from tilewright.api.plan import Plan
from tilewright.api.tuning import tuned
from tilewright.api.workload import OPERATIONS, parse_workload
from tilewright.errors import InputError
from tilewright.hardware.machine import Machine
from tilewright.tiling.search import search


def plan(
    workload: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    machine: MachineName = None,
    dtype: Any = None,
    overrides: Mapping[str, Any] | None = None,
    tune: bool = False,
) -> Plan:
    """Plans a workload string, or `matmul` or `conv2d` on example `args` and `kwargs`.

    A named machine need not be present. `overrides` fix some of the back end's choices.
    Nothing runs, unless `tune` asks for the cheapest few candidates to be timed.
    """
    if not isinstance(overrides, Mapping | None):
        raise InputError(f"overrides={overrides!r} must be a mapping, such as {{'block_n': 128}}")
    if isinstance(workload, str):
        target = find_machine(machine)
        lowered = parse_workload(workload, target, dtype).lower()
    elif callable(workload) and workload in OPERATIONS:
        if dtype is not None:
            raise InputError(f"dtype={dtype!r} applies to workload strings; example operands bring their own")
        lowered, target = _lower_example(workload, args, kwargs or {}, machine)
    else:
        raise InputError(f"cannot plan {workload!r}; give a string such as '4096x4096x4096', or tilewright.matmul")
    return plan_lowered(lowered, target, overrides, tune)


def plan_lowered(lowered: Lowered, machine: Machine, overrides: Mapping[str, Any] | None, tune: bool = False) -> Plan:
    decision = search(backend_of(machine), lowered.problem, machine, overrides)
    return Plan(tuned(decision) if tune else decision, runs=prod(extent for extent, _ in lowered.repeats))


def _lower_example(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], machine: MachineName
) -> tuple[Lowered, Machine]:
    operation = OPERATIONS[function]
    try:
        given = signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise InputError(f"args and kwargs do not fit {function.__name__}: {error}") from None
    tensors, device = describe(operation, inspect(operation, [given.pop(name, None) for name in operation.arrays])[2])
    named, _ = given.pop("machine", None), given.pop("plan", None)
    if "alpha" in given:
        given["scaled"] = given.pop("alpha") != 1
    return operation.lower(*tensors, **given), find_machine(machine or named, device)

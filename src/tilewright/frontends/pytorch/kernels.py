"""Kernels of the tile language inside torch.compile: one operator that writes into some of its tensors.

Dynamo puts `_launch` in its graph untraced. That runs on fake tensors, where tracing the kernel finds its outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright.dtypes import parse_dtype
from tilewright.frontends.eager.kernel import KernelFunction
from tilewright.frontends.pytorch.ops import saved_plan
from tilewright.ops.tensor import Tensor

_calls: dict[str, tuple[KernelFunction, tuple[str, ...], Mapping[str, Any], Any, str | None]] = {}


def _run(
    call: str,
    inputs: list[Any],
    outputs: list[Any],
    written: list[int],
    integers: list[int],
    reals: list[float],
    kinds: str,
) -> None:
    function, names, constants, machine, plan = _calls[call]
    read = iter(inputs)
    tensors = (
        outputs[written.index(slot)] if slot in written else next(read) for slot in range(len(inputs) + len(outputs))
    )
    values = {"t": tensors, "i": iter(integers), "f": iter(reals)}
    given = {name: next(values[kind]) for name, kind in zip(names, kinds, strict=True)}
    function.run((), {**given, **constants}, machine, saved_plan(plan))


_kernel = torch.library.custom_op(
    "tilewright::kernel",
    _run,
    mutates_args=("outputs",),
    schema="(str call, Tensor[] inputs, Tensor(a!)[] outputs, int[] written, "
    "SymInt[] integers, float[] reals, str kinds) -> ()",
)
_kernel.register_fake(lambda *_: None)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(key: str, names: tuple[str, ...], constants: Any, machine: Any, plan: str | None) -> str:
    call = f"{key} {names} {constants} {machine} {hash(plan):x}"
    _calls[call] = KernelFunction.by_key[key], names, dict(constants), machine, plan
    return call


def _hint(extent: Any) -> int:
    """It leaves no guard."""
    return extent if isinstance(extent, int) else int(extent.node.hint)


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Tensor.dense(parse_dtype(value.dtype), [_hint(extent) for extent in value.shape])
    return 0.0 if isinstance(value, float | torch.SymFloat) else 0


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _launch(call: str, *values: Any) -> None:
    function, names, constants, *_ = _calls[call]
    stand_ins = [_stand_in(value) for value in values]
    operation, described, options, _ = function.bind((), {**dict(zip(names, stand_ins, strict=True)), **constants})
    written = list(operation.lower(*described, *options).problem.output_slots)
    kinds = "".join({Tensor: "t", int: "i", float: "f"}[type(each)] for each in stand_ins)
    tensors, integers, reals = (
        [value for value, own in zip(values, kinds, strict=True) if own == kind] for kind in "tif"
    )
    inputs = [tensor for slot, tensor in enumerate(tensors) if slot not in written]
    torch.ops.tilewright.kernel(call, inputs, [tensors[slot] for slot in written], written, integers, reals, kinds)


def launch(function: KernelFunction, args: Sequence[Any], kwargs: Mapping[str, Any], machine: Any, plan: Any) -> None:
    """Dynamo traces this, and in PyTorch 2.8 cannot trace `isinstance(x, A | B)`."""
    given = {**dict(zip(function.names[: len(args)], args, strict=True)), **kwargs}
    names, values, constants = [], [], []
    for position, name in enumerate(function.names):
        if name in given:
            value = given[name]
            is_number = isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) and not isinstance(value, bool)
            if isinstance(value, torch.Tensor) or (is_number and position < function.positional):
                names.append(name)
                values.append(value)
            else:
                constants.append((name, value))
    _launch(_register(function.key, tuple(names), tuple(constants), machine, plan and plan.to_json()), *values)

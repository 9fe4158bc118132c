"""matmul and conv2d as PyTorch operators, which autograd, tracing and DTensor can all see.

An activation is passed as its number, as DTensor's cache of shardings ignores strings.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from tilewright.dtypes import parse_dtype
from tilewright.errors import InputError, unknown
from tilewright.frontends.eager.call import call
from tilewright.frontends.eager.conv2d import CONV2D, is_channels_last, windows_of
from tilewright.frontends.eager.matmul import MATMUL, scalars_of
from tilewright.frontends.eager.tracking import is_imported
from tilewright.frontends.pytorch import gradients
from tilewright.planning.search import Decision
from tilewright.runtime import plans
from tilewright.scalar.activations import ACTIVATIONS, NUMBERED

_PINS = "ScalarType? out_dtype, str? precision, str? machine, str? plan"


@lru_cache(64)
def saved_plan(text: str | None) -> Decision | None:
    return plans.from_json(text) if text else None


def _run_matmul(
    a: Any,
    b: Any,
    bias: Any,
    residual: Any,
    activation: int,
    alpha: float,
    out_dtype: Any,
    precision: str | None,
    machine: str | None,
    plan: str | None,
) -> Any:
    scalars = scalars_of(alpha)
    options = NUMBERED[activation], out_dtype, precision, bool(scalars)
    return call(MATMUL, (a, b, None, bias, residual), options, scalars, machine, saved_plan(plan))


def _run_conv2d(
    x: Any,
    w: Any,
    bias: Any,
    residual: Any,
    activation: int,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    out_dtype: Any,
    precision: str | None,
    machine: str | None,
    plan: str | None,
) -> Any:
    window = tuple(stride), tuple(padding) or "same", tuple(dilation), groups
    options = *window, NUMBERED[activation], out_dtype, precision
    return call(CONV2D, (x, w, None, bias, residual), options, (), machine, saved_plan(plan))


_WINDOW = "int[] stride, int[] padding, int[] dilation, int groups"
_OPERANDS = "Tensor? bias, Tensor? residual, int activation"
_matmul = torch.library.custom_op(
    "tilewright::matmul",
    _run_matmul,
    mutates_args=(),
    schema=f"(Tensor a, Tensor b, {_OPERANDS}, float alpha, {_PINS}) -> Tensor",
)
_conv2d = torch.library.custom_op(
    "tilewright::conv2d",
    _run_conv2d,
    mutates_args=(),
    schema=f"(Tensor x, Tensor w, {_OPERANDS}, {_WINDOW}, {_PINS}) -> Tensor",
)


def _trace_matmul(
    a: Any, b: Any, bias: Any, residual: Any, activation: int, alpha: float, out_dtype: Any, *pins: Any
) -> Any:
    if 1 in (a.itemsize, b.itemsize):
        out_dtype = out_dtype or (torch.float32 if a.is_floating_point() else torch.int32)
    shape = torch.matmul(a.float(), b.float()).shape
    return a.new_empty(shape, dtype=out_dtype or torch.promote_types(a.dtype, b.dtype))


def _trace_conv2d(
    x: Any,
    w: Any,
    bias: Any,
    residual: Any,
    activation: int,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    out_dtype: Any,
    *pins: Any,
) -> Any:
    taps = tuple(map(int, w.shape[2:]))
    windows = windows_of(taps, stride, padding or "same", dilation)
    p, q = (window.positions(extent, count) for window, extent, count in zip(windows, x.shape[-2:], taps, strict=True))
    dtype = out_dtype or torch.promote_types(x.dtype, w.dtype)
    if is_channels_last(x.stride()[-3:]):
        return x.new_empty((*x.shape[:-3], p, q, w.shape[0]), dtype=dtype).movedim(-1, -3)
    return x.new_empty((*x.shape[:-3], w.shape[0], p, q), dtype=dtype)


_matmul.register_fake(_trace_matmul)
_conv2d.register_fake(_trace_conv2d)
_matmul.register_autograd(gradients.differentiate_matmul, setup_context=gradients.remember)
_conv2d.register_autograd(gradients.differentiate_conv2d, setup_context=gradients.remember)


# Dynamo traces what follows. In PyTorch 2.8 it cannot trace `isinstance(x, A | B)`, so types come in tuples.


def fits_schema(tensors: Sequence[Any], out: Any) -> bool:
    return out is None and all(tensor is None or isinstance(tensor, torch.Tensor) for tensor in tensors)


def _common(
    tensors: Sequence[Any], out: Any, activation: Any, out_dtype: Any, precision: Any, machine: Any, plan: Any
) -> tuple[Any, ...]:
    if not fits_schema(tensors, out):
        raise InputError(
            "a call that needs gradients, is traced or takes DTensors takes only PyTorch tensors and no out; "
            "use torch.no_grad(), or pass the weights themselves and leave out out"
        )
    if activation not in NUMBERED:
        raise unknown("activation", activation, ACTIVATIONS)
    if not (out_dtype is None or isinstance(out_dtype, torch.dtype)):
        out_dtype = getattr(torch, parse_dtype(out_dtype, "out_dtype").long_name)
    if is_imported("torch.distributed.tensor"):
        import tilewright.frontends.pytorch.sharding  # noqa: F401
    return NUMBERED.index(activation), out_dtype, precision, machine and str(machine), plan and plan.to_json()


def is_untraceable(tensors: Sequence[Any], out: Any) -> bool:
    """Such a call breaks the graph, and then runs as it would in eager mode."""
    return bool(torch.compiler.is_dynamo_compiling()) and not fits_schema(tensors, out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """For a call that is no operator of PyTorch's. Under torch.compile it breaks the graph."""
    if not torch.compiler.is_dynamo_compiling():
        raise InputError("a matmul with scales or offsets has no gradient, and cannot be traced; use torch.no_grad()")
    return untraced(function, *args)


def matmul(
    eager: Callable[..., Any], a: Any, b: Any, *, out: Any, bias: Any, residual: Any, alpha: float, **options: Any
) -> Any:
    if is_untraceable((a, b, bias, residual), out):
        return untraced(eager, a, b, out=out, bias=bias, residual=residual, alpha=alpha, **options)
    activation, *pins = _common((a, b, bias, residual), out, **options)
    return torch.ops.tilewright.matmul(a, b, bias, residual, activation, float(alpha), *pins)


def _as_list(name: str, size: Any) -> list[int]:
    """An empty list of paddings stands for "same"."""
    if not isinstance(size, str):
        return list(size) if isinstance(size, (tuple, list)) else [size]
    if name != "padding" or size not in ("same", "valid"):
        raise InputError(f"{name}={size!r} must be integers; padding may also be 'same' or 'valid'")
    return [] if size == "same" else [0]


def conv2d(
    eager: Callable[..., Any], x: Any, w: Any, *, out: Any, bias: Any, residual: Any, groups: int, **options: Any
) -> Any:
    if is_untraceable((x, w, bias, residual), out):
        return untraced(eager, x, w, out=out, bias=bias, residual=residual, groups=groups, **options)
    sizes = [_as_list(name, options.pop(name)) for name in ("stride", "padding", "dilation")]
    activation, *pins = _common((x, w, bias, residual), out, **options)
    return torch.ops.tilewright.conv2d(x, w, bias, residual, activation, *sizes, groups, *pins)

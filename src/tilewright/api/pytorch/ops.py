"""matmul and conv2d as PyTorch operators, which autograd, tracing and DTensor can all see.

An activation is passed as its number, as DTensor's cache of shardings ignores strings.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.nn import functional

from tilewright.api.conv2d import conv2d as eager_conv2d
from tilewright.api.conv2d import is_channels_last, windows_of
from tilewright.api.matmul import matmul as eager_matmul
from tilewright.api.plan import Plan
from tilewright.dtypes import parse_dtype
from tilewright.errors import InputError, unknown
from tilewright.scalar.activations import ACTIVATIONS

_NAMES = (None, *ACTIVATIONS)
_PINS = "ScalarType? out_dtype, str? precision, str? machine, str? plan"
_aten = torch.ops.aten
# Each takes the gradient of the activation's result, and its argument.
_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda gradient, x: _aten.threshold_backward(gradient, x, 0),
    "gelu": lambda gradient, x: _aten.gelu_backward(gradient, x),
    "gelu_tanh": lambda gradient, x: _aten.gelu_backward(gradient, x, approximate="tanh"),
    "silu": lambda gradient, x: _aten.sigmoid_backward(gradient * x, x.sigmoid()) + gradient * x.sigmoid(),
    "sigmoid": lambda gradient, x: _aten.sigmoid_backward(gradient, x.sigmoid()),
    "tanh": lambda gradient, x: _aten.tanh_backward(gradient, x.tanh()),
}


@lru_cache(64)
def _plan(text: str | None) -> Plan | None:
    return Plan.from_json(text) if text else None


def _options(
    bias: Any, residual: Any, activation: int, out_dtype: Any, precision: Any, machine: Any, plan: str | None
) -> dict[str, Any]:
    pins = {"out_dtype": out_dtype, "precision": precision, "machine": machine, "plan": _plan(plan)}
    return {"bias": bias, "residual": residual, "activation": _NAMES[activation], **pins}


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
    options = _options(bias, residual, activation, out_dtype, precision, machine, plan)
    with torch.no_grad():  # or the call would come back to the operator
        return eager_matmul(a, b, alpha=alpha, **options)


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
    options = _options(bias, residual, activation, out_dtype, precision, machine, plan)
    with torch.no_grad():
        return eager_conv2d(x, w, stride=stride, padding=padding or "same", dilation=dilation, groups=groups, **options)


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
    shape = torch.matmul(a, b.to(a.dtype)).shape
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


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.activation, ctx.options = inputs[4], inputs[5:]


def _before_activation(ctx: Any, operator: Any, gradient: Any) -> Any:
    """The activation's argument was never stored, so it is computed again."""
    name = _NAMES[ctx.activation]
    return _SLOPES[name](gradient, operator(*ctx.saved_tensors, 0, *ctx.options)) if name else gradient


def _gradients(ctx: Any, makers: Sequence[Callable[[], Any]]) -> tuple[Any, ...]:
    """Those that are needed, each summed over the axes along which its tensor was broadcast."""
    given = zip(ctx.saved_tensors, makers, ctx.needs_input_grad, strict=False)
    gradients = (
        make().sum_to_size(tensor.shape).to(tensor.dtype) if needed else None for tensor, make, needed in given
    )
    return (*gradients, *[None] * (1 + len(ctx.options)))


def _differentiate_matmul(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    (a, b, *_), (alpha, _, precision, machine, _) = ctx.saved_tensors, ctx.options
    gradient = _before_activation(ctx, _matmul, gradient)
    g = gradient.unsqueeze(-1) if b.dim() == 1 else gradient
    g = g.unsqueeze(-2) if a.dim() == 1 else g
    left, right = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b

    def product(x: Any, y: Any) -> Any:
        return _matmul(x, y, None, None, 0, alpha, None, precision, machine, None)

    def for_b() -> Any:
        result = product(left.flatten(0, -2).mT, g.flatten(0, -2)) if right.dim() == 2 else product(left.mT, g)
        return result.squeeze(-1) if b.dim() == 1 else result

    return _gradients(ctx, [lambda: product(g, right.mT), for_b, lambda: gradient, lambda: gradient])


def _differentiate_conv2d(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """These two convolutions are PyTorch's."""
    (x, w, bias, _), (stride, padding, dilation, groups, *_) = ctx.saved_tensors, ctx.options
    gradient = _before_activation(ctx, _conv2d, gradient)
    windows = vertical, horizontal = windows_of(tuple(map(int, w.shape[2:])), stride, padding or "same", dilation)
    dtype, pads = (
        torch.promote_types(x.dtype, w.dtype),
        [horizontal.before, horizontal.after, vertical.before, vertical.after],
    )
    images, g = (tensor.to(dtype).reshape(-1, *tensor.shape[-3:]) for tensor in (functional.pad(x, pads), gradient))
    strides, dilations = [window.stride for window in windows], [window.dilation for window in windows]
    for_x, for_w, _ = _aten.convolution_backward(
        g,
        images,
        w.to(dtype),
        None,
        strides,
        [0, 0],
        dilations,
        False,
        [0, 0],
        groups,
        [*ctx.needs_input_grad[:2], False],
    )
    return _gradients(
        ctx,
        [
            lambda: functional.pad(for_x, [-pad for pad in pads]),
            lambda: for_w,
            lambda: gradient.sum((-2, -1)) if bias.dim() == 1 else gradient,
            lambda: gradient,
        ],
    )


_matmul.register_fake(_trace_matmul)
_conv2d.register_fake(_trace_conv2d)
_matmul.register_autograd(_differentiate_matmul, setup_context=_remember)
_conv2d.register_autograd(_differentiate_conv2d, setup_context=_remember)


def _fits_schema(tensors: Sequence[Any], out: Any) -> bool:
    return out is None and all(tensor is None or isinstance(tensor, torch.Tensor) for tensor in tensors)


def _common(
    tensors: Sequence[Any], out: Any, activation: Any, out_dtype: Any, precision: Any, machine: Any, plan: Any
) -> tuple[Any, ...]:
    if not _fits_schema(tensors, out):
        raise InputError(
            "a call that needs gradients, or takes DTensors, takes only PyTorch tensors and no out; "
            "use torch.no_grad(), or pass the weights themselves and leave out out"
        )
    if activation not in _NAMES:
        raise unknown("activation", activation, ACTIVATIONS)
    if not isinstance(out_dtype, torch.dtype | None):
        out_dtype = getattr(torch, parse_dtype(out_dtype, "out_dtype").long_name)
    if "torch.distributed.tensor" in sys.modules:
        import tilewright.api.pytorch.sharding  # noqa: F401
    return _NAMES.index(activation), out_dtype, precision, machine and str(machine), plan and plan.to_json()


def _is_untraceable(tensors: Sequence[Any], out: Any) -> bool:
    """Such a call breaks the graph, and then runs as it would in eager mode."""
    return bool(torch.compiler.is_dynamo_compiling()) and not _fits_schema(tensors, out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def matmul(a: Any, b: Any, *, out: Any, bias: Any, residual: Any, alpha: float, **options: Any) -> Any:
    if _is_untraceable((a, b, bias, residual), out):
        return _untraced(eager_matmul, a, b, out=out, bias=bias, residual=residual, alpha=alpha, **options)
    activation, *pins = _common((a, b, bias, residual), out, **options)
    return torch.ops.tilewright.matmul(a, b, bias, residual, activation, float(alpha), *pins)


def _as_list(name: str, size: Any) -> list[int]:
    """An empty list of paddings stands for "same"."""
    if not isinstance(size, str):
        return list(size) if isinstance(size, tuple | list) else [size]
    if name != "padding" or size not in ("same", "valid"):
        raise InputError(f"{name}={size!r} must be integers; padding may also be 'same' or 'valid'")
    return [] if size == "same" else [0]


def conv2d(x: Any, w: Any, *, out: Any, bias: Any, residual: Any, groups: int, **options: Any) -> Any:
    if _is_untraceable((x, w, bias, residual), out):
        return _untraced(eager_conv2d, x, w, out=out, bias=bias, residual=residual, groups=groups, **options)
    sizes = [_as_list(name, options.pop(name)) for name in ("stride", "padding", "dilation")]
    activation, *pins = _common((x, w, bias, residual), out, **options)
    return torch.ops.tilewright.conv2d(x, w, bias, residual, activation, *sizes, groups, *pins)

"""The gradients of our two operators."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import functional

from tilewright.frontends.eager.conv2d import windows_of
from tilewright.frontends.pytorch.precision import conv_precision
from tilewright.scalar.activations import NUMBERED

_aten, _ours = torch.ops.aten, torch.ops.tilewright
# Each takes the gradient of the activation's result, and its argument.
_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda gradient, x: _aten.threshold_backward(gradient, x, 0),
    "gelu": lambda gradient, x: _aten.gelu_backward(gradient, x),
    "gelu_tanh": lambda gradient, x: _aten.gelu_backward(gradient, x, approximate="tanh"),
    "silu": lambda gradient, x: _aten.sigmoid_backward(gradient * x, x.sigmoid()) + gradient * x.sigmoid(),
    "sigmoid": lambda gradient, x: _aten.sigmoid_backward(gradient, x.sigmoid()),
    "tanh": lambda gradient, x: _aten.tanh_backward(gradient, x.tanh()),
}


def _conv2d_backward(
    gradient: Any, x: Any, w: Any, stride: Any, dilation: Any, groups: int, needed: Any, precision: str | None
) -> tuple[Any, Any]:
    """It is traced as one operator, so that its precision holds when the graph runs. What is not `needed` is empty."""
    with conv_precision(precision) if x.is_cuda and x.dtype is torch.float32 else nullcontext():
        results = _aten.convolution_backward(
            gradient, x, w, None, stride, [0, 0], dilation, False, [0, 0], groups, [*needed, False]
        )
    for_x, for_w = (result if wanted else x.new_empty(0) for result, wanted in zip(results, needed, strict=False))
    return for_x, for_w


torch.library.custom_op(
    "tilewright::conv2d_backward",
    _conv2d_backward,
    mutates_args=(),
    schema="(Tensor gradient, Tensor x, Tensor w, int[] stride, int[] dilation, int groups, bool[] needed, "
    "str? precision) -> (Tensor, Tensor)",
).register_fake(_conv2d_backward)


def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.activation, ctx.options = inputs[4], inputs[5:]


def _before_activation(ctx: Any, operator: Any, gradient: Any) -> Any:
    """The activation's argument was never stored, so it is computed again."""
    name = NUMBERED[ctx.activation]
    return _SLOPES[name](gradient, operator(*ctx.saved_tensors, 0, *ctx.options)) if name else gradient


def _gradients(ctx: Any, makers: Sequence[Callable[[], Any]]) -> tuple[Any, ...]:
    """Those that are needed, each summed over the axes along which its tensor was broadcast."""
    given = zip(ctx.saved_tensors, makers, ctx.needs_input_grad, strict=False)
    gradients = (
        make().sum_to_size(tensor.shape).to(tensor.dtype) if needed else None for tensor, make, needed in given
    )
    return (*gradients, *[None] * (1 + len(ctx.options)))


def differentiate_matmul(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    (a, b, *_), (alpha, _, precision, machine, _) = ctx.saved_tensors, ctx.options
    gradient = _before_activation(ctx, _ours.matmul, gradient)
    g = gradient.unsqueeze(-1) if b.dim() == 1 else gradient
    g = g.unsqueeze(-2) if a.dim() == 1 else g
    left, right = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b

    def product(x: Any, y: Any) -> Any:
        return _ours.matmul(x, y, None, None, 0, alpha, None, precision, machine, None)

    def for_b() -> Any:
        result = product(left.flatten(0, -2).mT, g.flatten(0, -2)) if right.dim() == 2 else product(left.mT, g)
        return result.squeeze(-1) if b.dim() == 1 else result

    return _gradients(ctx, [lambda: product(g, right.mT), for_b, lambda: gradient, lambda: gradient])


def differentiate_conv2d(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """These two convolutions are PyTorch's."""
    (x, w, bias, _), (stride, padding, dilation, groups, _, precision, *_) = ctx.saved_tensors, ctx.options
    gradient = _before_activation(ctx, _ours.conv2d, gradient)
    windows = vertical, horizontal = windows_of(tuple(map(int, w.shape[2:])), stride, padding or "same", dilation)
    dtype = torch.promote_types(x.dtype, w.dtype)
    pads = [horizontal.before, horizontal.after, vertical.before, vertical.after]
    images, g = (tensor.to(dtype).reshape(-1, *tensor.shape[-3:]) for tensor in (functional.pad(x, pads), gradient))
    strides, dilations = [window.stride for window in windows], [window.dilation for window in windows]
    needed = list(ctx.needs_input_grad[:2])
    backward = _ours.conv2d_backward if isinstance(g, FakeTensor | FunctionalTensor) else _conv2d_backward
    for_x, for_w = backward(g, images, w.to(dtype), strides, dilations, groups, needed, precision)
    makers = [
        lambda: functional.pad(for_x, [-pad for pad in pads]),
        lambda: for_w,
        lambda: gradient.sum((-2, -1)) if bias.dim() == 1 else gradient,
        lambda: gradient,
    ]
    return _gradients(ctx, makers)

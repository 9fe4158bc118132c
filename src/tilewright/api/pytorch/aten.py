"""The ATen operators that become our own nodes. A translation may decline, and PyTorch then runs the operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from math import inf
from typing import Any, TypeVar

import numpy as np

from tilewright.api.conv2d import windows_of
from tilewright.dtypes import FLOATS, DType
from tilewright.graph import operators
from tilewright.graph.builder import Builder, Operand, full
from tilewright.graph.constants import constant
from tilewright.graph.operators import affine, along
from tilewright.graph.views import View
from tilewright.scalar import functions
from tilewright.scalar.activations import ACTIVATIONS
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, equal, select, truth
from tilewright.tiling.problem import Window

Sizes = Sequence[int]
F = TypeVar("F", bound=Callable[..., Any])

# By overload. Each takes a Call and the operator's arguments. None stands for a result that it does not make.
OPERATORS: dict[str, Callable[..., View | Sequence[View | None] | None]] = {}
# PyTorch rewrites these in terms of the others.
DECOMPOSED = """
    _log_softmax_backward_data _safe_softmax _softmax_backward_data addcdiv addcmul addmv baddbmm cudnn_batch_norm
    dot elu gelu_backward glu hardshrink lerp linalg_vector_norm masked_fill mish mv nan_to_num native_batch_norm
    native_layer_norm_backward _fused_rms_norm pixel_shuffle _prelu_kernel roll rsub select_backward sigmoid_backward
    silu_backward slice_backward softplus stack tanh_backward threshold threshold_backward unbind
    upsample_bilinear2d upsample_nearest1d upsample_nearest2d
"""


class Declined(Exception):
    pass


@dataclass(frozen=True)
class Call:
    """The type and shape are those of the first result, as traced."""

    g: Builder
    dtype: DType
    shape: tuple[int, ...]

    def map(self, function: Callable[..., Expr], *operands: Operand) -> View:
        return self.g.map(function, *operands, dtype=self.dtype)


def operator(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update({name if "." in name else f"{name}.default": function for name in names.split()})
        return function

    return register


def _require(condition: object) -> None:
    if not condition:
        raise Declined


def _binary(*names: str) -> str:
    return " ".join(f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar"))


_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: FUNCTIONS[name] for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "log1p", "neg", "relu")},
    **{name: FUNCTIONS[name] for name in ("reciprocal", "round", "rsqrt", "sigmoid", "sign", "silu", "sin", "sqrt")},
    **{name: FUNCTIONS[name] for name in ("tan", "tanh", "expm1")},
    **{_binary(name): FUNCTIONS[name] for name in ("mul", "div")},
    **{_binary(f"bitwise_{name}"): FUNCTIONS[name] for name in ("and", "or", "xor")},
    **{_binary(name): FUNCTIONS[own] for name, own in (("eq", "equal"), ("ne", "unequal"), ("lt", "less"))},
    **{_binary(name): FUNCTIONS[own] for name, own in (("le", "at_most"), ("gt", "greater"), ("ge", "at_least"))},
    _binary("fmod"): partial(apply, "remainder"),
    _binary("remainder"): functions.modulo,
    "maximum clamp_min": FUNCTIONS["max"],
    "minimum clamp_max": FUNCTIONS["min"],
    "hardsigmoid": FUNCTIONS["hard_sigmoid"],
    "hardswish": FUNCTIONS["hard_swish"],
    "isnan": FUNCTIONS["is_nan"],
    "isinf": lambda x: equal(apply("abs", x), inf),
    "logical_not": FUNCTIONS["not"],
    "logical_and": lambda x, y: apply("and", truth(x), truth(y)),
    "logical_or": lambda x, y: apply("or", truth(x), truth(y)),
    "where.self": select,
}


def _elementwise(function: Callable[..., Expr], c: Call, *operands: Operand) -> View:
    return c.map(function, *operands)


for _names, _function in _ELEMENTWISE.items():
    operator(_names)(partial(_elementwise, _function))


def _scaled(op: str, c: Call, x: Operand, y: Operand, alpha: float = 1) -> View:
    return c.map(lambda x, y, factor: apply(op, x, y if alpha == 1 else y * factor), x, y, alpha)


operator(_binary("add"))(partial(_scaled, "add"))
operator(_binary("sub"))(partial(_scaled, "sub"))


@operator("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(c: Call, x: Operand, exponent: Operand) -> View:
    _require(c.dtype in FLOATS)
    return c.map(functions.power, x, exponent)


@operator("div.Tensor_mode div.Scalar_mode floor_divide")
def _rounded_division(c: Call, x: View, y: Operand, rounding_mode: str | None = "floor") -> View:
    _require(c.dtype not in FLOATS)
    return c.map(lambda x, y: apply("quotient", x - functions.modulo(x, y) if rounding_mode == "floor" else x, y), x, y)


@operator("bitwise_not")
def _invert(c: Call, x: View) -> View:
    return c.map(FUNCTIONS["not"] if c.dtype is DType.bool else lambda x: apply("xor", x, -1), x)


@operator("gelu")
def _gelu(c: Call, x: View, approximate: str = "none") -> View:
    return c.map(FUNCTIONS["gelu_tanh" if approximate == "tanh" else "gelu"], x)


@operator("leaky_relu")
def _leaky_relu(c: Call, x: View, negative_slope: float = 0.01) -> View:
    return c.map(functions.leaky_relu, x, negative_slope)


@operator("clamp clamp.Tensor")
def _clamp(c: Call, x: View, min: Operand | None = None, max: Operand | None = None) -> View:
    for op, bound in (("max", min), ("min", max)):
        x = x if bound is None else c.map(FUNCTIONS[op], x, bound)
    return x


@operator("hardtanh")
def _hard_tanh(c: Call, x: View, min_val: float = -1, max_val: float = 1) -> View:
    return _clamp(c, x, min_val, max_val)


@operator("alias clone detach lift_fresh_copy _to_copy")
def _same(c: Call, x: View, **storage: Any) -> View:
    return x


@operator("_assert_tensor_metadata")
def _nothing(c: Call, *checked: Any, **when_traced: Any) -> None:
    return None


@operator("view _unsafe_view reshape squeeze squeeze.dim squeeze.dims unsqueeze")
def _reshape(c: Call, x: View, *_: Any) -> View:
    return c.g.reshape(x, c.shape)


@operator("expand")
def _expand(c: Call, x: View, *_: Any, implicit: bool = False) -> View:
    return x.broadcast(c.shape)


@operator("copy")
def _copy(c: Call, _: View, source: View, non_blocking: bool = False) -> View:
    return source.broadcast(c.shape)


@operator("permute")
def _permute(c: Call, x: View, order: Sizes) -> View:
    return x.permute(order)


@operator("t transpose.int")
def _transpose(c: Call, x: View, first: int = 0, second: int = -1) -> View:
    return x.swap(first, second)


@operator("slice.Tensor")
def _slice(c: Call, x: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> View:
    return x.slice(dim, start, end, step)


@operator("select.int")
def _select(c: Call, x: View, dim: int, index: int) -> View:
    return x.select(dim, index)


@operator("flip")
def _flip(c: Call, x: View, dims: Sizes) -> View:
    for dim in dims if x.rank else ():
        x = x.slice(dim, None, None, -1)
    return x


@operator("split.Tensor split_with_sizes")
def _split(c: Call, x: View, sizes: int | Sizes, dim: int = 0) -> list[View]:
    sizes = [sizes] * max(1, -(-x.shape[dim] // max(sizes, 1))) if isinstance(sizes, int) else sizes
    return [x.slice(dim, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@operator("cat")
def _cat(c: Call, parts: Sequence[View], dim: int = 0) -> View:
    return c.g.concat([part for part in parts if part.size] or parts[:1], dim, c.dtype)


@operator("slice_scatter")
def _slice_scatter(
    c: Call, x: View, part: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View:
    _require(step == 1 and part.size)
    replaced = range(x.shape[dim])[start:end]
    return c.g.concat([x.slice(dim, 0, replaced.start), part, x.slice(dim, replaced.stop, None)], dim, c.dtype)


@operator("select_scatter")
def _select_scatter(c: Call, x: View, part: View, dim: int, index: int) -> View:
    return _slice_scatter(c, x, part.unsqueeze(dim), dim, index, index + 1 or None)


@operator("repeat")
def _repeat(c: Call, x: View, repeats: Sizes) -> View:
    return operators.tile(c.g, x.unsqueeze(*range(len(repeats) - x.rank)), repeats)


def _pad(mode: str, c: Call, x: View, amounts: Sizes, value: float = 0) -> View:
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        _require(mode == "constant" or min(before, after) >= 0)
        x = operators.pad(c.g, x, ~axis, before, after, mode, value)
    return x


operator("constant_pad_nd")(partial(_pad, "constant"))
operator("reflection_pad1d reflection_pad2d")(partial(_pad, "reflect"))
operator("replication_pad1d replication_pad2d")(partial(_pad, "edge"))
operator("tril")(lambda c, x, diagonal=0: operators.triangle(c.g, x, diagonal, upper=False))
operator("triu")(lambda c, x, diagonal=0: operators.triangle(c.g, x, diagonal, upper=True))

operator("zeros zeros_like new_zeros empty.memory_format empty_like new_empty")(
    lambda c, *_, **__: full(c.shape, 0, c.dtype)
)
operator("ones ones_like new_ones")(lambda c, *_, **__: full(c.shape, 1, c.dtype))
operator("full full_like new_full scalar_tensor fill.Scalar")(lambda c, *args, **_: full(c.shape, args[-1], c.dtype))


@operator("arange arange.start arange.start_step")
def _arange(c: Call, *bounds: float, **storage: Any) -> View:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    return constant((start + step * np.arange(c.shape[0])).astype(c.dtype.numpy))


@operator("embedding")
def _embedding(c: Call, table: View, indices: View, *for_gradients: Any) -> View:
    return operators.take(c.g, table, 0, [indices])


@operator("index_select")
def _index_select(c: Call, x: View, dim: int, index: View) -> View:
    _require(x.rank)
    return operators.take(c.g, x, dim, [c.g.reshape(index, [index.size])])


@operator("gather")
def _gather(c: Call, x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    _require(x.rank and x.rank == index.rank)
    return operators.take_along(c.g, x, dim, index)


@operator("index.Tensor _unsafe_index.Tensor")
def _index(c: Call, x: View, indices: Sequence[View | None]) -> View:
    given = {axis: index for axis, index in enumerate(indices) if index}
    first = min(given)
    if max(given) - first >= len(given):  # as in NumPy, axes that are indexed apart move to the front
        x, first = x.permute([*given, *(axis for axis in range(x.rank) if axis not in given)]), 0
    return operators.take(c.g, x, first, list(given.values()))


def _reduction(
    reduce: Callable[[Call, View, Sizes], View],
    c: Call,
    x: View,
    dim: int | Sizes | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> View:
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return c.g.reshape(reduce(c, x if dtype is None else c.g.cast(x, c.dtype), axes), c.shape)


_REDUCTIONS: dict[str, Callable[[Call, View, Sizes], View]] = {
    "sum sum.dim_IntList": lambda c, x, axes: c.g.reduce("row_sum", x, axes, c.dtype),
    "prod prod.dim_int": lambda c, x, axes: c.g.reduce("row_product", x, axes, c.dtype),
    "mean mean.dim": lambda c, x, axes: operators.mean(c.g, x, axes),
    "amax max": lambda c, x, axes: c.g.reduce("row_max", x, axes),
    "amin min": lambda c, x, axes: c.g.reduce("row_min", x, axes),
    "any any.dim": lambda c, x, axes: c.g.reduce("row_max", c.g.cast(x, DType.bool), axes),
    "all all.dim": lambda c, x, axes: c.g.reduce("row_min", c.g.cast(x, DType.bool), axes),
    "logsumexp": lambda c, x, axes: operators.log_sum_exp(c.g, c.g.cast(x, c.dtype), axes),
}
for _names, _reduce in _REDUCTIONS.items():
    operator(_names)(partial(_reduction, _reduce))


def _arg_extreme(op: str, c: Call, x: View, dim: int | None = None, keepdim: bool = False) -> View:
    x, dim = (c.g.reshape(x, [x.size]), 0) if dim is None or not x.rank else (x, dim)
    return c.g.reshape(operators.arg_extreme(c.g, op, x, dim), c.shape)


operator("argmax")(partial(_arg_extreme, "row_max"))
operator("argmin")(partial(_arg_extreme, "row_min"))


@operator("var_mean.correction")
def _variance_and_mean(
    c: Call, x: View, dim: Sizes | None = None, correction: float | None = None, keepdim: bool = False
) -> list[View]:
    moments = operators.moments(c.g, x, dim or range(x.rank), 1 if correction is None else correction)
    return [c.g.reshape(moment, c.shape) for moment in reversed(moments)]


operator("var.correction")(lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0])
operator("_softmax")(lambda c, x, dim, _: operators.softmax(c.g, x, [dim], c.dtype))
operator("_log_softmax")(lambda c, x, dim, _: operators.softmax(c.g, x, [dim], c.dtype, log=True))


@operator("native_layer_norm")
def _layer_norm(c: Call, x: View, shape: Sizes, scale: View | None, shift: View | None, epsilon: float) -> list[View]:
    normal, *statistics = operators.standardise(c.g, x, range(-len(shape), 0), epsilon)
    return [affine(c.g, normal, scale, shift, c.dtype), *statistics]


@operator("native_group_norm")
def _group_norm(c: Call, x: View, scale: View | None, shift: View | None, *sizes_and_epsilon: Any) -> Sequence[View]:
    *_, groups, epsilon = sizes_and_epsilon
    return operators.group_norm(c.g, x, groups, scale, shift, epsilon)


@operator("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: Call,
    x: View,
    scale: View | None,
    shift: View | None,
    mean: View,
    variance: View,
    momentum: float,
    epsilon: float,
) -> list[View | None]:
    return [operators.batch_norm(c.g, x, scale, shift, mean, variance, epsilon), None, None]


def _windows(count: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[Window]:
    axes = zip(*(list(sizes) * (count // len(sizes)) for sizes in (stride, padding, dilation)), strict=True)
    return [Window(step, gap, pad, pad) for step, pad, gap in axes]


@operator("max_pool2d_with_indices")
def _max_pool(
    c: Call,
    x: View,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[View | None]:
    windows = _windows(2, stride or kernel, padding, dilation)
    return [operators.pool(c.g, "row_max", x, (kernel[0], kernel[-1]), windows, ceil_mode), None]


@operator("avg_pool2d")
def _average_pool(
    c: Call,
    x: View,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    _require(divisor_override is None and c.dtype in FLOATS)
    windows = _windows(2, stride or kernel, padding, [1])
    return operators.pool(c.g, "row_sum", x, (kernel[0], kernel[-1]), windows, ceil_mode, count_include_pad)


@operator("_adaptive_avg_pool2d")
def _adaptive_pool(c: Call, x: View, size: Sizes) -> View:
    _require(all(size) and not any(old % new for old, new in zip(x.shape[-2:], size, strict=True)))
    return _average_pool(c, x, [old // new for old, new in zip(x.shape[-2:], size, strict=True)])


@operator("mm bmm")
def _matmul(c: Call, a: View, b: View) -> View:
    return c.g.matmul(a, b)


@operator("addmm")
def _addmm(c: Call, bias: View, a: View, b: View, beta: float = 1, alpha: float = 1) -> View:
    shift = None if beta == 0 else bias if beta == 1 else affine(c.g, bias, beta, None)
    return affine(c.g, c.g.matmul(a, b), None if alpha == 1 else alpha, shift)


@operator("convolution")
def _convolution(
    c: Call,
    x: View,
    w: View,
    bias: View | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> View:
    _require(x.rank <= 4 and c.dtype in FLOATS and not transposed)  # ours would multiply the zeros that it inserts
    y = c.g.conv(x, w, _windows(x.rank - 2, stride, padding, dilation), groups)
    return affine(c.g, y, None, bias and along(bias, 1, y.rank))


def _finish(c: Call, product: View, bias: View | None, residual: View | None, activation: int) -> View:
    for addend in (bias, residual):
        product = affine(c.g, product, None, addend)
    return c.map([*ACTIVATIONS.values()][activation - 1], product) if activation else product


@operator("tilewright::matmul")
def _own_matmul(
    c: Call,
    a: View,
    b: View,
    bias: View | None,
    residual: View | None,
    activation: int,
    alpha: float,
    out_dtype: Any,
    *pins: str | None,
) -> View:
    _require(not any(pins) and a.dtype is b.dtype)
    product = c.g.matmul(a, b, c.dtype)
    return _finish(c, affine(c.g, product, None if alpha == 1 else alpha, None), bias, residual, activation)


@operator("tilewright::conv2d")
def _own_conv2d(
    c: Call,
    x: View,
    w: View,
    bias: View | None,
    residual: View | None,
    activation: int,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    out_dtype: Any,
    *pins: str | None,
) -> View:
    _require(not any(pins) and x.dtype is w.dtype is c.dtype and x.rank == 4)
    product = c.g.conv(x, w, windows_of(w.shape[2:], stride, padding or "same", dilation), groups)
    return _finish(c, product, along(bias, 1, 4) if bias and bias.rank == 1 else bias, residual, activation)

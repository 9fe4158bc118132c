"""ONNX's elementwise operators and reductions."""

from collections.abc import Callable
from functools import partial, reduce
from math import inf
from typing import Any

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError
from tilewright.frontends.onnx.context import OPERATORS, Context, Integers, operator
from tilewright.frontends.onnx.source import Unsupported, dtype_of
from tilewright.graph import operators
from tilewright.graph.builder import Builder, Operand, full
from tilewright.graph.checks import NonZero
from tilewright.graph.views import View
from tilewright.scalar import functions
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, equal, select

_SAME_TYPE = {
    **{name: name.lower() for name in "Abs Add Ceil Cos Erf Exp Floor Log Mul Neg Reciprocal Relu Round".split()},  # noqa: SIM905
    **{name: name.lower() for name in "Sigmoid Sin Softplus Sqrt Sub Tan Tanh And Or Xor Not".split()},  # noqa: SIM905
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "Log1p": "log1p",
    "Expm1": "expm1",
    "HardSwish": "hard_swish",
}
_TESTS = {
    "Equal": "equal",
    "Less": "less",
    "Greater": "greater",
    "LessOrEqual": "at_most",
    "GreaterOrEqual": "at_least",
    "IsNaN": "is_nan",
}


def _elementwise(
    function: Callable[..., Expr],
    dtype: DType | None,
    c: Context,
    *inputs: View,
    broadcast: int = 0,
    axis: int | None = None,
    consumed_inputs: Any = None,
) -> View:
    if broadcast and axis is not None:  # before opset 7, the second operand could be aligned anywhere
        first, second = inputs
        inputs = first, second.unsqueeze(*range(second.rank, first.rank - first.axis(axis)))
    return c.g.map(function, *inputs, dtype=dtype)


OPERATORS |= {name: partial(_elementwise, FUNCTIONS[own], None) for name, own in _SAME_TYPE.items()}
OPERATORS |= {name: partial(_elementwise, FUNCTIONS[own], DType.bool) for name, own in _TESTS.items()}


def _variadic(op: str, c: Context, *inputs: View) -> View:
    return reduce(partial(c.g.map, FUNCTIONS[op]), inputs)


OPERATORS |= {"Max": partial(_variadic, "max"), "Min": partial(_variadic, "min"), "Sum": partial(_variadic, "add")}


@operator("Mean")
def _mean(c: Context, *inputs: View) -> View:
    return c.g.map(Expr.__truediv__, _variadic("add", c, *inputs), len(inputs))


@operator("Sign")
def _sign(c: Context, x: View) -> View:
    return c.g.map(lambda x: select(equal(x, x), functions.sign(x), x), x)


@operator("Celu")
def _celu(c: Context, x: View, alpha: float = 1.0) -> View:
    """The standard's own function for it is right only for a positive alpha."""
    return c.g.map(lambda x: apply("max", x, 0) + apply("min", functions.expm1(x / alpha) * alpha, 0), x)


@operator("Pow")
def _power(c: Context, x: View, y: View, **legacy: Any) -> View:
    if x.dtype not in FLOATS and y.dtype not in FLOATS:
        return _elementwise(functions.integer_power, None, c, x, y, **legacy)
    base = x if x.dtype in FLOATS else c.g.cast(x, DType.f64)
    return _elementwise(functions.power, x.dtype, c, base, y, **legacy)


def _check_divisor(c: Context, x: View, y: View) -> None:
    if y.dtype not in FLOATS and x.size:
        c.g.check(y, NonZero())


@operator("Div")
def _divide(c: Context, x: View, y: View, **legacy: Any) -> View:
    _check_divisor(c, x, y)
    return _elementwise(partial(apply, "div" if x.dtype in FLOATS else "quotient"), None, c, x, y, **legacy)


@operator("Mod")
def _modulo(c: Context, x: View, y: View, fmod: int = 0) -> View:
    _check_divisor(c, x, y)
    return c.g.map(partial(apply, "remainder") if fmod else functions.modulo, x, y)


@operator("BitwiseNot")
def _invert(c: Context, x: View) -> View:
    return c.g.map(lambda x: apply("xor", x, -1), x)


@operator("Where")
def _where(c: Context, condition: View, x: View, y: View) -> View:
    return c.g.map(select, condition, x, y, dtype=x.dtype)


@operator("Clip")
def _clip(c: Context, x: View, min: Operand | None = None, max: Operand | None = None) -> View:
    return operators.clip(c.g.map, x, min, max)


@operator("LeakyRelu", "PRelu")
def _leaky_relu(c: Context, x: View, alpha: Operand = 0.01) -> View:
    if isinstance(alpha, View) and c.opset < 7 and alpha.rank == 1 and x.rank > 1:
        alpha = operators.along(alpha, 1, x.rank)
    return c.g.map(functions.leaky_relu, x, alpha)


@operator("HardSigmoid")
def _hard_sigmoid(c: Context, x: View, alpha: float = 0.2, beta: float = 0.5) -> View:
    return c.g.map(functions.hard_sigmoid, x, alpha, beta)


@operator("Gelu")
def _gelu(c: Context, x: View, approximate: str = "none") -> View:
    return c.g.map(partial(functions.gelu, approximate=approximate), x)


@operator("IsInf")
def _is_infinite(c: Context, x: View, detect_negative: int = 1, detect_positive: int = 1) -> View:
    return c.g.map(lambda x: equal(x, inf) * detect_positive + equal(x, -inf) * detect_negative, x, dtype=DType.bool)


@operator("Cast")
def _cast(c: Context, x: View, to: int, **for_fp8: Any) -> View:
    return c.g.cast(x, dtype_of(to))


@operator("CastLike")
def _cast_like(c: Context, x: View, like: View, **for_fp8: Any) -> View:
    return c.g.cast(x, like.dtype)


@operator("Dropout")
def _dropout(
    c: Context, x: View, ratio: Operand | None = None, training: View | None = None, **unused: Any
) -> list[View]:
    if training and c.value(training).any():
        raise Unsupported("training_mode")
    return [x, full(x.shape, 1, DType.bool if c.opset >= 10 else x.dtype)]


def _sum_of(inner: str | None, outer: str | None, g: Builder, x: View, axes: list[int]) -> View:
    wide = operators.wide(x) if x.dtype in FLOATS else DType.i64
    terms = g.map(Expr.__mul__, x, x, dtype=wide) if inner == "square" else g.map(FUNCTIONS[inner], x) if inner else x
    if outer is None:
        return g.reduce("row_sum", terms, axes, x.dtype)
    return g.map(FUNCTIONS[outer], g.reduce("row_sum", terms, axes, wide), dtype=x.dtype)


_REDUCTIONS: dict[str, Callable[[Builder, View, list[int]], View]] = {
    "Sum": partial(_sum_of, None, None),
    "L1": partial(_sum_of, "abs", None),
    "L2": partial(_sum_of, "square", "sqrt"),
    "SumSquare": partial(_sum_of, "square", None),
    "LogSum": partial(_sum_of, None, "log"),
    "LogSumExp": operators.log_sum_exp,
    "Mean": operators.mean,
    "Max": lambda g, x, axes: g.reduce("row_max", x, axes),
    "Min": lambda g, x, axes: g.reduce("row_min", x, axes),
    "Prod": lambda g, x, axes: g.reduce("row_product", x, axes),
}


def _reduce(
    name: str, c: Context, x: View, axes: Integers = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> View:
    chosen = [x.axis(axis) for axis in c.axes(axes)] or ([] if noop_with_empty_axes else list(range(x.rank)))
    result = _REDUCTIONS[name](c.g, x, chosen)
    return result if keepdims else result.without(chosen)


OPERATORS |= {f"Reduce{name}": partial(_reduce, name) for name in _REDUCTIONS}


def _arg_extreme(op: str, c: Context, x: View, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> View:
    result = operators.arg_extreme(c.g, op, x, axis, bool(select_last_index))
    return result if keepdims else result.select(axis, 0)


OPERATORS |= {"ArgMax": partial(_arg_extreme, "row_max"), "ArgMin": partial(_arg_extreme, "row_min")}


@operator("CumSum")
def _cumulative_sum(c: Context, x: View, axis: View, exclusive: int = 0, reverse: int = 0) -> View:
    if x.dtype is DType.bool:  # as PyTorch's TorchScript exporter writes `mask.cumsum()`
        raise InputError("it sums numbers, not bool; cast its input first, as in mask.long().cumsum(-1)")
    along, step = x.axis(*c.axes(axis)), -1 if reverse else 1
    sums = operators.cumulative_sum(c.g, x.slice(along, None, None, step), along)
    sums = operators.pad(c.g, sums, along, 1, -1) if exclusive and x.size else sums
    return sums.slice(along, None, None, step)

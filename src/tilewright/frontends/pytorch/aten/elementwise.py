"""ATen's elementwise operators and reductions."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from tilewright.dtypes import FLOATS, DType
from tilewright.frontends.pytorch.aten.table import AtenCall, common_type, operator, require
from tilewright.graph import operators
from tilewright.graph.builder import Operand, full
from tilewright.graph.checks import NonZero
from tilewright.graph.views import Sizes, View
from tilewright.scalar import functions
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, equal, select, truth


def _binary(*names: str) -> str:
    return " ".join(f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar"))


_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: FUNCTIONS[name] for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "log1p", "neg", "relu")},
    **{name: FUNCTIONS[name] for name in ("reciprocal", "round", "rsqrt", "sigmoid", "sign", "silu", "sin", "sqrt")},
    **{name: FUNCTIONS[name] for name in ("tan", "tanh", "expm1")},
    **{_binary(f"bitwise_{name}"): FUNCTIONS[name] for name in ("and", "or", "xor")},
    "maximum clamp_min": FUNCTIONS["max"],
    "minimum clamp_max": FUNCTIONS["min"],
    "hardsigmoid": FUNCTIONS["hard_sigmoid"],
    "hardswish": FUNCTIONS["hard_swish"],
    "sgn": FUNCTIONS["sign"],
}
_COMPARISONS = {"eq": "equal", "ne": "unequal", "lt": "less", "le": "at_most", "gt": "greater", "ge": "at_least"}
# Each operand keeps its own type.
_TESTS: dict[str, Callable[..., Expr]] = {
    "isnan": FUNCTIONS["is_nan"],
    "isinf": lambda x: equal(apply("abs", x), inf),
    "logical_not": FUNCTIONS["not"],
    "logical_and": lambda x, y: apply("and", truth(x), truth(y)),
    "logical_or": lambda x, y: apply("or", truth(x), truth(y)),
}


def _elementwise(function: Callable[..., Expr], c: AtenCall, *operands: Operand) -> View:
    return c.map(function, *operands)


def _test(function: Callable[..., Expr], c: AtenCall, *operands: View) -> View:
    return c.g.map(function, *operands, dtype=c.dtype)


def _comparison(function: Callable[..., Expr], c: AtenCall, x: View, y: Operand) -> View:
    # Masks are built from this term, which would make one of keys vary along the queries too.
    if function is FUNCTIONS["at_least"] and type(y) is int and y == 0 and operators.is_counting(x):
        return full(x.shape, True, DType.bool)
    return c.map(function, x, y, common=common_type(x, y))


for _names, _function in _ELEMENTWISE.items():
    operator(_names)(partial(_elementwise, _function))
for _names, _function in _TESTS.items():
    operator(_names)(partial(_test, _function))
for _names, _own in _COMPARISONS.items():
    operator(_binary(_names))(partial(_comparison, FUNCTIONS[_own]))


@operator("where.self")
def _where(c: AtenCall, condition: View, x: View, y: View) -> View:
    return operators.map_as(c.g, select, (condition, x, y), (condition.dtype, c.dtype, c.dtype), c.dtype)


def _scaled(op: str, c: AtenCall, x: Operand, y: Operand, alpha: float = 1) -> View:
    mapped = c.map if c.on_host else c.arithmetic  # PyTorch's own kernels differ in this
    if alpha == 1:
        return mapped(partial(apply, op), x, y)
    return mapped(lambda x, y, factor: apply(op, x, y * factor), x, y, alpha)


operator(_binary("add"))(partial(_scaled, "add"))
operator(_binary("sub"))(partial(_scaled, "sub"))
operator(_binary("mul"))(lambda c, x, y: c.arithmetic(FUNCTIONS["mul"], x, y))
operator(_binary("div", "true_divide"))(lambda c, x, y: c.arithmetic(FUNCTIONS["div"], x, y))


@operator("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(c: AtenCall, x: Operand, exponent: Operand) -> View:
    require(c.dtype in FLOATS)
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # PyTorch takes a root, which differs at −∞
        return c.map(FUNCTIONS["sqrt" if exponent > 0 else "rsqrt"], x)
    return c.map(functions.power, x, exponent)


def _division(function: Callable[..., Expr], c: AtenCall, x: Operand, y: Operand) -> View:
    if c.dtype not in FLOATS and c.on_host and all(c.shape):  # on a GPU, PyTorch does not look
        c.g.check(c.g.cast(y, c.dtype) if isinstance(y, View) else full((), y, c.dtype), NonZero())
    return c.map(function, x, y)


operator(_binary("fmod"))(partial(_division, partial(apply, "remainder")))
operator(_binary("remainder"))(partial(_division, functions.modulo))


@operator("div.Tensor_mode div.Scalar_mode floor_divide")
def _rounded_division(c: AtenCall, x: View, y: Operand, rounding_mode: str | None = "floor") -> View:
    require(c.dtype not in FLOATS)
    return _division(functions.floor_quotient if rounding_mode == "floor" else partial(apply, "quotient"), c, x, y)


@operator("bitwise_not")
def _invert(c: AtenCall, x: View) -> View:
    return c.map(FUNCTIONS["not"] if c.dtype is DType.bool else lambda x: apply("xor", x, -1), x)


@operator("gelu")
def _gelu(c: AtenCall, x: View, approximate: str = "none") -> View:
    return c.map(partial(functions.gelu, approximate=approximate), x)


@operator("leaky_relu")
def _leaky_relu(c: AtenCall, x: View, negative_slope: float = 0.01) -> View:
    return c.arithmetic(functions.leaky_relu, x, negative_slope)


@operator("clamp clamp.Tensor")
def _clamp(c: AtenCall, x: View, min: Operand | None = None, max: Operand | None = None) -> View:
    return operators.clip(c.map, x, min, max)


@operator("hardtanh")
def _hard_tanh(c: AtenCall, x: View, min_val: float = -1, max_val: float = 1) -> View:
    return _clamp(c, x, min_val, max_val)


def _reduction(
    reduce: Callable[[AtenCall, View, Sizes], View],
    c: AtenCall,
    x: View,
    dim: int | Sizes | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> View:
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return c.g.reshape(reduce(c, x if dtype is None else c.g.cast(x, c.dtype), axes), c.shape)


_REDUCTIONS: dict[str, Callable[[AtenCall, View, Sizes], View]] = {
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


def _arg_extreme(op: str, c: AtenCall, x: View, dim: int | None = None, keepdim: bool = False) -> View:
    x, dim = (c.g.reshape(x, [x.size]), 0) if dim is None or not x.rank else (x, dim)
    return c.g.reshape(operators.arg_extreme(c.g, op, x, dim), c.shape)


operator("argmax")(partial(_arg_extreme, "row_max"))
operator("argmin")(partial(_arg_extreme, "row_min"))


@operator("var_mean.correction")
def _variance_and_mean(
    c: AtenCall, x: View, dim: Sizes | None = None, correction: float | None = None, keepdim: bool = False
) -> list[View]:
    moments = operators.moments(c.g, x, dim or range(x.rank), 1 if correction is None else correction)
    return [c.g.reshape(moment, c.shape) for moment in reversed(moments)]


operator("var.correction")(lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0])

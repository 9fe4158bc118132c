"""Elementwise functions that models use, in terms of the operations that back ends have."""

import math
from collections.abc import Callable
from functools import partial

from tilewright.scalar.activations import ACTIVATIONS
from tilewright.scalar.expr import Expr, apply, const, integer

Term = Expr | float
_EXPONENT_BITS = 6  # with more, the power of any base but 0 and ±1 overflows
select = partial(apply, "select")
less = partial(apply, "less")
equal = partial(apply, "equal")


def logical_not(x: Term) -> Expr:
    return equal(x, 0)


def truth(x: Term) -> Expr:
    return logical_not(logical_not(x))


def clamp(x: Expr, low: Term, high: Term) -> Expr:
    return apply("min", apply("max", x, low), high)


def rsqrt(x: Expr) -> Expr:
    return const(1) / apply("sqrt", x)


def power(x: Expr, exponent: Expr) -> Expr:
    """Small constant exponents are products and roots, which are quicker and exact on integers."""
    match {"const": exponent.value, "int": exponent.index}.get(exponent.op):
        case 0.5:
            return select(equal(x, -math.inf), math.inf, apply("sqrt", x) + 0)
        case -0.5:
            return const(1) / power(x, const(0.5))
        case 1:
            return x
        case 2 | 3 | 4 as count:
            return power(x, const(count - 1)) * x
    return apply("pow", x, exponent)


def modulo(x: Expr, y: Expr) -> Expr:
    """The remainder that has the divisor's sign."""
    rest = apply("remainder", x, y)
    return select(apply("and", truth(rest), apply("xor", less(rest, 0), less(y, 0))), rest + y, rest)


def floor_quotient(x: Expr, y: Expr) -> Expr:
    """Of integers, rounded down. No step of it can overflow."""
    rest = apply("remainder", x, y)
    return apply("quotient", x, y) - apply("and", truth(rest), apply("xor", less(rest, 0), less(y, 0)))


def integer_power(x: Expr, exponent: Expr) -> Expr:
    """By squaring, so it is exact until it wraps. A negative exponent gives the whole part of the reciprocal."""
    is_known = exponent.op == "int" and exponent.index >= 0
    result, square = integer(1), x
    for bit in range(exponent.index.bit_length() if is_known else _EXPONENT_BITS):
        if not is_known:
            result = select(apply("and", exponent, integer(1 << bit)), result * square, result)
        elif exponent.index >> bit & 1:
            result = result * square
        square = square * square
    if is_known:
        return result
    vanishes = select(less(exponent, 0), less(1, apply("abs", x)), apply("and", equal(x, 0), truth(exponent)))
    return select(vanishes, 0, result)


def log1p(x: Expr) -> Expr:
    """Kahan's correction for the rounding of 1 + x."""
    grown = x + 1
    corrected = apply("log", grown) * (x / (grown - 1))
    return select(apply("or", equal(grown, 1), equal(x, math.inf)), x, corrected)


def expm1(x: Expr) -> Expr:
    half = apply("tanh", x * 0.5)
    return select(less(apply("abs", x), 0.5), half * 2 / (const(1) - half), apply("exp", x) - 1)


def softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + log1p(apply("exp", -apply("abs", x)))


def gelu(x: Expr, approximate: str) -> Expr:
    """`approximate` is "none" or "tanh", in ONNX as in PyTorch."""
    return ACTIVATIONS["gelu_tanh" if approximate == "tanh" else "gelu"](x)


def leaky_relu(x: Expr, slope: Term) -> Expr:
    return select(less(x, 0), x * slope, x)


def sign(x: Expr) -> Expr:
    """That of NaN is 0, as in PyTorch."""
    return less(0, x) - less(x, 0)


def hard_sigmoid(x: Expr, slope: Term = 1 / 6, offset: Term = 0.5) -> Expr:
    return clamp(x * slope + offset, 0, 1)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{
        name: partial(apply, name)
        for name in "add sub mul div max min abs floor round sqrt exp log sin cos erf less at_most equal select".split()  # noqa: SIM905
    },
    **ACTIVATIONS,
    "exp2": partial(apply, "exp2"),
    "neg": lambda x: -x,
    "reciprocal": lambda x: const(1) / x,
    "rsqrt": rsqrt,
    "ceil": lambda x: -apply("floor", -x),
    "sign": sign,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "pow": power,
    "log1p": log1p,
    "expm1": expm1,
    "softplus": softplus,
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": lambda x: x * hard_sigmoid(x),
    "greater": lambda x, y: less(y, x),
    "at_least": lambda x, y: apply("at_most", y, x),
    "unequal": lambda x, y: logical_not(equal(x, y)),
    "is_nan": lambda x: logical_not(equal(x, x)),
    "not": logical_not,
    **{name: partial(apply, name) for name in ("and", "or", "xor")},
}

"""The scalar operations on vectors. LLVM's own exp, sin and their like would be one library call for each lane."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tilewright.backends.cpu.ir import F32, F64, I32, I64, Type, Value, Variable, vector
from tilewright.backends.cpu.memory import as_stored
from tilewright.dtypes import DType
from tilewright.scalar.expr import NARROWINGS, Expr
from tilewright.scalar.murmur import GAMMA, ROUNDS


class _Format(NamedTuple):
    integer: Type
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int
    erf_degree: int
    erf_saturates: float  # from here on erf rounds to 1


_FORMATS = {F32: _Format(I32, 23, 127, 7, 7, 4.0), F64: _Format(I64, 52, 1023, 13, 28, 6.0)}
_LN2 = math.log(2)
# The same in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
_PI_HIGH, _PI_LOW = 3.141592651605606, 1.984187159361081e-9  # likewise
_MOST_REDUCED = 2.0**22  # the largest angle for which that is enough


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _estrin(x: Value, coefficients: Sequence[float]) -> Value:
    """The same as a tree, where the chain of Horner's steps would be waited for."""
    terms = [x.like(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [high.fma(x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _rounded(x: Value, factor: float = 1) -> tuple[Value, Value]:
    """The whole number nearest to x · factor, as an integer and as a real."""
    form = _FORMATS[x.element]
    shifter = x.like(1.5 * 2.0**form.mantissa_bits)  # adding it leaves a rounded integer in the low bits
    shifted = x.fma(factor, shifter)
    return shifted.convert("bitcast", form.integer) - shifter.convert("bitcast", form.integer), shifted - shifter


def _taylor(x: Value, log_base: float = 1, scheme: Callable[[Value, Sequence[float]], Value] = _polynomial) -> Value:
    """(baseˣ − 1) / x, while baseˣ is within √2 of 1."""
    terms = range(1, _FORMATS[x.element].exp_terms + 1)
    return scheme(x, [log_base**term / math.factorial(term) for term in terms])


def _reduce(x: Value) -> tuple[Value, Value]:
    """The whole n and the small r for which exp(x) = 2ⁿ · exp(r)."""
    whole, n = _rounded(x, 1 / _LN2)
    return whole, n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))


def _power_of_two(n: Value, element: Type) -> Value:
    form = _FORMATS[element]
    return ((n + form.exponent_bias) << form.mantissa_bits).convert("bitcast", element)


def _scaled(x: Value, n: Value) -> Value:
    """Two factors reach the subnormals and infinity. At the least n they are zeros, since an underflow is slow."""
    half = x.function.emit("ashr", n, n.like(1))
    return x * _power_of_two(half, x.element) * _power_of_two(n - half, x.element)


def exp(x: Value) -> Value:
    reach = 2 * _FORMATS[x.element].exponent_bias * _LN2
    n, r = _reduce(x.at_most(reach).at_least(-reach))
    return _scaled(r.fma(_taylor(r), 1), n)


def exp2(x: Value) -> Value:
    reach = 2 * _FORMATS[x.element].exponent_bias
    x = x.at_most(reach).at_least(-reach)
    whole, n = _rounded(x)
    return _scaled((x - n).fma(_taylor(x - n, _LN2), 1), whole)


def sigmoid(x: Value) -> Value:
    """At the ends of this range the power of two is 0 and infinity, so the result is exactly 1 and 0."""
    bias = _FORMATS[x.element].exponent_bias
    n, r = _reduce((x * -1).at_most((bias + 1) * _LN2).at_least(-bias * _LN2))
    return x.like(1) / r.fma(_taylor(r), 1).fma(_power_of_two(n, x.element), 1)


def _exp2m1(x: Value) -> Value:
    """2ˣ − 1, for x of moderate size."""
    whole, n = _rounded(x)
    scale, r = _power_of_two(whole, x.element), x - n
    return scale.fma(r * _taylor(r, _LN2, _estrin), scale - 1)


def tanh(x: Value) -> Value:
    grown = _exp2m1(x.intrinsic("fabs").at_most(20) * (2 / _LN2))
    return (grown / (grown + 2)).intrinsic("copysign", x)


@cache
def _erf_exponent(degree: int, limit: float) -> list[float]:
    """The polynomial p, in t = 2x / limit − 1, for which erfc(x) = 2^(x · p).

    The fit is weighted by how far an error in p moves erf. The weight's floor keeps it well conditioned.
    """
    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(8 * degree)
    points = (nodes + 1) * limit / 2
    exact = [(math.log1p(-math.erf(x)) if x < 1 else math.log(math.erfc(x))) / (x * _LN2) for x in points]
    weights = [x * max(math.erfc(x), 1e-6) / math.erf(x) for x in points]
    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebfit(nodes, exact, degree, w=weights))]


def erf(x: Value) -> Value:
    form = _FORMATS[x.element]
    size = x.intrinsic("fabs").at_most(form.erf_saturates)
    p = _estrin(size.fma(2 / form.erf_saturates, -1), _erf_exponent(form.erf_degree, form.erf_saturates))
    return _exp2m1(size * p).intrinsic("copysign", x)


def _wide_log(x: Value) -> Value:
    """Of a positive and finite f32, as an f64 that is good to 2⁻³⁶."""
    form, bits = _FORMATS[F64], x.convert("fpext", F64).convert("bitcast", I64)
    root = x.function.constant(math.sqrt(0.5), F64).convert("bitcast", I64)
    # x = 2ⁿ · m, with m between √½ and √2.
    n = x.function.emit("ashr", bits - root, bits.like(form.mantissa_bits))
    m = (bits - (n << form.mantissa_bits)).convert("bitcast", F64)
    s = (m - 1) / (m + 1)
    series = _estrin(s * s, [2 / (2 * term + 1) for term in range(7)])  # of 2 · atanh(s) / s
    return n.convert("trunc", I32).convert("sitofp", F64).fma(_LN2, s * series)


def _is_positive(x: Value) -> Value:
    return (x > 0) & (x < math.inf)


def _in_library_unless(is_usual: Value, usual: Value, name: str, x: Value, *others: Value) -> Value:
    """Only lanes that are unusual take the library's answer, so that none hangs on its neighbours."""
    result, is_unusual = Variable(usual), x.function.emit("not_", is_usual)
    with x.function.when(is_unusual.any() if x.lanes > 1 else is_unusual):
        result.set(is_usual.select(usual, x.intrinsic(name, *others)))
    return result.get()


def _log(x: Value) -> Value:
    unusual = x.compare("==", 0).select(x.like(-math.inf), (x < 0).select(x.like(math.nan), x))
    return _is_positive(x).select(_wide_log(x).convert("fptrunc", F32), unusual)


def _pow(x: Value, y: Value) -> Value:
    exponent = (_wide_log(x) * y.convert("fpext", F64) * (1 / _LN2)).at_most(256).at_least(-256)
    whole, n = _rounded(exponent)
    series = _estrin(exponent - n, [_LN2**term / math.factorial(term) for term in range(9)])
    power = (series * _power_of_two(whole, F64)).convert("fptrunc", F32)
    return _in_library_unless(_is_positive(x) & (y.intrinsic("fabs") < math.inf), power, "pow", x, y)


def _sinusoid(name: str, x: Value) -> Value:
    """sin(x) is ±sin(x − nπ), and cos(x) the same at half a step of n."""
    wide, offset = x.convert("fpext", F64), 0.5 * (name == "cos")
    whole, n = _rounded(wide.fma(1 / math.pi, offset))
    r = (n - offset).fma(-_PI_LOW, (n - offset).fma(-_PI_HIGH, wide))
    sine = r * _estrin(r * r, [(-1) ** term / math.factorial(2 * term + 1) for term in range(7)])
    signed = x.function.emit("xor", sine.convert("bitcast", I64), whole << 63).convert("bitcast", F64)
    return _in_library_unless(x.intrinsic("fabs") < _MOST_REDUCED, signed.convert("fptrunc", F32), name, x)


def _for_f32(name: str, own: Callable[..., Value]) -> Callable[..., Value]:
    """These work in f64, and so nearly always round as the library does, to which f64 itself is left."""
    return lambda x, *others: own(x, *others) if x.element == F32 else x.intrinsic(name, *others)


def _divide_integers(instruction: str, x: Value, y: Value) -> Value:
    """Division by 0, or of the least integer by −1, would trap."""
    by_zero, by_minus_one = y.compare("==", 0), y.compare("==", -1)
    result = x.function.emit(instruction, x, (by_zero | by_minus_one).select(y.like(1), y))
    if instruction == "srem":
        return result
    return by_zero.select(x.like(0), by_minus_one.select(x * -1, result))


def _random(key: Value, counter: Value) -> Value:
    x, low, high = (each.convert("trunc", I32) for each in (counter * GAMMA, key, key >> 32))
    for half, (shift, multiplier) in zip((low, high), ROUNDS, strict=True):
        x += half
        x = x.function.emit("xor", x, x >> shift) * multiplier
    return x.convert("zext", I64)


def _to_int(x: Value) -> Value:
    """A plain conversion out of range would be poison, which no clamp could make a safe index."""
    integers = vector(I64, x.lanes)
    return x.function.intrinsic("fptosi.sat", [integers, x.raw.type], integers, x)


def _narrowed(dtype: DType, x: Value) -> Value:
    return as_stored(x, dtype, {F32: DType.f32, F64: DType.f64}.get(x.element, DType.i64))


def _truth(relation: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.compare(relation, y).convert("zext", I64)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


# All the arguments of an operation have the same number of lanes.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": lambda x, y: y.compare("==", y).select(x.at_least(y), y),
    "min": lambda x, y: y.compare("==", y).select(x.at_most(y), y),
    "quotient": partial(_divide_integers, "sdiv"),
    "remainder": lambda x, y: x.function.emit("frem", x, y) if x.is_float else _divide_integers("srem", x, y),
    "abs": lambda x: x.intrinsic("fabs") if x.is_float else x.at_least(x * -1),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("floor", "sqrt")},
    **{name: _for_f32(name, partial(_sinusoid, name)) for name in ("sin", "cos")},
    "log": _for_f32("log", _log),
    "pow": _for_f32("pow", _pow),
    "less": _truth("<"),
    "at_most": _truth("<="),
    "equal": _truth("=="),
    "and": operator.and_,
    "or": operator.or_,
    "xor": lambda x, y: x.function.emit("xor", x, y),
    "random": _random,
    "select": lambda condition, x, y: condition.compare("!=", 0).select(x, y),
    "to_int": _to_int,
    **{name: partial(_narrowed, dtype) for name, dtype in NARROWINGS.items()},
    "fault": lambda x: x,
    "exp": exp,
    "exp2": exp2,
    "tanh": tanh,
    "erf": erf,
    "sigmoid": sigmoid,
}


def _is_clamped(node: Expr) -> bool:
    """Between two small constants."""
    if node.op != "min" or node.args[0].op != "max":
        return False
    return all(bound.op == "const" and abs(bound.value) < 2**31 for bound in (node.args[1], node.args[0].args[1]))


def operate(node: Expr, args: list[Value], real: Type) -> Value:
    """One of the `OPERATIONS`, or a conversion to the kernel's reals."""
    if node.op == "to_real":
        return args[0].convert("sitofp", real)
    if node.op == "to_int" and _is_clamped(node.args[0]):  # as in quantising, where 32 bits are much quicker
        return args[0].compare("==", args[0]).select(args[0], 0).convert("fptosi", I32).convert("sext", I64)
    return OPERATIONS[node.op](*args)

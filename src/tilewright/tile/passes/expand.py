"""Rewrites a program for a vector unit that has few operations, and holds every value as an f32.

Integers are exact there up to `EXACT_INTEGERS`, and truth values are 0 and 1. Indices keep their own nodes, since the
scalar processor computes them.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from math import factorial, inf, log, nan, pi, sqrt

import ml_dtypes
from msgspec.structs import replace

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import PlanError
from tilewright.scalar.expr import Expr, apply, const, fold, tensor
from tilewright.tile.passes.ranges import IntegerRange, integer_ranges
from tilewright.tile.passes.rewrite import Rewriter
from tilewright.tile.passes.scalar_unit import computable, on_scalar_unit
from tilewright.tile.program import UNIT, TileNode, TileProgram

EXACT_INTEGERS = 2**24
COMPARISONS = ("less", "at_most", "equal")
_BITWISE = ("and", "or", "xor")
# Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf.
_ERF_SLOPE, _ERF_TAIL = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_TURN = 6.28125, 0.0019350051879882812, 3.019916050561733e-07  # 2π in parts, whose multiples are exact

_select, _less, _equal = partial(apply, "select"), partial(apply, "less"), partial(apply, "equal")
_abs, _floor = partial(apply, "abs"), partial(apply, "floor")


def _polynomial(x: Expr, coefficients: Collection[float]) -> Expr:
    *lower, highest = coefficients
    return reduce(lambda total, coefficient: total * x + coefficient, reversed(lower), const(highest))


def _signed(size: Expr, x: Expr) -> Expr:
    return _select(_less(x, 0), -size, size)


def _tanh(x: Expr) -> Expr:
    series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315))
    return _select(_less(_abs(x), 0.2), series, const(1) - const(2) / (apply("exp", x * 2) + 1))


def _erf(x: Expr) -> Expr:
    series = x * _polynomial(x * x, [2 / sqrt(pi) * (-1) ** n / factorial(n) / (2 * n + 1) for n in range(3)])
    t = const(1) / (_abs(x) * _ERF_SLOPE + 1)
    tail = t * _polynomial(t, _ERF_TAIL) * apply("exp", -(x * x))
    return _select(_less(_abs(x), 0.125), series, _signed(const(1) - tail, x))


def _sine(x: Expr, quarters: int) -> Expr:
    """Of x plus so many quarter turns. It loses digits past about 10^5."""
    halves = apply("round", x / pi + quarters / 2)
    rest = reduce(lambda left, part: left - (halves - quarters / 2) * (part / 2), _TURN, x)
    value = rest * _polynomial(rest * rest, [(-1) ** n / factorial(2 * n + 1) for n in range(6)])
    return _select(_is_even(halves), value, -value)


def _is_even(x: Expr) -> Expr:
    return _equal(_floor(x * 0.5) * 2, x)


def _power(x: Expr, y: Expr) -> Expr:
    size = _select(_equal(_abs(x), 1), 1, apply("exp", y * apply("log", _abs(x))))
    of_negative = _select(_equal(_floor(y), y), _select(_is_even(y), size, -size), nan)
    return _select(_equal(y, 0), 1, _select(_less(x, 0), of_negative, size))


def _floor_divide(x: Expr, y: Expr) -> Expr:
    """The quotient may have been rounded up to a whole number."""
    guess = _floor(x / y)
    return _select(_equal(y, 0), 0, guess - _less((x - guess * y) * y, 0))


def _quotient(x: Expr, y: Expr) -> Expr:
    return _signed(_floor_divide(_abs(x), _abs(y)), x * y)


def _wrapped(bits: int, lowest: int, x: Expr) -> Expr:
    period = float(2**bits)
    return x - _floor((x - lowest) / period) * period


def _narrowed(dtype: DType, x: Expr) -> Expr:
    """Veltkamp's split keeps the leading bits, on a value scaled so that it cannot overflow."""
    if dtype is DType.f32:
        return x + 0
    limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    scale = _select(_less(_abs(x), 1), 1, 2.0**-20)
    spread = x * scale * (2.0 ** (23 - limits.nmant) + 1)
    kept = (spread - (spread - x * scale)) / scale
    if dtype is DType.f16:
        step = float(limits.smallest_subnormal)
        kept = _select(_less(_abs(x), float(limits.smallest_normal)), apply("round", x / step) * step, kept)
    return _select(apply("at_most", _abs(kept), float(limits.max)), kept, x * inf)


_RECIPES: dict[str, Callable[..., Expr]] = {
    "sigmoid": lambda x: const(1) / (apply("exp", -x) + 1),
    "exp2": lambda x: apply("exp", x * log(2)),
    "tanh": _tanh,
    "erf": _erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "pow": _power,
    "round": lambda x: _select(_less(_abs(x), 2**23), _signed(_abs(x) + 2**23 - 2**23, x), x),
    "floor": lambda x: apply("round", x) - _less(x, apply("round", x)),
    "to_int": lambda x: _signed(_floor(_abs(x)), x),
    "floor_divide": _floor_divide,
    "modulo": lambda x, y: _select(_equal(y, 0), 0, x - _floor_divide(x, y) * y),
    "quotient": _quotient,
    "remainder": lambda x, y: _select(_less(_abs(x), _abs(y)), x, x - _quotient(x, y) * y),
    "and": lambda x, y: x * y,
    "or": partial(apply, "max"),
    "xor": lambda x, y: _abs(x - y),
    "as_u8": partial(_wrapped, 8, 0),
    "as_i8": partial(_wrapped, 8, -128),
    "as_i32": lambda x: x + 0,
}


def _expansion(new: Rewriter, node: TileNode, primitives: Collection[str], recipe: Expr | None = None) -> int:
    def visit(step: Expr, args: list[int]) -> int:
        if step.op in ("tensor", "const"):
            literal = TileNode("real", dtype=DType.f32, text=repr(step.value))
            return node.args[step.index] if step.op == "tensor" else new.add(literal)
        made = new.apply(step.op, *args, dtype=DType.bool if step.op in COMPARISONS else DType.f32)
        return made if step.op in primitives else _expansion(new, new[made], primitives)

    if node.op == "cast":
        recipe = _narrowed(node.dtype, tensor(0))
    elif node.op not in _RECIPES:
        raise PlanError(f"the vector unit has no way to compute {node.op}, at line {node.line}")
    recipe = recipe or _RECIPES[node.op](*map(tensor, range(len(node.args))))
    if node.op == "remainder":  # by zero
        recipe = _select(_equal(tensor(1), 0), nan if node.dtype in FLOATS else 0, recipe)
    result = fold(recipe, visit)
    return result if new[result].dtype is node.dtype else new.apply("broadcast", result, dtype=node.dtype)


def _thin_product(new: Rewriter, node: TileNode, primitives: Collection[str]) -> int:
    """One with a side of 1 is a sum of products on the vector unit."""

    def transposed(value: int) -> int:
        return new.add(TileNode("transpose", (value,), new[value].dtype, new[value].axes[::-1]))

    def rounded(value: int) -> int:
        if new[value].dtype is DType(node.text):
            return value
        cast = new.apply("cast", value, dtype=DType(node.text))
        return cast if "cast" in primitives else _expansion(new, new[cast], primitives)

    a, b = map(rounded, node.args[:2])
    if new[a].axes[1] == UNIT:
        result = new.apply("mul", a, b, dtype=DType.f32)
    else:
        side = int(node.axes[1] == UNIT)
        terms = new.apply("mul", *((a, transposed(b)) if side else (transposed(a), b)), dtype=DType.f32)
        result = new.add(TileNode("reduce", (terms,), DType.f32, node.axes, side, "add"))
    return new.apply("add", node.args[2], result, dtype=DType.f32) if node.args[2:] else result


def _masked(x: Expr, mask: int) -> Expr:
    """x & mask, a run of set bits at a time."""
    if mask < 0:
        return x - _masked(x, ~mask)
    runs = [(len(f"{mask:b}") - run.end(), len(f"{mask:b}") - run.start()) for run in re.finditer("1+", f"{mask:b}")]
    return sum((_wrapped(high, 0, x) - _wrapped(low, 0, x) for low, high in runs), const(0))


def _bitwise(node: TileNode, ranges: Sequence[IntegerRange]) -> Expr | None:
    """None for truth values, which have recipes of their own."""
    operands = [ranges[arg] for arg in node.args]
    if all(0 <= each.low <= each.high <= 1 for each in operands):
        return None
    for side, known in enumerate(operands):
        if known.low == known.high:
            both = _masked(x := tensor(1 - side), known.low)
            return both if node.op == "and" else x + known.low - both * (1 if node.op == "or" else 2)
    raise PlanError(f"the vector unit has no `{node.op}` of two integers that both vary, at line {node.line}")


def _before_wrapping(program: TileProgram, node: TileNode, ranges: Sequence[IntegerRange]) -> int | None:
    """The x of ((x - lowest) & mask) + lowest, where that type holds every exact integer but the steps would not."""
    if node.op != "add" or (kept := program[node.args[0]]).op != "and" or (moved := program[kept.args[0]]).op != "sub":
        return None
    lowest = ranges[node.args[1]].low
    expected = {node.args[1]: lowest, moved.args[1]: lowest, kept.args[1]: -2 * lowest - 1}
    is_wrap = lowest.bit_count() == 1 and all(ranges[at][:2] == (value, value) for at, value in expected.items())
    return moved.args[0] if is_wrap and lowest <= -EXACT_INTEGERS else None


def expanded(program: TileProgram, primitives: Collection[str]) -> TileProgram:
    new, plain = Rewriter(program), dict[int, int]()
    indexing, uniform, ranges = computable(program), on_scalar_unit(program), integer_ranges(program)
    for position, old in enumerate(program.nodes):
        node = new.translated(position)
        if old.along:
            node = replace(
                node, args=(*(plain.get(arg, new.moved[arg]) for arg in old.indices), *node.args[len(old.along) :])
            )
        if old.op == "store" and (stored := program.tensors[old.number].dtype) in (DType.i8, DType.u8):
            value = _expansion(new, new[new.apply("to_int", node.args[-1])], primitives)  # conversions would saturate
            node = replace(
                node, args=(*node.indices, _expansion(new, new[new.apply(f"as_{stored}", value)], primitives))
            )
        if position in indexing and position not in uniform:
            plain[position] = new.add(replace(node, args=tuple(plain.get(arg, new.moved[arg]) for arg in old.args)))
        if node.op == "dot" and UNIT in (*node.axes, new[node.args[0]].axes[1]):
            new.moved[position] = _thin_product(new, node, primitives)
        elif position not in uniform and (whole := _before_wrapping(program, old, ranges)) is not None:
            new.moved[position] = new.moved[whole]
        elif position in uniform or not node.is_elementwise or node.op in primitives:
            new.moved[position] = new.add(node)
        else:
            recipe = _bitwise(old, ranges) if node.op in _BITWISE else None
            new.moved[position] = _expansion(new, node, primitives, recipe)
    return new.finish()

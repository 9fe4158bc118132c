"""Makes every change between integers and reals explicit, so that back ends need no rules of promotion."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from tilewright.dtypes import FLOATS, DType
from tilewright.scalar.expr import READS, REDUCTIONS, REMEMBERED, Expr, apply, const, fold, integer, with_args

_COMPARISONS = {"less", "at_most", "equal"}
_ON_EITHER = {"add", "sub", "mul", "max", "min", "abs", "remainder", *REDUCTIONS, *_COMPARISONS}
_ON_INTEGERS = {"quotient", "and", "or", "xor", "random", "gather", "fault", "as_i8", "as_u8", "as_i32"}

_Typed = tuple[Expr, bool]  # an expression, and whether it is real


class _HasType(Protocol):
    @property
    def dtype(self) -> DType: ...


def _is_whole(typed: _Typed) -> bool:
    node, is_real = typed
    return not is_real or (node.op == "const" and node.value.is_integer() and abs(node.value) < 2**63)


def _as_real(typed: _Typed) -> Expr:
    node, is_real = typed
    return node if is_real else const(node.index) if node.op == "int" else apply("to_real", node)


def _as_integer(typed: _Typed) -> Expr:
    node, is_real = typed
    return node if not is_real else integer(int(node.value)) if _is_whole(typed) else apply("to_int", node)


def _as_truth(typed: _Typed) -> Expr:
    zero = const(0) if typed[1] else integer(0)
    return apply("xor", apply("equal", typed[0], zero), integer(1))


def _alike(args: Sequence[_Typed]) -> tuple[list[Expr], bool]:
    """A whole constant is an integer beside integers. Any other real makes the integers reals."""
    is_real = all(real for _, real in args) or not all(map(_is_whole, args))
    return [*map(_as_real if is_real else _as_integer, args)], is_real


@lru_cache(REMEMBERED)
def settle(expr: Expr, dtypes: tuple[DType, ...], result: DType) -> Expr:
    """`expr` over tensors of `dtypes`, with conversions added, as a value to be stored as `result`."""

    def visit(node: Expr, args: list[_Typed]) -> _Typed:
        if node.op in _ON_INTEGERS or node.op in READS:
            return with_args(node, [*map(_as_integer, args)]), node.op in READS and dtypes[node.index] in FLOATS
        if node.op == "select":
            choices, is_real = _alike(args[1:])
            return apply("select", _as_truth(args[0]) if args[0][1] else args[0][0], *choices), is_real
        if node.op in _ON_EITHER:
            alike, is_real = _alike(args)
            return with_args(node, alike), is_real and node.op not in _COMPARISONS
        if node.op == "to_real":
            return _as_real(args[0]), True
        if node.op in ("floor", "round", "to_int") and not args[0][1]:
            return args[0]
        return with_args(node, [*map(_as_real, args)]), node.op not in ("int", "size", "to_int")

    typed = fold(expr, visit)
    if result is DType.bool:
        return typed[0] if typed[0].op in _COMPARISONS else _as_truth(typed)
    return _as_real(typed) if result in FLOATS else _as_integer(typed)


def is_real(expr: Expr, inputs: Sequence[_HasType]) -> bool:
    """Of a settled expression over those tensors."""
    if expr.op in READS:
        return inputs[expr.index].dtype in FLOATS
    if expr.op in ("int", "size", "argument", "to_int", *_COMPARISONS):
        return False
    return expr.op == "to_real" or not expr.args or is_real(expr.args[-1], inputs)

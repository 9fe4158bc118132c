"""The expression tree, and the one walk that gives it a meaning."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import copysign
from typing import TypeVar

from msgspec import Struct

from tilewright.dtypes import DType
from tilewright.sizes import Size

T = TypeVar("T")
REMEMBERED = 4096  # results of rewriting expressions: a model repeats the same few in every layer


class Expr(Struct, frozen=True, omit_defaults=True, cache_hash=True, forbid_unknown_fields=True):
    """An operation on `args`, or a leaf.

    The leaves are `const` (its `value`), `int` (its `index`), `acc` (a contraction's sum), `tensor` (an
    element of the tensor at `index`) and `scalar` (the run-time number at `index`). A `gather` is a `tensor`
    with more axes than the others: its `args` index those, each clamped into range. In a graph, `size` is an
    integer whose `index` is known only when a call is made. A kernel is given it, as the `argument` at `index`.

    A value is a real or a 64-bit integer, and a comparison gives the integer 0 or 1. `as_f16` and the other
    `NARROWINGS` give what a tensor of that type would hold of it.
    """

    op: str
    args: tuple[Expr, ...] = ()
    index: int = 0
    value: float = 0.0

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __neg__(self) -> Expr:
        return apply("mul", self, -1)


ACC = Expr("acc")
READS = ("tensor", "gather")
# Each combines its argument over a whole row, by the operation that it maps to.
REDUCTIONS = {"row_sum": "add", "row_product": "mul", "row_max": "max", "row_min": "min"}
NARROWINGS = {f"as_{dtype}": dtype for dtype in DType if dtype not in (DType.f64, DType.i64, DType.bool)}
# A last bit of an argument can change these results by a whole step.
STEPS = ("floor", "round", "remainder", "to_int")


def tensor(index: int) -> Expr:
    return Expr("tensor", index=index)


def scalar(index: int) -> Expr:
    return Expr("scalar", index=index)


def const(value: float) -> Expr:
    """−0 has an `index` of 1: it equals 0, and the two would otherwise share every cache."""
    return Expr("const", index=int(value == 0 and copysign(1, value) < 0), value=float(value))


def integer(value: int) -> Expr:
    return Expr("int", index=value)


def size(value: int) -> Expr:
    return Expr("size" if isinstance(value, Size) else "int", index=value)


def apply(op: str, *args: Expr | float) -> Expr:
    return Expr(op, tuple(arg if isinstance(arg, Expr) else const(arg) for arg in args))


def with_args(node: Expr, args: Sequence[Expr]) -> Expr:
    return Expr(node.op, tuple(args), node.index, node.value) if args else node


def fold(expr: Expr, visit: Callable[[Expr, list[T]], T], known: dict[Expr, T] | None = None) -> T:
    """Visits each distinct node that is not yet `known` once, with its arguments' results, and records it there."""
    values = {} if known is None else known
    if expr not in values:
        values[expr] = visit(expr, [fold(arg, visit, values) for arg in expr.args])
    return values[expr]


@lru_cache(REMEMBERED)
def nodes(expr: Expr) -> tuple[Expr, ...]:
    """Each distinct node once, arguments before their users."""
    seen: dict[Expr, None] = {}
    fold(expr, lambda *_: None, seen)
    return tuple(seen)


def telling_operations(expr: Expr) -> list[str]:
    """The few that best tell a kernel from others, for its name."""
    used = dict.fromkeys(node.op for node in nodes(expr) if node.args and node.op not in NARROWINGS)
    return sorted(used, key=lambda op: op in ("add", "sub", "mul", "div", "to_real"))[:4]


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return fold(expr, with_args, dict(replacements))


@lru_cache(REMEMBERED)
def renumber(expr: Expr, indices: Sequence[int]) -> Expr:
    """The same expression, reading tensor `indices[i]` where it read tensor i."""

    def visit(node: Expr, args: list[Expr]) -> Expr:
        return Expr(node.op, tuple(args), indices[node.index]) if node.op in READS else with_args(node, args)

    return fold(expr, visit)


def interpret(expr: Expr, operations: Mapping[str, Callable[..., T]], leaf: Callable[[Expr], T]) -> T:
    """Evaluates `expr` over arrays, vector registers or source text. A shared node is evaluated once."""
    return fold(expr, lambda node, args: operations[node.op](*args) if args else leaf(node))

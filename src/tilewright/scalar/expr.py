"""The expression tree, and the one walk that gives it a meaning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec import Struct

T = TypeVar("T")


class Expr(Struct, frozen=True, omit_defaults=True, cache_hash=True, forbid_unknown_fields=True):
    """An operation on `args`, or a leaf.

    The leaves are `const` (its `value`), `acc` (a contraction's sum), `tensor` (an element of the
    tensor at `index`) and `scalar` (the run-time number at `index`).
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


ACC = Expr("acc")


def tensor(index: int) -> Expr:
    return Expr("tensor", index=index)


def scalar(index: int) -> Expr:
    return Expr("scalar", index=index)


def apply(op: str, *args: Expr | float) -> Expr:
    return Expr(op, tuple(arg if isinstance(arg, Expr) else Expr("const", value=float(arg)) for arg in args))


def nodes(expr: Expr) -> list[Expr]:
    """Each distinct node once, arguments before their users."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    visit(expr)
    return list(seen)


def interpret(expr: Expr, operations: Mapping[str, Callable[..., T]], leaf: Callable[[Expr], T]) -> T:
    """Evaluates `expr` over arrays, vector registers or source text. A shared node is evaluated once."""
    values: dict[Expr, T] = {}
    for node in nodes(expr):
        values[node] = operations[node.op](*(values[arg] for arg in node.args)) if node.args else leaf(node)
    return values[expr]

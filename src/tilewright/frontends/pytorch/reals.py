"""Floats that follow from open sizes, such as `math.sqrt(x.shape[1])`. As Python floats they would fix those sizes."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from tilewright.dtypes import DType
from tilewright.graph.builder import Builder
from tilewright.graph.views import View
from tilewright.scalar.expr import Expr, apply, const, nodes, size
from tilewright.scalar.functions import power
from tilewright.sizes import Size

_FUNCTIONS: dict[Any, Callable[..., Expr]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    **dict.fromkeys((math.sqrt, torch.sym_sqrt), partial(apply, "sqrt")),
    operator.pow: power,
    torch.sym_float: lambda x: x,
}
# These treat a tensor of no axes as they do a number.
_ARITHMETIC = {
    getattr(getattr(torch.ops.aten, name), overload)
    for name in ("add", "sub", "mul", "div")
    for overload in ("Tensor", "Scalar")
}
# And the translations of these take one wherever they take a number.
_TAKING_VIEWS = {
    getattr(torch.ops.aten, name)
    for name in ("arange", "clamp", "clamp_max", "clamp_min", "full", "full_like", "new_full", "scalar_tensor")
}


class Values(dict[Any, Any]):
    """What each traced node is. Such a float stays an expression until something needs it as a number."""

    def __init__(self, g: Builder) -> None:
        self._reals: dict[Any, Expr] = {}
        self._computed: Callable[[Expr], View] = cache(lambda expr: g.map(lambda: expr, dtype=DType.f64))

    def __missing__(self, node: Any) -> Any:
        if node not in self._reals:
            raise KeyError(node)
        return self.setdefault(node, node.target(*torch.fx.map_arg(node.args, self.__getitem__)))

    def _term(self, arg: Any) -> Expr | None:
        if isinstance(arg, torch.fx.Node) and arg in self._reals:
            return self._reals[arg]
        value = self[arg] if isinstance(arg, torch.fx.Node) else arg
        if isinstance(value, Size):
            return apply("to_real", size(value))  # type: ignore[arg-type]
        return const(value) if isinstance(value, int | float) else None

    def defer(self, node: Any) -> bool:
        """Whether the node is such a float."""
        if not isinstance(node.meta.get("val"), torch.SymFloat) or node.target not in _FUNCTIONS:
            return False
        terms = [self._term(arg) for arg in node.args]
        expr = _FUNCTIONS[node.target](*terms) if all(terms) else const(0)
        if any(each.op == "size" for each in nodes(expr)):
            self._reals[node] = expr
        return node in self._reals

    def operand(self, user: Any, node: Any) -> Any:
        """Where it can, a kernel computes it, in f64 as Python would."""
        is_operand = user.target in _ARITHMETIC and user.args[1] is node and node not in user.kwargs.values()
        is_operand |= getattr(user.target, "overloadpacket", None) in _TAKING_VIEWS
        return self._computed(self._reals[node]) if is_operand and node in self._reals else self[node]

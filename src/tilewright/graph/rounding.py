"""Which values must be narrowed to their own type, even where fusion keeps them in a wider register.

An integer always wraps, and fp8 always rounds. A 16-bit float may keep f32 from one arithmetic step to the next. It is
rounded at a cast, and on the whole way into a comparison or any other step function, where its last bit could decide
the result.
"""

from dataclasses import replace
from functools import lru_cache

from tilewright.dtypes import WIDE_FLOATS, DType
from tilewright.graph.nodes import Computation, Graph, Map, Node
from tilewright.graph.views import Buffer
from tilewright.scalar.expr import NARROWINGS, READS, REMEMBERED, STEPS, Expr, apply, fold, nodes, tensor, with_args

_CASTS = (tensor(0), apply("to_real", tensor(0)))
_SELECTIONS = ("select", "max", "min", "row_max", "row_min")  # each gives one of its arguments


def narrowed(expr: Expr, dtype: DType) -> Expr:
    op = f"as_{dtype}"
    return apply(op, expr) if op in NARROWINGS and expr.op != op else expr


def _is_cast(node: Computation) -> bool:
    return isinstance(node, Map) and node.expr in _CASTS and node.operands[0].dtype is not node.out.dtype


def _is_step(node: Computation) -> bool:
    terms = nodes(node.expr)
    has_counts = any(term.op == "to_real" and term.args[0].args for term in terms)  # as in a sign
    return node.out.dtype not in WIDE_FLOATS or has_counts or any(term.op in STEPS for term in terms)


def with_narrowings(graph: Graph) -> Graph:
    """Each node whose result must be narrowed says so in its expression, so that fusion cannot lose it."""
    exact: set[Buffer] = set()
    cast: set[Buffer] = set()
    result: list[Node] = []
    for node in reversed(graph.nodes):
        if isinstance(node, Computation):
            out, is_cast = node.out, _is_cast(node)
            if out.buffer in exact or _is_step(node):
                exact |= {view.buffer for view in node.operands}
            if is_cast:
                cast |= {out.buffer, node.operands[0].buffer}
            is_16_bits = out.dtype in (DType.bf16, DType.f16)
            if out.dtype not in WIDE_FLOATS or (is_16_bits and (out.buffer in exact or out.buffer in cast)):
                node = replace(node, expr=narrowed(node.expr, out.dtype))
        result.append(node)
    return replace(graph, nodes=result[::-1])


@lru_cache(REMEMBERED)
def _simplified(expr: Expr, dtypes: tuple[DType, ...], result: DType) -> Expr:
    def holds(node: Expr, dtype: DType) -> bool:
        if node.op in _SELECTIONS:
            return all(holds(arg, dtype) for arg in node.args[-2:])
        return (dtypes[node.index] if node.op in READS else NARROWINGS.get(node.op)) is dtype

    def visit(node: Expr, args: list[Expr]) -> Expr:
        return args[0] if node.op in NARROWINGS and holds(args[0], NARROWINGS[node.op]) else with_args(node, args)

    expr = fold(expr, visit)
    return expr.args[0] if NARROWINGS.get(expr.op) is result else expr


def _without_idle_narrowings(node: Node) -> Node:
    if not isinstance(node, Computation):
        return node
    return replace(node, expr=_simplified(node.expr, tuple(view.dtype for view in node.operands), node.out.dtype))


def without_idle_narrowings(graph: Graph) -> Graph:
    """Drops those of values that have their type already, and those that the store does anyway."""
    return replace(graph, nodes=[_without_idle_narrowings(node) for node in graph.nodes])

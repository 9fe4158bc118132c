"""Two halves of a concatenation that read alike, as in `rotate_half`, become one map, which fusion can then take."""

from dataclasses import replace

import numpy as np

from tilewright.graph.constants import constant
from tilewright.graph.nodes import Graph, Map, Node
from tilewright.graph.views import View
from tilewright.scalar.expr import apply, nodes, tensor
from tilewright.sizes import is_always_equal, is_open

_SHORTEST_HALF = 16  # elements: the new axis must not be the one along which vectors lie
_MOST_TERMS = 8  # if the halves differ, every element is computed both ways


def _both(first: View, second: View) -> View | None:
    """Along a new first axis."""
    gap = second.offset - first.offset
    if not is_always_equal(first[:3], second[:3]) or is_open(gap):
        return None
    return first.with_axes([(2, gap), *first.axes])


def _joined(first: Node, second: Node) -> Map | None:
    if not isinstance(first, Map) or not isinstance(second, Map) or first.row_axes or second.row_axes:
        return None
    if len(first.operands) != len(second.operands) or not (out := _both(first.out, second.out)):
        return None
    operands = [view for pair in zip(first.operands, second.operands, strict=True) if (view := _both(*pair))]
    if len(operands) < len(first.operands) or out.strides[0] < _SHORTEST_HALF:
        return None
    if first.expr == second.expr:
        return replace(first, out=out, operands=tuple(operands))
    if len({*nodes(first.expr), *nodes(second.expr)}) > _MOST_TERMS:
        return None
    is_second = constant(np.arange(2)).unsqueeze(*range(1, out.rank)).broadcast(out.shape)
    expr = apply("select", tensor(len(operands)), second.expr, first.expr)
    return replace(first, out=out, expr=expr, operands=(*operands, is_second))


def join_halves(graph: Graph) -> Graph:
    changes: dict[Node, Node | None] = {}
    for first, second in (pair for pair in graph.writers().values() if len(pair) == 2):
        if joined := _joined(first, second):
            changes |= {first: None, second: joined}
    return replace(graph, nodes=[new for node in graph.nodes if (new := changes.get(node, node))])

"""Common subexpressions: a map that repeats an earlier one is dropped, and its readers read that one."""

from dataclasses import replace

from tilewright.graph.nodes import Graph, Map, Node
from tilewright.graph.views import Buffer, View


def drop_duplicates(graph: Graph) -> Graph:
    writers, fixed = graph.writers(), graph.fixed
    firsts: dict[object, Buffer] = {}
    twins: dict[Buffer, Buffer] = {}
    kept: list[Node] = []

    def described(view: View) -> object:
        return view.buffer.constant.key if view.buffer.constant else view.buffer, view.dtype, view[1:]

    for node in graph.nodes:
        if any(view.buffer in twins for view in node.reads):
            node = node.remapped(lambda view: view._replace(buffer=twins.get(view.buffer, view.buffer)))
        if isinstance(node, Map) and (buffer := node.out.buffer) not in fixed and len(writers[buffer]) == 1:
            key = node.expr, node.row_axes, buffer.dtype, buffer.size, node.out[1:], *map(described, node.operands)
            if (first := firsts.setdefault(key, buffer)) is not buffer:
                twins[buffer] = first
                continue
        kept.append(node)
    return replace(graph, nodes=kept)

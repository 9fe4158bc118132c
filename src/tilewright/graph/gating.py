"""Finds the two halves of a gated MLP, once each has its epilogue."""

from dataclasses import replace
from typing import TypeGuard

from tilewright.graph.nodes import ContractionNode, GatedNode, Graph, Node
from tilewright.scalar.expr import renumber


def _is_layer(node: Node) -> TypeGuard[ContractionNode]:
    if not isinstance(node, ContractionNode) or node.windows:
        return False
    return node.b.is_constant and not node.b.is_open and node.b.shape[:2] == (1, 1)


def _joined(gate: Node, up: Node) -> GatedNode | None:
    if not (_is_layer(gate) and _is_layer(up)):
        return None
    others = [side for side in up.operands if side.buffer is not gate.out.buffer]
    if gate.a != up.a or gate.out not in up.operands or len(others) + 1 != len(up.operands):
        return None
    order = (*others, gate.out)
    up = replace(up, operands=order, expr=renumber(up.expr, tuple(map(order.index, up.operands))))
    return GatedNode(up.name, gate, up)


def join_gates(graph: Graph) -> Graph:
    """Only neighbours are joined, so that nothing can have changed what the first one reads."""
    users, fixed, nodes = graph.users(), graph.fixed, list[Node]()
    for node in graph.nodes:
        gated = _joined(nodes[-1], node) if nodes else None
        if gated and len(users[gated.gate.out.buffer]) == 2 and gated.gate.out.buffer not in fixed:
            nodes[-1] = gated
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)

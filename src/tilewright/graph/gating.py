"""Finds the two halves of a gated MLP, which a model may keep in one matrix or in two."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias, TypeGuard

from tilewright.dtypes import FLOATS
from tilewright.graph.fusion import absorb, as_epilogue, suits_epilogue
from tilewright.graph.nodes import ContractionNode, ExpertsNode, GatedNode, Graph, Map, Node
from tilewright.graph.quantization import coded_as, coded_rows
from tilewright.graph.views import View
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import ACC, renumber

Pays: TypeAlias = Callable[[GatedNode], bool]  # whether the machine has one launch for both that is worth having


def _is_layer(node: Node) -> TypeGuard[ContractionNode]:
    if not isinstance(node, ContractionNode) or node.windows:
        return False
    return node.b.is_constant and not node.b.is_open and node.b.shape[:2] == (1, 1)


def _half(whole: ContractionNode, start: int) -> ContractionNode:
    stop = start + whole.out.shape[3] // 2
    b = coded_rows(whole.b, start, stop).unsqueeze(0, 1) if coded_as(whole.b) else whole.b.slice(2, start, stop)
    out = View.allocate(whole.name, Tensor.dense(whole.out.dtype, (*whole.out.shape[:3], stop - start)))
    return replace(whole, b=b, out=out, operands=tuple(side.slice(3, start, stop) for side in whole.operands))


def _half_of_experts(whole: ExpertsNode, read: View) -> ExpertsNode | None:
    """The product whose result is `read`, if that is half of the columns."""
    m, n = whole.out.shape
    for part in (0, n // 2), (n // 2, n), (0, n, 2), (1, n, 2):
        if read == whole.out.slice(1, *part):
            out = View.allocate(whole.name, Tensor.dense(read.dtype, (m, n // 2)))
            return replace(whole, b=whole.b.slice(1, *part), out=out, expr=ACC)
    return None


def _split_experts(whole: ExpertsNode, reader: Node, pays: Pays) -> list[Node] | None:
    if not isinstance(reader, Map) or len(reader.operands) != 2 or not suits_epilogue(reader.expr, whole.a.dtype):
        return None
    gate, up = (_half_of_experts(whole, read) for read in reader.operands)
    if not (gate and up and reader.out.tensor == up.out.tensor):
        return None
    second = absorb(up, replace(reader, operands=(gate.out, up.out)))
    return [gate, second] if second and _joined(gate, second, pays) else None


def _split(whole: Node, reader: Node, pays: Pays) -> list[Node] | None:
    """As two products, if the reader takes one half of the columns from each, and can be the second one's epilogue."""
    if isinstance(whole, ExpertsNode):
        return _split_experts(whole, reader, pays)
    if not (_is_layer(whole) and whole.a.dtype in FLOATS and isinstance(reader, Map)) or whole.out.shape[3] % 2:
        return None
    reads = sorted((view for view in reader.operands if view.buffer is whole.out.buffer), key=lambda view: view.offset)
    if len(reads) != 2:
        return None
    width, halves, moves = whole.out.shape[3] // 2, [], {}
    for start, read in zip((0, width), reads, strict=True):
        halves.append(_half(whole, start))
        if not (moved := read.through(whole.out.slice(3, start, start + width), halves[-1].out)):
            return None
        moves[read] = moved
    second = as_epilogue(halves[1], reader.remapped(lambda view: moves.get(view, view)))
    return [halves[0], second] if second and _joined(halves[0], second, pays) else None


def split_gates(graph: Graph, pays: Pays) -> Graph:
    users, fixed, nodes = graph.users(), graph.fixed, list[Node]()
    for node in graph.nodes:
        made = nodes[-1].writes[0].buffer if nodes and nodes[-1].writes else None
        if made and len(users[made]) == 2 and made not in fixed and (pair := _split(nodes[-1], node, pays)):
            nodes[-1:] = pair
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


def _joined(gate: Node, up: Node, pays: Pays) -> GatedNode | None:
    if isinstance(gate, ExpertsNode) and isinstance(up, ExpertsNode):
        if gate.offsets != up.offsets:
            return None
    elif not (_is_layer(gate) and _is_layer(up)):
        return None
    others = [side for side in up.operands if side.buffer is not gate.out.buffer]
    if gate.a != up.a or gate.out not in up.operands or len(others) + 1 != len(up.operands):
        return None
    order = (*others, gate.out)
    up = replace(up, operands=order, expr=renumber(up.expr, tuple(map(order.index, up.operands))))
    gated = GatedNode(up.name, gate, up)
    return gated if pays(gated) else None


def join_gates(graph: Graph, pays: Pays) -> Graph:
    """Only neighbours are joined, so that nothing can have changed what the first one reads."""
    users, fixed, nodes = graph.users(), graph.fixed, list[Node]()
    for node in graph.nodes:
        gated = _joined(nodes[-1], node, pays) if nodes else None
        if gated and len(users[gated.gate.out.buffer]) == 2 and gated.gate.out.buffer not in fixed:
            nodes[-1] = gated
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)

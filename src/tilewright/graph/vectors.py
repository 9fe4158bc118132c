"""Layers that multiply a single row, as in decoding. Such a kernel waits for memory, so it has time to spare.

Each of its blocks repeats the norm before it, and one launch serves both halves of a gate.
"""

from dataclasses import replace

from tilewright.dtypes import DType
from tilewright.graph.nodes import ContractionNode, Graph, Map, Node, VectorProductNode
from tilewright.graph.quantization import coded_as
from tilewright.graph.rounding import narrowed
from tilewright.ops.tensor import Tensor
from tilewright.ops.vector_product import DEEPEST, DEEPEST_PROLOGUE
from tilewright.scalar.expr import ACC, Expr, nodes, renumber, substitute, tensor

_SHALLOWEST = 256


def _as_vector_product(node: Node) -> Node:
    if not isinstance(node, ContractionNode) or node.windows or any(view.is_open for view in node.arguments):
        return node
    if node.out.shape[:3] != (1, 1, 1) or not node.b.is_constant or coded_as(node.b):
        return node
    x, out, *sides = (view.without((0, 1, 2)) for view in (node.a, node.out, *node.operands))
    deepest = DEEPEST if x.tensor == Tensor.dense(x.dtype, x.shape) else DEEPEST_PROLOGUE
    if not (x.dtype is node.b.dtype and x.dtype in (DType.bf16, DType.f16)):
        return node
    if x.size % 8 or not _SHALLOWEST <= x.size <= deepest:
        return node
    return VectorProductNode(node.name, tensor(0), (x,), (node.b.without((0, 1)),), node.expr, tuple(sides), out)


def _gated(gate: Node, up: VectorProductNode) -> VectorProductNode | None:
    if not isinstance(gate, VectorProductNode) or gate.weights[1:] or gate.prologue != up.prologue:
        return None
    if gate.inputs != up.inputs or [side for side in up.sides if side.buffer is gate.out.buffer] != [gate.out]:
        return None
    sides = (*gate.sides, *(side for side in up.sides if side != gate.out))
    slots = tuple(sides.index(side) if side in sides else len(sides) for side in up.sides)
    passed = {tensor(len(sides)): narrowed(gate.epilogue, gate.out.dtype), ACC: Expr("acc", index=1)}
    epilogue = substitute(renumber(up.epilogue, slots), passed)
    return replace(up, weights=(*gate.weights, *up.weights), epilogue=epilogue, sides=sides)


def _normed(norm: Node, product: VectorProductNode) -> VectorProductNode | None:
    x = product.inputs[0]
    if not isinstance(norm, Map) or not norm.row_axes or product.prologue != tensor(0) or x.size > DEEPEST_PROLOGUE:
        return None
    is_one_row = all(extent == 1 or axis in norm.row_axes for axis, extent in enumerate(norm.out.shape))
    if x.buffer is not norm.out.buffer or norm.out.repeats or not (is_one_row and x.is_rearrangement_of(norm.out)):
        return None
    if any(view.is_open for view in norm.operands) or any(side.buffer is x.buffer for side in product.sides):
        return None
    if any(term.op == "size" for term in nodes(norm.expr)):
        return None
    inputs = [own for view in norm.operands if (own := x.through(norm.out, view))]
    return replace(product, prologue=norm.expr, inputs=tuple(inputs)) if len(inputs) == len(norm.operands) else None


def with_vector_products(graph: Graph) -> Graph:
    """Only neighbours are joined, so that nothing can have changed what the first one reads."""
    users, fixed, done = graph.users(), graph.fixed, list[Node]()
    for position, node in enumerate(map(_as_vector_product, graph.nodes)):
        first = position
        for join in (_gated, _normed):
            if not (isinstance(node, VectorProductNode) and done and len(done[-1].writes) == 1):
                break
            made = done[-1].writes[0].buffer
            is_private = made not in fixed and first - 1 <= users[made][0] and users[made][-1] <= position
            overwrites = any(view.buffer is node.out.buffer for view in done[-1].reads)
            if is_private and not overwrites and (joined := join(done[-1], node)):
                node, first = joined, first - 1
                done.pop()
        done.append(node)
    return replace(graph, nodes=done)

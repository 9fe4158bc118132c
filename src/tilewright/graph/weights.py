"""Passes that rewrite constant weights: scales are folded into them, and those that share an input are joined."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tilewright.dtypes import DType, accumulator
from tilewright.graph.builder import Builder, full
from tilewright.graph.constants import value_of
from tilewright.graph.nodes import ContractionNode, Graph, Node, relocated
from tilewright.graph.operators import along
from tilewright.graph.quantization import coded_as
from tilewright.graph.views import View, memory_order
from tilewright.ops.tensor import MAX_ALIGNMENT
from tilewright.scalar.expr import ACC, Expr, apply, const, nodes, substitute, tensor

_LARGEST_SCALE = 2.0**24  # with more, a weight could leave the range of its type


def _constant_vectors(node: ContractionNode) -> dict[Expr, View]:
    vectors = {tensor(slot): node.per_column(side) for slot, side in enumerate(node.operands) if side.is_constant}
    return {leaf: vector for leaf, vector in vectors.items() if vector}


def _affine_start(node: ContractionNode, vectors: dict[Expr, View]) -> tuple[Expr, Expr]:
    """The largest part of the epilogue that is `scale` · sum + a constant, and through which alone the sum is used."""
    terms, part, scale = nodes(node.expr), ACC, const(1)
    while len(users := [term for term in terms if part in term.args]) == 1:
        (user,) = users
        if user.op not in ("add", "sub", "mul", "div") or (user.op in ("sub", "div") and user.args[0] != part):
            break
        other = user.args[user.args[0] == part]
        if any(not term.args and term.op != "const" and term not in vectors for term in nodes(other)):
            break
        part, scale = user, apply(user.op, scale, other) if user.op in ("mul", "div") else scale
    return part, scale


def _at_zero(g: Builder, node: ContractionNode, expr: Expr) -> View:
    """For each column, a part of the epilogue that reads only constant vectors, where the sum is 0."""
    vectors = _constant_vectors(node)
    leaves, columns = [ACC, *vectors], node.out.shape[node.column_axis]

    def evaluated(*terms: Expr) -> Expr:
        return substitute(expr, dict(zip(leaves, terms, strict=True)))

    wide = accumulator(node.b.dtype)
    return g.map(evaluated, full([columns], 0, wide), *vectors.values(), dtype=wide)


def _fold_scale(node: Node) -> Node:
    if not isinstance(node, ContractionNode) or not node.b.is_constant or node.b.is_open:
        return node
    if coded_as(node.b) or node.b.dtype is DType.f16 or node.b.dtype.itemsize == 1:  # too narrow to take a scale
        return node
    vectors = _constant_vectors(node)
    part, scale = _affine_start(node, vectors)
    if not any(term in vectors for term in nodes(scale)):
        return node
    g = Builder()
    g.name = node.b.buffer.name
    factors = _at_zero(g, node, scale)
    sizes = np.abs(value_of(factors))
    if not ((sizes == 0) | ((sizes > 1 / _LARGEST_SCALE) & (sizes < _LARGEST_SCALE))).all():
        return node
    weights = g.map(Expr.__mul__, node.b, along(factors, node.weight_axis, 4))
    expr = substitute(node.expr, {part: ACC + tensor(len(node.operands))})
    return replace(node, b=weights).computing(expr, [*node.operands, node.spread(_at_zero(g, node, part))])


def fold_scales(graph: Graph) -> Graph:
    """Batch norm, or any other constant scale for each column, moves from the epilogue into the weights."""
    return replace(graph, nodes=[_fold_scale(node) for node in graph.nodes])


def _is_affine(node: ContractionNode) -> bool:
    """Whether its epilogue is sum · a finite number + a constant."""
    part, scale = _affine_start(node, vectors := _constant_vectors(node))
    if (
        part != node.expr
        or node.b.dtype not in (DType.bf16, DType.f16, DType.f32)
        or node.out.dtype is not node.b.dtype
    ):
        return False
    return scale == const(1) or (
        vectors.keys().isdisjoint(nodes(scale)) and bool(np.isfinite(value_of(_at_zero(Builder(), node, scale))).all())
    )


def _with_one_epilogue(products: list[ContractionNode]) -> list[ContractionNode]:
    """If theirs differ, as where only some have a bias, they are affine, and each gets a scale and an offset."""
    if len({(node.expr, *(side.dtype for side in node.operands)) for node in products}) == 1:
        return products
    g, scales = Builder(), [_affine_start(node, _constant_vectors(node))[1] for node in products]
    expr = ACC + tensor(0) if set(scales) == {const(1)} else ACC * tensor(1) + tensor(0)
    return [
        node.computing(expr, [node.spread(_at_zero(g, node, part)) for part in (node.expr, scale)])
        for node, scale in zip(products, scales, strict=True)
    ]


def _joined(products: list[ContractionNode]) -> ContractionNode:
    products = _with_one_epilogue(products)
    g, first = Builder(), products[0]
    g.name = " + ".join(product.name for product in products)
    b = g.concat([product.b for product in products], first.weight_axis)
    shape = list(first.out.shape)
    shape[first.column_axis] = b.shape[first.weight_axis]
    whole = replace(first, name=g.name, b=b, out=g.new(first.out.dtype, shape, memory_order(first.out.strides)))
    sides = zip(*(_constant_vectors(product).values() for product in products), strict=True)
    return replace(whole, operands=tuple(whole.spread(g.concat(vectors, 0)) for vectors in sides))


def merge_products(graph: Graph) -> Graph:
    """Products of one input with constant weights, such as attention's Q, K and V, become one wider product."""
    users, fixed, work = graph.users(), graph.fixed, dict(enumerate(graph.nodes))
    alike: dict[object, list[int]] = defaultdict(list)
    for position, node in work.items():
        if (
            isinstance(node, ContractionNode)
            and node.b.is_constant
            and not node.b.is_open
            and not coded_as(node.b)
            and node.groups == 1
            and len(_constant_vectors(node)) == len(node.operands)
            and node.out.buffer not in fixed
            and node.out.size == node.out.buffer.size
            and node.out.shape[node.column_axis] * node.out.dtype.itemsize % MAX_ALIGNMENT == 0
        ):
            types = tuple(view.dtype for view in (node.b, node.out, *node.operands))
            epilogue = types[:2] if _is_affine(node) else (node.expr, types)
            alike[node.a, node.b.without([node.weight_axis]).shape, node.windows, epilogue].append(position)
    for positions in (positions for positions in alike.values() if len(positions) > 1):
        products = [node for position in positions if isinstance(node := work[position], ContractionNode)]
        whole, start = _joined(products), 0
        changed: dict[int, Node | None] = {}
        for position, product in zip(positions, products, strict=True):
            stop = start + product.out.shape[whole.column_axis]
            part, start = whole.out.slice(whole.column_axis, start, stop), stop
            for user in users[product.out.buffer]:
                if user != position and (reader := changed.get(user, work.get(user))):
                    changed[user] = relocated(reader, product.out, part)
        if None not in changed.values():
            work |= {user: node for user, node in changed.items() if node} | {positions[0]: whole}
            for position in positions[1:]:
                del work[position]
    return replace(graph, nodes=list(work.values()))

"""Constant weights that a model writes as bytes times a scale. They keep their codes, where folding gives floats."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import BYTES, FLOATS, WIDE_FLOATS, DType
from tilewright.graph.constants import recipe_of, value_of
from tilewright.graph.fusion import inline
from tilewright.graph.nodes import ContractionNode, Graph, Map, Node
from tilewright.graph.quantization import coded_as, coded_matrix, why_not_quantized
from tilewright.graph.rounding import narrowed
from tilewright.graph.views import View
from tilewright.ops.coding import Coding
from tilewright.ops.quantized import Codes, adopted
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import NARROWINGS, Expr, const, fold, tensor, with_args

_GROUPS = 256, 128, 64, 32, 16  # that are looked for, after whole columns
_MOST_STEPS = 8


def _with_narrowing(step: Map) -> Map:
    """16-bit floats may keep f32 from one arithmetic step to the next, but not through a cast."""
    is_wider = any(view.dtype.itemsize > step.out.dtype.itemsize for view in step.operands)
    return (
        replace(step, expr=narrowed(step.expr, step.out.dtype))
        if is_wider or step.out.dtype not in WIDE_FLOATS
        else step
    )


def _unfolded(grouped: View) -> Map:
    """As one expression over what is smaller than the matrix, or was not folded."""
    whole = Map("", View.allocate("", Tensor.dense(grouped.dtype, grouped.shape)), tensor(0), (grouped,))
    for _ in range(_MOST_STEPS):
        recipes = (recipe_of(view.buffer) for view in whole.operands if view.strides[2])
        steps = (step for step, *others in filter(None, recipes) if not (others or step.row_axes))
        whole = next(filter(None, (inline(_with_narrowing(step), whole) for step in steps)), whole)
    return whole


def _without_widenings(whole: Map) -> Expr:
    """Any wider type holds a byte, and 32 bits hold what is made of bytes here."""

    def is_byte(node: Expr) -> bool:
        return node.op == "tensor" and whole.operands[node.index].dtype in BYTES

    def visit(node: Expr, args: list[Expr]) -> Expr:
        is_widening = node.op in NARROWINGS and NARROWINGS[node.op].itemsize > 1
        is_idle = node.op in ("to_real", "as_i32") or (is_widening and is_byte(args[0]))
        return args[0] if is_idle else with_args(node, args)

    return fold(whole.expr, visit)


def _as_codes(matrix: View, group: int) -> View | None:
    """If the (n, k) matrix is (bytes − zero) · scale, where those two stay the same within each group."""
    n, k = matrix.shape
    if k % group or not (grouped := matrix.reshaped((n, k // group, group))):
        return None
    whole = _unfolded(grouped)
    product, views = _without_widenings(whole), whole.operands

    def is_shared(term: Expr) -> bool:
        return term.op in ("const", "int") or (term.op == "tensor" and not views[term.index].strides[2])

    if product.op != "mul":
        return None
    centred, scale = sorted(product.args, key=is_shared)
    codes, zero = centred.args if centred.op == "sub" else (centred, const(0))
    if not (codes.op == "tensor" and views[codes.index].dtype in BYTES and is_shared(zero) and is_shared(scale)):
        return None
    if any(view.dtype not in (*FLOATS, *BYTES) or view.dtype is DType.f64 for view in views):  # which f32 would round
        return None
    shift = 128 * (views[codes.index].dtype is DType.u8)

    def for_each_group(term: Expr) -> NDArray[Any]:
        if term.op == "tensor":
            return value_of(views[term.index])[..., 0].T.astype("f4")
        return np.array(term.value if term.op == "const" else term.index, "f4")

    def made() -> Codes:
        values = value_of(views[codes.index]).reshape(n, k).T.astype(np.int16) - shift
        return adopted(values, for_each_group(scale), for_each_group(zero) - shift, 8, group)

    assert matrix.buffer.constant
    key, coding = (
        matrix.buffer.constant.key + repr(matrix[1:]).encode(),
        Coding("int8", group, bool(shift or centred.args)),
    )
    return coded_matrix(matrix.buffer.name, key, Tensor.dense(matrix.dtype, (n, k)), coding, made)


def keep_codes(graph: Graph) -> Graph:
    def kept(node: Node) -> Node:
        if not isinstance(node, ContractionNode) or why_not_quantized(node) or coded_as(node.b):
            return node
        matrix = node.b.without((0, 1))
        found = (_as_codes(matrix, group) for group in (matrix.shape[1], *_GROUPS) if recipe_of(matrix.buffer))
        return replace(node, b=weights.unsqueeze(0, 1)) if (weights := next(filter(None, found), None)) else node

    return replace(graph, nodes=list(map(kept, graph.nodes)))

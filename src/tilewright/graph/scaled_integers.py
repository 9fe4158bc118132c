"""Operands that a model writes as codes times a scale.

Constant weights keep their codes, where folding would give floats. If the other operand is scaled bytes too, as
between ONNX's QuantizeLinear and DequantizeLinear pairs, the bytes are multiplied and their sums are scaled.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import BYTES, FLOATS, WIDE_FLOATS, DType
from tilewright.graph.builder import FEW_CHANNELS, Builder, full
from tilewright.graph.constants import recipe_of, value_of
from tilewright.graph.fusion import inline
from tilewright.graph.integer_products import integer_conv, integer_matmul
from tilewright.graph.nodes import ContractionNode, Graph, Map, Node
from tilewright.graph.quantization import coded_as, coded_matrix, weights_key, why_not_quantized
from tilewright.graph.rounding import narrowed
from tilewright.graph.views import Buffer, View
from tilewright.ops.coding import Format
from tilewright.ops.quantized import Codes, adopted, coding_with
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import NARROWINGS, Expr, fold, integer, tensor, with_args
from tilewright.sizes import is_open

_Writers: TypeAlias = Callable[[Buffer], Sequence[Node]]
_CODES = *BYTES, DType.e4m3
_GROUPS = 256, 128, 64, 32, 16  # that are looked for, after whole columns
_MOST_STEPS = 8
_MOST_DEPTH = 2**31 // 255**2  # whose sums fit in 32 bits


class _Scaled(NamedTuple):
    """(codes − zero) · scale. All three have one shape."""

    codes: View
    zero: View
    scale: View


def _with_narrowing(step: Map) -> Map:
    """16-bit floats may keep f32 from one arithmetic step to the next, but not through a cast."""
    is_wider = any(view.dtype.itemsize > step.out.dtype.itemsize for view in step.operands)
    return (
        replace(step, expr=narrowed(step.expr, step.out.dtype))
        if is_wider or step.out.dtype not in WIDE_FLOATS
        else step
    )


def _unfolded(x: View, axes: Sequence[int], writers: _Writers) -> Map:
    """As one expression over codes, and over what stays the same along the `axes`, as far as that is possible."""

    def inlined(view: View) -> Map | None:
        steps = writers(view.buffer) if any(view.strides[axis] for axis in axes) else ()
        if len(steps) != 1 or not isinstance(step := steps[0], Map) or step.row_axes:
            return None
        if step.expr == tensor(0) and step.operands[0].dtype is view.dtype:
            return inline(step, whole)
        return None if view.dtype in _CODES else inline(_with_narrowing(step), whole)

    whole = Map("", View.allocate("", Tensor.dense(x.dtype, x.shape)), tensor(0), (x,))
    for _ in range(_MOST_STEPS):
        if not (further := next(filter(None, map(inlined, whole.operands)), None)):
            break
        whole = further
    return whole


def _without_widenings(whole: Map) -> Expr:
    """Any wider type holds a code, and 32 bits hold what is made of bytes here."""

    def is_code(node: Expr) -> bool:
        return node.op == "tensor" and whole.operands[node.index].dtype in _CODES

    def visit(node: Expr, args: list[Expr]) -> Expr:
        is_widening = node.op in NARROWINGS and NARROWINGS[node.op].itemsize > 1
        is_idle = node.op in ("to_real", "as_i32") or (is_widening and is_code(args[0]))
        return args[0] if is_idle else with_args(node, args)

    return fold(whole.expr, visit)


def _as_scaled(x: View, axes: Sequence[int], writers: _Writers = recipe_of) -> _Scaled | None:
    """If its zero point and its scale stay the same along the `axes`."""
    whole = _unfolded(x, axes, writers)
    product, views = _without_widenings(whole), whole.operands

    def is_shared(term: Expr) -> bool:
        if term.op == "tensor":
            return not any(views[term.index].strides[axis] for axis in axes)
        return term.op == "const" or (term.op == "int" and abs(term.index) < 256)

    def view_of(term: Expr) -> View:
        if term.op == "tensor":
            return views[term.index]
        return full(x.shape, term.value, DType.f32) if term.op == "const" else full(x.shape, term.index, DType.i32)

    if product.op != "mul":
        return None
    centred, scale = sorted(product.args, key=is_shared)
    codes, zero = centred.args if centred.op == "sub" else (centred, integer(0))
    if not (codes.op == "tensor" and views[codes.index].dtype in _CODES and is_shared(zero) and is_shared(scale)):
        return None
    if any(view.dtype not in (*FLOATS, *BYTES) or view.dtype is DType.f64 for view in views):  # which f32 would round
        return None
    return _Scaled(views[codes.index], view_of(zero), view_of(scale))


def _format_of(codes: NDArray[Any]) -> tuple[Format, int]:
    """The narrowest that holds them, and what they must gain to be in its range."""
    if codes.dtype.kind not in "iu":
        return "fp8", 0
    least, most = int(codes.min()), int(codes.max())
    if least >= -8 and most < 8:
        return "int4", 8
    return ("int4", 0) if least >= 0 and most < 16 else ("int8", -128 * (codes.dtype.kind == "u"))


def _as_codes(matrix: View, group: int) -> View | None:
    """If the (n, k) matrix is scaled codes, in groups of that length."""
    n, k = matrix.shape
    if k % group or not (grouped := matrix.reshaped((n, k // group, group))) or not (found := _as_scaled(grouped, [2])):
        return None
    scales, zeros = (value_of(each)[..., 0].T.astype("f4") for each in (found.scale, found.zero))
    format, gain = _format_of(values := value_of(found.codes))
    if not Codes.can_hold(scales, zeros) or (format == "fp8" and (zeros.any() or np.isnan(values).any())):
        return None
    coding = coding_with(format, group, zeros + gain)

    def made() -> Codes:
        values = value_of(found.codes).reshape(n, k).T.astype("f4" if format == "fp8" else "i2") + gain
        return adopted(values, scales, zeros + gain, 8 // coding.steps_in_byte, group)

    return coded_matrix(matrix.buffer.name, weights_key(matrix), Tensor.dense(matrix.dtype, (n, k)), coding, made)


def _with_kept_codes(node: ContractionNode) -> ContractionNode:
    if why_not_quantized(node):
        return node
    matrix = node.b.without((0, 1))
    found = (_as_codes(matrix, group) for group in (matrix.shape[1], *_GROUPS))
    return replace(node, b=weights.unsqueeze(0, 1)) if (weights := next(filter(None, found), None)) else node


def _as_scaled_bytes(x: View, axes: Sequence[int], writers: _Writers) -> _Scaled | None:
    """With a zero point that is a byte too. The `axes` are dropped from it, and from the scale."""
    if x.dtype is not DType.f32 or not (found := _as_scaled(x, axes, writers)) or found.codes.dtype not in BYTES:
        return None
    codes, zero, scale = found
    if zero.dtype is DType.i32:  # a literal
        limits, value = np.iinfo(codes.dtype.numpy), int(value_of(zero.with_axes([])))
        zero = full(x.shape, value, codes.dtype) if limits.min <= value <= limits.max else zero
    return _Scaled(codes, zero.without(axes), scale.without(axes)) if zero.dtype is codes.dtype else None


def _as_integer_product(node: ContractionNode, writers: _Writers) -> list[Node] | None:
    depth = node.problem.extents[3]
    is_dense = node.groups == 1 and node.a.shape[1] > FEW_CHANNELS if node.windows else node.b.shape[:2] == (1, 1)
    if not is_dense or is_open(depth) or depth > _MOST_DEPTH:
        return None
    b = _as_scaled_bytes(node.b, (1, 2, 3) if node.windows else (0, 1, 3), recipe_of)
    if not b or not (a := _as_scaled_bytes(node.a, range(4), writers)):
        return None
    g = Builder()
    g.name = node.name
    if node.windows:
        sums = integer_conv(g, a.codes, b.codes, a.zero, b.zero, node.windows)
    else:
        sums = integer_matmul(g, a.codes, b.codes.swap(), a.zero, b.zero)
    scales = g.map(Expr.__mul__, a.scale, b.scale, dtype=DType.f32)
    g.compute(node.out, tensor(0) * tensor(1), [sums, node.spread(scales)])
    return g.nodes


def keep_codes(graph: Graph) -> Graph:
    writers, nodes = graph.writers(), list[Node]()
    for node in graph.nodes:
        if isinstance(node, ContractionNode) and recipe_of(node.b.buffer) and not (node.b.is_open or coded_as(node.b)):
            nodes += _as_integer_product(node, lambda buffer: writers.get(buffer, ())) or [_with_kept_codes(node)]
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)

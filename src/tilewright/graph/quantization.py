"""Quantised weights in a graph. They are constants like any other, which the CPU stores and reads as their codes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from hashlib import blake2b

from tilewright.dtypes import FLOATS, DType
from tilewright.graph.builder import Builder
from tilewright.graph.constants import value_of
from tilewright.graph.nodes import ContractionNode, Graph, Node
from tilewright.graph.views import Constant, View
from tilewright.hardware.machine import Machine
from tilewright.ops.coding import Coding, Format
from tilewright.ops.quantized import Codes, coding_for, quantized
from tilewright.ops.tensor import Tensor

_HEAD_WIDTH = 4  # a last layer that is so many times wider than deep spans a vocabulary
_LEAST_SIDE = 32  # a smaller matrix would hardly shrink, beside its scales and its padding


@dataclass(eq=False)
class Coded(Constant):
    """A dense matrix of n `rows` by k. `codes` is called only when the weights are needed."""

    rows: int = field(kw_only=True)
    coding: Coding = field(kw_only=True)
    codes: Callable[[], Codes] = field(kw_only=True)


def coded_matrix(name: str, key: bytes, dense: Tensor, coding: Coding, codes: Callable[[], Codes]) -> View:
    """`key` names what the codes are made from."""

    def forced() -> Codes:
        return replace(codes(), coding=coding)  # its zero points may all turn out to be the usual one

    key = blake2b(key + f"{dense} {coding}".encode(), digest_size=16).digest()
    known = Coded(key, rows=dense.shape[0], coding=coding, codes=forced)
    known.load = lambda: codes().values().T.astype(dense.dtype.numpy).ravel()
    return View.allocate(name, dense, known)


def coded_as(weights: View) -> Coded | None:
    """Only if the view is the whole matrix, as it was coded."""
    known, matrix = weights.buffer.constant, weights.without(range(len(weights.shape) - 2))
    is_whole = matrix.size == weights.size == weights.buffer.size and matrix.strides == (matrix.shape[-1], 1)
    return known if isinstance(known, Coded) and is_whole and known.rows == matrix.shape[0] else None


def stored_codes(weights: View, machine: Machine) -> Coded | None:
    """`weights` are as `prepack` takes them. Other machines store the values that the codes stand for."""
    is_read_so = machine.kind == "cpu" and len(weights.shape) == 2 and weights.dtype is not DType.f64
    return coded_as(weights) if is_read_so else None


def why_not_quantized(node: ContractionNode) -> str | None:
    if node.windows:
        return "it is a convolution"
    if not node.b.buffer.constant or node.b.is_open or node.b.shape[:2] != (1, 1):
        return "its right operand is not one constant matrix"
    if node.b.dtype not in FLOATS or node.b.dtype is DType.f64:
        return f"it is in {node.b.dtype}"
    return f"its weights have a side under {_LEAST_SIDE}" if min(node.b.shape[2:]) < _LEAST_SIDE else None


def quantize_weights(graph: Graph, format: Format) -> Graph:
    """A language model's head takes int8 whatever the format, as outliers in its input magnify every error."""
    outputs = {view.buffer for view in graph.outputs.values()}

    def converted(node: Node) -> Node:
        if not isinstance(node, ContractionNode) or why_not_quantized(node) or coded_as(node.b):
            return node
        matrix, known = node.b.without((0, 1)), node.b.buffer.constant
        assert known
        n, k = matrix.shape
        own: Format = "int8" if node.out.buffer in outputs and n > _HEAD_WIDTH * k else format
        key, coding = known.key + repr(matrix[1:]).encode(), coding_for(own, k)
        dense = Tensor.dense(matrix.dtype, matrix.shape)
        weights = coded_matrix(matrix.buffer.name, key, dense, coding, lambda: quantized(value_of(matrix).T, own))
        return replace(node, b=weights.unsqueeze(0, 1))

    return replace(graph, nodes=list(map(converted, graph.nodes)))


def with_integer_products_in_f64(graph: Graph) -> Graph:
    """For machines with no kernel for bytes. Their sums are exact in f64."""
    g = Builder()
    for node in graph.nodes:
        if isinstance(node, ContractionNode) and node.a.dtype not in FLOATS:
            g.name = node.name
            a, b, sums = g.cast(node.a, DType.f64), g.cast(node.b, DType.f64), g.new(DType.f64, node.out.shape)
            g.nodes.append(replace(node, a=a, b=b, out=sums))
            g.copy_into(node.out, g.cast(sums, DType.i64))
        else:
            g.nodes.append(node)
    return replace(graph, nodes=g.nodes)

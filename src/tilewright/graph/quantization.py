"""Quantised weights in a graph. They are constants like any other, which are stored and read as their codes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import BYTES, FLOATS, WIDE_FLOATS, DType
from tilewright.graph.builder import Builder
from tilewright.graph.constants import value_of
from tilewright.graph.fusion import fuse_sweeps
from tilewright.graph.nodes import ContractionNode, ExpertsNode, Graph, Layer, Map, Node
from tilewright.graph.views import Constant, View
from tilewright.hardware.machine import Gpu, Machine
from tilewright.ops.coding import Coding, Format
from tilewright.ops.contraction import EXACT_SUM
from tilewright.ops.matmul import Matmul
from tilewright.ops.quantized import (
    DYNAMIC,
    Codes,
    activation_code,
    activation_scale,
    checked_format,
    coding_for,
    packed_in_turn,
    quantized,
)
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import ACC, apply, substitute, tensor

_HEAD_WIDTH = 4  # a last layer that is so many times wider than deep spans a vocabulary
_LEAST_SIDE = 32  # a smaller matrix would hardly shrink, beside its scales and its padding


@dataclass(eq=False)
class Coded(Constant):
    """A dense matrix of n `rows` by k. `codes` is called only when the weights are needed.

    Where a GPU would be far slower on codes than on floats, it keeps them only if that `was_asked` for.
    """

    rows: int = field(kw_only=True)
    coding: Coding = field(kw_only=True)
    codes: Callable[[], Codes] = field(kw_only=True)
    was_asked: bool = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class RowCodes(Map):
    """It quantises activations for products. The node before it finds the scales of their rows."""


def coded_matrix(
    name: str, key: bytes, dense: Tensor, coding: Coding, codes: Callable[[], Codes], was_asked: bool = False
) -> View:
    """`key` names what the codes are made from."""

    def forced() -> Codes:
        return replace(codes(), coding=coding)  # its zero points may all turn out to be the usual one

    key = blake2b(key + f"{dense} {coding}".encode(), digest_size=16).digest()
    known = Coded(key, rows=dense.shape[0], coding=coding, codes=forced, was_asked=was_asked)
    known.load = lambda: codes().values().T.astype(dense.dtype.numpy).ravel()
    return View.allocate(name, dense, known)


def coded_as(weights: View) -> Coded | None:
    """Only if the view is the whole matrix, as it was coded."""
    known, matrix = weights.buffer.constant, weights.without(range(len(weights.shape) - 2))
    is_whole = matrix.size == weights.size == weights.buffer.size and matrix.strides == (matrix.shape[-1], 1)
    return known if isinstance(known, Coded) and is_whole and known.rows == matrix.shape[0] else None


def coded_rows(weights: View, start: int, stop: int) -> View:
    """Some of the n rows of a coded matrix, as a matrix of their own."""
    whole = coded_as(weights)
    assert whole

    def codes() -> Codes:
        each = whole.codes()
        return Codes(each.coding, *(part[:, start:stop] for part in (each.codes, each.scales, each.zeros)))

    dense, key = Tensor.dense(weights.dtype, (stop - start, weights.shape[-1])), whole.key + str(start).encode()
    return coded_matrix(weights.buffer.name, key, dense, whole.coding, codes, whole.was_asked)


def is_hopper(machine: Machine) -> bool:
    return isinstance(machine, Gpu) and machine.capability == 90


def stored_codes(weights: View, machine: Machine) -> Coded | None:
    """`weights` are as `prepack` takes them. If None, the values that the codes stand for are stored."""
    coded = coded_as(weights) if len(weights.shape) == 2 and weights.dtype is not DType.f64 else None
    if not coded or machine.kind == "cpu" or coded.was_asked:
        return coded
    is_fast = is_hopper(machine) and weights.dtype.itemsize == 2 and coded.coding.suits_wgmma(weights.shape[1])
    return coded if is_fast else None


def is_quantized(node: Layer) -> bool:
    return node.b.dtype.itemsize == 1 or bool(coded_as(node.b))


def why_not_quantized(node: Layer) -> str | None:
    if isinstance(node, ContractionNode) and node.windows:
        return "it is a convolution"
    if not node.b.buffer.constant or node.b.is_open or (node.b.rank == 4 and node.b.shape[:2] != (1, 1)):
        return "its right operand is not one constant matrix"
    if node.b.dtype not in WIDE_FLOATS or node.b.dtype is DType.f64:
        return f"it is in {node.b.dtype}"
    return f"its weights have a side under {_LEAST_SIDE}" if min(node.b.shape[-2:]) < _LEAST_SIDE else None


def weights_key(weights: View) -> bytes:
    assert weights.buffer.constant
    return weights.buffer.constant.key + repr(weights[1:]).encode()


def _with_coded_weights(node: ContractionNode, format: Format) -> ContractionNode:
    matrix = node.b.without((0, 1))
    dense, coding = Tensor.dense(matrix.dtype, matrix.shape), coding_for(format, matrix.shape[1])
    codes = coded_matrix(
        matrix.buffer.name, weights_key(matrix), dense, coding, lambda: quantized(value_of(matrix).T, format), True
    )
    return replace(node, b=codes.unsqueeze(0, 1), precision=None)


def _with_coded_experts(node: ExpertsNode, format: Format) -> ExpertsNode:
    (experts, n, k), weights = node.b.shape, node.b
    coding = coding_for(format, k)

    def load() -> NDArray[np.uint8]:
        return packed_in_turn([replace(quantized(each.T, format), coding=coding) for each in value_of(weights)])

    known = Constant(blake2b(weights_key(weights) + format.encode(), digest_size=16).digest(), load)
    packed = View.allocate(weights.buffer.name, Tensor.dense(DType.u8, [experts * coding.nbytes(n, k)]), known)
    return replace(node, b=packed, coding=coding)


def _by_rows(x: View, format: Format) -> tuple[View, View, Sequence[Node]]:
    """Codes, the scale of each row, and the nodes that make them, which a constant needs none of."""
    g, dtype = Builder(), DType.i8 if format == "int8" else DType.e4m3
    g.name = f"{x.buffer.name}, in {format}"
    sizes = g.reduce("row_max", g.map(partial(apply, "abs"), x, dtype=DType.f32), [-1])
    scales = g.map(partial(activation_scale, dtype=dtype), sizes)
    codes = g.map(partial(activation_code, dtype=dtype), x, scales, dtype=dtype)
    if x.is_constant and not codes.tensor.is_contiguous_along(-1):
        codes = g.copy(codes)
    makers = fuse_sweeps(Graph({}, {"codes": codes, "scales": scales}, g.nodes)).nodes
    return codes, scales, [RowCodes(**vars(node)) if codes in node.writes else node for node in makers]


def _with_rounded_rows(
    node: ContractionNode, format: Format, a: View, a_scales: View, machine: Machine
) -> ContractionNode:
    """A CPU has no instruction for fp8, and expands its codes fastest."""
    factors = [a_scales]
    if format == "int8" or machine.kind != "cpu":
        b, b_scales, _ = _by_rows(node.b, format)
        node, factors = replace(node, b=b, precision=None), [a_scales, b_scales.swap()]
    else:
        node = _with_coded_weights(node, format)
    scaled = ACC
    for slot in range(len(node.operands), len(node.operands) + len(factors)):
        scaled *= tensor(slot)
    operands = (*node.operands, *(factor.broadcast(node.out.shape) for factor in factors))
    return replace(node, a=a, expr=substitute(node.expr, {ACC: scaled}), operands=operands)


def quantize_layers(graph: Graph, scheme: str, machine: Machine) -> Graph:
    """A language model's head keeps its input, and takes int8 whatever the format: its outliers magnify any error."""
    outputs, format = {view.buffer for view in graph.outputs.values()}, checked_format(scheme.removesuffix(DYNAMIC))
    nodes: list[Node] = []
    rounded: dict[View, tuple[View, View]] = {}
    for node in graph.nodes:
        if not isinstance(node, Layer) or why_not_quantized(node) or coded_as(node.b):
            nodes.append(node)
        elif isinstance(node, ExpertsNode):
            nodes.append(_with_coded_experts(node, format))
        elif node.out.buffer in outputs and node.b.shape[2] > _HEAD_WIDTH * node.b.shape[3]:
            nodes.append(_with_coded_weights(node, "int8"))
        elif not scheme.endswith(DYNAMIC):
            nodes.append(_with_coded_weights(node, format))
        else:
            if node.a not in rounded:
                codes, scales, makers = _by_rows(node.a, format)
                rounded[node.a] = codes, scales
                nodes += makers
            nodes.append(_with_rounded_rows(node, format, *rounded[node.a], machine))
    return replace(graph, nodes=nodes)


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


def with_real_epilogues(graph: Graph) -> Graph:
    """For machines whose kernel for bytes has no integer arithmetic. That moves to a map after it."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, ContractionNode) and node.a.dtype in BYTES:
            node = replace(node, expr=substitute(node.expr, {apply("to_real", EXACT_SUM): ACC}))
            if isinstance(problem := node.problem, Matmul) and not problem.has_real_epilogue:
                sums, read = (
                    View.allocate(node.name, Tensor.dense(DType.i32, node.out.shape)),
                    tensor(len(node.operands)),
                )
                expr = substitute(node.expr, {EXACT_SUM: read, ACC: apply("to_real", read)})
                nodes.append(replace(node, out=sums, expr=ACC, operands=()))
                node = Map(node.name, node.out, expr, (*node.operands, sums))
        nodes.append(node)
    return replace(graph, nodes=nodes)

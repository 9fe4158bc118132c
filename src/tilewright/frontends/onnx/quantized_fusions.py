"""ONNX Runtime's own quantised operators, which its quantiser and its optimiser write, in terms of the standard's."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilewright.dtypes import DType
from tilewright.frontends.onnx.context import OPERATORS, Context, operator
from tilewright.frontends.onnx.fusions import lengths_of, rows_of
from tilewright.frontends.onnx.layers import layer_norm
from tilewright.frontends.onnx.quantized import dequantize, matmul_integer, quantize, quantize_dynamically, rounded
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph import operators
from tilewright.graph.builder import full
from tilewright.graph.operators import affine, counting
from tilewright.graph.views import View
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, select

OPERATORS |= {"com.microsoft.QuantizeLinear": quantize, "com.microsoft.DequantizeLinear": dequantize}


def _in_floats(
    name: str, c: Context, parts: tuple[Any, ...], scale: View, zero: View | None = None, **attributes: Any
) -> View:
    """The standard's operator of that name. `parts` are the codes, the scale and the zero point of each operand."""
    operands = (dequantize(c, *parts[first : first + 3]) for first in range(0, len(parts), 3))
    result = OPERATORS[name](c, *operands, **attributes)
    assert isinstance(result, View)
    return quantize(c, result, scale, zero or full((), 0, parts[0].dtype))


def _of_one(name: str, c: Context, *inputs: View, channels_last: int = 0, **attributes: Any) -> View:
    if channels_last:
        raise Unsupported("channels_last")
    return _in_floats(name, c, inputs[:3], *inputs[3:], **attributes)


def _of_two(name: str, c: Context, *inputs: View) -> View:
    return _in_floats(name, c, inputs[:6], *inputs[6:])


for _name in "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool":
    OPERATORS[f"com.microsoft.QLinear{_name}"] = partial(_of_one, _name)
for _name in "Add", "Mul":
    OPERATORS[f"com.microsoft.QLinear{_name}"] = partial(_of_two, _name)


@operator("com.microsoft.QLinearConcat")
def _concat(c: Context, scale: View, zero: View, *parts: View, axis: int) -> View:
    return _in_floats("Concat", c, parts, scale, zero, axis=axis)


@operator("com.microsoft.QLinearWhere")
def _where(c: Context, condition: View, *inputs: Any) -> View:
    chosen = c.g.map(select, condition, dequantize(c, *inputs[:3]), dequantize(c, *inputs[3:6]), dtype=DType.f32)
    return quantize(c, chosen, *inputs[6:])


@operator("com.microsoft.QLinearSoftmax")
def _softmax(
    c: Context, x: View, x_scale: View, x_zero: View | None, scale: View, zero: View, *, opset: int, axis: int = -1
) -> View:
    """ONNX Runtime divides a probability of 1 into a whole number of steps."""
    shares = OPERATORS["Softmax"](replace(c, opset=opset), dequantize(c, x, x_scale, x_zero), axis)
    assert isinstance(shares, View)
    steps = c.g.map(lambda share, scale: share * FUNCTIONS["floor"](apply("div", 1.0, scale)), shares, scale)
    return rounded(c.g, steps, zero, zero.dtype)


@operator("com.microsoft.QEmbedLayerNormalization")
def _embed_norm(
    c: Context,
    ids: View,
    segment_ids: View | None,
    words: View,
    places: View,
    segments: View | None,
    gamma: View,
    beta: View,
    mask: View | None,
    *parameters: Any,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[View]:
    """`parameters` are the scales of the five tensors of codes, and then their zero points."""
    segments = segments and segment_ids and rows_of(c, segments, segment_ids)
    codes = rows_of(c, words, ids), rows_of(c, places, counting(ids.shape[1])), segments, gamma, beta
    parts = zip(codes, parameters[:5], parameters[5:], strict=True)
    *embeddings, gamma, beta = (dequantize(c, own, scale, zero) for own, scale, zero in parts if own)
    total = reduce(partial(c.g.map, Expr.__add__), embeddings)
    return [layer_norm(c, total, gamma, beta, -1, epsilon)[0], lengths_of(c, ids, mask)]


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    c: Context,
    a: View,
    b: View,
    a_scale: View,
    b_scale: View,
    a_zero: View | None = None,
    b_zero: View | None = None,
    bias: View | None = None,
) -> View:
    sums, scales = matmul_integer(c, a, b, a_zero, b_zero), c.g.map(Expr.__mul__, a_scale, b_scale, dtype=DType.f32)
    return affine(c.g, c.g.cast(sums, DType.f32), scales, bias, a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def _matmul_dynamically(
    c: Context, a: View, b: View, b_scale: View, b_zero: View | None = None, bias: View | None = None
) -> View:
    codes, a_scale, a_zero = quantize_dynamically(c, a)
    return matmul_to_float(c, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def _gemm(
    c: Context,
    a: View,
    a_scale: View,
    a_zero: View,
    b: View,
    b_scale: View,
    b_zero: View,
    bias: View | None = None,
    scale: View | None = None,
    zero: View | None = None,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> View:
    sums = matmul_integer(c, a.swap() if transA else a, b.swap() if transB else b, a_zero, b_zero)
    sums = c.g.cast(c.g.map(Expr.__add__, sums, bias) if bias else sums, DType.f32)
    result = c.g.map(lambda total, p, q: total * (p * q * alpha), sums, a_scale, b_scale)
    return quantize(c, result, scale, zero) if scale else result


@operator("com.microsoft.GatherBlockQuantized")
def _gather_blocks(
    c: Context,
    table: View,
    indices: View,
    scales: View,
    zeros: View | None = None,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> View:
    """Only the rows that are asked for are expanded. Unsigned bytes may hold two codes each."""
    g, is_packed = c.g, table.dtype is DType.u8
    if table.axis(gather_axis) or table.axis(quantize_axis) != table.rank - 1 or table.rank < 2 or bits not in (4, 8):
        raise Unsupported("other axes than the first and the last, or neither 4 nor 8 bits")
    rows = operators.checked(g, indices, table.shape[0])

    def gathered(codes: View) -> View:
        codes = operators.take(g, codes, 0, [rows])
        if not is_packed or bits == 8:
            return codes
        halves = [g.map(partial(apply, op), codes, 16).unsqueeze(-1) for op in ("remainder", "quotient")]
        return g.reshape(g.concat(halves, -1), (*codes.shape[:-1], 2 * codes.shape[-1]))

    scales = operators.take(g, scales, 0, [rows])
    centres = gathered(zeros) if zeros else full(scales.shape, is_packed << bits - 1, table.dtype)
    return dequantize(c, gathered(table), scales, centres.slice(-1, 0, scales.shape[-1]), -1, block_size)

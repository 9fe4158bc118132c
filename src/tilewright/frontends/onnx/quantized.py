"""The operators of models that are already quantised."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import BYTES, DType
from tilewright.frontends.onnx.context import Context, operator
from tilewright.frontends.onnx.layers import conv, windows_of
from tilewright.frontends.onnx.source import Unsupported, dtype_of
from tilewright.graph.builder import Builder
from tilewright.graph.constants import value_of
from tilewright.graph.integer_products import integer_conv, integer_matmul, unless_zero
from tilewright.graph.operators import along
from tilewright.graph.quantization import coded_matrix
from tilewright.graph.views import Sizes, View
from tilewright.ops.coding import Coding
from tilewright.ops.quantized import Codes, adopted, checked_format
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import clamp, equal, select


def _unpacked(packed: View, rows: int, bits: int) -> NDArray[Any]:
    """Each row of bytes as a column of values."""
    values = value_of(packed).reshape(rows, -1)
    return np.stack([values >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).reshape(rows, -1).T


@operator("com.microsoft.MatMulNBits", only={"g_idx": ""})
def _matmul_nbits(
    c: Context,
    a: View,
    b: View,
    scales: View,
    zeros: View | None = None,
    g_idx: View | None = None,
    bias: View | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> View:
    """Activations stay floats, which is at least as accurate as any `accuracy_level` asks. Two bits take four."""
    parts = [view for view in (b, scales, zeros) if view]
    if bits not in (2, 4, 8) or not all(view.is_constant for view in parts):
        raise Unsupported("weights that are not constant, or not of 2, 4 or 8 bits")
    groups = ceil_div(K, block_size)

    def codes() -> Codes:
        if zeros is None:
            centres = np.array(1 << bits - 1)
        else:
            centres = (
                _unpacked(zeros, N, bits)[:groups] if zeros.dtype is DType.u8 else value_of(zeros).reshape(N, -1).T
            )
        values = _unpacked(b, N, bits)[:K]
        if bits == 8:  # always, so that the zero points do not depend on the values
            values, centres = values.astype(np.int16) - 128, centres - 128.0
        return adopted(values, value_of(scales).reshape(N, groups).T, centres, max(bits, 4), block_size)

    key = repr(
        [(view.buffer.constant and view.buffer.constant.key, view[1:]) for view in parts] + [N, K, bits]
    ).encode()
    are_whole = zeros is None or zeros.dtype is DType.u8
    coding = Coding(
        checked_format(f"int{max(bits, 4)}"), min(block_size, K), zeros is not None, has_whole_zeros=are_whole
    )
    weights = coded_matrix(b.buffer.name, key, Tensor.dense(a.dtype, (N, K)), coding, codes)
    product = c.g.matmul(a, weights.swap())
    return c.g.map(Expr.__add__, product, bias) if bias else product


def _spread(c: Context, parameter: View, x: View, axis: int, block_size: int) -> View:
    """A scale or a zero point, ready to broadcast over `x`."""
    if not block_size:
        return c.g.reshape(parameter, ()) if parameter.size == 1 else along(parameter, axis, x.rank)
    axis = x.axis(axis)
    blocks, shape = parameter.unsqueeze(axis + 1), list(x.shape)
    shape[axis] = parameter.shape[axis] * block_size
    repeated = blocks.broadcast((*blocks.shape[: axis + 1], block_size, *blocks.shape[axis + 2 :]))
    return c.g.reshape(repeated, shape).slice(axis, 0, x.shape[axis])


def rounded(g: Builder, steps: View, zero: View | None, dtype: DType) -> View:
    least, most = (0.0, 255.0) if dtype is DType.u8 else (-128.0, 127.0)
    centre = g.cast(zero, DType.f32) if zero else 0.0
    return g.map(lambda x, z: clamp(apply("round", x) + z, least, most), steps, centre, dtype=dtype)


@operator("QuantizeLinear", only={"precision": 0})
def quantize(
    c: Context,
    x: View,
    scale: View,
    zero: View | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> View:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else DType.u8
    if dtype not in BYTES:
        raise Unsupported(f"a result of {dtype}")
    steps = c.g.map(Expr.__truediv__, c.g.cast(x, DType.f32), _spread(c, scale, x, axis, block_size))
    return rounded(c.g, steps, zero and _spread(c, zero, x, axis, block_size), dtype)


@operator("DequantizeLinear", only={"output_dtype": 0})
def dequantize(c: Context, x: View, scale: View, zero: View | None = None, axis: int = 1, block_size: int = 0) -> View:
    if zero := unless_zero(zero):
        exact = DType.f32 if x.dtype is DType.e4m3 else DType.i32
        x = c.g.map(Expr.__sub__, x, _spread(c, zero, x, axis, block_size), dtype=exact)
    return c.g.map(Expr.__mul__, c.g.cast(x, DType.f32), _spread(c, scale, x, axis, block_size), dtype=scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(c: Context, x: View) -> list[View]:
    g, f32 = c.g, DType.f32

    def extreme(name: str) -> View:
        """Of the values and zero. Rows go first, so that this can join the kernel that makes them."""
        rows = g.reduce(f"row_{name}", x, [-1], f32)
        return g.map(lambda value: apply(name, value, 0.0), g.reshape(g.reduce(f"row_{name}", rows, range(x.rank)), ()))

    least, most = extreme("min"), extreme("max")
    scale = g.map(lambda low, high: select(equal(low, high), 1.0, (high - low) / 255.0), least, most)
    zero = rounded(g, g.map(lambda low, step: -low / step, least, scale), None, DType.u8)
    return [rounded(g, g.map(Expr.__truediv__, x, scale, dtype=f32), zero, DType.u8), scale, zero]


def _for_each_row(vector: View) -> View:
    return vector.unsqueeze(1) if vector.rank == 1 and vector.size > 1 else vector


@operator("MatMulInteger")
def matmul_integer(c: Context, a: View, b: View, a_zero: View | None = None, b_zero: View | None = None) -> View:
    if min(a.rank, b.rank) < 2:
        raise Unsupported("a vector")
    return integer_matmul(c.g, a, b, a_zero and _for_each_row(a_zero), b_zero)


@operator("QLinearMatMul")
def _matmul_linear(
    c: Context, a: View, a_scale: View, a_zero: View, b: View, b_scale: View, b_zero: View, scale: View, zero: View
) -> View:
    sums = c.g.cast(matmul_integer(c, a, b, a_zero, b_zero), DType.f32)
    steps = c.g.map(lambda x, p, q, r: x * (p * q / r), sums, _for_each_row(a_scale), b_scale, _for_each_row(scale))
    return rounded(c.g, steps, _for_each_row(zero), zero.dtype)


@operator("ConvInteger")
def _conv_integer(
    c: Context,
    x: View,
    w: View,
    x_zero: View | None = None,
    w_zero: View | None = None,
    group: int = 1,
    kernel_shape: Sizes = (),
    **sliding: Any,
) -> View:
    """In groups, the sums are taken in floats that hold them exactly. With the zero points off, padding is zeros."""
    exact = DType.f32 if w.shape[1] == 1 and prod(w.shape[1:]) * 255**2 < 2**24 else DType.f64

    def centred(values: View, zero: View | None) -> View:
        return c.g.map(Expr.__sub__, values, _spread(c, zero, values, 0, 0) if zero else 0, dtype=exact)

    if group == 1 and x.rank == w.rank == 4 and x.shape[1] == w.shape[1] and x.size and w.size:
        windows = windows_of(x.shape[2:], w.shape[2:], **sliding)
        return integer_conv(c.g, x, w, x_zero and c.g.reshape(x_zero, ()), w_zero, windows)
    sums = conv(c, centred(x, x_zero), centred(w, w_zero), None, group, **sliding)
    return c.g.cast(c.g.cast(sums, DType.i64), DType.i32)


@operator("QLinearConv")
def _conv_linear(
    c: Context,
    x: View,
    x_scale: View,
    x_zero: View,
    w: View,
    w_scale: View,
    w_zero: View,
    scale: View,
    zero: View,
    bias: View | None = None,
    **window: Any,
) -> View:
    g, sums = c.g, _conv_integer(c, x, w, x_zero, w_zero, **window)
    sums = g.map(Expr.__add__, sums, along(bias, 1, sums.rank)) if bias else sums
    scales = (_spread(c, each, sums, 1, 0) for each in (x_scale, w_scale, scale))
    steps = g.map(lambda total, p, q, r: total * (p * q / r), g.cast(sums, DType.f32), *scales)
    return rounded(g, steps, g.reshape(zero, ()), zero.dtype)

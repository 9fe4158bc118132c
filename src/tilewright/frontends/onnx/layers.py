"""ONNX's products, convolutions, pooling and normalisations."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.onnx.context import OPERATORS, Context, operator
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph import operators
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant
from tilewright.graph.operators import affine, along
from tilewright.graph.views import Sizes, View
from tilewright.graph.windows import conv_3d, conv_transpose, peak_places, pool
from tilewright.ops.conv import Window
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import equal, power, rsqrt, select

_LONGEST_FRAME = 2048  # beyond this, a fast transform on the host wins


def _alike(g: Builder, a: View, b: View) -> tuple[View, View]:
    dtype = b.dtype if a.is_constant else a.dtype
    return g.cast(a, dtype), g.cast(b, dtype)


def _product(g: Builder, a: View, b: View) -> View:
    return g.matmul(*_alike(g, a, b))


@operator("MatMul")
def matmul(c: Context, a: View, b: View) -> View:
    return _product(c.g, a, b)


@operator("Gemm")
def gemm(
    c: Context,
    a: View,
    b: View,
    bias: View | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> View:
    a, b = _alike(c.g, a.swap() if transA else a, b.swap() if transB else b)
    return operators.scaled_product(c.g, a, b, alpha, bias, beta)


@operator("Einsum")
def _einsum(c: Context, *inputs: View, equation: str) -> View:
    g, (left, arrow, right) = c.g, equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, inputs, strict=True)]
    batch = "".join(chr(0x100 + axis) for axis in range(max(hidden)))
    terms = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, hidden, strict=True)]
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = right.replace("...", batch) if arrow else batch + once

    def arranged(x: View, term: str, letters: str) -> View:
        """Summed over its other letters. A repeated letter is a diagonal, and a missing one an axis of 1."""
        axes = {letter: [axis for own, axis in zip(term, x.axes, strict=True) if own == letter] for letter in term}
        if any(extent != found[0][0] for found in axes.values() for extent, _ in found):
            raise InputError(f"{term!r} takes a diagonal of shape {x.shape}, which is not square")
        order = [*letters, *(letter for letter in axes if letter not in letters)]
        x = x.with_axes(
            [(axes[each][0][0], sum(s for _, s in axes[each])) if each in axes else (1, 0) for each in order]
        )
        summed = range(len(letters), x.rank)
        return g.reduce("row_sum", x, summed).without(summed)

    x, term = inputs[0], terms[0]
    for position, (y, other) in enumerate(zip(inputs[1:], terms[1:], strict=True), 2):
        needed, letters = result + "".join(terms[position:]), dict.fromkeys(term + other)
        shared, rows, columns, depth = (
            "".join(each for each in letters if (each in term, each in other, each in needed) == kind)
            for kind in ((True, True, True), (True, False, True), (False, True, True), (True, True, False))
        )
        a, b, rank = arranged(x, term, shared + rows + depth), arranged(y, other, shared + depth + columns), len(shared)
        m, n = a.shape[rank : rank + len(rows)], b.shape[rank + len(depth) :]
        a = g.reshape(a, (*a.shape[:rank], prod(m), prod(a.shape[rank + len(rows) :])))
        b = g.reshape(b, (*b.shape[:rank], prod(b.shape[rank : rank + len(depth)]), prod(n)))
        product = _product(g, a, b)
        x, term = g.reshape(product, (*product.shape[:rank], *m, *n)), shared + rows + columns
    return arranged(x, term, result)


def windows_of(
    extents: Sizes,
    kernel: Sizes,
    auto_pad: str = "NOTSET",
    pads: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
) -> list[Window]:
    count, windows = len(kernel), []
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
    if min(*strides, *dilations) < 1 or min(pads) < 0:
        raise InputError(f"strides {strides} and dilations {dilations} must be positive, and pads {pads} not negative")
    for extent, taps, stride, dilation, before, after in zip(
        extents, kernel, strides, dilations, pads[:count], pads[count:], strict=True
    ):
        if auto_pad.startswith("SAME"):
            total = max(0, (extent - 1) // stride * stride + (taps - 1) * dilation + 1 - extent)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        windows.append(Window(stride, dilation, before, after))
    return windows


def _require_axes(x: View, most: int) -> None:
    if x.rank - 2 > most:
        raise Unsupported(f"{x.rank - 2} spatial axes")


@operator("Conv")
def conv(
    c: Context, x: View, w: View, bias: View | None = None, group: int = 1, kernel_shape: Sizes = (), **sliding: Any
) -> View:
    _require_axes(x, 3)
    convolve = partial(conv_3d, c.g) if x.rank == 5 else c.g.conv
    y = convolve(x, c.g.cast(w, x.dtype), windows_of(x.shape[2:], w.shape[2:], **sliding), group)
    return affine(c.g, y, None, bias and along(bias, 1, y.rank))


@operator("ConvTranspose")
def _conv_transpose(
    c: Context,
    x: View,
    w: View,
    bias: View | None = None,
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    auto_pad: str = "NOTSET",
    **sliding: Any,
) -> View:
    _require_axes(x, 2)
    windows, extra = windows_of(x.shape[2:], w.shape[2:], **sliding), output_padding or [0] * (x.rank - 2)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[2 - x.rank :] or [
            e * window.stride for e, window in zip(x.shape[2:], windows, strict=True)
        ]
        for axis, window in enumerate(windows):
            uncropped = window.source(x.shape[axis + 2] - 1, w.shape[axis + 2] - 1) + window.before + 1 + extra[axis]
            total = uncropped - wanted[axis]
            before = max(0, (total + (auto_pad != "SAME_UPPER")) // 2)
            windows[axis] = Window(window.stride, window.dilation, before, total - before)
    return conv_transpose(c.g, x, c.g.cast(w, x.dtype), bias, windows, extra, group)


def _pool(
    op: str,
    c: Context,
    x: View,
    kernel_shape: Sizes,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **sliding: Any,
) -> View | list[View]:
    windows = windows_of(x.shape[2:], kernel_shape, **sliding)
    pooled = pool(c.g, op, x, kernel_shape, windows, bool(ceil_mode), bool(count_include_pad))
    if c.outputs < 2:
        return pooled
    places = peak_places(c.g, x, pooled, kernel_shape, windows, bool(ceil_mode))
    if storage_order:  # each image is numbered by columns
        numbers = c.g.reshape(operators.counting(x.size), (*x.shape[:2], *x.shape[:1:-1]))
        places = operators.take(c.g, c.g.reshape(numbers.permute([0, 1, *range(x.rank)[:1:-1]]), [x.size]), 0, [places])
    return [pooled, places]


OPERATORS |= {
    "MaxPool": partial(_pool, "row_max"),
    "AveragePool": partial(_pool, "row_sum"),
    "GlobalMaxPool": lambda c, x: c.g.reduce("row_max", x, range(2, x.rank)),
    "GlobalAveragePool": lambda c, x: operators.mean(c.g, x, range(2, x.rank)),
}


def _softmax(log: bool, c: Context, x: View, axis: int | None = None) -> View:
    if c.opset < 13:  # it then ran over all the axes from this one on
        return operators.softmax(c.g, x, range(x.axis(1 if axis is None else axis), x.rank), log=log)
    return operators.softmax(c.g, x, [-1 if axis is None else axis], log=log)


OPERATORS |= {"Softmax": partial(_softmax, False), "LogSoftmax": partial(_softmax, True)}


@operator("BatchNormalization")
def _batch_norm(
    c: Context,
    x: View,
    scale: View,
    shift: View,
    mean: View,
    variance: View,
    epsilon: float = 1e-5,
    training_mode: int = 0,
    **for_training: Any,
) -> View:
    if training_mode:
        raise Unsupported("training_mode")
    return operators.batch_norm(c.g, x, scale, shift, mean, variance, epsilon)


@operator("LayerNormalization")
def layer_norm(
    c: Context,
    x: View,
    scale: View,
    shift: View | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[View]:
    normal, *statistics = operators.standardise(c.g, x, range(x.axis(axis), x.rank), epsilon)
    return [affine(c.g, normal, scale, shift, x.dtype), *(c.g.cast(each, DType.f32) for each in statistics)]


@operator("RMSNormalization")
def rms_norm(c: Context, x: View, scale: View, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> View:
    squares = operators.mean(c.g, c.g.map(Expr.__mul__, x, x, dtype=operators.wide(x)), range(x.axis(axis), x.rank))
    return c.g.map(lambda x, squares, scale: x * rsqrt(squares + epsilon) * scale, x, squares, scale, dtype=scale.dtype)


@operator("GroupNormalization", "InstanceNormalization")
def _group_norm(
    c: Context, x: View, scale: View, shift: View, num_groups: int = 0, epsilon: float = 1e-5, stash_type: int = 1
) -> View:
    def per_channel(side: View) -> View:  # opset 18 had one for each group
        return c.g.reshape(side.unsqueeze(1).broadcast((side.size, x.shape[1] // side.size)), [-1])

    return operators.group_norm(c.g, x, num_groups or x.shape[1], per_channel(scale), per_channel(shift), epsilon)[0]


@operator("LpNormalization")
def _lp_norm(c: Context, x: View, axis: int = -1, p: int = 2) -> View:
    total = c.g.reduce(
        "row_sum", c.g.map(lambda x: x * x if p == 2 else apply("abs", x), x, dtype=operators.wide(x)), [axis]
    )
    return c.g.map(
        lambda x, total: select(equal(total, 0), 0, x / (apply("sqrt", total) if p == 2 else total)), x, total
    )


@operator("STFT")
def _short_time_fourier(
    c: Context, x: View, step: View, window: View | None = None, length: View | None = None, onesided: int = 1
) -> View:
    """Overlapping frames are strides, and the transform is a product."""
    x, (hop,) = x.unsqueeze(2) if x.rank == 2 else x, c.axes(step)
    (taps,) = c.axes(length) or [int(window.size if window else x.shape[1])]
    if taps > _LONGEST_FRAME or x.shape[2] != 1:
        raise Unsupported
    if hop < 1 or not 0 < taps <= x.shape[1]:
        raise InputError(f"frames of {taps}, {hop} apart, do not fit a signal of {x.shape[1]}")
    frames = x.with_axes([x.axes[0], ((x.shape[1] - taps) // hop + 1, hop * x.strides[1]), (taps, x.strides[1])])
    spectra = (np.fft.rfft if onesided else np.fft.fft)(np.eye(taps))
    basis = constant(np.stack([spectra.real, spectra.imag], -1).reshape(taps, -1).astype(operators.wide(x).numpy))
    product = _product(c.g, frames, affine(c.g, basis, window and window.unsqueeze(1), None))
    return c.g.reshape(product, (*frames.shape[:2], spectra.shape[1], 2))


@operator("LRN")
def _local_response_norm(
    c: Context, x: View, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> View:
    squares = c.g.map(Expr.__mul__, x, x, dtype=operators.wide(x)).swap(1, -1)
    window = Window(before=(size - 1) // 2, after=size // 2)
    means = pool(c.g, "row_sum", squares, [size], [window], count_padding=True).swap(1, -1)
    return c.g.map(lambda x, mean, exponent: x * power(mean * alpha + bias, exponent), x, means, -beta)

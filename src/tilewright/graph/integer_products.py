"""Exact products of bytes that have zero points, written as primitives."""

from collections.abc import Sequence

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.graph.builder import Builder, full
from tilewright.graph.constants import value_of
from tilewright.graph.views import View
from tilewright.ops.conv import CHANNELS_LAST, Window


def unless_zero(zero: View | None) -> View | None:
    return None if not zero or (zero.is_constant and not value_of(zero.without(zero.repeats)).any()) else zero


def integer_matmul(g: Builder, a: View, b: View, a_zero: View | None, b_zero: View | None) -> View:
    """The bytes are multiplied as they stand. Sums of their rows and columns then take the zero points off."""
    result, a_zero, b_zero = g.matmul(a, b, DType.i32), unless_zero(a_zero), unless_zero(b_zero)
    if a_zero:
        sums = g.reduce("row_sum", b, [-2], DType.i32)
        if b_zero:
            sums = g.map(lambda total, zero, k: total - zero * k, sums, b_zero, a.shape[-1])
        result = g.map(lambda x, zero, total: x - zero * total, result, a_zero, sums)
    if b_zero:
        result = g.map(lambda x, zero, total: x - zero * total, result, b_zero, g.reduce("row_sum", a, [-1], DType.i32))
    return result


def _padded(g: Builder, x: View, value: View, windows: Sequence[Window]) -> View:
    """And channels-last, in one copy at most."""
    (top, bottom), (left, right) = ((w.before, w.before + x.shape[axis]) for axis, w in enumerate(windows, 2))
    shape = *x.shape[:2], bottom + windows[0].after, right + windows[1].after
    if not any(window.before or window.after for window in windows) and x.tensor.is_contiguous_along(1):
        return x
    whole = g.new(x.dtype, shape, CHANNELS_LAST)
    rows = whole.slice(2, top, bottom)
    margins = whole.slice(2, 0, top), whole.slice(2, bottom, None), rows.slice(3, 0, left), rows.slice(3, right, None)
    g.assemble([(rows.slice(3, left, right), x), *((margin, value.broadcast(margin.shape)) for margin in margins)])
    return whole


def integer_conv(
    g: Builder, x: View, w: View, x_zero: View | None, w_zero: View | None, windows: Sequence[Window]
) -> View:
    """Over two axes and in one group, by im2col. `x_zero` is one value, and `w_zero` a vector or one value."""
    positions = [window.positions(x.shape[axis], w.shape[axis]) for axis, window in enumerate(windows, 2)]
    if any(count < 1 for count in positions):
        raise InputError(f"filters of shape {w.shape} are larger than the padded images, of shape {x.shape}")
    x = _padded(g, x, x_zero or full((), 0, x.dtype), windows)
    taps = [(w.shape[axis], window.dilation * x.strides[axis]) for axis, window in enumerate(windows, 2)]
    steps = (window.stride * stride for window, stride in zip(windows, x.strides[2:], strict=True))
    patches = x.with_axes([x.axes[0], *zip(positions, steps, strict=True), *taps, x.axes[1]])
    filters = g.reshape(w.permute(CHANNELS_LAST), (w.shape[0], -1))
    sums = integer_matmul(g, g.reshape(patches, (-1, filters.shape[1])), filters.swap(), x_zero, w_zero)
    return g.reshape(sums, (x.shape[0], *positions, w.shape[0])).permute((0, 3, 1, 2))

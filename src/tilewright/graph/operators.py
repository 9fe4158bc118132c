"""Operators that both front ends have, written as primitives. Fusion makes each of them one kernel again."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS, DType, accumulator
from tilewright.errors import InputError
from tilewright.graph.builder import Builder, Operand, broadcast_shapes, full
from tilewright.graph.constants import constant, value_of
from tilewright.graph.views import View, memory_order
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, equal, less, log1p, logical_not, rsqrt, select
from tilewright.tiling.problem import Window


def wide(x: View) -> DType:
    """The type of the intermediate values of an operator on `x`."""
    return accumulator(x.dtype) if x.dtype in FLOATS else DType.f64


def along(vector: View, axis: int, rank: int) -> View:
    """A vector, ready to broadcast along one axis of a tensor."""
    return vector.unsqueeze(*(other for other in range(rank) if other != axis % rank))


def clip(map_: Callable[..., View], x: View, low: Operand | None, high: Operand | None) -> View:
    """Either bound may be absent. `map_` is the front end's own, which settles the result's type."""
    for op, bound in (("max", low), ("min", high)):
        x = x if bound is None else map_(FUNCTIONS[op], x, bound)
    return x


def mean(g: Builder, x: View, axes: Sequence[int], dtype: DType | None = None, correction: float = 0) -> View:
    count = max(prod(x.shape[axis] for axis in {x.axis(axis) for axis in axes if x.rank}) - correction, 0)
    return g.map(Expr.__truediv__, g.reduce("row_sum", x, axes, wide(x)), float(count), dtype=dtype or x.dtype)


def moments(g: Builder, x: View, axes: Sequence[int], correction: float = 0) -> tuple[View, View]:
    """The mean and the variance."""
    centre = mean(g, x, axes, wide(x))
    squares = g.map(lambda x, centre: (x - centre) * (x - centre), x, centre, dtype=wide(x))
    return centre, mean(g, squares, axes, correction=correction)


def affine(g: Builder, x: View, scale: Operand | None, shift: Operand | None, dtype: DType | None = None) -> View:
    if scale is not None:
        x = g.map(Expr.__mul__, x, scale, dtype=x.dtype if shift is not None else dtype)
    return g.cast(x, dtype or x.dtype) if shift is None else g.map(Expr.__add__, x, shift, dtype=dtype)


def standardise(g: Builder, x: View, axes: Sequence[int], epsilon: float) -> tuple[View, View, View]:
    """`x` with mean 0 and variance 1, then its mean, and the reciprocal of its deviation."""
    centre, variance = moments(g, x, axes)
    scale = g.map(lambda variance: rsqrt(variance + epsilon), variance)
    return g.map(lambda x, centre, scale: (x - centre) * scale, x, centre, scale, dtype=wide(x)), centre, scale


def group_norm(
    g: Builder, x: View, groups: int, scale: View | None, shift: View | None, epsilon: float
) -> tuple[View, View, View]:
    grouped = g.reshape(x, (x.shape[0], groups, x.shape[1] // max(groups, 1), *x.shape[2:]))
    normal, *statistics = standardise(g, grouped, range(2, grouped.rank), epsilon)
    scale, shift = (side and along(side, 1, x.rank) for side in (scale, shift))
    centre, spread = (g.reshape(statistic, (x.shape[0], groups)) for statistic in statistics)
    return affine(g, g.reshape(normal, x.shape), scale, shift, x.dtype), centre, spread


def batch_norm(
    g: Builder, x: View, scale: View | None, shift: View | None, centre: View, variance: View, epsilon: float
) -> View:
    factor = g.map(lambda variance, scale: rsqrt(variance + epsilon) * scale, variance, scale or 1.0, dtype=wide(x))
    offset = g.map(lambda factor, centre, shift: shift - centre * factor, factor, centre, shift or 0.0)
    return g.map(lambda x, factor, offset: x * factor + offset, x, along(factor, 1, x.rank), along(offset, 1, x.rank))


def softmax(g: Builder, x: View, axes: Sequence[int], dtype: DType | None = None, log: bool = False) -> View:
    shifted = g.map(Expr.__sub__, x, g.reduce("row_max", x, axes), dtype=wide(x))
    if log:  # the peak's own 1 is kept out of the sum, or it would swallow a rest that is very small
        peaks = g.reduce("row_sum", g.map(lambda x: equal(x, 0), shifted), axes)
        rest = g.reduce("row_sum", g.map(lambda x: select(equal(x, 0), 0, apply("exp", x)), shifted), axes)
        return g.map(lambda x, peaks, rest: x - log1p(rest + (peaks - 1)), shifted, peaks, rest, dtype=dtype or x.dtype)
    weights = g.map(partial(apply, "exp"), shifted)
    total = g.reduce("row_sum", weights, axes)
    return g.map(lambda x, total: x * apply("div", 1, total), weights, total, dtype=dtype or x.dtype)


def log_sum_exp(g: Builder, x: View, axes: Sequence[int]) -> View:
    peak = g.map(lambda top: select(equal(apply("abs", top), inf), 0, top), g.reduce("row_max", x, axes))
    total = g.reduce("row_sum", g.map(lambda x, peak: apply("exp", x - peak), x, peak, dtype=wide(x)), axes)
    return g.map(lambda total, peak: apply("log", total) + peak, total, peak, dtype=x.dtype)


def arg_extreme(g: Builder, op: str, x: View, axis: int, last: bool = False) -> View:
    """The first or last index of the row's maximum or minimum. A NaN beats all."""
    axis = x.axis(axis)
    positions = along(constant(np.arange(x.shape[axis])), axis, x.rank)

    def candidate(x: Expr, best: Expr, position: Expr) -> Expr:
        return select(apply("or", equal(x, best), logical_not(equal(x, x))), position, -1 if last else 2**62)

    candidates = g.map(candidate, x, g.reduce(op, x, [axis]), positions, dtype=DType.i64)
    return g.reduce("row_max" if last else "row_min", candidates, [axis])


def _from_end(g: Builder, index: View, extent: int) -> View:
    """Negative indices count from the end. Those that are known now are checked now."""
    if index.is_constant and index.size:
        values = value_of(index)
        if values.min() < -extent or values.max() >= extent:
            worst = values.max() if values.max() >= extent else values.min()
            raise InputError(f"index {worst} is out of range for an axis of {extent} elements")
    return g.map(lambda i, extent: select(less(i, 0), i + extent, i), index, extent, dtype=DType.i64)


def take(g: Builder, x: View, axis: int, indices: Sequence[View]) -> View:
    """NumPy's x[:, :, indices[0], indices[1]], where the first of them indexes `axis`."""
    axis, shape = x.axis(axis), broadcast_shapes(*(index.shape for index in indices))
    before, indexed, after = x.axes[:axis], x.axes[axis : axis + len(indices)], x.axes[axis + len(indices) :]
    if len(indexed) < len(indices):
        raise InputError(f"shape {x.shape} has too few axes for {len(indices)} indices from axis {axis}")
    table = x.with_axes([*before, *((extent, 0) for extent in shape), *after, *indexed])
    slowest = max(abs(stride) for _, stride in indexed)
    order = memory_order([*x.strides[:axis], *[slowest] * len(shape), *(stride for _, stride in after)])
    indices = [_from_end(g, index, extent) for index, (extent, _) in zip(indices, indexed, strict=True)]
    return g.lookup(table, [index.unsqueeze(*range(-len(after), 0)) for index in indices], order)


def take_along(g: Builder, x: View, axis: int, index: View) -> View:
    axis = x.axis(axis)
    if index.rank != x.rank or any(index.shape[a] > x.shape[a] for a in range(x.rank) if a != axis):
        raise InputError(f"indices of shape {index.shape} do not fit shape {x.shape}")
    axes = [(extent, x.strides[other] * (other != axis)) for other, extent in enumerate(index.shape)]
    return g.lookup(x.with_axes([*axes, x.axes[axis]]), [_from_end(g, index, x.shape[axis])])


def pad(g: Builder, x: View, axis: int, before: int, after: int, mode: str = "constant", value: Operand = 0) -> View:
    """`mode` is one of NumPy's. A negative amount crops."""
    axis = x.axis(axis)
    if mode == "constant" and min(before, after) < -x.shape[axis]:  # the crop reaches into the other end's padding
        return pad(
            g, pad(g, x, axis, max(before, 0), max(after, 0), mode, value), axis, min(before, 0), min(after, 0), "edge"
        )
    x = x.slice(axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
    before, after = max(before, 0), max(after, 0)
    if not (before or after):
        return x
    if mode != "constant":
        sources = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
        return take(g, x, axis, [constant(sources)])
    fill = g.reshape(value, ()) if isinstance(value, View) else full((), value, x.dtype)
    first, last = (fill.broadcast((*x.shape[:axis], count, *x.shape[axis + 1 :])) for count in (before, after))
    padded = g.concat([first, x, last], axis, x.dtype)
    if x.size and fill.is_constant and value_of(fill) == 0:
        g.zero_padded[padded] = (x, axis, before, after)
    return padded


def tile(g: Builder, x: View, repeats: Sequence[int]) -> View:
    pairs = list(zip(repeats, x.axes, strict=True))
    repeated = x.with_axes([axis for count, own in pairs for axis in ((count, 0), own)])
    return g.reshape(repeated, [count * extent for count, (extent, _) in pairs])


def triangle(g: Builder, x: View, diagonal: int, upper: bool) -> View:
    rows, columns = (constant(np.arange(extent)) for extent in x.shape[-2:])

    def keep(x: Expr, row: Expr, column: Expr) -> Expr:
        return select(less(column, row + diagonal) if upper else less(row + diagonal, column), 0, x)

    return g.map(keep, x, rows.unsqueeze(1), columns)


def _taps(window: Window, extent: int, taps: int, ceil_mode: bool) -> NDArray[Any]:
    """The index under each tap of each position."""
    count = window.positions(extent + (window.stride - 1) * ceil_mode, taps)
    count -= ceil_mode and window.source(count - 1, 0) >= extent  # a window may not start in the padding
    if count < 1 or taps < 1:
        raise InputError(f"a window of {taps} does not fit an axis of {extent} with its padding")
    return np.asarray(window.source(np.arange(count)[:, None], np.arange(taps)))


def pool(
    g: Builder,
    op: str,
    x: View,
    kernel: Sequence[int],
    windows: Sequence[Window],
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> View:
    """The maximum, or for `row_sum` the mean, of each window over the last axes."""
    count, first = len(windows), x.rank - len(windows)
    indices, insides, counts = [], [], []
    for axis, (window, extent, taps) in enumerate(zip(windows, x.shape[first:], kernel, strict=True)):
        sources = _taps(window, extent, taps, ceil_mode)
        sources = np.expand_dims(sources, [other for other in range(2 * count) if other % count != axis])
        inside = (sources >= 0) & (sources < extent)
        indices.append(constant(sources.clip(0, extent - 1)))
        # A tap outside the image reads the edge, which an undilated window holds anyway: a maximum needs no mask.
        if not (inside.all() or (op == "row_max" and window.dilation == 1)):
            insides.append(constant(inside))
        counted = sources < extent + window.after if count_padding else inside
        counts.append(counted.sum(tuple(range(count, 2 * count))))
    patches, rows = take(g, x, first, indices), range(x.rank, x.rank + count)
    for mask in insides:
        patches = g.map(
            lambda x, inside, fill: select(inside, x, fill),
            patches,
            mask,
            full((), 0 if op == "row_sum" else -inf, x.dtype),
        )
    if op == "row_max":
        return g.reduce(op, patches, rows).without(rows)
    divisors = constant(reduce(np.multiply, counts).astype(wide(x).numpy))
    return g.map(Expr.__truediv__, g.reduce(op, patches, rows, wide(x)).without(rows), divisors, dtype=x.dtype)


def resample(g: Builder, x: View, axis: int, sources: NDArray[Any], weights: NDArray[Any]) -> View:
    """Element i along `axis` becomes Σ weights[i, tap] · x[sources[i, tap]]. Past an edge, the edge is read."""
    sources = sources.clip(0, x.shape[axis] - 1).astype(np.int64)
    heaviest = np.take_along_axis(sources, weights.argmax(1)[:, None], 1)[:, 0]
    if ((weights != 0).sum(1) == 1).all():
        return x if np.array_equal(heaviest, np.arange(x.shape[axis])) else take(g, x, axis, [constant(heaviest)])
    factors = constant(weights.astype(wide(x).numpy)).unsqueeze(*range(2, x.rank + 1 - axis))
    terms = g.map(Expr.__mul__, take(g, x, axis, [constant(sources)]), factors, dtype=wide(x))
    return g.reduce("row_sum", terms, [axis + 1], x.dtype).select(axis + 1, 0)


def conv_transpose(
    g: Builder, x: View, w: View, windows: Sequence[Window], extra: Sequence[int], groups: int = 1
) -> View:
    """A convolution of the image with zeros between its pixels, by the flipped filters."""
    filters = g.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:])).swap(1, 2)
    filters, plain = g.reshape(filters, (-1, *filters.shape[2:])), []
    for axis, (window, more) in enumerate(zip(windows, extra, strict=True), 2):
        spread = pad(g, x.unsqueeze(axis + 1), axis + 1, 0, window.stride - 1)
        x = g.reshape(spread, (*x.shape[:axis], x.shape[axis] * window.stride, *x.shape[axis + 1 :]))
        reach = (w.shape[axis] - 1) * window.dilation
        before, after = reach - window.before, reach - window.after + more - (window.stride - 1)
        x = pad(g, x, axis, min(before, 0), min(after, 0))
        filters = filters.slice(axis, None, None, -1)
        plain.append(Window(1, window.dilation, max(before, 0), max(after, 0)))
    return g.conv(x, g.copy(filters), plain, groups)

"""Operators that both front ends have, written as primitives. Fusion makes each of them one kernel again."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf, prod

import numpy as np

from tilewright.dtypes import FLOATS, DType, accumulator, promote
from tilewright.errors import InputError
from tilewright.graph.builder import Builder, Operand, ZeroPadded, broadcast_shapes, full, has_few_long_rows, in_parts
from tilewright.graph.checks import Bounds
from tilewright.graph.constants import constant, value_of
from tilewright.graph.rounding import narrowed
from tilewright.graph.views import Constant, View, memory_order
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, equal, less, log1p, logical_not, rsqrt, select
from tilewright.sizes import is_open

_SCAN_BLOCK = 16
_COUNTING = b"counting to "
_LONGEST_GROUP = 1 << 14  # that one block of a GPU holds in its registers


def wide(x: View) -> DType:
    """The type of the intermediate values of an operator on `x`."""
    return accumulator(x.dtype) if x.dtype in FLOATS else DType.f64


def counting(count: int) -> View:
    """0, 1, 2 and so on. An open count takes the start of a longer constant."""
    if not is_open(count):
        return constant(np.arange(count))
    capacity = next(capacity for capacity in (1 << bits for bits in range(16, 64, 4)) if count <= capacity)
    return _long_count(capacity).slice(0, 0, count)


def is_counting(x: View) -> bool:
    """Whether it is some of an open count, whose elements cannot be inspected, but are never negative."""
    return x.buffer.constant is not None and x.buffer.constant.key.startswith(_COUNTING)


def progression(g: Builder, start: Operand, step: Operand, count: int, dtype: DType) -> View:
    if start == 0 and step == 1:
        return g.cast(counting(count), dtype)
    return g.map(lambda index, start, step: index * step + start, counting(count), start, step, dtype=dtype)


@cache
def _long_count(capacity: int) -> View:
    known = Constant(_COUNTING + str(capacity).encode(), partial(np.arange, capacity, dtype=np.int64))
    return View.allocate("counting", Tensor.dense(DType.i64, [capacity]), known)


def _converted(term: Expr, source: DType, target: DType) -> Expr:
    """Within an expression, so that it costs no launch even where the operand has other readers."""
    if source in FLOATS:
        return term if promote(source, target) is target else narrowed(term, target)
    if target in FLOATS:
        may_round = target.itemsize == 2 and source is not DType.bool
        return narrowed(apply("to_real", term), target) if may_round else apply("to_real", term)
    return narrowed(term, target) if source.itemsize >= target.itemsize and source is not target else term


def map_as(
    g: Builder, function: Callable[..., Expr], operands: Sequence[Operand], types: Sequence[DType], dtype: DType
) -> View:
    """`function` of the operands, once each is converted to the type beside it in `types`."""
    views = []
    for x, target in zip(operands, types, strict=True):
        x = x if isinstance(x, View) else full((), x, target)
        is_literal = (x.is_constant or x.buffer.sizes) and not any(x.strides)
        views.append(g.cast(x, target) if is_literal or x.dtype is DType.f64 else x)

    def converted(*terms: Expr) -> Expr:
        return function(*map(_converted, terms, [view.dtype for view in views], types))

    return g.map(converted, *views, dtype=dtype)


def along(vector: View, axis: int, rank: int) -> View:
    """A vector, ready to broadcast along one axis of a tensor."""
    return vector.unsqueeze(*(other for other in range(rank) if other != axis % rank))


def clip(map_: Callable[..., View], x: View, low: Operand | None, high: Operand | None) -> View:
    """Either bound may be absent. `map_` is the front end's own, which settles the result's type."""
    for op, bound in (("max", low), ("min", high)):
        x = x if bound is None else map_(FUNCTIONS[op], x, bound)
    return x


def mean(g: Builder, x: View, axes: Sequence[int], dtype: DType | None = None, correction: float = 0) -> View:
    whole = int(correction) if correction == int(correction) else correction  # a float would fix an open count
    count = max(prod(x.shape[axis] for axis in {x.axis(axis) for axis in axes if x.rank}) - whole, 0)
    divisor = count if is_open(count) else float(count)
    return g.map(Expr.__truediv__, g.reduce("row_sum", x, axes, wide(x)), divisor, dtype=dtype or x.dtype)


def _plain_moments(g: Builder, x: View, axes: Sequence[int], correction: float = 0) -> tuple[View, View]:
    centre = mean(g, x, axes, wide(x))
    squares = g.map(lambda x, centre: (x - centre) * (x - centre), x, centre, dtype=wide(x))
    return centre, mean(g, squares, axes, correction=correction)


def _part_moments(g: Builder, parts: View) -> tuple[View, View]:
    """Along the last axis. For 16-bit values, one pass round the part's first element loses nothing that shows."""
    if parts.dtype.itemsize > 2 and parts.buffer not in g.widened:
        return _plain_moments(g, parts, [-1])
    pivot = parts.slice(-1, 0, 1)
    gap = g.map(Expr.__sub__, parts, pivot, dtype=DType.f32)
    shift, square = mean(g, gap, [-1]), mean(g, g.map(lambda gap: gap * gap, gap), [-1])
    variance = g.map(lambda square, shift: apply("max", square - shift * shift, 0), square, shift)
    return g.map(Expr.__add__, shift, pivot), variance


def _pooled_moments(g: Builder, means: View, variances: View, axes: Sequence[int]) -> tuple[View, View]:
    """From those of equal parts."""
    centre = mean(g, means, axes)
    spread = g.map(lambda own, centre, variance: (own - centre) * (own - centre) + variance, means, centre, variances)
    return centre, mean(g, spread, axes)


def moments(g: Builder, x: View, axes: Sequence[int], correction: float = 0) -> tuple[View, View]:
    """The mean and the variance. Where few long rows take two rounds, both come from the same two."""
    row_axes = sorted({x.axis(axis) for axis in axes if x.rank})
    if correction or not (x.size and has_few_long_rows(x, row_axes) and (parts := in_parts(x, row_axes))):
        return _plain_moments(g, x, axes, correction)
    centre, variance = _pooled_moments(g, *_part_moments(g, parts), [-2])
    shape = [1 if axis in row_axes else extent for axis, extent in enumerate(x.shape)]
    return g.reshape(centre, shape), g.reshape(variance, shape)


def affine(g: Builder, x: View, scale: Operand | None, shift: Operand | None, dtype: DType | None = None) -> View:
    if scale is not None:
        x = g.map(Expr.__mul__, x, scale, dtype=x.dtype if shift is not None else dtype)
    return g.cast(x, dtype or x.dtype) if shift is None else g.map(Expr.__add__, x, shift, dtype=dtype)


def scaled_product(g: Builder, a: View, b: View, alpha: float, addend: View | None, beta: float) -> View:
    """alpha · a @ b + beta · addend. As in BLAS, a term whose factor is 0 is left out, with any NaN in it."""
    product = g.matmul(a, b)
    if alpha == 0:
        product = full(product.shape, 0, product.dtype)
    product = affine(g, product, None if alpha == 1 else alpha, None)
    if addend is None or beta == 0:
        return product
    return g.map(lambda x, addend, factor: x + (addend if beta == 1 else addend * factor), product, addend, beta)


def _standardised(x: Expr, centre: Expr, scale: Expr) -> Expr:
    return (x - centre) * scale


def standardise(g: Builder, x: View, axes: Sequence[int], epsilon: float) -> tuple[View, View, View]:
    """`x` with mean 0 and variance 1, then its mean, and the reciprocal of its deviation."""
    centre, variance = moments(g, x, axes)
    scale = g.map(lambda variance: rsqrt(variance + epsilon), variance)
    return g.map(_standardised, x, centre, scale, dtype=wide(x)), centre, scale


def _standardised_groups(g: Builder, x: View, grouped: View, epsilon: float) -> tuple[View, View, View]:
    """Large channels-last images are read in whole pixels: first for each channel's moments, and then to scale."""
    is_large = not grouped.is_open and prod(grouped.shape[2:]) > _LONGEST_GROUP and x.rank > 2 and x.strides[1] == 1
    if not (is_large and (parts := in_parts(grouped, range(3, grouped.rank)))):
        normal, centre, scale = standardise(g, grouped, range(2, grouped.rank), epsilon)
        return g.reshape(normal, x.shape), centre, scale
    means, variances = _part_moments(g, parts)
    centre, variance = _pooled_moments(g, means, variances, [2, 3])
    scale = g.map(lambda variance: rsqrt(variance + epsilon), variance)

    def by_channel(statistic: View) -> View:
        """It is written for every part, though one would do, so that the pass that pools them can write it."""
        written = g.copy(statistic.broadcast(means.shape), memory_order(means.strides))
        return g.reshape(written.select(3, 0), (*x.shape[:2], *[1] * (x.rank - 2)))

    return g.map(_standardised, x, by_channel(centre), by_channel(scale), dtype=wide(x)), centre, scale


def group_norm(
    g: Builder, x: View, groups: int, scale: View | None, shift: View | None, epsilon: float
) -> tuple[View, View, View]:
    grouped = g.reshape(x, (x.shape[0], groups, x.shape[1] // max(groups, 1), *x.shape[2:]))
    normal, *statistics = _standardised_groups(g, x, grouped, epsilon)
    scale, shift = (side and along(side, 1, x.rank) for side in (scale, shift))
    centre, spread = (g.reshape(statistic, (x.shape[0], groups)) for statistic in statistics)
    return affine(g, normal, scale, shift, x.dtype), centre, spread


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
    positions = along(counting(x.shape[axis]), axis, x.rank)

    def candidate(x: Expr, best: Expr, position: Expr) -> Expr:
        return select(apply("or", equal(x, best), logical_not(equal(x, x))), position, -1 if last else 2**62)

    candidates = g.map(candidate, x, g.reduce(op, x, [axis]), positions, dtype=DType.i64)
    return g.reduce("row_max" if last else "row_min", candidates, [axis])


def from_front(g: Builder, index: View, extent: int) -> View:
    """Negative indices count from the end."""
    return g.map(lambda i, extent: select(less(i, 0), i + extent, i), index, extent, dtype=DType.i64)


def checked(g: Builder, index: View, extent: int, from_end: bool = True) -> View:
    """Indices that a model was given, ready for `take`. They may be negative only if they count `from_end`."""
    g.check(index, Bounds(extent, from_end))
    return from_front(g, index, extent) if from_end else index


def take(g: Builder, x: View, axis: int, indices: Sequence[View]) -> View:
    """NumPy's x[:, :, indices[0], indices[1]], where the first of them indexes `axis`. See `checked`."""
    axis, shape = x.axis(axis), broadcast_shapes(*(index.shape for index in indices))
    before, indexed, after = x.axes[:axis], x.axes[axis : axis + len(indices)], x.axes[axis + len(indices) :]
    if len(indexed) < len(indices):
        raise InputError(f"shape {x.shape} has too few axes for {len(indices)} indices from axis {axis}")
    table = x.with_axes([*before, *((extent, 0) for extent in shape), *after, *indexed])
    slowest = max(abs(stride) for _, stride in indexed)
    order = memory_order([*x.strides[:axis], *[slowest] * len(shape), *(stride for _, stride in after)])
    return g.lookup(table, [index.unsqueeze(*range(-len(after), 0)) for index in indices], order)


def take_along(g: Builder, x: View, axis: int, index: View) -> View:
    axis = x.axis(axis)
    if index.rank != x.rank or any(index.shape[a] > x.shape[a] for a in range(x.rank) if a != axis):
        raise InputError(f"indices of shape {index.shape} do not fit shape {x.shape}")
    axes = [(extent, x.strides[other] * (other != axis)) for other, extent in enumerate(index.shape)]
    return g.lookup(x.with_axes([*axes, x.axes[axis]]), [index])


def _margin(x: View, axis: int, count: int, mode: str) -> View:
    """What padding puts before `x`, which is longer."""
    if mode == "edge":
        return x.slice(axis, 0, 1).broadcast((*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return x.slice(axis, 1, count + 1).flip(axis) if mode == "reflect" else x.slice(axis, x.shape[axis] - count, None)


def pad(g: Builder, x: View, axis: int, before: int, after: int, mode: str = "constant", value: Operand = 0) -> View:
    """`mode` is one of NumPy's. A negative amount crops."""
    axis = x.axis(axis)
    if mode == "constant" and min(before, after) < -x.shape[axis]:  # the crop reaches into the other end's padding
        grown = pad(g, x, axis, max(before, 0), max(after, 0), mode, value)
        return pad(g, grown, axis, min(before, 0), min(after, 0), "edge")
    x = x.slice(axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
    before, after = max(before, 0), max(after, 0)
    if not (before or after):
        return x
    if mode != "constant" and is_open(x.shape[axis], before, after) and max(before, after) < x.shape[axis]:
        return g.concat([_margin(x, axis, before, mode), x, _margin(x.flip(axis), axis, after, mode).flip(axis)], axis)
    if mode != "constant":
        before, after = int(before), int(after)
        sources = np.pad(np.arange(int(x.shape[axis])), (before, after), mode)  # type: ignore[call-overload]
        return take(g, x, axis, [constant(sources)])
    fill = g.reshape(value, ()) if isinstance(value, View) else full((), value, x.dtype)
    first, last = (fill.broadcast((*x.shape[:axis], count, *x.shape[axis + 1 :])) for count in (before, after))
    padded = g.concat([first, x, last], axis, x.dtype)
    if x.size and fill.is_constant and value_of(fill) == 0:
        g.zero_padded[padded] = ZeroPadded(x, axis, before, after)
    return padded


def cumulative_sum(g: Builder, x: View, axis: int) -> View:
    """Each short block is summed on its own. The same sum over the blocks' totals gives where each one starts."""
    rows = x.swap(x.axis(axis), -1)
    length, total_type = rows.shape[-1], wide(x) if x.dtype in FLOATS else DType.i64
    if length <= 1:
        return x
    count = ceil_div(length, _SCAN_BLOCK)
    within = constant(np.arange(_SCAN_BLOCK))
    # A last block that is not whole repeats the last element, which reaches none of the sums that are kept.
    blocks = take(g, rows, -1, [g.reshape(counting(count * _SCAN_BLOCK), (count, _SCAN_BLOCK))])
    terms = g.map(
        lambda x, own, other: select(less(own, other), 0, x),
        blocks.unsqueeze(-2),
        within.unsqueeze(1),
        within,
        dtype=total_type,
    )
    sums = g.reduce("row_sum", terms, [-1], total_type).select(-1, 0)
    if count > 1:
        starts = pad(g, cumulative_sum(g, sums.select(-1, -1), -1), -1, 1, -1)
        sums = g.map(Expr.__add__, sums, starts.unsqueeze(-1))
    flat = g.reshape(g.cast(sums, x.dtype), (*rows.shape[:-1], count * _SCAN_BLOCK))
    return flat.slice(-1, 0, length).swap(x.axis(axis), -1)


def tile(g: Builder, x: View, repeats: Sequence[int]) -> View:
    pairs = list(zip(repeats, x.axes, strict=True))
    repeated = x.with_axes([axis for count, own in pairs for axis in ((count, 0), own)])
    return g.reshape(repeated, [count * extent for count, (extent, _) in pairs])


def triangle(g: Builder, x: View, diagonal: int, upper: bool) -> View:
    rows, columns = map(counting, x.shape[-2:])

    def keep(x: Expr, row: Expr, column: Expr, diagonal: Expr) -> Expr:
        return select(less(column, row + diagonal) if upper else less(row + diagonal, column), 0, x)

    return g.map(keep, x, rows.unsqueeze(1), columns, diagonal)

"""Operators that slide a window over an image, written as primitives: pooling, resampling, rarer convolutions."""

from collections.abc import Sequence
from itertools import product
from math import gcd, inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.graph.builder import FEW_CHANNELS, Builder, full
from tilewright.graph.constants import constant, value_of
from tilewright.graph.operators import affine, along, counting, pad, take, wide
from tilewright.graph.resizing import Resizer
from tilewright.graph.views import View
from tilewright.ops.conv import CHANNELS_LAST, Window
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import less, select
from tilewright.sizes import is_open

_NOWHERE = 2**62


def _positions(window: Window, extent: int, taps: int, ceil_mode: bool) -> int:
    count = window.positions(extent + (window.stride - 1) * ceil_mode, taps)
    count -= ceil_mode and window.source(count - 1, 0) >= extent  # a window may not start in the padding
    if count < 1 or taps < 1:
        raise InputError(f"a window of {taps} does not fit an axis of {extent} with its padding")
    return count


def _sources(g: Builder, window: Window, count: int, taps: View) -> View:
    """The index under each tap of each position."""

    def source(position: Expr, tap: Expr, stride: Expr, before: Expr) -> Expr:
        return position * stride + tap * window.dilation - before

    return g.map(source, counting(count).unsqueeze(1), taps, window.stride, window.before)


def _useful_taps(window: Window, extent: int, count: int, taps: int) -> View:
    """A window may be far larger than the image."""
    if is_open(extent, count, taps, window.before):
        return counting(taps)
    first = max(ceil_div(-window.source(count - 1, 0), window.dilation), 0)
    return constant(np.arange(first, max(min(ceil_div(extent + window.before, window.dilation), taps), first + 1)))


def is_within(g: Builder, sources: View, start: int, stop: int) -> View:
    def test(index: Expr, start: Expr, stop: Expr) -> Expr:
        return apply("and", apply("at_most", start, index), less(index, stop))

    return g.map(test, sources, start, stop, dtype=DType.bool)


def _may_overhang(window: Window, extent: int, count: int, taps: int, ceil_mode: bool) -> bool:
    """At open sizes this leaves no guard."""
    if is_open(window.before, window.after) or window.before:
        return True
    last = window.source(count - 1, taps - 1)
    return bool(window.after or ceil_mode) if is_open(extent, last) else bool(last >= extent)


def _pooled_taps(
    g: Builder, op: str, x: View, kernel: Sequence[int], windows: Sequence[Window], ceil_mode: bool, count_padding: bool
) -> tuple[list[View], list[View], View]:
    """Their indices along each axis, masks of those that lie inside the image, and what divides a window's sum."""
    axes, first = len(windows), x.rank - len(windows)
    indices, insides, divisor = [], [], full((), 1, DType.i64)
    for axis, (window, extent, taps) in enumerate(zip(windows, x.shape[first:], kernel, strict=True)):
        count = _positions(window, extent, taps, ceil_mode)
        overhangs = _may_overhang(window, extent, count, taps, ceil_mode)
        others = [other for other in range(2 * axes) if other % axes != axis]
        sources = _sources(g, window, count, _useful_taps(window, extent, count, taps)).unsqueeze(*others)
        indices.append(sources)
        # A tap outside the image reads the edge, which an undilated window holds anyway: a maximum needs no mask.
        if overhangs and not (op == "row_max" and window.dilation == 1):
            insides.append(is_within(g, sources, 0, extent))
        counted = full((), taps, DType.i64)
        if op == "row_sum" and overhangs and (ceil_mode or not count_padding):
            bounds = (-window.before, extent + window.after) if count_padding else (0, extent)
            is_counted = is_within(g, _sources(g, window, count, counting(taps)), *bounds)
            counted = g.reduce("row_sum", is_counted, [1], DType.i64).select(1, 0).unsqueeze(*range(1, axes - axis))
        divisor = g.map(Expr.__mul__, divisor, counted)
    return indices, insides, divisor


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
    indices, insides, divisor = _pooled_taps(g, op, x, kernel, windows, ceil_mode, count_padding)
    patches, rows = take(g, x, x.rank - len(windows), indices), range(x.rank, x.rank + len(windows))
    neutral = full((), 0 if op == "row_sum" else -inf, x.dtype)
    for mask in insides:
        patches = g.map(select, mask, patches, neutral, dtype=x.dtype)
    if op == "row_max":
        return g.reduce(op, patches, rows).without(rows)
    sums = g.reduce(op, patches, rows, wide(x)).without(rows)
    return g.map(Expr.__truediv__, sums, g.cast(divisor, wide(x)), dtype=x.dtype)


def peak_places(
    g: Builder, x: View, peaks: View, kernel: Sequence[int], windows: Sequence[Window], ceil_mode: bool
) -> View:
    """Where in the flattened `x` each window first meets its maximum."""

    def candidate(x: Expr, peak: Expr, place: Expr) -> Expr:
        return select(less(x, peak), _NOWHERE, place)

    indices, insides, _ = _pooled_taps(g, "row_max", x, kernel, windows, ceil_mode, False)
    first, rows = x.rank - len(windows), range(x.rank, x.rank + len(windows))
    patches, places = (take(g, each, first, indices) for each in (x, g.reshape(counting(x.size), x.shape)))
    places = g.map(candidate, patches, peaks.unsqueeze(*rows), places, dtype=DType.i64)
    for mask in insides:
        places = g.map(select, mask, places, _NOWHERE, dtype=DType.i64)
    return g.reduce("row_min", places, rows).without(rows)


def pick(g: Builder, x: View, axis: int, sources: View) -> View:
    """Element i along `axis` becomes x[sources[i]]. Past an edge, the edge is read."""
    is_known = sources.is_constant and not is_open(*sources.shape, x.shape[axis])
    if is_known and np.array_equal(value_of(sources).clip(0, x.shape[axis] - 1), np.arange(x.shape[axis])):
        return x
    return take(g, x, axis, [sources])


def resample(g: Builder, x: View, axis: int, sources: View, weights: View) -> View:
    """Element i along `axis` becomes Σ weights[i, tap] · x[sources[i, tap]]. Past an edge, the edge is read."""
    if weights.is_constant and not weights.is_open and (((known := value_of(weights)) != 0).sum(1) == 1).all():
        return pick(g, x, axis, constant(np.take_along_axis(value_of(sources), known.argmax(1)[:, None], 1)[:, 0]))
    factors = g.cast(weights, wide(x)).unsqueeze(*range(2, x.rank + 1 - axis))
    terms = g.map(Expr.__mul__, take(g, x, axis, [sources]), factors, dtype=wide(x))
    return g.reduce("row_sum", terms, [axis + 1], x.dtype).select(axis + 1, 0)


def add_at(g: Builder, x: View, axis: int, targets: NDArray[Any], extent: int) -> View:
    """Element i along `axis` becomes the sum of those whose target is i, in their order."""
    counts = np.bincount(targets, minlength=extent)
    taps = np.arange(counts.max())
    sources = np.argsort(targets, kind="stable").take((counts.cumsum() - counts)[:, None] + taps, mode="clip")
    terms, is_own = take(g, x, axis, [constant(sources)]), taps < counts[:, None]
    if not is_own.all():
        terms = g.map(select, constant(is_own).unsqueeze(*range(2, x.rank + 1 - axis)), terms, 0.0, dtype=x.dtype)
    return g.reduce("row_sum", terms, [axis + 1], wide(x)).select(axis + 1, 0)


class _Phases(NamedTuple):
    """A run of `length` phases of one axis, from the `first`. Each takes `taps` taps, which may be none."""

    first: int
    length: int
    taps: int
    tap: int  # the first that the first phase takes
    step: int  # from one of a phase's taps to the next


def _phases(window: Window, size: int) -> list[_Phases]:
    """Without dilation, the first few phases have one tap more than the rest."""
    stride, dilation = window.stride, window.dilation
    if dilation == 1:
        taps, longer = divmod(size, stride)
        runs = _Phases(0, longer, taps + 1, 0, stride), _Phases(longer, stride - longer, taps, longer, stride)
        return [run for run in runs if run.length]
    step = stride // gcd(stride, dilation)
    firsts = {tap * dilation % stride: tap for tap in range(min(step, size))}
    taken = (range(firsts.get(phase, size), size, step) for phase in range(stride))
    return [_Phases(phase, 1, len(taps), taps.start, step) for phase, taps in enumerate(taken)]


def _filters(g: Builder, w: View, down: _Phases, across: _Phases, groups: int) -> View:
    """Flipped, and in the order of groups, phases and then channels."""
    grouped = g.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    axes, offset = grouped.axes[:3], 0
    for run, stride in zip((down, across), grouped.strides[3:], strict=True):
        axes += [(run.length, stride), (run.taps, -run.step * stride)]
        offset += (run.tap + (run.taps - 1) * run.step) * stride
    return _merged(g, g.copy(grouped.with_axes(axes, offset).permute((0, 3, 5, 2, 1, 4, 6))), 0, 4)


def _merged(g: Builder, x: View, axis: int, count: int = 2) -> View:
    return g.reshape(x, (*x.shape[:axis], prod(x.shape[axis : axis + count]), *x.shape[axis + count :]))


def conv_3d(g: Builder, x: View, w: View, windows: Sequence[Window], groups: int = 1) -> View:
    """Each frame of the result is an image, whose channels are those of all the frames under the filter."""
    if w.rank != x.rank:
        raise InputError(f"images of shape {x.shape} do not fit filters of shape {w.shape}")
    window, taps = windows[0], w.shape[2]
    frames = _positions(window, x.shape[2], taps, ceil_mode=False)
    images, channels, (_, step), *plane = (x := pad(g, x, 2, window.before, window.after)).axes
    stacked = x.with_axes([images, (frames, step * window.stride), *plane, channels, (taps, step * window.dilation)])
    y = g.conv(_merged(g, _merged(g, stacked, 4), 0).permute((0, 3, 1, 2)), _merged(g, w, 1), windows[1:], groups)
    return g.reshape(y, (x.shape[0], frames, *y.shape[1:])).swap(1, 2)


def conv_transpose(
    g: Builder, x: View, w: View, bias: View | None, windows: Sequence[Window], extra: Sequence[int], groups: int = 1
) -> View:
    """An output takes every `stride`th tap, and which ones depends on its phase: its index modulo the stride.

    So a plain convolution has filters for all the phases that take as many taps, and the results are interleaved.
    """
    if x.rank != w.rank or groups < 1 or x.shape[1] != w.shape[0] or w.shape[0] % groups:
        raise InputError(f"images of shape {x.shape} do not fit filters of shape {w.shape} in {groups} groups")
    if len(extra) != len(windows) or min(extra) < 0:
        raise InputError(f"output padding {list(extra)} must be {len(windows)} amounts, each 0 or more")
    if x.rank == 3:
        x, w = x.unsqueeze(2), w.unsqueeze(2)
        return conv_transpose(g, x, w, bias, [Window(), *windows], [0, *extra], groups).select(2, 0)
    runs, extents, crops = [], [], []
    for axis, window, more in zip((2, 3), (Resizer(int)(each) for each in windows), extra, strict=True):
        reach = (int(w.shape[axis]) - 1) * window.dilation
        stop = (x.shape[axis] - 1) * window.stride + reach + 1 - window.after + more
        if stop <= window.before:
            raise InputError(f"padding of {window.before} and {window.after} leaves nothing of axis {axis}")
        runs.append(own := _phases(window, int(w.shape[axis])))
        lag = max(run.tap * window.dilation // window.stride for run in own if run.taps)
        extents += [max(ceil_div(stop, window.stride), x.shape[axis] + lag), window.stride]
        crops.append((window.before, stop))
    images, count, (p, down, q, across) = x.shape[0], w.shape[1], extents
    biases = g.reshape(bias, (groups, 1, 1, count)) if bias else full((groups, 1, 1, count), 0, x.dtype)

    def plain(run: _Phases, window: Window, axis: int) -> Window:
        lag, dilation = run.tap * window.dilation // window.stride, run.step * window.dilation // window.stride
        return Window(1, dilation, lag + (run.taps - 1) * dilation, (p, q)[axis - 2] - x.shape[axis] - lag)

    def piece(*pair: _Phases) -> tuple[View, View]:
        rows, columns = pair
        place = y.slice(2, rows.first, rows.first + rows.length).slice(4, columns.first, columns.first + columns.length)
        place = place.permute((0, 5, 2, 4, 6, 1, 3))
        if not (rows.taps and columns.taps):
            return place, biases.unsqueeze(4, 5).broadcast(place.shape)
        sums = g.conv(x, _filters(g, w, rows, columns, groups), [*map(plain, pair, windows, (2, 3))], groups)
        if bias:
            sums = affine(g, sums, None, along(g.reshape(biases.broadcast(place.shape[1:5]), [-1]), 1, 4))
        return place, g.reshape(sums, place.shape)

    if x.shape[1] > FEW_CHANNELS and not x.tensor.is_contiguous_along(1):
        x = g.copy(x, CHANNELS_LAST)  # once for all the convolutions
    y = g.new(x.dtype, (images, p, down, q, across, groups, count))
    g.assemble([piece(*pair) for pair in product(*runs)])
    y = g.reshape(y, (images, p * down, q * across, groups * count)).permute((0, 3, 1, 2))
    return y.slice(2, *crops[0]).slice(3, *crops[1])

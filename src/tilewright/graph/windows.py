"""Operators that slide a window over an image, written as primitives: pooling, resampling, transposed convolution."""

from collections.abc import Sequence
from functools import reduce
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.graph.builder import Builder, full
from tilewright.graph.constants import constant
from tilewright.graph.operators import affine, along, pad, take, wide
from tilewright.graph.resizing import Resizer
from tilewright.graph.views import View
from tilewright.ops.conv import Window
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import Expr
from tilewright.scalar.functions import select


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
    for axis, (window, extent, taps) in enumerate(zip(windows, map(int, x.shape[first:]), kernel, strict=True)):
        window = Resizer(int)(window)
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
    neutral = full((), 0 if op == "row_sum" else -inf, x.dtype)
    for mask in insides:
        patches = g.map(select, mask, patches, neutral, dtype=x.dtype)
    if op == "row_max":
        return g.reduce(op, patches, rows).without(rows)
    divisors = constant(reduce(np.multiply, counts).astype(wide(x).numpy))
    return g.map(Expr.__truediv__, g.reduce(op, patches, rows, wide(x)).without(rows), divisors, dtype=x.dtype)


def resample(g: Builder, x: View, axis: int, sources: NDArray[Any], weights: NDArray[Any]) -> View:
    """Element i along `axis` becomes Σ weights[i, tap] · x[sources[i, tap]]. Past an edge, the edge is read."""
    sources = sources.clip(0, int(x.shape[axis]) - 1).astype(np.int64)
    heaviest = np.take_along_axis(sources, weights.argmax(1)[:, None], 1)[:, 0]
    if ((weights != 0).sum(1) == 1).all():
        return x if np.array_equal(heaviest, np.arange(int(x.shape[axis]))) else take(g, x, axis, [constant(heaviest)])
    factors = constant(weights.astype(wide(x).numpy)).unsqueeze(*range(2, x.rank + 1 - axis))
    terms = g.map(Expr.__mul__, take(g, x, axis, [constant(sources)]), factors, dtype=wide(x))
    return g.reduce("row_sum", terms, [axis + 1], x.dtype).select(axis + 1, 0)


def _with_gaps(g: Builder, x: View, axis: int, step: int) -> View:
    """`step` − 1 zeros lie between neighbours."""
    spread = pad(g, x.unsqueeze(axis + 1), axis + 1, 0, step - 1)
    return _merged(g, spread, axis).slice(axis, 0, (x.shape[axis] - 1) * step + 1)


def _merged(g: Builder, x: View, axis: int, count: int = 2) -> View:
    return g.reshape(x, (*x.shape[:axis], prod(x.shape[axis : axis + count]), *x.shape[axis + count :]))


def conv_transpose(
    g: Builder, x: View, w: View, bias: View | None, windows: Sequence[Window], extra: Sequence[int], groups: int = 1
) -> View:
    """An output takes every `stride`th tap, and which ones depends on its phase: its index modulo the stride.

    So one plain convolution has filters for every phase, and their results are then interleaved. Zeros fill the taps
    that a phase lacks, and turn an infinite input into NaN.
    """
    if x.rank != w.rank or groups < 1 or x.shape[1] != w.shape[0] or w.shape[0] % groups:
        raise InputError(f"images of shape {x.shape} do not fit filters of shape {w.shape} in {groups} groups")
    if len(extra) != len(windows) or min(extra) < 0:
        raise InputError(f"output padding {list(extra)} must be {len(windows)} amounts, each 0 or more")
    if x.rank == 3:
        x, w = x.unsqueeze(2), w.unsqueeze(2)
        return conv_transpose(g, x, w, bias, [Window(), *windows], [0, *extra], groups).select(2, 0)
    plain, crops = [], []
    for axis, window, more in zip((2, 3), windows, extra, strict=True):
        w, stride = _with_gaps(g, w, axis, window.dilation), window.stride
        stop, taps = (x.shape[axis] - 1) * stride + w.shape[axis] - window.after + more, ceil_div(w.shape[axis], stride)
        if stop <= window.before:
            raise InputError(f"padding of {window.before} and {window.after} leaves nothing of axis {axis}")
        w = pad(g, w, axis, 0, taps * stride - w.shape[axis])
        plain.append(Window(1, 1, taps - 1, max(ceil_div(stop, stride) - x.shape[axis], 0)))
        crops.append((window.before, stop))
    (channels, count, r, s), (down, across) = w.shape, (window.stride for window in windows)
    phased = g.reshape(w, (groups, channels // groups, count, r // down, down, s // across, across))
    flipped = phased.slice(3, None, None, -1).slice(5, None, None, -1).permute((0, 4, 6, 2, 1, 3, 5))
    y = g.conv(x, _merged(g, g.copy(flipped), 0, 4), plain, groups)
    (images, _, p, q), phases = y.shape, (groups, down, across, count)
    if bias:
        y = affine(g, y, None, along(g.reshape(g.reshape(bias, (groups, 1, 1, count)).broadcast(phases), [-1]), 1, 4))
    y = g.reshape(y, (images, *phases, p, q)).permute((0, 5, 2, 6, 3, 1, 4))
    y = g.reshape(y, (images, p * down, q * across, groups * count)).permute((0, 3, 1, 2))
    return y.slice(2, *crops[0]).slice(3, *crops[1])

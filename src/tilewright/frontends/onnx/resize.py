"""ONNX's Resize, as one weighted gather for each axis."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache, partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError
from tilewright.frontends.onnx.context import Context, Integers, operator
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph.builder import Builder, Operand
from tilewright.graph.constants import constant
from tilewright.graph.operators import counting, progression
from tilewright.graph.size_values import of_sizes
from tilewright.graph.views import View
from tilewright.graph.windows import is_within, pick, resample
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import Expr, apply, const
from tilewright.scalar.functions import clamp, equal, less, select
from tilewright.sizes import is_open

_floor, _single = partial(apply, "floor"), partial(apply, "as_f32")
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: -_floor(-x + 0.5),
    "round_prefer_ceil": lambda x: _floor(x + 0.5),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
}
# With a whole scale, these repeat each pixel, for as long as f32 tells the coordinates apart.
_REPEATING = (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil"))
_EXACT_INDICES = 1 << 21
_LARGEST_DENOMINATOR = 4096
_MOST_EXTENT = 1 << 28


class _Scaling(NamedTuple):
    """Of one axis."""

    extent: int
    scale: Operand


@lru_cache(64)
def _as_fraction(scale: float) -> tuple[Fraction, int]:
    """One that scales extents as f32 does, and the first extent that it does not."""
    fraction, extents = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR), np.arange(_EXACT_INDICES)
    scaled = (extents.astype(np.float32) * np.float32(scale)).astype(np.int64)
    differs = scaled != extents * fraction.numerator // fraction.denominator
    return fraction, int(differs.argmax()) if differs.any() else _EXACT_INDICES


def _scaled_extent(old: int, scale: float) -> int | None:
    """None if it is open, and no expression gives it."""
    if not is_open(old):
        return int(np.float32(old) * np.float32(scale))
    fraction, limit = _as_fraction(scale)
    return old * fraction.numerator // fraction.denominator if old < limit else None


def _to_sizes(g: Builder, olds: Sequence[int], news: Sequence[int]) -> list[_Scaling | None]:
    def scale(old: int, new: int) -> View:
        return g.map(lambda old, new: _single(apply("to_real", new) / old), old, new, dtype=DType.f64)

    return [None if new == old else _Scaling(new, scale(old, new)) for old, new in zip(olds, news, strict=True)]


def _by_scales(c: Context, olds: Sequence[int], scales: View) -> list[_Scaling | None]:
    """None for an axis whose scale is 1."""
    if scales.shape != (len(olds),):
        raise InputError(f"there are {scales.size} scales for {len(olds)} axes")
    if scales.is_constant:
        known = c.numbers(scales)
        news = [new for new in map(_scaled_extent, olds, known) if new is not None]
        if len(news) == len(olds):
            return [None if scale == 1 else _Scaling(new, scale) for new, scale in zip(news, known, strict=True)]

    def news_and_flags(scales: View, olds: View) -> View:
        news = c.g.map(Expr.__mul__, scales, olds, dtype=DType.i64)
        return c.g.concat([news, c.g.map(equal, scales, 1, dtype=DType.i64)], 0)

    extents = c.extents(news_and_flags, scales, of_sizes(olds, scales.shape))
    news, are_kept = extents[: len(olds)], extents[len(olds) :]
    return [None if are_kept[at] else _Scaling(new, scales.select(0, at)) for at, new in enumerate(news)]


def _coordinates(g: Builder, mode: str, old: int, new: int, scale: Operand) -> View:
    """In f32, as ONNX Runtime and PyTorch compute them. The nearest pixel can hang on the last bit.

    So each step is rounded from f64, which also keeps them out of kernels that contract or approximate.
    """

    def coordinate(index: Expr, old: Expr, new: Expr, scale: Expr) -> Expr:
        centre = _single(_single((index + 0.5) / scale) - 0.5)
        shortfall = _single(const(1) - _single(new / _single(scale * old)))
        coordinates = {
            "half_pixel": centre,
            "pytorch_half_pixel": select(less(1, new), centre, 0),
            "half_pixel_symmetric": centre + _single(old / 2 * shortfall),
            "align_corners": _single(index * (old - 1)) / apply("max", new - 1, 1),
            "asymmetric": index / scale,
        }
        if mode not in coordinates:
            raise Unsupported(mode)
        return _single(coordinates[mode])

    return g.map(coordinate, counting(new), old, new, scale, dtype=DType.f64)


def interpolation(g: Builder, centres: View, mode: str, a: float, reach: int, scale: Operand) -> tuple[View, View]:
    """The taps within `reach` of each coordinate, and their weights. A `scale` below 1 widens the filter."""
    offsets, centres = progression(g, 1 - reach, 1, 2 * reach, DType.i64), centres.unsqueeze(centres.rank)

    def weight(centre: Expr, offset: Expr, scale: Expr) -> Expr:
        d = apply("abs", _floor(centre) + offset - centre) * apply("min", scale, 1)
        if mode != "cubic":
            return apply("max", -d + 1, 0)
        near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return select(less(1, d), select(less(d, 2), far, 0), near)

    taps = g.map(lambda centre, offset: _floor(centre) + offset, centres, offsets, dtype=DType.i64)
    return taps, g.map(weight, centres, offsets, scale)


@operator("Resize", "Upsample")
def _resize(
    c: Context,
    x: View,
    *more: View | None,
    scales: Any = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Integers = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> View:
    if keep_aspect_ratio_policy != "stretch":
        raise Unsupported("keep_aspect_ratio_policy")
    if c.opset < 11:
        more, coordinate_transformation_mode, nearest_mode = (None, *more), "asymmetric", "floor"
    _, given, sizes, *_ = *more, None, None, None
    chosen, wanted = [x.axis(axis) for axis in c.axes(axes)] or range(x.rank), c.integers(sizes)
    olds = [x.shape[axis] for axis in chosen]
    scalings = _to_sizes(c.g, olds, wanted) if wanted else _by_scales(c, olds, given or constant(np.float32(scales)))
    dtype, is_blended = x.dtype, mode != "nearest" and x.dtype not in FLOATS
    x = c.g.cast(x, DType.f64 if dtype.itemsize > 1 else DType.f32) if is_blended else x
    repeats = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING
    for axis, old, scaling in zip(chosen, olds, scalings, strict=True):
        if not scaling:
            continue
        new, scale = scaling
        if not 0 <= new <= _MOST_EXTENT:
            raise InputError(f"axis {axis} would have {new} elements; give it from 0 to {_MOST_EXTENT:,}")
        if repeats and is_open(old) and isinstance(scale, float) and scale.is_integer() and new < _EXACT_INDICES:
            spread = x.with_axes([*x.axes[: axis + 1], (int(scale), 0), *x.axes[axis + 1 :]])
            x = c.g.reshape(spread, (*x.shape[:axis], new, *x.shape[axis + 1 :]))
            continue
        centres = _coordinates(c.g, coordinate_transformation_mode, old, new, scale)
        if mode == "nearest":
            x = pick(c.g, x, axis, c.g.map(_ROUNDINGS[nearest_mode], centres, dtype=DType.i64))
            continue
        reach = 2 if mode == "cubic" else 1
        if antialias and isinstance(scale, float):
            reach = ceil(reach / min(scale, 1))
        elif antialias and 0 < new < old:
            reach = ceil_div(reach * old, new)
        taps, weights = interpolation(c.g, centres, mode, cubic_coeff_a, reach, scale if antialias else 1.0)
        if exclude_outside:
            weights = c.g.map(Expr.__mul__, weights, is_within(c.g, taps, 0, old))
        if exclude_outside or antialias:
            weights = c.g.map(Expr.__truediv__, weights, c.g.reduce("row_sum", weights, [1]))
        x = resample(c.g, x, axis, taps, weights)
    if is_blended:
        limits = np.iinfo(dtype.numpy)
        return c.g.map(lambda x: clamp(apply("round", x), limits.min, limits.max), x, dtype=dtype)
    return x

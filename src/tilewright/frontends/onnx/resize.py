"""ONNX's Resize, as one weighted gather for each axis."""

from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, partial
from math import ceil
from typing import Any

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.frontends.onnx.context import Context, Integers, operator
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant
from tilewright.graph.operators import counting
from tilewright.graph.views import View
from tilewright.graph.windows import is_within, pick, resample
from tilewright.scalar.expr import Expr, apply, const
from tilewright.scalar.functions import clamp, less, select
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


@lru_cache(64)
def _as_fraction(scale: float) -> tuple[Fraction, int]:
    """One that scales extents as f32 does, and the first extent that it does not."""
    fraction, extents = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR), np.arange(_EXACT_INDICES)
    scaled = (extents.astype(np.float32) * np.float32(scale)).astype(np.int64)
    differs = scaled != extents * fraction.numerator // fraction.denominator
    return fraction, int(differs.argmax()) if differs.any() else _EXACT_INDICES


def _scaled_extent(old: int, scale: float) -> int:
    if is_open(old):
        fraction, limit = _as_fraction(scale)
        if old < limit:
            return old * fraction.numerator // fraction.denominator
    return int(np.float32(int(old)) * np.float32(scale))


def _coordinates(g: Builder, mode: str, old: int, new: int, given: float | None) -> View:
    """In f32, as ONNX Runtime and PyTorch compute them. The nearest pixel can hang on the last bit.

    So each step is rounded from f64, which also keeps them out of kernels that contract or approximate.
    """

    def coordinate(index: Expr, old: Expr, new: Expr) -> Expr:
        scale = _single(new / old) if given is None else const(given)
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

    return g.map(coordinate, counting(new), old, new, dtype=DType.f64)


def _interpolation(g: Builder, centres: View, mode: str, a: float, sharpness: float) -> tuple[View, View]:
    """The taps around each coordinate and their weights. Antialiasing widens the filter by 1 / `sharpness`."""
    reach = ceil((2 if mode == "cubic" else 1) / sharpness)
    offsets, centres = constant(np.arange(1 - reach, reach + 1)), centres.unsqueeze(1)

    def weight(centre: Expr, offset: Expr) -> Expr:
        d = apply("abs", _floor(centre) + offset - centre) * sharpness
        if mode != "cubic":
            return apply("max", -d + 1, 0)
        near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return select(less(1, d), select(less(d, 2), far, 0), near)

    taps = g.map(lambda centre, offset: _floor(centre) + offset, centres, offsets, dtype=DType.i64)
    return taps, g.map(weight, centres, offsets)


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
    factors = [None] * len(wanted) or np.array(c.value(given) if given else scales, np.float32)
    dtype, is_blended = x.dtype, mode != "nearest" and x.dtype not in FLOATS
    x = c.g.cast(x, DType.f64 if dtype.itemsize > 1 else DType.f32) if is_blended else x
    repeats = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING
    for axis, new, scale in zip(chosen, wanted or [0] * len(factors), factors, strict=True):
        old = x.shape[axis]
        if new == old if scale is None else scale == 1:
            continue
        if repeats and is_open(old) and scale is not None and scale.is_integer() and old * int(scale) < _EXACT_INDICES:
            spread = x.with_axes([*x.axes[: axis + 1], (int(scale), 0), *x.axes[axis + 1 :]])
            x = c.g.reshape(spread, (*x.shape[:axis], old * int(scale), *x.shape[axis + 1 :]))
            continue
        given_scale = None if scale is None else float(scale)
        new = new if given_scale is None else _scaled_extent(old, given_scale)
        centres = _coordinates(c.g, coordinate_transformation_mode, old, new, given_scale)
        if mode == "nearest":
            x = pick(c.g, x, axis, c.g.map(_ROUNDINGS[nearest_mode], centres, dtype=DType.i64))
            continue
        sharpness = min(given_scale or float(np.float32(int(new) / int(old))), 1) if antialias else 1
        taps, weights = _interpolation(c.g, centres, mode, cubic_coeff_a, sharpness)
        if exclude_outside:
            weights = c.g.map(Expr.__mul__, weights, is_within(c.g, taps, 0, old))
        if exclude_outside or antialias:
            weights = c.g.map(Expr.__truediv__, weights, c.g.reduce("row_sum", weights, [1]))
        x = resample(c.g, x, axis, taps, weights)
    if is_blended:
        limits = np.iinfo(dtype.numpy)
        return c.g.map(lambda x: clamp(apply("round", x), limits.min, limits.max), x, dtype=dtype)
    return x

"""ONNX's Resize, as one weighted gather for each axis."""

from math import ceil
from typing import Any

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.frontends.onnx.context import Context, Integers, operator
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph.views import View
from tilewright.graph.windows import resample
from tilewright.scalar.expr import apply
from tilewright.scalar.functions import clamp
from tilewright.sizes import is_open

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# With a whole scale, these repeat each pixel, for as long as f32 tells the coordinates apart.
_REPEATING = (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil"))
_EXACT_INDICES = 1 << 21


def _coordinates(mode: str, old: int, new: int, scale: np.float32) -> Any:
    """In f32, as ONNX Runtime and PyTorch compute them. The nearest pixel can hang on the last bit."""
    index = np.arange(new, dtype=np.float32)
    centres = (index + 0.5) / scale - 0.5
    coordinates = {
        "half_pixel": centres,
        "pytorch_half_pixel": centres * (new > 1),
        "half_pixel_symmetric": centres + np.float32(old / 2) * (1 - np.float32(new) / (scale * np.float32(old))),
        "align_corners": index * (old - 1) / (new - 1 or 1),
        "asymmetric": index / scale,
    }
    if mode not in coordinates:
        raise Unsupported(mode)
    return coordinates[mode].astype(np.float64)


def _interpolation(sources: Any, mode: str, a: float, sharpness: float) -> tuple[Any, Any]:
    """The taps around each coordinate and their weights. Antialiasing widens the filter by 1 / `sharpness`."""
    reach = ceil((2 if mode == "cubic" else 1) / sharpness)
    taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(taps - sources[:, None]) * sharpness
    if mode != "cubic":
        return taps, np.maximum(1 - d, 0)
    return taps, np.select([d <= 1, d < 2], [((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])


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
        old = int(old)
        new = int(new) if scale is None else int(np.float32(old) * scale)
        scale = np.float32(new) / np.float32(old) if scale is None else scale
        sources = _coordinates(coordinate_transformation_mode, old, new, scale)
        if mode == "nearest":
            taps, weights = _ROUNDINGS[nearest_mode](sources)[:, None], np.ones((new, 1))
        else:
            taps, weights = _interpolation(sources, mode, cubic_coeff_a, min(float(scale), 1) if antialias else 1)
            weights *= (taps >= 0) & (taps < old) if exclude_outside else 1
        x = resample(c.g, x, axis, taps, weights / weights.sum(1, keepdims=True))
    if is_blended:
        limits = np.iinfo(dtype.numpy)
        return c.g.map(lambda x: clamp(apply("round", x), limits.min, limits.max), x, dtype=dtype)
    return x

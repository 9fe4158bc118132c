"""ONNX's Resize, as one weighted gather for each axis."""

from math import ceil
from typing import Any

import numpy as np

from tilewright.frontends.onnx.context import Context, Integers, operator
from tilewright.frontends.onnx.loading import Unsupported
from tilewright.graph.views import View
from tilewright.graph.windows import resample

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _coordinates(mode: str, old: int, new: int, scale: float) -> Any:
    index = np.arange(new)
    centres = (index + 0.5) / scale - 0.5
    coordinates = {
        "half_pixel": centres,
        "pytorch_half_pixel": centres * (new > 1),
        "half_pixel_symmetric": centres + (old - new / scale) / 2,
        "align_corners": index * (old - 1) / (new - 1 or 1),
        "asymmetric": index / scale,
    }
    if mode not in coordinates:
        raise Unsupported(mode)
    return coordinates[mode]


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
    chosen, extents = [x.axis(axis) for axis in c.integers(axes)] or range(x.rank), c.integers(sizes)
    if extents:
        scales = [new / x.shape[axis] for axis, new in zip(chosen, extents, strict=True)]
    else:
        scales = c.value(given).tolist() if given else scales
        extents = [int(x.shape[axis] * scale) for axis, scale in zip(chosen, scales, strict=True)]
    for axis, new, scale in zip(chosen, extents, scales, strict=True):
        sources = _coordinates(coordinate_transformation_mode, x.shape[axis], new, scale)
        if mode == "nearest":
            taps, weights = _ROUNDINGS[nearest_mode](sources)[:, None], np.ones((new, 1))
        else:
            taps, weights = _interpolation(sources, mode, cubic_coeff_a, min(scale, 1) if antialias else 1)
            weights *= (taps >= 0) & (taps < x.shape[axis]) if exclude_outside else 1
        x = resample(c.g, x, axis, taps, weights / weights.sum(1, keepdims=True))
    return x

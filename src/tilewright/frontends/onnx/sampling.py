"""GridSample and RoiAlign: weighted sums of the pixels round points that the data gives."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError
from tilewright.frontends.onnx.context import Context, operator
from tilewright.frontends.onnx.resize import interpolation
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph.builder import FEW_CHANNELS, Builder
from tilewright.graph.operators import checked, counting, take, wide
from tilewright.graph.views import View
from tilewright.graph.windows import is_within
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS, clamp, equal, less, modulo, select

_REACHES = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}
_MOST_SAMPLES = 1 << 12  # along one side of a bin


class _Taps(NamedTuple):
    """Along one axis of the images. Their own axes are the points', and then one of taps."""

    pixels: View
    weights: View


def _weighted_sums(g: Builder, x: View, images: View, axes: Sequence[_Taps]) -> View:
    """The result has the channels, and then the points' axes. A tap of no weight adds nothing, even a NaN."""

    def crossed(own: int, view: View) -> View:
        return view.unsqueeze(*(view.rank - 1 + other for other in range(len(axes)) if other != own))

    if x.shape[1] > FEW_CHANNELS and not x.tensor.is_contiguous_along(1):
        x = g.copy(x, (0, *range(2, x.rank), 1))  # so that a tap reads a run of memory
    pixels, weights = ([crossed(*each) for each in enumerate(views)] for views in zip(*axes, strict=True))
    patches = take(g, x.swap(0, 1), 1, [images.unsqueeze(*range(images.rank, pixels[0].rank)), *pixels])

    def term(value: Expr, *factors: Expr) -> Expr:
        weight = reduce(Expr.__mul__, factors)
        return select(equal(weight, 0), 0.0, value * weight)

    taps = range(patches.rank - len(axes), patches.rank)
    return g.reduce("row_sum", g.map(term, patches, *weights, dtype=wide(x)), taps, x.dtype).without(taps)


def _reflected(is_aligned: bool, pixel: Expr, extent: Expr) -> Expr:
    """About the centres of the end pixels, or else about their outer edges."""
    period = apply("max", (extent - int(is_aligned)) * 2, 1)
    phase = modulo(pixel, period)
    return apply("min", phase, period - phase - int(not is_aligned))


@operator("GridSample")
def _grid_sample(
    c: Context, x: View, grid: View, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> View:
    g, count = c.g, x.rank - 2
    if mode not in _REACHES or padding_mode not in ("zeros", "border", "reflection") or x.dtype not in FLOATS:
        raise Unsupported
    if count < 1 or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], count):
        raise InputError(f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")

    def unnormalised(point: Expr, extent: Expr) -> Expr:
        return (point + 1) / 2 * (extent - 1) if align_corners else ((point + 1) * extent - 1) / 2

    def taps_along(axis: int) -> _Taps:
        extent = x.shape[axis]
        centres = g.map(unnormalised, grid.select(-1, x.rank - 1 - axis), extent, dtype=wide(grid))
        if padding_mode == "border":  # so that an infinite point has weights too
            centres = g.map(lambda centre, extent: clamp(centre, -2.0, extent + 1), centres, extent)
        if mode == "nearest":
            centres = g.map(FUNCTIONS["round"], centres)
        pixels, weights = interpolation(g, centres, mode.removeprefix("bi"), -0.75, max(_REACHES[mode], 1), 1.0)
        if mode == "nearest":
            pixels, weights = pixels.slice(-1, 0, 1), weights.slice(-1, 0, 1)
        if padding_mode == "zeros":
            weights = g.map(select, is_within(g, pixels, 0, extent), weights, 0.0, dtype=weights.dtype)
        if padding_mode == "reflection":
            pixels = g.map(partial(_reflected, bool(align_corners)), pixels, extent)
        return _Taps(pixels, weights)

    return _weighted_sums(g, x, counting(x.shape[0]), [*map(taps_along, range(2, x.rank))]).swap(0, 1)


@operator("RoiAlign")
def _roi_align(
    c: Context,
    x: View,
    rois: View,
    batch_indices: View,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> View:
    """With no `sampling_ratio`, each bin has a sample for each pixel, so the largest region sets the count of taps."""
    g, is_centred = c.g, c.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    if mode != "avg":
        raise Unsupported
    if x.rank != 4 or batch_indices.rank != 1 or rois.shape != (batch_indices.shape[0], 4):
        raise InputError(f"images {x.shape}, regions {rois.shape} and indices {batch_indices.shape} do not fit")
    bins = output_height, output_width

    def start_and_bin(rois: View, axis: int) -> tuple[View, View]:
        corners = (rois.select(1, column - axis) for column in (1, 3))
        low, high = (g.map(lambda at: at * spatial_scale - 0.5 * is_centred, at, dtype=wide(rois)) for at in corners)
        length = g.map(lambda low, high: high - low if is_centred else apply("max", high - low, 1), low, high)
        return low, g.map(lambda length: length / bins[axis], length)

    def most_samples(rois: View) -> View:
        largest = [g.reduce("row_max", start_and_bin(rois, axis)[1], [0]) for axis in (0, 1)]
        return g.map(lambda size: apply("max", FUNCTIONS["ceil"](size), 1), g.concat(largest, 0), dtype=DType.i64)

    counts = [sampling_ratio] * 2 if sampling_ratio > 0 else c.extents(most_samples, rois)
    if not all(1 <= count <= _MOST_SAMPLES for count in counts):
        raise InputError(f"a bin must have from 1 to {_MOST_SAMPLES:,} samples a side; are the regions in pixels?")

    def taps_along(axis: int) -> _Taps:
        start, size = (each.unsqueeze(1, 2) for each in start_and_bin(rois, axis))
        own = sampling_ratio if sampling_ratio > 0 else g.map(FUNCTIONS["ceil"], size)
        samples, extent = counting(counts[axis]), x.shape[2 + axis]

        def centre(start: Expr, size: Expr, bin_: Expr, sample: Expr, own: Expr) -> Expr:
            return start + bin_ * size + (sample + 0.5) * size / own

        def weight(share: Expr, at: Expr, sample: Expr, own: Expr, extent: Expr) -> Expr:
            is_outside = apply("or", less(at, -1.0), less(extent, at))
            return select(less(sample, own), select(is_outside, 0.0, share / own), 0.0)

        centres = g.map(centre, start, size, counting(bins[axis]).unsqueeze(1), samples, own)
        pixels, shares = interpolation(g, centres, "linear", 0, 1, 1.0)
        facts = (each.unsqueeze(each.rank) if isinstance(each, View) else each for each in (centres, samples, own))
        shape = [rois.shape[0], 1, 1, 2 * counts[axis]]
        shape[1 + axis] = bins[axis]
        return _Taps(g.reshape(pixels, shape), g.reshape(g.map(weight, shares, *facts, extent), shape))

    images = checked(g, batch_indices, x.shape[0], from_end=False)
    return _weighted_sums(g, x, images, [taps_along(0), taps_along(1)]).swap(0, 1)

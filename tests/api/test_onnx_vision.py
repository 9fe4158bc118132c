"""The operators of detectors, optical flow and video models, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from models import one_node

import tilewright as tw

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    ("mode", "padding", "is_aligned"),
    [("bilinear", "zeros", 0), ("bilinear", "reflection", 1), ("nearest", "reflection", 0), ("bicubic", "border", 1)],
)
def test_grid_sample(device, mode, padding, is_aligned):
    inputs = [normal(2, 19, 5, 7), normal(2, 3, 6, 2) * 2]
    one_node(device, "GridSample", inputs, mode=mode, padding_mode=padding, align_corners=is_aligned)


def test_what_lies_outside_an_image_is_zero_whatever_its_edge_holds(device):
    x = np.full((1, 1, 2, 2), np.nan, np.float32)
    one_node(device, "GridSample", [x, np.float32([[[[3, 0], [0, -3]]]])])


@pytest.mark.parametrize(("ratio", "coordinates"), [(2, "output_half_pixel"), (0, "half_pixel")])
def test_roi_align(device, ratio, coordinates):
    regions = np.float32([[2, 3, 30, 17], [-9, -7, 8, 60], [5, 5, 5.5, 5.2], [7, 7, 7, 7]])
    attributes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    inputs = [normal(2, 19, 12, 14), regions, np.array([1, 0, 1, 0])]
    one_node(device, "RoiAlign", inputs, coordinate_transformation_mode=coordinates, **attributes)


def test_roi_align_refuses_an_image_that_is_not_there():

    text = """<ir_version: 9, opset_import: ["": 18]> g (float[1,2,4,4] x, float[1,4] r, int64[1] i) => (float[] y)
        { y = RoiAlign<sampling_ratio = 1>(x, r, i) }"""
    model = tw.compile(onnx.parser.parse_model(text), machine="cpu")
    with pytest.raises(tw.InputError, match="out of"):
        model(x=normal(1, 2, 4, 4), r=normal(1, 4), i=np.array([1]))


@pytest.mark.parametrize(("is_centred", "most", "least"), [(0, 1000, None), (1, 7, 0.5), (1, 7, 9)])
def test_non_max_suppression(is_centred, most, least):
    boxes, scores = abs(normal(2, 300, 4)), normal(2, 3, 300).round(1)
    inputs = [boxes, scores, np.array([most]), np.float32([0.3]), *([np.float32([least])] if least else [])]
    one_node("cpu", "NonMaxSuppression", inputs, center_point_box=is_centred)


def test_convolution_over_three_axes(device):
    attributes = {"group": 2, "pads": [2, 0, 1, 1, 1, 0], "strides": [2, 1, 2], "dilations": [2, 1, 1]}
    one_node(device, "Conv", [normal(2, 6, 7, 5, 6), normal(4, 3, 3, 2, 3), normal(4)], constants=(1, 2), **attributes)

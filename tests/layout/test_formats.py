import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.layout import from_format, to_format


def expected_offsets(name, shape, c0):
    n, c, *depth, h, w = np.indices(shape)
    d, (count, channels, *_, height, width) = depth[0] if depth else 0, shape
    blocks, rows = -(-channels // c0), -(-count // 16) * 16
    if name == "NCHW":
        return ((n * channels + c) * height + h) * width + w
    if name == "NHWC":
        return ((n * height + h) * width + w) * channels + c
    if name.startswith("FRACTAL"):
        return ((((d * blocks + c // c0) * height + h) * width + w) * rows + n) * c0 + c % c0
    return ((((n * (shape[2] if depth else 1) + d) * blocks + c // c0) * height + h) * width + w) * c0 + c % c0


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.int8])
@pytest.mark.parametrize("name", ["NCHW", "NHWC", "NC1HWC0", "NDC1HWC0", "FRACTAL_Z", "FRACTAL_Z_3D"])
@pytest.mark.parametrize("outer", [(18, 35), (1, 3), (0, 3)])
def test_formats_place_each_element_and_pad_with_zeros(name, dtype, outer):
    shape = (*outer, 2, 3, 4) if "D" in name else (*outer, 3, 4)
    array = np.random.default_rng(0).integers(1, 100, shape[::-1]).astype(dtype).T
    stored = to_format(array, name)
    assert np.array_equal(stored.ravel()[expected_offsets(name, shape, 32 // array.itemsize)], array)
    assert np.count_nonzero(stored) == array.size
    assert np.array_equal(from_format(stored, name, shape), array)


def test_stored_shapes_and_refusals():
    weights = np.ones((20, 17, 3, 3), np.float16)
    assert to_format(weights, "FRACTAL_Z").shape == (18, 2, 16, 16)
    assert to_format(weights, "NC1HWC0").shape == (20, 2, 3, 3, 16)
    for name in ("FRACTAL_Z_S16S8", "NDC1HWC0"):
        with pytest.raises(tw.InputError, match=name):
            to_format(weights, name)
    with pytest.raises(tw.InputError, match=r"\(20, 3, 3, 17\)"):
        from_format(weights, "NHWC", weights.shape)


def test_a_shape_that_is_one_number_is_refused():
    with pytest.raises(tw.InputError, match="an extent for each of NCHW"):
        from_format(np.ones(16), "NHWC", 16)

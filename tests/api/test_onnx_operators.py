"""One case for each family of operators, against ONNX Runtime. benchmarks/onnx_nodes.py runs ONNX's whole suite."""

import re

import numpy as np
import pytest
from models import reference, save

import tilewright as tw

CASES = [
    "y = Conv<group=2, auto_pad='SAME_LOWER', strides=[2,1]>(x, w)",
    "y = ConvTranspose<strides=[2,3], pads=[1,0,0,2], output_padding=[1,0]>(x, w)",
    "y = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], ceil_mode=1>(x)",
    "y = MaxPool<kernel_shape=[2,3], dilations=[2,1], pads=[1,1,1,1]>(x)",
    "y = LRN<size=3>(x)",
    "y = InstanceNormalization(x, v, v)",
    "y = LogSoftmax<axis=1>(x)",
    "y = ReduceL2<keepdims=0>(x, [1,3])",
    "i = ArgMin<axis=2, select_last_index=1>(x)  y = GatherElements<axis=2>(x, i)",
    "s = Constant<value_floats=[1.0,1.0,1.5,0.6]>()  y = Resize<mode='cubic'>(x, , s)",
    "y = Resize<mode='nearest'>(x, , , [2,4,9,3])",
    "y = Pad<mode='reflect'>(x, [0,0,1,2,0,0,2,0])",
    "y = Slice(x, [-1,1], [-99,99], [3,1], [-2,2])",
    "a, b = Split<axis=1>(x, [1,3])  y = Concat<axis=1>(b, x, a)",
    "d = DepthToSpace<blocksize=2>(x)  y = Tile(d, [1,2,1,2])",
    "y = Einsum<equation='nchw,ndhw->dnc'>(x, x)",
    "i = Reshape([1], [1,1])  u = Slice(x, [0], [1])  y = ScatterND(x, i, u)",
    "a = Constant<value_int=2>()  y = CumSum<exclusive=1, reverse=1>(x, a)",
    "r = Round(x)  p, i = MaxPool<kernel_shape=[2,3], pads=[1,0,1,1]>(r)  y = Cast<to=1>(i)",
    "p, i = MaxPool<kernel_shape=[2,2], dilations=[2,1], pads=[1,0,1,1], storage_order=1>(x)  y = Cast<to=1>(i)",
    "i = Cast<to=7>(x)  two = Slice(v, [0], [2])  y = OneHot<axis=1>(i, [3], two)",
    "e = Elu<alpha=0.5>(x)  m = Mish(e)  y = Trilu(m)",
]


@pytest.mark.parametrize("nodes", CASES)
def test_operators_agree_with_onnx_runtime(tmp_path, device, nodes):
    rng = np.random.default_rng(0)
    x, w, v = (rng.standard_normal(shape).astype(np.float32) for shape in ((2, 4, 6, 5), (4, 2, 3, 3), (4,)))
    weights = {"w": w, "v": v}

    def name_list(match):
        weights[name := f"list{len(weights)}"] = np.array(match[1].split(","), np.int64)
        return name

    nodes = re.sub(r"(?<!=)\[([-\d,]+)\]", name_list, nodes).replace("'", '"')
    path = save(tmp_path, f"(float[2,4,6,5] x) => (float[] y) {{ {nodes} }}", weights, opset=18)
    actual, (expected,) = tw.compile(path, machine=device)(x=x)["y"], reference(path, {"x": x})
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [("group=0", r"\(2, 2, 3, 3\) in 0 groups"), ("output_padding=[-1,0]", r"output padding \[-1, 0\] must be")],
)
def test_a_malformed_transposed_convolution_is_refused(tmp_path, attributes, message):
    graph = f"(float[1,2,3,3] x, float[2,2,3,3] w) => (float[] y) {{ y = ConvTranspose<{attributes}>(x, w) }}"
    with pytest.raises(tw.InputError, match=message):
        tw.compile(save(tmp_path, graph), machine="cpu")


def test_a_running_sum_of_booleans_is_refused(tmp_path):
    path = save(tmp_path, "(bool[3] x) => (int64[3] y) { y = CumSum(x, axis) }", {"axis": np.array(0)})
    with pytest.raises(tw.InputError, match="cast its input"):
        tw.compile(path, machine="cpu")


def test_einsum_of_an_empty_batch(tmp_path):
    path = save(tmp_path, '(float[n, 3] x) => (float[] y) { y = Einsum<equation="ik,jk->ij">(x, x) }')
    assert tw.compile(path, machine="cpu")(x=np.ones((0, 3), np.float32))["y"].shape == (0, 0)


@pytest.mark.filterwarnings("ignore:.*on the host")
@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax_follows_its_opset(tmp_path, opset):
    path = save(tmp_path, "(float[2, 3, 4] x) => (float[] y) { y = Hardmax<axis=1>(x) }", opset=opset)
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32).round()
    assert np.array_equal(tw.compile(path, machine="cpu")(x=x)["y"], reference(path, {"x": x})[0])

"""ONNX graphs at the edges of the standard, of their types and of our limits."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from models import reference, save

import tilewright as tw

F32 = np.float32


def run(folder, device, text, weights=None, opset=18, dtype=None, **inputs):
    return tw.compile(save(folder, text, weights, opset), machine=device, dtype=dtype)(**inputs)["y"]


@pytest.mark.parametrize(
    ("node", "x", "right"),
    [
        ("Sign(x)", F32([np.nan, -2, 0]), [np.nan, -1, 0]),
        ("Celu<alpha=-0.5>(x)", F32([-0.7]), [-0.5 * np.expm1(1.4)]),
        ("Pow(x, half)", F32([-np.inf, 4]), [np.inf, 2]),
        ("Gemm<beta=0.0>(x, x, nan)", F32([[2]]), [[4]]),
    ],
)
def test_edges_of_reals(tmp_path, device, node, x, right):
    weights = {"half": np.array(0.5, F32), "nan": F32([np.nan])}
    y = run(tmp_path, device, f"(float[] x) => (float[] y) {{ y = {node} }}", weights, x=x)
    np.testing.assert_allclose(y, right, rtol=1e-6)


def test_powers_of_integers_are_exact(tmp_path, device):
    x, e = np.array([10, 3, -1, 2, 0]), np.array([11, 39, -3, -1, 64])
    text = "(int64[5] x, int64[5] e) => (int64[] y) { a = Pow(x, e)  b = Pow(x, eleven)  y = Concat<axis=0>(a, b) }"
    y = run(tmp_path, device, text, {"eleven": np.array(11)}, x=x, e=e)
    assert y.tolist() == [10**11, 3**39, -1, 0, 0, *(x**11)]


@pytest.mark.parametrize(
    ("nodes", "right"),
    [
        ("y = BatchNormalization(x, one, zero, zero, million)", 1),
        ("y = Div(x, million)", 1e-3),
        ("p = MatMul(x, huge)  y = Div(p, million)", 1000),
        ("m = Mul(x, million)  n = Neg(m)  y = Softmax(n)", 1),
    ],
)
def test_constants_beyond_a_narrow_type_keep_their_values(tmp_path, device, nodes, right):
    weights = {"one": F32([1]), "zero": F32([0]), "million": F32([1e6]), "huge": F32([[1e6]])}
    y = run(tmp_path, device, f"(float[1,1] x) => (float[] y) {{ {nodes} }}", weights, dtype="f16", x=F32([[1000]]))
    np.testing.assert_allclose(y, right, rtol=2e-3)


@pytest.mark.parametrize(
    ("attributes", "scale", "x"),
    [
        ("", 0.7, np.arange(10, dtype=F32)),
        ('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', 0.8, np.arange(20, dtype=F32)),
        ('mode="linear"', 1.7, np.full(9, 200, np.uint8)),
        ('mode="linear"', 2.3, np.arange(0, 250, 23, dtype=np.uint8)),
    ],
)
def test_resize_follows_onnx_runtime(tmp_path, device, attributes, scale, x):
    kind, x = "float" if x.dtype == F32 else "uint8", x.reshape(1, 1, 1, -1)
    text = f"({kind}[] x) => ({kind}[] y) {{ y = Resize{attributes and f'<{attributes}>'}(x, , s) }}"
    y = run(tmp_path, device, text, {"s": F32([1, 1, 1, scale])}, x=x)
    expected = reference(tmp_path / "model.onnx", {"x": x})[0]
    assert y.shape == expected.shape
    # Between unequal bytes it truncates, where PyTorch and we round.
    assert np.abs(y - expected.astype(float)).max() <= (kind == "uint8" and np.ptp(x) > 0)


def test_cubic_bytes_saturate(tmp_path, device):
    x = np.repeat(np.uint8([0, 255]), 4).reshape(1, 1, 1, 8)
    text = '(uint8[] x) => (uint8[] y) { y = Resize<mode="cubic">(x, , s) }'
    y = run(tmp_path, device, text, {"s": F32([1, 1, 1, 2])}, x=x)
    expected = torch.nn.functional.interpolate(torch.from_numpy(x), scale_factor=(1, 2), mode="bicubic")
    np.testing.assert_array_equal(y, expected)


def test_functions_that_differ_only_in_overload(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18, "my": 1]>
    model (float[1] x) => (float[1] y) { a = my.f:negate(x)  y = my.f:square(a) }
    <domain: "my", overload: "negate", opset_import: ["": 18]> f (x) => (y) { y = Neg(x) }
    <domain: "my", overload: "square", opset_import: ["": 18]> f (x) => (y) { y = Mul(x, x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert tw.compile(tmp_path / "model.onnx", machine="cpu")(x=F32([3]))["y"] == 9


@pytest.mark.parametrize("machine", ["cpu", "n150", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bad_index_is_an_error(tmp_path, machine):
    path = save(tmp_path, "(int64[2] i) => (float[] y) { y = Gather(table, i) }", {"table": np.eye(10, dtype=F32)})
    model = tw.compile(path, machine=machine)
    for bad in (999999, -11):
        with pytest.raises(tw.InputError, match=f"index {bad} is out of range for an axis of 10"):
            model(i=np.array([1, bad]))
    assert model(i=np.array([1, -10]))["y"].argmax(1).tolist() == [1, 0]


def test_an_initializer_that_is_an_input_may_be_given(tmp_path):
    path = save(tmp_path, "(float[1] x, float[1] w) => (float[1] y) { y = Mul(x, w) }", {"w": F32([2])})
    model = tw.compile(path, machine="cpu")
    assert [model(x=F32([3]), **given)["y"] for given in ({}, {"w": F32([5])}, {})] == [6, 15, 6]


def test_a_long_chain_of_constants_folds(tmp_path):
    chain = " ".join(f"c{i + 1} = Add(c{i}, one)" for i in range(1500))
    weights = {"c0": F32([0, 1]), "one": F32([1, 1])}
    y = run(tmp_path, "cpu", f"(float[2] x) => (float[2] y) {{ {chain} y = Add(x, c1500) }}", weights, x=F32([0, 0]))
    assert y.tolist() == [1500, 1501]


@pytest.mark.parametrize("source", ["x", "c"])
def test_a_long_cumulative_sum_takes_little_memory(tmp_path, device, source):
    x = np.arange(32_771) % 7
    text = f"(int64[n] x) => (int64[] y) {{ s = CumSum({source}, axis)  y = Add(s, x) }}"
    tracemalloc.start()
    y = run(tmp_path, device, text, {"c": x, "axis": np.array(0)}, x=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y == x.cumsum() + x).all() and peak < 100 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("synchronises", [False, True])
def test_threads_bring_new_shapes_while_others_build_graphs(tmp_path, synchronises):
    from tilewright.runtime.cuda import driver

    w, done = np.eye(64, dtype=F32), threading.Event()
    text = "(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)  b = Softmax(a)  y = MatMul(b, w) }"
    model = tw.compile(save(tmp_path, text, {"w": w}), machine="cuda")

    def call(number):
        x = np.full((1 + number // 5, 64), number, F32)
        y = model(x=x if number % 2 else torch.from_numpy(x).cuda())["y"]
        return (y == 1 / 64).all().item()

    def synchronise():
        with driver.current(0) as cuda:
            while synchronises and not done.wait(0.0002):
                driver.check(cuda.cuCtxSynchronize())

    with ThreadPoolExecutor(5) as pool:
        waiting = pool.submit(synchronise)
        try:
            assert all(pool.map(call, range(800)))
        finally:
            done.set()
        waiting.result()

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import reference, save

import tilewright as tw
from tilewright.dtypes import DType
from tilewright.graph.arena import place
from tilewright.graph.views import Buffer
from tilewright.report.model import launches

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def run(tmp_path, text, weights, device="cpu", **inputs):
    """Checks the model against ONNX Runtime, and returns its program."""
    path = save(tmp_path, text, weights)
    model = tw.compile(path, machine=device)
    for ours, theirs in zip(model(**inputs).values(), reference(path, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return model.plan._program


def test_a_decomposed_layer_norm_and_gelu_are_one_kernel(tmp_path, device):
    text = """(float[3,5,40] x) => (float[3,5,40] y) <float one = {1}, float two = {2}, float root = {1.4142135}> {
        mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(squares)  safe = Add(variance, one)  deviation = Sqrt(safe)
        unit = Div(centred, deviation)  z = Mul(unit, scale)
        scaled = Div(z, root)  e = Erf(scaled)  gate = Add(e, one)  gated = Mul(z, gate)  y = Div(gated, two)
    }"""
    assert launches(run(tmp_path, text, {"scale": normal(40)}, device, x=normal(3, 5, 40))) == 1


def test_rotary_positions_are_one_kernel(tmp_path, device):
    text = """(float[2,5,64] x, float[5,64] cos, float[5,64] sin) => (float[2,5,64] y) {
        low, high = Split<axis=-1>(x)  negated = Neg(high)  turned = Concat<axis=-1>(negated, low)
        along = Mul(x, cos)  across = Mul(turned, sin)  y = Add(along, across)
    }"""
    assert launches(run(tmp_path, text, {}, device, x=normal(2, 5, 64), cos=normal(5, 64), sin=normal(5, 64))) == 1


def test_batch_norm_folds_into_the_weights(tmp_path, device):
    text = """(float[2,8,6,6] x) => (float[2,16,1,1] y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)  n = BatchNormalization(c, scale, shift, mean, variance)
        r = Relu(n)  y = GlobalAveragePool(r)
    }"""
    weights = {name: np.abs(normal(16)) for name in ("b", "scale", "shift", "mean", "variance")}
    _, conv, _ = run(tmp_path, text, {"w": normal(16, 8, 3, 3), **weights}, device, x=normal(2, 8, 6, 6)).steps
    assert conv.weights and len(conv.node.operands) == 1
    assert conv.node.out.strides[1] == 1


def test_a_pad_of_zeros_folds_into_the_convolution(tmp_path, device):
    text = """(float[1,3,7,7] x) => (float[1,8,1,1] y) <int64[8] pads = {0,0,0,1,0,0,2,1}> {
        p = Pad(x, pads)  c = Conv<strides=[2,2]>(p, w)  y = GlobalMaxPool(c)
    }"""
    assert len(run(tmp_path, text, {"w": normal(8, 3, 3, 3)}, device, x=normal(1, 3, 7, 7)).steps) == 2


def test_products_of_one_input_merge(tmp_path, device):
    text = """(float[6,8] x) => (float[6,6] y) {
        q = Gemm(x, wq, bq)  k = Gemm(x, wk, bk)  t = Transpose(k)  y = MatMul(q, t)
    }"""
    weights = {"wq": normal(8, 12), "wk": normal(8, 12), "bq": normal(12), "bk": normal(12)}
    merged, _ = run(tmp_path, text, weights, device, x=normal(6, 8)).steps
    assert merged.schedule.problem.extents == (1, 6, 24, 8)


def mlp(tmp_path, hidden):
    text = "(float[16,64] x) => (float[16,64] y) { h = MatMul(x, up)  r = Relu(h)  y = MatMul(r, down) }"
    return save(tmp_path, text, {"up": normal(64, hidden) / 8, "down": normal(hidden, 64) / 8})


@pytest.mark.parametrize(
    ("machine", "dtype", "plain", "padded"), [("cpu", None, 1040, 1024), ("h100", "bf16", 104, 100)]
)
def test_padding_an_intermediate_adds_no_launch(tmp_path, machine, dtype, plain, padded):
    before, after = (tw.plan(mlp(tmp_path, n), machine=machine, dtype=dtype) for n in (plain, padded))
    assert not before._program.paddings
    assert f"rows of {padded} on a pitch of {plain}" in after.explain()
    assert launches(after._program) == launches(before._program)
    producer, consumer = (step.schedule.problem for step in after._program.steps if step.weights)
    assert producer.out.strides[2] == consumer.a.strides[2] == plain


def test_padding_never_shows_in_a_result(tmp_path, device):
    path, x = mlp(tmp_path, 1024 if device == "cpu" else 101), normal(16, 64)
    model = tw.compile(path, machine=device)
    y = model(x=torch.from_numpy(x).to(device))["y"]
    assert model.plan._program.paddings and y.is_contiguous()
    np.testing.assert_allclose(y.cpu(), reference(path, {"x": x})[0], rtol=1e-4, atol=1e-4)


def test_a_machine_without_kernels_gets_advice(tmp_path):
    text = "(float[512,64] x) => (float[512,512] y) { h = MatMul(x, up)  y = MatMul(h, down) }"
    path = save(tmp_path, text, {"up": normal(64, 1024), "down": normal(1024, 512)})
    assert "rows of 1024 on a pitch of 1088 (+128 bytes)" in tw.plan(path, machine="mi300x", dtype="f16").explain()


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 12), st.integers(1, 5)), max_size=20))
def test_buffers_that_are_alive_together_never_overlap(draws):
    lives = {Buffer("", DType.u8, size): range(start, start + length) for size, start, length in draws}
    arena = place(lives)
    assert arena.nbytes >= arena.peak_bytes
    for step in range(18):
        end = 0
        for buffer in sorted((b for b in lives if step in lives[b]), key=arena.offsets.get):
            assert arena.offsets[buffer] >= end
            end = arena.offsets[buffer] + buffer.nbytes
        assert end <= arena.nbytes

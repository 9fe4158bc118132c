import json

import numpy as np
import onnx
import pytest
from models import reference, save
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app

K = 2048
WEIGHTS = {"up": (64, K), "down": (K, 512), "bias": (K,), "square": (K, K), "wide": (K, 3072), "tall": (3072, K)}
WEIGHTS |= {"expand": (K, 8, 1, 1), "reduce": (128, K, 1, 1), "column": (K, 1, 1)}
# One Slice of `h` serves both products, where each would need its own Pad.
FORK = "h = MatMul(x, up) r = Relu(h) s = MatMul(h, wide) t = MatMul(r, wide) y = Add(s, t)"
MODELS = {
    "mlp": (
        "(float[n,64] x) => (float[n,512] y) { h = MatMul(x, up) b = Add(h, bias) s = Sigmoid(b) "
        "d = Div(s, variance) g = Mul(b, d) y = MatMul(g, down) }",
        (80, 64),
        [],
    ),
    "input": ("(float[n,2048] x) => (float[n,3072] y) { y = Gemm<transB=1>(x, tall) }", (80, K), ["Pad"]),
    "tied": (
        "(float[n,2048] x) => (float[n,2048] y) { h = MatMul(x, square) r = Relu(h) y = MatMul(r, square) }",
        (80, K),
        [],
    ),
    "also an output": (
        f"(float[n,64] x) => (float[n,3072] y, float[n,2048] h) {{ {FORK} }}",
        (80, 64),
        ["Slice"],
    ),
    "read in a branch": (
        """(float[n,64] x) => (float[n,3072] y, float[n,2048] z) {"""
        + FORK
        + """
           c = Constant<value = bool {1}>()
           z = If(c) <then_branch = t () => (float[n,2048] p) { p = Neg(h) },
                      else_branch = e () => (float[n,2048] q) { q = Abs(h) }> }""",
        (80, 64),
        ["Slice"],
    ),
    "residual": (
        """(float[n,8,6,6] x) => (float[n,128,5,5] y) { c = Conv(x, expand, bias)
           b = BatchNormalization(c, bias, bias, bias, variance) s = Add(b, c) m = Mul(s, column)
           p = MaxPool<kernel_shape=[2,2]>(m) y = Conv(p, reduce) }""",
        (2, 8, 6, 6),
        [],
    ),
}


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def pad(*arguments):
    command = ["pad", *map(str, arguments), "--machine", "mi300x", "--json"]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["products"]


def model(tmp_path, text):
    weights = {name: normal(*shape) / 8 for name, shape in WEIGHTS.items() if name in text}
    return save(tmp_path, text, weights | {"variance": 1 + normal(K) ** 2})


@pytest.mark.parametrize(("text", "shape", "copies"), MODELS.values(), ids=MODELS)
def test_a_padded_model_gives_the_same_answers(tmp_path, text, shape, copies):
    path, out, feeds = model(tmp_path, text), tmp_path / "padded.onnx", {"x": normal(*shape)}
    assert pad(path, "-o", out)[-1]["padded_k"] == K + 32
    onnx.checker.check_model(out, full_check=True)
    assert [node.op_type for node in onnx.load(out).graph.node if node.op_type in ("Pad", "Slice")] == copies
    assert out.stat().st_size < (2.1 if "square" in text else 1.05) * path.stat().st_size
    for ours, theirs in zip(reference(out, feeds), reference(path, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
    assert all(product["padded_k"] == product["k"] for product in pad(out))


def test_padding_that_costs_more_than_it_gains_is_declined(tmp_path):
    path = model(tmp_path, "(float[n,2048] x) => (float[n,512] y) { y = MatMul(x, down) }")
    assert [product["rule"] for product in pad(path) + pad(path, "--shape", "x=2x2048")] == ["costs_more", "skinny"]


def test_advice_covers_weights(tmp_path):
    path = model(tmp_path, MODELS["input"][0])
    command = ["explain", str(path), "--machine", "mi300x", "--shape", "x=512x2048", "--json"]
    tensors = json.loads(CliRunner().invoke(app, command).stdout)["padded_tensors"]
    assert [(each["tensor"], each["kind"], each["pitch"]) for each in tensors] == [
        ("x", "activation", 2080),
        ("tall", "weight", 2080),
    ]


def test_bad_input_writes_nothing(tmp_path):
    path, out = model(tmp_path, MODELS["mlp"][0]), tmp_path / "out.onnx"
    with pytest.raises(tw.InputError, match="other than the model itself"):
        pad(path, "-o", path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(tw.InputError, match="truncated"):
        pad(path, "-o", out)
    assert not out.exists()

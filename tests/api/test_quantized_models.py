import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from models import reference, run_graph, save
from support import FP8_SUMS, activate, assert_close, machine_like, to_float64

import tilewright as tw
from tilewright.api.model_plan import ModelPlan
from tilewright.dtypes import DType
from tilewright.frontends.pytorch.backend import backend
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant
from tilewright.graph.quantization import with_integer_products_in_f64
from tilewright.hardware.catalog import load_machine
from tilewright.ops.tensor import Tensor

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 9, 80), np.float32)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    ("a", "b", "vnni"),
    [("i1", "i1", True), ("u1", "i1", True), ("u1", "u1", True), ("i1", "u1", True), ("u1", "i1", False)],
)
def test_products_of_bytes_are_exact(tmp_path, a, b, vnni):
    machine = None if vnni else machine_like(tmp_path, vnni=False)
    for m, n, k in (37, 150, 333), (1, 1, 1), (1, 9, 0):
        left, right = integers(a, 2, m, 2 * k), integers(b, n, k)
        left[0, 0], right[0] = np.iinfo(a).max, np.iinfo(b).min or 255  # which would saturate 16 bits
        dense, strided = left[..., :k], left[..., ::2]
        for x, w in (dense, right.T), (strided, right.T.copy()), (dense, tw.prepack(right.T, machine=machine)):
            product = tw.matmul(x, w, machine=machine)
            assert product.dtype == np.int32 and np.array_equal(product, x.astype(int) @ right.T.astype(int))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_prepacked_weights_of_seven_bits_never_saturate(dtype):
    """AVX2 multiplies their bytes, in the panels that have no others."""
    a, b = integers(dtype, 13, 131), RNG.choice(np.array([-64, 64, 63], np.int8), (131, 70))
    a[0], b[:2, 20], b[-3:, 69] = np.iinfo(dtype).max, 65, -65
    assert np.array_equal(tw.matmul(a, tw.prepack(b)), a.astype(int) @ b)


def test_a_product_of_bytes_takes_an_epilogue_in_floats():
    a, b, bias = integers("i1", 20, 64), integers("i1", 64, 21), X[0, 0, :21]
    result = tw.matmul(a, b, alpha=1e-4, bias=bias, activation="relu", out_dtype="f32")
    np.testing.assert_allclose(result, np.maximum(a.astype(int) @ b * 1e-4 + bias, 0), atol=1e-5)
    with pytest.raises(tw.PlanError, match="give floats and out_dtype"):
        tw.matmul(a, b, activation="relu")
    with pytest.raises(tw.Error, match="u8"):
        tw.matmul(a.view("u1"), b, machine="ascend-a2")


WEIGHTS = {"w": integers("u1", 80, 40), "ws": RNG.random(40, np.float32) / 99, "wz": integers("u1", 40)}
WEIGHTS |= {"s": np.float32(0.02), "z": np.uint8(120), "t": np.float32(0.3)}
WEIGHTS |= {"nibbles": integers("u1", 40, 3, 16), "bytes": integers("u1", 40, 3, 32), "halves": integers("u1", 80)}
WEIGHTS |= {"scales": RNG.random(120, np.float32), "blocks": RNG.random((3, 40), np.float32)}
WEIGHTS |= {"crumbs": WEIGHTS["nibbles"][..., :8]}
CASES = [
    "q, qs, qz = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, qz, wz)  f = Cast<to=1>(p)  y = Mul(f, qs)",
    "q = QuantizeLinear(x, s, z)  p = QLinearMatMul(q, s, z, w, ws, wz, t, z)  y = DequantizeLinear(p, t, z)",
    "d = DequantizeLinear<axis=1>(w, ws, wz)  r = Relu(d)  y = MatMul(x, r)",
    "d = DequantizeLinear<axis=0, block_size=32>(w, blocks)  r = Relu(d)  y = MatMul(x, r)",
    "y = com.microsoft.MatMulNBits<K=80, N=40, bits=4, block_size=32>(x, nibbles, scales)",
    "y = com.microsoft.MatMulNBits<K=80, N=40, bits=4, block_size=32>(x, nibbles, scales, halves, , ws)",
    "y = com.microsoft.MatMulNBits<K=80, N=40, bits=8, block_size=32>(x, bytes, scales)",
    "y = com.microsoft.MatMulNBits<K=80, N=40, bits=2, block_size=32>(x, crumbs, scales, wz)",
]


def saved(folder, nodes, weights):
    return save(folder, f"(float[b, 9, 80] x) => (float[b, 9, n] y) {{ {nodes} }}", weights, opset=21)


@pytest.mark.parametrize("nodes", CASES, ids=range(len(CASES)))
def test_quantised_operators_against_onnx_runtime(tmp_path, device, nodes):
    model = tw.compile(path := saved(tmp_path, nodes, WEIGHTS), machine=device)
    (expected,) = reference(path, {"x": X})
    np.testing.assert_allclose(model(x=X)["y"], expected, atol=1e-5 * abs(expected).max())
    assert "the host" not in model.plan.explain()
    assert ("×int" in model.plan.explain()) == ("NBits" in nodes and device == "cpu")


def test_a_file_for_another_kind_of_machine_stays_quantised(tmp_path):
    weights = {"w": X.reshape(-1, 80).T.repeat(2, 1)}
    path = saved(tmp_path, "y = MatMul(x, w)", weights)
    tw.compile(path, machine="h100", quantize="int4").save(tmp_path / "model.tw")
    expected = X @ tw.quantize(weights["w"], "int4").dequantize()
    np.testing.assert_allclose(tw.load(tmp_path / "model.tw", machine="cpu")(x=X)["y"], expected, atol=1e-3)


def test_a_model_is_quantised_explained_and_saved(tmp_path, device):
    weights = {"w": RNG.standard_normal((80, 300), np.float32), "thin": RNG.standard_normal((300, 4), np.float32)}
    model = tw.compile(
        saved(tmp_path, "h = MatMul(x, w)  y = MatMul(h, thin)", weights), machine=device, quantize="int4"
    )
    result = model(x=X)["y"]
    np.testing.assert_allclose(result, X @ tw.quantize(weights["w"], "int4").dequantize() @ weights["thin"], atol=1e-3)
    assert "f32×int4" in model.plan.explain() and "a side under 32" in model.plan.explain()
    model.save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")
    assert np.array_equal(loaded(x=X)["y"], result)
    np.testing.assert_allclose(loaded(x=X[:1])["y"], result[:1], atol=1e-3)


@torch.no_grad()
def test_a_module_is_quantised(device):
    layer, x = torch.nn.Linear(80, 64, device=device), torch.from_numpy(X).to(device)
    compiled = torch.compile(layer, backend=backend, options={"freeze": True, "quantize": "int8"})
    expected = x @ tw.quantize(layer.weight.T, "int8").dequantize() + layer.bias
    torch.testing.assert_close(compiled(x), expected)
    assert not torch.allclose(expected, layer(x), atol=1e-4)


def by_rows(x, scheme):
    largest = 127 if scheme == "int8-dynamic" else 448
    scales = np.maximum(abs(x).max(-1, keepdims=True) / np.float32(largest), np.float32(2**-126))
    codes = np.rint(x * (1 / scales)) if largest == 127 else (x * (1 / scales)).astype(ml_dtypes.float8_e4m3fn)
    return codes.astype(float) * scales


@pytest.mark.parametrize(("scheme", "types"), [("int8-dynamic", "i8×i8"), ("fp8-dynamic", "e4m3×")])
def test_activations_are_quantised_row_by_row(tmp_path, device, scheme, types):
    weights = {"w": RNG.standard_normal((80, 100), np.float32), "c": RNG.standard_normal(100, np.float32)}
    path, x = saved(tmp_path, "p = MatMul(x, w)  h = Add(p, c)  y = Relu(h)", weights), X.copy()
    x[0, 1], x[0, 2] = 0, x[0, 2] * 1e4
    a, b = by_rows(x, scheme), by_rows(weights["w"].T, scheme).T
    model = tw.compile(path, machine=device, quantize=scheme)
    magnitude = abs(a) @ abs(b) * (FP8_SUMS if (device, scheme) == ("cuda", "fp8-dynamic") else 1)
    assert_close(model(x=x)["y"], np.maximum(a @ b + weights["c"], 0), "f32", magnitude)
    assert "2 launches" in model.plan.explain() and types in model.plan.explain()
    model.save(tmp_path / "model.tw")
    x[1, 0, 0] = np.nan
    result = tw.load(tmp_path / "model.tw")(x=x)["y"]
    assert np.array_equal(result[0], model(x=x)["y"][0]) and np.isnan(result[1, 0]).all()


@pytest.mark.parametrize(
    ("scheme", "kernel"), [("int4", "tiles_product"), ("int8-dynamic", "wgmma_i8"), ("fp8-dynamic", "wgmma_e4m3")]
)
def test_a_quantised_model_is_compiled_and_saved_for_a_gpu(tmp_path, scheme, kernel):
    path = saved(tmp_path, "y = MatMul(x, w)", {"w": np.ones((80, 128), np.float32)})
    model = tw.compile(path, machine="h100", shapes={"x": X.shape}, quantize=scheme)
    model.save(tmp_path / "model.tw")
    assert kernel in model.plan.source() and "copy" not in model.plan.explain()


@pytest.mark.parametrize("scheme", [None, "int4", "int8-dynamic"])
def test_a_gated_product_is_one_launch(tmp_path, scheme):
    weights = {name: RNG.standard_normal((80, 300), np.float32) / 9 for name in ("gate", "up")}
    weights["c"] = RNG.standard_normal(300, np.float32)
    nodes = "g = MatMul(x, gate)  h = Add(g, c)  s = Sigmoid(h)  t = Mul(h, s)  u = MatMul(x, up)  y = Mul(t, u)"
    model = tw.compile(saved(tmp_path, nodes, weights), machine="cpu", quantize=scheme)
    rounded = {None: np.float64, "int4": lambda w: tw.quantize(w, "int4").dequantize()}
    gate, up = (rounded.get(scheme, lambda w: by_rows(w.T, scheme).T)(weights[name]) for name in ("gate", "up"))
    for x in X[:1], RNG.standard_normal((56, 9, 80), np.float32):  # so many rows take several blocks of columns
        a = by_rows(x, scheme) if scheme == "int8-dynamic" else x.astype(float)
        expected = activate(a @ gate + weights["c"], "silu") * (a @ up)
        assert_close(model(x=x)["y"], expected, "f32", (abs(a) @ abs(gate) + 4) * (abs(a) @ abs(up)))
    assert model.plan.explain().count("matmul") == model.plan.explain().count("gated matmul") == 1


@pytest.mark.parametrize(
    "product",
    ["MatMul(x, w)", "com.microsoft.MatMulNBits<K=80, N=40, bits=4, block_size=32>(x, nibbles, scales)"],
    ids=["floats", "codes"],
)
def test_both_halves_of_a_gate_in_one_matrix(tmp_path, product):
    nodes = f"p = {product}  h = Add(p, ws)  u, g = Split<axis=2, num_outputs=2>(h)  e = Gelu(g)  y = Mul(e, u)"
    path = saved(tmp_path, nodes, WEIGHTS | {"w": RNG.standard_normal((80, 40), np.float32)})
    model = tw.compile(path, machine="cpu")
    for x in X[:1], X:
        (expected,) = reference(path, {"x": x})
        np.testing.assert_allclose(model(x=x)["y"], expected, atol=1e-5 * abs(expected).max())
    assert "1 launches" in model.plan.explain() and "gated matmul 18x20x80" in model.plan.explain()


class GatedMlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(384, 1000), torch.nn.Linear(384, 1000, bias=False)

    def forward(self, x):
        return torch.nn.functional.silu(self.gate(x)) * self.up(x)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "int4", "int8-dynamic", "fp8-dynamic"])
@torch.no_grad()
def test_a_gated_product_is_one_launch_on_a_gpu(scheme):
    torch.compiler.reset()
    module, options = GatedMlp().to("cuda", torch.bfloat16), {"freeze": True, "quantize": scheme}
    compiled = torch.compile(module, backend=backend, options=options, dynamic=True)
    rounded = {None: lambda w: w, "int4": lambda w: tw.quantize(w, "int4").dequantize()}
    gate, up = (
        rounded.get(scheme, lambda w: by_rows(w.T, scheme).T)(layer.weight.T.float().cpu().numpy()).astype(float)
        for layer in (module.gate, module.up)
    )
    for rows in 3, 70, 1500:
        x = torch.randn(rows, 384, device="cuda").bfloat16()
        a = to_float64(x) if scheme in rounded else by_rows(x.float().cpu().numpy(), scheme)
        expected = activate(a @ gate + to_float64(module.gate.bias), "silu") * (a @ up)
        assert np.linalg.norm(to_float64(compiled(x)) - expected) < 4e-3 * np.linalg.norm(expected)
    text = tw.plan(module, (x,), overrides=options).explain()
    assert text.count("matmul 1500") == text.count("gated matmul") == 1


@pytest.mark.parametrize("in_blocks", [False, True])
def test_dequantised_weights_keep_their_codes(tmp_path, in_blocks):
    w, fifths = WEIGHTS["w"].astype(float), RNG.random((5, 40), np.float32)
    arguments = "<axis=0, block_size=16>(w, fifths)" if in_blocks else "<axis=1>(w, ws, wz)"
    path = saved(tmp_path, f"d = DequantizeLinear{arguments}  y = MatMul(x, d)", WEIGHTS | {"fifths": fifths})
    model, w = (
        tw.compile(path, machine="cpu"),
        w * fifths.repeat(16, 0) if in_blocks else (w - WEIGHTS["wz"]) * WEIGHTS["ws"],
    )
    assert_close(model(x=X)["y"], X @ w, "f32", abs(X) @ abs(w))
    assert "f32×int8" in model.plan.explain()


@pytest.mark.parametrize(
    "nodes",
    [
        "p = ConvInteger<pads=[1, 1, 1, 1]>(q, w, z)  y = Cast<to=1>(p)",
        "p = QLinearConv<strides=[2, 1], pads=[1, 0, 1, 0]>(q, s, z, w, ws, wz, t, z, c)  y = Cast<to=1>(p)",
    ],
    ids=["integer", "linear"],
)
def test_quantised_convolutions(tmp_path, device, nodes):
    weights = {"w": integers("u1", 6, 20, 3, 3), "ws": RNG.random(6, np.float32) / 99, "wz": np.full(6, 99, "u1")}
    weights |= {"s": np.float32(0.02), "z": np.uint8(120), "t": np.float32(0.3), "c": np.arange(6, dtype="i4") * 999}
    path = save(tmp_path, f"(uint8[1, 20, 7, 7] q) => (float[1, 6, h, w] y) {{ {nodes} }}", weights, opset=21)
    model, inputs = tw.compile(path, machine=device), {"q": integers("u1", 1, 20, 7, 7)}
    assert np.array_equal(model(**inputs)["y"], reference(path, inputs)[0]) and "the host" not in model.plan.explain()


def test_the_checkpoints_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quantized_checkpoints.py"), run_name="__main__")
    assert "AWQ" in capsys.readouterr().out


def test_other_machines_multiply_bytes_in_f64():
    g, a, b = Builder(), integers("u1", 5, 3000), integers("i1", 3000, 7)
    product = g.matmul(g.input("a", Tensor.dense(DType.u8, a.shape)), constant(b), DType.i32)
    graph = g.graph({"y": g.output(product, Tensor.dense(DType.i32, (5, 7)))})
    assert "f64×f64" in ModelPlan.of(graph, load_machine("a100")).explain()
    assert np.array_equal(run_graph(with_integer_products_in_f64(graph), "cpu", [a])["y"], a.astype(int) @ b)


def test_a_head_over_a_vocabulary_keeps_eight_bits(tmp_path):
    path = saved(tmp_path, "y = MatMul(x, w)", {"w": np.ones((80, 400), np.float32)})
    assert "f32×int8" in tw.compile(path, machine="cpu", shapes={"x": X.shape}, quantize="int4").plan.explain()

"""ONNX files that are already quantised, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from models import reference, save

import tilewright as tw

RNG = np.random.default_rng(0)
X, IMAGES = RNG.standard_normal((2, 9, 64), np.float32), RNG.standard_normal((2, 20, 9, 7), np.float32)


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RNG.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def scales(*shape):
    return (RNG.random(shape, np.float32) + 1) / 400


WEIGHTS = {
    "s": np.float32(0.02),
    "z": np.uint8(120),
    "t": np.float32(0.07),
    "u": np.float32(0.0137),
    "signed": np.int8(-3),
}
WEIGHTS |= {"w": integers("u1", 64, 40), "ws": scales(40), "wz": integers("u1", 40), "c": scales(40) * 99}
# Signed weights have seven bits, as ONNX Runtime saturates on larger ones where there is no VNNI.
WEIGHTS |= {"v": integers("i1", 40, 64) // 2, "vz": np.zeros(40, "i1"), "ci": integers("i2", 40).astype("i4")}
WEIGHTS |= {
    "f": integers("i1", 20, 20, 3, 2) // 2,
    "fs": scales(20),
    "fz": np.zeros(20, "i1"),
    "fc": WEIGHTS["ci"][:20],
}
WEIGHTS |= {"g": integers("u1", 20, 1, 3, 3), "h": integers("u1", 20, 10, 1, 1), "blocks": scales(4, 40)}
WEIGHTS |= {"i4": integers(ml_dtypes.int4, 64, 40), "u4": integers(ml_dtypes.uint4, 64, 40)}
WEIGHTS |= {"u4z": integers(ml_dtypes.uint4, 4, 40), "e4": X.reshape(18, 64).T.repeat(2, 1).astype("float8_e4m3fn")}
WEIGHTS |= {"rows": scales(64, 3), "rows4": integers(ml_dtypes.uint4, 64, 3), "pairs": scales(64, 5)}
WEIGHTS |= {"pairs_z": integers("u1", 64, 3)}

WEIGHTS |= {"odd": np.arange(40) % 2 == 1, "share": np.float32(1 / 255.5), "none": np.uint8(0)}
WEIGHTS |= {"qkv": integers("u1", 64, 48), "qkv_bias": scales(48)}
WEIGHTS |= {"gates": integers("u1", 1, 64, 40), "loop": integers("u1", 1, 10, 40), "gates_z": np.uint8([[128] * 40])}
WEIGHTS |= {"gates_s": scales(1, 40) / 4}


def compared(folder, nodes, x, step=0.0, device="cpu", **options):
    """The explanation. A result that is rounded again may fall a `step` the other way, but seldom."""
    names = set(nodes.replace("(", " ").replace(")", " ").replace(",", " ").split())
    shape, kind = ", ".join(["b", *map(str, x.shape[1:])]), "float" if x.dtype.kind == "f" else x.dtype.name
    weights = {name: WEIGHTS[name] for name in sorted(names & WEIGHTS.keys())}
    path = save(folder, f"({kind}[{shape}] x) => (float[] y) {{ {nodes} }}", weights, opset=21, **options)
    settings = onnxruntime.SessionOptions()  # its own rewrites would round the activations of float products
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model, session = tw.compile(path, machine=device), onnxruntime.InferenceSession(path, settings)
    for part in x[:1], x:
        (expected,), result = session.run(None, {"x": part}), model(x=part)["y"]
        noise = 1e-5 * abs(expected).max()
        np.testing.assert_allclose(result, expected, atol=noise + step)
        assert (abs(result - expected) > noise).mean() < 0.01 and len(np.unique(expected)) > 9
    model.save(folder / "model.tw")
    assert np.array_equal(tw.load(folder / "model.tw")(x=x)["y"], result)
    assert "the host" not in model.plan.explain()
    return model.plan.explain()


PAIR = "q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)"
ROUNDED = "r = QuantizeLinear(p, t, z)  y = DequantizeLinear(r, t, z)"


@pytest.mark.parametrize(
    ("nodes", "x", "types"),
    [
        (f"{PAIR}  b = DequantizeLinear(w, ws, wz)  m = MatMul(a, b)  p = Add(m, c)", X, "u8×u8→f32"),
        (f"{PAIR}  b = DequantizeLinear<axis=0>(v, ws, vz)  p = Gemm<transB=1>(a, b, c)", X[0], "u8×i8→f32"),
        (f"{PAIR}  b = DequantizeLinear<axis=0>(f, fs, fz)  p = Conv<pads=[2, 0, 1, 1]>(a, b)", IMAGES, "u8×i8→"),
        (f"{PAIR}  b = DequantizeLinear(f, s)  p = Conv<strides=[2, 3], dilations=[1, 2]>(a, b)", IMAGES, "u8×i8→"),
        (f"{PAIR}  b = DequantizeLinear(f, s)  m = Conv<pads=[1, 1, 1, 0]>(a, b)  p = Add(m, a)", IMAGES, "u8×i8→"),
        (f"{PAIR}  b = DequantizeLinear(g, s, z)  p = Conv<group=20>(a, b)", IMAGES, "f32×f32"),
        (f"{PAIR.replace('z)', 'signed)')}  b = DequantizeLinear(w, s)  p = MatMul(a, b)", X, "i8×u8→f32"),
    ],
    ids=range(7),
)
def test_the_bytes_between_pairs_are_multiplied(tmp_path, device, nodes, x, types):
    text = compared(tmp_path, f"{nodes}  {ROUNDED}", x, WEIGHTS["t"], device)
    assert (types if device == "cpu" else types.partition("→")[0]) in text


@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ("<axis=0, block_size=16>(i4, blocks)", "int4"),
        ("<axis=0, block_size=16>(u4, blocks, u4z)", "int4"),
        ("(e4, s)", "fp8"),
    ],
)
@pytest.mark.parametrize("external", [False, True])
def test_narrow_weights_keep_their_codes(tmp_path, weights, format, external):
    nodes = f"b = DequantizeLinear{weights}  y = MatMul(x, b)"
    assert f"f32×{format}" in compared(tmp_path, nodes, X, save_as_external_data=external, size_threshold=500)


@pytest.mark.parametrize(
    ("node", "x"),
    [
        ("QLinearConv<pads=[1, 0, 1, 2], strides=[2, 1]>(q, s, z, f, fs, fz, t, z, fc)", IMAGES),
        ("QLinearConv<group=20, pads=[1, 1, 1, 1]>(q, s, z, g, fs, z, t, z)", IMAGES),
        ("QLinearConv<group=2>(q, s, z, h, fs, z, t, z)", IMAGES),
        ("com.microsoft.QGemm<transB=1, alpha=0.5>(q, s, z, v, ws, vz, ci, t, z)", X[0]),
        ("com.microsoft.QLinearAdd(q, s, z, wz, t, z, t, z)", X[..., :40]),
        ("com.microsoft.QLinearMul(q, s, z, q, t, z, t, z)", X),
        ("com.microsoft.QLinearSigmoid(q, s, z, t, z)", X),
        ("com.microsoft.QLinearLeakyRelu<alpha=0.3>(q, s, z, t, z)", X),
        ("com.microsoft.QLinearGlobalAveragePool<channels_last=0>(q, t, z, u, z)", IMAGES),
        ("com.microsoft.QLinearAveragePool<kernel_shape=[3, 3]>(q, s, z, t, z)", IMAGES),
        ("com.microsoft.QLinearConcat<axis=1>(t, z, q, s, z, q, t, z)", X),
        ("com.microsoft.QLinearWhere(odd, q, s, z, wz, t, z, t, z)", X[..., :40]),
    ],
    ids=range(12),
)
def test_operators_from_bytes_to_bytes(tmp_path, device, node, x):
    nodes = f"q = QuantizeLinear(x, s, z)  r = {node}  y = DequantizeLinear(r, t, z)"
    compared(tmp_path, nodes, x, WEIGHTS["t"], device)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, c)",
        "q, qs, qz = DynamicQuantizeLinear(x)  y = com.microsoft.MatMulIntegerToFloat(q, w, qs, ws, qz, wz, c)",
    ],
    ids=range(2),
)
def test_zero_points_and_scales_come_off_in_the_epilogue(tmp_path, nodes):
    assert "u8×u8→f32" in compared(tmp_path, nodes, X)


@pytest.mark.parametrize(
    "inputs", ["i4, x, rows", "u4, x, rows", "u4, x, rows, rows4", "w, x, pairs", "w, x, pairs, pairs_z"]
)
def test_a_quantised_embedding(tmp_path, inputs):
    nodes = f"y = com.microsoft.GatherBlockQuantized<block_size=16>({inputs})"
    compared(tmp_path, nodes, RNG.integers(-64, 64, (2, 5)))


@pytest.mark.parametrize("attributes", ["opset=13, axis=-1", "opset=11, axis=2"])
def test_a_softmax_of_bytes(tmp_path, attributes):
    nodes = f"q = QuantizeLinear(x, s, z)  r = com.microsoft.QLinearSoftmax<{attributes}>(q, s, z, share, none)"
    compared(tmp_path, f"{nodes}  y = DequantizeLinear(r, t)", IMAGES, WEIGHTS["t"])


def test_an_encoder_that_was_optimised_and_then_quantised(tmp_path):
    embedding = "x, , w, w, , wz, wz, , s, u, , u, s, z, z, , z, z"
    ids = RNG.integers(0, 64, (2, 5), np.int32)
    compared(tmp_path, f"y, n = com.microsoft.QEmbedLayerNormalization({embedding})", ids)
    attention = "com.microsoft.QAttention<num_heads=2, unidirectional=1>(q, qkv, qkv_bias, s, share, , z, z)"
    compared(tmp_path, f"q = QuantizeLinear(x, s, z)  y = {attention}", X)


def test_a_quantised_lstm_keeps_its_activations_in_floats(tmp_path):
    weights = {name: WEIGHTS[name] for name in ("gates", "loop", "gates_s", "gates_z")}
    node = f"com.microsoft.DynamicQuantizeLSTM<hidden_size=10>(x, gates, loop{', ' * 5}{', gates_s, gates_z' * 2})"
    path = save(tmp_path, f"(float[2, 9, 64] x) => (float[] y) {{ y = {node} }}", weights)
    np.testing.assert_allclose(tw.compile(path, machine="cpu")(x=X)["y"], reference(path, {"x": X})[0], atol=0.02)


def test_reordered_groups_are_refused_before_any_request():
    text = """<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[m,32] x, uint8[4,1,16] w, float[4] s, int32[32] order) => (float[m,4] y)
        { y = com.microsoft.MatMulNBits<K = 32, N = 4, block_size = 32>(x, w, s, , order) }"""
    with pytest.raises(tw.InputError, match="MatMulNBits with these inputs"):
        tw.compile(onnx.parser.parse_model(text), machine="cpu")

"""Sizes that depend on data, the host's operators, and ONNX Runtime's fused ones."""

import numpy as np
import onnx
import pytest
import torch
from models import one_node, reference, save

import tilewright as tw

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32) / 2


X, SIDE, IDS = normal(2, 5, 16), normal(16), RNG.integers(0, 9, (2, 5), np.int32)
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
FUSIONS = [
    ("BiasGelu", [X, SIDE], 1, {}),
    ("FastGelu", [X, SIDE], 1, {}),
    ("QuickGelu", [X], 1, {"alpha": 1.5}),
    ("FusedMatMul", [X, normal(2, 3, 16)], 1, {"alpha": 0.5, "transB": 1}),
    ("FusedMatMul", [X, normal(5, 2, 3)], 1, {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [X[0], normal(16, 16), SIDE], 1, {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedConv", [X[None], normal(3, 2, 3, 3), normal(3)], 1, {"activation": "Clip", "activation_params": [0.0, 0.5]}),
    ("SkipLayerNormalization", [X, X[::-1], SIDE, SIDE, SIDE], ["y", "", "", "sum"], {}),
    ("SkipSimplifiedLayerNormalization", [X, X[::-1], SIDE], ["y", "", "", "sum"], {"epsilon": 1e-5}),
    (
        "EmbedLayerNormalization",
        [IDS, IDS % 2, normal(9, 16), normal(7, 16), normal(2, 16), SIDE, SIDE, MASK],
        2,
        {"constants": range(2, 7)},
    ),
    ("Attention", [X, normal(16, 48), normal(48), MASK.sum(1, np.int32)], 1, {"num_heads": 2, "do_rotary": 0}),
    (
        "Attention",
        [X, normal(16, 48), normal(48), None, normal(2, 2, 2, 3, 8)],
        2,
        {"num_heads": 2, "unidirectional": 1},
    ),
    ("MultiHeadAttention", [X[:, :3], X, X[::-1], normal(48), MASK], 1, {"num_heads": 4}),
    ("MultiHeadAttention", [X, X, X, None, None, normal(1, 4, 5, 8), *normal(2, 2, 4, 3, 4)], 3, {"num_heads": 4}),
    ("MultiHeadAttention", [X[:, :3], X, X[::-1]], 1, {"num_heads": 4, "unidirectional": 1}),
    ("RotaryEmbedding", [X, IDS.astype(int), normal(9, 4), normal(9, 4)], 1, {"interleaved": 1}),
    ("RotaryEmbedding", [X, np.array([3]), normal(9, 2), normal(9, 2)], 1, {"num_heads": 2, "rotary_embedding_dim": 4}),
]


@pytest.mark.parametrize(("operator", "inputs", "outputs", "attributes"), FUSIONS, ids=[each[0] for each in FUSIONS])
def test_fusions_agree_with_onnx_runtime(device, operator, inputs, outputs, attributes):
    one_node(device, f"com.microsoft.{operator}", inputs, outputs, **attributes)


def test_a_fusion_in_a_form_that_we_lack_is_refused_at_once():
    text = """<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
    model (float[b, n, 8] x, float[8, 24] w) => (float[] y) {
        y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w) }"""
    with pytest.raises(
        tw.InputError, match=r"not supported: com\.microsoft\.Attention with these inputs or attributes"
    ):
        tw.compile(onnx.parser.parse_model(text), machine="cpu")


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("LSTM", 4, {"direction": "bidirectional"}),
        ("LSTM", 4, {"direction": "reverse", "clip": 0.7, "input_forget": 1}),
        ("GRU", 3, {"direction": "bidirectional", "linear_before_reset": 1}),
        ("GRU", 3, {"activations": ["HardSigmoid", "Relu"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("RNN", 1, {}),
    ],
)
def test_recurrent_layers(device, kind, gates, attributes):
    sides = 1 + (attributes.get("direction") == "bidirectional")
    weights = [normal(sides, gates * 6, 4), normal(sides, gates * 6, 6), normal(sides, gates * 12)]
    states = [normal(sides, 3, 6), *([normal(sides, 3, 6), normal(sides, 18)] if kind == "LSTM" else [])]
    inputs = [normal(5, 3, 4), *weights, np.int32([5, 2, 4]), *states]
    one_node(device, kind, inputs, 2 + (kind == "LSTM"), constants=(1, 2, 3, 7), hidden_size=6, **attributes)


@pytest.mark.parametrize(
    ("operator", "inputs", "outputs", "attributes"),
    [
        ("TopK", [RNG.integers(0, 9, (3, 40)), np.array([3])], 2, {}),
        ("TopK", [X, np.array([2])], 2, {"axis": 1, "largest": 0}),
        ("NonZero", [X > 0], 1, {}),
        ("ScatterND", [X, np.array([[0, -1], [0, 4]]), normal(2, 16)], 1, {"reduction": "add"}),
        ("ScatterElements", [X[0], np.array([[3, -1]]), normal(1, 2)], 1, {"axis": 1}),
        ("STFT", [normal(2, 50, 1), np.array(3), normal(8)], 1, {}),
    ],
)
def test_operators_of_signals_and_of_places(device, operator, inputs, outputs, attributes):
    one_node(device, operator, inputs, outputs, **attributes)


def test_sizes_that_depend_on_the_data(tmp_path, device):
    text = """(float[n] x) => (float[] y, int64[] steps) <float zero = {0}, int64 start = {0}, int64 one = {1}> {
        positive = Greater(x, zero)  places = NonZero(positive)  kept = Gather(x, places)  y = Exp(kept)
        whole = Ceil(y)  total = ReduceSum<keepdims=0>(whole)  count = Cast<to=7>(total)
        steps = Range(start, count, one) }"""
    model = tw.compile(path := save(tmp_path, text), machine=device)
    for x in (normal(20), normal(33), -abs(normal(4)), normal(29)):
        for given in (x, torch.from_numpy(x).to(device)):
            for actual, expected in zip(model.run(None, {"x": given}), reference(path, {"x": x}), strict=True):
                assert type(actual) is type(given)
                np.testing.assert_allclose(torch.as_tensor(actual).cpu(), expected, rtol=1e-5)
    assert "NonZero on the host  [places]" in model.plan.explain()
    assert "places" in [layer.name for layer in model.profile(x=x).layers]


def test_an_operator_that_we_lack_runs_on_the_host(tmp_path, device):
    text = """(float[n, 2, 2] x, bool again) => (float[] y) <int64 times = {3}> {
        a = Tanh(x)  b = Acos(a)  parts = SplitToSequence(b)  c = ConcatFromSequence<axis=0>(parts)  d = Det(c)
        e = Loop<body = twice (int64 i, bool on, float[] v) => (bool go, float[] w) {
            go = Identity(on)  w = Add(v, d) }>(times, again, d)
        y = Relu(e) }"""
    with pytest.warns(
        UserWarning, match="runs Acos, ConcatFromSequence, Det, Loop, SplitToSequence on the host"
    ) as caught:
        model = tw.compile(path := save(tmp_path, text), machine=device)
        for count in (3, 5):
            feeds = {"x": normal(count, 2, 2), "again": np.array(True)}
            np.testing.assert_allclose(model.run(None, feeds), reference(path, feeds), rtol=1e-4, atol=1e-5)
    assert len(caught) == 1 and "Det on the host, through onnx's own implementation" in model.plan.explain()
    model.save(tmp_path / "model.tw")
    with pytest.warns(UserWarning):
        np.testing.assert_array_equal(tw.load(tmp_path / "model.tw").run(None, feeds), model.run(None, feeds))

"""Models run their attention as one node, however they spell it."""

import re

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tilewright as tw
from tilewright.frontends.pytorch.backend import backend
from tilewright.graph.nodes import AttentionGradientsNode
from tilewright.kernels.stages import StagedSchedule
from tilewright.runtime.launch_list import Lowering

HEADS, WIDTH = 4, 16


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def repeat_kv(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape[0], HEADS, -1, WIDTH)


def spelt_out(q, k, v, bias, seen):
    scores = (q @ repeat_kv(k).mT / 4 + bias).masked_fill(~seen, torch.finfo(torch.bfloat16).min)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ repeat_kv(v)


FORMS = {
    "top left": lambda q, k, v, bias, seen: sdpa(q, k, v, is_causal=True, enable_gqa=True, scale=0.3),
    "repeat_kv": lambda q, k, v, bias, seen: sdpa(q, repeat_kv(k), repeat_kv(v), seen),
    "bias": lambda q, k, v, bias, seen: sdpa(q, k, v, bias, enable_gqa=True),
    "spelt out": spelt_out,
}


def operands(device, batch=2, queries=21, keys=50):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q, k, v = (
        torch.randn(batch, length, heads, WIDTH).transpose(1, 2)
        for length, heads in ((queries, HEADS), (keys, 2), (keys, 2))
    )
    seen = torch.arange(keys) < torch.arange(keys, keys - batch, -1)[:, None, None, None] // 2 + 1
    return *(each.to(device, dtype) for each in (q, k, v, torch.randn(HEADS, queries, keys))), seen.to(device)


@pytest.mark.parametrize(("dtype", "is_ours"), [(torch.bfloat16, True), (torch.float32, False)])
def test_the_machine_planned_for_decides_and_not_the_host(dtype, is_ours):
    q = torch.randn(1, HEADS, 64, WIDTH, dtype=dtype)
    explanation = tw.plan(lambda q: sdpa(q, q, q), (q,), machine="h100").explain()
    assert ("Left to PyTorch" not in explanation) == is_ours


@pytest.mark.parametrize("form", FORMS)
def test_pytorch(form, device, monkeypatch):
    arguments, tolerance = operands(device), 1e-5 if device == "cpu" else 5e-2
    with torch.no_grad():
        explanation = tw.plan(FORMS[form], arguments).explain()
        assert (
            "attention 2 × 4 (2) heads" in explanation
            and "PyTorch's" not in explanation
            and "matmul" not in explanation
        )
        linked, commands = [], StagedSchedule.commands
        monkeypatch.setattr(StagedSchedule, "commands", lambda own: linked.append(own) or commands(own))
        compiled = torch.compile(FORMS[form], backend=backend, dynamic=True)
        for sizes in (2, 21, 50), (3, 23, 61), (2, 150, 131), (2, 1, 700):
            arguments = operands(device, *sizes)
            torch.testing.assert_close(compiled(*arguments), FORMS[form](*arguments), atol=tolerance, rtol=tolerance)
        assert 2 <= len(linked) <= 4


@pytest.mark.parametrize("form", ["top left", "repeat_kv", "bias"])
def test_training(form, device, monkeypatch):
    (*trained, bias, seen), tolerance = operands(device), 1e-5 if device == "cpu" else 5e-2
    trained = [each.requires_grad_() for each in trained]

    def gradients(function):
        return torch.autograd.grad(function(*trained, bias, seen).sin().sum(), trained)

    expected, compiled = gradients(FORMS[form]), torch.compile(FORMS[form], backend=backend)
    planned, variant = [], Lowering.variant
    monkeypatch.setattr(
        Lowering, "variant", lambda own, op, trace: planned.append(own.nodes[op]) or variant(own, op, trace)
    )
    torch.testing.assert_close(gradients(compiled), expected, atol=tolerance, rtol=tolerance)
    assert any(isinstance(node, AttentionGradientsNode) for node in planned)


def shifted_windows(qkv, bias, masks):
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    scores = (q * 0.25) @ k.mT + bias
    scores = (scores.unflatten(0, (-1, len(masks))) + masks[:, None]).flatten(0, 1)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


@torch.no_grad()
def test_windows_with_masks_of_their_own_and_scaled_queries(device):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 5e-2)
    shapes = (6, 49, 3, HEADS, WIDTH), (HEADS, 49, 49), (3, 49, 49)
    arguments = tuple(torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    explanation = tw.plan(shifted_windows, arguments).explain()
    assert "attention 6 × 4" in explanation and not re.search(r"\bmul\b|matmul", explanation)
    found = torch.compile(shifted_windows, backend=backend)(*arguments)
    expected = shifted_windows(*(each.float() for each in arguments))
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=tolerance)


def test_a_mask_that_needs_a_gradient_gets_one():
    *rest, bias, seen = operands("cpu")
    functions = torch.compile(FORMS["bias"], backend=backend), FORMS["bias"]
    bias.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(*rest, bias, seen).sin().sum(), bias) for f in functions))


def test_a_mask_whose_keys_lie_apart_is_copied():
    def function(q, k, v, table):
        return sdpa(q, k, v, table.permute(2, 0, 1), enable_gqa=True)

    arguments = *operands("cpu")[:3], torch.randn(21, 50, HEADS)
    with torch.no_grad():
        _, attention, *_ = tw.plan(function, arguments)._program.steps
        assert attention.node.mask.strides == (0, 21 * 50, 50, 1)
        torch.testing.assert_close(torch.compile(function, backend=backend)(*arguments), function(*arguments))


def test_layers_with_caches_of_their_own_share_one_kernel_at_all_lengths(monkeypatch):
    def step(q, caches):
        for k, v in caches:
            q = sdpa(q, k, v)
        return q

    variants, plan = [], Lowering.variant
    monkeypatch.setattr(Lowering, "variant", lambda *given: variants.append(plan(*given)) or variants[-1])
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        ours, lengths = torch.compile(step, backend=backend, dynamic=True), (5, 70, 3000)
        for length in lengths:
            q, caches = torch.randn(1, 2, 1, 16), [[torch.randn(1, 2, length, 16) for _ in "kv"] for _ in range(3)]
            torch.testing.assert_close(ours(q, caches), step(q, caches))
        assert len(variants) <= 2 * len(lengths)  # the first layer's queries are laid out as the caller's
        assert len({variant.commands[0].source for variant in variants}) <= 2
        caches[1] = [torch.randn(1, 2, 9, 16) for _ in "kv"]
        torch.testing.assert_close(ours(q, caches), step(q, caches))


def test_scores_that_are_gathered_are_no_attention():
    def relative(q, k, places):
        return (q @ k.T).gather(1, places).softmax(-1) @ k

    arguments = torch.randn(9, 8), torch.randn(9, 8), torch.randint(9, (9, 9))
    torch.testing.assert_close(torch.compile(relative, backend=backend)(*arguments), relative(*arguments))


def test_weights_that_are_returned_too_are_still_written():
    def both(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    arguments = torch.randn(3, 2, 2, 9, 8).unbind()
    with torch.no_grad():
        assert "attention" not in tw.plan(both, arguments).explain()
        torch.testing.assert_close(torch.compile(both, backend=backend)(*arguments), both(*arguments))


def exported(shape):
    nodes = [
        helper.make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "kt"], ["products"]),
        helper.make_node("Div", ["products", "root"], ["scaled"]),
        helper.make_node("Add", ["scaled", "mask"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"], axis=-1),
        helper.make_node("MatMul", ["weights", "v"], ["out"]),
    ]
    shapes = {"q": shape, "k": shape, "v": shape, "mask": [shape[0], 1, 1, shape[2]], "out": shape}
    *inputs, out = (helper.make_tensor_value_info(name, TensorProto.FLOAT, each) for name, each in shapes.items())
    graph = helper.make_graph(nodes, "attention", inputs, [out], [numpy_helper.from_array(np.float32(4), "root")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def test_onnx_at_open_sizes_and_from_a_file(tmp_path):
    source = exported(["batch", HEADS, "length", WIDTH])
    peer, model, rng = (
        onnxruntime.InferenceSession(source.SerializeToString()),
        tw.compile(source, machine="cpu"),
        np.random.default_rng(0),
    )
    for batch, length in (2, 40), (2, 47), (3, 300), (1, 1):
        feeds = {name: rng.standard_normal((batch, HEADS, length, WIDTH), np.float32) for name in "qkv"}
        feeds["mask"] = np.where(rng.random((batch, 1, 1, length)) < 0.3, np.float32(-1e4), np.float32(0))
        np.testing.assert_allclose(model.run(None, feeds)[0], peer.run(None, feeds)[0], atol=2e-3)
    fixed = tw.compile(exported([1, HEADS, 9, WIDTH]), machine="cpu")
    fixed.save(tmp_path / "model")
    feeds = {name: np.ones((1, HEADS, 9, WIDTH), np.float32) for name in "qkv"} | {
        "mask": np.zeros((1, 1, 1, 9), np.float32)
    }
    np.testing.assert_allclose(tw.load(tmp_path / "model").run(None, feeds)[0], 1, rtol=1e-6)


@pytest.mark.parametrize("machine", ["cpu", "h100"])
def test_long_scores_are_never_written(machine):
    explanation = tw.compile(exported([1, 16, 4096, 64]), machine=machine).plan.explain()
    assert "attention 1 × 16 (16) heads, 4096 × 4096" in explanation and "matmul" not in explanation


def group_query(inputs, attributes):
    node = helper.make_node(
        "GroupQueryAttention", inputs, ["out", "keys", "values"], domain="com.microsoft", num_heads=HEADS, **attributes
    )
    kinds = {"last": TensorProto.INT32, "total": TensorProto.INT32, "positions": TensorProto.INT64}
    ranks = {"past_k": 4, "past_v": 4, "bias": 4, "last": 1, "total": 0, "cos": 2, "sin": 2, "positions": 2}
    ports = [
        helper.make_tensor_value_info(name, kinds.get(name, TensorProto.FLOAT), [None] * ranks.get(name, 3))
        for name in filter(None, inputs)
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph([node], "gqa", ports, outputs), opset_imports=opsets, ir_version=9)


CACHED = ["past_k", "past_v", "last", "total"]
GROUP_QUERIES = {
    "plain": (["q", "k", "v", *CACHED], {}),
    "packed and rotary": (["packed", "", "", *CACHED, "cos", "sin"], {"do_rotary": 1, "scale": 0.3}),
    "windowed and capped": (["q", "k", "v", *CACHED], {"local_window_size": 3, "softcap": 2.0}),
    "placed and biased": (
        ["q", "k", "v", *CACHED, "cos", "sin", "positions", "bias"],
        {"do_rotary": 1, "rotary_interleaved": 1},
    ),
}


@pytest.mark.parametrize("form", GROUP_QUERIES)
def test_group_query_attention_follows_onnx_runtime(form, device):
    inputs, attributes = GROUP_QUERIES[form]
    source, rng = group_query(inputs, {"kv_num_heads": 2, **attributes}), np.random.default_rng(0)
    peer, model = onnxruntime.InferenceSession(source.SerializeToString()), tw.compile(source, machine=device)
    # A padded prompt, a ragged step, a step in a cache with room to spare, and a later chunk.
    for lengths, queries, past in ([6, 4], 6, 0), ([7, 5], 1, 6), ([7, 5], 1, 20), ([9], 3, 6):
        batch, total = len(lengths), max(lengths)
        shapes = {
            name: (batch, queries, heads * WIDTH) for name, heads in {"q": HEADS, "k": 2, "v": 2, "packed": 8}.items()
        }
        shapes |= dict.fromkeys(CACHED[:2], (batch, 2, past, WIDTH)) | dict.fromkeys(["cos", "sin"], (32, WIDTH // 2))
        feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        feeds |= {"last": np.int32(lengths) - 1, "total": np.array(total, np.int32)}
        feeds |= {"positions": rng.integers(0, 20, (batch, queries))}
        feeds |= {"bias": rng.standard_normal((1, HEADS, queries, total), np.float32)}
        feeds = {name: feeds[name] for name in filter(None, inputs)}
        for ours, theirs in zip(model.run(None, feeds), peer.run(None, feeds), strict=True):
            assert ours.shape == theirs.shape
            for own, other, length in zip(ours, theirs, lengths, strict=True):  # padding is unspecified
                np.testing.assert_allclose(own[..., :length, :], other[..., :length, :], atol=1e-4)


def test_a_mask_of_keys_stays_one_row_at_open_sizes(monkeypatch):
    def function(q, seen):
        everyone = torch.arange(q.shape[2])[:, None] >= 0  # as transformers spells it
        return sdpa(q, q, q, everyone & seen[:, None, None])

    linked, commands = [], StagedSchedule.commands
    monkeypatch.setattr(StagedSchedule, "commands", lambda own: linked.append(own) or commands(own))
    q, seen = torch.randn(3, 2, 70, 16), torch.rand(3, 70) < 0.7
    torch.testing.assert_close(torch.compile(function, backend=backend, dynamic=True)(q, seen), function(q, seen))
    assert [each.problem.visibility.mask.strides[2] for each in linked] == [0]

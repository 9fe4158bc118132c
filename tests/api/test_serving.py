"""One plan for many sizes, declared ranges, saved files and profiles."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from models import ENCODER, WEIGHTS, reference, save, tokens
from support import run_python
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.frontends.eager.any_rows import EXACT_ROWS
from tilewright.frontends.pytorch import compiled
from tilewright.frontends.pytorch.backend import backend
from tilewright.frontends.serving import saving
from tilewright.frontends.serving.ports import Declared
from tilewright.graph.program import GraphLayout
from tilewright.runtime.executable import sources_of
from tilewright.runtime.regions import Calls

RANGES = {"ids": (range(1, 4), range(3, 20))}
SAVED_V1 = Path(__file__).parents[1] / "compatibility/v1/encoder.tw"


@pytest.fixture
def encoder(tmp_path):
    return save(tmp_path, ENCODER, WEIGHTS, 11)


@pytest.fixture
def plannings(monkeypatch):
    """A list that grows whenever a graph is laid out or an op is scheduled."""
    calls = []
    for name in ("of", "schedule"):
        planned = getattr(GraphLayout, name)
        monkeypatch.setattr(GraphLayout, name, lambda *a, name=name, planned=planned: calls.append(name) or planned(*a))
    return calls


def agrees(model, path, *shape):
    inputs = tokens(*shape)
    np.testing.assert_allclose(model(**inputs)["y"], reference(path, inputs)[0], rtol=1e-4, atol=1e-5)


def test_new_sizes_share_a_layout(encoder, device, plannings):
    model = tw.compile(encoder, machine=device)
    for shape in ((2, 5), (3, 7), (9, 33), (4, 100), (2, 3)):
        agrees(model, encoder, *shape)
    assert plannings.count("of") <= (1 if device == "cpu" else 2)


def test_wide_and_tall_images_share_a_layout(tmp_path, plannings):
    weights = {"filters": np.ones((4, 3, 3, 3), np.float32)}
    path = save(tmp_path, "(float[1, 3, h, w] x) => (float[] y) { y = Conv(x, filters) }", weights)
    model = tw.compile(path, machine="cpu")
    for height, width in (8, 12), (12, 8):
        assert (model(x=np.ones((1, 3, height, width), np.float32))["y"] == 27).all()
    assert plannings.count("of") == 1


def test_a_mean_over_an_open_axis_takes_a_few_kernels(tmp_path, device):
    model = tw.compile(save(tmp_path, "(float[3, n] x) => (float[] y) { y = ReduceMean<axes=[1]>(x) }"), machine=device)
    variants = set()
    for length in [*range(2, 600), 70_001, 70_144, 70_145]:
        np.testing.assert_allclose(
            model(x=np.arange(3.0 * length, dtype="f").reshape(3, -1))["y"][0], (length - 1) / 2, 1e-6
        )
        ((stage, numbers),) = model._server.latest
        variants |= set(stage.kernels.at(numbers) if length < 600 else ())
    assert len(sources_of(variants)) <= (1 if device == "cpu" else 12) and len(variants) < 40


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], dilations=[1, 2]>(x)",
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1, count_include_pad=1>(x)",
        "s = Constant<value_floats=[1.0, 1.0, 0.7, 1.5]>()  y = Resize(x, , s)",
        'n = Constant<value_ints=[1, 2, 12, 21]>()  y = Resize<mode="cubic", exclude_outside=1>(x, , , n)',
        'n = Constant<value_ints=[1, 2, 4, 5]>()  y = Resize<mode="linear", antialias=1>(x, , , n)',
    ],
    ids=range(5),
)
def test_pooled_and_resized_axes_stay_open(tmp_path, device, plannings, nodes):
    path = save(tmp_path, f"(float[1, 2, h, w] x) => (float[] y) {{ {nodes} }}", opset=19)
    model, rng = tw.compile(path, machine=device), np.random.default_rng(0)
    for shape in (10, 30), (17, 9), (40, 14), (33, 35):
        inputs = {"x": rng.standard_normal((1, 2, *shape), np.float32)}
        np.testing.assert_allclose(model(**inputs)["y"], reference(path, inputs)[0], atol=2e-5)
    assert plannings.count("of") <= 2


@pytest.mark.parametrize(
    "nodes",
    [
        'n = Constant<value_floats=[1.0, 2.0, 7.5, 6.0]>()  s = Div(n, old)  y = Resize<mode="linear">(x, , s)',
        "i = Constant<value_int=3>()  w = Gather(old, i)  r = Sqrt(w)  y = Range(r, w, r)",
    ],
    ids=["resize", "range"],
)
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_shapes_that_follow_from_floats_stay_open(tmp_path, device, plannings, nodes, dtype):
    text = f"(float[1, 2, h, v] x) => (float[] y) {{ shape = Shape(x)  old = Cast<to=1>(shape)  {nodes} }}"
    model, counts = tw.compile(path := save(tmp_path, text, opset=19), machine=device, dtype=dtype), []
    for shape in (10, 301), (17, 323), (40, 399):
        inputs = {"x": np.random.default_rng(0).random((1, 2, *shape), np.float32)}
        np.testing.assert_allclose(model(**inputs)["y"], reference(path, inputs)[0], atol=0.02 if dtype else 1e-4)
        counts.append(plannings.count("of"))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("machine", ["cpu", "h100", "a100"])
def test_every_kind_of_product_follows_its_sizes(tmp_path, machine):
    """A schedule that needed a size as an int would have a variant for each."""
    text = """(float[n, 64, 9, m] x) => (float[] y) {
        c = Conv<pads=[1,1,1,1]>(x, filters)  d = Conv<group=64>(c, taps)  p = Conv(d, points)
        t = Transpose<perm=[0,2,3,1]>(p)  y = MatMul(t, w) }"""
    shapes = {"filters": (64, 64, 3, 3), "taps": (64, 1, 3, 3), "points": (64, 64, 1, 1), "w": (64, 3000)}
    path = save(tmp_path, text, {name: np.ones(shape, "f") for name, shape in shapes.items()})
    model = tw.compile(path, machine=machine, dtype=None if machine == "cpu" else "bf16")
    declared = Declared.of(model._source.inputs, {"x": (3, 64, 9, range(200, 260))})
    for stage, calls in model._stages.cover(declared.largest(), declared.calls(["x"])):
        list(stage.kernels.cover(calls))
        assert len(calls) > 5 and max(len(each.regions) for each in stage.kernels.variants) <= 24


def test_declared_ranges_leave_nothing_to_plan(encoder, device, plannings):
    model = tw.compile(encoder, machine=device, shapes=RANGES)
    plannings.clear()
    for shape in ((1, 3), (3, 19), (2, 8), (1, 16), (3, 4)):
        agrees(model, encoder, *shape)
    assert not plannings
    agrees(model, encoder, 5, 40)
    attention = (
        "attention 5 × 2 (2) heads, 40 × 40 × 8" if device == "cpu" else "rows of 40"
    )  # fp32 stays three kernels
    assert attention in model.plan.explain()


def test_calls_like_those_seen_keep_their_strides():
    calls = Calls.like([(b, n, 8, n * 8, 8, 1, n) for b, n in ((3, 5), (2, 7), (4, 3))], most=100)
    expected = {(b, n, 8, n * 8, 8, 1, n) for b in range(1, 5) for n in range(1, 9)}
    assert set(map(calls.one, range(len(calls)))) == expected


@pytest.mark.gpu
def test_changing_sizes_are_planned_ahead_on_a_gpu(plannings):
    layer = torch.nn.Linear(64, 64, device="cuda").half().requires_grad_(False)
    ours = torch.compile(layer, backend=backend, dynamic=True)

    def check(*shapes):
        for shape in shapes:
            x = torch.randn(*shape, 64, device="cuda").half()
            torch.testing.assert_close(ours(x), layer(x), rtol=2e-3, atol=2e-2)

    check((7, 100), (2, 3), (3, 7), (5, 11), (3, 30), (4, 45), (6, 50), (7, 60), (8, 60))
    plannings.clear()
    check((8, 128), (2, 2), (5, 111), (3, 4), (7, 120))
    assert not plannings


def test_ranges_that_fit_only_in_pairs(tmp_path, plannings):
    text = """(float[past] old, float[1] new, float[total] mask) => (float[] y) {
        c = Concat<axis=0>(old, new)  y = Mul(c, mask) }"""
    model = tw.compile(save(tmp_path, text), machine="cpu", shapes={"old": "0..50", "mask": "1..51"})
    plannings.clear()
    for past in (0, 1, 2, 33, 50):
        y = model(old=np.ones(past, "f"), new=np.float32([5]), mask=np.full(past + 1, 2, "f"))["y"]
        assert y.tolist() == [2] * past + [10]
    assert not plannings
    with pytest.raises(tw.InputError, match="do not broadcast"):
        tw.compile(tmp_path / "model.onnx", machine="cpu", shapes={"old": "5..9", "mask": "20..30"})


@pytest.mark.parametrize("shape", ["2x9..3", (2, range(0)), (2, range(9, 3, -1)), (2, -1), "2x", range(4)])
def test_a_bad_range_is_named(encoder, shape):
    with pytest.raises(tw.InputError, match="give whole numbers or rising ranges"):
        tw.compile(encoder, machine="cpu", shapes={"ids": shape})


def test_torch_compile_plans_once_for_its_symbols(device, monkeypatch):
    def function(x, count):
        scores = (x @ w).softmax(1) * count + torch.arange(x.shape[1], device=device)[:, None]
        return torch.cat([scores, x[:, 1:]], 1).mean(1) / x.shape[0], x.sort(1)[0][:, -2:]

    imports, counts, w = [], [], torch.randn(16, 16, device=device)
    imported = compiled.import_graph
    monkeypatch.setattr(compiled, "import_graph", lambda *args: imports.append(1) or imported(*args))
    ours = torch.compile(function, backend=backend, dynamic=True)
    for batch, length, count in ((3, 5, 7), (4, 9, 11), (6, 70, 2**40), (3, 5, 8)):
        x = torch.randn(batch, length, 16, device=device)
        torch.testing.assert_close(ours(x, count), function(x, count), rtol=1e-4, atol=1e-4)
        counts.append(len(imports))
    assert len(set(counts)) == 1


def test_floats_that_follow_from_sizes_are_no_literals(device, plannings):
    def scaled(x):
        return (x / math.sqrt(x.shape[1])).softmax(-1) * (3 / x.shape[0]) - x.shape[1] ** -1.5

    ours = torch.compile(scaled, backend=backend, dynamic=True)
    for shape in (3, 17), (5, 19), (7, 23), (9, 29):
        torch.testing.assert_close(ours(x := torch.randn(shape, device=device)), scaled(x))
    assert plannings.count("of") == 1


def test_sizes_that_are_rounded_from_floats_stay_open(device, plannings):
    def function(x):
        y = torch.nn.functional.interpolate(x, scale_factor=0.7)
        steps = torch.arange(0, x.shape[2] / 3, 0.3, device=device)
        return y.clamp(max=x.shape[2] / 100), steps + torch.full([1], x.shape[2] / 7, device=device)

    ours = torch.compile(function, backend=backend, dynamic=True)
    for length in 80, 90, 97:  # 90 × 0.7 is just under 63
        torch.testing.assert_close(ours(x := torch.randn(2, 3, length, device=device)), function(x))
    assert plannings.count("of") == 1


def test_a_new_count_of_rows_in_matmul_is_not_searched(device, monkeypatch):
    a, w = torch.randn(700, 72, device=device), torch.randn(72, 200, device=device)
    a, w = (x if device == "cpu" else x.bfloat16() for x in (a, w))
    for rows in range(300, 301 + EXACT_ROWS):
        tw.matmul(a[:rows], w)
    monkeypatch.setattr("tilewright.frontends.eager.call.search", None)
    for rows in (2, 3, 17, 318, 319, 320, 333, 700):
        torch.testing.assert_close(tw.matmul(a[:rows], w), a[:rows] @ w, rtol=0.01, atol=0.01)


def test_a_saved_model_runs_with_no_onnx_and_no_compiler(encoder, device, tmp_path, monkeypatch):
    tw.compile(encoder, machine=device, shapes=RANGES).save(path := tmp_path / "encoder.tw")
    np.savez(tmp_path / "feeds.npz", **(inputs := tokens(2, 7)))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    script = f"""
import os, sys, numpy as np, tilewright as tw
model = tw.load({str(path)!r})
np.save({str(tmp_path / "y.npy")!r}, model(**np.load({str(tmp_path / "feeds.npz")!r}))["y"])
assert not os.path.exists(os.environ["TILEWRIGHT_CACHE_DIR"])
for shape in (2, 100), (0, 1):
    assert model(ids=np.ones(shape, int), mask=np.ones(shape, int))["y"].shape == (*shape, 16)
assert not {{"onnx", "torch"}} & sys.modules.keys()
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), reference(encoder, inputs)[0], rtol=1e-4, atol=1e-5)


def test_a_saved_model_opens_on_another_machine_and_in_another_release(encoder, device, tmp_path, monkeypatch):
    tw.compile(encoder, machine="a100", shapes={"ids": (2, 8)}).save(path := tmp_path / "encoder.tw")
    agrees(model := tw.load(path, machine=device), encoder, 2, 8)
    model.save(path)  # over the file that it maps
    monkeypatch.setattr(saving, "_release", lambda: b"later")
    for each in (model, tw.load(path), tw.compile(path, shapes={"ids": (3, 3)})):
        agrees(each, encoder, 3, 4)


@pytest.mark.gpu
def test_a_file_for_a_gpu_is_made_without_one(encoder, tmp_path, monkeypatch, plannings):
    name = "h200" if "H200" in torch.cuda.get_device_name() else "h100"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run_python(
        "-m", "tilewright", "compile", encoder, f"--machine={name}", "--shape=ids=2x8..9", "-o", tmp_path / "m.tw"
    )
    assert done.returncode == 0, done.stderr
    agrees(tw.load(tmp_path / "m.tw"), encoder, 2, 9)
    assert not plannings or torch.cuda.get_device_capability() != (9, 0)


def test_a_damaged_file_is_refused_by_name(tmp_path):
    whole, path = SAVED_V1.read_bytes(), tmp_path / "broken.tw"
    cuts = [whole[:length] for length in (0, 5, 30, len(whole) // 2, len(whole) - 1)]
    flips = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 26, 50, len(whole) // 2, len(whole) - 1)
    ]
    for content in [*cuts, *flips, whole + b"\n", whole.replace(b"\r\n", b"\n")]:
        path.write_bytes(content)
        with pytest.raises(tw.InputError, match=r"broken\.tw is damaged or cut short"):
            tw.load(path)
    path.write_bytes(whole[:21] + b"\2" + whole[22:])
    with pytest.raises(tw.InputError, match="has version 2"):
        tw.load(path)
    with pytest.raises(tw.InputError, match="is not a saved model"):
        tw.load(__file__)
    with pytest.raises(tw.InputError, match="cannot write"):
        tw.load(SAVED_V1).save(tmp_path / "absent" / "model.tw")


def test_the_habits_of_onnx_runtime(encoder):
    inputs, proto = tokens(2, 5), onnx.load(encoder)
    for given in (proto, proto.SerializeToString()):
        model = tw.compile(given, machine="cpu")
        assert model.get_inputs()[0] == ("ids", ["batch", "length"], "tensor(int64)")
        assert [(each.name, each.shape, each.type) for each in model.get_outputs()] == [
            ("y", ["batch", "length", 16], "tensor(float)")
        ]
        for names in (None, ["y"]):
            np.testing.assert_allclose(model.run(names, inputs), reference(encoder, inputs), rtol=1e-4, atol=1e-5)
    assert proto == onnx.load(encoder)
    lists = {name: array.tolist() for name, array in inputs.items()}
    assert np.array_equal(model.run(iter(["y"]), lists, None), model.run(None, inputs))
    with pytest.raises(tw.InputError, match="input ids is a list that makes no array"):
        model.run(None, lists | {"ids": [[1, 2], [3]]})
    with pytest.raises(tw.InputError, match="unknown output 'z'"):
        model.run(["z"], inputs)


def test_a_profile_names_the_layers(encoder, device):
    profile = tw.compile(encoder, machine=device).profile(**tokens(2, 8))
    names = [layer.name for layer in profile.layers]
    assert {"projected", "mixed"} <= set(names) and f"mixed: {'attention' if device == 'cpu' else 'matmul'}" in str(
        profile
    )
    assert all(layer.measured_seconds > 0 and layer.predicted_seconds > 0 for layer in profile.layers)
    assert [event["name"] for event in json.loads(profile.to_json())["traceEvents"] if event["ph"] == "X"] == names * 2


def test_the_commands_write_and_take_a_saved_model(encoder, tmp_path, monkeypatch):
    def command(*words):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout

    monkeypatch.setattr("tilewright.bench.models.interleaved_medians", lambda stopwatches: [s() for s in stopwatches])
    assert "wrote" in command(
        "compile", encoder, "--machine=cpu", "--shape=ids=2x3..9", "-o", path := tmp_path / "saved"
    )
    assert "attention 2 × 2 (2) heads, 9 × 9 × 8" in command("explain", path)
    assert "mixed: attention" in command("run", path, "--profile", "--trace", tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    shutil.copy(encoder, tmp_path / "before")
    with pytest.raises(tw.InputError, match="other than the model"):
        command("compile", encoder, "-o", encoder)
    assert encoder.read_bytes() == (tmp_path / "before").read_bytes()

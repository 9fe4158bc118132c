import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from models import ENCODER, WEIGHTS, reference, save, tokens
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app


@pytest.fixture
def encoder(tmp_path):
    return save(tmp_path, ENCODER, WEIGHTS, 11, save_as_external_data=True, location="weights.bin", size_threshold=100)


def test_an_old_opset_with_open_sizes_and_external_data(encoder, device):
    model = tw.compile(encoder, machine=device)
    for shape in ((2, 5), (1, 1), (3, 17), (0, 4), (2, 5), (2, 5), (2, 5)):
        inputs = tokens(*shape)
        y = model(**inputs)["y"]
        assert y.shape == (*shape, 16)
        if y.size:
            np.testing.assert_allclose(y, reference(encoder, inputs)[0], rtol=1e-4, atol=1e-5)
    assert len(model.plan._program.steps) == (3 if device == "cpu" else 5)  # f32 attention is one step only there


def test_narrowing_keeps_a_huge_mask_constant_finite(encoder, device):
    model, inputs = tw.compile(encoder, machine=device, dtype="bf16"), tokens(2, 8)
    tensors = {name: torch.from_numpy(x).to(device) for name, x in inputs.items()}
    for _ in range(4):
        y = model(**tensors)["y"]
        assert y.dtype is torch.float32
        np.testing.assert_allclose(y.cpu(), reference(encoder, inputs)[0], atol=0.15)


def test_threads_share_a_model(encoder):
    model, batches = tw.compile(encoder, machine="cpu"), [tokens(4, 9) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: model(**inputs)["y"], batches))
    assert all(np.array_equal(y, model(**inputs)["y"]) for y, inputs in zip(results, batches, strict=True))


def test_a_shape_may_come_from_an_input(tmp_path):
    model = tw.compile(
        save(tmp_path, "(float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }"), machine="cpu"
    )
    for shape in ((2, 3), (3, 2)):
        assert model(x=np.ones(6, np.float32), s=np.array(shape))["y"].shape == shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": None}, r"missing input: mask \(i64 \[batch, length\]\)"),
        ({"idz": np.zeros(1)}, "did you mean 'ids'"),
        ({"ids": np.zeros(5, np.int64)}, r"cannot have shape \(5,\)"),
        ({"ids": np.zeros((2, 5), np.int32)}, "convert it to int64"),
        ({"ids": [[1]]}, "input ids: expected a NumPy"),
        ({"mask": np.ones((2, 4), np.int64)}, "Add node 'masked': shapes .* do not broadcast"),
    ],
)
def test_bad_inputs_are_named(encoder, change, message):
    inputs = {name: x for name, x in (tokens(2, 5) | change).items() if x is not None}
    with pytest.raises(tw.InputError, match=message):
        tw.compile(encoder, machine="cpu")(**inputs)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Nonsense(x)  b = Acos(a)  c = my.Thing(b)  y = my.Thing(c)", r"Nonsense, my.Thing \(2 nodes\)$"),
        ("a = Add(x, y)  y = Relu(a)", "has a cycle"),
        ("y = Add(x, ghost)", "reads 'ghost'"),
        ("i = Constant<value_ints=[0, 7]>()  y = Gather(x, i)", "index 7 is out of range"),
    ],
)
def test_bad_models_are_explained(tmp_path, nodes, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(save(tmp_path, f"(float[2,2] x) => (float[2,2] y) {{ {nodes} }}"), machine="cpu")


def test_damaged_files_are_refused(encoder):
    whole, data = encoder.read_bytes(), encoder.with_name("weights.bin")
    for length in (0, 2, len(whole) // 2, len(whole) - 3):
        encoder.write_bytes(whole[:length])
        with pytest.raises(tw.InputError, match="truncated"):
            tw.compile(encoder, machine="cpu")
    encoder.write_bytes(whole)
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(tw.InputError, match="too short"):
        tw.compile(encoder, machine="cpu")


@pytest.mark.parametrize("location", ["../weights.bin", "{folder}/weights.bin", "link.bin"])
def test_external_data_must_lie_in_the_models_folder(encoder, location):
    model, inner = onnx.load(encoder, load_external_data=False), encoder.parent / "inner"
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location.format(folder=encoder.parent) if entry.key == "location" else entry.value
    inner.mkdir()
    (inner / "link.bin").symlink_to(encoder.with_name("weights.bin"))
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tw.InputError, match="outside the model's folder"):
        tw.compile(inner / "model.onnx", machine="cpu")


def test_the_commands_take_a_model(encoder, monkeypatch):
    def command(*words):
        return CliRunner().invoke(app, [words[0], str(encoder), *map(str, words[1:])], catch_exceptions=False).stdout

    monkeypatch.setattr("tilewright.bench.models.interleaved_medians", lambda stopwatches: [s() for s in stopwatches])
    np.save(encoder.with_name("ids.npy"), tokens(2, 5)["ids"])
    outcome = json.loads(command("run", "--machine=cpu", "--input", f"ids={encoder.with_name('ids.npy')}", "--json"))
    assert outcome["outputs"] == {"y": [2, 5, 16]} and outcome["error"] < 1e-5
    assert "reduce 32 rows of 8" in command("explain", "--machine=h100", "--dtype=bf16", "--shape=ids=2x8")
    assert "plan.txt" in command("emit", "--machine=cpu", "--shape=ids=2x8", "-o", encoder.parent / "emitted")
    with pytest.raises(tw.InputError, match="--shape NAME=8x128"):
        command("explain", "--machine=cpu")

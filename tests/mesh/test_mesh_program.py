"""A mapping's printed program, in our simulator and through its own script on Metalium's."""

import json
import runpy
from functools import partial

import numpy as np
import pytest
from metalium_support import needs_metalium, run_script
from small_models import cnn, encoder, error_of, mlp
from typer.testing import CliRunner

import tilewright as tw
from tilewright.backends.tensix.formats import BF16, untilize
from tilewright.cli import app
from tilewright.hardware.catalog import load_machine

MODELS = {"mlp": mlp, "encoder": partial(encoder, tokens=32, width=32, heads=1), "cnn": partial(cnn, side=4)}


def in_two_epochs(path, machine):
    """Four inputs at once, on few cores, with a break at the middle matmul."""
    overrides = {"microbatch": 4, "policy": "window", "target_cycles": 10**7}
    ops = [op for epoch in tw.plan(path, machine=machine, overrides=overrides).epochs for op in epoch.ops]
    matmuls = [op.name for op in ops if op.operator.kind == "matmul"]
    return overrides | {f"{matmuls[len(matmuls) // 2]}.epoch_break": True}


def emit(folder, problem, machine, overrides, *flags):
    settings = [
        word
        for key, value in overrides.items()
        for word in ("--set", f"{key}={str(value).lower() if value is True else value}")
    ]
    result = CliRunner().invoke(
        app, ["emit", str(problem), "--machine", machine, "-o", str(folder), *settings, *flags], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads((folder / "program.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_a_microbatch_over_two_epochs(tmp_path, name):
    path, inputs = MODELS[name](tmp_path)
    plan = tw.plan(path, machine="n150", overrides=in_two_epochs(path, "n150"))
    microbatch = [{key: np.roll(array, shift) for key, array in inputs.items()} for shift in range(4)]
    outputs, _ = plan._program.run(microbatch)
    assert len(plan.epochs) >= 2
    assert max(error_of(ours.values(), path, given) for ours, given in zip(outputs, microbatch, strict=True)) < 0.01


def test_formats_and_fidelities_trade_digits_for_time(tmp_path):
    path, inputs = mlp(tmp_path)
    settings = {}, {"weight_format": "bfp8_b", "precision": "HiFi2"}, {"weight_format": "bfp4_b", "precision": "LoFi"}
    models = [tw.compile(path, machine="n150", overrides=each) for each in settings]
    errors = [error_of(model(**inputs).values(), path, inputs) for model in models]
    assert errors[0] < errors[1] < 0.03 < errors[2] < 0.4
    assert "with bfp8_b weights at HiFi2" in models[1].plan.explain()
    cheap, dear = (
        tw.plan("512x512x512", machine="n150", overrides={"policy": "optimal", "microbatch": 64, "grid": "1x2", **each})
        for each in settings[1::-1]
    )
    assert cheap.predicted_seconds < 0.7 * dear.predicted_seconds


def test_one_matmul_takes_its_own_format_and_depth(tmp_path):
    path, _ = mlp(tmp_path)
    plan = tw.plan(path, machine="n150", overrides={"precision": "HiFi2", "c": {"precision": "LoFi", "u_kt": 2}})
    first, second, _ = plan.epochs[0].ops
    assert (first.operator.phases, second.operator.phases, second.model.u_kt) == (2, 1, 2)
    with pytest.raises(tw.InputError, match="must divide the 4 tiles of K"):
        tw.plan(path, machine="n150", overrides={"c.u_kt": 3})


def test_a_target_that_cannot_be_met_says_so(tmp_path):
    path, _ = mlp(tmp_path)
    tight, loose = (tw.plan(path, machine="n150", overrides={"target_cycles": each}).explain() for each in (10, 10**6))
    assert "10 cycles is not met by 3 operators" in tight
    assert "not met" not in loose


def test_a_saved_model_keeps_its_mapping(tmp_path):
    path, inputs = mlp(tmp_path)
    model = tw.compile(path, machine="n150", overrides={"policy": "nlp", "c.grid": "1x2", "weight_format": "bfp8_b"})
    model.save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")
    assert loaded.plan.explain() == model.plan.explain()
    np.testing.assert_array_equal(loaded(**inputs)["y"], model(**inputs)["y"])


@pytest.mark.parametrize("problem", ["4096x4096x4096", "1024x1024x1024"])
def test_optimal_streams_weights_that_one_input_would_only_wait_for(problem):
    ours, theirs = (tw.plan(problem, machine="n150", overrides={"policy": each}) for each in ("optimal", "nlp"))
    assert ours._simulated_seconds <= theirs._simulated_seconds * 1.001


def test_the_script_lays_out_pages_as_the_kernels_read_them(tmp_path):
    path, inputs = MODELS["cnn"](tmp_path)
    port = emit(tmp_path / "out", path, "n150", {})["inputs"]["x"]
    script = runpy.run_path(str(tmp_path / "out" / "run.py"))
    pages, (ours, _) = script["to_pages"](port, inputs["x"]), tw.plan(path, machine="n150")._program.ports
    assert pages.tobytes() == ours["x"].encode("x", inputs["x"]).tobytes()
    np.testing.assert_allclose(script["from_pages"](port, pages), inputs["x"], 2**-8)


def test_an_emitted_matmul_expects_the_product_of_its_patterns(tmp_path):
    emit(tmp_path, "32x32x32", "n150", {"weight": "interleaved"})
    a, b = (
        untilize(BF16.decode(np.fromfile(tmp_path / f"{side}.bin", np.uint8, 2048))[None, None])
        for side in ("activation", "weight")
    )
    np.testing.assert_allclose(np.load(tmp_path / "expected.npz")["out"][0], a @ b, 0, 1e-5)


@needs_metalium
@pytest.mark.parametrize(("name", "machine"), [("mlp", "n150"), ("mlp", "p150"), ("encoder", "n150"), ("cnn", "n150")])
def test_emitted_models_on_metalium(tmp_path, name, machine):
    path, _ = MODELS[name](tmp_path)
    description = emit(folder := tmp_path / "out", path, machine, in_two_epochs(path, machine))
    assert len(description["programs"]) >= 2
    print(printed := run_script(folder, load_machine(machine).architecture, "--onnx", path))
    assert "check passed" in printed


PRODUCTS = [("n150", "sharded"), ("p150", "sharded"), ("p150", "interleaved")]


@needs_metalium
@pytest.mark.parametrize(("machine", "weight"), PRODUCTS)
def test_an_emitted_matmul_on_metalium(tmp_path, machine, weight):
    overrides = {"mode": "cooperative_2d", "grid": "2x2", "weight": weight}
    emit(tmp_path, "100x128x64", machine, overrides, "--bias", "--activation", "relu")
    print(printed := run_script(tmp_path, load_machine(machine).architecture))
    assert "check passed" in printed

"""A mapping's printed program, in our simulator and through its own script on Metalium's."""

import json
import runpy
from itertools import product

import numpy as np
import pytest
from metalium_support import needs_metalium, run_script
from models import save
from small_models import cnn, encoder, error_of, mlp
from typer.testing import CliRunner

import tilewright as tw
from tilewright.backends.tensix.formats import BF16, untilize
from tilewright.backends.tensix.language.dataflow import Peer
from tilewright.bench.mesh import rehearse_product
from tilewright.cli import app
from tilewright.hardware.catalog import load_machine

MODELS = {"mlp": mlp, "encoder": encoder, "cnn": cnn}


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


@pytest.mark.parametrize("build", MODELS.values())
def test_the_quick_timing_model_follows_the_chip_simulator(tmp_path, build):
    """Without the reprogramming, which both assume alike."""
    path, inputs = build(tmp_path)
    plan = tw.plan(path, machine="n150", overrides={"microbatch": 4})
    fixed, (_, seconds) = len(plan.epochs) * 20e-6, plan._program.run([inputs] * 4)
    assert plan._simulated_seconds - fixed == pytest.approx(seconds - fixed, rel=0.15)


def every_feature(folder):
    """Multicast both ways on a transposed rectangle, ublocks, a concatenation, ragged windows and two epochs."""
    random = np.random.default_rng(0)
    shapes = {"w": (64, 128), "v": (168, 32), "filters": (8, 5, 1, 2)}
    weights = {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    text = """(float[64, 64] x, float[64, 40] z, float[1, 5, 2, 4] i) => (float[64, 32] y, float[1, 8, 2, 3] c) {
        [wide] h = MatMul(x, w)  j = Concat<axis=1>(z, h)  [narrow] y = MatMul(j, v)
        r = Relu(i)  [conv] c = Conv(r, filters) }"""
    inputs = {"x": (64, 64), "z": (64, 40), "i": (1, 5, 2, 4)}
    overrides = {"wide.grid": "2x2", "wide.transpose": True, "wide.u_kt": 1, "narrow.epoch_break": True}
    overrides |= {"microbatch": 4, "policy": "window", "target_cycles": 10**7, "v.interleave": True}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in inputs.items()}
    return save(folder, text, weights, 21), arrays, overrides


def test_the_kernels_take_the_mappings_own_buffers_and_banks(tmp_path):
    path, inputs, overrides = every_feature(tmp_path)
    plan = tw.plan(path, machine="n150", overrides=overrides)
    program, first = plan._program, load_machine("n150").dram.first_address
    assert error_of(program.run([inputs] * 4)[0][-1].values(), path, inputs) < 0.01
    for epoch, printed in zip(plan.epochs, program.programs, strict=True):
        for op, kernels in zip(epoch.ops, printed.operators, strict=True):
            planned = {each.address for each in op.buffers if each.purpose not in ("output", "fork-join")}
            assert planned <= {each.address for each in kernels.buffers}
    for tensor, queue in plan._mapping.queues.items():
        if not queue.is_on_host:
            wanted = [divmod(int(place), queue.form.buffer_tiles) for place in queue.form.places.ravel()]
            places = [(queue.places[n].bank, queue.places[n].address + at * tensor.tile_bytes) for n, at in wanted]
            assert [(bank, first + offset) for bank, offset in program.stores[tensor].places(0, 12)] == places


def test_a_column_of_cores_shares_weights_that_one_cannot_hold():
    plan = tw.plan("128x512x1280", machine="n150", overrides={"policy": "nlp", "microbatch": 2, "grid": "4x1"})
    assert plan.epochs[0].ops[0].model.storage.weights == "shared"
    assert rehearse_product(plan).error < 0.01


def test_reading_a_slice_too_early_is_caught(tmp_path, monkeypatch):
    path, inputs = mlp(tmp_path)
    monkeypatch.setattr(Peer, "slices_for", lambda *_: 0)
    with pytest.raises(tw.SimulationError, match="stale data"):
        tw.plan(path, machine="n150")._program.run([inputs])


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


def test_run_allows_the_error_of_a_cheap_format(tmp_path):
    path, _ = mlp(tmp_path)
    cheap = ["--set", "weight_format=bfp4_b", "--set", "precision=LoFi"]
    assert "passed" in CliRunner().invoke(app, ["run", str(path), "--machine", "n150", *cheap]).output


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
    run = CliRunner().invoke(app, ["run", str(path), "--machine", "n150", "--set", "target_cycles=10"])
    assert "10 cycles is not met" in run.output


def test_a_saved_model_keeps_its_mapping(tmp_path):
    path, inputs = mlp(tmp_path)
    model = tw.compile(path, machine="n150", overrides={"policy": "nlp", "c.grid": "1x2", "weight_format": "bfp8_b"})
    model.save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")
    assert loaded.plan.explain() == model.plan.explain()
    np.testing.assert_array_equal(loaded(**inputs)["y"], model(**inputs)["y"])


def test_the_script_lays_out_pages_as_the_kernels_read_them(tmp_path):
    path, inputs = MODELS["cnn"](tmp_path)
    description = emit(tmp_path / "out", path, "n150", {})
    port = description["inputs"]["x"]
    script = runpy.run_path(str(tmp_path / "out" / "run.py"))
    arenas, (ours, _) = script["filled_arenas"](description), tw.plan(path, machine="n150")._program.ports
    script["put"](port, arenas, 0, inputs["x"])
    assert script["pages_of"](port["stores"][0], arenas, 0).tobytes() == ours["x"].encode("x", inputs["x"])[0].tobytes()
    np.testing.assert_allclose(script["get"](port, arenas, 0), inputs["x"], 2**-8)


def test_an_emitted_matmul_expects_the_product_of_its_patterns(tmp_path):
    emit(tmp_path, "32x32x32", "n150", {"weight": "interleaved"})
    a, b = (
        untilize(BF16.decode(np.fromfile(tmp_path / f"{side}.bin", np.uint8, 2048))[None, None])
        for side in ("activation", "weight")
    )
    np.testing.assert_allclose(np.load(tmp_path / "expected.npz")["out"][0], a @ b, 0, 1e-5)


@needs_metalium
@pytest.mark.parametrize(("name", "machine"), list(product(MODELS, ("n150", "p150"))))
def test_emitted_models_on_metalium(tmp_path, name, machine):
    path, _ = MODELS[name](tmp_path)
    description = emit(folder := tmp_path / "out", path, machine, in_two_epochs(path, machine))
    assert len(description["programs"]) >= 2
    print(printed := run_script(folder, load_machine(machine).architecture, "--onnx", path))
    assert "check passed" in printed


@needs_metalium
@pytest.mark.parametrize("machine", ["n150", "p150"])
def test_every_feature_on_metalium(tmp_path, machine):
    path, _, overrides = every_feature(tmp_path)
    emit(folder := tmp_path / "out", path, machine, overrides)
    assert "check passed" in run_script(folder, load_machine(machine).architecture, "--onnx", path)


PRODUCTS = [("n150", "sharded"), ("p150", "sharded"), ("p150", "interleaved")]


@needs_metalium
@pytest.mark.parametrize(("machine", "weight"), PRODUCTS)
def test_an_emitted_matmul_on_metalium(tmp_path, machine, weight):
    overrides = {"mode": "cooperative_2d", "grid": "2x2", "weight": weight}
    emit(tmp_path, "100x128x64", machine, overrides, "--bias", "--activation", "relu")
    print(printed := run_script(tmp_path, load_machine(machine).architecture, "--repeats", 1))
    assert all(words in printed for words in ("predicted", "measured", "check passed"))

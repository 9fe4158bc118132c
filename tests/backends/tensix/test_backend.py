import csv
import json
import os
import runpy
from pathlib import Path
from statistics import median

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.hardware.catalog import load_machine, machine_file

MACHINES = ["e150", "n150", "n300", "p100", "p150"]


def integers(*shape, dtype=bfloat16):
    return np.random.default_rng(sum(shape)).integers(-1, 2, shape).astype(dtype)


@settings(max_examples=20)
@given(st.sampled_from(MACHINES), st.tuples(*[st.sampled_from([0, 1, 33, 70, 200, 420])] * 3))
def test_any_shape_is_exact_on_small_integers(machine, sizes):
    m, n, k = sizes
    a, b = integers(m, k), integers(n + 1, k)[1:].T
    assert np.array_equal(tw.matmul(a, b, machine=machine), a.astype(int) @ b.astype(int))


def test_batches_strides_and_an_activation():
    a, b = integers(2, 40, 50, dtype=np.float32)[:, ::-1], integers(2, 50, 60, dtype=np.float32)
    out = np.full((2, 40, 120), 9, np.float32)
    tw.matmul(a, b, activation="relu", out=out[..., ::2], machine="p150")
    assert np.array_equal(out[..., ::2], np.maximum(a @ b, 0))
    assert (out[..., 1::2] == 9).all()
    assert np.array_equal(tw.matmul(a[0], tw.prepack(b[0], machine="n150"), machine="n150"), a[0] @ b[0])


@settings(max_examples=25)
@given(
    st.sampled_from(["e150", "n150", "p100"]),
    st.tuples(st.sampled_from([1, 70, 290]), st.sampled_from([1, 33, 230]), st.sampled_from([0, 96])),
    st.sampled_from(["independent", "split", "cooperative", "cooperative_rows", "cooperative_2d"]),
    st.sampled_from([(1, 1), (2, 3), (5, 4)]),
    st.lists(st.sampled_from(["row", "column", "matrix", "batch", "scalar"]), max_size=2),
    st.sampled_from([1, -2]),
    st.booleans(),
)
def test_alpha_a_bias_and_a_residual_are_exact(machine, sizes, mode, block, kinds, alpha, packer_adds):
    m, n, k = sizes
    shapes = {"row": (n,), "column": (m, 1), "matrix": (m, n), "batch": (2, m, n), "scalar": ()}
    a, b, dtypes = integers(2, m, k), integers(k, n), (bfloat16, bfloat16 if machine == "e150" else np.float32)
    addends = [np.asarray(integers(*shapes[kind], dtype=dtype)) for kind, dtype in zip(kinds, dtypes, strict=False)]
    options = {"alpha": alpha, "activation": "relu", **dict(zip(("bias", "residual"), addends, strict=False))}
    choices = {"mode": mode, "grid": "2x2", "block_m": block[0], "block_n": block[1], "packer_adds": packer_adds}
    plan = tw.plan(tw.matmul, (a, b), options, machine=machine, overrides={**choices, "block_k": 1})
    expected = alpha * (a.astype(int) @ b.astype(int)) + sum(each.astype(int) for each in addends)
    assert np.array_equal(tw.matmul(a, b, **options, plan=plan), np.maximum(expected, 0))


@pytest.mark.parametrize("shape", [(1200,), (1000, 1200)], ids=["bias", "residual"])
def test_the_price_of_an_addend_is_near_its_simulated_time(shape):
    operands, options = (integers(1000, 256), integers(256, 1200)), {"bias": integers(*shape), "alpha": 2}
    schedule = tw.plan(tw.matmul, operands, options, machine="n150")._schedule
    assert schedule.price.seconds == pytest.approx(schedule.simulate(None).seconds, rel=0.2)


def test_lower_fidelity_is_faster_and_coarser():
    a, b = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    fidelities = ("LoFi", "HiFi2", "HiFi4")
    errors = [np.abs(tw.matmul(a, b, machine="n150", precision=each) - a @ b).mean() for each in fidelities]
    assert errors[0] > 2 * errors[1] > 4 * errors[2]
    big = np.empty((2048, 2048), bfloat16)
    times = [
        tw.plan(tw.matmul, (big, big), {"precision": each}, machine="p150").predicted_seconds for each in fidelities
    ]
    assert times == sorted(set(times))


@pytest.mark.parametrize("packer_adds", [False, True])
def test_a_saved_plan_serves_another_m(packer_adds):
    overrides = {"mode": "cooperative_2d", "grid": "3x2", "block_m": 3, "block_n": 2, "block_k": 1, "activation": "l1"}
    overrides["packer_adds"] = packer_adds
    plan = tw.Plan.from_json(tw.plan("256x160x96", machine="n300", overrides=overrides).to_json())
    assert "noc_async_write_multicast" in plan.source()
    for m in (5, 300):
        a, b = integers(m, 96), integers(96, 160)
        assert np.array_equal(tw.matmul(a, b, plan=plan), a.astype(int) @ b.astype(int))


@pytest.mark.parametrize("workload", ["32x4096x1024", "4096x32x512", "1000x1100x1200"])
@pytest.mark.parametrize("machine", ["n150", "p100"])
def test_the_price_is_near_the_simulated_time_and_no_ports_collide(workload, machine):
    schedule = tw.plan(workload, machine=machine)._schedule
    assert schedule.price.seconds == pytest.approx(schedule.simulate(None).seconds, rel=0.2)
    assert not schedule.program.storage.collisions


def test_a_multicast_spans_a_harvested_row(tmp_path):
    text = machine_file(load_machine("n150"))
    (path := tmp_path / "card.toml").write_text(
        text.replace("[1, 2, 3, 4, 5, 7, 8, 9, 10]", "[1, 3, 4, 5, 7, 8, 9, 10]")
    )
    plan = tw.plan("64x64x64", machine=path, overrides={"mode": "cooperative_2d", "grid": "2x2"})
    assert "from (1, 1) to (2, 3)" in plan.explain()
    a = integers(64, 64)
    assert np.array_equal(tw.matmul(a, a, plan=plan), a.astype(int) @ a.astype(int))
    path.write_text(text.replace("[1, 2, 3, 4, 6,", "[1, 2, 3, 4, 5,"))
    with pytest.raises(tw.InputError, match="both a worker and a DRAM port"):
        tw.plan("64x64x64", machine=path)


def test_what_the_machine_lacks_is_refused_by_name():
    a = integers(32, 32)
    with pytest.raises(tw.PlanError, match="not f16"):
        tw.matmul(a.astype(np.float16), a, machine="n150")
    with pytest.raises(tw.PlanError, match="exceeds the 7x8 cores"):
        tw.plan("64x64x64", machine="n300", overrides={"grid": "8x8"})
    with pytest.raises(tw.PlanError, match="of a DRAM bank"):
        tw.plan("65536x65536x65536", machine="n150")
    huge = np.broadcast_to(a[0, 0], (16384, 16384))
    with pytest.raises(tw.InputError, match="over the limit of"):
        tw.matmul(huge, huge, machine="n150")


def test_run_checks_reports_simulated_time_and_saves_a_trace(tmp_path):
    command = ["run", "200x300x400", "--machine", "n150", "--set", "weight_format=bfp8_b", "--json"]
    record = json.loads(CliRunner().invoke(app, [*command, "--trace", str(tmp_path / "trace.json")]).stdout)
    assert record["simulated"]
    assert 1e-3 < record["error"] < 2e-2
    spans = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert {"read", "multicast", "multiply", "pack", "write"} <= {each["name"] for each in spans}
    assert max(each["ts"] + each["dur"] for each in spans) < record["simulated_seconds"] * 1e6
    timing = json.loads(CliRunner().invoke(app, [*command, "--timing-only"]).stdout)
    assert (timing["error"], timing["simulated_seconds"]) == (None, record["simulated_seconds"])


@pytest.mark.parametrize(
    ("grid", "output", "is_slowed"), [("8x8", "interleaved", True), ("8x8", "l1", False), ("1x1", "interleaved", False)]
)
def test_only_cores_that_write_to_dram_together_contend(grid, output, is_slowed):
    overrides, machine = {"grid": grid, "output": output, "block_k": 4}, load_machine("n150")
    priced, unpriced = (
        tw.plan("2048x2048x512", machine=each, overrides=overrides).predicted_seconds
        for each in (machine, msgspec.structs.replace(machine, write_contention=0))
    )
    assert priced > 1.02 * unpriced if is_slowed else priced == unpriced


@pytest.mark.skipif("TILEWRIGHT_REFERENCE_DATA" not in os.environ, reason="needs TILEWRIGHT_REFERENCE_DATA")
def test_simulated_times_are_near_the_published_ones():
    accuracy = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "tensix_accuracy.py"))
    with Path(os.environ["TILEWRIGHT_REFERENCE_DATA"], "data", "tensix-measured.csv").open() as lines:
        rows = [row for row in csv.DictReader(lines) if row["kind"] == "matmul"][::5]
    errors = [abs(time / float(row["value"]) - 1) for row in rows for _, time in accuracy["matmul"](row, 10)]
    assert median(errors) < 0.1

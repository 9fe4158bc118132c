import json
import re

import numpy as np
import pytest
from support import run_python

import tilewright as tw
from tilewright.hardware.catalog import load_machine, machine_file


@pytest.mark.parametrize("machine", ["cpu", "h100"])
def test_a_saved_plan_loads_as_the_same_kernel(machine):
    plan = tw.plan("512x384x256", machine=machine)
    loaded = tw.Plan.from_json(plan.to_json())
    assert (loaded.source(), loaded.predicted_seconds) == (plan.source(), plan.predicted_seconds)


def test_a_plan_is_pinned_for_any_m_but_for_no_other_depth():
    plan = tw.plan("64x48x32", machine="cpu", overrides={"kc": 16})
    a, b = np.ones((7, 32), np.float32), np.ones((32, 48), np.float32)
    assert np.array_equal(tw.matmul(a, b, plan=plan), a @ b)
    with pytest.raises(tw.PlanError, match="only m and the batch may differ"):
        tw.matmul(a[:, :16], b[:16], plan=plan)


def test_edited_and_truncated_plans_are_checked_again():
    text = tw.plan("512x384x256", machine="h100").to_json()
    edited = json.loads(text)
    edited["choices"]["block_m"] = 100
    with pytest.raises(tw.PlanError, match="block_m=100"):
        tw.Plan.from_json(json.dumps(edited))
    with pytest.raises(tw.InputError, match="not a whole"):
        tw.Plan.from_json(text[:-20])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"blockn": 64}, "did you mean 'block_n'"),
        ({"split_k": 64}, "over the 8 blocks of a cluster"),
        ({"kernel": "portable", "swap": True}, "means nothing to the portable kernel"),
        ({"block_n": "wide"}, "Expected `int`"),
        ({"block_n": 100}, r"multiple of 8.*block_n=\d+ would work"),
        ({"block_m": 128, "block_n": 256, "stages": 20}, "shared memory, of 232,448.*would work"),
    ],
)
def test_an_impossible_override_names_one_that_works(overrides, message):
    with pytest.raises(tw.Error, match=message):
        tw.plan("4096x4096x4096", machine="h100", overrides=overrides)


def test_explain_lists_each_copy_with_its_reason():
    explanation = tw.plan("4096x4096x4100", machine="h100").explain()
    assert explanation.count("its rows are aligned to 8 bytes, not 16") == 2
    assert "Runners-up" in explanation


def test_example_operands_bring_their_epilogue():
    a = np.ones((256, 256), np.float16)
    assert "math::erf" in tw.plan(tw.matmul, (a, a), {"activation": "gelu"}, machine="h100").source()


def test_m_is_a_run_time_value():
    plans = [tw.plan(f"{m}x4096x4096", machine="h100") for m in (*range(1, 130, 7), *range(128, 513, 48))]
    assert len({plan.source() for plan in plans}) <= 16


def test_importing_and_planning_start_no_driver_and_no_thread():
    script = """
import sys, threading, tilewright as tw
tw.plan("4096x4096x4096", machine="h100").explain()
print(threading.active_count(), [name for name in ("cuda", "llvmlite", "torch") if name in sys.modules])
"""
    assert run_python("-c", script).stdout.strip() == "1 []"


@pytest.mark.parametrize("machine", ["cpu", "h100", "a100"])
@pytest.mark.parametrize("workload", ["0x8x8", "8x0x8", "8x8x0", "conv:n=0,c=16,h=6,w=6,k=8,r=3,s=3"])
def test_empty_problems_have_a_plan(workload, machine):
    assert 0 <= tw.plan(workload, machine=machine).predicted_seconds < 1e-4


@pytest.mark.parametrize("options", [{"activation": ["relu"]}, {"precision": {}}, {"padding": np.ones(2, int)}])
def test_bad_options_of_an_example_are_refused(options):
    x = np.ones((1, 4, 3, 3), np.float32)
    with pytest.raises(tw.InputError):
        tw.plan(tw.conv2d, (x, x), options)


@pytest.mark.parametrize(("old", "new"), [("sms = 132", "sms = 16"), ("resident_clusters", "# resident_clusters")])
def test_a_hopper_file_whose_clusters_do_not_fit_is_refused(tmp_path, old, new):
    (path := tmp_path / "mine.toml").write_text(machine_file(load_machine("h100")).replace(old, new))
    with pytest.raises(tw.InputError, match="resident_clusters that fit"):
        tw.plan("100x200x300", machine=path)


def test_an_edited_machine_file_is_read_again(tmp_path):
    a, text = np.ones((32, 32), np.float32), machine_file(load_machine("n150"))
    (path := tmp_path / "mine.toml").write_text(text)
    assert (tw.matmul(a, a, machine=path) == 32).all()
    path.write_text(text.replace("fp32 = true", "fp32 = false"))
    with pytest.raises(tw.PlanError, match="has no fp32"):
        tw.matmul(a, a, machine=path)


def test_an_example_with_a_bad_alpha_is_refused():
    with pytest.raises(tw.InputError, match="real number"):
        tw.plan(tw.matmul, [np.ones((4, 4))] * 2, {"alpha": "2"})


@pytest.mark.parametrize(
    ("machine", "key", "value"),
    [
        ("h100", "clock_hz", "1e-300"),
        ("h100", "memory_bandwidth", "inf"),
        ("n150", "hop_cycles", "inf"),
        ("mi210", "sets", 10**12),
    ],
)
def test_an_absurd_number_in_a_machine_file_is_named(tmp_path, machine, key, value):
    text = re.sub(rf"\b{key} = [\d.]+", f"{key} = {value}", machine_file(load_machine(machine)))
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(tw.InputError, match=key):
        tw.advise_padding("64x64x64", machine=path)

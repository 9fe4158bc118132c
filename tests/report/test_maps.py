import pytest

import tilewright as tw
from tilewright.report.figures import decision_figures


@pytest.mark.parametrize(("machine", "unit"), [("ascend-a2", "MTE2"), ("n150", "compute")])
@pytest.mark.parametrize("workload", ["256x256x256", "65536x8192x8192"])
def test_a_simulated_plan_of_any_size_draws_a_small_timeline(machine, unit, workload):
    plan = tw.plan(workload, machine=machine)
    buffers, timeline = plan.explain().partition("Buffer map")[2].split("\n\n")[:2]
    assert "L1 " in buffers and unit in timeline and "█" in timeline and "simulated" in timeline
    (figure,) = (each for each in decision_figures(plan._decision) if each.title == "Timeline")
    assert 0 < len(figure.boxes) < 1000


def test_a_real_machine_has_no_timeline():
    assert "Timeline" not in tw.plan("256x256x256", machine="h100").explain()


def test_a_tensix_plan_draws_its_own_blocks_under_the_machines_roof():
    plan = tw.plan("1024x1024x1024", machine="n150", overrides={"block_m": 2, "block_n": 4, "grid": "2x2"})
    _, tiling, *_ = decision_figures(plan._decision)
    assert "tiles of 64 × 128" in tiling.caption and len(tiling.boxes) == 16 * 8
    assert plan._schedule.peak_flops > 16 * 2 * 1024**3 / plan.predicted_seconds  # it uses 4 cores of 64


def test_long_names_of_lanes_stay_on_the_page():
    figures = decision_figures(tw.plan("8x8x8", machine="cpu")._decision)
    names = [label for figure in figures for label in figure.labels if label.anchor == "end"]
    assert all(7 * len(label.text) <= label.x for label in names)

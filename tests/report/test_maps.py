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

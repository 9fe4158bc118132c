"""`optimal` against the other policies, in the timing model."""

import pytest
from mesh_checker import check
from small_models import error_of, mlp

import tilewright as tw
from tilewright.mesh import contest
from tilewright.mesh.mapping import Mapper
from tilewright.mesh.options import RIVALS


def planned(problem, policy="optimal", **overrides):
    return tw.plan(problem, machine="n150", overrides={"policy": policy, **overrides})


@pytest.fixture
def hobbled(monkeypatch):
    """`optimal` enters `cnn`'s mapping as its own, which is slow."""
    mapping = Mapper.mapping
    monkeypatch.setattr(Mapper, "mapping", lambda self, policy: mapping(self, "cnn" if policy == "optimal" else policy))


@pytest.mark.parametrize("microbatch", [1, 8])
def test_the_fastest_rival_wins(tmp_path, hobbled, microbatch):
    path, _ = mlp(tmp_path)
    rivals = {rival: planned(path, rival, microbatch=microbatch)._simulated_seconds for rival in RIVALS}
    plan = planned(path, microbatch=microbatch)
    assert plan._simulated_seconds <= min(rivals.values()) < rivals["cnn"]
    assert f"{plan._mapping.author}'s, which the timing model finds faster" in plan.explain()


def test_a_small_model_may_take_the_fastest_grids():
    ours, theirs = (
        planned("64x4096x1024", microbatch=16),
        planned("64x4096x1024", "nlp", microbatch=16, target_cycles=1),
    )
    assert ours._simulated_seconds <= theirs._simulated_seconds


def test_a_target_that_cannot_be_met_loses_nothing(tmp_path):
    path, inputs = mlp(tmp_path)
    plan = planned(path, target_cycles=10)
    check(plan)
    assert plan._simulated_seconds <= planned(path, "window", target_cycles=10)._simulated_seconds
    assert error_of(plan._program.run([inputs])[0][0].values(), path, inputs) < 0.01


def test_a_rival_cannot_win_by_missing_the_target_further(tmp_path, monkeypatch):
    path, _ = mlp(tmp_path)
    further = planned(path, "nlp", target_cycles=10)._timed
    monkeypatch.setattr(contest, "timed_if_under", lambda *_: further)
    assert planned(path, target_cycles=10)._mapping.author == "optimal"


def test_a_rival_that_cannot_follow_the_overrides_is_left_out(tmp_path, monkeypatch):
    def refuse(*_):
        raise tw.PlanError("no such grid")

    monkeypatch.setattr(Mapper, "choices", refuse)
    assert planned(mlp(tmp_path)[0])._mapping.author == "optimal"


def test_optimal_itself_streams_weights_that_one_input_would_only_wait_for():
    plan = planned("1024x1024x1024")
    assert plan._mapping.author == "optimal"
    assert plan.epochs[0].ops[0].model.storage.weights == "streamed"

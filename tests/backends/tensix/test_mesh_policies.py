"""TT-BUDA's rules for listing an operator's models, and for choosing among them."""

import numpy as np
import pytest
from models import save

import tilewright as tw
from tilewright.backends.tensix.mesh.limiter import limiter_cycles, rates_of
from tilewright.backends.tensix.mesh.options import BUDA_POLICIES
from tilewright.backends.tensix.mesh.streams import Feed, takes


def mapped(problem, policy, microbatch=64, **overrides):
    plan = tw.plan(problem, machine="n150", overrides={"policy": policy, "microbatch": microbatch, **overrides})
    return plan._mapping


def lone(problem, policy, **overrides):
    mapping = mapped(problem, policy, **overrides)
    (op,) = mapping.epochs[0].ops
    return op.model, mapping.legal[op.operator]


def test_a_grid_has_every_slicing_and_depth():
    _, legal = lone("256x256x256", "nlp", grid="2x2")
    slicings = [(1, 1), (2, 1), (4, 1), (1, 2), (1, 4)]
    assert sorted((m.t, m.u_kt) for m in legal) == sorted((t, u_kt) for t in slicings for u_kt in (1, 2, 4, 8))
    assert {m.ublock for m in legal if m.t == (1, 1)} == {(2, 4)}
    assert {m.weights for m in legal} == {"resident"}


def test_weights_are_resident_then_shared_then_streamed():
    _, legal = lone("1024x1024x1024", "nlp")
    homes = {grid: {m.weights for m in legal if m.grid == grid and m.t == (4, 1)} for grid in [(8, 4), (8, 1), (2, 1)]}
    assert homes[8, 4] >= {"resident"}
    assert homes[8, 1] == {"shared"}
    assert {m.weights for m in legal if m.grid == (1, 1)} == {"streamed"}


@pytest.mark.parametrize("policy", BUDA_POLICIES)
def test_weights_stream_only_for_a_microbatch_of_one(policy):
    assert lone("1024x1024x1024", policy)[0].weights != "streamed"
    assert lone("1024x1024x1024", policy, microbatch=1)[0].weights == "streamed"


def test_the_biggest_constant_is_streamed_first(tmp_path):
    constants = {"w": np.ones((2048, 1024), np.float32), "b": np.arange(1024, dtype=np.float32)}
    path = save(tmp_path, "(float[64,2048] x) => (float[64,1024] y) { h = MatMul(x, w)  y = Add(h, b) }", constants)
    (op,) = mapped(path, "nlp", grid="1x1").epochs[0].ops
    assert [buffer.tensor.name for buffer in op.buffers if buffer.purpose == "weights"] == ["b"]


@pytest.mark.parametrize(
    ("feed", "slicings"),
    [
        (Feed("left", (1, 1), (8, 8)), {(1, 1), (2, 1), (4, 1), (1, 2), (1, 4)}),
        (Feed("left", (2, 1), (4, 8)), {(1, 1), (2, 1), (4, 1)}),
        (Feed("left", (8, 1), (1, 8)), {(4, 1)}),
        (Feed("left", (3, 1), None), {(1, 1)}),
        (Feed("right", (2, 1), (4, 8)), {(1, 1)}),
        (Feed("right", (1, 2), (8, 4)), {(1, 1), (1, 2), (1, 4)}),
    ],
)
def test_a_producer_narrows_its_consumers_slicings(feed, slicings):
    _, legal = lone("256x256x256", "nlp", grid="2x2")
    assert {model.t for model in legal if takes(model, (feed,))} == slicings


def test_nlp_takes_the_biggest_mblock_near_its_target():
    model, legal = lone("384x1024x1024", "nlp", target_cycles=125_000)
    near = [m for m in legal if m.grid[0] == 2 and m.weights != "streamed" and 100_000 <= m.kernel_cycles <= 125_000]
    assert model in near
    assert model.mblock_tiles == max(m.mblock_tiles for m in near) > min(m.mblock_tiles for m in near)


def test_cnn_takes_the_slowest_of_the_tallest():
    model, _ = lone("256x256x256", "cnn")
    assert (model.grid, model.u_kt) == ((8, 1), 1)


def test_ribbon_avoids_shallow_and_tiny_blocks():
    model, _ = lone("1024x1024x1024", "ribbon")
    assert model.u_kt >= 4
    assert model.t == (1, 1) or model.mblock_tiles >= 8


def test_the_limiter_shares_the_host_among_cores():
    mapping = mapped("1024x1024x32", "ribbon", grid="2x2")
    (op,) = mapping.epochs[0].ops
    rates = rates_of([op.operator], {op.operator: op.model}, mapping.machine, 64)[op.operator]
    assert limiter_cycles(op.operator, op.model, rates) == pytest.approx(16 * 16 * 2080 / (24 / 4))


@pytest.fixture
def convolutions(tmp_path):
    lines = " ".join(f"t{i + 1} = Conv<pads=[1,1,1,1]>(t{i}, w{i})" for i in range(12))
    weights = {f"w{i}": np.full((64, 64, 3, 3), i + 1, np.float32) for i in range(12)}
    return save(tmp_path, f"(float[1,64,64,64] t0) => (float[1,64,64,64] t12) {{ {lines} }}", weights)


@pytest.mark.parametrize("policy", BUDA_POLICIES)
def test_a_convolution_streams_by_rows_within_one_epoch(convolutions, policy):
    mapping = mapped(convolutions, policy)
    assert len(mapping.epochs) > 1
    for epoch in mapping.epochs:
        models = {op.operator: op.model for op in epoch.ops}
        for op in (op for op in epoch.ops if op.operator.kind == "matmul"):
            windows = models[op.edges[0].producer]
            assert (1, 1) in (windows.t, op.model.t) or windows.t[1] == op.model.t[1] == 1
            assert policy != "ribbon" or windows.grid[1] == 1

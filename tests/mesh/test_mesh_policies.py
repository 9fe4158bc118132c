"""TT-BUDA's rules for listing an operator's models, and for choosing among them."""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pytest
from mesh_checker import check
from models import reference, save

import tilewright as tw
from tilewright.hardware.tensix import MeshRuntime
from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.first_fit import fill
from tilewright.mesh.buda.limiter import limiter_cycles, rates_of
from tilewright.mesh.buda.listing import every_model
from tilewright.mesh.buda.rules import EdgeRules
from tilewright.mesh.buda.solver import Solver
from tilewright.mesh.buffering import Choice
from tilewright.mesh.options import BUDA_POLICIES
from tilewright.mesh.simulator.timing import time_epoch


def planned(problem, policy, microbatch=64, **overrides):
    plan = tw.plan(problem, machine="n150", overrides={"policy": policy, "microbatch": microbatch, **overrides})
    check(plan)
    return plan


def mapped(problem, policy, **overrides):
    return planned(problem, policy, **overrides)._mapping


def balancer_of(mapping):
    return Balancer(mapping.flow.operators, mapping.machine, mapping.options, partial(every_model, preloads=True))


def tanhs(folder, length):
    """Each is an output, so that none is fused."""
    lines = " ".join(f"[m{i}] t{i + 1} = Tanh(t{i})" for i in range(length))
    outputs = ", ".join(f"float[256,256] t{i + 1}" for i in range(length))
    return save(folder, f"(float[256,256] t0) => ({outputs}) {{ {lines} }}")


def lone(problem, policy, **overrides):
    mapping = mapped(problem, policy, **overrides)
    (op,) = mapping.epochs[0].ops
    return op.model, mapping.legal[op.operator]


def test_a_grid_has_every_slicing_and_depth():
    _, legal = lone("256x256x256", "nlp", grid="2x2")
    slicings = [(1, 1), (2, 1), (4, 1), (1, 2), (1, 4)]
    assert sorted((m.t, m.u_kt) for m in legal) == sorted((t, u_kt) for t in slicings for u_kt in (1, 2, 4, 8))
    assert {m.ublock for m in legal if m.t == (1, 1)} == {(1, 4)}
    assert {m.storage.weights for m in legal} == {"resident"}


def test_weights_are_resident_then_shared_then_streamed():
    _, legal = lone("1024x1024x1024", "nlp")
    homes = {
        grid: {m.storage.weights for m in legal if m.grid == grid and m.t == (4, 1)}
        for grid in [(8, 4), (8, 1), (2, 1)]
    }
    assert homes[8, 4] >= {"resident"}
    assert homes[8, 1] == {"shared"}
    assert {m.storage.weights for m in legal if m.grid == (1, 1)} == {"streamed"}


@pytest.mark.parametrize("policy", BUDA_POLICIES)
def test_weights_stream_only_for_a_microbatch_of_one(policy):
    assert lone("1024x1024x1024", policy)[0].storage.weights != "streamed"
    assert lone("1024x1024x1024", policy, microbatch=1)[0].storage.weights == "streamed"


def test_the_biggest_constant_is_streamed_first(tmp_path):
    constants = {"w": np.ones((2048, 1024), np.float32), "b": np.arange(1024, dtype=np.float32)}
    path = save(tmp_path, "(float[64,2048] x) => (float[64,1024] y) { h = MatMul(x, w)  y = Add(h, b) }", constants)
    (op,) = mapped(path, "nlp", grid="1x1").epochs[0].ops
    assert [buffer.tensor.name for buffer in op.buffers if buffer.purpose == "weights"] == ["b"]


def test_no_operator_has_more_than_1024_models_and_every_grid_stays():
    _, legal = lone("1536x1536x1536", "nlp")
    assert len(legal) == 1024
    assert {m.grid for m in legal} == {m.grid for m in lone("1536x1536x1536", "window")[1]}


def test_a_broadcast_operand_comes_again_for_each_row_of_tiles(tmp_path):
    path = save(tmp_path, "(float[64,512] x, float[1,512] b) => (float[64,512] y) { y = Add(x, b) }")
    (op,) = mapped(path, "nlp", grid="1x1").epochs[0].ops
    assert [op.arriving(read) / read.nbytes for read in op.operator.reads] == [1, 2]


@pytest.fixture
def heads(tmp_path):
    """Four heads, which a projection lays side by side."""
    text = """(float[4,256,64] p, float[4,64,64] v) => (float[256,256] y) {
        [heads] h = MatMul(p, v)  t = Transpose<perm=[1,0,2]>(h)  s = Reshape(t, shape)  [project] y = MatMul(s, w)
    }"""
    return save(tmp_path, text, {"shape": np.array([256, 256]), "w": np.eye(256, dtype=np.float32)})


def test_stacked_matrices_are_buffered_whole_or_made_z_major(heads):
    mapping = mapped(heads, "nlp", **{"heads.grid": "1x1", "project.grid": "1x1"})
    balancer, (maker, taker) = balancer_of(mapping), mapping.flow.operators
    sliced = {m.streaming.is_z_major: m for m in balancer.legal[maker] if m.t == (8, 1)}
    buffers = {is_z_major: model.needs[-1].nbytes / maker.out.nbytes for is_z_major, model in sliced.items()}
    assert buffers == {False: 2, True: 2 / 8}
    after = next(m for m in balancer.legal[taker] if m.t == (8, 1))
    epochs = {
        z: balancer.estimate(Choice(balancer.placer.in_order([(maker, m), (taker, after)]))) for z, m in sliced.items()
    }
    assert epochs[True].overheads["fill"] < epochs[False].overheads["fill"] / 2
    assert time_epoch(mapping, epochs[True]).cycles < time_epoch(mapping, epochs[False]).cycles


@pytest.mark.parametrize(
    ("role", "t", "slicings"),
    [
        ("left", (1, 1), {(1, 1), (2, 1), (4, 1), (1, 2), (1, 4)}),
        ("left", (2, 1), {(1, 1), (2, 1), (4, 1)}),
        ("left", (8, 1), {(1, 1), (2, 1), (4, 1)}),
        ("right", (2, 1), {(1, 1)}),
        ("right", (1, 2), {(1, 1), (1, 2), (1, 4)}),
    ],
)
def test_a_producer_narrows_its_consumers_slicings(role, t, slicings):
    _, legal = lone("256x256x256", "nlp")
    maker, takers = next(m for m in legal if (m.grid, m.t) == ((1, 1), t)), [m for m in legal if m.grid == (2, 2)]
    (is_legal,) = EdgeRules((maker,), tuple(takers), role, True).legal(MeshRuntime())
    assert {model.t for model, allowed in zip(takers, is_legal, strict=True) if allowed} == slicings


def test_streams_and_phases_are_limited():
    _, legal = lone("256x256x256", "nlp")
    one, four, many = (next(m for m in legal if (m.grid, m.t) == (grid, (1, 1))) for grid in [(1, 1), (4, 4), (8, 4)])
    rules = EdgeRules((one,), (one, four, many), "side", True)
    assert rules.usage().streams.tolist() == [[1, 16, 32]]
    assert rules.usage().producer_phases.tolist() == [[16, 64, 64]]
    assert rules.legal(MeshRuntime()).tolist() == [[True, True, False]]
    assert rules.legal(msgspec.structs.replace(MeshRuntime(), stream_phases=32)).tolist() == [[True, False, False]]


def test_fixing_one_operator_narrows_the_others_both_ways_and_transitively(tmp_path):
    mapping = mapped(tanhs(tmp_path, 4), "nlp")
    runtime = msgspec.structs.replace(mapping.machine.mesh, streams=2)
    balancer = balancer_of(replace(mapping, machine=msgspec.structs.replace(mapping.machine, mesh=runtime)))
    ops, fresh = balancer.operators, Solver(balancer).over(balancer.operators)
    forward, backward = fresh.branch(), fresh.branch()
    forward.fix(ops[0], fresh.live(ops[0])[0])
    backward.fix(ops[-1], fresh.live(ops[-1])[-1])
    assert [forward.live(op)[-1].cores for op in ops] == [1, 2, 4, 8]
    assert [backward.live(op)[0].cores for op in ops] == [8, 16, 32, 64]


@pytest.mark.parametrize("policy", ["nlp", "cnn"])
def test_an_edge_with_no_legal_pair_goes_through_dram(tmp_path, policy):
    plan = planned(tanhs(tmp_path, 2), policy, **{"m0.grid": "1x1", "m1.grid": "4x8"})
    assert "in DRAM, as no model of m1 can take the slices of m0" in plan._why("m0")


@pytest.mark.parametrize("policy", BUDA_POLICIES)
def test_a_ninth_consumer_reads_from_dram(tmp_path, policy):
    lines = " ".join(f"[use{i}] y{i} = MatMul(h, w{i})" for i in range(10))
    outputs = ", ".join(f"float[32,32] y{i}" for i in range(10))
    weights = ", ".join(f"float[32,32] w{i}" for i in range(10))
    text = f"(float[32,32] x, {weights}) => ({outputs}) {{ [fork] h = Softmax(x) {lines} }}"
    why = planned(save(tmp_path, text), policy)._why("fork")
    assert why.count("wait in L1") == 8
    assert why.count("in DRAM, as fork may have no more than 8 consumers") == 2


@pytest.fixture
def residual(tmp_path):
    """A shortcut past a transposition, which must wait for whole inputs."""
    text = """(float[768,768] x) => (float[768,768] y) {
        [fork] f = Softmax(x)  a = Transpose(f)  [one] b = MatMul(a, w)  c = Transpose(b)  [two] d = MatMul(c, w)
        e = Transpose(d)  [three] g = MatMul(e, w)  [join] y = Add(g, f)
    }"""
    return save(tmp_path, text, {"w": np.eye(768, dtype=np.float32)})


@pytest.mark.parametrize("policy", BUDA_POLICIES)
def test_nops_hold_what_a_fork_and_its_join_cannot(residual, policy):
    plan = planned(residual, policy, microbatch=8, **{"fork.grid": "1x1", "three.grid": "1x2"})
    (epoch,) = plan.epochs
    assert [op.name for op in epoch.ops if op.operator.kind == "nop"][:1] == ["fork.nop0"]
    assert not any(edge.spill for op in epoch.ops for edge in op.edges if edge.read.tensor.name == "fork")
    assert "it holds fork while three waits for a longer path" in plan._why("fork.nop0")
    assert plan._simulated_seconds < 1.1 * plan.predicted_seconds
    inputs = {"x": np.random.default_rng(0).standard_normal((768, 768), np.float32)}
    assert policy != "nlp" or np.allclose(
        plan._simulate(inputs)["y"], reference(residual, inputs)[0], rtol=0.03, atol=1e-4
    )
    assert "fork.nop0" in plan._page()


@pytest.mark.parametrize("policy", BUDA_POLICIES)
def test_nops_that_push_their_join_out_end_the_epoch_before_it(residual, policy):
    full = {"fork.grid": "1x4", "one.grid": "6x8", "two.grid": "1x8", "three.grid": "1x4"}
    assert len(planned(residual, "window", target_cycles=10**9, **full).epochs) == 1
    plan = planned(residual, policy, **full)
    assert [[op.name for op in epoch.ops] for epoch in plan.epochs] == [["fork", "one", "two"], ["three"]]


def test_nlp_takes_the_biggest_mblock_near_its_target():
    model, legal = lone("384x1024x1024", "nlp", target_cycles=125_000)
    near = [
        m for m in legal if m.grid[0] == 2 and m.storage.weights != "streamed" and 100_000 <= m.kernel_cycles <= 125_000
    ]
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
    assert limiter_cycles(op.operator, op.model, rates) == pytest.approx(16 * 16 * 2048 / (24 / 4))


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


def test_a_convolution_is_placed_as_one_rectangle(convolutions):
    balancer = balancer_of(mapped(convolutions, "nlp"))
    grids = zip(balancer.operators[1:], [(2, 3), (2, 2), (2, 3), (2, 2)], strict=False)
    picks = [(op, next(model for model in balancer.legal[op] if model.grid == grid)) for op, grid in grids]
    assert [seat.spot.corner for seat in fill(balancer.placer, picks, {}).values()] == [(0, 0), (0, 3), (2, 0), (2, 3)]
    assert [seat.spot.corner for seat in balancer.placer.in_order(picks).values()] == [(0, 0), (0, 3), (0, 5), (2, 0)]

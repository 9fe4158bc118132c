"""Whole models on the mesh. `check` judges a plan from its rectangles and addresses alone."""

import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from models import reference, save
from typer.testing import CliRunner

import tilewright as tw
from tilewright.backends.tensix.mesh.blocking import Blocking
from tilewright.backends.tensix.mesh.options import ALLOCATORS, POLICIES
from tilewright.backends.tensix.mesh.timing import _fair_speeds, time_epoch
from tilewright.backends.tensix.mesh.values import run_values
from tilewright.cli import app
from tilewright.errors import InputError, PlanError, SimulationError


def check_l1(op, machine):
    """No other operator of the epoch has these cores, so its own buffers are all that they hold."""
    for one, other in combinations(op.buffers, 2):
        assert one.address + one.nbytes <= other.address or other.address + other.nbytes <= one.address, "L1 overlaps"
    for buffer in op.buffers:
        assert machine.l1_first_address <= buffer.address <= machine.l1_bytes - buffer.nbytes, "outside L1"
        assert buffer.address % 32 == 0

    def values(purpose, tensor):
        own = (buffer for buffer in op.buffers if (buffer.purpose, buffer.tensor) == (purpose, tensor))
        return sum(buffer.nbytes for buffer in own) // tensor.dtype.itemsize

    model = op.model
    assert values("output", op.operator.out) >= 2 * np.prod(model.mblock + model.ublock) * 1024
    for read in op.operator.reads:
        if model.is_preloaded(read):
            assert values("weights", read.tensor) * read.tensor.dtype.itemsize * len(op.cores) >= read.nbytes
        else:
            assert values("input", read.tensor) >= 2 * 1024 * (model.u_kt if read.role in ("left", "right") else 1)
    for edge in op.edges:
        assert (
            edge.is_spilled or values("fork-join", edge.read.tensor) >= edge.l1_bytes // edge.read.tensor.dtype.itemsize
        )


def check(plan):
    mapping = plan._mapping
    machine, when, extents = mapping.machine, {}, []
    for number, epoch in enumerate(plan.epochs):
        cores = [core for op in epoch.ops for core in op.cores]
        assert len(cores) == len(set(cores)), "cores overlap"
        assert set(cores) <= set(machine.rectangle(*machine.grid))
        for op in epoch.ops:
            model, out = op.model, op.operator.out
            assert op.operator not in when
            assert model.t[0] * model.mblock[0] * model.ublock[0] * model.split[0] * 32 >= out.shape[1]
            assert model.t[1] * model.mblock[1] * model.ublock[1] * model.split[1] * 32 >= out.shape[2]
            check_l1(op, machine)
            for read in op.operator.reads:
                source, queue = read.tensor.producer, mapping.queues.get(read.tensor)
                assert source is None or source in when, "read before it is made"
                if when.get(source) != number or read in op.queued_reads:
                    assert queue.live[0] <= when.get(source, 0) <= number <= queue.live[-1], "the queue is not live"
                    assert read.tensor.is_constant or queue.entries >= mapping.options.microbatch
                    assert source is None or read.tensor in plan.epochs[when[source]].stores
            when[op.operator] = number
    assert set(when) == set(mapping.flow.operators)
    for tensor, queue in mapping.queues.items():
        assert queue.buffer_bytes * len(queue.places) >= queue.entries * np.prod(tensor.shape) * tensor.dtype.itemsize
        low, high = (0, 1 << 30) if queue.is_on_host else (machine.dram.first_address, machine.dram.bank_bytes)
        for bank, address in queue.places:
            assert low <= address <= high - queue.buffer_bytes
            extents.append(((queue.is_on_host, bank), address, address + queue.buffer_bytes, set(queue.live)))
    for one, other in combinations(extents, 2):
        assert not (one[0] == other[0] and one[1] < other[2] and other[1] < one[2] and one[3] & other[3]), (
            "DRAM overlaps"
        )


def random_model(folder, seed):
    """Forks, joins, transposes, reductions and concatenations, of ragged sizes."""
    rng = np.random.default_rng(seed)
    rows, widths = int(rng.choice([20, 64, 200])), {"x": int(rng.choice([40, 128]))}
    lines, weights = [], {}
    for step in range(rng.integers(6, 24)):
        name, source = f"t{step}", list(widths)[-min(len(widths), rng.geometric(0.6))]
        width, other = widths[source], rng.choice(list(widths))
        kind = rng.choice(["matmul", "matmul", "add", "softmax", "tanh", "attend", "concat"])
        if kind == "add" and widths[other] == width:
            lines.append(f"{name} = Add({source}, {other})")
        elif kind in ("softmax", "tanh"):
            lines.append(f"{name} = {kind.title()}({source})")
        elif kind == "attend":
            lines += [f"k{step} = Transpose({source})", f"s{step} = MatMul({source}, k{step})"]
            lines += [
                f"h{step} = Mul(s{step}, small)",
                f"p{step} = Softmax(h{step})",
                f"{name} = MatMul(p{step}, {other})",
            ]
            width = widths[other]
        elif kind == "concat":
            lines.append(f"{name} = Concat<axis=1>({source}, {other})")
            width += widths[other]
        else:
            shape = (width, width := int(rng.choice([40, 128, 512])))
            weights[f"w{step}"] = (rng.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)
            lines.append(f"{name} = MatMul({source}, w{step})")
        widths[name] = width
    outputs = ", ".join(f"float[{rows},{widths[name]}] {name}" for name in list(widths)[:0:-3])
    text = f"(float[{rows},{widths['x']}] x) => ({outputs}) {{ {' '.join(lines)} }}"
    inputs = {"x": rng.standard_normal((rows, widths["x"])).astype(np.float32)}
    return save(folder, text, weights | {"small": np.float32(0.002)}), inputs


def error(outputs, expected):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(outputs.values(), expected, strict=True))


@pytest.fixture
def block(tmp_path):
    """A residual block, whose input forks and joins again."""
    rng = np.random.default_rng(0)
    weights = {name: (rng.standard_normal((256, 256)) / 16).astype(np.float32) for name in ("w1", "w2", "w3")}
    text = """(float[256,256] x) => (float[256,256] y) {
        [fork] f = MatMul(x, w1)  [inner] g = MatMul(f, w2)  [soft] s = Softmax(g)
        h = MatMul(s, w3)  [join] y = Add(h, f)
    }"""
    return save(tmp_path, text, weights), {"x": rng.standard_normal((256, 256)).astype(np.float32)}


def mapped(path, machine="n150", **overrides):
    return tw.plan(path, machine=machine, overrides=overrides)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_are_legal_right_and_never_stall(tmp_path, seed):
    path, inputs = random_model(tmp_path, seed)
    overrides = {"policy": POLICIES[seed % 5], "dram": ALLOCATORS[seed // 5 % 5], "microbatch": (1, 3, 8, 16)[seed % 4]}
    model = tw.compile(path, machine=("n150", "e150", "p150")[seed % 3], overrides=overrides)
    check(model.plan)
    assert error(model(**inputs), reference(path, inputs)) < 0.03
    for epoch, timing in zip(model.plan.epochs, model.plan._timings, strict=True):
        assert timing.cycles > epoch.microbatch * max(op.model.kernel_cycles for op in epoch.ops)
        assert max(timing.busy.values()) <= 1


@pytest.mark.parametrize("policy", POLICIES)
def test_convolutions(tmp_path, policy):
    rng = np.random.default_rng(1)
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 4, 3, 2), "w3": (16, 16, 1, 1), "b": (16,)}
    text = """(float[2,3,33,30] x) => (float[2,16,1,1] y) {
        a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w1, b)  r = Relu(a)
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)
        g = Conv<group=4, dilations=[2,1], pads=[2,0,2,1]>(p, w2)  c = Conv(g, w3)  s = Add(c, r)
        y = GlobalAveragePool(s)
    }"""
    path = save(tmp_path, text, {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()})
    inputs = {"x": rng.standard_normal((2, 3, 33, 30)).astype(np.float32)}
    model = tw.compile(path, machine="n150", overrides={"policy": policy, "microbatch": 4})
    check(model.plan)
    assert error(model(**inputs), reference(path, inputs)) < 0.01
    assert 0.5 < model.plan._simulated_seconds / model.plan.predicted_seconds < 2


@pytest.mark.parametrize("policy", POLICIES)
def test_a_wide_product_streams_columns_and_weights(policy):
    plan = mapped("64x50257x2048", policy=policy)
    check(plan)
    (op,) = plan.epochs[0].ops
    assert op.model.t[1] > 1
    assert "streamed from DRAM" in plan._why("matmul")


def test_other_types_are_refused(block):
    with pytest.raises(InputError, match="run in bf16"):
        tw.compile(block[0], machine="n150", dtype="f32")


def test_overlapping_queues_give_a_wrong_answer_and_fail_the_check(block):
    path, inputs = block
    plan = mapped(path, **{"inner.grid": "1x1", "fork.grid": "1x1"})
    queues = {tensor.name: queue for tensor, queue in plan._mapping.queues.items()}
    queues["w1"].places = queues["w2"].places
    assert error(run_values(plan._mapping, inputs), reference(path, inputs)) > 0.5
    with pytest.raises(AssertionError, match="DRAM overlaps"):
        check(plan)


@pytest.mark.parametrize(("index", "shift", "message"), [(1, -32, "L1 overlaps"), (-1, 1 << 21, "outside L1")])
def test_a_misplaced_l1_buffer_fails_the_check(block, index, shift, message):
    plan = mapped(block[0], microbatch=4)
    check(plan)
    buffers = plan.epochs[-1].ops[-1].buffers
    buffers[index] = buffers[index]._replace(address=buffers[index].address + shift)
    with pytest.raises(AssertionError, match=message):
        check(plan)


def test_why_gives_every_l1_address(block):
    plan = mapped(block[0], policy="window", microbatch=4)
    ops = [op for epoch in plan.epochs for op in epoch.ops]
    assert {each.purpose for op in ops for each in op.buffers} == {
        "input",
        "weights",
        "intermediate",
        "output",
        "fork-join",
    }
    for op in ops:
        assert all(f"{buffer.address:#08x} to" in plan._why(op.name) for buffer in op.buffers)


def test_a_starved_fork_deadlocks_by_name(block):
    plan = mapped(block[0], policy="nlp", microbatch=4)
    (epoch,) = plan.epochs
    assert time_epoch(plan._mapping, epoch).cycles > 0
    last = epoch.ops[-1]
    edges = [edge._replace(capacity=0.01) if edge.producer.name == "fork" else edge for edge in last.edges]
    with pytest.raises(SimulationError, match=r"deadlock:\n  fork waits for room in"):
        time_epoch(plan._mapping, replace(epoch, ops=[*epoch.ops[:-1], replace(last, edges=edges)]))


def test_links_are_shared_fairly():
    assert _fair_speeds(np.array([[1.0, 0], [1, 0.5], [0, 0.5]])).tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("policy", POLICIES)
def test_overrides_are_obeyed(block, policy):
    overrides = {"inner": {"grid": (2, 4), "position": "1,3", "transpose": True, "epoch_break": True}, "w2.bank": "7"}
    plan = mapped(block[0], policy=policy, **overrides)
    check(plan)
    inner = plan.epochs[1].ops[0]
    assert (inner.name, set(inner.cores)) == ("inner", {(x, y) for x in (4, 6) for y in (2, 3, 4, 5)})
    assert {buffer["bank"] for buffer in plan._facts()["queues"]["w2"]["buffers"]} == {7}
    assert "made in epoch 0" in plan._why("fork")


@pytest.mark.parametrize("policy", ["optimal", "window", "nlp"])
def test_a_looser_target_takes_fewer_cores(block, policy):
    tight, loose = (mapped(block[0], policy=policy, target_cycles=target) for target in (20_000, 2_000_000))
    assert len(tight.epochs[0].ops[0].cores) > len(loose.epochs[0].ops[0].cores)


@pytest.mark.parametrize(
    ("overrides", "kind", "message"),
    [
        ({"inner.grid": "7x7"}, PlanError, "legal grids are 1x1, 1x2"),
        ({"inner.grid": "2x2", "inner.position": "7,7"}, PlanError, "from 0,0 to 6,6"),
        ({"w1.bank": 12}, PlanError, "banks 0 to 11"),
        ({"x.bank": 0}, PlanError, "not in DRAM"),
        ({"innr.grid": "1x1"}, InputError, "'inner'"),
        ({"grid": "1x1"}, InputError, "NAME.grid"),
        ({"policy": "ribon"}, InputError, "did you mean 'ribbon'"),
        ({"microbatch": 0}, InputError, "from 1 to"),
    ],
)
def test_impossible_overrides_name_the_choices(block, overrides, kind, message):
    with pytest.raises(kind, match=message):
        mapped(block[0], **overrides)


def test_blocked_and_interleaved_forms_convert():
    blocking = Blocking((2, 7, 6), (2, 3), 2, (1, 1), (2, 2))
    tiles = np.arange(1, 85).reshape(2, 7, 6, 1)
    buffers = blocking.blocked(tiles)
    assert buffers[0, :8, 0].tolist() == [1, 2, 7, 8, 25, 26, 31, 32]
    pages = blocking.to_interleaved(buffers, 5)
    assert pages[1, :3, 0].tolist() == [2, 7, 12]
    assert np.array_equal(blocking.from_interleaved(pages), buffers)


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--machine", "n150"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_weight_panels_go_round_the_banks_or_to_the_closest():
    words = ("explain", "1024x1024x1024", "--set", "grid=1x4", "--set")
    assert "4 panels of 1024×256 in banks 0, 1, 2, 3" in command(*words, "dram=round_robin")
    blind, near = (json.loads(command(*words, f"dram={name}", "--json")) for name in ("round_robin", "closest"))
    assert near["queues"]["weights"]["hops"] < blind["queues"]["weights"]["hops"]


def test_commands(block, tmp_path):
    assert "fewer cores" in command("explain", block[0], "--why", "inner", "--html", tmp_path / "plan.html")
    assert "The bottleneck is" in (tmp_path / "plan.html").read_text()
    assert json.loads(command("run", block[0], "--json"))["error"] < 0.01
    assert "check       passed" in command(
        "run", "100x200x300", "--bias", "--activation", "relu", "--set", "policy=nlp"
    )

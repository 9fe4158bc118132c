"""Whole models on the mesh."""

import json
import re
from dataclasses import replace
from itertools import permutations

import msgspec
import numpy as np
import pytest
from mesh_checker import check
from models import reference, save
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.errors import InputError, PlanError, SimulationError
from tilewright.hardware.catalog import load_machine, machine_file
from tilewright.mesh import arranger, queues
from tilewright.mesh.options import ALLOCATORS, POLICIES
from tilewright.mesh.simulator.timing import _fair_speeds, least_cycles, time_epoch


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


def printed_error(plan, path, inputs):
    """Of the last of a few inputs, for which the rings have gone round."""
    count = min(plan._mapping.options.microbatch, 3)
    others = [{name: -array for name, array in inputs.items()}] * (count - 1)
    return error(plan._program.run([*others, inputs])[0][-1], reference(path, inputs))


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


def small_machine(folder, l1_bytes=1_499_136, bank_bytes=1 << 30):
    machine = load_machine("n150")
    dram = msgspec.structs.replace(machine.dram, bank_bytes=bank_bytes)
    (path := folder / "small.toml").write_text(
        machine_file(msgspec.structs.replace(machine, l1_bytes=l1_bytes, dram=dram))
    )
    return path


@pytest.mark.parametrize("seed", range(35))
def test_random_graphs_are_legal_right_and_never_stall(tmp_path, monkeypatch, seed):
    if seed >= 25:
        monkeypatch.setattr(queues, "_HOT", 0)  # so that balanced interleaves
    path, inputs = random_model(tmp_path, seed)
    overrides = {"policy": POLICIES[seed % 5], "dram": ALLOCATORS[seed // 5 % 5], "microbatch": (1, 3, 8, 16)[seed % 4]}
    cramped = small_machine(tmp_path, l1_bytes=360_000)  # so that edges need nops and queues
    model = tw.compile(path, machine=("n150", "e150", "p150")[seed % 3] if seed < 25 else cramped, overrides=overrides)
    check(model.plan)
    assert seed not in range(25, 30) or "interleaved" in model.plan.explain()
    assert seed % 6 or printed_error(model.plan, path, inputs) < 0.03
    for epoch, timing in zip(model.plan.epochs, model.plan._timed.timings, strict=True):
        floor = least_cycles(epoch, model.plan._mapping.machine)
        assert timing.cycles + 1e-3 >= floor > epoch.microbatch * max(op.model.kernel_cycles for op in epoch.ops)
        assert max(timing.busy.values()) <= 1


@pytest.mark.parametrize("policy", POLICIES)
def test_convolutions(tmp_path, policy):
    rng = np.random.default_rng(1)
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 4, 3, 2), "w3": (16, 16, 1, 1), "b": (16,)}
    text = """(float[2,3,13,10] x) => (float[2,16,1,1] y) {
        a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w1, b)  r = Relu(a)
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)
        g = Conv<group=4, dilations=[2,1], pads=[2,0,2,1]>(p, w2)  c = Conv(g, w3)  s = Add(c, r)
        y = GlobalAveragePool(s)
    }"""
    path = save(tmp_path, text, {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()})
    inputs = {"x": rng.standard_normal((2, 3, 13, 10)).astype(np.float32)}
    model = tw.compile(path, machine="n150", overrides={"policy": policy, "microbatch": 4})
    check(model.plan)
    assert policy != "optimal" or printed_error(model.plan, path, inputs) < 0.01
    assert 0.5 < model.plan._simulated_seconds / model.plan.predicted_seconds < 2


@pytest.mark.parametrize("policy", POLICIES)
def test_a_wide_product_streams_columns_and_weights(policy):
    plan = mapped("64x50257x2048", policy=policy)
    check(plan)
    (op,) = plan.epochs[0].ops
    assert op.model.t[1] > 1
    assert "streamed from DRAM" in plan._why("matmul")


def test_a_row_that_fits_the_mapping_but_not_the_kernels_runs_on_the_cpu(tmp_path):
    rng = np.random.default_rng(0)
    text = "(float[32,640] x) => (float[32,640] y) { y = LayerNormalization(x, g, g) }"
    path = save(tmp_path, text, {"g": rng.standard_normal(640, np.float32)})
    inputs = {"x": rng.standard_normal((32, 640), np.float32)}
    model = tw.compile(path, machine=small_machine(tmp_path, l1_bytes=360_000))
    assert error(model(**inputs), reference(path, inputs)) < 0.01
    assert "bytes of L1" in model.plan.explain()


def test_other_types_are_refused(block):
    with pytest.raises(InputError, match="run in bf16"):
        tw.compile(block[0], machine="n150", dtype="f32")


def test_overlapping_queues_fail_the_check(block):
    plan = mapped(block[0], **{"inner.grid": "1x1", "fork.grid": "1x1"})
    named = {tensor.name: queue for tensor, queue in plan._mapping.queues.items()}
    named["w1"].places = named["w2"].places
    with pytest.raises(AssertionError, match="DRAM overlaps"):
        check(plan)


def test_the_check_finds_shared_cores_and_broken_dependencies(block):
    plan = mapped(block[0], policy="window", microbatch=4, target_cycles=200_000)
    ops = plan.epochs[0].ops
    ops[:2] = ops[1::-1]
    with pytest.raises(AssertionError, match="read before it is made"):
        check(plan)
    ops[:2] = ops[1], replace(ops[0], seat=ops[0].seat._replace(spot=ops[1].seat.spot))
    with pytest.raises(AssertionError, match="cores overlap"):
        check(plan)


def test_any_two_l1_buffers_that_overlap_fail_the_check(block):
    plan = mapped(block[0], policy="window", microbatch=4)
    buffers = plan.epochs[-1].ops[-1].buffers
    assert {each.purpose for each in buffers} == {"input", "weights", "intermediate", "output", "fork-join"}
    for (index, moved), (_, other) in permutations(list(enumerate(buffers)), 2):
        buffers[index] = moved._replace(address=other.address)
        with pytest.raises(AssertionError, match="L1 overlaps"):
            check(plan)
        buffers[index] = moved


@pytest.mark.parametrize("change", [{"address": 1 << 21}, {"nbytes": 2048}])
def test_a_misfit_l1_buffer_fails_the_check(block, change):
    plan = mapped(block[0], microbatch=4)
    buffers = plan.epochs[-1].ops[-1].buffers
    index = [each.purpose for each in buffers].index("weights")
    buffers[index] = buffers[index]._replace(**change)
    with pytest.raises(AssertionError):
        check(plan)


def test_why_gives_every_l1_address(block):
    plan = mapped(block[0], policy="window", microbatch=4)
    ops = [op for epoch in plan.epochs for op in epoch.ops]
    for op in ops:
        assert all(f"{buffer.address:#08x} to" in plan._why(op.name) for buffer in op.buffers)


def test_a_starved_fork_deadlocks_by_name(block):
    plan = mapped(block[0], policy="window", microbatch=4, target_cycles=200_000)
    (epoch,) = plan.epochs
    assert time_epoch(plan._mapping, epoch).cycles > 0
    fork, join = epoch.ops[0], epoch.ops[-1]
    join.buffers[:] = [each for each in join.buffers if each.purpose != "fork-join"]
    fork.buffers[-1] = fork.buffers[-1]._replace(nbytes=0)
    with pytest.raises(SimulationError, match=r"deadlock:\n  fork waits for room in"):
        time_epoch(plan._mapping, epoch)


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
    assert "no legal grid" not in plan._why("inner")


@pytest.mark.parametrize("policy", ["optimal", "window", "nlp"])
def test_a_looser_target_takes_fewer_cores(block, policy):
    tight, loose = (mapped(block[0], policy=policy, target_cycles=target) for target in (20_000, 2_000_000))
    assert len(tight.epochs[0].ops[0].cores) > len(loose.epochs[0].ops[0].cores)


@pytest.mark.parametrize(
    ("overrides", "kind", "message"),
    [
        ({"inner.grid": "7x7"}, PlanError, "legal grids are 1x1, 1x2"),
        ({"inner.grid": "2x2", "inner.position": "7,7"}, PlanError, "from 0,0 to 6,6"),
        ({"w1.bank": 12}, InputError, "from 0 to 11"),
        ({"w1.bank": 1, "w1.interleave": True}, InputError, "both in one bank and interleaved"),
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


def test_a_hot_queue_is_interleaved_over_all_the_banks(tmp_path):
    rng = np.random.default_rng(0)
    text = "(float[512,32] x) => (float[512,32] y) { [one] h = MatMul(x, w)  [two] y = MatMul(h, v) }"
    weights = {"w": rng.standard_normal((32, 512), np.float32), "v": rng.standard_normal((512, 32), np.float32)}
    path, inputs = save(tmp_path, text, weights), {"x": rng.standard_normal((512, 32), np.float32)}
    fixed = {"microbatch": 64, "one.grid": "2x4", "two.grid": "8x1", "two.epoch_break": True}
    chosen, blocked = mapped(path, **fixed), mapped(path, **fixed, **{"one.interleave": False})
    assert "interleaved, a tile to a page: in blocks, it alone would keep a bank busy" in chosen._why("one")
    assert "as two expects it" in blocked._why("one")
    assert "interleaved" not in mapped(path, **fixed, dram="round_robin").explain()
    assert chosen._timed.timings[0].busy["bank 0"] < max(
        blocked._timed.timings[0].busy.get(f"bank {n}", 0) for n in range(12)
    )
    check(chosen)
    assert error(chosen._simulate(inputs), reference(path, inputs)) < 0.01


def test_a_queue_is_interleaved_if_a_core_would_read_too_many_buffers(tmp_path):
    text = """(float[256,256] x) => (float[256,256] y, float[256,256] z) {
        [made] h = Softmax(x)  [wide] y = Tanh(h)  [narrow] z = Softmax(h)
    }"""
    overrides = {"dram": "round_robin", "wide": {"grid": "8x8", "epoch_break": True}, "narrow.grid": "1x1"}
    plan = mapped(save(tmp_path, text), **overrides)
    check(plan)
    assert "a core of narrow would read 64 buffers, and the most is 39" in plan._why("made")


def test_weights_larger_than_a_bank_are_interleaved(tmp_path):
    plan = mapped("32x2048x1024", small_machine(tmp_path, bank_bytes=3 << 20), dram="closest", grid="1x1")
    check(plan)
    assert "larger than a bank" in plan._why("weights")


def test_the_host_keeps_its_window():
    plan = mapped("64x64x64", dram="round_robin")
    check(plan)
    (queue,) = (queue for queue in plan._mapping.queues.values() if not queue.is_on_host)
    assert queue.places[0].bank == 0
    queue.places[0] = queue.places[0]._replace(address=0x3800_0000)
    with pytest.raises(AssertionError, match="the host's window"):
        check(plan)


def test_arranging_takes_crowded_streams_apart(tmp_path, monkeypatch):
    lines = " ".join(f"t{i + 1} = Conv<pads=[1,1,1,1]>(t{i}, w)" for i in range(4))
    text = f"(float[1,64,56,56] t0) => (float[1,64,56,56] t4) {{ {lines} }}"
    convolutions = save(tmp_path, text, {"w": np.ones((64, 64, 3, 3), np.float32)})
    arranged = mapped(convolutions, microbatch=16)
    monkeypatch.setattr(arranger, "_TRIES", 0)
    monkeypatch.setattr(arranger, "_TRIES_IF_CROWDED", 0)
    packed = mapped(convolutions, microbatch=16)
    assert arranged._simulated_seconds < packed._simulated_seconds
    assert arranged._simulated_seconds == pytest.approx(arranged.predicted_seconds, rel=0.1)


def test_a_machine_file_takes_what_it_leaves_out_from_its_architecture(tmp_path):
    lines = [line for line in machine_file(load_machine("e150")).splitlines() if not line.startswith("mesh")]
    (path := tmp_path / "grayskull.toml").write_text("\n".join([*lines, "mesh = { port_bytes_per_cycle = 9 }"]))
    runtime = load_machine(path).mesh
    assert (runtime.hugepages, runtime.inputs_on_host, runtime.port_bytes_per_cycle) == (1, False, 9)
    homes = [mapped("64x64x64", machine, policy="nlp")._facts()["queues"]["a"]["memory"] for machine in (path, "n150")]
    assert homes == ["dram", "host"]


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
    html = (tmp_path / "plan.html").read_text()
    assert {"Roofline", "Buffers", "Tiling", "Candidates", "Epoch 0"} <= set(re.findall("<h2>(.*)</h2>", html))
    assert "The bottleneck is" in html
    assert json.loads(command("run", block[0], "--json"))["error"] < 0.01
    assert "check       passed" in command(
        "run", "100x200x300", "--bias", "--activation", "relu", "--set", "policy=nlp"
    )

"""The printed kernels, compiled and run by Tenstorrent's own stack, on a card or an instruction-level simulator."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from tilewright.backends.tensix.formats import FORMATS, tilize, untilize
from tilewright.backends.tensix.launch import TTNN_DTYPES, TtnnLaunch, machine_of
from tilewright.scalar.activations import ACTIVATIONS
from tilewright.scalar.expr import ACC
from tilewright.scalar.meaning import evaluate
from tilewright.tensix import Operand, plan_group

ttnn = pytest.importorskip("ttnn", reason="needs Tenstorrent's ttnn")


@pytest.fixture(scope="module")
def card():
    device = ttnn.open_device(device_id=0)
    yield device
    ttnn.close_device(device)


def integers(seed, *shape, most=2):
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(np.float32)


def upload(card, array, dtype="bfloat16", memory=None):
    values, shape = array.ravel().tolist(), list(array.shape)
    tensor = ttnn.Tensor(values, shape, getattr(ttnn, dtype), ttnn.TILE_LAYOUT, pad_value=float("inf"))
    return ttnn.to_device(tensor, card, memory_config=memory or ttnn.DRAM_MEMORY_CONFIG)


def download(tensor):
    return np.array(tensor.cpu().to_list(), np.float32).reshape(list(tensor.shape))


def group(card, mode, tiles, grid, **options):
    machine = machine_of(card)
    places = {"activation": Operand.interleaved(), "weight": Operand.interleaved()}
    options = {**places, "output": Operand.interleaved(format="fp32"), "prefetch_tiles": 1, **options}
    return plan_group(*tiles, machine.rectangle(*grid), mode=mode, machine=machine.name, **options)


def run(card, plan, tiles, memory=None, **options):
    m, k, n = (32 * count for count in tiles)
    a, b, copies = integers(0, m, k), integers(1, k, n), len(plan.members) if plan.mode == "independent" else 1
    out = upload(card, np.full((copies * m, n), 7, np.float32), "float32", memory and memory(m, n))
    TtnnLaunch(plan._program, card)(upload(card, a, memory=memory and memory(m, k)), upload(card, b), out, **options)
    np.testing.assert_array_equal(download(out), np.tile(a @ b, (copies, 1)))


@pytest.mark.parametrize(
    ("mode", "tiles", "grid", "options"),
    [
        ("independent", (1, 2, 2), (1, 2), {"prefetch_tiles": 2}),
        ("split", (2, 2, 3), (1, 2), {}),
        ("cooperative", (1, 3, 4), (2, 2), {"leader": 2}),
        ("cooperative", (3, 2, 5), (1, 2), {"ragged": True}),
        ("cooperative_2d", (2, 4, 3), (2, 3), {"prefetch_tiles": 2}),
        ("cooperative_2d", (3, 3, 3), (2, 2), {"ragged": True, "leader": 3}),
    ],
    ids=["independent", "split", "cooperative", "ragged", "2d", "ragged-2d"],
)
def test_every_mode_equals_numpy(card, mode, tiles, grid, options):
    run(card, group(card, mode, tiles, grid, **options), tiles)


def test_block_sharded_operands(card):
    def memory(rows, columns):
        cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(1, 1))])
        shards = ttnn.ShardSpec(cores, [rows // 2, columns // 2], ttnn.ShardOrientation.ROW_MAJOR)
        return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.BLOCK_SHARDED, ttnn.BufferType.L1, shards)

    places = {"activation": Operand.block_sharded(), "output": Operand.block_sharded(format="fp32")}
    run(card, group(card, "cooperative_2d", (2, 4, 4), (2, 2), **places), (2, 4, 4), memory)


@pytest.mark.parametrize(("argument", "status"), [("a_receivers", "semaphore timeout"), (None, "stopped")])
def test_a_fault_leaves_a_status_and_no_hang(card, argument, status):
    plan = group(card, "cooperative", (1, 2, 2), (1, 2))
    for member in plan.members:
        member.reader["spin_limit"] = 300
    if argument:
        plan.members[0].reader[argument] += 1
    with pytest.raises(tw.DeviceError, match=rf"reader of core \(1, \d\): {status}"):
        run(card, plan, (1, 2, 2), stopped=not argument)


def test_matmul_on_ttnn_tensors(card):
    for seed in (0, 1):  # the second call finds the program in ttnn's cache, and its operands elsewhere
        a, b = integers(seed, 2, 20, 51), integers(seed + 2, 51, 50)
        kept = upload(card, a), upload(card, b, "float32")
        np.testing.assert_array_equal(download(tw.matmul(*kept, activation="relu")), np.maximum(a @ b, 0))


@pytest.mark.parametrize(("dtype", "most"), [("bfloat16", 100), ("float32", 100_000)])
def test_alpha_a_bias_and_a_residual(card, dtype, most):
    """Two blocks of several sub-blocks for a core, with sums that wait in L1. The padding of each tile is infinite."""
    a, b = integers(0, 40, 64), integers(1, 64, 150)
    bias, residual = integers(2, 1, 150, most=most), integers(3, 40, 150, most=most)
    blocks = {"mode": "cooperative", "grid": "1x2", "block_m": 2, "block_n": 2, "block_k": 1}
    plan = tw.plan("40x150x64", machine=machine_of(card).name, overrides=blocks)
    addends = {"bias": upload(card, bias, dtype), "residual": upload(card, residual, dtype)}
    options = {"alpha": -1.5, "activation": "relu", "out_dtype": "float32", "plan": plan}
    out = tw.matmul(upload(card, a), upload(card, b), **addends, **options)
    np.testing.assert_array_equal(download(out), np.maximum(-1.5 * a @ b + bias + residual, 0))


def test_a_vector_of_bias_over_a_batch_and_a_residual_in_place(card):
    a, b, bias, residual = integers(0, 2, 20, 32), integers(1, 32, 50), integers(2, 50), integers(3, 2, 20, 50)
    out = upload(card, residual)
    tw.matmul(upload(card, a, "float32"), upload(card, b), bias=upload(card, bias), residual=out, out=out)
    np.testing.assert_array_equal(download(out), a @ b + bias + residual)


def test_pinned_blocks_and_long_sums(card):
    """Three blocks for each core, of which one core's last is empty, and sums too long for a source register."""
    a, b = integers(0, 32, 96, most=100), integers(1, 96, 160, most=100)
    blocks = {"mode": "cooperative", "grid": "1x2", "block_n": 1, "block_k": 1}
    plan = tw.plan("32x160x96", machine=machine_of(card).name, overrides=blocks)
    out = tw.matmul(upload(card, a), upload(card, b), out_dtype="float32", plan=plan)
    expected = a @ b  # the matrix unit aligns its products to the largest, and drops what falls off
    np.testing.assert_allclose(download(out), expected, atol=abs(expected).max() * 2**-11)


@pytest.mark.parametrize("activation", sorted(set(ACTIVATIONS) - {"relu"}))
def test_activations(card, activation):
    a, b = integers(0, 32, 32) / 4, integers(1, 32, 32) / 2
    out = tw.matmul(upload(card, a), upload(card, b), activation=activation)
    np.testing.assert_allclose(download(out), evaluate(ACTIVATIONS[activation](ACC), a @ b), rtol=1e-2, atol=1e-3)


def test_tensors_that_cannot_be_read_are_refused(card):
    a = upload(card, integers(0, 32, 32))
    with pytest.raises(tw.InputError, match="b must be interleaved in DRAM"):
        tw.matmul(a, upload(card, integers(0, 32, 32), memory=ttnn.L1_MEMORY_CONFIG))
    with pytest.raises(tw.InputError, match="b must be a ttnn tensor"):
        tw.matmul(a, integers(0, 32, 32))
    with pytest.raises(tw.InputError, match="neither a nor b"):
        tw.matmul(a, a, out=a)
    with pytest.raises(tw.InputError, match="one row of 32"):
        tw.matmul(a, a, bias=upload(card, integers(0, 32, 1)))
    copies = tw.plan("32x32x32", machine=machine_of(card).name, overrides={"mode": "independent", "grid": "1x2"})
    with pytest.raises(tw.PlanError, match="an output for each core"):
        tw.matmul(a, a, plan=copies)


@pytest.mark.parametrize("fidelity", ["LoFi", "HiFi2"])
def test_our_simulator_drops_the_same_bits(card, fidelity):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32)).astype(bfloat16)
    ours = tw.matmul(a, b, precision=fidelity, out_dtype="f32", machine=machine_of(card).name)
    a, b = a.astype(np.float32), b.astype(np.float32)
    theirs = download(tw.matmul(upload(card, a), upload(card, b), precision=fidelity, out_dtype="float32"))
    assert np.linalg.norm(ours - theirs) < np.linalg.norm(a @ b - theirs) / 5


@pytest.mark.parametrize("name", ["bfp8_b", "bfp4_b"])
def test_block_formats_round_as_ttnn_does(card, name):
    values, format = np.random.default_rng(0).standard_normal((64, 64), np.float32), FORMATS[name]
    ours = untilize(format.decode(format.encode(tilize(values))))
    np.testing.assert_array_equal(download(upload(card, values, TTNN_DTYPES[name])), ours)

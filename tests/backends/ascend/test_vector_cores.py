import numpy as np
import pytest
from ascend_support import relu_between_products

import tilewright as tw
from tilewright.ascend import DYNAMIC, GlobalTensor, MatrixTile, Program
from tilewright.backends.ascend.launches import Block, Launch, run_launch
from tilewright.errors import SimulationError
from tilewright.ops.tensor import Tensor

RANDOM = np.random.default_rng(0)


def chained_products(side, barrier):
    p = Program()
    source = p.input("x", GlobalTensor("half", (side, side)))
    staged, left, right = (MatrixTile(place, "half", (side, side)) for place in ("Mat", "Left", "Right"))
    acc = MatrixTile("Acc", "float", (side, side))
    p.tload(staged, source)
    p.pipe_barrier()
    p.tmov(left, staged)
    p.tmov(right, staged)
    p.pipe_barrier()
    p.tmatmul(acc, left, right)
    if barrier:
        p.pipe_barrier("M")
    p.tmatmul_acc(acc, left, right)
    return p.simulate(x=np.ones((side, side), "f2")).read(acc)


def test_a_small_product_must_end_before_the_next_adds_to_it():
    with pytest.raises(SimulationError, match="missing barrier: M may still be using acc"):
        chained_products(48, barrier=False)  # nine fractals
    assert (chained_products(48, barrier=True) == 96).all()
    assert (chained_products(64, barrier=False) == 128).all()


@pytest.mark.parametrize("workload", ["1x1024x1024", "64x64x4096"])
def test_small_plans_have_that_barrier(workload):
    assert "pipe_barrier(PIPE_M)" in tw.plan(workload, machine="ascend-a2", dtype="half").source()


def softmax(machine="ascend-a2", flags="auto"):
    """Of any number of rows, eight at a time."""
    p = Program(machine, flags=flags, cores=3, unit="vector")
    m = p.scalar("m")
    x, y = (
        p.input("x", GlobalTensor("float", (DYNAMIC, 64)), [m]),
        p.output("y", GlobalTensor("float", (DYNAMIC, 64)), [m]),
    )
    given, work, result, scratch = (MatrixTile("Vec", "float", (8, 64)) for _ in range(4))
    column, block = (MatrixTile("Vec", "float", (8, 8)) for _ in range(2))
    with p.loop("row", m, start=8 * p.core, step=24) as row:
        rows = p.let("rows", p.minimum(8, m - row))
        for tile in (given, work, result, column, block):
            p.bind(tile, rows, tile.shape[1])
        p.tload(given, x.part((row, 0), (rows, 64)))
        if flags == "manual":
            p.pipe_barrier()
        p.apply("TROWMAX", column, given, scratch)
        p.apply("TROWEXPAND", block, column)
        p.apply("TROWEXPANDSUB", work, given, block)
        p.apply("TEXP", work, work)
        p.apply("TROWSUM", column, work, scratch)
        p.apply("TROWEXPAND", block, column)
        p.apply("TROWEXPANDDIV", result, work, block)
        if flags == "manual":
            p.pipe_barrier()
        p.tstore(y.part((row, 0), (rows, 64)), result)
    return p


@pytest.mark.parametrize("rows", [1, 21, 70])
def test_one_softmax_serves_any_number_of_rows(rows):
    x = RANDOM.standard_normal((rows, 64), np.float32)
    np.testing.assert_allclose(
        softmax().simulate(x=x, m=rows).outputs["y"], np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5
    )


def test_only_a2_needs_barriers_between_vector_instructions():
    x = np.ones((8, 64), np.float32)
    with pytest.raises(SimulationError, match="missing barrier: V"):
        softmax(flags="manual").simulate(x=x, m=8)
    assert (softmax("ascend-a5", "manual").simulate(x=x, m=8).outputs["y"] == 1 / 64).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("TEXP", "int", "int"), "illegal dtype 'i32' for TEXP"),
        (("TADD", "float", "float"), "takes a target and then: tile, tile"),
        (("TADD", "float", "float", "half"), "illegal dtype 'f16'"),
        (("TCVT", "bf16", "half", "RINT"), "illegal dtype 'bf16'"),
        (("TTANH", "float", "float"), "unknown vector instruction"),
        (("TABS", "float", "acc"), "illegal location"),
    ],
)
def test_illegal_vector_instructions_are_refused(arguments, message):
    tiles = {
        name: MatrixTile("Vec", "int32" if name == "int" else name, (16, 16))
        for name in ("int", "float", "half", "bf16")
    }
    tiles["acc"] = MatrixTile("Acc", "float", (16, 16))
    with pytest.raises(tw.InputError, match=message):
        Program().apply(*(tiles.get(each, each) for each in arguments))


def test_scalars_and_dynamic_extents_are_checked():
    with pytest.raises(tw.InputError, match="simulate needs m= as an integer"):
        softmax().simulate(x=np.ones((8, 64), np.float32))
    with pytest.raises(tw.InputError, match=r"must be float32 of \(9, 64\)"):
        softmax().simulate(x=np.ones((8, 64), np.float32), m=9)
    with pytest.raises(tw.InputError, match="DYNAMIC extents of x"):
        Program().input("x", GlobalTensor("float", (DYNAMIC, 8)))


@pytest.mark.parametrize(("turns", "message"), [(1, "deadlock:\n.*waits for a tile in sums_fifo"), (0, "deadlock")])
def test_a_tile_that_never_comes_is_a_deadlock(turns, message):
    a, b = np.ones((64, 32), "f2"), np.ones((32, 32), "f2")
    with pytest.raises(SimulationError, match=message):
        relu_between_products(turns=turns).simulate(a=a, b=b, scale=1.0)


def test_a2_hands_over_through_memory_and_a5_on_the_chip():
    a2, a5 = (relu_between_products(f"ascend-{name}") for name in ("a2", "a5"))
    assert "sums_fifo(workspace" in a2.source() and "sums_fifo(nullptr" in a5.source()
    inputs = {"a": np.ones((64, 32), "f2"), "b": np.ones((32, 32), "f2"), "scale": 1.0}
    assert a5.simulate(**inputs).seconds < a2.simulate(**inputs).seconds


@pytest.mark.parametrize(("batch", "m"), [(1, 1), (3, 77), (2, 300)])
def test_a_planned_matmul_serves_any_rows_and_batch(batch, m):
    kernel = tw.plan("128x48x96", machine="ascend-a2", dtype="half")._schedule.program
    block, scalars = Block(), {"batch": batch, "m": m}
    shapes = (batch, m, 96), (batch, 48, 96), (batch, m, 48)
    placed = [
        block.place(Tensor.dense(each.tensor.dtype, shape))
        for each, shape in zip(kernel.arguments, shapes, strict=True)
    ]
    memory = np.zeros(block.nbytes, np.uint8)
    a, b, out = (each.array(memory) for each in placed)
    a[...], b[...] = RANDOM.integers(-3, 4, a.shape), RANDOM.integers(-3, 4, b.shape)
    run_launch(Launch(kernel, [each.address for each in placed], scalars), memory)
    np.testing.assert_array_equal(out, a @ b.swapaxes(1, 2))

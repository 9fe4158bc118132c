import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ascend import DYNAMIC, ConvTile, ConvTileShape, GlobalTensor, MatrixTile, Program
from tilewright.layout import to_format

EXAMPLES = Path(__file__).parents[3] / "examples"
SHAPE = (1, 1, 16, 16, 16)
IMAGE = (np.arange(4096) % 251).astype("f2").reshape(SHAPE)


def image_tile(shape=SHAPE, name="image"):
    return ConvTile("Mat", "half", 4096, "NC1HWC0", ConvTileShape(*shape), name=name)


def started(placement="manual", **options):
    p = Program("ascend-a2", placement, **options)
    return p, p.input("x", GlobalTensor("half", SHAPE, layout="NC1HWC0"))


@pytest.mark.parametrize("name", ["ascend_conv_tile.py", "ascend_matmul.py"])
def test_examples_run(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "TLOAD(" in capsys.readouterr().out


def test_a_shape_binds_exactly_its_dynamic_dimensions():
    shape = ConvTileShape(1, DYNAMIC, 4, DYNAMIC, 16)
    assert shape.bind(2, 8).dims == (1, 2, 4, 8, 16)
    for wrong in (lambda: shape.bind(2), lambda: shape.bind(2, 0), ConvTileShape, lambda: ConvTileShape(*[1] * 7)):
        with pytest.raises(tw.InputError):
            wrong()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("Left", "half", 4096, "NC1HWC0"), "illegal location 'Left'"),
        (("Mat", "half", 4096, "NZ"), "illegal layout 'NZ'"),
        (("Mat", "half", 4096, "FRACTAL_Z_S16S8"), "defines no order"),
        (("Mat", "half", 4095, "NC1HWC0"), "shape over capacity"),
        (("Mat", "float", 4096, "NC1HWC0"), "C0 must be a static 8"),
        (("Mat", "half", 4096, "NCHW"), "its axes are"),
        (("Mat", "double", 4096, "NC1HWC0"), "illegal dtype"),
    ],
)
def test_illegal_tiles_are_named(arguments, words):
    with pytest.raises(tw.InputError, match=words):
        ConvTile(*arguments, ConvTileShape(*SHAPE))


def unfold(address=0, left_address=0, m=0, flags=("set", "wait"), spoiler=None, bound=16, **window):
    """A correct program, unless an argument plants a fault."""
    p, x = started()
    image, left = image_tile((1, 1, DYNAMIC, 16, 16)), MatrixTile("Left", "half", (16, 16))
    with p.loop("zero", 1) as zero:  # so that each value is known only when it runs
        p.tassign(image, zero + address)
        p.tassign(left, left_address)
        p.bind(image, zero + bound)
        p.tload(image, x)
        if spoiler is not None:
            p.tassign(other := image_tile(name="other"), spoiler)
            p.tload(other, x)
        for flag in flags:
            getattr(p, f"{flag}_flag")("MTE2", "MTE1")
        p.set_window(image, 1, **{key: zero + value for key, value in window.items()})
        p.timg2col(left, image, zero + m)
    return p.simulate(x=IMAGE).read(left)


def test_without_a_fault_it_runs():
    np.testing.assert_array_equal(unfold(address=0x7E000, m=32, spoiler=0x7C000), IMAGE[0, 0, 2])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"spoiler": 0x1FE0}, "overlapping live tiles in L1: other at 0x1fe0.* overwrites image"),
        ({"bound": 17}, "image: shape over capacity"),
        ({"bound": 15}, r"the tile is \(1, 1, 15, 16, 16\)"),
        ({"address": 0x7F000}, "past its buffer's end: image .* by 4,096 bytes"),
        ({"address": 16}, "misaligned address: image"),
        ({"left_address": 32}, "misaligned address: left .* 512"),
        ({"flags": ()}, "missing flag: MTE2 may still be writing image"),
        ({"flags": ("wait",)}, "unpaired flag.*would hang"),
        ({"flags": ("set", "set", "wait")}, "unpaired flag.*set twice"),
        ({"flags": ("set", "wait", "set")}, "unpaired flag.*never awaited"),
        ({"stride": 64}, r"img2col field out of range: stride is 64, and must lie in 1\.\.63"),
        ({"padding": 256}, "img2col field out of range: padding"),
        ({"dilation": 0}, "img2col field out of range: dilation"),
        ({"m": 241}, "img2col field out of range"),
    ],
)
def test_each_planted_fault_is_named(fault, words):
    with pytest.raises(tw.Error, match=words):
        unfold(**fault)


def test_every_flag_of_the_example_is_needed(tmp_path):
    lines = (EXAMPLES / "ascend_matmul.py").read_text(encoding="utf-8").splitlines()
    for pair in ('"MTE2", "MTE1"', '"MTE1", "MTE2"', '"MTE1", "M"', '"M", "MTE1"', '"M", "FIX"'):
        (path := tmp_path / "without.py").write_text("\n".join(x for x in lines if pair not in x), encoding="utf-8")
        with pytest.raises(tw.SimulationError, match="missing flag"):
            runpy.run_path(str(path), run_name="__main__")


def test_a_tile_may_take_the_bytes_of_a_dead_one_only():
    p, x = started(flags="auto")
    first, second, left = image_tile(name="first"), image_tile(name="second"), MatrixTile("Left", "half", (16, 16))
    p.tassign(left, 0)
    for tile in (first, second):
        p.tassign(tile, 0)
        p.tload(tile, x)
        p.set_window(tile, 1)
        p.timg2col(left, tile)
    np.testing.assert_array_equal(p.simulate(x=IMAGE).read(second), IMAGE)
    p.timg2col(left, first)
    with pytest.raises(tw.SimulationError, match=r"overlapping live tiles.*read afterwards"):
        p.simulate(x=IMAGE)


def test_unused_space_in_a_tile_cannot_be_read():
    p = Program(flags="auto")
    x, tile = p.input("x", GlobalTensor("half", (16, 16))), MatrixTile("Mat", "half", (16, 16))
    p.tload(tile, x)
    p.bind(tile, 8, 16)
    p.tload(tile, x.part((0, 0), (8, 16)))
    p.bind(tile, 16, 16)
    p.tmov(MatrixTile("Left", "half", (16, 16)), tile)
    with pytest.raises(tw.SimulationError, match="read of unwritten data"):
        p.simulate(x=np.ones((16, 16), "f2"))


def test_automatic_placement_shares_bytes_between_lifetimes_and_ignores_tassign():
    def copies(order):
        p, shape = Program(placement="auto", flags="auto"), (256, 256)
        x, y = p.input("x", GlobalTensor("half", shape)), p.output("y", GlobalTensor("half", shape))
        tiles = [MatrixTile("Vec", "half", shape) for _ in range(2)]  # each is two thirds of the buffer
        p.tassign(tiles[0], 7)
        for index, is_store in order:
            p.tstore(y, tiles[index]) if is_store else p.tload(tiles[index], x)
        return p.simulate(x=np.eye(256, dtype="f2")).outputs["y"]

    np.testing.assert_array_equal(copies([(0, False), (0, True), (1, False), (1, True)]), np.eye(256))
    with pytest.raises(tw.InputError, match="262,144 bytes of UB"):
        copies([(0, False), (1, False), (0, True), (1, True)])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.booleans()), max_size=6), st.integers(1, 9), st.booleans()
)
def test_automatic_flags_order_any_program(moves, stages, primed_inside):
    p = Program(flags="auto")
    x, y = p.input("x", GlobalTensor("float", (8, 8))), p.output("y", GlobalTensor("float", (8, 8)))
    ring = p.ring(MatrixTile("Vec", "float", (1, 8)), stages)
    if not primed_inside:
        with p.loop("stage", stages) as stage:
            p.tload(ring[stage], x.part((0, 0), (1, 8)))
    with p.loop("i", 8) as i:
        p.tload(ring[i], x.part((i, 0), (1, 8)))
        for is_store, ahead, sometimes in moves:
            with p.when(i % 2 if sometimes else 1):
                tile = ring[i + ahead * (not primed_inside)]
                p.tstore(y.part((i, 0), (1, 8)), tile) if is_store else p.tload(tile, x.part((i, 0), (1, 8)))
        p.tstore(y.part((i, 0), (1, 8)), ring[i])
    np.testing.assert_array_equal(p.simulate(x=np.eye(8, dtype="f4")).outputs["y"], np.eye(8))


def test_only_a5_converts_as_it_loads():
    images = np.random.default_rng(0).standard_normal((1, 5, 16, 16)).astype("f2")

    def load(machine):
        p, tile = Program(machine), image_tile()
        p.tload(tile, p.input("x", GlobalTensor("half", (1, 16, 16, 5), layout="NHWC")))
        return p.simulate(x=images.transpose(0, 2, 3, 1)).read(tile)

    np.testing.assert_array_equal(load("ascend-a5"), to_format(images, "NC1HWC0"))
    with pytest.raises(tw.InputError, match="illegal layout 'NHWC'"):
        load("ascend-a2")


def test_illegal_operands_are_named():
    p, x = started("auto")
    left, right = MatrixTile("Left", "half", (16, 16)), MatrixTile("Right", "half", (16, 32))
    acc = MatrixTile("Acc", "float", (16, 16))
    for mistake, words in [
        (lambda: p.tload(ConvTile("Vec", "half", 4096, "NC1HWC0", ConvTileShape(*SHAPE)), x), "illegal location 'Vec'"),
        (lambda: p.timg2col(right, image_tile()), "illegal location 'Right'"),
        (lambda: p.textract(right, image_tile()), "illegal layout 'NC1HWC0'"),
        (lambda: p.tmatmul(acc, left, right), "does not give"),
        (lambda: p.tstore(x, acc), "`output`"),
        (lambda: p.set_flag("MTE2", "M", 8), "illegal event"),
        (lambda: p.input("x; y", GlobalTensor("half", (4,))), "cannot be a name"),
        (lambda: p.simulate(x=IMAGE.astype("f4")), "must be float16"),
        (lambda: GlobalTensor("half", (4, 4), (4, 2)), "do not suit"),
    ]:
        with pytest.raises(tw.InputError, match=words):
            mistake()


def test_a_part_outside_its_tensor_and_an_endless_program_are_refused():
    p, x = started("auto")
    p.tload(image_tile(), x.part((0, 0, 1, 0, 0), SHAPE))
    with pytest.raises(tw.SimulationError, match="overrun"):
        p.simulate(x=IMAGE)
    with p.loop("i", 10**12):
        p.pipe_barrier()
    with pytest.raises(tw.InputError, match="the simulator takes 20,000,000"):
        p.simulate(x=IMAGE)


def test_a_variable_ends_with_its_loop():
    p, x = started("auto")
    with p.loop("i", 1) as i:
        p.pipe_barrier()
    p.tload(image_tile(), x.part((i, 0, 0, 0, 0), SHAPE))
    with pytest.raises(tw.InputError, match="i is used outside"):
        p.source()


@pytest.mark.parametrize(
    ("layout", "shape", "plain"),
    [
        ("NC1HWC0", (2, 20, 3, 4), "NCHW"),
        ("FRACTAL_Z", (20, 20, 3, 2), "NCHW"),
        ("NDC1HWC0", (1, 20, 2, 3, 4), "NCDHW"),
        ("FRACTAL_Z_3D", (20, 20, 2, 3, 2), "NCDHW"),
    ],
)
def test_each_layout_loads_as_stored_on_a2_and_from_a_plain_one_on_a5(layout, shape, plain):
    logical = np.random.default_rng(0).standard_normal(shape).astype("f2")
    stored = to_format(logical, layout)
    for machine, array, source in (("ascend-a2", stored, layout), ("ascend-a5", logical, plain)):
        p, tile = Program(machine), ConvTile("Mat", "half", stored.size, layout, ConvTileShape(*stored.shape))
        p.tload(tile, p.input("x", GlobalTensor("half", array.shape, layout=source)))
        np.testing.assert_array_equal(p.simulate(x=array).read(tile), stored)


@pytest.mark.parametrize(
    ("machine", "layout", "expected"),
    [
        ("ascend-a2", "NZ", lambda rows: rows.reshape(2, 16, 2, 16).transpose(2, 0, 1, 3)),
        ("ascend-a2", "NDC1HWC0", lambda rows: to_format(rows.T.reshape(1, 32, 1, 4, 8), "NDC1HWC0")),
        ("ascend-a5", "NHWC", lambda rows: rows.reshape(2, 4, 4, 32)),
        ("ascend-a5", "NCHW", lambda rows: rows.reshape(2, 4, 4, 32).transpose(0, 3, 1, 2)),
        ("ascend-a5", "NCDHW", lambda rows: rows.T.reshape(1, 32, 2, 4, 4)),
    ],
)
def test_sums_are_stored_in_each_layout_of_their_machine(machine, layout, expected):
    rows = np.arange(1024, dtype="f2").reshape(32, 32)

    def stored(machine):
        p, operands = Program(machine, flags="auto"), [MatrixTile(side, "half", (32, 32)) for side in ("Left", "Right")]
        for name, operand in zip("ab", operands, strict=True):
            p.tload(staged := MatrixTile("Mat", "half", (32, 32)), p.input(name, GlobalTensor("half", (32, 32))))
            p.tmov(operand, staged)
        p.tmatmul(acc := MatrixTile("Acc", "float", (32, 32)), *operands)
        p.tstore(p.output("y", GlobalTensor("half", expected(rows).shape, layout=layout)), acc)
        return p.simulate(a=rows, b=np.eye(32, dtype="f2")).outputs["y"]

    np.testing.assert_array_equal(stored(machine), expected(rows))
    if layout != "NZ":
        with pytest.raises(tw.InputError, match="illegal layout"):
            stored("ascend-a2" if machine == "ascend-a5" else "ascend-a5")

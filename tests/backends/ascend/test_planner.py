import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import check_conv2d, check_matmul

import tilewright as tw
from tilewright.scalar.activations import ACTIVATIONS

MACHINES = st.sampled_from(["ascend-a2", "ascend-a5"])
TYPES = st.sampled_from([("f16", "f16", "f32"), ("bf16", "bf16", "bf16"), ("f32", "f32", "f32"), ("f16", "f32", "f16")])
SMALL_BLOCKS = st.fixed_dictionaries(
    {
        "block_m": st.sampled_from([16, 32, 48]),
        "block_n": st.sampled_from([16, 32]),
        "block_k": st.sampled_from([16, 48, 64]),
        "chunk": st.sampled_from([16, 32]),
        "stages": st.sampled_from([1, 2]),
        "cores": st.sampled_from([1, 3]),
    }
)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=120)
@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 11), st.integers(1, 40), st.integers(1, 36)),
    groups=st.sampled_from([1, 1, 2]),
    taps=pairs(1, 4),
    stride=pairs(1, 3),
    dilation=pairs(1, 3),
    padding=st.tuples(*[st.integers(0, 4)] * 4),
    overrides=st.none() | SMALL_BLOCKS,
    within_row=st.booleans(),
    dtypes=TYPES,
    bias=st.booleans(),
    activation=st.sampled_from([None, "relu"]),
    machine=MACHINES,
)
def test_convolutions_equal_float64(sizes, groups, taps, overrides, within_row, **options):
    images, channels, height, width, filters = sizes
    for axis, extent in enumerate((height, width)):
        assume((taps[axis] - 1) * options["dilation"][axis] < extent + sum(options["padding"][2 * axis :][:2]))
    x, w = (images, channels * groups, height, width), (filters * groups, channels, *taps)
    check_conv2d(x, w, overrides=overrides and {**overrides, "within_row": within_row}, **options)


@settings(max_examples=40)
@given(st.tuples(*[st.integers(1, 90)] * 3), st.none() | SMALL_BLOCKS, TYPES, st.booleans(), st.booleans(), MACHINES)
def test_matmuls_equal_float64(sizes, overrides, dtypes, bias, batched, machine):
    (m, n, k), batch = sizes, (2,) * batched
    options = {"bias": (n,), "activation": "relu"} if bias else {}
    check_matmul((*batch, m, k), (*batch, k, n), dtypes=dtypes, overrides=overrides, machine=machine, **options)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((1, 3, 3, 9000), (4, 3, 3, 3), {"padding": (1, 1, 1, 1)}),  # whole rows do not fit L1
        ((1, 2, 4, 4), (3, 2, 2, 2), {"padding": (300, 0, 0, 300), "dilation": (255, 255), "stride": (9, 9)}),
        ((1, 2, 40, 40), (3, 2, 25, 25), {}),  # nor do two stages
        ((1, 8, 9, 9), (8, 1, 3, 3), {"bias": True, "prepack": True}),
        ((2, 0, 5, 5), (3, 0, 3, 3), {"bias": True}),
        ((0, 4, 5, 5), (3, 4, 3, 3), {}),
        ((1, 5, 6, 7), (3, 5, 3, 3), {"channels_last": (False,) * 3, "storages": ("reversed", "strided", "padded")}),
    ],
)
def test_awkward_convolutions(x, w, options):
    if not x[1]:
        out = tw.conv2d(np.ones(x, "f2"), np.ones(w, "f2"), bias=np.arange(3, dtype="f2"), machine="ascend-a2")
        assert (out == np.arange(3)[:, None, None]).all()
    else:
        check_conv2d(x, w, dtypes=("f16", "f16", "f32"), machine="ascend-a2", **options)


@pytest.mark.parametrize(("a", "b"), [((5, 0), (0, 7)), ((0, 4), (4, 7)), ((40,), (40, 7)), ((3, 1, 5, 9), (2, 9, 4))])
def test_awkward_matmuls(a, b):
    check_matmul(a, b, storages=("transposed" if len(a) > 1 else "dense", "dense", "padded"), machine="ascend-a2")


def test_int8_is_exact():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (70, 3000), np.int8), rng.integers(-128, 128, (3000, 50), np.int8)
    bias = rng.integers(-(2**30), 2**30, 50, np.int32)
    expected = np.maximum(a.astype(np.int64) @ b + bias, 0)
    np.testing.assert_array_equal(tw.matmul(a, b, bias=bias, activation="relu", machine="ascend-a2"), expected)
    out = tw.conv2d(
        a.T.reshape(1, 3000, 7, 10), b.T[..., None, None], bias=bias, activation="relu", machine="ascend-a5"
    )
    np.testing.assert_array_equal(out.reshape(50, 70).T, expected)


def test_a_nan_reaches_only_its_own_outputs():
    """It stays behind in every stage, where later and smaller tiles must not see it."""
    x, w = np.ones((2, 20, 7, 7), "f2"), np.ones((20, 20, 3, 3), "f2")
    x[0] = np.nan
    plan = tw.plan(tw.conv2d, (x, w), machine="ascend-a2", overrides={"cores": 1, "block_m": 16, "chunk": 16})
    out = tw.conv2d(x, w, plan=plan)
    assert np.isnan(out[0]).all() and (out[1] == 180).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"out_dtype": "f64"}, "not f64"),
        ({"precision": "tf32"}, "tf32"),
    ],
)
def test_other_types_are_refused_by_name(options, words):
    with pytest.raises(tw.PlanError, match=words):
        tw.matmul(np.ones((4, 4), "f2"), np.ones((4, 4), "f2"), machine="ascend-a2", **options)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_every_epilogue(activation):
    random = np.random.default_rng(0)
    a, b, bias, residual = (random.standard_normal(shape).astype("f2") for shape in ((37, 24), (24, 45), 45, (37, 45)))
    x, w, skip = (random.standard_normal(shape).astype("f2") for shape in ((2, 5, 7, 6), (45, 5, 3, 3), (2, 45, 5, 4)))
    options = {"bias": bias, "activation": activation, "out_dtype": "f32"}
    for call, operands, more in (
        (tw.matmul, (a, b), {"alpha": 0.3, "residual": residual}),
        (tw.conv2d, (x, w), {"residual": skip}),
    ):
        ours, expected = (call(*operands, **options, **more, machine=machine) for machine in ("ascend-a2", "cpu"))
        np.testing.assert_allclose(ours, expected, 1e-5, 1e-5)


def test_what_the_machine_cannot_do_is_refused_with_the_limit():
    with pytest.raises(tw.PlanError, match=r"stride is 64, and must lie in 1\.\.63"):
        tw.plan("conv:n=1,c=16,h=200,w=200,k=16,r=3,s=3,stride=64", machine="ascend-a2")
    with pytest.raises(tw.PlanError, match="bytes of L0C, which has 131,072"):
        tw.plan("512x512x512", machine="ascend-a2", overrides={"block_m": 256, "block_n": 256})
    huge = np.broadcast_to(np.float16(1), (8192, 8192))
    with pytest.raises(tw.InputError, match="over the simulator's limit"):
        tw.matmul(huge, huge, machine="ascend-a2")


@pytest.mark.parametrize(
    "workload",
    [
        "1024x1024x1024",
        "16x4096x1024",
        "3000x500x72",
        "conv:n=1,c=64,h=56,w=56,k=64,r=3,s=3,padding=1",
        "conv:n=2,c=3,h=224,w=224,k=64,r=7,s=7,stride=2,padding=3",
        "conv:n=8,c=512,h=7,w=7,k=2048,r=1,s=1",
    ],
)
def test_the_price_follows_the_simulator(workload):
    plan = tw.plan(workload, machine="ascend-a2")
    assert plan.predicted_seconds == pytest.approx(plan._schedule.simulate(None).seconds, rel=0.15)


def test_a_saved_plan_prints_the_same_loops():
    plan = tw.plan("conv:n=32,c=256,h=28,w=28,k=256,r=3,s=3,padding=1", machine="ascend-a2")
    source = plan.source()
    assert source.count("TIMG2COL<") == 1 and source.count("for (") >= 2
    assert tw.Plan.from_json(plan.to_json()).source() == source

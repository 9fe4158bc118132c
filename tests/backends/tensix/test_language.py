"""Tile programs, attention and convolution on Tensix agree with their Python run."""

import ml_dtypes
import numpy as np
import pytest
from kernel_cases import ATTENTIONS, CASES, agree, check_attention
from metalium_support import needs_metalium, on_metalium
from random_kernels import RandomKernel

import tilewright as tw

MACHINES = ("n150", "p150")


@pytest.mark.parametrize("name", CASES)
def test_the_examples(name):
    call, arguments = CASES[name]()
    call(*arguments, machine=MACHINES[len(name) % 2])
    agree(name, arguments)


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention(kind):
    check_attention(kind, MACHINES[len(kind) % 2], 2e-2)


@pytest.mark.parametrize("seed", [0, 3, 4])
def test_random_programs(seed):
    drawn = RandomKernel(seed)
    memories = drawn.memories()
    drawn.kernel(*drawn.arguments(memories), machine=MACHINES[seed % 2])
    drawn.check(memories, drawn.expected())


@pytest.mark.parametrize(
    "options", [{"padding": 1, "activation": "silu"}, {"stride": 2, "dilation": (1, 2), "padding": (0, 3), "groups": 2}]
)
def test_convolution(options):
    random = np.random.default_rng(0)
    shapes = (2, 20, 6, 7), (36, 20 // options.get("groups", 1), 3, 2), 36
    x, w, bias = (random.integers(-3, 4, shape).astype(ml_dtypes.bfloat16) for shape in shapes)
    ours, expected = (tw.conv2d(x, w, bias=bias, out_dtype="f32", machine=each, **options) for each in ("n150", "cpu"))
    np.testing.assert_allclose(ours, expected, 1e-5, 1e-5)


def test_a_row_of_cores_multicasts_what_it_shares():
    call, arguments = CASES["gated_mlp"]()
    overrides = {"block_rows": 32, "block_columns": 32, "block_depth": 32, "grid": "1x3", "share": "columns"}
    plan = tw.plan(call, arguments, machine="n150", overrides=overrides)
    assert "each row multicasts x" in plan.explain()
    call(*arguments, machine="n150", plan=plan)
    agree("gated_mlp", arguments)
    with pytest.raises(tw.PlanError, match="3 tiles along columns are no multiple of the 2 cores"):
        tw.plan(call, arguments, machine="n150", overrides=overrides | {"grid": "1x2"})


def small_plan(call, arguments, machine, options=None, **overrides):
    """Metalium's simulator is slow, and slower for every core."""
    return tw.plan(
        call, arguments, options, machine=machine, overrides={"grid": "1x2", "share": "none", **overrides}
    )._schedule


@needs_metalium
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("machine", MACHINES)
def test_the_examples_on_metalium(tmp_path, machine, name):
    call, arguments = CASES[name]()
    arrays, scalars = (
        [each for each in arguments if isinstance(each, np.ndarray) == wanted] for wanted in (True, False)
    )
    shared = {"block_columns": 32, "grid": "1x3", "share": "columns"} if name == "gated_mlp" else {}
    results = on_metalium(tmp_path, small_plan(call, arguments, machine, **shared), arrays, scalars)
    agree(name, results, 2e-2 if "attention" in name else 3e-3)


@needs_metalium
@pytest.mark.parametrize("machine", MACHINES)
def test_attention_on_metalium(tmp_path, machine):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 40, 32)).astype(ml_dtypes.bfloat16)
    options = {"causal": True, "lengths": np.array([37], "i4")}
    staged = small_plan(tw.attention, (q, k, v), machine, options)
    program, given = staged.schedules[0].problem, {"q": q, "k": k, "v": v, "out": np.zeros_like(q), **options}
    arrays = [given[name].reshape(tensor.shape) for name, tensor in zip(program.names, program.tensors, strict=True)]
    ours = on_metalium(tmp_path, staged.schedules[0], arrays)[program.names.index("out")]
    np.testing.assert_allclose(ours.reshape(q.shape), tw.attention(q, k, v, **options).astype(float), 0, 3e-2)


@needs_metalium
@pytest.mark.parametrize("machine", MACHINES)
def test_convolution_on_metalium(tmp_path, machine):
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, shape).astype(ml_dtypes.bfloat16) for shape in ((1, 20, 6, 7), (24, 20, 2, 2)))
    expected = tw.conv2d(x, w, padding=1, out_dtype="f32")
    schedule = small_plan(tw.conv2d, (x, w), machine, {"padding": 1, "out_dtype": "f32"})
    ours = on_metalium(tmp_path, schedule, [x, w, np.zeros_like(expected)])[2]
    np.testing.assert_allclose(ours, schedule.matrices([x, w, expected])[2], 0, 0.1)

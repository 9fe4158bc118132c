"""Map and reduce kernels against the NumPy meaning of the same graph, which constant folding computes."""

import numpy as np
import pytest
from models import run_graph
from support import DTYPES, EPSILONS

from tilewright.api.model_plan import ModelPlan
from tilewright.backends.cuda import nvrtc
from tilewright.dtypes import DType
from tilewright.graph import operators
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant, value_of
from tilewright.graph.windows import pool
from tilewright.ops.conv import Window
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import library_of
from tilewright.runtime.machines import find_machine
from tilewright.scalar.expr import apply
from tilewright.scalar.functions import FUNCTIONS, modulo

NUMPY = library_of(np.ndarray)


def graph_of(build, arrays):
    g = Builder()
    inputs = [g.input(str(i), NUMPY.describe(NUMPY.inspect(x)[2], "x")[0]) for i, x in enumerate(arrays)]
    result = build(g, *inputs)
    return g.graph({"y": g.output(result, Tensor.dense(result.dtype, result.shape))})


def plan(build, arrays, machine):
    return ModelPlan.of(graph_of(build, arrays), find_machine(machine))


def check(device, build, *arrays, tolerance=1e-5):
    actual = run_graph(graph_of(build, arrays), device, arrays)["y"]
    expected = value_of(build(Builder(), *map(constant, arrays)))
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)


def normal(*shape, dtype="f32"):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(DTYPES[dtype])


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((5, 3), [1], "f32"),
        ((700, 768), [1], "bf16"),
        ((3, 50257), [1], "f32"),
        ((3, 197, 40), [1], "f16"),
        ((3000, 6), [0], "f64"),
        ((4, 9, 5, 12), [1, 3], "f32"),
        ((300, 400), [0, 1], "f32"),
    ],
)
def test_softmax_over_rows_of_every_kind(device, shape, axes, dtype):
    def build(g, x):
        return g.map(lambda x: x * shape[axes[0]], operators.softmax(g, x, axes))

    check(device, build, normal(*shape, dtype=dtype), tolerance=64 * EPSILONS[dtype] if "16" not in dtype else 0.02)


@pytest.mark.parametrize("op", ["row_sum", "row_max", "row_min"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_integers_are_exact(device, op, axis):
    x = np.random.default_rng(0).integers(2**40, 2**41, (37, 70)) * (-1 if op == "row_max" else 1)
    check(device, lambda g, x: g.reduce(op, x, [axis]), x, tolerance=0)


def test_few_long_columns_are_summed_in_parts_so_that_many_workers_share_them(device):
    def build(g, x):
        return g.reduce("row_sum", x, [0, 1])

    x = normal(60, 100, 24)
    rows = [
        step.schedule.problem.out.size // step.schedule.problem.row_length
        for step in plan(build, [x], device)._program.steps
    ]
    assert rows == [24 * 75, 24]
    check(device, build, x, tolerance=1e-3)


def test_maps_read_any_strides(device):
    def build(g, x, y, z):
        return g.map(lambda x, y, z: x * y + z, x, y, z)

    check(device, build, normal(6, 5000)[::-1, 1:4097], normal(4096, 6).T, normal(6, 1, dtype="f16"))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_every_function_of_a_real(device, dtype):
    names = "abs ceil cos erf exp expm1 floor log log1p round rsqrt sign sin softplus sqrt tanh is_nan"
    x = np.array([*np.linspace(-3, 3, 25), 1e-9, 30, np.nan], DTYPES[dtype])

    def build(g, x):
        results = [g.map(FUNCTIONS[name], x) for name in names.split()]
        return g.concat([*results, g.map(FUNCTIONS["pow"], 1.5, x), g.map(modulo, x, -0.7)], 0)

    check(device, build, x, tolerance=64 * EPSILONS[dtype])


@pytest.mark.parametrize("name", ["sin", "cos", "log", "pow"])
def test_the_cpus_own_functions_are_within_an_ulp(name):
    rng = np.random.default_rng(0)
    special = np.float32([0, -0.0, 1, -1, -2, 0.5, 3, np.inf, -np.inf, np.nan, 1e-45, 3e38, np.pi, 2**22 - 1, 2**22])
    anywhere = rng.integers(0, 2**32, 3000, np.uint32).view(np.float32)
    x = np.concatenate([anywhere, np.float32(np.arange(3000) * 57 * np.pi / 2), np.repeat(special, len(special))])
    y = np.concatenate([rng.standard_normal(6000, np.float32) * 3, np.tile(special, len(special))])
    given = [x, y] if name == "pow" else [x]
    actual = run_graph(graph_of(lambda g, *views: g.map(FUNCTIONS[name], *views), given), "cpu", given)["y"]
    with np.errstate(all="ignore"):
        expected = np.float32(getattr(np, name)(*(each.astype(float) for each in given)))
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~known)
    assert abs(actual.view(np.int32) - expected.view(np.int32).astype(int))[known].max() <= 1


@pytest.mark.parametrize("width", [3, 21])
def test_the_cpu_walks_a_maps_last_axis_as_a_row(width):
    def build(g, table, index, scale):
        rows = g.lookup(table.swap(0, 1).unsqueeze(0).broadcast((37, width, 9)), [index])
        return g.map(lambda x, y: x * y, rows, scale)

    check("cpu", build, normal(9, width), np.arange(37)[:, None] % 9, normal(37, 1))


def test_integer_division_never_traps(device):
    x, y = np.array([7, -7, 7, 5, -(2**63)]), np.array([2, 2, -2, 0, -1])
    check(
        device,
        lambda g, x, y: g.concat([g.map(modulo, x, y), g.map(lambda *xy: apply("quotient", *xy), x, y)], 0),
        x,
        y,
    )


def test_random_integers(device):
    keys, counters = np.arange(-9, 10)[:, None] * (2**59 - 1), np.arange(37) ** 6
    check(device, lambda g, *given: g.map(lambda *both: apply("random", *both), *given), keys, counters, tolerance=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_gathers_clamp_their_indices(device, axis):
    def build(g, x, index):
        return g.lookup(x.swap(axis, 1).unsqueeze(axis).broadcast((24, 24, 24)), [index.unsqueeze(1 - axis)])

    check(device, build, normal(24, 24), np.arange(-30, 42, 3, dtype=np.int32))


@pytest.mark.parametrize("op", ["row_max", "row_sum"])
def test_pooling_in_channels_last(device, op):
    x = normal(2, 9, 8, 24, dtype="bf16").transpose(0, 3, 1, 2)
    check(device, lambda g, x: pool(g, op, x, (3, 3), [Window(2, 1, 1, 1)] * 2), x, tolerance=0.01)


def test_a_gpu_reduce_compiles_without_spilling():
    def build(g, table, index):
        return g.cast(operators.standardise(g, operators.take(g, table, 0, [index]), [-1], 1e-5)[0], DType.bf16)

    sources = plan(build, [normal(9, 768, dtype="bf16"), np.zeros(4096, np.int64)], "h100")._sources()
    assert " 0 bytes stack frame, 0 bytes spill" in nvrtc.compile_cubin(sources["step1_1_sweep.cu"], 90)[1]

"""The language as its users meet it: calls, plans, errors, and the examples."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang as tl
from tilewright.backends.cuda import nvrtc
from tilewright.frontends.pytorch.backend import backend as own_backend

EXAMPLES = Path(__file__).parents[2] / "examples" / "kernels"
FACTOR = 2.0


@tl.kernel
def scaled_product(a, b, out, scale, *, relu=False):
    for rows, columns in tl.parallel(tl.tiles(a.shape[0]), tl.tiles(b.shape[1])):
        acc = tl.zeros((rows, columns))
        for depth in tl.tiles(a.shape[1]):
            acc += a[rows, depth] @ b[depth, columns]
        out[rows, columns] = (tl.relu(acc) if relu else acc) * scale


@tl.kernel
def times_factor(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        out[rows] = x[rows] * FACTOR


def operands(m=70, n=50, k=33):
    rng = np.random.default_rng(0)
    return *(rng.integers(-3, 4, shape).astype(np.float32) for shape in ((m, k), (k, n))), np.zeros((m, n), np.float32)


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_examples_check_themselves(file, capsys):
    try:
        runpy.run_path(str(file), run_name="__main__")
    finally:
        torch.set_default_device(None)
    assert "match" in capsys.readouterr().out
    assert len(file.read_text().splitlines()) < 90


def test_the_examples_neither_spill_nor_serialise():
    q, x = torch.empty(2, 8, 2048, 128).bfloat16(), torch.empty(4096, 4096).bfloat16()
    for name, arguments in ("causal_attention", (q, q, q, q, 0.1)), ("matmul_epilogue", (x, x, x[0], x[0], x, x)):
        kernel = runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]
        (launch,) = tw.plan(kernel, arguments, machine="h100")._schedule.launches()
        report = nvrtc.compile_cubin(launch.source, 90)[1]
        assert " 0 bytes spill stores" in report and "serialized" not in report


@pytest.mark.parametrize("machine", [None, "python"])
def test_scalars_constants_and_keywords(machine):
    a, b, out = operands()
    scaled_product(a, b, out, 2, machine=machine)
    np.testing.assert_array_equal(out, a @ b * 2)
    scaled_product(a, b, scale=0.5, out=out, relu=True, machine=machine)
    np.testing.assert_array_equal(out, np.maximum(a @ b, 0) / 2)


@pytest.mark.parametrize("shape", [(0, 5, 3), (4, 0, 3), (4, 5, 0), (1, 1, 1)])
def test_empty_and_single_extents(shape, device):
    a, b, out = (torch.from_numpy(each + 1).to(device) for each in operands(*shape))
    scaled_product(a, b, out, 1.0)
    assert torch.equal(out, a @ b)


def test_the_python_run_prints_tiles(capsys):
    @tl.kernel
    def noisy(x, out):
        for rows in tl.parallel(tl.tiles(x.shape[0], size=2)):
            print(rows, x[rows] + 1, float(x[rows].sum()))
            out[rows] = x[rows]

    noisy(np.arange(3, dtype=np.float32), np.zeros(3, np.float32), machine="python")
    assert capsys.readouterr().out == "0:2 [1. 2.] 1.0\n2:3 [3.] 2.0\n"


def test_arrays_of_two_libraries():
    times_factor(torch.ones(4), out := np.zeros(4, np.float32))
    assert out.tolist() == [2] * 4


def test_a_changed_global_is_seen(monkeypatch):
    x, out = np.ones(4, np.float32), np.zeros(4, np.float32)
    times_factor(x, out)
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    times_factor(x, out)
    assert out.tolist() == [3] * 4


@pytest.mark.parametrize("machine", [None, "python"])
def test_an_output_may_overlap_an_input(machine):
    x = np.arange(300, dtype=np.float32)
    times_factor(x[:-1], x[1:], machine=machine)
    np.testing.assert_array_equal(x[1:], np.arange(299) * 2)


@pytest.mark.parametrize(
    "name",
    ["exp", "exp2", "log", "sqrt", "rsqrt", "floor", "sin", "cos", "tanh", "erf", "sigmoid", "relu", "gelu", "silu"],
)
def test_functions(name, device):
    @tl.kernel
    def applied(x, out):
        for part in tl.parallel(tl.tiles(x.shape[0])):
            out[part] = getattr(tl, name)(x[part])

    x = torch.cat([torch.linspace(-20, 20, 997), torch.tensor([0, torch.inf, -200, 200, torch.nan])]).to(device)
    applied(x, out := torch.empty_like(x))
    expected = (getattr(torch, name, None) or getattr(torch.nn.functional, name))(x.double()).float()
    known = ~expected.isnan() | x.isnan() | (x < 0)
    torch.testing.assert_close(out[known], expected[known], equal_nan=True, atol=2e-6, rtol=4e-6)


@pytest.mark.parametrize("machine", ["cpu", "h100", "a100"])
def test_it_is_planned_like_everything_else(machine):
    arguments = (*operands(300, 200, 100), 1.0)
    plan = tw.plan(scaled_product, arguments, machine=machine, overrides={"block_depth": "32"})
    assert "block_depth=32" in plan.explain() and "Tiles, rings and groups" in plan.explain()
    assert "scaled_product" in plan._page()
    assert tw.Plan.from_json(plan.to_json()).source() == plan.source()
    with pytest.raises(tw.InputError, match="block_depth"):
        tw.plan(scaled_product, arguments, machine=machine, overrides={"block_k": 32})


def test_a_saved_or_tuned_plan_pins_other_shapes():
    plan = tw.Plan.from_json(tw.plan(scaled_product, (*operands(20, 20, 20), 1.0), machine="cpu", tune=True).to_json())
    a, b, out = operands()
    scaled_product(a, b, out, 1.0, plan=plan)
    np.testing.assert_array_equal(out, a @ b)
    with pytest.raises(tw.PlanError, match="the plan is for scaled_product"):
        times_factor(a, a.copy(), plan=plan)


def test_a_damaged_plan_is_refused():
    text = tw.plan(scaled_product, (*operands(), 1.0), machine="h100").to_json()
    for old, new in ('"op": "dot"', '"op": "system"'), ('"text": "rows"', '"text": "a; b"'):
        with pytest.raises(tw.InputError, match="not a whole"):
            tw.Plan.from_json(text.replace(old, new))


@pytest.mark.parametrize("machine", ["cpu", "h100"])
def test_neighbouring_sizes_and_any_scalar_share_a_kernel(machine):
    sources = {
        tw.plan(scaled_product, (*operands(m, 256, 256), m / 7), machine=machine).source() for m in (1001, 1003, 1015)
    }
    assert len(sources) == 1


@pytest.mark.parametrize("backend", ["aot_eager", own_backend], ids=["aot_eager", "tilewright"])
def test_inside_torch_compile_with_no_graph_break(backend, device):
    def layer(a, b, scale):
        out = a.new_empty(a.shape[0], b.shape[1])
        scaled_product(a + 1, b, out, scale, relu=True)
        return out - 1

    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for rows, scale in (70, 2.0), (41, 0.5), (23, 0.25):
        a, b, _ = (torch.from_numpy(each).to(device) for each in operands(rows))
        assert torch.equal(compiled(a, b, scale), ((a + 1) @ b).relu() * scale - 1)
    torch.compiler.reset()


def mismatched(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        out[rows] = x[rows] @ x[rows]  # cannot be multiplied.*transpose it


def branching(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        if x[rows].sum() > 0:  # use tl.where
            out[rows] = x[rows]


def racing(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        out[0] = x[rows].sum(0)  # must depend on the loop


def reading_its_output(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        out[rows] = out[rows] + x[rows]  # both read and written


def counting(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        count, total = 0, x[rows]
        for _ in tl.range(3):  # `count` changes in this loop
            count, total = count + 1, total + total
        out[rows] = total * count


def breaking(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        total = x[rows]
        for _ in tl.range(3):  # left by break
            total = total * 2
            break
        out[rows] = total


def escaping(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        for step in tl.range(3):
            last = x[rows] * step
        out[rows] = last  # inside a loop that has ended


def changing_type(x, out):
    for rows in tl.parallel(tl.tiles(x.shape[0])):
        total = tl.zeros((rows, 1))
        for _ in tl.range(3):
            total = total + x[rows]  # starts as f32 .rows, 1., but becomes
        out[rows] = total


def carrying_across(x, out):
    total = tl.zeros(8)
    for row in tl.parallel(x.shape[0]):  # cannot pass values on
        total = total + x[row]
        out[row] = total


@pytest.mark.parametrize(
    "function",
    [mismatched, branching, racing, reading_its_output, counting, breaking, escaping, changing_type, carrying_across],
)
def test_errors_point_at_the_line(function):
    lines = Path(__file__).read_text().splitlines()
    number = next(at for at in range(function.__code__.co_firstlineno, len(lines)) if "  # " in lines[at])
    with pytest.raises(tw.InputError, match=rf"test_language.py:{number + 1}: .*{lines[number].split('  # ')[1]}"):
        tl.kernel(function)(np.ones((20, 8), np.float32), np.ones((20, 8), np.float32))


def test_bad_calls():
    a, b, out = operands()
    with pytest.raises(tw.InputError, match="do not fit kernel scaled_product"):
        scaled_product(a, b)
    with pytest.raises(tw.InputError, match="beyond 2"):
        scaled_product(a, b, out, 2**60)
    with pytest.raises(tw.InputError, match="may share memory"):
        scaled_product(a, b, torch.zeros(1, 1).expand(70, 50), 1.0)
    with pytest.raises(tw.InputError, match="has no gradient"):
        scaled_product(torch.ones(70, 33, requires_grad=True), b, out, 1.0)
    with pytest.raises(tw.PlanError, match=r"tl\.tiles"):
        tw.plan(times_factor, (np.empty((2, 2**23), np.float32),) * 2, machine="h100")


@tl.kernel
def narrow_product(a, b, out):
    for rows in tl.parallel(tl.tiles(a.shape[0])):
        out[rows, :] = a[rows, :] @ b[:, :]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("width", [48, 64, 96])
def test_a_product_is_stored_as_bytes(device, dtype, width):
    a, b = (torch.randint(-1, 2, shape, device=device).bfloat16() for shape in ((200, 16), (16, width)))
    narrow_product(a, b, out := torch.empty(200, width, dtype=dtype, device=device))
    assert torch.equal(out.float(), (a @ b).float())

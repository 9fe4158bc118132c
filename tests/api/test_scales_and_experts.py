"""fp8 and int8 operands with scales, and experts: on the CPU, on the event engine as an A100 would, and on a GPU."""

import random

import ml_dtypes
import numpy as np
import pytest
import torch
from support import DTYPES, FP8_SUMS, Guarded, activate, any_candidate, assert_close, to_float64
from tile_engine import run_on_engine

import tilewright as tw
from tilewright import lang as tl
from tilewright.backends.cuda.nvrtc import compile_cubin
from tilewright.frontends.eager.extended_matmul import ARRAYS

RNG = np.random.default_rng(0)
FP8 = ml_dtypes.float8_e4m3fn
CAPABILITIES = {"h100": 90, "a100": 80}
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
TARGETS = pytest.mark.parametrize("target", ["cpu", "a100", CUDA])
FORMATS = "int8", "int4", "fp8", "mxfp4"


def operand(dtype, *shape):
    if dtype == "i8":
        return RNG.integers(-128, 128, shape, np.int8)
    return RNG.standard_normal(shape).astype(DTYPES.get(dtype, FP8))


def scale(*shape):
    return RNG.uniform(0.5, 2, shape).astype(np.float32)


def stretched(scales, shape):
    """One scale for each element."""
    scales = np.atleast_2d(np.asarray(1.0 if scales is None else scales, float))
    for axis in -2, -1:
        if scales.shape[axis] not in (1, shape[axis]):
            scales = scales.take(np.arange(shape[axis]) // 128, axis)
    return scales


def reference(a, b, a_scale=None, b_scale=None, offsets=None, bias=0.0, residual=0.0, activation=None, alpha=1.0):
    """The result, and the size of its terms."""
    b = to_float64(b.dequantize()) if hasattr(b, "dequantize") else b
    a, b = (x.astype(float) * stretched(scales, x.shape) for x, scales in ((a, a_scale), (b, b_scale)))
    addends = np.asarray(bias, float) + np.asarray(residual, float)
    both = activate(alpha * a @ b + addends, activation), abs(alpha * a) @ abs(b) + abs(addends)
    if offsets is None:
        return both
    rows = np.arange(len(a))
    experts = np.searchsorted(offsets, rows, "right")
    return [np.where(experts[:, None] < len(b), each[experts.clip(max=len(b) - 1), rows], 0) for each in both]


def device_of(target):
    return "cpu" if target == "a100" else target


def placed(target, x):
    """On a GPU, a NumPy array becomes a tensor with its axes in the same order."""
    if target != "cuda" or not isinstance(x, np.ndarray):
        return x
    return torch.from_numpy(x.view(f"i{x.itemsize}")).to(target).view(getattr(torch, x.dtype.name))


def run(target, a, b, out, pick=None, **options):
    if target != "a100":
        operands = placed(target, a), placed(target, b)
        options = {name: placed(target, value) for name, value in options.items()} | {"out": out}
        plan = pick and tw.plan(tw.matmul, operands, options, overrides=pick(tw.plan(tw.matmul, operands, options)))
        return tw.matmul(*operands, plan=plan, **options)
    plan = tw.plan(tw.matmul, (a, b), options | {"out": out}, machine=target)
    given = {"a": a, "b": b, "out": out} | options
    arrays = [given[name] for name in ARRAYS if name in given and not isinstance(given[name], float)]
    numbers = [value for value in options.values() if isinstance(value, float)]
    return run_on_engine(plan, arrays, [np.prod(numbers)] if numbers else [])


def check(target, a, b, dtype="f32", storage="dense", pick=None, **options):
    expected, magnitude = reference(a, b, **options)
    out = Guarded(expected.shape, dtype, storage, device_of(target))
    run(target, a, b, out.array, pick, **options)
    assert_close(out.array, expected, dtype, magnitude * (FP8_SUMS if target == "cuda" and a.dtype == FP8 else 1))
    out.assert_guards_intact()


M, N, K = 37, 150, 300
SCALES = {
    "tensor": {"a_scale": 0.5, "b_scale": scale()},
    "row": {"a_scale": scale(M, 1), "b_scale": scale(N)},
    "block": {"a_scale": scale(M, 3), "b_scale": scale(3, 2)},
    "blocks of columns": {"a_scale": 0.25, "b_scale": scale(3, N)},
}


@TARGETS
@pytest.mark.parametrize(("dtype", "kind"), [*(("fp8", kind) for kind in SCALES), ("i8", "row"), ("i8", "block")])
def test_scales(target, dtype, kind):
    options = {"bias": scale(N), "residual": scale(M, N), "activation": "relu"}
    check(target, operand(dtype, M, K), operand(dtype, N, K).T, "bf16", **SCALES[kind], **options)


@TARGETS
def test_blocks_of_a_strided_batch(target):
    a, b = operand("fp8", 2, K, 20).swapaxes(1, 2), operand("fp8", K, N)
    check(target, a, b, storage="strided", a_scale=scale(2, 20, 3), b_scale=scale(2, 3, 2))


def test_every_fp8_value_is_read_exactly():
    values, one = np.arange(256, dtype=np.uint8).view(FP8)[:, None], np.ones((1, 1), FP8)
    for product in tw.matmul(values, one), tw.matmul(one, tw.prepack(values.T)).T:
        assert product.dtype == np.float32
        np.testing.assert_array_equal(product, values.astype(np.float32))


@TARGETS
def test_sums_of_bytes_are_exact_past_24_bits(target):
    a, b, out = (
        RNG.integers(200, 256, (3, 900), np.uint8),
        RNG.integers(-128, -99, (900, 5), np.int8),
        placed(target, np.zeros((3, 5), "i4")),
    )
    run(target, a, b, out)
    assert np.array_equal(to_float64(out), a.astype(int) @ b) and abs(out).min() > 2**24


@pytest.mark.parametrize("target", ["a100", CUDA])
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_reads_the_same_packing(target, format):
    w = tw.quantize(placed(target, RNG.standard_normal((200, 70))), format)
    check(target, operand("bf16", 2, 5, 200), w, bias=scale(70))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 64, 1100])
@pytest.mark.parametrize("kind", [*FORMATS, "fp8 by block", "i8 by row"])
def test_a_gpu_reuses_its_stages_and_blocks(kind, m):
    """These sizes are too large for the event engine, and aligned for TMA."""
    n, k = 2048, 1536
    if kind in FORMATS:
        check("cuda", operand("bf16", m, k), tw.quantize(placed("cuda", operand("f32", k, n)), kind), "bf16")
    else:
        dtype, _, extent = kind.split()
        a_scale, b_scale = (scale(m, 12), scale(12, 16)) if extent == "block" else (scale(m, 1), scale(n))
        check("cuda", operand(dtype, m, k), operand(dtype, n, k).T, "bf16", a_scale=a_scale, b_scale=b_scale)


ENDS = np.array([1, 1, 4, 30, 35], np.int32)  # one row, none, a few, many; and two rows are left over
BAD_ENDS = [-5, 2**31 - 1, 7], [9, 2, 30], [0, 0, 0]


@TARGETS
@pytest.mark.parametrize(("dtype", "is_transposed"), [("f32", False), ("bf16", True)])
def test_experts(target, dtype, is_transposed):
    w = operand(dtype, 5, N, 70).swapaxes(1, 2) if is_transposed else operand(dtype, 5, 70, N)
    options = {"bias": scale(5, 1, N), "residual": scale(M, N), "activation": "silu", "alpha": 0.5}
    check(target, operand(dtype, M, 70), w, dtype, offsets=ENDS, **options)


@TARGETS
def test_quantised_experts(target):
    weights = RNG.standard_normal((5, 200, N), np.float32)
    w = tw.quantize(placed(target, weights), "int4")
    assert np.array_equal(to_float64(w.dequantize()[3]), tw.quantize(weights[3], "int4").dequantize())
    check(target, operand("f16", M, 200), w, offsets=ENDS.astype(np.int64))


@TARGETS
@pytest.mark.parametrize(("dtype", "a_scale", "b_scale"), [("fp8", (M, 3), (5, 3, 2)), ("i8", (M, 1), (5, 1, N))])
def test_experts_with_scales(target, dtype, a_scale, b_scale):
    a, w = operand(dtype, M, K), operand(dtype, 5, N, K).swapaxes(1, 2)
    check(target, a, w, offsets=ENDS, a_scale=scale(*a_scale), b_scale=scale(*b_scale))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(64))
def test_any_candidate_on_a_gpu(seed):
    rng, kind = random.Random(seed), [*FORMATS, "fp8 by block", "fp8 by row", "i8 by row", "bf16"][seed % 8]
    experts = (rng.choice([1, 3, 40]),) if kind == "bf16" or rng.random() < 0.3 else ()
    m, n = int(400 ** rng.random() + 0.5), rng.choice([1, 8]) * rng.randint(2, 80)
    k = rng.choice([16, 16, 128]) * rng.randint(1, 4 if experts else 32)
    options = {"bias": rng.choice([scale(*experts, 1, n), scale(n)]), "activation": rng.choice([None, "relu"])}
    dtype, half = rng.choice(["bf16", "bf16", "f16", "f32"]), rng.choice(["bf16", "f16"])
    options |= {"residual": operand(dtype, m, n)} if rng.random() < 0.4 else {}
    options |= {"offsets": np.sort(RNG.integers(0, m + 1, experts))} if experts else {}
    if kind in FORMATS:
        w = placed("cuda", operand("f32", *experts, k, n))
        a, b = operand(half, m, k), tw.quantize(w, kind, group=rng.choice([None, 16, 64, 256]))
    else:
        narrow, blocks = kind.split()[0], -(-k // 128) if "block" in kind else 1
        a, b = operand(narrow, m, k), operand(narrow, *experts, n, k).swapaxes(-1, -2)
        b = np.ascontiguousarray(b) if rng.random() < 0.3 else b
        columns = rng.choice([n, -(-n // 128)]) if "block" in kind else n
        scales = {"a_scale": scale(m, blocks) / 128, "b_scale": scale(*experts, blocks, columns)}
        options |= {} if kind == "bf16" else scales
    check("cuda", a, b, dtype, rng.choice(["dense", "dense", "padded", "offset"]), any_candidate(rng), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_cuda_graph_of_experts_reads_its_offsets_at_each_replay(format):
    a, w = operand("bf16", M, 256), operand("bf16", 5, 128, 256).swapaxes(1, 2)
    w = tw.quantize(placed("cuda", w), format) if format else w
    operands, offsets = (placed("cuda", a), placed("cuda", w)), placed("cuda", ENDS)
    tw.matmul(*operands, offsets=offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tw.matmul(*operands, offsets=offsets)
    for ends in ENDS, np.array([0, 20, 20, 21, M], np.int32):
        offsets.copy_(torch.from_numpy(ends))
        graph.replay()
        expected, magnitude = reference(a, w, offsets=ends)
        assert_close(out, expected, "bf16", magnitude)


def test_experts_that_someone_else_quantised():
    values, scales, zeros = RNG.integers(0, 16, (2, 8, 5)), scale(2, 2, 5), np.array([8, 3]).reshape(2, 1, 1)
    w = tw.prepack(values, scales=scales, zeros=zeros, bits=4)
    assert np.array_equal(w.dequantize(), (values - zeros).astype("f4") * scales.repeat(4, 1))


@pytest.mark.parametrize(
    ("target", "ends"),
    [
        *((target, ends) for ends in BAD_ENDS for target in ("cpu", "a100")),
        *(pytest.param("cuda", ends, marks=pytest.mark.gpu) for ends in BAD_ENDS),
    ],
)
@pytest.mark.parametrize("dtype", ["f32", pytest.param("bf16", marks=pytest.mark.gpu)])
def test_bad_offsets_stay_in_bounds(target, ends, dtype):
    a, w, out = (
        Guarded(shape, dtype, device=device_of(target), rng=rng)
        for shape, rng in (((20, 70), RNG), ((3, 70, N), RNG), ((20, N), None))
    )
    run(target, a.array, w.array, out.array, offsets=np.array(ends, np.int32))
    assert np.isfinite(to_float64(out.array)).all()
    out.assert_guards_intact()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 5), (3, 0, 5), (3, 5, 0)])
def test_experts_of_no_size(m, n, k):
    check("cpu", operand("f32", m, k), operand("f32", 2, k, n), offsets=np.array([1, m]), bias=scale(n))


def test_plans_are_explained_saved_and_pinned():
    a, w = operand("f32", M, 70), operand("f32", 5, 70, N)
    plan = tw.plan(tw.matmul, (a, w), {"offsets": ENDS}, overrides={"nc": 128})
    assert "among 5 experts" in plan.explain() and "nc=128" in plan.explain()
    expected, magnitude = reference(a[:20], w, offsets=ENDS)
    assert_close(tw.matmul(a[:20], w, offsets=ENDS, plan=tw.Plan.from_json(plan.to_json())), expected, "f32", magnitude)


def test_a_gpu_prices_each_row_once_however_many_experts_there_are():
    a, w = np.zeros((8192, 256), np.float16), np.zeros((32, 256, 1024), np.float16)
    few, many = (
        tw.plan(tw.matmul, (a, w[:count]), {"offsets": np.zeros(count, np.int32)}, machine="h100").predicted_seconds
        for count in (2, 32)
    )
    assert many < 3 * few


def test_pytorch_tensors_also_under_compile(device):
    a, b = (torch.randn(shape).to(device, torch.float8_e4m3fn) for shape in ((M, K), (K, N)))
    a_scale = torch.rand(M, 1, device=device)
    expected = (a.double() * a_scale) @ b.double() * 3

    def scaled(a, b):
        return tw.matmul(a, b, a_scale=a_scale, b_scale=3)

    for function in scaled, torch.compile(scaled, backend="eager"):
        torch.testing.assert_close(function(a, b), expected.float(), atol=1e-3 if device == "cpu" else 0.1, rtol=1e-4)


def test_a_kernel_loads_and_stores_fp8():
    @tl.kernel
    def doubled(x, out):
        for part in tl.parallel(tl.tiles(x.shape[0])):
            out[part] = x[part] * 2

    x, out = np.arange(256, dtype=np.uint8).view(FP8), np.empty(256, np.float32)
    doubled(x, out)
    np.testing.assert_array_equal(out, x.astype(np.float32) * 2)
    wide = np.linspace(-240, 240, 256, dtype=np.float32) * np.float32(0.5) ** (np.arange(256, dtype=np.float32) % 17)
    doubled(wide, x)
    np.testing.assert_array_equal(x.astype(np.float32), (wide * 2).astype(FP8).astype(np.float32))


def gpu_cases():
    a, b, w = np.zeros((512, 1024), FP8), np.zeros((1024, 1024), FP8).T, np.ones((2, 1024, 256), np.float32)
    ends, half = np.zeros(2, np.int32), np.zeros(a.shape, DTYPES["bf16"])
    return {
        "fp8 by tensor": (a, b, {"a_scale": scale(), "b_scale": scale(), "out_dtype": "bf16"}),
        "fp8 by row": (a, b, {"a_scale": scale(512, 1), "b_scale": scale(1024), "out_dtype": "bf16"}),
        "fp8 by block": (a, b, {"a_scale": scale(512, 8), "b_scale": scale(8, 8), "out_dtype": "bf16"}),
        "int8": (a.view("i1"), b.view("i1"), {}),
        **{f"{format} weights": (half, tw.quantize(w[0], format), {}) for format in FORMATS},
        "experts": (half, w.astype(half.dtype), {"offsets": ends}),
        "mxfp4 experts": (half, tw.quantize(w, "mxfp4"), {"offsets": ends}),
    }


@pytest.mark.parametrize("machine", CAPABILITIES)
@pytest.mark.parametrize("case", list(gpu_cases()))
def test_gpu_kernels_compile_with_no_spill(case, machine):
    a, b, options = gpu_cases()[case]
    sources = tw.plan(tw.matmul, (a, b), options, machine=machine)._sources()
    (source,) = (text for name, text in sources.items() if name.endswith(".cu"))
    cubin, report = compile_cubin(source, CAPABILITIES[machine])
    may_spill = (case, machine) == ("mxfp4 experts", "a100")
    assert cubin and (may_spill or " 0 bytes spill stores" in report)


A, B, W = np.ones((4, 300), FP8), np.ones((300, 200), FP8), np.ones((2, 300, 200), np.float32)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, B, {"a_scale": scale(4, 2)}, r"\(4, 1\) or \(4, 3\)"),
        (A, B, {"b_scale": scale(200, 1)}, r"\(1, 200\) or \(3, 200\) or \(3, 2\)"),
        (A, B, {"a_scale": np.ones(4)}, "convert it to f32"),
        (A, B, {"out_dtype": "fp8"}, "cannot be fp8"),
        (A, B.view("i1"), {"a_scale": scale()}, "do not mix"),
        (A[0], B, {"a_scale": scale()}, "at least two axes"),
        (A, tw.quantize(W[0], "fp8"), {"b_scale": scale()}, "scales of its own"),
        (A, tw.quantize(W[0], "fp8"), {"a_scale": scale(4, 3)}, "need b as an array"),
        (W[0].T, W[0], {"a_scale": scale()}, "use alpha"),
        (A, tw.quantize(W, "int8"), {}, "pass offsets"),
        (A, B, {"offsets": ENDS}, r"\(experts, K, N\)"),
        (A, W, {"offsets": ENDS}, "each of the 2 experts"),
        (A, W, {"offsets": scale(2)}, "int32 or int64"),
        (A, W, {"offsets": ENDS[:2], "machine": "n150"}, "no kernel for"),
        (A, B, {"machine": "ascend-a2"}, "CPUs and NVIDIA GPUs"),
        (torch.ones(4, 300, requires_grad=True), torch.tensor(W), {"offsets": torch.tensor([1, 4])}, "no gradient"),
    ],
)
def test_refusals(a, b, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.matmul(a, b, **options)

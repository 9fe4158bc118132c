"""With no GPU, NVRTC compiles every header, and both sides of each of their `#if`s and `if constexpr`s."""

import re
from concurrent.futures import ThreadPoolExecutor

import torch

import tilewright as tw
from tilewright import lang as tl
from tilewright.backends.cuda import nvrtc

# Each use of a deprecated template draws a warning that shows its arguments.
REPORTER = "template <int BRANCH, bool TAKEN> [[deprecated]] constexpr bool branch() { return TAKEN; }\n"
CONDITION = re.compile(r"if constexpr \(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")
DIRECTIVE = re.compile(r"^#(?:if|elif|else).*", re.M)


def ones(*shape, dtype=torch.bfloat16):
    tensor = torch.ones(shape, dtype=dtype)
    return tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor


def plans():
    def planned(function, *args, machine="h100", overrides=None, **options):
        return tw.plan(function, args, options, machine=machine, overrides=overrides)

    a, ragged, half = ones(512, 512), ones(100, 77), ones(512, 512, dtype=torch.float16)
    single, double = a.float(), a.double()
    tile = {"kernel": "wgmma", "block_m": 64, "block_n": 64, "stages": 2, "split_k": 1, "group_n": 1, "swap": False}
    wide = tile | {"block_m": 128, "block_n": 256, "slots": 1}
    yield planned(tw.matmul, a, a.T, overrides=wide | {"group_m": 2, "group_n": 2}, bias=a[0], residual=a[:, :1])
    yield planned(tw.matmul, a, a.T, overrides=tile | {"pingpong": True, "slots": 1}, residual=a)
    yield planned(tw.matmul, half, half, overrides=tile | {"slots": 2}, residual=single, out_dtype="f32")
    yield planned(tw.matmul, half, half, overrides=tile | {"slots": 1}, out=ones(512, 513, dtype=half.dtype)[:, 1:])
    yield planned(tw.matmul, a, a.T, overrides=tile | {"split_k": 2, "slots": 0}, residual=single)
    yield planned(tw.matmul, a, a[:, :64], overrides=tile | {"resident": True})
    yield planned(tw.matmul, a, a.T, overrides=tile | {"shards": 2})
    yield planned(tw.matmul, a, a.T, overrides=tile | {"swap": True, "slots": 0, "column_slots": 1, "stream_k": 1})
    yield planned(tw.matmul, a[:4], a.T, overrides={"kernel": "gemv"})
    yield planned(tw.matmul, ragged, ragged.T, machine="a100", overrides={"kernel": "portable"})
    yield planned(tw.matmul, a, a, overrides={"kernel": "portable"})
    yield planned(tw.matmul, single, single, overrides={"kernel": "portable"}, precision="tf32")
    yield planned(tw.matmul, single, single, overrides={"widen": False})
    yield planned(tw.matmul, double, double)

    fp8, ends = a.to(torch.float8_e4m3fn), torch.zeros(2, dtype=torch.int32)
    scales = {"a_scale": single[:, :4], "b_scale": single[:4, :4], "out_dtype": "bf16"}
    yield planned(tw.matmul, fp8, fp8.T.expand(2, -1, -1), overrides=tile | {"slots": 1}, offsets=ends, **scales)
    yield planned(tw.matmul, fp8, fp8.T, overrides=tile)
    yield planned(tw.matmul, a[:8], tw.quantize(a.expand(2, -1, -1), "int4"), offsets=ends)
    for x, format in (half, "int8"), (a, "fp8"), (a, "mxfp4"):
        yield planned(tw.matmul, x[:64], tw.quantize(a, format), overrides={"block_n": 64})
    gate, up = (torch.nn.Linear(512, 512, dtype=a.dtype) for _ in range(2))
    yield planned(torch.no_grad()(lambda x: gate(x).relu() * up(x)), a[:8], overrides={"freeze": True})
    normed = torch.nn.Sequential(torch.nn.RMSNorm(512, dtype=a.dtype), up)
    yield planned(normed, a[:1], overrides={"freeze": True})
    yield planned(torch.nn.Sequential(gate, up), a, overrides={"freeze": True, "quantize": "fp8-dynamic"})

    x, w = ones(2, 64, 16, 16), ones(64, 64, 3, 3)
    yield planned(tw.conv2d, x, w, overrides=tile | {"patches": True, "slots": 1})
    yield planned(tw.conv2d, x, w, overrides=tile | {"patches": True, "slots": 0})
    yield planned(tw.conv2d, x, w, overrides=tile | {"patches": False, "group_n": 2})
    yield planned(tw.conv2d, x.contiguous(), w, overrides=tile | {"patches": False, "slots": 0})
    yield planned(tw.conv2d, x, w, overrides={"kernel": "portable"})
    for kernel in "diagonal", "direct":
        yield planned(tw.conv2d, x, ones(64, 1, 3, 3), groups=64, overrides={"kernel": kernel})

    def sweeps(x, long, ids):
        return x.softmax(-1), long.sum(0), x[ids], x.T.contiguous(), torch.stack([x, -x], -1), ids > 3, ids.sum()

    yield planned(sweeps, single, ones(70_000, 8, dtype=torch.float16), torch.arange(8))

    def scatters(x, odd, ids):
        return x.index_copy(0, ids, x[:8]), x.index_copy(1, ids, x[:, :8]), odd.amax(1)

    yield planned(scatters, single, ones(2, 50_001), torch.arange(8))

    @tl.kernel
    def tiles(a, half, single, whole, small, out, wide):
        for rows in tl.parallel(tl.tiles(a.shape[0])):
            product = a[rows, :64] @ a[:64, :64] + half[rows, :64] + single[rows, :64] + whole[rows, :64]
            out[rows], wide[rows], small[rows] = product, product, product + a[rows, 0][:, None].astype("i8")

    tensors = a, half, single, a.long(), ones(512, 64, dtype=torch.int8), ones(512, 64), ones(512, 64).float()
    yield planned(tiles, *tensors, overrides={"pair": True, "consumers": 2, "block_rows": 128, "prefetch": True})
    yield planned(
        tiles, *tensors[:4], *(each[:, :64] for each in (a.int(), a.clone(), ragged.new_ones(512, 65))), machine="a100"
    )
    yield planned(tw.attention, *[a.view(1, 8, 512, 64)] * 3, mask=a[0] > 0, machine="a100")
    keys = a.view(1, 8, 512, 64)
    for lengths in None, torch.ones(1, dtype=torch.int32):
        yield planned(tw.attention, keys[:, :, :1], keys, keys, lengths=lengths)
    yield planned(tw.matmul, *[ones(64, 64).to(torch.float8_e4m3fn)] * 2, machine="a100")


def test_every_branch_compiles(monkeypatch):
    sources = {
        text: 80 if "on a100" in repr(plan) else 90
        for plan in plans()
        for name, text in plan._sources().items()
        if name.endswith(".cu")
    }
    headers = {path.name: path.read_text() for path in nvrtc._KERNELS.glob("*.cuh")}
    assert {name for text in sources for name in nvrtc.headers(text)} == set(headers)

    branches, expected = [], set()

    def instrumented(name, text):
        def number(match, *outcomes):
            branches.append(f"{name}: {match[0]}")
            expected.update((len(branches) - 1, outcome) for outcome in outcomes)
            return len(branches) - 1

        text = CONDITION.sub(lambda m: f"if constexpr (branch<{number(m, 'true', 'false')}, bool({m[1]})>())", text)
        return DIRECTIVE.sub(lambda m: f"{m[0]}\nstatic_assert(branch<{number(m, 'true')}, true>());", text)

    monkeypatch.setattr(nvrtc, "_header", {name: instrumented(name, text) for name, text in headers.items()}.get)
    with ThreadPoolExecutor() as pool:
        reports = pool.map(lambda text: nvrtc.compile_cubin(REPORTER + text, sources[text])[1], sources)
        taken = re.findall(r"BRANCH=(\d+), TAKEN=(true|false)", "".join(reports))
    missed = expected - {(int(number), outcome) for number, outcome in taken}
    assert not missed, "\n".join(f"never {outcome}: {branches[number]}" for number, outcome in sorted(missed))

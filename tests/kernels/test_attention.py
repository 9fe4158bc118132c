"""Attention against float64, with random shapes and options."""

import json
import os
import random
from math import inf, nan

import pytest
import torch
from tile_engine import run_on_engine
from typer.testing import CliRunner

import tilewright as tw
from tilewright.api.planning import plan_lowered
from tilewright.backends.cuda import flash_decode
from tilewright.backends.cuda.nvrtc import compile_cubin
from tilewright.bench.tables import workloads_of
from tilewright.cli import app
from tilewright.frontends.eager.attention import GRADIENTS, TRAINING
from tilewright.frontends.eager.call import describe, inspect
from tilewright.frontends.pytorch.backend import backend
from tilewright.hardware.catalog import load_machine

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5}


def reference(q, k, v, mask=None, causal=False, window=None, scale=None, softcap=None, lengths=None, pages=None):
    if pages is not None:
        k, v = (cache[pages.long()].transpose(1, 2).flatten(2, 3) for cache in (k, v))
    key, query = torch.arange(k.shape[2], device=q.device), torch.arange(q.shape[2], device=q.device)[:, None]
    length = torch.tensor(k.shape[2]) if lengths is None else lengths.clamp(0, k.shape[2])[:, None, None, None]
    seen, distance, (left, right) = key < length, key - (query + length - q.shape[2]), window or (None, None)
    if lengths is not None:
        k, v = (torch.where(seen.mT, each, 0) for each in (k, v))
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    right = 0 if causal else right
    seen = seen & (distance >= (-inf if left is None else -left)) & (distance <= (inf if right is None else right))
    if mask is not None:
        seen, scores = (seen & mask, scores) if mask.dtype == torch.bool else (seen & (mask > -inf), scores + mask)
    is_blind = ~seen.any(-1, keepdim=True)
    return torch.where(is_blind, 0, torch.where(is_blind, 0, scores.masked_fill(~seen, -inf)).softmax(-1)) @ v


def drawn(seed, device, may_page=True, longest=300, decodes=False):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    batch, shared, group = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, 1, 3, 4])
    queries, keys = (
        rng.choice([1, 1, 4, 33, 128, rng.randint(1, longest)]),
        rng.choice([1, 128, *[rng.randint(1, longest)] * 3]),
    )
    width = rng.choice([64, 64, 128, 128, 32, 72, 5, 256, 512])
    value_width, options = rng.choice([width, width, width, 48, 320]), {}
    if decodes:
        dtype, queries = (
            rng.choice([torch.bfloat16, torch.float16]),
            rng.choice([1, 1, 2, 16 // group] if group > 1 else [1]),
        )
        width, value_width = (own if own % 8 == 0 and own <= 256 else 96 for own in (width, value_width))

    def tensor(batch, heads, length, width):
        style = rng.choice([0, 5]) if decodes else rng.randrange(6)
        if style < 3:
            return torch.randn(batch, length, heads, width, generator=generator).to(device, dtype).transpose(1, 2)
        if style == 3:
            return torch.randn(batch, heads, width, length + 1, generator=generator).to(device, dtype).mT[:, :, 1:]
        return torch.randn(batch, heads, length, width, generator=generator).to(device, dtype)

    q, cache = tensor(batch, shared * group, queries, width), (batch, shared, keys)
    if decodes and seed % 3 == 0:
        keys = -(-keys // 16) * 16  # which aligns the rows of a mask
        cache = batch, shared, keys
    if may_page and rng.random() < 0.25:
        page = rng.choice([16, 16, 48 if decodes else 24, 64])
        count = -(-keys // page)
        keys, cache = count * page, (batch * count + 1, shared, page)
        options["pages"] = torch.randperm(cache[0], generator=generator)[1:].view(batch, count).int().to(device)
    k, v = tensor(*cache, width), tensor(*cache, value_width)
    if rng.random() < 0.35:
        options["lengths"] = torch.tensor([rng.randint(0, keys) for _ in range(batch)], device=device)
        for sequence, length in enumerate(options["lengths"].tolist() if "pages" not in options else ()):
            k[sequence, :, length:] = v[sequence, :, length:] = nan
    if rng.random() < 0.35:
        shape = [extent if rng.random() < 0.6 else 1 for extent in (batch, shared * group, queries)]
        mask = torch.rand(*shape, keys, generator=generator) < 0.7
        mask[..., : rng.randint(0, keys // 2)] = mask[..., rng.randint(keys // 2, keys) :] = False
        bias = torch.randn(mask.shape, generator=generator).masked_fill(~mask, -inf).to(dtype)
        options["mask"] = rng.choice([mask, bias]).to(device)
    choices = {"causal": [True], "window": [(17, 0), (None, 5), (70, 70)], "scale": [0.05, -0.1], "softcap": [3.0]}
    options |= {
        name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.2 + 0.3 * (name == "causal")
    }
    return (q, k, v), options


def assert_near(found, expected):
    scale = max(float(expected.abs().max()), 1)
    torch.testing.assert_close(found.double(), expected, atol=TOLERANCES[found.dtype] * scale, rtol=0)


def seeds(on_cpu, on_gpu):
    cpu = [("cpu", seed) for seed in range(int(os.environ.get("SEEDS", on_cpu)))]
    return [*cpu, *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(on_gpu))]


@pytest.mark.parametrize(("where", "seed"), seeds(12, 300))
def test_random_shapes_and_options(where, seed):
    operands, options = drawn(seed, where, longest=300 if seed % 4 else 1500)
    assert_near(tw.attention(*operands, **options), reference(*operands, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_flash_decode(seed):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    operands, options = drawn(1000 + seed, "cuda", longest=3000, decodes=True)
    rng = random.Random(seed)
    overrides = {"warps": rng.choice([1, 3, 4]), "stages": rng.randint(1, 3), "splits": rng.choice([1, 2, 5, 8])}
    plan = tw.plan(tw.attention, operands, options, overrides=overrides if seed % 2 else None)
    assert "flash_decode" in plan.explain()
    found, again = (tw.attention(*operands, **options, plan=plan) for _ in range(2))
    assert torch.equal(found, again)
    assert_near(found, reference(*operands, **options))


@pytest.mark.parametrize("seed", [0, 7])
def test_flash_decode_compiles(seed):
    operands, options = drawn(1000 + seed, "cpu", decodes=True)
    (launch,) = tw.plan(tw.attention, operands, options, machine="h100")._schedule.launches()
    assert launch.entry == "flash_decode" and compile_cubin(launch.source, 90)[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 10))))
def test_gpu_plans_on_the_event_engine(seed, monkeypatch):
    monkeypatch.setattr(flash_decode, "_MOST_ROWS", 0)  # the engine runs only tile programs
    operands, options = drawn(100 + seed, "cpu", longest=200)
    out = torch.full((*operands[0].shape[:3], operands[2].shape[3]), nan, dtype=operands[0].dtype)
    plan = tw.plan(tw.attention, operands, {"out": out, **options}, machine="a100" if seed % 5 == 4 else "h100")
    run_on_engine(plan, [*operands, out, *(options[name] for name in ("mask", "lengths", "pages") if name in options)])
    assert_near(out, reference(*operands, **options))


@pytest.mark.parametrize(("where", "seed"), seeds(4, 60))
def test_gradients(where, seed):
    operands, options = drawn(500 + seed, where, may_page=False)
    ours, exact = (
        [each.to(dtype).detach().requires_grad_() for each in operands] for dtype in (operands[0].dtype, torch.float64)
    )
    result = tw.attention(*ours, **options)
    gradient = torch.randn_like(result)
    found, again = (torch.autograd.grad(result, ours, gradient, retain_graph=True) for _ in range(2))
    for one, other, expected in zip(
        found, again, torch.autograd.grad(reference(*exact, **options), exact, gradient.double()), strict=True
    ):
        assert torch.equal(one, other)
        assert_near(one, expected)


@pytest.mark.parametrize(("machine", "capability"), [("h100", 90), ("a100", 80)])
def test_gpu_gradients_under_a_mask_of_floats(machine, capability):
    def run(operation, *arrays):
        tensors, _ = describe(operation, inspect(operation, (*arrays, None, None))[2])
        plan = plan_lowered(operation.lower(*tensors), load_machine(machine), None)
        for stage in plan._schedule.schedules:
            assert all(compile_cubin(launch.source, capability)[0] for launch in stage.launches())
        run_on_engine(plan, arrays)

    torch.manual_seed(0)
    q, k, v, out, d_out, *found = torch.randn(8, 1, 2, 70, 64).bfloat16()
    mask, logsumexp = torch.randn(70, 70), torch.empty(1, 4, 70)
    run(TRAINING, q, k, v, out, logsumexp, mask)
    run(GRADIENTS, q, k, v, out, logsumexp, d_out, *found, mask)
    exact = [each.double().requires_grad_() for each in (q, k, v)]
    for one, expected in zip(found, torch.autograd.grad(reference(*exact, mask), exact, d_out.double()), strict=True):
        assert_near(one, expected)


@pytest.mark.parametrize("queries", [6, 70])
def test_nan_in_a_query_shows_in_its_row_alone(device, queries):
    q, k, v = torch.randn(3, 1, 2, 70, 64, device=device).bfloat16()
    q[0, 1, 4, 3] = nan
    found = tw.attention(q[:, :, :queries], k[:, :1], v[:, :1], causal=True)
    assert found.isnan().any(-1).nonzero().tolist() == [[0, 1, 4]]


@pytest.mark.parametrize(("queries", "dtype"), [(70, torch.float32), (1, torch.float16)])
def test_a_row_of_the_lowest_finite_float_gives_the_mean(device, queries, dtype):
    q, k, v = torch.randn(3, 1, 1, 70, 64, device=device, dtype=dtype)
    q, mask = q[:, :, :queries], torch.full((70,), torch.finfo(torch.float32).min, device=device)
    assert_near(tw.attention(q, k, v, mask=mask), v.double().mean(2, keepdim=True).expand(q.shape))


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_whose_mask_swallows_its_scores_shares_its_gradient_among_the_values(device, hidden):
    q, k, v = (torch.randn(1, 2, 70, 64, device=device, requires_grad=True) for _ in "qkv")
    mask = torch.zeros(70, 70, device=device).index_fill(0, torch.tensor(3, device=device), hidden)
    results = tw.attention(q, k, v, mask=mask), (q @ k.mT / 8 + mask).softmax(-1) @ v
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (q, k, v)) for y in results), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [30.0, 3e3, 3e4, 1e9])
def test_huge_scores(device, size):
    q, k, v = torch.randn(3, 1, 2, 200, 64, device=device, generator=torch.Generator(device).manual_seed(0)).bfloat16()
    for queries in q, q[:, :, :1]:
        assert_near(tw.attention(queries * size, k * size, v), reference(queries * size, k * size, v))


def test_empty_lengths(device):
    q, k = torch.ones(1, 2, 3, 16, device=device), torch.ones(1, 2, 0, 16, device=device)
    assert not tw.attention(q, k, k).any()
    assert tw.attention(k, q, q).shape == k.shape
    assert not torch.autograd.grad(tw.attention(k, q.requires_grad_(), q).sum(), q)[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(4, 8, 16)}, "must be .batch, heads"),
        ({"k": torch.ones(1, 3, 8, 16), "v": torch.ones(1, 3, 8, 16)}, "multiple of the 3"),
        ({"v": torch.ones(1, 4, 8, 513)}, "from 1 to 512"),
        ({"v": torch.ones(1, 4, 8, 16).half()}, "must all be one of"),
        ({"mask": torch.ones(3, 8, dtype=torch.bool)}, "does not broadcast"),
        ({"mask": torch.ones(8, 8, dtype=torch.int64)}, "must be boolean"),
        ({"window": 4}, r"\(left, right\)"),
        ({"window": (-1, 0)}, "count of keys"),
        ({"softcap": 0}, "positive"),
        ({"scale": nan}, "finite"),
        ({"lengths": torch.ones(2, dtype=torch.int32)}, "each of the 1 sequences"),
        ({"pages": torch.zeros(1, 1, dtype=torch.int32)}, "16 or more"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(tw.InputError, match=message):
        tw.attention(**{name: torch.ones(1, 4, 8, 16) for name in "qkv"} | change)


@pytest.mark.parametrize(
    "option",
    [{"scale": torch.ones((), requires_grad=True)}, {"softcap": "9"}, {"window": (2.0, 0)}, {"causal": torch.ones(2)}],
)
def test_options_of_the_wrong_type_are_refused_in_training(option):
    q = torch.ones(1, 4, 8, 16, requires_grad=True)
    with pytest.raises(tw.InputError, match=next(iter(option))):
        tw.attention(q, q, q, **option)


def test_it_traces_whole_with_its_gradients():
    q, k, v = (torch.randn(1, 40, 2, 16).transpose(1, 2).requires_grad_() for _ in range(3))

    def loss(q, k, v):
        return tw.attention(q, k, v, causal=True).square().sum()

    found = torch.autograd.grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(q, k, v), (q, k, v))
    assert all(map(torch.equal, found, torch.autograd.grad(loss(q, k, v), (q, k, v))))


def test_causal_may_follow_from_open_sizes():
    def attend(q):
        return tw.attention(q, q, q, causal=q.shape[2] > 4)

    compiled = torch.compile(attend, backend="aot_eager", dynamic=True, fullgraph=True)
    for length in 6, 3:
        q = torch.randn(1, 2, length, 16)
        torch.testing.assert_close(compiled(q), attend(q))


def test_a_workload_string_runs_beside_its_peer():
    workload = "attention:b=1,h=4,hk=2,q=20,k=90,d=32,causal=1,window=50"
    result = CliRunner().invoke(app, ["run", workload, "--machine=cpu", "--json"])
    assert set(json.loads(result.stdout)["seconds"]) == {"Tilewright", "PyTorch"}
    with pytest.raises(tw.InputError, match="lacks k, d"):
        tw.plan("attention:b=1,h=4,q=20")
    assert all(tw.plan(text, machine="a100").source() for text in workloads_of("decode")[:1])


def with_holes(seed, device, heads, queries, keys):
    """Blocks of 128 that are hidden, or else seen here and there. Nothing sees the sixth block of keys."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    blocks = torch.rand(rng.choice([1, -(-queries // 128)]), -(-keys // 128), generator=generator) < 0.6
    blocks[:, 5] = False
    mask = blocks.repeat_interleave(128, 1)[:, :keys]
    mask = mask.repeat_interleave(128, 0)[:queries] if len(mask) > 1 else mask
    mask = mask & (torch.rand(mask.shape, generator=generator) < 0.8)
    q, k, v = (torch.randn(1, *sizes, 64, generator=generator) for sizes in ((heads, queries), (1, keys), (1, keys)))
    options = rng.choice([{}, {}, {"causal": True}, {"window": (300, 100)}])
    options["mask"] = rng.choice([mask, torch.where(mask, 0.5, -inf)]).to(device)
    return [each.to(device, torch.float32 if device == "cpu" else torch.bfloat16) for each in (q, k, v)], options


def poisoned(q, k, v, start=640, stop=768):
    return q, *(each.index_fill(2, torch.arange(start, stop, device=q.device), nan) for each in (k, v))


def assert_trains(operands, options, poison=lambda *operands: operands):
    ours, exact = ([each.to(own).requires_grad_() for each in operands] for own in (operands[0].dtype, torch.float64))
    found, expected = tw.attention(*poison(*ours), **options), reference(*exact, **options)
    assert_near(found.detach(), expected.detach())
    gradient = torch.randn_like(found)
    found, expected = (
        torch.autograd.grad(found, ours, gradient),
        torch.autograd.grad(expected, exact, gradient.double()),
    )
    for one, other in zip(found, expected, strict=True):
        assert_near(one, other)


def with_short_hole(seed, device, queries):
    """Of up to 512 keys, nothing sees those from 100 to 384. A tile of up to 192 may run on into them."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    keys = rng.choice([512, 400, 397])
    mask = torch.rand(2, rng.choice([1, 4]), rng.choice([1, queries]), keys, generator=generator) < 0.8
    mask[..., 100:384] = mask[0, ..., : rng.choice([0, 40, 100])] = mask[1, ..., rng.choice([50, 390, keys]) :] = False
    q, k, v = (torch.randn(2, *sizes, 64, generator=generator) for sizes in ((4, queries), (2, keys), (2, keys)))
    options = rng.choice([{}, {}, {"causal": True}, {"window": (150, 30)}, {"lengths": torch.tensor([keys, 300])}])
    options["mask"] = rng.choice([mask, torch.where(mask, 0.5, -inf)])
    options = {name: each.to(device) if torch.is_tensor(each) else each for name, each in options.items()}
    return [each.to(device, torch.float32 if device == "cpu" else torch.bfloat16) for each in (q, k, v)], options


@pytest.mark.parametrize(("queries", "block", "splits"), [(20, 64, 2), (300, 80, 1), (200, 128, 1)])
@pytest.mark.parametrize(("where", "seed"), seeds(2, 8))
def test_the_hole_in_a_short_mask_is_not_computed(where, seed, queries, block, splits):
    operands, options = with_short_hole(seed + queries, where, queries)
    plan = tw.plan(tw.attention, operands, options, overrides={"block_keys": block, "splits": splits})
    assert_near(tw.attention(*poisoned(*operands, 256, 384), **options, plan=plan), reference(*operands, **options))


@pytest.mark.parametrize(("where", "seed"), seeds(1, 8))
def test_gradients_under_a_short_mask_with_a_hole(where, seed):
    assert_trains(*with_short_hole(seed, where, 300))


@pytest.mark.parametrize("rows", [1, 300])
def test_the_backward_pass_skips_a_short_masks_hole(rows, device, monkeypatch):
    monkeypatch.setattr("tilewright.backends.cpu.tiles.planner._COLUMNS", (128,))  # one of 512 would span the hole
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    operands = [torch.randn(2, 2, length, 64, device=device, dtype=dtype) for length in (300, 512, 512)]
    mask = torch.rand(2, 1, rows, 512, device=device) < 0.8
    mask[..., 0], mask[..., 100:500] = True, False
    assert_trains(operands, {"mask": mask}, lambda *qkv: poisoned(*qkv, 256, 384))


def test_a_mask_may_vary_among_the_queries_alone(device):
    q, k, v = torch.randn(3, 2, 4, 300, 64, device=device).bfloat16()
    mask = torch.rand(2, 1, 300, 1, device=device) < 0.5
    mask[0, :, 128:256] = False
    assert_near(tw.attention(q, k, v, mask=mask), reference(q, k, v, mask=mask))


def two_layers(q, k, v, mask):
    for _ in range(2):
        q = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    return q


@torch.no_grad()
def test_layers_that_share_a_short_mask_skip_its_hole(device):
    q, k, v = torch.randn(3, 8, 8, 512, 64, device=device).bfloat16()
    mask = torch.rand(8, 1, 512, 512, device=device) < 0.8
    mask[..., 60:450] = False
    found = torch.compile(two_layers, backend=backend)(*poisoned(q, k, v, 256, 448), mask)
    assert_near(found, two_layers(q.double(), k.double(), v.double(), mask))


@pytest.mark.parametrize(("keys", "has_bounds"), [(512, True), (513, False)])
def test_only_a_short_mask_has_shared_bounds(keys, has_bounds):
    q, mask = torch.zeros(1, 2, keys, 16), torch.ones(keys, keys, dtype=torch.bool)
    assert ("bounds" in tw.plan(two_layers, (q, q + 0, q + 0, mask)).explain()) == has_bounds


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
def test_the_hole_in_a_short_mask_on_the_event_engine(seed):
    operands, options = with_short_hole(seed, "cpu", 70)
    q, k, v, out = (each.bfloat16() for each in (*operands, operands[0]))
    plan = tw.plan(tw.attention, (q, k, v), {"out": out, **options}, machine="h100")
    run_on_engine(plan, [*poisoned(q, k, v, 300, 384), out, *(options[n] for n in ("mask", "lengths") if n in options)])
    assert_near(out, reference(q, k, v, **options))


@pytest.mark.parametrize(("where", "seed"), seeds(1, 8))
def test_holes_in_a_mask_are_not_computed(where, seed):
    assert_trains(*with_holes(seed, where, heads=2, queries=400, keys=1000), poisoned)


@pytest.mark.parametrize(("queries", "splits"), [(1, 3), (20, 1), (200, 4)])
@pytest.mark.parametrize(("where", "seed"), seeds(1, 4))
def test_holes_are_skipped_in_each_part_of_the_keys(where, seed, queries, splits):
    operands, options = with_holes(seed + queries, where, heads=4, queries=queries, keys=1100)
    plan = tw.plan(tw.attention, operands, options, overrides={"splits": splits})
    assert_near(tw.attention(*poisoned(*operands), **options, plan=plan), reference(*operands, **options))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
def test_holes_on_the_event_engine(seed):
    operands, options = with_holes(seed, "cpu", heads=1, queries=300, keys=900)
    q, k, v, out = (each.bfloat16() for each in (*operands, operands[0]))
    plan = tw.plan(tw.attention, (q, k, v), {"out": out, **options}, machine="h100", overrides={"splits": 2})
    run_on_engine(plan, [*poisoned(q, k, v), out, options["mask"]])
    assert_near(out, reference(q, k, v, **options))

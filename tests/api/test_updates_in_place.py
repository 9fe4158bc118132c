"""A compiled function that changes a part of its argument writes only that part, and means what it does in eager."""

import random

import pytest
import torch
from torch.nn import functional as F

import tilewright as tw
from tilewright.frontends.pytorch.backend import backend
from tilewright.frontends.pytorch.importer import import_graph
from tilewright.graph.nodes import MapGroup, MultiMap


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def index_copy(cache, x, at):
    cache.index_copy_(2, at, x)
    return F.scaled_dot_product_attention(x, cache, cache)


def index_put(cache, x, at):
    cache[:, :, at] = x
    return cache


def scatter(cache, x, at):
    cache.scatter_(2, at.view(1, 1, 1, 1).expand(x.shape), x)
    return cache[:1, :, 1:].sum(2)


def nested_slices(cache, x, at):
    cache[:1, :, 5:6] = x[:1] * 2
    return cache[:1, :, :6] @ x[:1].mT


def layer_by_layer(cache, x, at):
    for layer in range(2):
        cache[layer].index_copy_(1, at, x[0])
        x = x + cache[layer].mean(1, keepdim=True)
    return x


def accumulated(cache, x, at):
    cache[:, :, 7] += x[:, :, 0]


def operands(device):
    cache, x = (torch.randn(2, 3, length, 8, device=device) for length in (40, 1))
    return cache, x, torch.tensor([3], device=device)


def agree(function, ours, cache, *others):
    twin = torch.empty_strided(cache.shape, cache.stride(), device=cache.device).copy_(cache)
    for _ in range(3):  # a GPU's third call is a replay
        version = cache._version
        torch.testing.assert_close(ours(cache, *others), function(twin, *others))
        torch.testing.assert_close(cache, twin)
        assert cache._version > version


def written_bytes(node):
    if isinstance(node, MapGroup):
        return [nbytes for part in node.parts for nbytes in written_bytes(part)]
    unpicked = [len(node.shape)] if isinstance(node, MultiMap) else []  # the axis along which a scatter picks
    return [view.without(unpicked).tensor.distinct_bytes for view in node.writes]


@pytest.mark.parametrize("function", [index_copy, index_put, scatter, nested_slices, layer_by_layer, accumulated])
def test_only_the_slot_is_written(function, device):
    cache, *others = given = operands(device)
    steps = tw.plan(function, given)._program.steps
    assert all(nbytes < cache[0].nbytes for step in steps for nbytes in written_bytes(step.node))
    agree(function, torch.compile(function, backend=backend), cache, *others)


def test_the_old_value_survives_for_those_that_read_it(device):
    def function(cache, x, at):
        before = cache.clone()
        cache.index_copy_(2, at, x)
        return cache - before

    agree(function, torch.compile(function, backend=backend), *operands(device))


def test_arguments_may_come_to_share_storage(device):
    def function(x, y):
        x.copy_(y.flip(0) + 1)

    ours, x = torch.compile(function, backend=backend), torch.arange(5000.0, device=device)
    ours(x.clone(), x)
    expected = x.flip(0) + 1
    ours(x, x[:])
    assert torch.equal(x, expected)


def test_one_plan_serves_every_slot(monkeypatch):
    def function(cache, x, start):
        cache[:, :, start : start + 1] = x
        return cache[:, :, : start + 1].sum(2)

    imports = []
    monkeypatch.setattr(
        "tilewright.frontends.pytorch.compiled.import_graph", lambda *given: imports.append(0) or import_graph(*given)
    )
    ours, (cache, x, _) = torch.compile(function, backend=backend, dynamic=True), operands("cpu")
    agree(function, ours, cache, x, 8)
    planned = len(imports)
    for start in range(9, 30):
        agree(function, ours, cache, x, start)
    assert len(imports) == planned


def random_program(rng):
    def part():
        starts = rng.randrange(4), rng.randrange(5)
        return f"c[{starts[0]}:{starts[0] + 2}, {starts[1]}:{starts[1] + 3}]"

    def value():
        return rng.choice(
            ["x", "x * 2", "x @ w", f"{part()}.clone()", f"{part()} + x", f"{part()} @ w", "kept[-1][:2, :3]"]
        )

    def line():
        return rng.choice(
            [
                f"{part()} = {value()}",
                f"{part()} += {value()}",
                f"{part()}.index_copy_(1, at, {value()} + 0)",
                f"{part()}.index_add_(1, at, {value()} + 0)",
                f"c.T[at, :2] = ({value()} + 0).T",
                f"c[{rng.randrange(5)}, :3] = ({value()}).sum(0)",
                f"kept.append({rng.choice(['c', part()])}{rng.choice(['.clone()', ' * 3', '.flip(0)'])})",
            ]
        )

    lines = ["kept = [x]", f"{part()} = x", *(line() for _ in range(rng.randrange(1, 5)))]
    return "def function(c, x, w, at):\n" + "".join(f"    {each}\n" for each in [*lines, "return kept[1:], c.sum(0)"])


@pytest.mark.parametrize("seed", range(12))
def test_random_updates_agree_with_eager(seed, device):
    rng, scope = random.Random(seed), {}
    exec(random_program(rng), scope)
    big = torch.randn(12, 16, device=device)
    cache = rng.choice([big[:5, :7].clone(), big[:7, :5].clone().T, big[1:11:2, 3:10]])
    others = (
        torch.randn(2, 3, device=device),
        torch.eye(3, device=device).flip(0),
        torch.tensor([2, 0, 1], device=device),
    )
    agree(scope["function"], torch.compile(scope["function"], backend=backend, dynamic=seed % 3 == 0), cache, *others)

"""What shares a pass or a launch in the layers that models are made of, and that it still means the same."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from tilewright.dtypes import DType
from tilewright.errors import BadIndexError
from tilewright.frontends.pytorch.backend import backend
from tilewright.graph.nodes import Foreign, VectorProductNode
from tilewright.runtime.launch_list import Lowering


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs(monkeypatch):
    """The nodes of each graph that has been compiled."""
    found, start = [], Lowering.__init__
    monkeypatch.setattr(
        Lowering, "__init__", lambda own, layout: found.append(layout.graph.nodes) or start(own, layout)
    )
    return found


def assert_near(actual, expected, tolerance):
    for own, other in zip(actual, expected, strict=True):
        assert (own.double() - other.double()).norm() <= tolerance * other.double().norm()


class DecoderLayer(nn.Module):
    def __init__(self, width=256, hidden=2104):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.LayerNorm(width)])
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x, cos, sin, keys, values, at, seen):
        def rotated(x):
            return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

        normed = self.norms[0](x)
        q, k, v = (each(normed).unflatten(2, (-1, 64)).transpose(1, 2) for each in (self.q, self.k, self.v))
        keys.index_copy_(2, at, rotated(k))
        values.index_copy_(2, at, v)
        x = x + self.o(F.scaled_dot_product_attention(rotated(q), keys, values, seen).transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def decoding(device, dtype, batch, position=70):
    shapes = (batch, 1, 256), (64,), (64,), (batch, 4, 200, 64), (batch, 4, 200, 64)
    at = torch.tensor([position], device=device)
    seen = torch.arange(200, device=device)[None] <= at
    return [*(torch.randn(shape, device=device, dtype=dtype) for shape in shapes), at, seen]


@pytest.mark.parametrize(
    ("device", "batch"), [("cpu", 2), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 3))]
)
@torch.no_grad()
def test_a_decoding_step(device, batch, graphs):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    layer, given = DecoderLayer().to(device, dtype), decoding(device, dtype, batch)
    twins, compiled = [each.clone() for each in given], torch.compile(layer, backend=backend, options={"freeze": True})
    assert_near([compiled(*given), *given[3:5]], [layer(*twins), *twins[3:5]], 1e-5 if device == "cpu" else 1e-2)
    assert len(graphs[0]) <= 9


def test_on_a_gpu_one_row_takes_its_norms_and_its_gate_along():
    layer, given = DecoderLayer().bfloat16(), decoding("cpu", torch.bfloat16, 1)
    steps = tw.plan(layer, given, machine="h100", overrides={"freeze": True})._program.steps
    products = [step.schedule.problem for step in steps if isinstance(step.node, VectorProductNode)]
    assert len(steps) == 6
    assert [(bool(op.before), len(op.weights)) for op in products] == [(True, 1), (False, 1), (True, 2), (False, 1)]


def test_a_position_past_the_cache_raises_and_writes_nothing():
    cache = torch.zeros(3, 5, 8)
    compiled = torch.compile(lambda cache, at, x: cache.index_copy_(1, at, x), backend=backend)
    with pytest.raises(BadIndexError, match="index 5 is out of range"):
        compiled(cache, torch.tensor([5]), torch.ones(3, 1, 8))
    assert not cache.any()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scatter_along_any_axis(device, axis):
    x, at = torch.randn(40, 40, device=device), torch.randperm(40, device=device)[:19]
    source = torch.randn(40, 40, device=device).narrow(axis, 0, 19)
    actual = torch.compile(torch.index_copy, backend=backend)(x, axis, at, source)
    assert torch.equal(actual, x.index_copy(axis, at, source))


def test_a_residual_sum_and_its_norm_are_one_pass(device, graphs):
    def function(x, y):
        return x + y, F.layer_norm(x + y, [96])

    x, y = torch.randn(2, 7, 33, 96, device=device)
    assert_near(torch.compile(function, backend=backend)(x, y), function(x, y), 1e-6)
    assert len(graphs[0]) == 1


def test_dropout_costs_only_the_draw_of_its_seeds(device, graphs):
    layer, x = nn.Linear(64, 64).to(device), torch.randn(3, 8, 64, device=device)

    def blocks(x, p):
        for _ in range(3):
            x = F.layer_norm(x + F.dropout(layer(x), p), [64])
        return x

    for p in 0.0, 0.1:
        torch.compile(blocks, backend=backend, dynamic=False)(x, p).sum().backward()
    plain_forward, plain_backward, forward, backward = graphs
    assert (len(forward), len(backward)) == (len(plain_forward) + 1, len(plain_backward))
    assert sum(isinstance(node, Foreign) for node in (*forward, *backward)) == 1
    assert not any(view.dtype is DType.bool for node in forward for view in node.writes)


@pytest.mark.parametrize(
    ("make", "dtype", "launches"),
    [
        (lambda: nn.BatchNorm2d(40), torch.bfloat16, [3, 3]),
        (lambda: nn.GroupNorm(4, 40), torch.float32, [3, 3]),
    ],
)
def test_norms_of_large_images_keep_a_distant_mean_apart(device, make, dtype, launches, graphs):
    x = (torch.randn(2, 48, 48, 40, device=device) + 30).to(dtype).permute(0, 3, 1, 2)
    weights = torch.randn_like(x)

    def results(layer, run, x):
        y = run(x := x.detach().requires_grad_())
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], weights.to(y.dtype)), *layer.buffers()

    layer, exact = make().to(device), make().to(device, torch.float64)
    actual = results(layer, torch.compile(layer, backend=backend), x)
    assert_near(actual, results(exact, exact, x.double()), 2e-2 if dtype is torch.bfloat16 else 1e-4)
    assert all(len(nodes) <= most for nodes, most in zip(graphs, launches, strict=True))


@pytest.mark.parametrize(("reduction", "classes"), [("mean", 1031), ("none", 7)])
def test_cross_entropy_never_stores_its_softmax(device, reduction, classes, graphs):
    logits = (5 * torch.randn(300, classes, device=device)).requires_grad_()
    target = torch.randint(-1, classes, (300,), device=device)

    def function(logits):
        return F.cross_entropy(logits, target, ignore_index=-1, reduction=reduction)

    def results(run):
        return (loss := run(logits)), *torch.autograd.grad(loss.square().sum(), logits)

    assert_near(results(torch.compile(function, backend=backend)), results(function), 1e-5)
    assert all(view.tensor.distinct_bytes <= 8 * 300 for node in graphs[0] for view in node.writes)

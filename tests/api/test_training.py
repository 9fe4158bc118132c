"""Forward and backward passes under torch.compile."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tilewright.frontends.pytorch.backend import backend
from tilewright.frontends.pytorch.importer import _Importer


def loss(function):
    return lambda x: function(x, x.flip(0).sigmoid())


LAYERS = {
    "activations": lambda: lambda x: sum(f(4 * x) for f in (F.hardswish, F.hardsigmoid, F.relu6, F.leaky_relu)),
    "smooth activations": lambda: lambda x: sum(f(4 * x) for f in (F.elu, F.celu, F.mish, F.softplus, F.logsigmoid)),
    "sign": lambda: lambda x: x.sgn() * x,
    "glu and prelu": lambda: nn.Sequential(nn.GLU(1), nn.PReLU(4)),
    "shuffles": lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.ChannelShuffle(4)),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "rms norm": lambda: nn.RMSNorm(10),
    "losses": lambda: lambda x: sum(loss(f)(x) for f in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)),
    "logits": lambda: loss(F.binary_cross_entropy_with_logits),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "nearest, fewer": lambda: nn.Upsample((4, 13)),
    "bilinear": lambda: nn.Upsample((13, 7), mode="bilinear"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_nothing_stays_with_pytorch(name, device, monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    layer, x = LAYERS[name](), torch.randn(3, 8, 6, 10, device=device, requires_grad=True)
    inputs = [x, *layer.to(device).parameters()] if isinstance(layer, nn.Module) else [x]

    def results(function):
        y = function(x)
        return y, torch.autograd.grad(y.sin().sum(), inputs)

    monkeypatch.setattr(_Importer, "add_foreign", lambda _, operator, *rest, **named: pytest.fail(operator))
    torch.testing.assert_close(results(torch.compile(layer, backend=backend)), results(layer), atol=1e-4, rtol=1e-4)


def test_the_gradients_of_convolutions(device, monkeypatch):
    for name in "_FOR_PATCHES", "_FOR_PATCHES_WITH_AVX512":
        monkeypatch.setattr(f"tilewright.frontends.pytorch.conv_gradients.{name}", 16)
    torch.compiler.reset()
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 24, (3, 2), padding=(1, 0), dilation=(2, 1)), nn.Tanh(), nn.Conv2d(24, 32, 1)
    layers += (nn.Conv2d(32, 16, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    model = nn.Sequential(*layers).to(device, dtype)
    x = torch.randn(3, 9, 10, 16, device=device, dtype=dtype).permute(0, 3, 1, 2).requires_grad_()

    def gradients(function):
        return torch.autograd.grad(function(x).sin().sum(), [x, *model.parameters()])

    for actual, expected in zip(gradients(torch.compile(model, backend=backend)), gradients(model), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("rows", [2, 50])
def test_the_gradient_of_an_embedding_repeats_its_bits(rows, device):
    torch.compiler.reset()
    torch.manual_seed(0)
    layer, ids = nn.Embedding(50, 40, padding_idx=1).to(device), torch.randint(rows, (8, 4000), device=device)
    compiled, upstream = torch.compile(layer, backend=backend), torch.randn(8, 4000, 40, device=device)
    first, *others = (torch.autograd.grad(compiled(ids), layer.weight, upstream)[0] for _ in range(6))
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, torch.autograd.grad(layer(ids), layer.weight, upstream)[0], atol=1e-2, rtol=0)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_checkpoint_repeats_its_random_numbers(dropout, device):
    def attend(x):
        return F.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True)

    def block(x):
        return F.dropout(attend(x), dropout).square()

    torch.compiler.reset()
    torch.manual_seed(0)
    x = torch.randn(2, 2, 20, 16, device=device, requires_grad=True)
    y = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend=backend)(x)
    assert (y == 0).float().mean().item() == pytest.approx(dropout, abs=0.1)
    expected = (attend(x) * (y != 0) / (1 - dropout)).square()
    found, expected = ((each, torch.autograd.grad(each.sum(), x)) for each in (y, expected))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "read", [torch.clone, lambda x: x + 1, lambda x: x.flip(0)[:1].exp(), lambda x: x.view(2, 2).T[0, 1] * 2]
)
def test_gradients_see_a_buffer_as_it_was_before_its_update(read, device):
    def step(w, average):
        y = (w * read(average)).sin()
        average.lerp_(y.detach(), 0.5)
        return y

    def results(function):
        w, average = torch.ones(4, device=device, requires_grad=True), torch.arange(4.0, device=device)
        total = function(w, average) + function(w, average)
        return torch.autograd.grad(total.sum(), w), average

    torch.compiler.reset()
    torch.testing.assert_close(results(torch.compile(step, backend=backend)), results(step))

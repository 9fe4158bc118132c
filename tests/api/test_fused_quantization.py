"""On Hopper, products and attention quantise their own results for the next product."""

import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tilewright.backends.cuda.nvrtc import compile_cubin
from tilewright.frontends.pytorch.backend import backend
from tilewright.graph import block_scales, program

pytestmark = [pytest.mark.usefixtures("fresh"), pytest.mark.parametrize("format", ["fp8", "int8"])]


@pytest.fixture
def fresh(monkeypatch):
    """Small layers stand in for the large ones on which fusing pays."""
    fuse = program.quantize_in_producers
    monkeypatch.setattr(program, "quantize_in_producers", lambda graph, _: fuse(graph, lambda node: 1.0))
    monkeypatch.setattr(block_scales, "_MOST_ROWS", 1 << 20)
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Layers(torch.nn.Module):
    """`forward` takes a function that applies a layer, and is told if a tile made its input."""

    def __init__(self, producer):
        super().__init__()
        self.producer = producer
        self.gate, self.up = torch.nn.Linear(256, 384), torch.nn.Linear(256, 384, bias=False)
        self.down = torch.nn.Linear(384, 200)
        self.bfloat16()

    def forward(self, x, apply=lambda layer, x, is_tiled: layer(x)):
        if self.producer == "attention":
            heads = x.unflatten(2, (3, 128)).transpose(1, 2)
            hidden = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True, scale=0.01)
            return apply(self.down, hidden.transpose(1, 2).flatten(2), True)
        hidden = functional.gelu(apply(self.gate, x, False))
        hidden = hidden if self.producer == "product" else hidden * apply(self.up, x, False)
        return apply(self.down, hidden, True) + x[..., 56:]


def options(format):
    return {"freeze": True, "quantize": f"{format}-dynamic"}


def rounded(x, block, format):
    blocks = x.float().unflatten(-1, (-1, block))
    scales = (blocks.abs().amax(-1, keepdim=True) / (448 if format == "fp8" else 127)).clamp_min(2**-126)
    steps = blocks * (1 / scales)
    return ((steps.to(torch.float8_e4m3fn).float() if format == "fp8" else steps.round()) * scales).flatten(-2)


def inputs(producer, *shape):
    return torch.randn(*shape, 384 if producer == "attention" else 256).bfloat16()


@pytest.mark.gpu
@pytest.mark.parametrize("producer", ["attention", "gate", "product"])
def test_a_producer_quantises_its_result_in_blocks(producer, format):
    module = Layers(producer).cuda()
    compiled = torch.compile(module, backend=backend, options=options(format), dynamic=True)

    def apply(layer, x, is_tiled):
        a, b = rounded(x, 128 if is_tiled else x.shape[-1], format), rounded(layer.weight, x.shape[-1], format)
        return a @ b.T + (0 if layer.bias is None else layer.bias)

    for shape in (2, 333), (3, 2), (5, 2100):
        x = inputs(producer, *shape).cuda()
        expected, result = module(x.float(), apply), compiled(x).float()
        product = expected if producer == "attention" else expected - x[..., 56:]
        excess = ((result - expected).abs() - expected.abs() / 256).clamp_min(0)
        assert excess.norm() < (0.012 if format == "fp8" else 0.005) * product.norm()


@pytest.mark.parametrize(("producer", "launches"), [("attention", 2), ("gate", 3)])
def test_no_launch_is_left_between_them(producer, launches, format):
    plan = tw.plan(Layers(producer), (inputs(producer, 1, 200),), machine="h100", overrides=options(format))
    assert f"of {launches} launches" in plan.explain() and "which quantises its result" in plan.explain()
    *_, source, _ = (text for name, text in plan._sources().items() if name.endswith(".cu"))
    assert " 0 bytes spill stores" in compile_cubin(source, 90)[1]

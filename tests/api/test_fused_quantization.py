"""Products and attention quantise their own results for the next product."""

import re
from dataclasses import replace

import msgspec
import pytest
import torch
from tile_engine import run_on_engine
from torch.nn import functional

import tilewright as tw
from tilewright import lang as tl
from tilewright.backends.cuda.nvrtc import compile_cubin
from tilewright.dtypes import DType
from tilewright.frontends.pytorch.backend import backend
from tilewright.graph import fused_quantization, program
from tilewright.kernels import products
from tilewright.scalar.expr import ACC

pytestmark = [pytest.mark.usefixtures("fresh"), pytest.mark.parametrize("format", ["fp8", "int8"])]


@pytest.fixture
def fresh(monkeypatch):
    """Small layers stand in for the large ones on which fusing pays."""

    def wherever_possible(graph, seconds, machine):
        return fused_quantization.quantize_in_producers(graph, lambda node: 1 + seconds(node), machine)

    monkeypatch.setattr(program, "quantize_in_producers", wherever_possible)
    monkeypatch.setattr(fused_quantization, "_MOST_ROWS", 1 << 20)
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


@pytest.fixture(params=[90, 80])
def capability(request, monkeypatch):
    """Hopper also runs the kernels that are planned for its elders."""
    lay_out = program.GraphLayout.of

    def as_older(graph, target, overrides):
        machine = msgspec.structs.replace(target.machine, capability=request.param)
        return lay_out(graph, replace(target, machine=machine), overrides)

    if request.param < 90:
        monkeypatch.setattr(program.GraphLayout, "of", as_older)
    return request.param


@pytest.mark.gpu
@pytest.mark.usefixtures("capability")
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


@pytest.mark.parametrize(("producer", "launches", "inputs_quantized"), [("attention", 2, 0), ("gate", 3, 1)])
def test_no_launch_is_left_between_them(capability, producer, launches, inputs_quantized, format):
    plan = tw.plan(Layers(producer), (inputs(producer, 1, 200),), machine="h100", overrides=options(format))
    assert "which quantises its result" in plan.explain()
    if capability == 90:  # other GPUs keep a gate's halves apart, and may merge split keys in a launch of their own
        assert f"of {launches} launches" in plan.explain()
    assert len(re.findall(r"µs +reduce", plan.explain())) == inputs_quantized
    for source in (text for name, text in plan._sources().items() if name.endswith(".cu")):
        spilt = int(re.search(r"(\d+) bytes spill stores", compile_cubin(source, capability)[1])[1])
        assert spilt <= (0 if capability == 90 else 64)


@tl.kernel
def quantizing_product(a, b, out, scales):
    products.product(a, b, out, products.Form(DType.f16, ACC, None, 1), out_scale=scales)


def test_the_tile_program_gives_each_block_its_scale(format):
    a, b = (torch.randint(-9, 10, (1, 1, rows, 160), dtype=torch.int8) for rows in (70, 256))
    out = torch.empty(1, 1, 70, 256, dtype=torch.int8 if format == "int8" else torch.float8_e4m3fn)
    arguments = a, b, out, (scales := torch.empty(1, 1, 2, 70).mT)
    run_on_engine(tw.plan(quantizing_product, arguments, machine="a100"), arguments)
    expected, found = rounded(a.float() @ b.float().mT, 128, format), out.float() * scales.repeat_interleave(128, 3)
    assert (found - expected).norm() < 1e-3 * expected.norm()


class Masked(Layers):
    def forward(self, x):
        heads = x.unflatten(2, (6, 64)).transpose(1, 2)
        mask = x[:, None, None, :, 0] < 1
        hidden = functional.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:4], mask, enable_gqa=True)
        return self.down(hidden.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("kind", "producer", "shape"),
    [
        (Layers, "product", (1, 205)),
        (Layers, "gate", (3, 33)),
        (Layers, "attention", (1, 205)),
        (Masked, "attention", (3, 130)),
    ],
)
def test_a_cpu_quantises_bands_of_rows_as_a_pass_of_its_own_would(kind, producer, shape, format, monkeypatch):
    module, x = kind(producer).float(), inputs(producer, *shape).float()
    plan = tw.plan(module, (x,), machine="cpu", overrides=options(format))
    assert ("which quantises its result" in plan.explain()) == (format == "int8" or producer == "attention")
    fused = torch.compile(module, backend=backend, options=options(format))(x)
    torch.compiler.reset()
    monkeypatch.setattr(program, "quantize_in_producers", lambda graph, *_: graph)
    apart = torch.compile(module, backend=backend, options=options(format))(x)
    assert (fused - apart).norm() < 1e-3 * apart.norm()  # another order of sums may move a few codes

"""PyTorch's own low-precision and grouped products under torch.compile."""

import pytest
import torch
import transformers
from support import FP8_SUMS, assert_close, to_float64
from torch.nn import functional

import tilewright as tw
from tilewright.frontends.pytorch.backend import backend

FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def explained(function, *args, **overrides):
    return tw.plan(function, args, machine=args[0].device.type, overrides=overrides).explain()


def check(result, a, b, dtype="f32", bias=0):
    assert_close(result, to_float64(a @ b + bias), dtype, to_float64(a.abs() @ b.abs() + 4))


def test_casts_to_and_from_fp8_are_pytorchs(device):
    def casts(x):
        return x.to(FP8).view(torch.uint8), x.to(FP8).float() * 2, x.float().to(FP8)

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.float16)
    for ours, theirs in zip(torch.compile(casts, backend=backend)(x), casts(x), strict=True):
        torch.testing.assert_close(ours.float()[~x.isnan()], theirs.float()[~x.isnan()], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("by_rows", [False, True])
def test_scaled_mm(device, by_rows):
    def layer(x, w, x_scale, w_scale, bias):
        return torch._scaled_mm((x / x_scale).to(FP8), w.T, x_scale, w_scale, bias, out_dtype=torch.bfloat16).relu()

    scales = (torch.rand(20, 1) + 0.1, torch.rand(1, 48)) if by_rows else (torch.tensor(0.25), torch.tensor(0.5))
    x, w, bias = torch.randn(20, 64), torch.randn(48, 64).to(FP8), torch.randn(48).bfloat16()
    x, w, bias, *scales = (each.to(device) for each in (x, w, bias, *scales))
    a, b = (x / scales[0]).to(FP8).double() * scales[0], w.T.double() * scales[1]
    expected, magnitude = (a @ b + bias).relu(), a.abs() @ b.abs() + 4
    result = torch.compile(layer, backend=backend)(x, w, *scales, bias)
    assert_close(result, to_float64(expected), "bf16", to_float64(magnitude) * (FP8_SUMS if device == "cuda" else 1))
    if device == "cuda" or not by_rows:  # a plan runs PyTorch's own kernel, which with AMX refuses rows
        text = explained(layer, x, w, *scales, bias)
        assert "2 launches" in text and "e4m3×e4m3→bf16" in text and "PyTorch" not in text


@pytest.mark.parametrize("columns", [1, 128])
def test_scaled_mm_in_blocks(device, columns):
    def layer(x, w, x_scale, w_scale):
        return torch._scaled_mm(x, w.T, x_scale, w_scale, out_dtype=torch.bfloat16)

    compiled = torch.compile(layer, backend=backend)
    for rows in 20, 36, 44:  # the later ones share an open size
        x, w = (torch.randn(count, 512, device=device).to(FP8) for count in (rows, 256))
        x_scale, w_scale = torch.rand(4, rows, device=device).T, torch.rand(256 // columns, 4, device=device).T
        w_scale = w_scale.contiguous() if columns == 1 else w_scale  # as cuBLAS wants them
        a = x.double() * x_scale.repeat_interleave(128, 1)
        b = w.T.double() * w_scale.repeat_interleave(128, 0).repeat_interleave(columns, 1)
        magnitude = to_float64(a.abs() @ b.abs()) * (FP8_SUMS if device == "cuda" else 1)
        assert_close(compiled(x, w, x_scale, w_scale), to_float64(a @ b), "bf16", magnitude)
    if device == "cuda":  # on a CPU, PyTorch has no kernel to leave it to
        assert "scaled in blocks" in explained(layer, x, w, x_scale, w_scale)


def test_int_mm(device):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8, device=device) for shape in ((20, 704), (704, 24)))

    def product(a, b):
        return torch._int_mm(a, b)

    assert torch.equal(torch.compile(product, backend=backend)(a, b), (a.double() @ b.double()).int())
    assert "i8×i8→i32" in explained(product, a, b)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 40, 64).bfloat16())

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weight.transpose(1, 2), ends)


@pytest.mark.parametrize("format", [None, "int4"])
def test_grouped_mm_at_any_number_of_rows(device, format):
    module, options = Experts().to(device), {"freeze": True, "quantize": format}
    compiled = torch.compile(module, backend=backend, options=options, dynamic=True)
    weights = module.weight.transpose(1, 2)
    weights = tw.quantize(weights, format).dequantize() if format else weights
    for ends in [2, 2, 9], [0, 11, 12]:
        x = torch.randn(ends[-1], 64, device=device).bfloat16()
        result = compiled(x, torch.tensor(ends, dtype=torch.int32, device=device))
        for start, stop, w in zip([0, *ends], ends, weights, strict=False):
            check(result[start:stop], x[start:stop].double(), w.double(), "bf16")
    text = explained(module, x, torch.tensor(ends, dtype=torch.int32, device=device), freeze=True, quantize=format)
    assert f"among 3 experts, bf16×{format or 'bf16'}" in text


class GatedExperts(torch.nn.Module):
    def __init__(self, halves):
        super().__init__()
        self.weight, self.halves = torch.nn.Parameter(torch.randn(3, 656, 128).bfloat16() / 11), halves

    def forward(self, x, ends):
        both = torch._grouped_mm(x, self.weight.mT, ends)
        return functional.silu(both[:, self.halves[0]]) * both[:, self.halves[1]]


@pytest.mark.parametrize(
    ("halves", "format"), [((slice(328), slice(328, None)), None), ((slice(1, None, 2), slice(0, None, 2)), "int4")]
)
def test_experts_are_gated_in_their_own_launch(device, halves, format):
    module, options = GatedExperts(halves).to(device), {"freeze": True, "quantize": format}
    compiled = torch.compile(module, backend=backend, options=options, dynamic=True)
    weights = tw.quantize(module.weight.mT, format).dequantize() if format else module.weight.mT
    for ends in [[1, 1, 700], [3, 15, 40], *[[0, 2, 2], [2900, 3000, 5001]] * (device == "cuda")]:
        x, offsets = torch.randn(ends[-1], 128, device=device).bfloat16(), torch.tensor(ends, device=device).int()
        both = torch.cat(
            [rows.double() @ w.double() for rows, w in zip(x.tensor_split(ends[:-1]), weights, strict=True)]
        )
        expected = functional.silu(both[:, halves[0]]) * both[:, halves[1]]
        torch.testing.assert_close(compiled(x, offsets).double(), expected, rtol=0.02, atol=1e-4)
    text = explained(module, x, offsets, **options)
    assert "1 launches" in text and f"gated matmul {ends[-1]}x328x128 among 3 experts" in text


class ScaledIntegers(torch.nn.Module):
    def __init__(self, groups, finish=lambda weights: weights):
        super().__init__()
        self.register_buffer("codes", torch.randint(-128, 128, (48, groups, 128 // groups), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(48, groups, 1))
        self.finish = finish

    def weights(self):
        return self.finish(self.codes.float() * self.scales).reshape(48, 128)

    def forward(self, x):
        return functional.linear(x, self.weights())


@pytest.mark.parametrize(
    ("groups", "finish", "types"), [(1, torch.clone, "int8"), (4, torch.clone, "int8"), (1, torch.abs, "f32")]
)
def test_an_integer_weight_times_a_scale_keeps_its_codes(groups, finish, types):
    module, x = ScaledIntegers(groups, finish), torch.randn(3, 128)
    check(torch.compile(module, backend=backend, options={"freeze": True})(x), x.double(), module.weights().T.double())
    assert f"f32×{types}" in explained(module, x, freeze=True)


@pytest.mark.parametrize(("family", "quantize"), [("GptOss", None), ("Mixtral", "int8")])
def test_hugging_faces_experts(family, quantize):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 9, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(**sizes)
    layer = transformers.AutoModel.from_config(config, experts_implementation="grouped_mm").layers[0].mlp.experts
    arguments = torch.randn(9, 64), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    expected = layer(*arguments)
    result = torch.compile(layer, backend=backend, options={"freeze": True, "quantize": quantize})(*arguments)
    torch.testing.assert_close(result, expected, rtol=0, atol=(0.03 if quantize else 1e-5) * expected.abs().max())
    text = explained(layer, *arguments, freeze=True, quantize=quantize)
    assert text.count(f"experts, f32×{quantize or 'f32'}") == 2 and ("gated matmul" in text) == (family == "Mixtral")


@pytest.mark.gpu
def test_hugging_faces_experts_on_a_gpu():
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 9}
    model = transformers.AutoModel.from_config(transformers.MixtralConfig(**sizes), experts_implementation="grouped_mm")
    layer, x = model.layers[0].mlp.experts.to("cuda", torch.bfloat16), torch.randn(300, 256).to("cuda", torch.bfloat16)
    arguments = x, torch.rand(300, 8).cuda().topk(2).indices, torch.rand(300, 2).cuda()
    expected, result = layer(*arguments), torch.compile(layer, backend=backend, options={"freeze": True})(*arguments)
    torch.testing.assert_close(result, expected, rtol=0, atol=0.02 * float(expected.abs().max()))
    assert explained(layer, *arguments, freeze=True).count("experts, bf16×bf16") == 2

import copy
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import AttentionNode

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
BACKEND = resolve_name(PROJECT["entry-points"]["torch_dynamo_backends"]["tilewright"])


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


def compiled(function, **options):
    return torch.compile(function, backend=BACKEND, **options)


def check(function, *args, tolerance=2e-5, calls=1, **options):
    ours = compiled(function, **options)
    with torch.no_grad():
        expected = function(*args)
        for _ in range(calls):
            torch.testing.assert_close(ours(*args), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = self.norm(x + self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        for norm in (self.stem[1], self.branch[1]):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        x = self.stem(x)
        return torch.relu(x + self.branch(x)).mean((2, 3))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("kind", "shape"), [(Block, (2, 9, 32)), (Residual, (2, 3, 13, 12))])
def test_models_agree_with_eager(device, kind, shape, freeze):
    check(kind().eval().to(device), torch.randn(shape, device=device), calls=4, options={"freeze": freeze})


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "shape"), [(Block, (2, 9, 32)), (Residual, (2, 3, 13, 12))])
def test_replays_see_new_inputs_and_keep_old_results(kind, shape):
    model = kind().eval().to("cuda", torch.bfloat16)
    ours, x = compiled(model, options={"freeze": True}), torch.zeros(shape, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        previous = expected = None
        for _ in range(8):
            result = ours(x.normal_())
            torch.testing.assert_close(previous, expected, rtol=0.05, atol=0.05)
            previous, expected = result, model(x)


def test_plans_list_fused_launches_and_what_is_left():
    text = tw.plan(Block().eval(), (torch.randn(2, 9, 32),), overrides={"freeze": True}).explain()
    assert "model of 6 launches" in text
    assert "matmul 18x96x32" in text
    assert "Left to PyTorch" not in text
    assert "Left to PyTorch\n  1 × aten.sort" in tw.plan(lambda x: x.exp().sort(1), (torch.randn(2, 9),)).explain()
    plan = tw.plan(Residual().eval().bfloat16(), (torch.randn(2, 3, 16, 16).bfloat16(),), machine="h100")
    assert "wait_for_previous_kernel" in plan.source()


def test_a_function_that_breaks_its_graph_has_a_whole_plan():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y @ y

    plan = tw.plan(function, (torch.randn(4, 4),))
    assert [graph["launches"] for graph in plan._facts()["graphs"]] == [1, 1]
    assert "model of 2 graphs" in plan._page()


def test_weights_are_read_again_unless_frozen():
    layers, x = [nn.Linear(8, 8) for _ in range(2)], torch.randn(3, 8)
    live = compiled(lambda x: layers[0](x))
    with torch.no_grad():
        live(x)
        layers[0].weight.data += 1
        torch.testing.assert_close(live(x), layers[0](x))
        frozen = compiled(lambda layer, x: layer(x), options={"freeze": True})
        for layer in layers:
            torch.testing.assert_close(frozen(layer, x), layer(x))


def test_sizes_may_change(device):
    model = Block().eval().to(device)
    ours = compiled(model, options={"freeze": True}, dynamic=True)
    with torch.no_grad():
        for shape in ((2, 9, 32), (3, 5, 32), (2, 17, 32), (2, 9, 32)):
            x = torch.randn(shape, device=device)
            torch.testing.assert_close(ours(x), model(x), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("freeze", [False, True])
def test_only_what_a_new_size_reaches_is_translated_again(device, freeze):
    first, second = (Block().eval().to(device) for _ in range(2))

    def step(x, past):
        hidden = first(x + past.shape[1])
        past = torch.cat([past, hidden], 1)
        return second(hidden + past.max(1, keepdim=True).values), past

    x, past = torch.randn(2, 1, 32, device=device), torch.randn(2, 3, 32, device=device)
    torch._dynamo.mark_dynamic(past, 1)
    ours = compiled(step, options={"freeze": freeze})
    with torch.no_grad(), mock.patch.object(Builder, "matmul", autospec=True, side_effect=Builder.matmul) as matmul:
        for _ in range(3):
            torch.testing.assert_close(ours(x, past), expected := step(x, past), rtol=1e-4, atol=1e-4)
            x, past = expected
    assert matmul.call_count == 12


def test_graphs_of_one_function_share_frozen_weights_until_a_reset():
    layer = nn.Linear(8, 8)
    ours = compiled(lambda x: layer(x), options={"freeze": True})
    with torch.no_grad():
        ours(torch.randn(2, 8))
        before = layer(x := torch.randn(3, 8))
        layer.weight.data += 1  # which a second graph that packed them again would see
        torch.testing.assert_close(ours(x), before)
        torch.compiler.reset()
        torch.testing.assert_close(ours(x := torch.randn(2, 8)), layer(x))


def test_mutation_aliasing_and_strides_are_as_in_eager(device):
    def function(x, y):
        x[1:].mul_(2)
        return x.t(), y.clone(), (y + x).t(), y[2]

    x, y = torch.randn(5, 4, device=device), torch.randn(4, 5, device=device).t()
    own = x.clone()
    results, expected = compiled(function, mode="reduce-overhead")(own, y), function(x, y)
    torch.testing.assert_close((own, *results), (x, *expected), check_stride=True)
    assert [result.data_ptr() for result in results[::3]] == [own.data_ptr(), y[2].data_ptr()]
    assert results[1].data_ptr() != y.data_ptr()


@pytest.mark.parametrize(("kind", "shape"), [(Block, (2, 9, 32)), (Residual, (2, 3, 8, 8))])
def test_gradients_agree_with_eager(device, kind, shape):
    theirs, x = kind().to(device), torch.randn(shape, device=device)
    ours = copy.deepcopy(theirs)
    for model in (compiled(ours), theirs):
        model(x).square().mean().backward()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_elementwise_and_indexing_operators(device):
    def function(x, i):
        return (
            torch.where((x > 0) & ~(i == 1), x.sin() * i, x.abs().log1p()).clamp(-0.5, 2) + F.leaky_relu(x) ** 3,
            (i // -2 + i % -3, torch.div(i, 2, rounding_mode="trunc"), (x * 3).long(), i.bool() | (x < 0)),
            (x[i[0].abs()], x[:, i[0]], x.gather(1, i.abs()), x[i[0], i[1]], F.embedding(i.abs(), x)),
            (torch.cat([x, i, x.flip(0)], 1).tril(1), F.pad(x, (2, -1), value=7), x.repeat(2, 1, 2)),
            (x.argmax(1), x.var(0), x.amin(), i.sum(0), (x > 1).any(1), x.log_softmax(0), x.logsumexp(1)),
        )

    check(function, torch.randn(6, 7, device=device), torch.randint(-5, 6, (6, 7), device=device))


def test_image_operators(device):
    def function(x, w):
        return (
            F.silu(F.group_norm(x, 3, w, w)),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 1280, ceil_mode=True),
            F.max_pool2d(x, 2, 1, 1, dilation=2),
            F.interpolate(x, scale_factor=2),
            F.pad(x, (1, 2, 0, 1), mode="reflect"),
        )

    x = torch.randn(2, 12, 8, 6, device=device).contiguous(memory_format=torch.channels_last)
    check(function, x, torch.randn(12, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_changes_of_memory_format_and_groups_of_few_channels(device, dtype):
    def function(x, w):
        return x.contiguous(), *(F.silu(F.group_norm(x, groups, w, w)) for groups in (35, 7))

    x = torch.randn(2, 70, 9, 11, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
    check(function, x, torch.randn(70, device=device, dtype=dtype), tolerance=0.03 if dtype.itemsize == 2 else 2e-5)


def test_transposed_convolution_and_instance_norm_are_ours(device):
    def function(x, w, bias):
        return (
            F.conv_transpose2d(x, w, bias, (2, 3), (1, 0), (1, 2), groups=2),
            F.conv_transpose2d(x, w, None, (4, 1), (0, 2), dilation=(2, 3)),
            F.conv_transpose1d(x[:, :, 0], w[..., 0], bias[:3], 3),
            F.instance_norm(x, weight=bias, bias=bias),
        )

    args = [torch.randn(shape, device=device) for shape in ((2, 6, 5, 7), (6, 3, 3, 2), 6)]
    check(function, *args)
    assert "Left to PyTorch" not in tw.plan(function, args).explain()


@pytest.mark.parametrize("view", [lambda y: y.unsafe_chunk(2)[1], torch.dequantize], ids=["chunk", "dequantize"])
def test_an_undeclared_view_outlives_the_arena(view):
    def function(x):
        return view((x @ x).sin()), (x.cos() @ x).exp() @ x

    ours, x = compiled(function), torch.randn(16, 16) / 4
    first = ours(x)
    ours(2 * x)
    torch.testing.assert_close(first, function(x), rtol=1e-4, atol=1e-4)


def test_what_we_lack_stays_with_pytorch(device):
    def function(x):
        spectrum = torch.fft.rfft(x * 2)
        return spectrum, spectrum.abs() + 1, (x + 1).unfold(1, 3, 1) * 2, x.exp().sort(1).indices + 1, x.cpu() + 1

    x = torch.randn(4, 8, device=device)
    check(function, x, calls=3)
    check(lambda x: (x + 1).as_strided((2, 2), (1, 3), 1) * 2, x)
    check(lambda x: (x + 1)[0].as_strided((2, 2), (8, 1)) * 2, x)


def test_constant_masks_are_dropped_and_others_kept(device):
    def function(q, hidden):
        positions = torch.ones(6, device=q.device).cumsum(0)
        causal = positions[:, None] >= positions
        masks = causal, (positions > 0)[:, None].expand(6, 6), causal.T, causal & hidden, causal.to(q.dtype)
        return [F.scaled_dot_product_attention(q, q * 2, q + 1, mask).transpose(1, 2).flatten(2) for mask in masks]

    dtype, tolerance = (torch.float32, 2e-5) if device == "cpu" else (torch.float16, 5e-3)  # where attention is ours
    args = torch.randn(2, 3, 6, 8, device=device, dtype=dtype), torch.tensor([1, 1, 0, 1, 0, 1], device=device).bool()
    check(function, *args, calls=3, tolerance=tolerance)
    steps = tw.plan(function, args)._program.steps
    assert [len(step.node.reads) for step in steps if isinstance(step.node, AttentionNode)] == [3, 3, 4, 4, 4]


def test_a_detour_through_f64_keeps_its_precision(device):
    check(lambda x: ((x.double() + 1e9) - 1e9).float(), torch.randn(9, device=device))


def test_calls_with_prepacked_weights_or_out_break_the_graph():
    x, w, out = torch.randn(3, 8), tw.prepack(torch.randn(8, 8)), torch.empty(3, 8)
    check(lambda x: tw.matmul(x + 1, w, activation="relu") * 2, x)
    check(lambda x: tw.matmul(x, x.t() @ x, out=out) + 1, x)


def test_unknown_options_are_refused():
    with pytest.raises(Exception, match="did you mean 'freeze'"):
        compiled(torch.sin, options={"freze": True})(torch.ones(2))

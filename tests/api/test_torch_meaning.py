"""Programs whose types, storage, state and errors must be those of eager mode."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import tilewright as tw
from tilewright.frontends.pytorch.backend import backend
from tilewright.frontends.pytorch.precision import precisions

NAN, INF, BF16 = float("nan"), float("inf"), torch.bfloat16


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


def frozen(function):
    return torch.no_grad()(compiled(function, options={"freeze": True}))


@pytest.mark.parametrize(
    ("function", "given", "dtype", "right"),
    [
        (lambda x: x == -1e4, [-1e4], BF16, [True]),
        (lambda x: (x > 0.1).double(), [0.1], torch.float32, [0]),
        (lambda x: x / x, [3e38], BF16, [1]),
        (lambda x: x * 1e9, [10**10], torch.int64, [torch.tensor(1e19).item()]),
        (lambda x: x.half().float(), [2049, 70000], torch.float32, [2048, INF]),
        (lambda x: x.float().double(), [1 + 2**-40], torch.float64, [1]),
        (lambda x: (x * 1103515245 + 12345) % 1000, [77], torch.int32, [290]),
        (lambda x: (x + 100) // 2, [200], torch.uint8, [22]),
        (lambda x: x // 3, [-(2**63)], torch.int64, [-(2**63) // 3]),
        (lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), [1], torch.float32, [INF]),
        (lambda x: (x / 3).floor().to(BF16), [3, 6, 21], torch.float32, [1, 2, 7]),
    ],
)
def test_an_operator_computes_in_its_own_types(device, function, given, dtype, right):
    assert compiled(function)(torch.tensor(given, dtype=dtype, device=device)).tolist() == right


def test_a_scalar_tensor_is_narrowed_where_eager_mode_narrows_it():
    def function(s, x):
        return s * x, x * s, s / x, x / s

    s, x = torch.tensor(1.0004), torch.linspace(1, 2, 50).half()
    torch.testing.assert_close(compiled(function)(s, x), function(s, x), rtol=0, atol=0)


def test_a_stored_maximum_equals_one_of_the_products(device):
    def function(x, y):
        top = (x * y).amax(1, keepdim=True)
        return top, (x * y == top).sum(1)

    x, y = torch.randn(2, 8, 50, device=device).to(BF16)
    torch.testing.assert_close(compiled(function)(x, y), function(x, y), rtol=0, atol=0)


def test_a_scale_is_not_folded_into_weights_that_cannot_hold_it(device):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.s = nn.Parameter(torch.ones(8, 8).half()), nn.Buffer(torch.full([8], 1e5))
            self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False).half(), nn.BatchNorm2d(8, eps=1e-14)
            self.norm.running_var.fill_(1e-12)

        def forward(self, x):
            return (x @ self.w).float() * self.s, self.norm(self.conv(x[..., None, None]))

    model, x = Scaled().eval().to(device), torch.full((2, 8), 2**-8, device=device).half()
    torch.testing.assert_close(frozen(model)(x), model(x), rtol=5e-3, atol=5)


def test_an_f32_bias_of_attention_keeps_its_digits():
    q, bias = torch.randn(1, 2, 6, 8).to(BF16), 500 + torch.randn(1, 1, 6, 6)
    bias[..., 2, :] = torch.finfo(torch.float32).min
    arguments = q, q.flip(2), q + 1, bias
    ours = frozen(lambda *given: F.scaled_dot_product_attention(*given))
    torch.testing.assert_close(ours(*arguments), F.scaled_dot_product_attention(*arguments), rtol=0.02, atol=0.02)


def test_results_that_share_storage_go_on_sharing_it(device):
    def function():
        out = torch.zeros(4, device=device)
        head = out[:2]
        torch._dynamo.graph_break()
        head += 5
        return out

    assert compiled(function)().tolist() == [5, 5, 0, 0]
    x = torch.arange(9.0, device=device)
    tail = compiled(lambda x: x.chunk(2)[-1].mul_(2), dynamic=True)(x[3:])
    assert tail.tolist() == [12, 14, 16] and tail.data_ptr() == x[6:].data_ptr()


def test_a_strided_view_is_not_made_the_base_of_its_tensor():
    whole, sparse = compiled(lambda x: (y := x + 1, y[::2]))(torch.zeros(9))
    assert sparse._base is whole


def test_lazy_negation_is_not_lost(device):
    z = torch.tensor([1 + 2j, 3 - 4j], device=device)
    assert compiled(lambda z: z.conj().imag * 2)(z).tolist() == [-4, 8]
    assert compiled(lambda x: x * 2)(z.conj().imag).tolist() == [-4, 8]


def test_freeze_notices_what_the_version_counter_notices(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = nn.Buffer(torch.zeros(2, 2))

        def forward(self, x):
            self.state += 1
            torch._dynamo.graph_break()
            return x @ self.state

    ours, x = frozen(Counting().to(device)), torch.ones(1, 2, device=device)
    assert [ours(x)[0, 0].item() for _ in range(7)] == [2, 4, 6, 8, 10, 12, 14]
    layer = nn.Linear(2, 2).to(device)
    (ours := frozen(layer))(x)
    layer.load_state_dict(nn.Linear(2, 2).state_dict())
    torch.testing.assert_close(ours(x), layer(x))


@pytest.mark.parametrize("fused", [False, True])
def test_freeze_notices_eager_training(device, fused):
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 2)).to(device).eval()
    ours, optimizer = frozen(model), torch.optim.Adam(model.parameters(), 0.1, fused=fused)
    for _ in range(5):
        x = torch.randn(4, 2, device=device)
        model.eval()
        torch.testing.assert_close(ours(x), model(x))
        model.train()(x).square().sum().backward()
        optimizer.step()


@torch.no_grad()
@pytest.mark.parametrize("batch", [4, 3], ids=["the same graph", "a new graph"])
def test_freeze_notices_statistics_that_move_alone(device, batch):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)).to(device).eval()
    ours = compiled(model, options={"freeze": True}, dynamic=False)
    x = torch.randn(4, 3, 5, 5, device=device)
    ours(x)
    for shift in range(1, 4):
        model.train()(x + 10 * shift)
        torch.testing.assert_close(ours.eval()(x[:batch]), model(x[:batch]), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(("shape", "axis"), [((20_000_003, 2), 0), ((300_000_007,), 0)])
def test_a_long_sum_is_accurate(device, shape, axis):
    x = torch.full(shape[1:], 1.1, device=device).expand(shape)
    x = x.contiguous() if x.dim() > 1 else x
    torch.testing.assert_close(compiled(lambda x: x.mean(axis))(x), x[0], rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda table, i: F.embedding(i, table), 50),
        (lambda table, i: F.embedding(i, table)[:1] + 1, -1),
        (lambda table, i: table[i + 1], -12),
        (lambda table, i: table.index_select(0, i), 10),
        (lambda table, i: table.gather(0, i[:, None]), 2**40),
    ],
)
def test_a_bad_index_is_an_error(device, function, bad):
    ours, table = compiled(function), torch.randn(10, 2, device=device)
    good = torch.tensor([1, 2, 3], device=device)
    for _ in range(4):
        ours(table, good)
    with pytest.raises(IndexError, match=r"index -?\d+ is out of range for an axis of 10 elements"):
        ours(table, torch.tensor([1, 2, bad], device=device)).cpu()
        assert device == "cuda"
        ours(table, good)
    torch.testing.assert_close(ours(table, good), function(table, good))


def test_an_integer_division_by_zero_is_an_error_on_the_cpu():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x, y: x // y)(torch.tensor([1, 2]), torch.tensor([1, 0]))


def test_a_term_whose_factor_is_zero_is_left_out(device):
    bad, good = torch.full((3, 3), NAN, device=device), torch.ones(3, 3, device=device)
    results = compiled(lambda: (good.addmm(bad, bad, alpha=0), bad.addmm(good, good, beta=0)))()
    torch.testing.assert_close(results, (good, 3 * good))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda f, *args: make_fx(f)(*args), lambda f, *args: torch.jit.trace(f, args)])
def test_other_tracers_see_our_calls(trace):
    def function(x, w):
        return tw.matmul(tw.conv2d(x, w, padding=1), x[0, 0], activation="relu")

    first, second = ([torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3)] for _ in range(2))
    torch.testing.assert_close(trace(function, *first)(*second), function(*second))


def test_group_norm_trains_under_autocast():
    theirs, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4)), torch.randn(2, 4, 6, 6)
    ours = copy.deepcopy(theirs)
    for model in (compiled(ours), theirs):
        with torch.autocast("cpu"):
            y = model(x)
        (y * x[..., :4, :4]).sum().backward()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, rtol=0.05, atol=0.1)


@pytest.fixture
def flags():
    owners = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [owner.fp32_precision for owner in owners]
    yield owners
    for owner, value in zip(owners, before, strict=True):
        owner.fp32_precision = value


def test_matmul_and_convolution_follow_their_own_tf32_flags(flags):
    for chosen in (("tf32", "ieee"), ("ieee", "tf32")):
        flags[0].fp32_precision, flags[1].fp32_precision = chosen
        assert [precision or "ieee" for precision in precisions()] == list(chosen)


@pytest.mark.gpu
def test_tf32_is_used_only_where_it_is_allowed(flags):
    def error(result, exact):
        return ((result - exact).norm() / exact.norm()).item()

    def function(x, w):
        return x @ x, F.conv2d(x, w)

    x, w = torch.randn(4, 64, 64, 64, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    flags[0].fp32_precision, flags[1].fp32_precision = "tf32", "ieee"
    product, convolved = map(error, compiled(function)(x, w), function(x.double(), w.double()))
    assert convolved < 1e-5 < product

    flags[1].fp32_precision, w = "tf32", w.requires_grad_()
    (exact,) = torch.autograd.grad(F.conv2d(x.double(), w.double()).square().sum(), w)
    for convolve in (tw.conv2d, compiled(lambda x, w: tw.conv2d(x, w))):
        assert error(torch.autograd.grad(convolve(x, w).square().sum(), w)[0], exact) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("is_all_ours", [True, False])
def test_only_pytorchs_operators_need_a_capture_and_it_may_fail(monkeypatch, is_all_ours):
    from tilewright.runtime.cuda import driver
    from tilewright.runtime.executable import Run

    def interrupted(*arguments):
        failures.append(bool(driver.api().cuCtxSynchronize()[0]))
        return run(*arguments)

    def function(x):
        y = (x @ x).softmax(2) @ x
        return y if is_all_ours else F.scaled_dot_product_attention(y, x, x)  # which in f32 is PyTorch's

    run, x, failures = Run.__call__, torch.randn(1, 1, 64, 64, device="cuda"), []
    monkeypatch.setattr(Run, "__call__", interrupted)
    ours, expected = frozen(function), function(x)
    for _ in range(12):
        torch.testing.assert_close(ours(x), expected, rtol=1e-3, atol=1e-3)
    assert (not any(failures) and len(failures) < 12) if is_all_ours else any(failures)
    torch.rand(1, device="cuda")
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_strided_scatter_leaves_the_rest_of_the_graph_to_us(device, dynamic, monkeypatch):
    def function(x):
        pooled = F.adaptive_avg_pool2d(x.sin(), 1)
        return torch.as_strided_scatter(pooled.flatten() * 2, x[0, :2, 0, 0], [2], [3], 1).square().sum()

    monkeypatch.setattr("tilewright.frontends.pytorch.compiled.left_whole", None)
    monkeypatch.setattr("tilewright.frontends.pytorch.backend._in_eager_mode", None)
    x = torch.randn(2, 8, 3, 5, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(function, dynamic=dynamic), function)))


def test_a_graph_that_works_on_raw_storage_keeps_the_kernels_of_eager_mode():
    def function(x, mask):
        past = x.sin()[:2].as_strided([1, 1, 4, 8], [0, 0, 8, 1], 8)
        seen = F.scaled_dot_product_attention(past, past, past, mask)[0, 0]
        return F.layer_norm(seen, [8]), F.cross_entropy(seen, torch.arange(4))

    ours, x, mask = compiled(function), torch.randn(9, 8, requires_grad=True), torch.ones(4, 4).tril().bool()
    for given in x, x, x.detach():
        found, expected = ours(given, mask), function(given, mask)
        assert type(found[0].grad_fn) is type(expected[0].grad_fn)
        torch.testing.assert_close(found, expected)


def test_a_graph_whose_sizes_depend_on_the_data_keeps_the_kernels_of_eager_mode():
    def function(x):
        return F.layer_norm(x[x[:, 0] > 0], [8])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        y = torch.compile(function, backend=backend, fullgraph=True)(x := torch.randn(9, 8, requires_grad=True))
    assert type(y.grad_fn) is type(function(x).grad_fn) and torch.equal(y, function(x))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_gradient_of_cross_entropy(device, reduction):
    def loss(x, target):
        return F.cross_entropy(F.gelu(x), target, ignore_index=2, reduction=reduction).square().sum()

    x, target = torch.randn(5, 11, device=device).requires_grad_(), torch.tensor([0, 2, 10, 3, 3], device=device)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, target), x) for f in (compiled(loss), loss)))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"stride": 2, "padding": 1, "output_padding": 1}),
        ((5, 2), {"stride": (3, 4), "groups": 2}),
        (3, {"stride": 2, "dilation": 2, "padding": 3}),
        ((4, 3), {"stride": (4, 1), "dilation": (6, 2)}),
    ],
)
def test_a_transposed_convolution_spreads_no_nan(size, options, device):
    layer, x = torch.nn.ConvTranspose2d(6, 4, size, **options).double(), torch.randn(2, 6, 5, 7).double()
    x[0, 1, 2, 3], x[1, 4, 0, 6] = torch.inf, torch.nan
    with torch.no_grad():
        expected = layer(x).float()
        actual = torch.compile(layer.float().to(device), backend=backend)(x.float().to(device))
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_checks_that_only_raise_still_run(requires_grad):
    def function(x):
        return torch.linalg.inv(x * 2).sin() + torch.linalg.cholesky(x @ x.T)

    x = torch.randn(5, 5, requires_grad=requires_grad)
    torch.testing.assert_close(compiled(function)(x), function(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(function)(torch.zeros(5, 5, requires_grad=requires_grad))


def test_an_integer_product_takes_fractional_factors_as_eager_does():
    def function(x):
        return torch.baddbmm(x, x, x, alpha=2.6, beta=0.2)

    x = torch.arange(18).view(2, 3, 3)
    assert torch.equal(compiled(function)(x), function(x))

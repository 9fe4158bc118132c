import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import ACTIVATIONS, run_python
from torch.autograd import gradcheck

import tilewright as tw


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matmul_gradients_through_each_activation(activation):
    def function(a, b, bias, residual):
        return tw.matmul(a, b, bias=bias, residual=residual, activation=activation, alpha=0.5)

    assert gradcheck(function, leaves((2, 3, 4), (4, 5), (5,), (3, 5)), fast_mode=True)


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (3, 4, 2))])
def test_matmul_gradients_of_vectors_and_batches(shapes):
    assert gradcheck(tw.matmul, leaves(*shapes), fast_mode=True)


@pytest.mark.parametrize("options", [{"stride": 2, "padding": (1, 0, 2, 1)}, {"padding": "same", "dilation": 2}])
def test_conv2d_gradients(options):
    def function(x, w, bias):
        return tw.conv2d(x, w, bias=bias, groups=2, activation="tanh", **options)

    assert gradcheck(function, leaves((2, 4, 6, 5), (6, 2, 3, 2), (6,)), fast_mode=True)


def test_operators_pass_opcheck(device):
    a, b, bias, x, w = leaves((3, 4), (4, 5), (5,), (2, 4, 6, 5), (5, 4, 3, 3), dtype=torch.float32, device=device)
    tw.matmul(a, b)  # registers them
    torch.backends.cudnn.allow_tf32 = False
    torch.library.opcheck(torch.ops.tilewright.matmul, (a, b, bias, None, 2, 0.5, None, None, None, None))
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    torch.library.opcheck(torch.ops.tilewright.conv2d, (x, w, bias, None, 1, [1], [1], [1], 1, None, None, None, None))


def test_calls_trace_without_a_break_in_a_new_process():
    script = """
import torch, tilewright as tw
def f(x, w, b):
    return tw.matmul(tw.conv2d(x, w, padding=1, activation="relu"), b, activation="gelu", out_dtype="f32")
args = torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3), torch.randn(4, 5)
result = torch.compile(f, backend="eager", fullgraph=True)(*args)
torch.testing.assert_close(result, f(*args))
assert "Left to PyTorch" not in tw.plan(f, args).explain()
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


def test_calls_that_autograd_cannot_follow_are_refused():
    a, b = leaves((3, 4), (4, 5))
    for call in (partial(tw.matmul, a, b, out=torch.empty(3, 5)), partial(tw.matmul, a, tw.prepack(b))):
        with pytest.raises(tw.InputError, match="no_grad"):
            call()
    with torch.no_grad():
        torch.testing.assert_close(tw.matmul(a, tw.prepack(b)), a @ b)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_the_tensor_parallel_example_runs_on_two_processes():
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    launcher = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = run_python(*launcher, str(example), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert "hidden (Shard(dim=1),), output (Partial(sum),)" in done.stdout


def test_a_forward_mode_tangent_is_refused_and_not_dropped():
    a, forward = torch.ones(4, 4), torch.autograd.forward_ad
    with forward.dual_level():
        assert (tw.matmul(a, a) == 4).all()
        with pytest.raises(tw.InputError, match="forward-mode"):
            tw.matmul(forward.make_dual(a, a), a)

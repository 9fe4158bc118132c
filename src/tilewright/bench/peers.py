"""Each peer's quickest way to do a workload."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

from tilewright.dtypes import DType
from tilewright.frontends.eager.attention import ATTENTION
from tilewright.frontends.eager.matmul import MATMUL
from tilewright.frontends.workload import Workload
from tilewright.ops.attention import Attention
from tilewright.ops.conv import Conv
from tilewright.ops.tensor import Tensor

# Takes the operands and the bias, if there is one.
Peer = Callable[..., Any]


def installed_torch() -> Any:
    return import_module("torch") if find_spec("torch") else None


def why_no_peer() -> str:
    return "the PyTorch here has no call to match" if find_spec("torch") else "install PyTorch for a peer"


def torch_view(memory: Any, tensor: Tensor) -> Any:
    """The tensor whose span is `memory`, on the host or on a GPU."""
    torch = installed_torch()
    return torch.as_tensor(memory).view(getattr(torch, tensor.dtype.long_name)).as_strided(tensor.shape, tensor.strides)


def small_kernel() -> Callable[[], object]:
    """One of PyTorch's elementwise kernels, with just enough to do to reach every SM of the GPU."""
    call = partial(installed_torch().zeros(1 << 18, device="cuda").add_, 1)
    call()  # a kernel's first launch loads it
    return call


def numpy_peer(workload: Workload) -> Peer | None:
    a, b, *_ = workload.operands
    is_plain = workload.call is MATMUL and not (workload.bias or workload.options) and a.dtype == b.dtype
    return (lambda a, b: a @ b) if is_plain and a.dtype in (DType.f32, DType.f64) else None


def torch_peer(workload: Workload, on_gpu: bool) -> Peer | None:
    torch, (a, b, *_) = installed_torch(), workload.operands
    if not torch or a.dtype != b.dtype or (on_gpu and not torch.cuda.is_available()):
        return None
    if workload.call is ATTENTION:
        return _attention(cast(Attention, workload.lower().problem), on_gpu)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = (
        workload.options.get("precision") == "tf32"
    )
    functional, activation = torch.nn.functional, workload.options.get("activation")
    activations: dict[str | None, Peer] = {None: lambda x: x, "gelu_tanh": partial(functional.gelu, approximate="tanh")}
    activate = activations.get(activation) or getattr(functional, str(activation))
    if a.dtype.itemsize == 1:
        return _narrow_product(workload, activate, on_gpu) if workload.call is MATMUL else None
    if workload.call is not MATMUL:
        return _convolution(workload, activate, on_gpu)
    out_dtype = workload.options.get("out_dtype") or a.dtype
    if out_dtype != a.dtype:
        if not on_gpu or workload.bias or out_dtype is not DType.f32:
            return None
        return lambda a, b: activate(torch.mm(a, b, out_dtype=torch.float32))
    if on_gpu and workload.bias and activation in ("relu", "gelu", "gelu_tanh"):  # fused by cuBLASLt
        return lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=activation != "relu")
    if len(b.shape) > 2:
        return None if workload.bias else lambda a, b: activate(a @ b)
    return lambda a, b, bias=None: activate(functional.linear(a, b.t(), bias))


def _narrow_product(workload: Workload, activate: Peer, on_gpu: bool) -> Peer | None:
    """On a GPU, PyTorch refuses few rows of int8, and other sides that are not whole vectors."""
    torch, result, (a, b) = installed_torch(), workload.lower().results[0].dtype, workload.operands
    if on_gpu and (any(side % 16 for side in b.shape) or (a.dtype is DType.i8 and a.shape[0] <= 16)):
        return None
    if a.dtype is not DType.e4m3:
        return cast(Peer, torch._int_mm) if a.dtype is DType.i8 and result is DType.i32 else None
    if on_gpu and workload.bias and result is DType.f32:
        return None
    one, dtype = torch.ones((), device="cuda" if on_gpu else "cpu"), getattr(torch, result.long_name)
    return lambda a, b, bias=None: activate(torch._scaled_mm(a, b, one, one, bias, out_dtype=dtype))


def _attention(problem: Attention, on_gpu: bool) -> Peer:
    """On a GPU, cuDNN if it can. PyTorch's diagonal starts at the first key, so another one takes a mask."""
    torch, seen, queries, keys = installed_torch(), problem.visibility, problem.q.shape[2], problem.keys
    options = {"enable_gqa": problem.q.shape[1] != problem.k.shape[1]}
    if seen.left is None and (seen.right is None or queries in (1, keys)):
        options["is_causal"] = seen.right == 0 and queries > 1
    else:
        mask, diagonal = torch.ones(queries, keys, dtype=torch.bool, device="cuda" if on_gpu else "cpu"), keys - queries
        mask = mask if seen.right is None else mask.tril(diagonal + seen.right)
        options["attn_mask"] = mask if seen.left is None else mask.triu(diagonal - seen.left)
    kernels = import_module("torch.nn.attention")
    order = [
        getattr(kernels.SDPBackend, name)
        for name in ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
    ]

    def attend(*operands: Any) -> Any:
        with kernels.sdpa_kernel(order, set_priority=True) if on_gpu else nullcontext():
            return torch.nn.functional.scaled_dot_product_attention(*operands, **options)

    return attend


def _convolution(workload: Workload, activate: Peer, on_gpu: bool) -> Peer | None:
    torch, problem = installed_torch(), cast(Conv, workload.lower().problem)
    torch.backends.cudnn.benchmark = True
    windows = problem.vertical, problem.horizontal
    if any(window.before != window.after for window in windows):
        return None  # PyTorch would have to pad a copy first
    stride, padding, dilation = zip(*((w.stride, w.before, w.dilation) for w in windows), strict=True)
    geometry = stride, padding, dilation, problem.groups
    if on_gpu and workload.bias and workload.options.get("activation") == "relu":
        return lambda x, w, bias: torch.cudnn_convolution_relu(x, w, bias, *geometry)
    return lambda x, w, bias=None: activate(torch.nn.functional.conv2d(x, w, bias, *geometry))

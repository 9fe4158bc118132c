"""Tells, without importing PyTorch, whether it must see a call. Most calls skip its dispatcher, which is slow."""

import sys
from typing import Any

from tilewright.errors import InputError


def is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None


# As `torch.compiler.assume_constant_result` would. Dynamo's walk over the modules can import more, and then fails.
is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_in_make_fx() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def is_tracked(*arrays: Any) -> bool:
    """For gradients, for tracing, or for a tensor subclass such as DTensor."""
    if not is_imported("torch"):
        return False
    import torch

    plain = torch.Tensor
    if torch.compiler.is_dynamo_compiling():
        return True
    if (torch._C._len_torch_function_stack() and _is_in_make_fx()) or torch._C._is_tracing():
        return any(isinstance(x, plain) for x in arrays)
    forward = torch.autograd.forward_ad
    if forward._current_level >= 0 and any(
        isinstance(x, plain) and forward.unpack_dual(x).tangent is not None for x in arrays
    ):
        raise InputError("forward-mode gradients are not supported; use backward, or pass the primal values")
    for array in arrays:
        if type(array) is plain:
            if array.requires_grad and torch.is_grad_enabled():
                return True
        elif array is not None and isinstance(array, plain):
            is_wrapper = type(array).__torch_dispatch__ is not plain.__torch_dispatch__
            if is_wrapper or (array.requires_grad and torch.is_grad_enabled()):
                return True
    return False

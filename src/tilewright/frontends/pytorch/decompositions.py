"""Operators that are rewritten in terms of others while PyTorch traces. One that answers NotImplemented stays."""

from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

from tilewright.frontends.pytorch.aten.table import DECOMPOSED
from tilewright.frontends.pytorch.traced import is_symbolic

_aten = torch.ops.aten
_QUICK_GRADIENTS = {"cpu": (torch.float32,), "cuda": (torch.bfloat16, torch.float16)}
_FEWEST_CHANNELS = 16


def _mixed_group_norm(x: Any, scale: Any, shift: Any, *sizes_and_epsilon: Any) -> Any:
    """On the CPU, f32 parameters beside 16-bit images give f32 statistics. Tracing takes them for 16-bit ones."""
    if all(side is None or side.dtype is x.dtype for side in (scale, shift)):
        return NotImplemented
    result, *statistics = _aten.native_group_norm(x.float(), scale, shift, *sizes_and_epsilon)
    return result.to(x.dtype), *statistics


def _convolution_backward(dy: Any, x: Any, w: Any, bias_shape: Any, *settings: Any) -> Any:
    """With a stride of 1, the images' gradient is a convolution. That of 1×1 filters is a product over the pixels."""
    stride, padding, dilation, transposed, _, groups, (for_x, for_w, for_bias) = settings
    is_plain = (
        x.dim() == 4 and not transposed and groups == 1 and set(stride) == {1} and len(padding) == len(dilation) == 2
    )
    if not is_plain or x.dtype not in _QUICK_GRADIENTS.get(x.device.type, ()) or any(map(is_symbolic, (dy, x, w))):
        return NotImplemented
    margins = [gap * (taps - 1) - pad for gap, taps, pad in zip(dilation, w.shape[2:], padding, strict=True)]
    is_pointwise = w.shape[2:] == (1, 1)
    if min(margins) < 0 or min(w.shape[:2]) < _FEWEST_CHANNELS or x.stride(1) != 1 or not (for_x or is_pointwise):
        return NotImplemented
    dx = dw = None
    if for_x:
        mirrored = w.transpose(0, 1)
        mirrored = mirrored if is_pointwise else mirrored.flip(2, 3)
        dx = _aten.convolution(dy, mirrored, None, stride, margins, dilation, False, [0, 0], 1)
        dx = dx.contiguous(memory_format=torch.channels_last)
    if for_w and is_pointwise:
        left, right = (each.permute(0, 2, 3, 1).flatten(0, 2) for each in (dy, x))
        dw = (left.T @ right).view(w.shape)
    elif for_w:
        dw = _aten.convolution_backward(dy, x, w, None, *settings[:-1], [False, True, False])[1]
    return dx, dw, dy.sum((0, 2, 3)) if for_bias else None


@cache
def decompositions() -> Any:
    theirs = get_decompositions([getattr(_aten, name) for name in DECOMPOSED.split() if hasattr(_aten, name)])
    ours = {
        _aten.native_group_norm.default: _mixed_group_norm,
        _aten.convolution_backward.default: _convolution_backward,
    }
    return {**theirs, **ours}

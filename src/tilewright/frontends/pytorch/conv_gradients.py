"""The gradients of a convolution as a convolution and a product, where ours are faster than PyTorch's own kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from tilewright.frontends.pytorch.traced import is_symbolic
from tilewright.hardware.host import host_cpu

_aten = torch.ops.aten
_QUICK_GRADIENTS = {"cpu": (torch.float32,), "cuda": (torch.bfloat16, torch.float16)}
_FEWEST_CHANNELS = 16
# The channels, in and out, from which a product pays for copying its patches. PyTorch does far better with AVX-512.
_FOR_PATCHES, _FOR_PATCHES_WITH_AVX512 = 64, 512
_MOST_PATCH_BYTES = 1 << 28

Pair = Sequence[int]


def _of_images(dy: Any, w: Any, stride: Pair, padding: Pair, dilation: Pair) -> Any:
    """With a stride of 1, it is a convolution with the filters mirrored. Otherwise None."""
    margins = [gap * (taps - 1) - own for gap, taps, own in zip(dilation, w.shape[2:], padding, strict=True)]
    if set(stride) != {1} or min(margins) < 0:
        return None
    mirrored = w.transpose(0, 1) if w.shape[2:] == (1, 1) else w.transpose(0, 1).flip(2, 3)
    dx = _aten.convolution(dy, mirrored, None, stride, margins, dilation, False, [0, 0], 1)
    return dx.contiguous(memory_format=torch.channels_last)


def _of_filters(dy: Any, x: Any, w: Any, stride: Pair, padding: Pair, dilation: Pair) -> Any:
    """A product over the pixels, with the patches laid out as by im2col. None if that copy would not pay."""
    (count, channels, r, s), pixels = w.shape, dy.permute(0, 2, 3, 1).flatten(0, 2)
    is_pointwise = (r, s, *stride, *padding) == (1, 1, 1, 1, 0, 0)
    patch_bytes = len(pixels) * r * s * channels * x.itemsize
    fewest = _FOR_PATCHES_WITH_AVX512 if host_cpu().vector_bytes > 32 else _FOR_PATCHES
    if not (is_pointwise or (x.is_cpu and min(count, channels) >= fewest and patch_bytes <= _MOST_PATCH_BYTES)):
        return None
    patches = pad(x.permute(0, 2, 3, 1), [0, 0, padding[1], padding[1], padding[0], padding[0]])
    for axis, taps, step, gap in zip((1, 2), (r, s), stride, dilation, strict=True):
        patches = patches.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
    dw = pixels.T @ patches.movedim(3, -1).reshape(len(pixels), r * s * channels)
    return dw.view(count, r, s, channels).permute(0, 3, 1, 2)


def convolution_backward(dy: Any, x: Any, w: Any, bias_shape: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, (for_x, for_w, for_bias) = settings
    is_plain = x.dim() == 4 and not transposed and groups == 1 and len(stride) == len(padding) == len(dilation) == 2
    if not is_plain or x.dtype not in _QUICK_GRADIENTS.get(x.device.type, ()) or any(map(is_symbolic, (dy, x, w))):
        return NotImplemented
    if min(w.shape[:2]) < _FEWEST_CHANNELS or x.stride(1) != 1:
        return NotImplemented
    dx = _of_images(dy, w, stride, padding, dilation) if for_x else None
    dw = _of_filters(dy, x, w, stride, padding, dilation) if for_w else None
    if dx is None and dw is None:
        return NotImplemented
    if for_x and dx is None:
        dx = _aten.convolution_backward(dy, x, w, None, *settings[:-1], [True, False, False])[0]
    if for_w and dw is None:
        dw = _aten.convolution_backward(dy, x, w, None, *settings[:-1], [False, True, False])[1]
    return dx, dw, dy.sum((0, 2, 3)) if for_bias else None

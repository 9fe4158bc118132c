"""Operators that are rewritten in terms of others while PyTorch traces. One that answers NotImplemented stays."""

from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

from tilewright.frontends.pytorch.aten.table import DECOMPOSED
from tilewright.frontends.pytorch.conv_gradients import convolution_backward
from tilewright.frontends.pytorch.dropout import dropout

_aten = torch.ops.aten


def _mixed_group_norm(x: Any, scale: Any, shift: Any, *sizes_and_epsilon: Any) -> Any:
    """On the CPU, f32 parameters beside 16-bit images give f32 statistics. Tracing takes them for 16-bit ones."""
    if all(side is None or side.dtype is x.dtype for side in (scale, shift)):
        return NotImplemented
    result, *statistics = _aten.native_group_norm(x.float(), scale, shift, *sizes_and_epsilon)
    return result.to(x.dtype), *statistics


@cache
def decompositions() -> Any:
    theirs = get_decompositions([getattr(_aten, name) for name in DECOMPOSED.split() if hasattr(_aten, name)])
    ours = {
        _aten.native_dropout.default: dropout,
        _aten.native_group_norm.default: _mixed_group_norm,
        _aten.convolution_backward.default: convolution_backward,
    }
    return {**theirs, **ours}

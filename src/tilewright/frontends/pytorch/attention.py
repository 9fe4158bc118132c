"""PyTorch's scaled_dot_product_attention, kept whole until the importer can decide who runs it.

PyTorch would pick a kernel while tracing, before we know whether the mask is a constant that hides nothing, or is
causal. So calls that need no gradient are traced as one opaque operator.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.graph.views import memory_order

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def attend(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: float | None, enable_gqa: bool) -> Any:
    """The heads of a token lie together in the result, as the fused kernels write them."""
    result = scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    return result.transpose(1, 2).contiguous().transpose(1, 2)


def attend_at_any_size(*arguments: Any) -> Any:
    """cuDNN takes 50 ms to plan for each new shape."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(others) if arguments[0].is_cuda else nullcontext():
        return attend(*arguments)


_SCHEMA = "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, bool enable_gqa) -> Tensor"
_operator = torch.library.custom_op("tilewright::scaled_dot_product_attention", attend, mutates_args=(), schema=_SCHEMA)
_operator.register_fake(
    lambda q, k, v, *_: q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3])).transpose(1, 2)
)
ATTENTION = torch.ops.tilewright.scaled_dot_product_attention.default


def _deferred(q: Any, k: Any, v: Any, mask: Any, *options: Any, dtype: Any, order: list[int]) -> Any:
    """The result has the type and the order of axes that Dynamo saw, on which later views may rely."""
    if mask is not None and mask.dtype is not torch.bool and torch.is_autocast_enabled(q.device.type):
        mask = mask.to(dtype)
    mask = mask if mask is None or mask.stride(-1) == 1 else mask.contiguous()  # or no fused kernel would take it
    result = ATTENTION(q.to(dtype), k.to(dtype), v.to(dtype), mask, *options)
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _may_defer(result: Any, q: Any, k: Any, v: Any, *mask: Any) -> bool:
    is_plain = all(type(each) is FakeTensor and not each.is_nested for each in (result, q, k, v, *mask))
    if not is_plain or result.requires_grad or any(each.dim() != 4 for each in (q, k, v)):
        return False
    return str(q.shape[:3]) == str(result.shape[:3])  # as text, for comparing symbolic sizes would add a guard


def defer_attention(module: Any) -> None:
    """Rewrites, in Dynamo's graph, the calls that need neither gradients nor dropout."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        tensors = [given.get(name) for name in _PARAMETERS[:4]]
        if None in tensors[:3] or given.get("dropout_p", 0) != 0:
            continue
        result, *operands = (each.meta.get("example_value") for each in (node, *tensors) if each is not None)
        if not _may_defer(result, *operands):
            continue
        strides = [stride if isinstance(stride, int) else stride.node.hint for stride in result.stride()]
        if None not in strides:
            node.target = _deferred
            node.args = (*tensors, given.get("is_causal", False), given.get("scale"), given.get("enable_gqa", False))
            node.kwargs = {"dtype": result.dtype, "order": memory_order(strides)}
    module.recompile()

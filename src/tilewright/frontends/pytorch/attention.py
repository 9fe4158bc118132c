"""PyTorch's scaled_dot_product_attention, kept whole until the importer can decide who runs it.

PyTorch would pick a kernel while tracing, before we know whether the mask is a constant that hides nothing, or is
causal. So calls that need no gradient are traced as one opaque operator. Those that need one become `tw.attention`.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.frontends.eager.attention import TOP_LEFT
from tilewright.frontends.pytorch.attention_ops import differentiable
from tilewright.frontends.pytorch.traced import DTYPES, is_symbolic
from tilewright.graph.attention import is_quick
from tilewright.graph.views import memory_order
from tilewright.ops.attention import WIDEST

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


def _deferred(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    is_causal: bool,
    scale: Any,
    gqa: bool,
    dtype: Any,
    order: list[int],
    trains: bool,
) -> Any:
    """The result has the type and the order of axes that Dynamo saw, on which later views may rely."""
    if mask is not None and mask.dtype is not torch.bool and torch.is_autocast_enabled(q.device.type):
        mask = mask.to(dtype)
    mask = mask if mask is None or mask.stride(-1) == 1 else mask.contiguous()  # or no fused kernel would take it
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if trains:
        result = differentiable((q, k, v, mask, None, None), is_causal and TOP_LEFT, None, scale, None)
    else:
        result = ATTENTION(q, k, v, mask, is_causal, scale, gqa)
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _may_defer(result: Any, q: Any, k: Any, v: Any, *mask: Any) -> bool:
    is_plain = all(type(each) is FakeTensor and not each.is_nested for each in (result, q, k, v, *mask))
    if not is_plain or any(each.dim() != 4 for each in (q, k, v)):
        return False
    return str(q.shape[:3]) == str(result.shape[:3])  # as text, for comparing symbolic sizes would add a guard


def _trains_quickly(result: Any, q: Any, k: Any, v: Any, *mask: Any) -> bool:
    """Our gradients are planned for each shape, so sizes that vary stay with PyTorch."""
    if any(map(is_symbolic, (q, k, v, *mask))) or result.device.type not in ("cpu", "cuda"):
        return False
    fits = k.shape[:3] == v.shape[:3] and len(k) == len(q) and max(k.shape[3], v.shape[3]) <= WIDEST
    fits &= all(each.numel() for each in (q, k, v))
    fits &= not any(each.requires_grad or each.dtype is torch.float64 for each in mask)
    return fits and result.dtype in DTYPES and is_quick(DTYPES[result.dtype], result.is_cpu)


def defer_attention(module: Any) -> None:
    """Rewrites, in Dynamo's graph, the calls that need no dropout."""
    for node in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        defer_attention(module.get_submodule(node.args[0].target))
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        tensors = [given.get(name) for name in _PARAMETERS[:4]]
        if None in tensors[:3] or given.get("dropout_p", 0) != 0:
            continue
        result, *operands = (each.meta.get("example_value") for each in (node, *tensors) if each is not None)
        if not _may_defer(result, *operands):
            continue
        options = given.get("is_causal", False), given.get("scale"), given.get("enable_gqa", False)
        is_known = not any(isinstance(option, torch.fx.Node) for option in options)
        if result.requires_grad and not (is_known and _trains_quickly(result, *operands)):
            continue
        strides = [stride if isinstance(stride, int) else stride.node.hint for stride in result.stride()]
        if None not in strides:
            node.target = _deferred
            node.args = (*tensors, *options)
            node.kwargs = {"dtype": result.dtype, "order": memory_order(strides), "trains": result.requires_grad}
    module.recompile()

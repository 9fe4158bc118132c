"""Operators that stay with PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilewright.frontends.pytorch.memory import Boxed
from tilewright.frontends.pytorch.traced import is_ours, results_of, storage_of
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor
from tilewright.sizes import Numbers, evaluator

# Known never to wait for the GPU, and to take tensors of any pitch. Pointwise operators are too.
_PLAIN = (
    "aten::_scaled_dot_product",
    "tilewright::scaled",
    "aten::convolution",
    "aten::cumsum",
    "aten::scatter",
    "aten::topk",
    "aten::upsample",
    "aten::max",
    "aten::min",
    "aten::_adaptive",
    "aten::rand",
    "aten::native_dropout",
)
_SCATTERS = ("index_add", "index_copy", "index_fill", "index_put", "scatter", "scatter_add", "scatter_reduce")
_SETTING_DETERMINISM = Lock()


def is_plain(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and (
        target.name().startswith(_PLAIN) or torch.Tag.pointwise in target.tags
    )


def in_place_form(target: Any) -> Any:
    """Of an operator that changes a few elements of its first operand. Of any other, None."""
    if isinstance(target, torch._ops.OpOverload) and target._schema.name.removeprefix("aten::") in _SCATTERS:
        return getattr(getattr(torch.ops.aten, f"{target.overloadpacket.__name__}_"), target._overloadname)
    return None


def repeatable_form(target: Any) -> Any:
    """On a GPU, PyTorch may sum an embedding's gradient by atomic additions, unless a global flag forbids it."""
    return _embedding_gradient if target is torch.ops.aten.embedding_dense_backward.default else target


def _embedding_gradient(*args: Any) -> Any:
    with _SETTING_DETERMINISM:
        was_set = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        try:  # other threads see the flag too, and must not raise for it
            torch._C._set_deterministic_algorithms(True, warn_only=only_warned or not was_set)
            return torch.ops.aten.embedding_dense_backward.default(*args)
        finally:
            torch._C._set_deterministic_algorithms(was_set, warn_only=only_warned)


def is_pure(target: Any) -> bool:
    is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten" and target._schema.returns
    return bool(is_aten) and torch.Tag.nondeterministic_seeded not in target.tags


def is_attention(target: Any) -> bool:
    """Its forward kernels' other results are scratch, whose devices and shapes tracing gets wrong."""
    return "_scaled_dot_product" in str(target) and "backward" not in str(target)


def may_alias(node: Any) -> bool:
    """Such a result is copied, or it could lie in the arena and be overwritten.

    Some operators, like `unsafe_split`, return views that their schemas do not declare.
    """
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.is_view:
        return True
    read = {storage_of(each) for source in node.all_input_nodes for each in results_of(source) if is_ours(each)}
    return any(storage_of(each) in read for each in results_of(node) if is_ours(each))


def _laid_out(result: Any, layout: tuple[Any, ...] | None, must_copy: bool) -> Any:
    """What an operator returned, with the type, shape and strides that later kernels were planned to read."""
    if layout is None:
        return Boxed(result.clone() if must_copy and torch.is_tensor(result) else result)
    dtype, shape, strides = layout  # tracing gets a few types wrong
    axes = zip(shape, result.stride(), strides, strict=True)
    is_as_planned = all(own == stride for extent, own, stride in axes if extent > 1)
    is_as_planned &= result.dtype is dtype and not result.is_neg()
    if is_as_planned and not must_copy and result.data_ptr() % MAX_ALIGNMENT == 0:
        return result
    return result.new_empty_strided(shape, strides, dtype=dtype).copy_(result)


@dataclass(frozen=True)
class TracedArgument:
    """A tensor argument's strides and device as traced. Our views forget the stride of an axis of one element."""

    strides: tuple[int, ...] | None
    device: Any

    def restore(self, array: Any, traced_strides: Sequence[int] | None) -> Any:
        if traced_strides is None:
            return array
        if 1 in array.shape or not array.numel():
            axes = zip(array.shape, array.stride(), traced_strides, strict=True)
            array = array.as_strided(array.shape, [own if extent > 1 else traced for extent, own, traced in axes])
        return array.to(self.device)


def caller(
    target: Any, arguments: Any, layouts: Sequence[Tensor | None], must_copy: bool = False
) -> Callable[..., list[Any]]:
    """`arguments` is a tree of args and kwargs, with a TracedArgument in the place of each value that a run brings."""
    leaves, structure = pytree.tree_flatten(arguments)
    name = target.name() if isinstance(target, torch._ops.OpOverload) else ""
    is_asynchronous = "c10d" in name and "wait" not in name  # it would read the arena too late

    numbers_in_leaves = [leaf.strides if isinstance(leaf, TracedArgument) else leaf for leaf in leaves]
    planned = [each and (getattr(torch, each.dtype.long_name), each.shape, each.strides) for each in layouts]
    at_sizes = evaluator((numbers_in_leaves, planned))

    def call(numbers: Numbers, *arrays: Any) -> list[Any]:
        given, (values, wanted) = (array.clone() if is_asynchronous else array for array in arrays), at_sizes(numbers)
        pairs = zip(leaves, values, strict=True)
        args, kwargs = pytree.tree_unflatten(
            [leaf.restore(next(given), own) if isinstance(leaf, TracedArgument) else own for leaf, own in pairs],
            structure,
        )
        results = target(*args, **kwargs)
        results = results if isinstance(results, list | tuple) else [results]
        return [_laid_out(result, layout, must_copy) for result, layout in zip(results, wanted, strict=False)]

    return call

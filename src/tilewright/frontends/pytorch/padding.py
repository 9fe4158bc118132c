"""A module's weight matrices, moved onto another pitch."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

# A lookup gains nothing, and cuDNN needs a recurrent layer's weights in one piece.
_NOT_PRODUCTS = (torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.RNNBase)


def _is_plain(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0


def _region(tensor: Any) -> object:
    """The same for a matrix and its transpose."""
    return tensor.data_ptr(), tensor.dtype, frozenset(zip(tensor.shape, tensor.stride(), strict=True))


def repitch_weights(module: Any, padded: Callable[[Any], Any]) -> None:
    """Each Parameter stays the same object, so ties and optimisers hold. `padded` may give its argument back."""
    sharers: dict[object, dict[int, Any]] = defaultdict(dict)
    multiplied = set()
    for part in module.modules():
        for tensor in filter(_is_plain, (*part.parameters(recurse=False), *part.buffers(recurse=False))):
            storage = tensor.device, tensor.untyped_storage().data_ptr()
            sharers[storage][id(tensor)] = tensor
            if isinstance(tensor, torch.nn.Parameter) and tensor.ndim == 2 and not isinstance(part, _NOT_PRODUCTS):
                multiplied.add(id(tensor))
    for tensors in sharers.values():
        for tied in _ties(list(tensors.values())):
            if any(id(tensor) in multiplied for tensor in tied) and all(tensor.ndim == 2 for tensor in tied):
                before = tied[0].detach()
                after = padded(before)
                for tensor in tied:
                    tensor.data = after if tensor.stride() == before.stride() else after.T


def _ties(tensors: list[Any]) -> list[list[Any]]:
    """Those that are one matrix, among tensors of one storage. One that overlaps another only in part must stay."""

    def span(tensor: Any) -> range:
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)

    regions = defaultdict(list)
    for tensor in tensors:
        regions[_region(tensor)].append(tensor)
    spans = [span(tied[0]) for tied in regions.values()]
    return [
        tied
        for tied, own in zip(regions.values(), spans, strict=True)
        if not any(other is not own and other.start < own.stop and own.start < other.stop for other in spans)
    ]

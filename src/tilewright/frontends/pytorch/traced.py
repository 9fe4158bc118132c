"""Reading what PyTorch traced: its tensors, and its nodes' results and names."""

from functools import lru_cache
from typing import Any

import torch

from tilewright.dtypes import DType
from tilewright.graph.views import Constant, View
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import library_of

DTYPES = {getattr(torch, dtype.long_name): dtype for dtype in DType}


class Untranslatable(Exception):
    """PyTorch must run the whole graph."""


def known(tensor: Any) -> Constant:
    """A tensor that will never change. Its elements come to the host only if something is derived from them."""
    tensor = tensor.detach()  # which keeps its memory, whatever becomes of the parameter

    def load() -> Any:
        elements = tensor.as_strided([describe(tensor).span_bytes // tensor.itemsize], [1]).cpu()
        return elements.view(torch.uint8).numpy().view(DTYPES[tensor.dtype].numpy)

    return Constant(load=load)


def is_fp8(value: Any) -> bool:
    return getattr(value, "dtype", None) in (torch.float8_e4m3fn, DType.e4m3)


def runs_our_kernels(device: Any) -> bool:
    return bool(device.type == "cpu" or (device.type == "cuda" and not torch.version.hip))


def has_narrow_products(device: Any) -> bool:
    """Whether our products of 8 bits, and among experts, are fast there. Elsewhere they stay with PyTorch."""
    return bool(device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)))


def is_ours(value: Any, device: Any = None) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in DTYPES
        and (not is_fp8(value) or has_narrow_products(value.device))
        and value.layout is torch.strided
        and device in (None, value.device)
        and not value.is_neg()  # whose memory holds the opposite of its values
    )


def describe(tensor: Any) -> Tensor:
    library = library_of(torch.Tensor)
    return library.describe(library.inspect(tensor)[2], "tensor")[0]


def constant_view(name: str, tensor: Any) -> View:
    return View.allocate(name, describe(tensor), known(tensor))


def differs(traced: Any, given: Any) -> bool:
    """What attention saves for its gradient is not always as traced."""
    if not isinstance(given, torch.Tensor):
        return False
    fixed = (own != size for own, size in zip(traced.shape, given.shape, strict=False) if isinstance(own, int))
    return (traced.device, traced.dim()) != (given.device, given.dim()) or any(fixed)


def is_symbolic(traced: Any) -> bool:
    is_strided = isinstance(traced, torch.Tensor) and traced.layout is torch.strided
    sizes = (*traced.shape, *traced.stride(), traced.storage_offset()) if is_strided else (traced,)
    return any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes)


def results_of(node: Any) -> list[Any]:
    traced = node.meta.get("val")
    if traced is None:
        return []
    return list(traced) if isinstance(traced, list | tuple) else [traced]


def used_results(node: Any) -> set[int]:
    if isinstance(node.meta.get("val"), list | tuple):
        return {user.args[1] for user in node.users if user.users}
    return set(range(len(results_of(node))))


@lru_cache(1024)
def _module_path(path: str) -> list[str]:
    parts = path.replace("_modules", "").translate(str.maketrans("[]'()", ".....")).split(".")
    return [part for part in parts if part][2:]


def name_of(node: Any) -> str:
    """The path of the innermost module, if there is one, and the node's own name."""
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0]
    return ".".join([*_module_path(path), node.name])


def storage_of(traced: Any) -> int:
    """Equal for tensors that would share memory in eager mode."""
    return int(traced.untyped_storage()._cdata)

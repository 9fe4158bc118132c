"""The named memory formats of images and filters, as Layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.errors import InputError, unknown
from tilewright.layout.algebra import size
from tilewright.layout.core import Layout, ceil_div, concatenate, from_leaves, integer

BLOCK_BYTES = 32  # C0 channels fill this
FRACTAL_ROWS = 16


@dataclass(frozen=True)
class StorageFormat:
    """`stored` lists the axes slowest first. C1 and C0 are the two halves of a blocked axis, and * joins axes."""

    logical: str
    stored: str


FORMATS = {
    "NCHW": StorageFormat("NCHW", "N C H W"),
    "NHWC": StorageFormat("NCHW", "N H W C"),
    "NC1HWC0": StorageFormat("NCHW", "N C1 H W C0"),
    "NDC1HWC0": StorageFormat("NCDHW", "N D C1 H W C0"),
    "FRACTAL_Z": StorageFormat("OIHW", "I1*H*W O1 O0 I0"),
    "FRACTAL_Z_3D": StorageFormat("OIDHW", "D*I1*H*W O1 O0 I0"),
}


def c0_of(dtype: DType | np.dtype[Any]) -> int:
    """The channels in a block. NumPy spends a byte on a 4-bit element, but the device does not."""
    four_bits = dtype.name.startswith(("int4", "uint4", "float4_"))
    return 2 * BLOCK_BYTES if four_bits else max(1, BLOCK_BYTES // dtype.itemsize)


def format_layout(name: str, shape: Sequence[int], c0: int) -> tuple[Layout, tuple[int, ...]]:
    """The layout from logical coordinates, padded to whole blocks of `c0` channels, and the stored array's shape."""
    if (found := FORMATS.get(str(name).upper())) is None:
        raise unknown("format", name, FORMATS)
    if not isinstance(shape, Sequence):
        raise InputError(f"shape={shape!r} must be a tuple with an extent for each of {found.logical}")
    if len(shape) != len(found.logical) or min(integer(extent, "an extent") for extent in shape) < 0:
        raise InputError(f"{name} holds a tensor with axes {found.logical}, which shape {tuple(shape)} is not")
    extents = dict(zip(found.logical, map(int, shape), strict=True))
    for axis in found.logical:
        block = FRACTAL_ROWS if axis == "O" else c0
        extents[f"{axis}0"], extents[f"{axis}1"] = block, ceil_div(extents[axis], block)
    groups = [group.split("*") for group in found.stored.split()]
    leaves, stride = {}, 1
    for part in reversed([part for group in groups for part in group]):
        leaves[part] = (extents[part], stride)
        stride *= extents[part]
    modes = [[leaves[part] for part in (axis, f"{axis}0", f"{axis}1") if part in leaves] for axis in found.logical]
    return concatenate(*map(from_leaves, modes)), tuple(prod(extents[part] for part in group) for group in groups)


def _host_array(array: Any) -> NDArray[Any]:
    try:
        host = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as reason:
        raise InputError(f"the array must be one that NumPy can read: {reason}") from None
    if host.dtype.hasobject or host.dtype.kind in "SU":
        raise InputError(f"the array must hold numbers, not {host.dtype}")
    return host


def _logical_view(stored: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Contiguous `stored` with an axis for each leaf, in the order that reshapes to the padded logical tensor."""
    leaves = [leaf for mode in layout.modes for leaf in reversed(mode.leaves)]
    raw = stored.view(f"V{stored.itemsize}")  # as_strided cannot describe every ml_dtypes type
    view = as_strided(raw, [extent for extent, _ in leaves], [stride * stored.itemsize for _, stride in leaves])
    return view.view(stored.dtype)


def to_format(array: Any, name: str) -> NDArray[Any]:
    """A copy of a logical NCHW, NCDHW, OIHW or OIDHW array in the named format. Padded channels are zero."""
    array = _host_array(array)
    layout, stored_shape = format_layout(name, array.shape, c0_of(array.dtype))
    whole = np.zeros([size(mode) for mode in layout.modes], array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    view = _logical_view(stored := np.empty(stored_shape, array.dtype), layout)
    view[...] = whole.reshape(view.shape)
    return stored


def from_format(array: Any, name: str, shape: Sequence[int]) -> NDArray[Any]:
    """The logical array of `shape` that `array` stores in the named format."""
    array = _host_array(array)
    layout, stored_shape = format_layout(name, shape, c0_of(array.dtype))
    # A flat buffer will do, as will a filter in its longer form. The same rank with other extents is a mix-up.
    if array.size != prod(stored_shape) or (array.ndim == len(stored_shape) and array.shape != stored_shape):
        raise InputError(f"{name} stores {array.dtype} of shape {tuple(shape)} as {stored_shape}, not {array.shape}")
    whole = _logical_view(np.ascontiguousarray(array), layout).reshape([size(mode) for mode in layout.modes])
    return whole[tuple(map(slice, shape))].copy()

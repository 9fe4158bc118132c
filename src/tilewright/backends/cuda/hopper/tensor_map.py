"""Tensor maps: the 128 bytes that tell TMA how a tensor is cut into boxes."""

from collections.abc import Sequence
from typing import Any

from tilewright.backends.cuda.gemm import Im2col
from tilewright.backends.cuda.params import Address, Field, Word
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor

UNUSED = Field("TensorMap", 64, (Word("no_tensor_map"),))


def _field(address: Address, tensor: Tensor, row_bytes: int, is_operand: bool, box: tuple[Any, ...]) -> Field:
    """`tensor` has its axes fastest first. The value is what `linking.tensor_map` takes."""
    size = tensor.dtype.itemsize
    # TMA rounds an operand to TF32 as it loads it, where the tensor cores would truncate.
    element = "TFLOAT32" if is_operand and size == 4 else f"UINT{8 * size}"
    extents = tuple(extent if stride or axis == 0 else 1 for axis, (extent, stride) in enumerate(tensor.axes))
    # The stride of an axis that is never stepped along must still be legal.
    strides = tuple(stride * size * (extent > 1) or MAX_ALIGNMENT for extent, stride in tensor.axes[1:])
    description = address.offset, element, extents, strides, tensor.span_bytes, row_bytes, box
    return UNUSED._replace(words=(Word("tensor_map", description, address.slot),))


def tiled(
    address: Address, tensor: Tensor, box: Sequence[int], is_operand: bool = True, is_swizzled: bool = True
) -> Field:
    """Boxes over the first axes, swizzled over the width of one row."""
    sides = (*box, 1, 1)[:4]
    return _field(address, tensor, box[0] * tensor.dtype.itemsize * is_swizzled, is_operand, (sides, (1, 1, 1, 1)))


def im2col(address: Address, images: Tensor, box: Sequence[int], gather: Im2col) -> Field:
    """Boxes of (channels, pixels). A load walks the filter's corner over lines and images by itself."""
    windows, taps = (gather.horizontal, gather.vertical), gather.taps[::-1]
    lower = tuple(-window.before for window in windows)
    upper = tuple(window.after - (count - 1) * window.dilation for window, count in zip(windows, taps, strict=True))
    steps = (1, *(window.stride for window in windows), 1)
    return _field(address, images, box[0] * images.dtype.itemsize, True, (tuple(box), steps, lower, upper))

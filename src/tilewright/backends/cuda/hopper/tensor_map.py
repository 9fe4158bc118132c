"""Tensor maps: the 128 bytes that tell TMA how a tensor is cut into boxes."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from tilewright.backends.cuda.gemm import Im2col
from tilewright.backends.cuda.params import Address, Field
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor
from tilewright.runtime.cuda import driver

UNUSED = Field("TensorMap", 64, bytes(128))


def _field(
    address: Address, tensor: Tensor, row_bytes: int, is_operand: bool, encoder: str, box: Callable[[Any], list[Any]]
) -> Field:
    """`tensor` has its axes fastest first. `box` gives the arguments that are particular to `encoder`."""

    @cache
    def arguments() -> tuple[list[Any], list[Any]]:
        cuda, size = driver.api(), tensor.dtype.itemsize
        # TMA rounds an operand to TF32 as it loads it, where the tensor cores would truncate.
        name = "TFLOAT32" if is_operand and size == 4 else f"UINT{8 * size}"
        element = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
        extents = [
            cuda.cuuint64_t(extent if stride or axis == 0 else 1) for axis, (extent, stride) in enumerate(tensor.axes)
        ]
        # The stride of an axis that is never stepped along must still be legal.
        strides = [cuda.cuuint64_t(stride * size * (extent > 1) or MAX_ALIGNMENT) for extent, stride in tensor.axes[1:]]
        options = [
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{row_bytes}B"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ]
        return [element, cuda.cuuint32_t(len(extents))], [extents, strides, *box(cuda), *options]

    @lru_cache(128)
    def encode(base: int) -> bytes:
        before, after = arguments()
        encoded = driver.check(getattr(driver.api(), encoder)(*before, base, *after))
        words = (ctypes.c_uint64 * 16).from_address(encoded.getPtr())
        if driver.version() <= 13010 and len(tensor.span) < 128 << 10:
            words[1] &= ~(1 << 21)  # CUTLASS clears this bit for small tensors under these drivers
        return bytes(words)

    return UNUSED._replace(content=lambda addresses, _: encode(address.resolve(addresses)))


def tiled(address: Address, tensor: Tensor, box: Sequence[int], is_operand: bool = True) -> Field:
    """Boxes over the first axes, swizzled over the width of one row."""

    def arguments(cuda: Any) -> list[Any]:
        return [[cuda.cuuint32_t(side) for side in sides] for sides in ([*box, 1, 1][:4], [1, 1, 1, 1])]

    return _field(address, tensor, box[0] * tensor.dtype.itemsize, is_operand, "cuTensorMapEncodeTiled", arguments)


def im2col(address: Address, images: Tensor, box: Sequence[int], gather: Im2col) -> Field:
    """Boxes of (channels, pixels). A load walks the filter's corner over lines and images by itself."""
    windows, taps = (gather.horizontal, gather.vertical), gather.taps[::-1]
    lower = [-window.before for window in windows]
    upper = [window.after - (count - 1) * window.dilation for window, count in zip(windows, taps, strict=True)]

    def arguments(cuda: Any) -> list[Any]:
        steps = [cuda.cuuint32_t(step) for step in (1, *(window.stride for window in windows), 1)]
        return [lower, upper, *map(cuda.cuuint32_t, box), steps]

    return _field(address, images, box[0] * images.dtype.itemsize, True, "cuTensorMapEncodeIm2col", arguments)

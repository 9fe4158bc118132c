"""Prepacked weights, as a call sees them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS
from tilewright.errors import InputError
from tilewright.ops.quantized import Codes
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import HOST, Device, Library, Signature, aligned_bytes, array_at, library_of


@dataclass(frozen=True)
class Packing:
    """Describes packed weights as a Library describes an array."""

    tensor: Tensor
    device: Device

    def describe(self, signature: Signature, argument: str) -> tuple[Tensor, Device]:
        if argument not in ("b", "w"):
            raise InputError(f"{argument} is prepacked, which only b or w may be; pass the array itself")
        if len(self.tensor.shape) != (2 if argument == "b" else 4):
            raise InputError(
                f"{argument} was prepacked with shape {self.tensor.shape}, for the other of matmul and conv2d"
            )
        return self.tensor, self.device


@dataclass(frozen=True, eq=False)
class Packed:
    """What `prepack` returns."""

    packing: Packing
    storage: Any = field(repr=False)
    offset: int = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packing.tensor.shape

    def inspect(self) -> tuple[Any, int, Signature]:
        return self, library_of(type(self.storage)).address(self.storage) + self.offset, (self.packing,)


@dataclass(frozen=True, eq=False)
class Quantized(Packed):
    """What `quantize` returns, as does `prepack` when it is given scales."""

    library: Library = field(repr=False)

    def dequantize(self) -> Any:
        """The (K, N) fp32 matrix that it stands for, as an array of the kind that it was made from."""
        dense = Tensor.dense(self.packing.tensor.dtype, self.shape)
        result = self.library.allocator(dense, HOST)()
        if dense.size:
            array_at(self.library.address(result), dense)[:] = Codes.unpacked(
                self.storage, self.packing.tensor
            ).values()
        return result


def packed_codes(codes: Codes, library: Library) -> Quantized:
    storage = aligned_bytes(codes.coding.nbytes(*codes.codes.shape[::-1]))
    codes.pack(storage)
    return Quantized(Packing(codes.tensor, HOST), storage, 0, library)


def host_copy(name: str, array: Any) -> NDArray[Any]:
    """Of a number, or of an array of any library on the host. 16-bit floats are widened."""
    if isinstance(array, int | float | np.generic):
        return np.asarray(array)
    library = library_of(type(array))
    array, address, signature = library.inspect(array)
    tensor, device = library.describe(signature, name)
    if device != HOST:
        raise InputError(f"{name} is on {device}, but quantised weights run only on the CPU; move it there")
    values = array_at(address, tensor) if tensor.size else np.empty(tensor.shape, tensor.dtype.numpy)
    return values.astype("f4" if tensor.dtype in FLOATS and tensor.dtype.itemsize == 2 else values.dtype)


def host_matrix(name: str, array: Any) -> NDArray[Any]:
    matrix = host_copy(name, array)
    if matrix.ndim != 2:
        raise InputError(f"{name} has shape {matrix.shape}; only a (K, N) matrix can be quantised")
    return matrix

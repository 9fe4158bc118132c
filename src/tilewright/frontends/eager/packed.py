"""Prepacked weights, as a call sees them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS
from tilewright.errors import InputError
from tilewright.ops.quantized import Codes, packed_in_turn, with_one_coding
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import HOST, Device, Signature, library_of


@dataclass(frozen=True)
class Packing:
    """Describes packed weights as a Library describes an array."""

    tensor: Tensor
    device: Device

    def describe(self, signature: Signature, argument: str) -> tuple[Tensor, Device]:
        if argument not in ("b", "w"):
            raise InputError(f"{argument} is prepacked, which only b or w may be; pass the array itself")
        if (len(self.tensor.shape) == 4) != (argument == "w"):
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

    array_type: type = field(repr=False)

    def dequantize(self) -> Any:
        """The fp32 weights that it stands for, as an array of the kind that it was made from."""
        tensor, values = self.packing.tensor, np.empty(self.shape, np.float32)
        matrix, memory = tensor.with_axes(tensor.axes[-2:]), library_of(type(self.storage)).to_host(self.storage)
        matrices = values[None] if values.ndim == 2 else values
        for each, packed in zip(matrices, np.split(memory, len(matrices)), strict=True):
            each[...] = Codes.unpacked(packed, matrix).values()
        return library_of(self.array_type).from_host(values, self.packing.device)


def packed_codes(source: Any, matrices: Sequence[Codes]) -> Quantized:
    """For the device, and in the shape, of the array that they were made from."""
    library = library_of(type(source))
    weights, device = library.describe(library.inspect(source)[2], "weights")
    matrices = with_one_coding(matrices)
    tensor, storage = matrices[0].tensor, packed_in_turn(matrices)
    tensor = tensor.with_axes([*((experts, 1) for experts in weights.shape[:-2]), *tensor.axes])
    return Quantized(
        Packing(tensor, device), storage if device == HOST else library.from_host(storage, device), 0, type(source)
    )


def host_copy(name: str, array: Any) -> NDArray[Any]:
    """Of a number, or of an array of any library. Narrow floats are widened."""
    if isinstance(array, int | float | np.generic):
        return np.asarray(array)
    library = library_of(type(array))
    array, _, signature = library.inspect(array)
    tensor, values = library.describe(signature, name)[0], library.to_host(array)
    return values.astype("f4" if tensor.dtype in FLOATS and tensor.dtype.itemsize < 4 else values.dtype, copy=False)


def host_matrices(name: str, array: Any) -> NDArray[Any]:
    """With an axis of experts in front, if it has none."""
    values = host_copy(name, array)
    if values.ndim not in (2, 3) or not all(values.shape[:-2]):
        raise InputError(f"{name} has shape {values.shape}; only (K, N) or (experts, K, N) can be quantised")
    return values[None] if values.ndim == 2 else values


def for_each_expert(name: str, given: Any, experts: int) -> Sequence[NDArray[Any]]:
    values = host_copy(name, given)
    if values.ndim == 3 and len(values) not in (1, experts):
        raise InputError(f"{name} has shape {values.shape}, but there are {experts} experts")
    return [values[expert % len(values)] if values.ndim == 3 else values for expert in range(experts)]

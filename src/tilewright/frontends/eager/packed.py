"""Prepacked weights, as a call sees them."""

from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import InputError
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import Device, Signature, library_of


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

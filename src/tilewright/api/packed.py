"""Weights laid out once, ahead of the calls that use them."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from tilewright.api.machines import MachineName, backend_of, check_runs_on, find_machine
from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.runtime.arrays import Device, Signature, library_of
from tilewright.tiling.tensor import Tensor

_LINE_BYTES = 64  # a vector load that straddles two cache lines costs twice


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


def prepack(w: Any, *, groups: int = 1, machine: MachineName = None) -> Packed:
    """Copies constant weights into the layout that the kernels read fastest.

    `w` is a (K, N) matrix, as `matmul` takes for `b`, or the filters of `conv2d` with their `groups`.
    The result stands in for `w` in those calls, and does not see later changes to it.
    """
    library = library_of(type(w))
    w, address, signature = library.inspect(w)
    weights, device = library.describe(signature, "w")
    rank = len(weights.shape)
    if rank not in (2, 4):
        raise InputError(f"w has shape {weights.shape}; prepack takes a (K, N) matrix or (K, C, R, S) filters")
    if not isinstance(groups, Integral) or groups < 1 or (weights.shape[0] if rank == 4 else 1) % groups:
        raise InputError(f"groups={groups!r} must divide the filters of w, of shape {weights.shape}; 1 would work")
    target = find_machine(machine, device)
    check_runs_on(target, device)
    order = (1, 0) if rank == 2 else (0, 1, 2, 3)  # back ends see a matrix as (n, k)
    packed, nbytes, copy = backend_of(target).prepack(weights.permuted(*order), int(groups), target, device.number)
    storage = library.allocator(Tensor.dense(DType.u8, [nbytes + _LINE_BYTES]), device)()
    start = library.address(storage)
    offset = -start % _LINE_BYTES
    copy((address, start + offset), (), library.stream_getter(device)())
    return Packed(Packing(packed.permuted(*order), device), storage, offset)

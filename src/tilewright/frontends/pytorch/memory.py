"""Memory that PyTorch allocates, and shares with our kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tilewright.graph.constants import elements_of
from tilewright.graph.views import View
from tilewright.runtime.arrays import HOST, aligned_bytes, library_of
from tilewright.runtime.memory import Allocation, Memory


@dataclass(frozen=True)
class Boxed:
    """A value that our kernels never read: a tensor of another type or device, say."""

    value: Any


class TorchMemory(Memory):
    def __init__(self, native: Any) -> None:
        library = library_of(torch.Tensor)
        super().__init__(library.device(native))
        self.native, self._stream = native, library.stream_getter(self.device)

    def allocate(self, nbytes: int) -> Allocation:
        if self.device == HOST and nbytes:  # NumPy asks for huge pages, and PyTorch does not
            memory = torch.from_numpy(aligned_bytes(nbytes))
        else:
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.native)
        return Allocation(memory, memory.data_ptr(), memory.nbytes)

    def take_back(self, arena: Allocation) -> None:
        """A GPU's allocator itself reuses memory, in stream order."""
        if self.device == HOST:
            super().take_back(arena)

    def upload(self, elements: NDArray[Any]) -> Allocation:
        memory = torch.from_numpy(np.require(elements, requirements="W").view(np.uint8)).to(self.native)
        return Allocation(memory, memory.data_ptr(), memory.nbytes)

    def stream(self) -> int:
        return self._stream()

    def synchronize(self) -> None:
        if self.device != HOST:
            torch.cuda.current_stream(self.native).synchronize()

    def array(self, owner: Any, view: View, offset: int) -> Any:
        if isinstance(owner, Boxed):
            return owner.value
        dtype = getattr(torch, view.dtype.long_name)
        if not view.size:
            return torch.empty(view.shape, dtype=dtype, device=self.native)
        typed = owner if owner.dtype is dtype else owner.view(dtype)
        start = typed.storage_offset() + offset // dtype.itemsize + view.offset
        return typed.as_strided(view.shape, view.strides, start)


def host_tensor(view: View) -> Any:
    elements = np.array(elements_of(view.buffer)).view(np.uint8)
    return TorchMemory(torch.device("cpu")).array(torch.from_numpy(elements), view, 0)

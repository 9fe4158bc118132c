"""Where a running model keeps its arena and its constants. Its shapes share both."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tilewright.graph.constants import elements_of
from tilewright.graph.program import Target
from tilewright.graph.views import Buffer, View
from tilewright.runtime.arrays import HOST, Device, aligned_bytes
from tilewright.runtime.faults import Faults


@dataclass(frozen=True)
class Allocation:
    """Bytes at `address`, for as long as `owner` lives."""

    owner: Any
    address: int
    nbytes: int


class Memory(ABC):
    def __init__(self, device: Device) -> None:
        self.device, self.faults = device, Faults(device)
        self._idle_arenas: list[Allocation] = []

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation: ...

    @abstractmethod
    def upload(self, elements: NDArray[Any]) -> Allocation: ...

    def lend_arena(self, nbytes: int) -> Allocation:
        with suppress(IndexError):
            if (arena := self._idle_arenas.pop()).nbytes >= nbytes:
                return arena
        return self.allocate(nbytes)

    def take_back(self, arena: Allocation) -> None:
        """On the host, fresh pages would cost a fault each. A GPU's allocator itself reuses memory, in stream order."""
        if self.device == HOST:
            self._idle_arenas.append(arena)

    def stream(self) -> int:
        """The one that is in order with uploads."""
        return 0

    def synchronize(self) -> None:
        return

    def array(self, owner: Any, view: View, offset: int) -> Any:
        """For a foreign node: a view of the buffer that lies `offset` bytes into `owner`."""
        raise NotImplementedError


class HostMemory(Memory):
    def allocate(self, nbytes: int) -> Allocation:
        memory = aligned_bytes(nbytes)
        return Allocation(memory, memory.ctypes.data, nbytes)

    def upload(self, elements: NDArray[Any]) -> Allocation:
        elements = np.require(elements, requirements="A")
        return Allocation(elements, elements.ctypes.data, elements.nbytes)


class GpuMemory(Memory):
    def allocate(self, nbytes: int) -> Allocation:
        from tilewright.runtime.cuda.device import DeviceBuffer

        buffer = DeviceBuffer(nbytes, self.device.number)
        return Allocation(buffer, buffer.address, nbytes)

    def upload(self, elements: NDArray[Any]) -> Allocation:
        block = self.allocate(elements.nbytes)
        block.owner.write(elements)
        return block

    def synchronize(self) -> None:
        from tilewright.runtime.cuda.device import synchronize

        synchronize(self.device.number)


class Constants:
    """A constant stays in memory for as long as an executable uses it."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._held: WeakValueDictionary[object, Allocation] = WeakValueDictionary()

    def plain(self, buffer: Buffer) -> Allocation:
        assert buffer.constant is not None
        key = buffer.constant.key
        return self._held.get(key) or self._held.setdefault(key, self.memory.upload(elements_of(buffer)))

    def prepacked(self, weights: View, groups: int, target: Target) -> Allocation:
        assert weights.buffer.constant is not None
        key = (weights.buffer.constant.key, weights[1:], groups)
        if (block := self._held.get(key)) is None:
            _, nbytes, copy = target.backend.prepack(weights.tensor, groups, target.machine, self.memory.device.number)
            source, block = self.plain(weights.buffer), self.memory.allocate(nbytes)
            copy((source.address + weights.offset * weights.dtype.itemsize, block.address), (), self.memory.stream())
            self.memory.synchronize()  # before the source is freed
            self._held[key] = block
        return block

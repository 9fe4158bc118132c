"""Where a running model keeps its arena and its constants. Its shapes share both."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tilewright.graph.constants import elements_of
from tilewright.graph.quantization import stored_codes
from tilewright.graph.views import Buffer, View
from tilewright.hardware.machine import Machine
from tilewright.hardware.system import ForkSafeLock
from tilewright.ops.quantized import packed_in_turn
from tilewright.ops.tensor import round_up
from tilewright.runtime.arrays import Device, aligned_bytes
from tilewright.runtime.faults import Faults
from tilewright.runtime.machines import backend_of


@dataclass(frozen=True)
class Allocation:
    """Bytes at `address`, for as long as `owner` lives."""

    owner: Any
    address: int
    nbytes: int


def roomy(nbytes: int) -> int:
    """At most an eighth more, so that neighbouring sizes reuse one block."""
    return round_up(nbytes, 1 << max(nbytes.bit_length() - 4, 0))


class Memory(ABC):
    def __init__(self, device: Device) -> None:
        self.device, self.faults = device, Faults(device)
        self._idle_arenas: list[Allocation] = []
        self.staging = ForkSafeLock()  # held while host arrays are on a GPU

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation: ...

    @abstractmethod
    def upload(self, elements: NDArray[Any]) -> Allocation: ...

    def lend_arena(self, nbytes: int) -> Allocation:
        with suppress(IndexError):
            if (arena := self._idle_arenas.pop()).nbytes >= nbytes:
                return arena
        return self.allocate(roomy(nbytes))

    def take_back(self, arena: Allocation) -> None:
        """Once nothing uses it. Fresh pages would cost a fault each."""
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

    def _plain(self, buffer: Buffer) -> Allocation:
        key = key_of(View(buffer, (), ()), 0)
        return self._held.get(key) or self._held.setdefault(key, self.memory.upload(elements_of(buffer)))

    def get(self, view: View, groups: int, machine: Machine) -> Allocation:
        """The view's whole buffer or, with `groups`, the view prepacked."""
        if not groups:
            return self._plain(view.buffer)
        block = self._held.get(key := key_of(view, groups))
        if block is None and (coded := stored_codes(view, machine)):
            block = self._held[key] = self.memory.upload(packed_in_turn([coded.codes()]))
        if block is None:
            _, nbytes, copy = backend_of(machine).prepack(view.tensor, groups, machine, self.memory.device.number)
            source, block = self._plain(view.buffer), self.memory.allocate(nbytes)
            copy((source.address + view.offset * view.dtype.itemsize, block.address), (), self.memory.stream())
            self.memory.synchronize()  # before the source is freed
            self._held[key] = block
        return block


def key_of(view: View, groups: int) -> bytes:
    """Equal keys mean equal bytes."""
    assert view.buffer.constant is not None
    return view.buffer.constant.key + (repr((view[1:], groups)).encode() if groups else b"")

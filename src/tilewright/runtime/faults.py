"""Where kernels report a failed check: words of host memory, which a GPU writes too, with no wait on either side."""

import ctypes
import threading
from typing import Any

import numpy as np

from tilewright.graph.views import Buffer
from tilewright.runtime.arrays import HOST, Device

_WORDS = 256
_CLEAR = bytes(8 * _WORDS)


class _ThreadWords(threading.local):
    """On the host a run is over before its thread starts another, so no thread sees another's fault."""

    def __init__(self) -> None:
        self.memory = (ctypes.c_char * len(_CLEAR))()


class Faults:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._words: Any = None
        self._slots: dict[object, int] = {}
        self._checks: dict[int, Buffer] = {}

    def offset_of(self, fault: Buffer) -> int:
        """The bytes from `address` to a check's word."""
        if self._words is None:
            self._words = _ThreadWords() if self._device == HOST else self._pinned()
        slot = self._slots.setdefault((fault.name, fault.fault), len(self._slots) % _WORDS)
        self._checks[slot] = fault
        return 8 * slot

    def _pinned(self) -> Any:
        from tilewright.runtime.cuda.device import PinnedBuffer

        return PinnedBuffer(len(_CLEAR), self._device.number)

    @property
    def address(self) -> int:
        return ctypes.addressof(self._words.memory) if self._words else 0

    def raise_any(self) -> None:
        """For a check that has failed by now."""
        if self._words is None or (found := self._words.memory.raw) == _CLEAR:
            return
        self._words.memory.raw = _CLEAR
        words = np.frombuffer(found, np.int64)
        slot = int(words.nonzero()[0][0])
        fault = self._checks[slot]
        assert fault.fault is not None
        error = fault.fault.error(int(words[slot]))
        raise type(error)(f"{fault.name}: {error}")

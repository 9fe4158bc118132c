"""Where kernels report a failed check: words of host memory, which a GPU writes too, with no wait on either side."""

import ctypes
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.runtime.arrays import HOST, Device
from tilewright.runtime.launch_list import Fault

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
        self._latest: dict[int, Fault] = {}

    def offset_of(self, fault: Fault) -> int:
        """The bytes from `address` to a check's word."""
        if self._words is None:
            self._words = _ThreadWords() if self._device == HOST else self._pinned()
        offset = 8 * self._slots.setdefault((fault.name, repr(fault.check)), len(self._slots) % _WORDS)
        self._latest.setdefault(offset, fault)
        return offset

    def _pinned(self) -> Any:
        from tilewright.runtime.cuda.device import PinnedBuffer

        return PinnedBuffer(len(_CLEAR), self._device.number)

    @property
    def address(self) -> int:
        return ctypes.addressof(self._words.memory) if self._words else 0

    def raise_earlier(self, checks: Mapping[int, Fault]) -> None:
        """On a GPU: for a check of an earlier run that has failed by now. `checks` are those of the next."""
        self.raise_any(self._latest)
        self._latest.update(checks)

    def raise_any(self, checks: Mapping[int, Fault]) -> None:
        """`checks` are by their offsets. Each run has its own, for an extent may be open."""
        if self._words is None or (found := self._words.memory.raw) == _CLEAR:
            return
        self._words.memory.raw = _CLEAR
        words = np.frombuffer(found, np.int64)
        slot = int(words.nonzero()[0][0])
        name, check = checks.get(8 * slot) or self._latest[8 * slot]
        error = check.error(int(words[slot]))
        raise type(error)(f"{name}: {error}")

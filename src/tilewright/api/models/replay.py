"""CUDA graphs of whole runs.

A graph fixes every address. Allocators hand out the same few again and again, so there is one graph for each set
of addresses that has come twice. Nothing is copied in or out, and no later call overwrites an earlier result.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
Replay = Callable[[], object]
_REMEMBERED_RUNS = 16
_capturing = threading.Lock()


class Recent(Generic[T]):
    """The values that were asked for last. Threads may share it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.RLock()
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (value := self._values.get(key)) is None:
                value = self._values[key] = make()
                if len(self._values) > self._limit:
                    self._values.popitem(last=False)
            else:
                self._values.move_to_end(key)
            return value


class Replays:
    def __init__(self) -> None:
        self._runs = Recent[list[Replay | None]](_REMEMBERED_RUNS)

    def run(self, key: Hashable, directly: Replay, capture: Callable[[], Replay]) -> None:
        recorded = self._runs.get(key, list)
        if not recorded:
            recorded.append(None)
            directly()
            return
        if (replay := recorded[0]) is None:
            with _capturing:
                replay = recorded[0] = capture()
        replay()

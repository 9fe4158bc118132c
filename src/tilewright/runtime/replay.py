"""CUDA graphs of whole runs.

A graph fixes every address. Allocators hand out the same few again and again, so there is one graph for each set
of addresses that has come twice. Nothing is copied in or out, and no later call overwrites an earlier result.
"""

import threading
from collections.abc import Callable, Hashable

from tilewright.runtime.recent import Recent

Replay = Callable[[], object]
_REMEMBERED_RUNS = 16
_capturing = threading.Lock()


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

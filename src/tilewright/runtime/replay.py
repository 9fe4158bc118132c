"""CUDA graphs of whole runs.

A graph fixes every address. Allocators hand out the same few again and again, so there is one graph for each set
of addresses that has come twice. Nothing is copied in or out, and no later call overwrites an earlier result.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tilewright.errors import DeviceError
from tilewright.hardware.system import ForkSafeLock
from tilewright.runtime.log import CHOICES, log
from tilewright.runtime.recent import Recent

Replay = Callable[[], object]
_REMEMBERED_RUNS = 16
_MOST_CAPTURES = 3  # of one run: what broke a capture, such as another thread's synchronise, may not come again
capturing = ForkSafeLock()


@dataclass
class _Run:
    count: int = 0
    replay: Replay | None = None


class Replays:
    def __init__(self) -> None:
        self._runs = Recent[_Run](_REMEMBERED_RUNS)

    def run(self, key: Hashable, directly: Replay, capture: Callable[[], Replay]) -> None:
        run = self._runs.get(key, _Run)
        if run.replay is None and 0 < run.count <= _MOST_CAPTURES:
            try:
                with capturing:
                    run.replay = capture()
            except (DeviceError, RuntimeError) as error:  # a capture runs nothing, so nothing is lost
                log(CHOICES, f"launching directly, as a capture failed: {error}")
        run.count += 1
        (run.replay or directly)()

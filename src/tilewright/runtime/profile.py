"""Times each launch of a run."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tilewright.runtime.executable import Run


class Timeline:
    """The `seconds` of each step that ran, in order, and what the caller keeps of where they came from."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.visits: Sequence[Any] = ()

    def on_host(self, run: Run, addresses: Sequence[int]) -> None:
        marks = [time.perf_counter()]
        run(addresses, 0, mark=lambda: marks.append(time.perf_counter()))
        self.seconds += [end - start for start, end in pairwise(marks)]

    def on_gpu(self, run: Run, addresses: Sequence[int], stream: int) -> None:
        from tilewright.runtime.cuda.device import time_launches

        device = run.executable.memory.device.number
        self.seconds += time_launches(lambda side, mark: run(addresses, side, mark=mark), stream, device)

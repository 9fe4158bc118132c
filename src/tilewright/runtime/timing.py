"""How contenders are timed against each other."""

import time
from collections.abc import Callable, Sequence
from statistics import median

# Runs its work and returns the seconds that one call took.
Stopwatch = Callable[[], float]


def interleaved_medians(stopwatches: Sequence[Stopwatch], rounds: int = 9) -> list[float]:
    """Contenders take turns, and take turns at going first, so that drifting clocks treat them alike."""
    times: list[list[float]] = [[] for _ in stopwatches]
    for first in range(rounds):
        for turn in range(len(stopwatches)):
            contender = (first + turn) % len(stopwatches)
            times[contender].append(stopwatches[contender]())
    return [median(samples) for samples in times]


def host_stopwatch(call: Callable[[], object], least_seconds: float = 0.02, pause: float = 0.0) -> Stopwatch:
    """Times `call` on the host, after a `pause` in which other libraries' threads stop spinning."""

    def measure() -> float:
        time.sleep(pause)
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < least_seconds or not calls:
            call()
            calls += 1
        return elapsed / calls

    return measure

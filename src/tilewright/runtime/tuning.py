"""Times the cheapest few schedules on scratch operands, for those who ask."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.dtypes import BYTES
from tilewright.errors import InputError
from tilewright.hardware.machine import Cpu, Gpu
from tilewright.ops.contraction import Contraction
from tilewright.ops.op import outputs_of
from tilewright.ops.tensor import Tensor
from tilewright.planning.schedule import AnySchedule
from tilewright.planning.search import Decision
from tilewright.runtime.arrays import aligned_bytes
from tilewright.runtime.log import TIMINGS, log
from tilewright.runtime.machines import check_runs_on, device_of
from tilewright.runtime.samples import check_fits_in_memory, normal_memory
from tilewright.runtime.timing import Stopwatch, host_stopwatch, interleaved_medians

_MOST_CANDIDATES = 12
_BUDGET_SECONDS = 15.0  # for compiling and a first timing; the rounds then take at most as long again


def timer_for(schedule: AnySchedule) -> Callable[[Any], Stopwatch]:
    """Makes stopwatches for schedules of this one's problem, all on the same operands."""
    problem, machine = schedule.problem, schedule.machine
    if not isinstance(machine, Cpu | Gpu):
        raise InputError(f"tuning times real hardware, which {machine.name!r} is not; leave tune out")
    check_runs_on(machine, device_of(machine))
    check_fits_in_memory(problem)
    if isinstance(machine, Gpu):
        from tilewright.runtime.cuda.testbed import Testbed

        bed = Testbed(problem, device=0)
        return lambda each: bed.stopwatch(bed.calls(each), each.price.seconds)
    memories = [normal_memory(tensor, seed) for seed, tensor in enumerate(problem.tensors)]

    if isinstance(problem, Contraction) and not problem.b.coding and (panel := problem.b.panel):
        # Strides do not give its span: each group's last panel is whole
        _, _, n, k = problem.extents
        depth = 2 * k + 4 * panel if problem.b.dtype in BYTES else k  # bytes may be widened, and have their sums
        memories[1] = normal_memory(Tensor.dense(problem.b.dtype, [getattr(problem, "groups", 1), n + panel, depth]), 1)
    addresses = [m.ctypes.data - t.span.start for m, t in zip(memories, problem.tensors, strict=True)]

    def run(kernel: Any, workspace: Any, _kept_alive: object) -> None:
        kernel((*addresses, workspace.ctypes.data), (1.0,) * problem.scalars, 0)

    return lambda each: host_stopwatch(partial(run, each.build(0), aligned_bytes(each.workspace_bytes), memories))


def tuned(decision: Decision) -> Decision:
    first = decision.schedule
    if not any(tensor.size for tensor in outputs_of(first.problem)):
        return decision
    timer, deadline = timer_for(first), time.monotonic() + _BUDGET_SECONDS
    schedules, stopwatches, round_seconds = [], [], 0.0
    for candidate in (first, *decision.runners_up)[:_MOST_CANDIDATES]:
        schedules.append(decision.planner.schedule(first.problem, first.machine, candidate.choices))
        stopwatches.append(timer(schedules[-1]))
        round_seconds += stopwatches[-1]()
        if time.monotonic() > deadline:
            break
    times = interleaved_medians(stopwatches, rounds=max(1, min(7, int(_BUDGET_SECONDS / round_seconds))))
    for schedule, seconds in zip(schedules, times, strict=True):
        log(TIMINGS, f"{seconds:.3g} s, predicted {schedule.price.seconds:.3g} s: {schedule.choices}")
    best = schedules[times.index(min(times))]
    others = tuple(other for other in (first, *decision.runners_up) if other.choices != best.choices)
    return replace(decision, schedule=best, runners_up=others, timed=len(schedules))

"""One workload on a simulated machine: checked against float64, and timed by the simulator. There is no peer."""

from dataclasses import dataclass
from math import prod
from typing import Any

from tilewright.bench.reference import relative_error
from tilewright.errors import InputError, SimulationError
from tilewright.hardware.machine import Machine
from tilewright.hardware.tensix import Tensix
from tilewright.ops.contraction import OUT_SLOT
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.planning.schedule import AnySchedule
from tilewright.runtime.arrays import array_over
from tilewright.runtime.samples import POISON, check_fits_in_memory, check_has_work, normal_memory
from tilewright.runtime.simulated import SimulatedSchedule, Timing
from tilewright.tile.trace import Trace


@dataclass(frozen=True)
class Rehearsal:
    """`error` is None if no data moved."""

    schedule: SimulatedSchedule[Any, Any, Any]
    timing: Timing
    error: float | None

    def record(self) -> dict[str, object]:
        return {
            "simulated": True,
            "flops": self.schedule.problem.flops,
            "error": self.error,
            "predicted_seconds": self.schedule.price.seconds,
            "simulated_seconds": self.timing.seconds,
            "busy": self.timing.busy,
        }


def refuse_early(problem: Op, machine: Machine) -> None:
    """What is too large to simulate under any plan need not wait for Tensix's search, which is the slowest."""
    if isinstance(machine, Tensix) and isinstance(problem, Matmul):
        from tilewright.backends.tensix.group.simulation import check_products
        from tilewright.backends.tensix.schedule import tile_counts

        check_products(prod(tile_counts(problem)))


def rehearse(schedule: AnySchedule, *, with_data: bool = True, traced: bool = False) -> Rehearsal | None:
    """None if the machine is a real one."""
    if not isinstance(schedule, SimulatedSchedule):
        if traced or not with_data:
            raise InputError(f"--trace and --timing-only need a simulated machine, not {schedule.machine.name}")
        return None
    problem = schedule.problem
    check_has_work(problem)
    schedule.check_simulable(with_data)
    trace = Trace(schedule.machine.clock_hz) if traced else None
    if not with_data:
        return Rehearsal(schedule, schedule.simulate(None, trace=trace), None)
    check_fits_in_memory(problem)
    memories = [normal_memory(tensor, seed) for seed, tensor in enumerate(problem.tensors)]
    memories[OUT_SLOT][:] = POISON
    arrays = list(map(array_over, memories, problem.tensors))
    timing = schedule.simulate(arrays, trace=trace)
    error = relative_error(problem, arrays)
    if not error <= schedule.tolerance:
        raise SimulationError(
            f"{problem} came out wrong: its error is {error:.1e}, over the limit of {schedule.tolerance:.1e}"
        )
    return Rehearsal(schedule, timing, error)

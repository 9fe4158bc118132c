"""Maps and reduces on the CPU: which kernel runs one, and how threads share it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.schedule import JobSchedule
from tilewright.backends.cpu.sweep_code import sizes, source
from tilewright.backends.cpu.transpose import is_transposition, transposition
from tilewright.hardware.machine import Count, Cpu
from tilewright.ops.sweep import Sweep
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Choices
from tilewright.scalar.expr import nodes

_PIECE = 2048  # about so many elements make a unit
_TASK_SECONDS = 20e-6  # long enough to hide the claiming of a task


def _segmented(sweep: Sweep, lanes: int) -> tuple[Sweep, int]:
    """If rows end in a short axis that the last kept one continues, as channels-last groups do, both become one.

    Returns the length of the short one too, or 1.
    """
    kept, last = sweep.kept_rank - 1, len(sweep.shape) - 1
    segment = sweep.shape[last]
    is_continued = (tensor.strides[kept] == tensor.strides[last] * segment for tensor in sweep.tensors)
    if not (sweep.row_rank > 1 and segment <= lanes and sweep.out.strides[last] == 1 and all(is_continued)):
        return sweep, 1

    def joined(tensor: Tensor) -> Tensor:
        axes = tensor.axes
        axes[kept] = (sweep.shape[kept] * segment, axes.pop(last)[1])
        return tensor.with_axes(axes)

    out, inputs = joined(sweep.out), tuple(map(joined, sweep.inputs))
    return replace(sweep, out=out, inputs=inputs, row_rank=sweep.row_rank - 1, vector_axis=kept), int(segment)


def _seconds_alone(sweep: Sweep, machine: Cpu) -> float:
    cycles = sweep.out.size * len(nodes(sweep.expr)) * sweep.real.itemsize / machine.fma_bytes_per_cycle
    return cycles / machine.clock_hz + sweep.least_bytes / machine.core_bandwidth


def _launch(sweep: Sweep, machine: Cpu, threads: int) -> Job:
    alone = _seconds_alone(sweep, machine)
    limits = {"vector units and memory": max(alone / threads, sweep.least_bytes / machine.memory_bandwidth)}
    lanes = machine.vector_bytes // sweep.real.itemsize
    if is_transposition(sweep, lanes):
        return transposition(sweep, lanes, threads, limits)
    lanes *= 2 if sweep.row_rank else 1  # two registers at a time hide the latency of a reduction
    sweep, segment = _segmented(sweep, lanes)
    lanes -= lanes % segment
    kept, piece = sweep.shape[: sweep.kept_rank], round_up(ceil_div(_PIECE, sweep.row_length), lanes)
    units = prod(ceil_div(extent, piece) if axis == sweep.vector_axis else extent for axis, extent in enumerate(kept))
    units_per_task = ceil_div(units * max(1, int(sweep.out.size * _TASK_SECONDS / alone)), sweep.out.size)
    return Job(
        name="sweep",
        step=str(sweep),
        source=partial(source, sweep, lanes, segment),
        operands=[JobOperand(tensor, slot) for slot, tensor in enumerate(sweep.tensors)],
        sizes=sizes(sweep, units, units_per_task, piece),
        tasks=ceil_div(units, units_per_task),
        threads=threads,
        limits=limits,
    )


class CpuSweepChoices(Choices, frozen=True):
    threads: Count


@dataclass(frozen=True)
class CpuSweepSchedule(JobSchedule[Sweep, CpuSweepChoices]):
    @cached_property
    def launches(self) -> list[Job]:
        return [_launch(self.problem, self.machine, self.choices.threads)]


def _candidates(sweep: Sweep, machine: Cpu) -> list[CpuSweepChoices]:
    return [CpuSweepChoices(machine.cores if _seconds_alone(sweep, machine) > 4 * machine.wake_seconds else 1)]


PLANNER = Planner(_candidates, CpuSweepSchedule)

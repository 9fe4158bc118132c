"""Maps and reduces on the CPU: which kernel runs one, and how threads share it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.schedule import JobSchedule
from tilewright.backends.cpu.sweep_code import sizes, source
from tilewright.backends.cpu.transpose import is_transposition, transposition
from tilewright.hardware.machine import Count, Cpu
from tilewright.ops.sweep import Sweep, SweepGroup
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Choices
from tilewright.sizes import example, is_always_equal, is_open

_PIECE = 2048  # about so many elements make a unit
_SHORT_AXIS = 4
_TASK_SECONDS = 20e-6  # long enough to hide the claiming of a task


def _segmented(sweep: Sweep, lanes: int) -> tuple[Sweep, int]:
    """If rows end in a short axis that the last kept one continues, as channels-last groups do, both become one.

    Returns the length of the short one too, or 1.
    """
    kept, last = sweep.kept_rank - 1, len(sweep.shape) - 1
    segment = sweep.shape[last]
    is_continued = (tensor.strides[kept] == tensor.strides[last] * segment for tensor in sweep.tensors)
    is_written_whole = all(out.strides[last] == 1 for out in sweep.outputs)
    if not (sweep.row_rank > 1 and segment <= lanes and is_written_whole and all(is_continued)):
        return sweep, 1

    def joined(tensor: Tensor) -> Tensor:
        axes = tensor.axes
        axes[kept] = (sweep.shape[kept] * segment, axes.pop(last)[1])
        return tensor.with_axes(axes)

    outputs, inputs = (tuple(map(joined, tensors)) for tensors in (sweep.outputs, sweep.inputs))
    sweep = replace(sweep, shape=outputs[0].shape[:last], outputs=outputs, inputs=inputs)
    return replace(sweep, row_rank=sweep.row_rank - 1, vector_axis=kept), int(segment)


def _has_scatter(sweep: Sweep) -> bool:
    """Or a fault. Either may write one place twice, so the order of the work matters."""
    return any(result.op in ("scatter", "fault") for result in sweep.results)


def _in_rows(sweep: Sweep, lanes: int) -> Sweep:
    """A map whose last axis is walked as a row, if that is too short for a vector or has lookups to hoist from it."""
    *outer, last = sweep.shape
    if sweep.row_rank or not outer or is_open(last) or _has_scatter(sweep):
        return sweep
    if last <= _SHORT_AXIS and (is_open(outer[-1]) or outer[-1] >= lanes):
        return replace(sweep, row_rank=1, vector_axis=len(outer) - 1)
    has_lookups = any(len(tensor.shape) > len(sweep.shape) for tensor in sweep.inputs)
    return replace(sweep, row_rank=1) if has_lookups and last <= _PIECE else sweep


def _along_table(sweep: Sweep, lanes: int) -> Sweep:
    """A reduction over lookups, with vectors along their table's memory: one scattered store beats many gathers."""
    rank, last = len(sweep.shape), sweep.kept_rank - 1
    tables = [tensor for tensor in sweep.inputs if len(tensor.shape) > rank]
    if not tables or example(sweep.row_length) < _SHORT_AXIS:
        return sweep
    strides = tables[0].strides
    dense = [axis for axis in range(last + 1) if is_always_equal(strides[axis], 1) and sweep.shape[axis] >= lanes]
    if not dense or is_always_equal(strides[sweep.vector_axis], 1) or _has_scatter(sweep):
        return sweep
    order = [*(axis for axis in range(last + 1) if axis != dense[0]), dense[0]]

    def turned(tensor: Tensor) -> Tensor:
        return tensor.permuted(*order, *range(last + 1, len(tensor.shape)))

    outputs, inputs = (tuple(map(turned, tensors)) for tensors in (sweep.outputs, sweep.inputs))
    return replace(sweep, shape=outputs[0].shape, outputs=outputs, inputs=inputs, vector_axis=last)


def vector_seconds(sweep: Sweep, machine: Cpu) -> float:
    return sweep.size * len(sweep.terms) * sweep.real.itemsize / machine.fma_bytes_per_cycle / machine.clock_hz


def _seconds_alone(sweep: Sweep, machine: Cpu) -> float:
    return vector_seconds(sweep, machine) + sweep.least_bytes / machine.core_bandwidth


def _launch(sweep: Sweep, machine: Cpu, threads: int) -> Job:
    alone = _seconds_alone(sweep, machine)
    limits = {"vector units and memory": max(alone / threads, sweep.least_bytes / machine.memory_bandwidth)}
    lanes = machine.vector_bytes // sweep.real.itemsize
    if len(sweep.results) == 1 and is_transposition(sweep, lanes):
        return transposition(sweep, lanes, threads, limits)
    lanes *= 2 if sweep.row_rank else 1  # two registers at a time hide the latency of a reduction
    step = str(sweep)
    sweep, segment = _segmented(_in_rows(_along_table(sweep, lanes), lanes), lanes)
    lanes -= lanes % segment
    kept, piece = sweep.shape[: sweep.kept_rank], round_up(ceil_div(_PIECE, sweep.row_length), lanes)
    units = prod(ceil_div(extent, piece) if axis == sweep.vector_axis else extent for axis, extent in enumerate(kept))
    units_per_task = ceil_div(units * max(1, int(sweep.size * _TASK_SECONDS / alone)), sweep.size)
    return Job(
        name="sweep",
        step=step,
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


def _threads(sweep: Sweep, machine: Cpu) -> int:
    return machine.cores if _seconds_alone(sweep, machine) > 4 * machine.wake_seconds else 1


@dataclass(frozen=True)
class CpuGroupSchedule(JobSchedule[SweepGroup, CpuSweepChoices]):
    """A job for each part, all in one call."""

    @cached_property
    def launches(self) -> list[Job]:
        jobs, group, machine = [], self.problem, self.machine
        for first, part in zip(group.first_slots, group.parts, strict=True):
            job = _launch(part, machine, min(self.choices.threads, _threads(part, machine)))
            jobs.append(job._replace(operands=[each._replace(slot=first + each.slot) for each in job.operands]))
        return jobs


PLANNER = Planner(lambda sweep, machine: [CpuSweepChoices(_threads(sweep, machine))], CpuSweepSchedule)
GROUP_PLANNER = Planner(lambda group, machine: [CpuSweepChoices(machine.cores)], CpuGroupSchedule)

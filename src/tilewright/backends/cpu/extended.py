"""The planner of matmuls with experts or with scales for blocks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

from msgspec.structs import replace

from tilewright.backends.cpu import candidates, contractions
from tilewright.backends.cpu.choices import ExpertChoices, IntegerChoices, MatmulChoices
from tilewright.backends.cpu.experts import ExpertsSchedule
from tilewright.backends.cpu.launch import Job
from tilewright.backends.cpu.quantized.block_scales import ScalingSchedule
from tilewright.backends.cpu.schedule import CpuSchedule, JobSchedule
from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.hardware.machine import Cpu
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import require
from tilewright.planning.search import default
from tilewright.tile.parts import Group, Ring, Tile

_LEAST_ROWS, _MOST_ROWS = 48, 768  # that the kernel for an expert's many rows is planned for


@dataclass(frozen=True)
class _BlockScaledSchedule(JobSchedule[ExtendedMatmul, MatmulChoices]):
    inner: ScalingSchedule

    @property
    def launches(self) -> Sequence[Job]:
        return self.inner.launches

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        return self.inner.parts

    @property
    def peak_flops(self) -> float:
        return self.inner.peak_flops


@lru_cache(256)
def alone(op: ExtendedMatmul, machine: Cpu, most_rows: int) -> CpuSchedule[Matmul, Any]:
    """The best schedule on a machine of one core. If it copies blocks of b, up to so many rows share each copy."""
    planner, problem = (PLANNER, op) if op.is_scaled else (contractions.PLANNER, op.matmul)
    schedule: Any = default(planner, problem, machine).schedule
    if isinstance(c := schedule.choices, IntegerChoices) or (isinstance(c, MatmulChoices) and not c.swap):
        with suppress(PlanError):
            schedule = planner.schedule(problem, machine, replace(c, mc=round_up(max(most_rows, c.mc), c.mr)))
    return cast(CpuSchedule[Matmul, Any], schedule.inner if op.is_scaled else schedule)


def _candidates(op: ExtendedMatmul, machine: Cpu) -> Iterator[ExpertChoices | MatmulChoices]:
    experts, m, n, _ = op.matmul.extents
    if not op.offsets:
        for choices in candidates.blocked(op.matmul, machine):
            yield replace(choices, kc=round_up(choices.kc, SCALE_BLOCK))
        return
    rows = _LEAST_ROWS
    while rows * experts < m and rows < _MOST_ROWS:
        rows *= 2
    # One expert may get all the rows, and every thread should have a part of it even so.
    for threads, blocks in dict.fromkeys([(machine.cores, machine.cores), (machine.cores, 4 * machine.cores), (1, 1)]):
        yield ExpertChoices(round_up(max(ceil_div(n, blocks), 1), SCALE_BLOCK), rows, threads)


def _schedule(op: ExtendedMatmul, machine: Cpu, choices: ExpertChoices | MatmulChoices) -> JobSchedule[Any, Any]:
    if isinstance(choices, ExpertChoices):
        is_cached = op.matmul.b.distinct_bytes <= machine.l3_bytes
        one_core = replace(machine, cores=1, l3_bytes=machine.l3_bytes * is_cached)
        return ExpertsSchedule(op, machine, choices, lambda part, rows: alone(part, one_core, rows))
    contractions.require_floats(*op.tensors[2:])
    require(op.matmul.precision is None, f"precision={op.matmul.precision!r} means nothing on a CPU; leave it out")
    require(op.matmul.out.dtype is not DType.f64, "sums that are scaled in blocks are f32; so must out be, or narrower")
    return _BlockScaledSchedule(op, machine, choices, ScalingSchedule(op.matmul, machine, choices, op))


PLANNER = Planner(_candidates, _schedule)

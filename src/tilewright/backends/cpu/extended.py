"""The planner of matmuls with experts or with scales for blocks."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

from msgspec.structs import replace

from tilewright.backends.cpu import candidates, contractions, experts
from tilewright.backends.cpu.choices import IntegerChoices, MatmulChoices
from tilewright.backends.cpu.quantized.block_scales import ScalingSchedule
from tilewright.backends.cpu.schedule import CpuSchedule, Restated
from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.hardware.machine import Cpu
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import require
from tilewright.planning.search import default


@lru_cache(256)
def alone(op: ExtendedMatmul, machine: Cpu, most_rows: int) -> CpuSchedule[Matmul, Any]:
    """The best schedule on a machine of one core. If it copies blocks of b, up to so many rows share each copy."""
    planner, problem = (PLANNER, op) if op.is_scaled else (contractions.PLANNER, op.matmul)
    schedule: Any = default(planner, problem, machine).schedule
    if isinstance(c := schedule.choices, IntegerChoices) or (isinstance(c, MatmulChoices) and not c.swap):
        with suppress(PlanError):
            schedule = planner.schedule(problem, machine, replace(c, mc=round_up(max(most_rows, c.mc), c.mr)))
    return cast(CpuSchedule[Matmul, Any], schedule.inner if op.is_scaled else schedule)


def _candidates(op: ExtendedMatmul, machine: Cpu) -> Iterator[MatmulChoices]:
    for choices in candidates.blocked(op.matmul, machine):
        yield replace(choices, kc=round_up(choices.kc, SCALE_BLOCK))


def _schedule(op: ExtendedMatmul, machine: Cpu, choices: MatmulChoices) -> Restated[ExtendedMatmul, MatmulChoices]:
    contractions.require_floats(*op.tensors[2:])
    require(op.matmul.precision is None, f"precision={op.matmul.precision!r} means nothing on a CPU; leave it out")
    require(op.matmul.out.dtype is not DType.f64, "sums that are scaled in blocks are f32; so must out be, or narrower")
    return Restated(op, machine, choices, ScalingSchedule(op.matmul, machine, choices, op))


_AMONG_EXPERTS = experts.planner(alone)
PLANNER = Planner(_candidates, _schedule, delegate=lambda op, machine: _AMONG_EXPERTS if op.offsets else None)

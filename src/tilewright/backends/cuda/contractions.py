"""Which family of kernels runs a matmul or a convolution, and how overrides name it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, cast

from msgspec import defstruct
from msgspec.structs import asdict, fields

from tilewright.backends.cuda import diagonal, direct, gemv, invariance
from tilewright.backends.cuda.choices import (
    DiagonalChoices,
    DirectChoices,
    GemvChoices,
    GpuChoices,
    PortableChoices,
    WgmmaChoices,
)
from tilewright.backends.cuda.diagonal import DiagonalSchedule
from tilewright.backends.cuda.direct import DirectSchedule
from tilewright.backends.cuda.gemv import GemvSchedule
from tilewright.backends.cuda.hopper import candidates as hopper
from tilewright.backends.cuda.hopper.schedule import HopperSchedule
from tilewright.backends.cuda.instructions import suits_wgmma
from tilewright.backends.cuda.portable import candidates as portable
from tilewright.backends.cuda.portable.schedule import PortableSchedule
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.dtypes import WIDE_FLOATS
from tilewright.errors import PlanError
from tilewright.hardware.machine import OLDEST_CAPABILITY, Gpu
from tilewright.ops.contraction import Contraction
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import round_up
from tilewright.planning.backend import Planner, Spelling
from tilewright.planning.schedule import Choices, require

_SCHEDULES: dict[type[GpuChoices], type[GpuSchedule[Any]]] = {
    WgmmaChoices: HopperSchedule,
    GemvChoices: GemvSchedule,
    DiagonalChoices: DiagonalSchedule,
    DirectChoices: DirectSchedule,
    PortableChoices: PortableSchedule,
}
_FAMILIES = {family.SELECTED_BY["kernel"]: family for family in _SCHEDULES}
_LAST_KEYS = ("dependent_launch", "column_slots", "stream_k", "batch_invariant")
_MAX_EXTENT = 2**31 - 1024  # coordinates are 32-bit, and tiles overhang


def check_extents(problem: Contraction) -> None:
    largest = max(*problem.extents, *problem.a.shape)
    require(largest <= _MAX_EXTENT, f"an extent of {largest:,} is over the {_MAX_EXTENT:,} that a GPU takes")


@lru_cache(16)
def _check(problem: Contraction, machine: Gpu) -> None:
    for tensor in problem.tensors:
        require(tensor.dtype in WIDE_FLOATS, f"the GPU multiplies {', '.join(WIDE_FLOATS)}, not {tensor.dtype}")
    check_extents(problem)
    require(problem.precision in (None, "tf32"), f"precision={problem.precision!r} must be 'tf32' or left out")
    require(
        machine.capability >= OLDEST_CAPABILITY,
        f"compute capability {machine.capability / 10} is under the {OLDEST_CAPABILITY / 10} that we need",
    )


def representative(problem: Contraction) -> Contraction:
    """Rounds m up: to a power of two while it is small, and then by a few percent at most."""
    m = problem.extents[1]
    rounded = (
        max(2, 1 << (m - 1).bit_length()) if m <= 32 else round_up(m, 16 if m <= 1024 else 32 if m <= 4096 else 64)
    )
    return problem.with_rows(rounded) if isinstance(problem, Matmul) and m < rounded <= _MAX_EXTENT else problem


def _candidates(problem: Contraction, machine: Gpu) -> Iterator[GpuChoices]:
    _check(problem, machine)
    if machine.capability == 90 and suits_wgmma(problem):
        yield from hopper.candidates(problem, machine)
    for family in gemv, diagonal, direct, portable:
        yield from family.candidates(problem, machine)


def _schedule(problem: Contraction, machine: Gpu, choices: GpuChoices) -> GpuSchedule[Any]:
    _check(problem, machine)
    if isinstance(choices, WgmmaChoices | PortableChoices) and choices.batch_invariant:
        invariance.check(problem, machine, choices)
    return _SCHEDULES[type(choices)](problem, machine, choices)


def _settings_record() -> type[Choices]:
    """The keys of overrides and of saved plans: `kernel`, and those of every family."""
    keys = {key.name: key for family in _SCHEDULES for key in fields(family)}
    in_order = [*(key for name, key in keys.items() if name not in _LAST_KEYS), *map(keys.__getitem__, _LAST_KEYS)]
    kernel: Any = "kernel", Literal[tuple(_FAMILIES)], "wgmma"
    listed = [kernel, *((key.name, key.type, key.default) for key in in_order)]
    return cast(type[Choices], defstruct("GpuSettings", listed, bases=(Choices,), frozen=True, kw_only=True))


GpuSettings = _settings_record()


class _GpuSpelling(Spelling):
    def settings(self, op: Contraction, machine: Gpu, choices: GpuChoices) -> Choices:
        return GpuSettings(**choices.SELECTED_BY, **asdict(choices))

    def choices(self, op: Contraction, machine: Gpu, settings: Any) -> GpuChoices:
        choices = _FAMILIES[settings.kernel].taken_from(settings)
        kept = self.settings(op, machine, choices)
        for key, value in asdict(settings).items():
            if value != getattr(kept, key):
                _schedule(op, machine, choices)  # if the family does not suit the op at all, that is the better reason
                raise PlanError(f"{key}={value} means nothing to the {settings.kernel} kernel")
        return choices


PLANNER = Planner(_candidates, _schedule, representative, _GpuSpelling(), has_waves=True)

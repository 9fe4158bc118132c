"""Which family of kernels runs a matmul or a convolution, and how overrides name it."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from msgspec.structs import asdict, replace

from tilewright.backends.cpu import candidates as choose
from tilewright.backends.cpu.amx.schedule import AmxConvSchedule, AmxMatmulSchedule, suits_amx
from tilewright.backends.cpu.blocked.conv_schedule import ConvSchedule, WinogradSchedule, suits_winograd, winograd_tiles
from tilewright.backends.cpu.blocked.schedule import MatmulSchedule
from tilewright.backends.cpu.choices import (
    AmxConvChoices,
    AmxIntegerChoices,
    AmxMatmulChoices,
    CpuChoices,
    DepthwiseChoices,
    DotChoices,
    GemmChoices,
    ImplicitGemmChoices,
    IntegerChoices,
    MatmulChoices,
    PlanarChoices,
    StreamingChoices,
    WinogradChoices,
)
from tilewright.backends.cpu.depthwise import DepthwiseSchedule
from tilewright.backends.cpu.dot import DotSchedule
from tilewright.backends.cpu.integer.schedule import IntegerSchedule, has_amx_bytes
from tilewright.backends.cpu.planar import PlanarSchedule, suits_planar
from tilewright.backends.cpu.prepack import has_narrow_groups, packed_filters
from tilewright.backends.cpu.quantized.schedule import ExpandingSchedule, StreamingSchedule
from tilewright.backends.cpu.schedule import CpuSchedule, JobSchedule, Restated, lanes_of
from tilewright.backends.cpu.split import SplitSchedule
from tilewright.dtypes import BYTES, FLOATS, WIDE_FLOATS
from tilewright.hardware.machine import Count, Cpu
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, ceil_div, merge_axes, round_up
from tilewright.planning.backend import Planner, Spelling
from tilewright.planning.schedule import require

_SCHEDULES: dict[type[CpuChoices], Any] = {
    MatmulChoices: MatmulSchedule,
    AmxMatmulChoices: AmxMatmulSchedule,
    AmxConvChoices: AmxConvSchedule,
    DotChoices: DotSchedule,
    IntegerChoices: IntegerSchedule,
    AmxIntegerChoices: IntegerSchedule,
    StreamingChoices: StreamingSchedule,
    ImplicitGemmChoices: ConvSchedule,
    WinogradChoices: WinogradSchedule,
    PlanarChoices: PlanarSchedule,
    DepthwiseChoices: DepthwiseSchedule,
}
_NEEDS = {
    "winograd": "Winograd's method needs a 3×3 filter with no stride or dilation, in groups at least a vector wide",
    "amx": "AMX needs a processor that has it, and bytes, or bf16 operands for the blocked kernel with no split_k",
    "dot": "the dot kernel needs a matmul whose b is not prepacked",
    "swap": "it needs a matmul whose b is not prepacked",
    "split_k": "split-K needs one matmul whose b is not prepacked",
    "pack_b": "the planar kernel needs channels-first images, a horizontal stride of 1 and filters not prepacked",
}


def require_floats(*tensors: Tensor) -> None:
    for tensor in tensors:
        require(tensor.dtype in FLOATS, f"the CPU multiplies {', '.join(WIDE_FLOATS)}, not {tensor.dtype}")


def _simplified(problem: Matmul | Conv, machine: Cpu) -> Matmul | Conv:
    """A 1×1 convolution that visits every pixel is a matmul, if the pixels of each image are evenly spaced."""
    if not isinstance(problem, Conv) or problem.groups > 1 or problem.b.shape[2:] != (1, 1):
        return problem
    filters, images = problem.b, (problem.a, *problem.tensors[2:])
    if any(w.stride > 1 or w.before or w.after for w in (problem.vertical, problem.horizontal)):
        return problem
    if filters.panel and filters.strides != packed_filters(filters, 1, machine)[0].strides:
        return problem  # which is refused
    pixels = [tensor.permuted(0, 2, 3) for tensor in images]
    axes = merge_axes(pixels[0].shape, [tensor.strides for tensor in pixels])
    *batch, rows = [(1, (0,) * len(images))] * (3 - len(axes)) + axes
    a, out, *sides = (
        tensor.with_axes([*((extent, strides[slot]) for extent, strides in (*batch, rows)), tensor.axes[1]])
        for slot, tensor in enumerate(images)
    )
    b = filters.with_axes([*((extent, 0) for extent, _ in batch), *filters.axes[:2]])
    return Matmul(a, b, out, replace(problem.epilogue, tensors=tuple(sides)), problem.precision)


def _candidates(problem: Matmul | Conv, machine: Cpu) -> Iterator[CpuChoices]:
    problem = _simplified(problem, machine)
    if isinstance(problem, Matmul):
        return (choose.for_integers if problem.a.dtype in BYTES else choose.for_matmul)(problem, machine)
    is_narrow = has_narrow_groups(problem.b, problem.groups, machine)
    usual = (choose.for_depthwise if is_narrow else choose.for_conv)(problem, machine)
    return chain(usual, choose.for_planar(problem, machine) if suits_planar(problem) else ())


def _schedule(problem: Matmul | Conv, machine: Cpu, choices: CpuChoices) -> JobSchedule[Contraction, CpuChoices]:
    if not isinstance(choices, IntegerChoices):
        require_floats(*problem.tensors)
    require(problem.precision is None, f"precision={problem.precision!r} means nothing on a CPU; leave it out")
    simple, family = _simplified(problem, machine), _SCHEDULES[type(choices)]
    if problem.b.coding and isinstance(choices, MatmulChoices):
        family = ExpandingSchedule
    if isinstance(choices, MatmulChoices | DotChoices) and choices.split_k > 1:
        family = partial(SplitSchedule, unsplit=family)
    schedule: CpuSchedule[Contraction, CpuChoices] = family(simple, machine, choices)
    return schedule if simple is problem else Restated(problem, machine, choices, schedule)


class CpuSettings(GemmChoices, frozen=True):
    """The keys of overrides and of saved plans."""

    swap: bool = False
    dot: bool = False
    pack_a: bool = False
    pack_b: bool = True
    split_k: Count = 1
    winograd: bool = False
    amx: bool = False


def _fitted_to_repeats(op: Conv, machine: Cpu, settings: CpuSettings) -> CpuSettings:
    """With more filters than channels, a saved plan may hold an implicit GEMM's microtile, which is larger."""
    (filters, width), lanes, spare = op.b.shape[:2], lanes_of(machine, op.dtype), machine.vector_registers - 1
    if filters == op.groups * width or settings.mr * (settings.nr // lanes * width + 1) <= spare:
        return settings
    return replace(settings, mr=min(settings.mr, spare // (width + 1)), nr=lanes)


class _CpuSpelling(Spelling):
    """A flag that the operands give no use for is no error, so that one plan serves all their layouts."""

    def settings(self, op: Matmul | Conv, machine: Cpu, choices: CpuChoices) -> CpuSettings:
        # Sizes that this family lacks are those that another would start from, if an override selects it.
        lanes = lanes_of(machine, op.dtype)
        is_whole = isinstance(choices, DotChoices | StreamingChoices | IntegerChoices)
        depth = op.extents[3] // getattr(choices, "split_k", 1) if is_whole else op.b.shape[1]
        kc = lanes if isinstance(choices, PlanarChoices) else max(depth, 1)
        spelt: dict[str, Any] = {"nr": lanes, "nc": max(op.out.shape[1], 1), "kc": kc, **choices.SELECTED_BY}
        return CpuSettings(**spelt | asdict(choices))

    def choices(self, op: Matmul | Conv, machine: Cpu, settings: CpuSettings) -> CpuChoices:
        op = _simplified(op, machine)
        if isinstance(op, Matmul):
            if op.a.dtype in BYTES:
                is_amx = settings.amx and has_amx_bytes(machine)
                return (AmxIntegerChoices if is_amx else IntegerChoices).taken_from(settings)
            if op.b.coding and settings.dot:
                return StreamingChoices.taken_from(settings)
            if op.b.panel:
                settings = replace(settings, dot=False, swap=False, split_k=1)
            elif op.extents[0] != 1:
                settings = replace(settings, split_k=1)
            if settings.dot:
                return DotChoices.taken_from(settings)
            is_amx = settings.amx and settings.split_k == 1 and suits_amx(op, machine)
            return (AmxMatmulChoices if is_amx else MatmulChoices).taken_from(settings)
        if not (settings.pack_b or settings.winograd) and suits_planar(op):
            return PlanarChoices.taken_from(settings)
        if has_narrow_groups(op.b, op.groups, machine):
            return DepthwiseChoices.taken_from(_fitted_to_repeats(op, machine, settings))
        if settings.winograd and suits_winograd(op):
            return WinogradChoices.taken_from(settings)
        return (AmxConvChoices if settings.amx and suits_amx(op, machine) else ImplicitGemmChoices).taken_from(settings)

    def why_unused(self, op: Matmul | Conv, machine: Cpu, key: str) -> str:
        return _NEEDS.get(key) or super().why_unused(op, machine, key)


def _rows(problem: Matmul | Conv, choices: CpuChoices) -> int:
    if isinstance(choices, WinogradChoices) and isinstance(problem, Conv):
        return winograd_tiles(problem)
    return problem.extents[2 if getattr(choices, "swap", False) else 1]


def _stretched(schedule: CpuSchedule[Matmul | Conv, CpuChoices], problem: Matmul | Conv) -> CpuChoices:
    """As many blocks of rows as before, so that the threads still get equal shares."""
    c, machine = schedule.choices, schedule.machine
    if not isinstance(c, GemmChoices | DotChoices | StreamingChoices | IntegerChoices):
        return c
    before, after = (_rows(_simplified(each, machine), c) for each in (schedule.problem, problem))
    return replace(c, mc=round_up(ceil_div(after, ceil_div(before, c.mc)), c.mr)) if before else c


PLANNER = Planner(_candidates, _schedule, spelling=_CpuSpelling(), stretched=_stretched)

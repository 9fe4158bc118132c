"""The CPU's answers to the Backend protocol."""

from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from tilewright.backends.cpu import candidates as choose
from tilewright.backends.cpu.blocked.conv_schedule import ConvSchedule, WinogradSchedule, suits_winograd
from tilewright.backends.cpu.blocked.schedule import MatmulSchedule
from tilewright.backends.cpu.depthwise import DepthwiseSchedule
from tilewright.backends.cpu.dot import DotSchedule
from tilewright.backends.cpu.launch import Operand, kernel
from tilewright.backends.cpu.planar import PlanarSchedule, suits_planar
from tilewright.backends.cpu.prepack import has_narrow_groups, packed_filters, packed_matrix, prepack_launch
from tilewright.backends.cpu.schedule import CpuChoices, CpuSchedule, Restated, factor_dtype
from tilewright.backends.cpu.split import SplitSchedule
from tilewright.dtypes import FLOATS, DType
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cpu
from tilewright.tiling.problem import Conv, Matmul, Problem
from tilewright.tiling.schedule import Kernel, require
from tilewright.tiling.tensor import Tensor, merge_axes

CHOICES = CpuChoices


def _require_floats(*tensors: Tensor) -> None:
    for tensor in tensors:
        require(tensor.dtype in FLOATS, f"the CPU multiplies {', '.join(FLOATS)}, not {tensor.dtype}")


def _simplified(problem: Problem, machine: Cpu) -> Problem:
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


def candidates(problem: Problem, machine: Cpu) -> Iterator[CpuChoices]:
    problem = _simplified(problem, machine)
    if isinstance(problem, Matmul):
        return choose.for_matmul(problem, machine)
    is_narrow = has_narrow_groups(problem.b, problem.groups, machine)
    usual = (choose.for_depthwise if is_narrow else choose.for_conv)(problem, machine)
    return chain(usual, choose.for_planar(problem, machine) if suits_planar(problem) else ())


def schedule(problem: Problem, machine: Cpu, choices: CpuChoices) -> CpuSchedule[Problem]:
    _require_floats(*problem.tensors)
    require(problem.precision is None, f"precision={problem.precision!r} means nothing on a CPU; leave it out")
    simple = _simplified(problem, machine)
    if isinstance(simple, Matmul):
        product = _matmul_schedule(simple, machine, choices)
        return product if simple is problem else Restated(problem, machine, choices, product)
    if not (choices.pack_b or choices.winograd) and suits_planar(simple):
        return PlanarSchedule(simple, machine, choices)
    if has_narrow_groups(simple.b, simple.groups, machine):
        return DepthwiseSchedule(simple, machine, choices)
    return (WinogradSchedule if choices.winograd and suits_winograd(simple) else ConvSchedule)(simple, machine, choices)


def _matmul_schedule(problem: Matmul, machine: Cpu, choices: CpuChoices) -> CpuSchedule[Matmul]:
    if problem.b.panel:
        return MatmulSchedule(problem, machine, choices)
    kind = DotSchedule if choices.dot else MatmulSchedule
    if choices.split_k > 1 and problem.extents[0] == 1:
        return SplitSchedule(problem, machine, choices, kind)
    return kind(problem, machine, choices)


def representative(problem: Problem) -> Problem:
    return problem  # block sizes are run-time values, so neighbours share a kernel already


def sources(schedule: CpuSchedule[Problem]) -> dict[str, str]:
    return {f"{launch.name}.ll": launch.source() for launch in schedule.launches}


def build(schedule: CpuSchedule[Problem], device: int) -> Kernel:
    can_run = host_cpu().bf16_pairs or factor_dtype(schedule.problem, schedule.machine) is not DType.bf16
    require(can_run, f"{schedule.machine.name} has bf16_pairs, which this processor lacks; set it to false")
    return kernel(schedule.launches, len(schedule.problem.tensors))


def prepack(weights: Tensor, groups: int, machine: Cpu, device: int) -> tuple[Tensor, int, Kernel]:
    _require_floats(weights)
    is_matrix = len(weights.shape) == 2
    packed, nbytes = packed_matrix(weights, machine) if is_matrix else packed_filters(weights, groups, machine)
    launch = prepack_launch(Operand(weights, 0), Operand(packed, 1), groups, machine, machine.cores)
    return packed, nbytes, kernel([launch], 2)

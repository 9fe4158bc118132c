"""NVIDIA's answers to the Backend protocol."""

from collections.abc import Iterator
from functools import lru_cache

from tilewright.backends.cuda import launch, nvrtc
from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.hopper import candidates as hopper
from tilewright.backends.cuda.hopper.schedule import HopperSchedule
from tilewright.backends.cuda.operands import aligned_copy
from tilewright.backends.cuda.params import Address
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.dtypes import FLOATS
from tilewright.errors import PlanError
from tilewright.hardware.machine import Gpu
from tilewright.tiling.problem import Matmul, Problem
from tilewright.tiling.schedule import Kernel, require
from tilewright.tiling.tensor import Tensor, round_up

CHOICES = GpuChoices
_MAX_EXTENT = 2**31 - 1024  # coordinates are 32-bit, and tiles overhang


@lru_cache(16)
def _supported(problem: Problem, machine: Gpu) -> Matmul:
    if not isinstance(problem, Matmul):
        raise PlanError("the GPU runs only matmul")
    for tensor in problem.tensors:
        require(tensor.dtype in FLOATS, f"the GPU multiplies {', '.join(FLOATS)}, not {tensor.dtype}")
    require(max(problem.extents) <= _MAX_EXTENT, f"no extent of {problem} may be over {_MAX_EXTENT:,} on a GPU")
    require(problem.precision in (None, "tf32"), f"precision={problem.precision!r} must be 'tf32' or left out")
    require(machine.capability == 90, f"wgmma needs compute capability 9.0, not {machine.capability / 10}")
    require(problem.dtype.itemsize == 2, f"wgmma multiplies bf16 or f16, not {problem.dtype}")
    return problem


def candidates(problem: Problem, machine: Gpu) -> Iterator[GpuChoices]:
    return hopper.candidates(_supported(problem, machine), machine)


def schedule(problem: Problem, machine: Gpu, choices: GpuChoices) -> GpuSchedule:
    return HopperSchedule(_supported(problem, machine), machine, choices)


def representative(problem: Problem) -> Problem:
    """Rounds m up: to a power of two while it is small, and then to whole tiles."""
    m = problem.extents[1]
    rounded = max(8, 1 << (m - 1).bit_length()) if m <= 128 else round_up(m, 128)
    return problem.with_rows(rounded) if isinstance(problem, Matmul) and m < rounded <= _MAX_EXTENT else problem


def sources(schedule: GpuSchedule) -> dict[str, str]:
    launches = schedule.launches()
    files = {f"{step}_{each.entry}.cu": each.source for step, each in enumerate(launches, 1)}
    return files | nvrtc.headers("\n".join(files.values()))


def build(schedule: GpuSchedule, device: int) -> Kernel:
    return launch.kernel(schedule.launches(), device)


def prepack(weights: Tensor, groups: int, machine: Gpu, device: int) -> tuple[Tensor, int, Kernel]:
    require(weights.dtype in FLOATS, f"the GPU multiplies {', '.join(FLOATS)}, not {weights.dtype}")
    batched = weights.with_axes([(1, 0), (1, 0), *weights.axes])
    copy = aligned_copy("w", "it is prepacked", batched, weights.dtype, k_major=True)
    launches = [copy.launch(Address(0), Address(1), dependent=False)] if weights.size else []
    packed = Tensor(weights.dtype, weights.shape, copy.target.strides[2:])
    return packed, copy.nbytes, launch.kernel(launches, device)

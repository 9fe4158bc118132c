"""NVIDIA's answers to the Backend protocol."""

from collections.abc import Iterator
from functools import lru_cache

from tilewright.backends.cuda import diagonal, direct, gemv, launch, nvrtc
from tilewright.backends.cuda.choices import GpuChoices
from tilewright.backends.cuda.diagonal import DiagonalSchedule
from tilewright.backends.cuda.direct import DirectSchedule
from tilewright.backends.cuda.gemv import GemvSchedule
from tilewright.backends.cuda.hopper import candidates as hopper
from tilewright.backends.cuda.hopper.schedule import HopperSchedule
from tilewright.backends.cuda.instructions import suits_wgmma
from tilewright.backends.cuda.operands import aligned_copy
from tilewright.backends.cuda.params import Address
from tilewright.backends.cuda.portable import candidates as portable
from tilewright.backends.cuda.portable.schedule import PortableSchedule
from tilewright.backends.cuda.product import filter_copy
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.dtypes import FLOATS
from tilewright.hardware.machine import Gpu
from tilewright.tiling.problem import Matmul, Problem
from tilewright.tiling.schedule import Kernel, require
from tilewright.tiling.tensor import Tensor, round_up

CHOICES = GpuChoices
_MAX_EXTENT = 2**31 - 1024  # coordinates are 32-bit, and tiles overhang


_SCHEDULES: dict[str, type[GpuSchedule]] = {
    "wgmma": HopperSchedule,
    "gemv": GemvSchedule,
    "diagonal": DiagonalSchedule,
    "direct": DirectSchedule,
    "portable": PortableSchedule,
}
_WGMMA_ONLY = ("slots", "group_m", "group_n", "split_k", "pingpong", "swap", "patches", "resident")
_PORTABLE_ONLY = ("permute", "widen")
_PRODUCTS_ONLY = (*_WGMMA_ONLY, *_PORTABLE_ONLY, "shards", "block_k", "stages")
_IGNORED = {
    "wgmma": _PORTABLE_ONLY,
    "gemv": (*_WGMMA_ONLY, *_PORTABLE_ONLY, "shards"),
    "diagonal": _PRODUCTS_ONLY,
    "direct": _PRODUCTS_ONLY,
    "portable": _WGMMA_ONLY,
}
_DEFAULTS = GpuChoices(block_m=1, block_n=1)


@lru_cache(16)
def _check(problem: Problem, machine: Gpu) -> None:
    for tensor in problem.tensors:
        require(tensor.dtype in FLOATS, f"the GPU multiplies {', '.join(FLOATS)}, not {tensor.dtype}")
    largest = max(*problem.extents, *problem.a.shape)
    require(largest <= _MAX_EXTENT, f"an extent of {largest:,} is over the {_MAX_EXTENT:,} that a GPU takes")
    require(problem.precision in (None, "tf32"), f"precision={problem.precision!r} must be 'tf32' or left out")
    require(machine.capability >= 80, f"compute capability {machine.capability / 10} is under the 8.0 that we need")


def candidates(problem: Problem, machine: Gpu) -> Iterator[GpuChoices]:
    _check(problem, machine)
    has_wgmma = machine.capability == 90 and suits_wgmma(problem)
    for family in [hopper] * has_wgmma + [gemv, diagonal, direct, portable]:
        yield from family.candidates(problem, machine)


def schedule(problem: Problem, machine: Gpu, choices: GpuChoices) -> GpuSchedule:
    _check(problem, machine)
    legal = _SCHEDULES[choices.kernel](problem, machine, choices)
    for key in _IGNORED[choices.kernel]:
        value, default = getattr(choices, key), getattr(_DEFAULTS, key)
        require(value == default, f"{key}={value} means nothing to the {choices.kernel} kernel")
    return legal


def representative(problem: Problem) -> Problem:
    """Rounds m up: to a power of two while it is small, and then to whole tiles."""
    m = problem.extents[1]
    rounded = max(2, 1 << (m - 1).bit_length()) if m <= 64 else round_up(m, 64)
    return problem.with_rows(rounded) if isinstance(problem, Matmul) and m < rounded <= _MAX_EXTENT else problem


def sources(schedule: GpuSchedule) -> dict[str, str]:
    launches = schedule.launches()
    files = {f"{step}_{each.entry}.cu": each.source for step, each in enumerate(launches, 1)}
    return files | nvrtc.headers("\n".join(files.values()))


def build(schedule: GpuSchedule, device: int) -> Kernel:
    return launch.kernel(schedule.launches(), device)


def prepack(weights: Tensor, groups: int, machine: Gpu, device: int) -> tuple[Tensor, int, Kernel]:
    require(weights.dtype in FLOATS, f"the GPU multiplies {', '.join(FLOATS)}, not {weights.dtype}")
    if len(weights.shape) == 4:
        copy = filter_copy("it is prepacked", weights, weights.dtype)
        strides = copy.target.permuted(0, 3, 1, 2).strides
    else:
        batched = weights.with_axes([(1, 0), (1, 0), *weights.axes])
        copy = aligned_copy("w", "it is prepacked", batched, weights.dtype, k_major=True)
        strides = copy.target.strides[2:]
    launches = [copy.launch(Address(0), Address(1), dependent=False)] if weights.size else []
    packed = Tensor(weights.dtype, weights.shape, strides)
    return packed, copy.nbytes, lambda *call: launch.kernel(launches, device)(*call)  # planning needs no driver

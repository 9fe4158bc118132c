"""Ascend's answers to the Backend protocol."""

from collections.abc import Iterator
from itertools import product

from tilewright.backends.ascend.choices import AscendChoices
from tilewright.backends.ascend.schedule import AscendSchedule, fused_activation
from tilewright.backends.ascend.source import kernel_source
from tilewright.hardware.ascend import Ascend
from tilewright.layout.formats import FRACTAL_ROWS, c0_of
from tilewright.program.simulated import plain_copy
from tilewright.tiling.problem import Conv, Problem
from tilewright.tiling.schedule import Kernel
from tilewright.tiling.tensor import ceil_div, round_up

CHOICES = AscendChoices
_SIDES = (512, 256, 192, 128, 96, 64, 32, 16)
_DEPTHS = (1024, 512, 256, 128, 1)  # of k in one load
_MOST_BLOCK_K = 512


def _even_cuts(extent: int, limits: tuple[int, ...], multiple: int) -> list[int]:
    """Under each limit, the block that cuts `extent` most evenly."""
    extent = max(extent, 1)
    pieces = (ceil_div(extent, max(limit // multiple, 1) * multiple) for limit in limits)
    return list(dict.fromkeys(round_up(ceil_div(extent, count), multiple) for count in pieces))


def candidates(problem: Problem, machine: Ascend) -> Iterator[AscendChoices]:
    fused_activation(problem, machine)
    (_, m, n, depth), taps, c0 = problem.extents, 1, c0_of(problem.dtype)
    lines = {False: m}
    if isinstance(problem, Conv):
        (*_, p, q), (_, depth, r, s) = problem.out.shape, problem.b.shape
        lines, taps = {False: p * q, True: q}, r * s
    chunks = _even_cuts(depth, tuple(limit // taps for limit in _DEPTHS), c0)
    buffers, size = machine.buffers, problem.dtype.itemsize
    for within_row, line in lines.items():
        for block_m, block_n in product(*(_even_cuts(side, _SIDES, FRACTAL_ROWS) for side in (line, n))):
            if block_m * block_n * 4 > buffers.l0c and block_m * block_n > FRACTAL_ROWS**2:
                continue
            deepest = min(buffers.l0a // (2 * size * block_m), buffers.l0b // (2 * size * block_n), _MOST_BLOCK_K)
            for chunk in chunks:
                (block_k,) = _even_cuts(chunk * taps, (deepest,), c0)
                yield AscendChoices(block_m, block_n, block_k, chunk, 2, machine.cores, within_row)
            yield AscendChoices(block_m, block_n, block_k, chunks[-1], 1, machine.cores, within_row)


def schedule(problem: Problem, machine: Ascend, choices: AscendChoices) -> AscendSchedule:
    return AscendSchedule(problem, machine, choices)


def representative(problem: Problem) -> Problem:
    return problem


def sources(schedule: AscendSchedule) -> dict[str, str]:
    return {f"{schedule.name}.cpp": f"// {schedule.problem}\n// {schedule.choices}\n{kernel_source(schedule.program)}"}


def build(schedule: AscendSchedule, device: int) -> Kernel:
    return schedule.kernel()


prepack = plain_copy

"""Ascend's answers to the Backend protocol."""

from collections.abc import Iterator
from itertools import product

from tilewright.backends.ascend.choices import AscendChoices
from tilewright.backends.ascend.language import planner as tile_planner
from tilewright.backends.ascend.schedule import AscendSchedule, divided_epilogue
from tilewright.hardware.ascend import Ascend
from tilewright.kernels import attention_stages
from tilewright.layout.formats import FRACTAL_ROWS, c0_of
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.runtime.simulated import plain_copy
from tilewright.tile.program import TileProgram

CHOICES = AscendChoices
_SIDES = (512, 256, 192, 128, 96, 64, 32, 16)
_DEPTHS = (1024, 512, 256, 128, 1)  # of k in one load
_MOST_BLOCK_K = 512


def _even_cuts(extent: int, limits: tuple[int, ...], multiple: int) -> list[int]:
    """Under each limit, the block that cuts `extent` most evenly."""
    extent = max(extent, 1)
    pieces = (ceil_div(extent, max(limit // multiple, 1) * multiple) for limit in limits)
    return list(dict.fromkeys(round_up(ceil_div(extent, count), multiple) for count in pieces))


def candidates(problem: Contraction, machine: Ascend) -> Iterator[AscendChoices]:
    divided_epilogue(problem, machine)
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


PLANNERS: dict[type[Op], Planner] = dict.fromkeys((Matmul, Conv), Planner(candidates, AscendSchedule))
PLANNERS[TileProgram] = tile_planner.PLANNER
PLANNERS |= attention_stages.planners(tile_planner.PLANNER, attention_stages.Abilities(has_fma=False))
prepack = plain_copy

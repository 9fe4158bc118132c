"""Tenstorrent's answers to the Backend protocol."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import get_args

from tilewright.backends.tensix.device.vector import FUNCTIONS
from tilewright.backends.tensix.group.team import ADDENDS, Mode, Team
from tilewright.backends.tensix.language import planner as tile_planner
from tilewright.backends.tensix.schedule import (
    FORMAT_OF,
    TensixChoices,
    TensixSchedule,
    WeightPlace,
    team_on,
    tile_counts,
)
from tilewright.hardware.tensix import Tensix
from tilewright.kernels import attention_stages
from tilewright.ops.conv import Conv
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.ops.tensor import ceil_div
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import require
from tilewright.runtime.simulated import activation_of, plain_copy
from tilewright.tile.program import TileProgram

CHOICES = TensixChoices
_MODES: tuple[Mode, ...] = ("cooperative_2d", "cooperative", "cooperative_rows", "split")
_BLOCK_LIMITS, _DEPTH_LIMITS = (24, 16, 8, 4), (32, 16, 8, 4, 2)


@lru_cache(16)
def _supported(problem: Matmul, machine: Tensix) -> Matmul:
    for tensor in problem.tensors:
        require(tensor.dtype in FORMAT_OF, f"{machine.name} takes bf16 or f32, not {tensor.dtype}; convert to bf16")
    require(len(problem.epilogue.tensors) <= len(ADDENDS), f"{machine.name} adds a bias and a residual, but no more")
    require(activation_of(problem.epilogue) in (None, *FUNCTIONS), f"{machine.name} lacks this activation")
    return problem


def _teams(machine: Tensix, mt: int, nt: int) -> Iterator[tuple[Team, str]]:
    """For each mode, the smallest grids that give its few narrowest panels, and ever smaller ones."""
    grids = sorted(product(*(range(1, side + 1) for side in machine.grid)), key=lambda grid: (grid[0] * grid[1], grid))
    for mode in _MODES:
        by_panel: dict[tuple[int, int], tuple[int, int]] = {}
        for rows, columns in grids:
            cores = rows * columns
            m, n = {"cooperative_2d": (rows, columns), "cooperative_rows": (cores, 1)}.get(mode, (1, cores))
            if m <= mt and n <= nt and (mode == "split" or cores > 1):
                by_panel.setdefault((ceil_div(mt, m), ceil_div(nt, n)), (rows, columns))
        ranked = [by_panel[panel] for panel in sorted(by_panel, key=lambda panel: (panel[0] * panel[1], sum(panel)))]
        for rank in (0, 1, 3, 7):
            for rows, columns in ranked[rank : rank + 1]:
                yield team_on(machine, mode, rows, columns, mt, nt), f"{rows}x{columns}"


def _block_sizes(panel: int) -> list[int]:
    """Under each limit, the size that cuts the panel most evenly."""
    return list(dict.fromkeys(ceil_div(panel, ceil_div(panel, limit)) for limit in _BLOCK_LIMITS))


def _shapes(machine: Tensix, mt: int, nt: int) -> Iterator[tuple[Mode, str, int, int]]:
    """A mode, a grid, and the rows and columns of a block."""
    for team, grid in _teams(machine, mt, nt):
        talls, wides = _block_sizes(ceil_div(mt, team.group.m)), _block_sizes(ceil_div(nt, team.group.n))
        for (i, tall), (j, wide) in product(enumerate(talls), enumerate(wides)):
            # Blocks far from square move more for the same work, so sizes are paired with their neighbours in rank.
            if abs(i - j) <= 1 or min(len(talls), len(wides)) <= 2:
                yield team.mode, grid, tall, wide
    # Those blocks are cut for their own grids. These suit any grid that an override puts in their place.
    for mode, limit in product(_MODES, _BLOCK_LIMITS[1:]):
        yield mode, "1x1", limit, limit


def candidates(problem: Matmul, machine: Tensix) -> Iterator[TensixChoices]:
    """The activation and output stay interleaved, as other operators expect them. The weights are ours to place."""
    mt, kt, nt = tile_counts(_supported(problem, machine))
    a, b, out = (FORMAT_OF[tensor.dtype] for tensor in (problem.a, problem.b, problem.out))
    depths = dict.fromkeys(max(size for size in range(1, limit + 1) if kt % size == 0) for limit in _DEPTH_LIMITS)
    shapes = _shapes(machine, mt, nt)
    for (mode, grid, block_m, block_n), weight, depth in product(shapes, get_args(WeightPlace), depths):
        yield TensixChoices(
            mode=mode,
            grid=grid,
            block_m=block_m,
            block_n=block_n,
            block_k=depth,
            weight=weight,
            activation="interleaved",
            output="interleaved",
            activation_format=a,
            weight_format=b,
            output_format=out,
            accumulate="fp32" if machine.matrix.fp32 else "bf16",
        )


def schedule(problem: Matmul, machine: Tensix, choices: TensixChoices) -> TensixSchedule:
    return TensixSchedule(_supported(problem, machine), machine, choices)


PLANNERS: dict[type[Op], Planner] = {
    Matmul: Planner(candidates, schedule),
    TileProgram: tile_planner.PLANNER,
    Conv: tile_planner.PLANNER,
    **attention_stages.planners(tile_planner.PLANNER, attention_stages.Abilities()),
}
prepack = plain_copy

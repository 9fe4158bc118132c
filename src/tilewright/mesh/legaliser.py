"""The grids on which an operator can run, and the good blockings of each."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import product
from math import inf
from typing import TypeAlias

from tilewright.errors import PlanError
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.op_model import (
    IN_DRAM,
    IN_L1,
    OpModel,
    Streaming,
    WeightStorage,
    divisors,
    fp32_dest_tiles,
    models_that_fit,
)
from tilewright.mesh.operators import Operator, Pair
from tilewright.mesh.options import Options
from tilewright.mesh.placer import Placer
from tilewright.ops.tensor import ceil_div

Models: TypeAlias = tuple[OpModel, ...]  # of one operator, from the fewest cores up
Lister: TypeAlias = Callable[[Operator, Tensix], Iterable[OpModel]]
_MOST_PADDING = 1.15
_FINE_SLICES = 16  # more than this neither shortens the pipeline's fill nor its buffers by much
_NEARLY_AS_FAST = 1.03
_DEEP_ENOUGH = 8  # a larger u_kt gains little, and takes L1 from the edges


def _divides(bands: int, tiles: int) -> bool:
    """Allowing for a little padding, but not for a band of nothing else."""
    each = ceil_div(tiles, bands)
    return each * (bands - 1) < tiles and each * bands <= _MOST_PADDING * tiles


def grids(op: Operator, machine: Tensix) -> Iterator[tuple[Pair, Pair]]:
    """Each with its split."""
    (_, rows, columns), (height, width) = op.out.tiles, machine.grid
    for r, c in product(range(1, height + 1), range(1, width + 1)):
        split = (r * c, 1) if op.needs_whole_rows else (r, c)
        if _divides(split[0], rows) and _divides(split[1], columns):
            yield (r, c), split


def _blockings(
    op: Operator, machine: Tensix, grid: Pair, split: Pair, homes: Sequence[Sequence[WeightStorage]] = (IN_L1, IN_DRAM)
) -> list[OpModel]:
    """Columns are sliced only if they must be, and weights take the first of the `homes` that they can."""
    _, rows, columns = op.out.tiles
    widths = 1 if op.needs_whole_rows else ceil_div(columns, split[1]).bit_length()
    for across, kinds in product((1 << power for power in range(widths)), homes):
        models = []
        for down, storage in product(divisors(ceil_div(rows, split[0])), kinds):
            streaming = Streaming((down, across))
            for model in models_that_fit(op, machine, grid, split, streaming, storage, fp32_dest_tiles(machine)):
                models.append(model)
                if model.u_kt <= _DEEP_ENOUGH:
                    break
        if models:
            return models
    return []


def fineness(model: OpModel) -> int:
    """Its slices of rows, as far as more of them help."""
    return min(model.row_slices, _FINE_SLICES)


def _finest_first(models: Iterable[OpModel]) -> list[OpModel]:
    """But no finer than helps, and of equals, those that leave the edges more L1."""
    return sorted(models, key=lambda model: (-fineness(model), model.t[0], model.u_kt > _DEEP_ENOUGH))


def best_blocking(op: Operator, machine: Tensix, grid: Pair, split: Pair) -> list[OpModel]:
    """One, if any fits. Of blockings that are nearly as fast, finer slices of rows make a shorter pipeline."""
    models = [model for model in _blockings(op, machine, grid, split) if op.u_kt or model.u_kt <= _DEEP_ENOUGH]
    limit = _NEARLY_AS_FAST * min((model.cycles for model in models), default=0)
    return _finest_first(model for model in models if model.cycles <= limit)[:1]


def best_models(op: Operator, machine: Tensix) -> list[OpModel]:
    return [model for grid, split in grids(op, machine) for model in best_blocking(op, machine, grid, split)]


def unbeaten_models(op: Operator, machine: Tensix) -> Iterator[OpModel]:
    """For each grid, every blocking that is faster than all those with finer slices or a shallower u_kt.

    Those that stream their weights compete among themselves, as they also save the time of loading them.
    """
    has_weights = any(read.is_weights and read.can_preload for read in op.reads)
    for grid, split in grids(op, machine):
        lists = [_blockings(op, machine, grid, split)]
        if has_weights and any(model.preloads_weights(op) for model in lists[0]):
            lists.append(_blockings(op, machine, grid, split, [IN_DRAM]))
        for models in lists:
            fastest = inf
            for model in _finest_first(models):
                if model.cycles < fastest:
                    fastest = model.cycles
                    yield model


def _as_overridden(op: Operator, models: Models, placer: Placer, options: Options) -> Models:
    if grid := options.grid.get(op.name):
        choices = ", ".join(f"{r}x{c}" for r, c in sorted({model.grid for model in models}))
        if not (models := tuple(model for model in models if model.grid == grid)):
            raise PlanError(f"{op.name} cannot have grid {grid[0]}x{grid[1]}; its legal grids are {choices}")
    if options.pins(op.name):
        (rows, columns), (height, width) = models[0].grid, placer.machine.grid
        if not (models := tuple(model for model in models if placer.spots(op, model))):
            raise PlanError(
                f"{op.name} does not fit there, or that way round, on {height}x{width} cores; upright, its grid "
                f"{rows}x{columns} can have positions from 0,0 to {height - rows},{width - columns}"
            )
    return models


def legalise(operators: Sequence[Operator], lister: Lister, placer: Placer, options: Options) -> dict[Operator, Models]:
    """Operators that are alike share their models."""
    known: dict[Hashable, Models] = {}
    for op in operators:
        if op.likeness in known:
            continue
        known[op.likeness] = tuple(sorted(lister(op, placer.machine), key=lambda model: (model.cores, model.cycles)))
        if not known[op.likeness]:
            shape = "x".join(map(str, op.out.shape))
            remedy = "a smaller u_kt" if op.u_kt else "shorter rows"
            raise PlanError(f"{op.name} makes {shape}, and no grid holds a slice of that in L1; use {remedy}")
    return {op: _as_overridden(op, known[op.likeness], placer, options) for op in operators}

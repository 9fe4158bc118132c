"""An operator's models as TT-BUDA lists them. Its policies choose among blockings, and not only among grids."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from tilewright.hardware.tensix import Tensix
from tilewright.mesh.legaliser import Models, best_blocking, grids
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
from tilewright.ops.tensor import ceil_div

_MOST_MODELS = 1024


def preferring(models: Models, is_good: Callable[[OpModel], bool]) -> Models:
    """The good ones, if there are any."""
    return tuple(filter(is_good, models)) or models


def _streamings(op: Operator, split: Pair) -> list[Streaming]:
    """Whole, in bands of rows or in bands of columns.

    A consumer that stacks the matrices waits for all the slices, or if they are z-major, for one of each matrix.
    """
    matrices, rows, columns = op.out.tiles
    slicings = [(down, 1) for down in divisors(ceil_div(rows, split[0]))]
    z_major = [Streaming(t, True, matrices) for t in slicings[1:]]
    if not op.needs_whole_rows:
        slicings += [(1, across) for across in divisors(ceil_div(columns, split[1]))[1:]]
    if op.is_stacked:
        return [Streaming(t, False, matrices * t[0] * t[1]) for t in slicings] + z_major
    return [Streaming(t) for t in slicings]


def _blockings(op: Operator, machine: Tensix, grid: Pair, split: Pair, preloads: bool) -> Iterator[list[OpModel]]:
    """For each streaming, a model for each u_kt, the deepest first.

    If L1 overflows, constants are streamed, the biggest first, and then the ublock is halved.
    Spare L1 makes shared weights resident.
    """
    most = fp32_dest_tiles(machine)
    smaller = sorted({read.nbytes for read in op.reads if read.can_preload}, reverse=True)[1:]
    partly = [(WeightStorage("streamed", nbytes),) for nbytes in smaller]
    preferences: Sequence[Sequence[WeightStorage]] = [IN_L1, *partly, IN_DRAM] if preloads else [IN_DRAM]
    for streaming in _streamings(op, split):
        for halvings, kinds in product(range(most.bit_length()), preferences):
            by_depth: dict[int, OpModel] = {}
            for kind in kinds:
                for model in models_that_fit(op, machine, grid, split, streaming, kind, most >> halvings):
                    by_depth.setdefault(model.u_kt, model)
            if by_depth:
                yield [by_depth[u_kt] for u_kt in sorted(by_depth, reverse=True)]
                break


def every_model(op: Operator, machine: Tensix, preloads: bool) -> list[OpModel]:
    """If there are too many, the shallowest go, and then the finest slices, so that every grid stays."""
    ranked = []
    for grid, split in grids(op, machine):
        blockings = list(_blockings(op, machine, grid, split, preloads)) or [best_blocking(op, machine, grid, split)]
        for slicing, models in enumerate(blockings):
            ranked += [((shallowness, slicing), model) for shallowness, model in enumerate(models)]
    return [model for _, model in sorted(ranked, key=lambda each: each[0])[:_MOST_MODELS]]

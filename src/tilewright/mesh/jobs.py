"""What each kind of operator computes, as a tile program over views of the graph's buffers."""

from collections.abc import Sequence
from itertools import product
from math import prod
from statistics import fmean
from typing import NamedTuple

from tilewright.backends.tensix.formats import TILE
from tilewright.dtypes import DType
from tilewright.graph.nodes import ContractionNode, Map
from tilewright.graph.views import View
from tilewright.mesh.sweeps import SweepWriter, Walk
from tilewright.ops.tensor import Tensor, merge_axes
from tilewright.scalar.expr import ACC, apply, substitute, tensor
from tilewright.tile.contractions import copy_program, matmul_program, windows_program
from tilewright.tile.program import TileProgram
from tilewright.tile.sweeps import LONGEST_WHOLE_ROW


class Job(NamedTuple):
    """The first of the `programs` that fits in L1 is run. Each of their tensors has the strides of a view, or with
    none, is a dense stack of matrices, as the result is. A block's width in tiles must divide `grain`.

    Windows have a `coverage` for each column of tiles: the share that is inside the image, and so has to be moved.
    """

    programs: tuple[TileProgram, ...]
    views: tuple[View | None, ...]
    grain: int = 0
    coverage: tuple[float, ...] = (1,)

    def busiest_coverage(self, width: int) -> float:
        """When each core takes so many columns of tiles."""
        return max(fmean(self.coverage[first : first + width]) for first in range(0, len(self.coverage), width))


def map_job(node: Map, walk: Walk) -> Job:
    whole = SweepWriter(node, walk, False)
    writers = [whole, SweepWriter(node, walk, True)] if walk.has_whole_rows else [whole]
    kept = writers[-1:] if whole.shape[1] > LONGEST_WHOLE_ROW else writers
    return Job(tuple(writer.program() for writer in kept), (*node.operands, None), whole.grain)


def copy_job(dtype: DType, shape: Sequence[int]) -> Job:
    return Job((copy_program(Tensor.dense(dtype, shape)),), (None, None))


def by_group(view: View, groups: int) -> View:
    """(..., channel) as (group, ..., channel)."""
    *outer, (channels, step) = view.axes
    return view.with_axes([(groups, channels // groups * step), *outer, (channels // groups, step)])


def windows_job(node: ContractionNode, images: View, shape: Sequence[int]) -> Job:
    """im2col of (group, N, H, W, channel): a row for each output pixel, with the channels of one tap after another."""
    (count, _, p, q), (_, channels, *taps) = node.out.shape, node.b.shape
    is_tapwise = channels % TILE == 0 or taps == [1, 1]
    out = Tensor.dense(images.dtype, shape)
    program = windows_program(images.tensor, out, node.windows or (), (count, p, q), taps, is_tapwise)
    if not is_tapwise or taps == [1, 1]:
        return Job((program,), (images, None))
    inside = (
        [fmean(0 <= int(window.source(at, tap)) < extent for at in range(positions)) for tap in range(size)]
        for window, extent, positions, size in zip(node.windows or (), node.a.shape[2:], (p, q), taps, strict=True)
    )
    coverage = tuple(prod(shares) for shares in product(*inside) for _ in range(channels // TILE))
    return Job((program,), (images, None), channels // TILE, coverage)


def _with_rows_merged(view: View, batch_rank: int) -> Tensor:
    rows = merge_axes(view.shape[batch_rank:-1], [view.strides[batch_rank:-1]]) or [(1, (0,))]
    return view.with_axes(
        [*view.axes[:batch_rank], *((extent, stride) for extent, (stride,) in rows), view.axes[-1]]
    ).tensor


def product_job(node: ContractionNode, left: View, right: View, sides: Sequence[View]) -> Job:
    """Each view has the axes of a batch, then some that count its rows, and then its columns."""
    (groups, m, n, _), batch_rank = node.problem.extents, 1 if node.windows else 2
    a, b, *others = (_with_rows_merged(view, batch_rank) for view in (left, right, *sides))
    out = Tensor.dense(node.out.dtype, (groups, m, n) if node.windows else node.out.shape)
    return Job((matmul_program([a, b, out, *others], batch_rank, DType.bf16, node.expr),), (left, right, None, *sides))


def as_sums(node: ContractionNode) -> Map:
    """A matmul for the vector unit, since the matrix unit would round integers."""
    shape, count = (*node.out.shape, node.a.shape[3]), len(node.operands)
    out, *sides = (view.unsqueeze(4).broadcast(shape) for view in (node.out, *node.operands))
    factors = node.a.unsqueeze(3).broadcast(shape), node.b.unsqueeze(2).broadcast(shape)
    sums = apply("row_sum", tensor(count) * tensor(count + 1))
    return Map(node.name, out, substitute(node.expr, {ACC: sums}), (*sides, *factors), (4,))

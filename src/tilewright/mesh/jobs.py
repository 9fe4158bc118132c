"""What each kind of operator computes, as a tile program over views of the graph's buffers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tilewright.dtypes import FLOATS, DType
from tilewright.graph.nodes import ContractionNode, Map
from tilewright.graph.views import View
from tilewright.ops.conv import CHANNELS_LAST
from tilewright.ops.tensor import Tensor, merge_axes
from tilewright.scalar.expr import ACC, apply, substitute, tensor
from tilewright.tile.contractions import matmul_program, windows_program
from tilewright.tile.program import TileProgram
from tilewright.tile.sweeps import as_tile_program


class Mapped(NamedTuple):
    node: Map

    @property
    def views(self) -> Sequence[View]:
        return *self.node.operands, self.node.out

    @property
    def width(self) -> int | None:
        return None

    def program(self, tensors: Sequence[Tensor], width: int) -> TileProgram:
        """A run of several of the output's rows, each `width` long, is cut back into those."""
        sweep = self.node.problem
        last, rank = sweep.shape[-1], len(sweep.shape)
        if not sweep.row_rank and sweep.out.strides[-1] == 1 and last > width and last % width == 0:

            def cut(own: Tensor) -> Tensor:
                stride = own.strides[rank - 1]
                return own.with_axes(
                    [*own.axes[: rank - 1], (last // width, stride * width), (width, stride), *own.axes[rank:]]
                )

            sweep = replace(sweep, out=cut(sweep.out), inputs=tuple(map(cut, sweep.inputs)))
        return as_tile_program(sweep, "reduce" if sweep.row_rank else "map")


def _by_group(view: View, groups: int) -> View:
    """(N, H, W, C) as (group, N, H, W, channel)."""
    *pixels, (channels, step) = view.axes
    return view.with_axes([(groups, channels // groups * step), *pixels, (channels // groups, step)])


class Windows(NamedTuple):
    """im2col. For each group, `out` has a row for each output pixel, with the channels of one tap after another."""

    node: ContractionNode
    out: View

    @property
    def views(self) -> Sequence[View]:
        (_, channels, r, s), (groups, pixels, _) = self.node.b.shape, self.out.axes
        taps = self.out.with_axes([groups, (r, s * channels), (s, channels), pixels, (channels, 1)])
        return _by_group(self.node.a.permute(CHANNELS_LAST), self.node.groups), taps

    @property
    def width(self) -> int | None:
        return self.out.shape[2]

    def program(self, tensors: Sequence[Tensor], width: int) -> TileProgram:
        images, _, p, q = self.node.out.shape
        return windows_program(tensors[0], tensors[1], self.node.windows or (), (images, p, q))


def _with_rows_merged(view: View) -> View:
    """Of (group, N, H, W, column), or of filters."""
    rows = merge_axes(view.shape[1:-1], [view.strides[1:-1]]) or [(1, (0,))]
    return view.with_axes([view.axes[0], *((extent, stride) for extent, (stride,) in rows), view.axes[-1]])


class Product(NamedTuple):
    """`left` is a matmul's own, or a convolution's windows or images. Its filters are (R, S, channel, filter)."""

    node: ContractionNode
    left: View
    right: View

    @property
    def views(self) -> Sequence[View]:
        node = self.node
        if not node.windows:
            return self.left, self.right, node.out, *node.operands
        results = (_by_group(each.permute(CHANNELS_LAST), node.groups) for each in (node.out, *node.operands))
        left, *others = map(
            _with_rows_merged, (self.left if self.left.rank == 3 else _by_group(self.left, 1), *results)
        )
        return left, _with_rows_merged(_by_group(self.right, node.groups)), *others

    @property
    def width(self) -> int | None:
        *_, pitch, step = self.views[2].strides
        return pitch if step == 1 and pitch > 0 else None

    def program(self, tensors: Sequence[Tensor], width: int) -> TileProgram:
        return matmul_program(tensors, 1 if self.node.windows else 2, DType.bf16, self.node.expr)


Job: TypeAlias = Mapped | Windows | Product


def product_job(node: ContractionNode, left: View, right: View) -> Job:
    """The matrix unit would round integers, so those are summed on the vector unit."""
    if node.problem.dtype in FLOATS or node.windows:
        return Product(node, left, right)
    shape, count = (*node.out.shape, left.shape[3]), len(node.operands)
    out, *sides = (view.unsqueeze(4).broadcast(shape) for view in (node.out, *node.operands))
    factors = left.unsqueeze(3).broadcast(shape), right.swap().unsqueeze(2).broadcast(shape)
    sums = apply("row_sum", tensor(count) * tensor(count + 1))
    return Mapped(Map(node.name, out, substitute(node.expr, {ACC: sums}), (*sides, *factors), (4,)))

"""A map or a reduce as a tile program whose parallel loops are the rows and the columns of the matrix that it makes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd, prod
from typing import NamedTuple

from tilewright.backends.tensix.formats import TILE
from tilewright.dtypes import DType
from tilewright.graph.nodes import Map
from tilewright.graph.views import View
from tilewright.ops.tensor import Tensor, merge_axes, round_up
from tilewright.scalar.expr import REDUCTIONS, Expr, nodes
from tilewright.scalar.kinds import is_real, settle
from tilewright.tile.meaning import identity
from tilewright.tile.program import NOWHERE, UNIT, TileNode, TileProgram
from tilewright.tile.sweeps import ExprWriter

_PIECE = 4 * TILE  # of a row that is not held whole
Axis = tuple[int, int]


class Walk(NamedTuple):
    """The axes of a node that count the `rows` and the `columns` of its result, and those that it `sums` away.

    If `has_whole_rows`, the reductions also run along the columns.
    """

    rows: Sequence[int]
    columns: Sequence[int]
    sums: Sequence[int]
    has_whole_rows: bool


def _merged(view: View, axes: Sequence[int]) -> list[Axis]:
    merged = merge_axes([view.shape[axis] for axis in axes], [[view.strides[axis] for axis in axes]])
    return [(extent, stride) for extent, (stride,) in merged] if any(stride for _, (stride,) in merged) else []


def can_tile_sums(node: Map) -> bool:
    """Whether an axis that is summed away may run along a tile."""
    has_lookups = any(view.rank > node.out.rank for view in node.operands)
    return not has_lookups and not any(term.op == "row_product" for term in nodes(node.expr))


class SweepWriter(ExprWriter):
    """Each tensor's axes are one of one element, then those of the rows, of the columns, of the sums and of a table.

    A block's width in tiles must divide `grain`.
    """

    def __init__(self, node: Map, walk: Walk, in_pieces: bool) -> None:
        self.node, self.walk, self.in_pieces = node, walk, in_pieces
        self.shape = [prod(node.out.shape[axis] for axis in axes) for axes in walk[:2]]
        strides = [[view.strides[axis] for axis in walk.sums] for view in node.operands]
        self.sums = merge_axes([node.out.shape[axis] for axis in walk.sums], strides)
        self.sides = [(_merged(view, walk.rows), _merged(view, walk.columns)) for view in node.operands]
        tensors = [
            view.tensor.with_axes(
                [
                    (1, 0),
                    *rows,
                    *columns,
                    *((extent, own[slot]) for extent, own in self.sums),
                    *view.axes[node.out.rank :],
                ]
            )
            for slot, (view, (rows, columns)) in enumerate(zip(node.operands, self.sides, strict=True))
        ]
        names = *(f"in{slot}" for slot in range(len(tensors))), "out"
        super().__init__(
            "reduce" if node.row_axes else "map", [*tensors, Tensor.dense(node.out.dtype, self.shape)], names, 0
        )
        inner = (columns[-1][0] for _, columns in self.sides if len(columns) > 1)
        self.grain = gcd(*(extent // TILE for extent in inner if extent % TILE == 0))
        # Where the present tile starts, and its axes: of the result's rows and columns, and along each sum.
        self.starts = [rows := self.loop("parallel", self.shape[0], "rows", True), self.new.integer(0)]
        self.axes = [rows, -self.shape[1]]
        if not walk.has_whole_rows:
            self.starts[1] = self.axes[1] = self.loop("parallel", self.shape[1], "columns", True)
        self.indices: dict[int, int] = {}
        self.tiled_sum, self.summed_side = self._tiled_sum()

    def _tiled_sum(self) -> tuple[int | None, int | None]:
        """The sum that takes a side of the tile that the result leaves free, and the side that is reduced."""
        if self.walk.has_whole_rows:
            return None, 1
        side = 1 if self.shape[1] == 1 else 0 if self.shape[0] == 1 else None
        if side is None or not self.sums or not can_tile_sums(self.node):
            return None, None
        return max(range(len(self.sums)), key=lambda at: (side and 1 in self.sums[at][1], self.sums[at][0])), side

    def _indices(self, side: int, axes: Sequence[Axis]) -> tuple[list[int], list[int], bool]:
        """Along the `axes` of a tensor that one side of the result runs over: the indices, what each counts along,
        and whether they differ within a tile."""
        new, start = self.new, self.starts[side]
        if not axes:
            return [], [], False
        stays_within = len(axes) == 1 or (axes[-1][0] % TILE == 0 and not (side and self.walk.has_whole_rows))
        if not stays_within:
            iota = new.add(TileNode("iota", axes=(UNIT, self.axes[1]) if side else (self.axes[0], UNIT)))
            start = new.apply("add", iota, start)
        counts_along = stays_within and axes[-1][1] != 0
        digits = [
            digit if stride else new.integer(0)
            for digit, (_, stride) in zip(self.digits(start, [extent for extent, _ in axes]), axes, strict=True)
        ]
        return (
            digits,
            [*[NOWHERE] * (len(axes) - 1), side if counts_along else NOWHERE],
            counts_along or not stays_within,
        )

    def read(self, index: int, lookups: Sequence[int]) -> int:
        new, tensor = self.new, self.new.old.tensors[index]
        indices, along, axes = [new.integer(0)], [NOWHERE], [UNIT, UNIT]
        for side, own in enumerate(self.sides[index]):
            digits, counted, varies = self._indices(side, own)
            indices, along, axes[side] = indices + digits, along + counted, self.axes[side] if varies else UNIT
        for number, (_, strides) in enumerate(self.sums):
            indices.append(self.indices[number] if strides[index] else new.integer(0))
            along.append(NOWHERE)
            if strides[index] and number == self.tiled_sum and self.summed_side is not None:
                along[-1], axes[self.summed_side] = self.summed_side, self.indices[number]
        for lookup, extent in zip(lookups, tensor.shape[len(indices) :], strict=True):
            indices.append(new.apply("min", new.apply("max", lookup, new.integer(0)), new.integer(extent - 1)))
            along.append(NOWHERE)
            axes = [new[lookup].axes[side] if axes[side] == UNIT else axes[side] for side in (0, 1)]
        return self.access("load", index, indices, along, axes)

    def _piece(self, extent: int, name: str) -> int:
        bounds = self.new.integer(0), self.new.integer(extent)
        return self.new.add(TileNode("loop", bounds, number=min(round_up(extent, TILE), _PIECE), text=name))

    def _open(self, number: int) -> int:
        """The loop of a sum or, after those, the one over the pieces of a row."""
        if number == len(self.sums):
            self.starts[1] = self.axes[1] = self._piece(self.shape[1], "piece")
            return self.axes[1]
        extent, name = self.sums[number][0], f"sum{number}"
        self.indices[number] = (
            self._piece(extent, name) if number == self.tiled_sum else self.loop("loop", extent, name, False)
        )
        return self.indices[number]

    def _reduction(self, node: Expr, dtype: DType, loops: Sequence[int]) -> int:
        """Over the `loops` that are still to be opened, and then along the tile."""
        new, combine, side = self.new, REDUCTIONS[node.op], self.summed_side
        kept = UNIT if side == 0 else self.axes[0], UNIT if side == 1 else self.axes[1]
        if loops:
            neutral = self._literal(1 if combine == "mul" else identity(combine, dtype), dtype)
            initial = new.add(TileNode("broadcast", (neutral,), dtype, kept))
            loop = self._open(loops[0])
            carry = new.add(TileNode("carry", (initial,), dtype, kept))
            total = new.apply(combine, carry, self._reduction(node, dtype, loops[1:]), dtype=dtype)
            new.add(TileNode("end", (loop, total)))
            return carry
        terms = self.value(node.args[0])
        if side is None:
            return terms
        summed = self.axes[1] if self.tiled_sum is None else self.indices[self.tiled_sum]
        rows, columns = new[terms].axes
        if new[terms].axes[side] == UNIT:
            terms = new.add(TileNode("broadcast", (terms,), dtype, (rows, summed) if side else (summed, columns)))
        return new.add(TileNode("reduce", (terms,), dtype, (rows, UNIT) if side else (UNIT, columns), side, combine))

    @contextmanager
    def _along_row(self) -> Iterator[None]:
        loops = [self._open(len(self.sums))] if self.in_pieces else []
        yield
        for loop in loops:
            self.new.add(TileNode("end", (loop,)))

    def program(self) -> TileProgram:
        *inputs, out = self.new.old.tensors
        expr = settle(self.node.expr, tuple(tensor.dtype for tensor in inputs), out.dtype)
        for node in (node for node in nodes(expr) if node.op in REDUCTIONS):
            dtype = DType.f32 if is_real(node, inputs) else DType.i64
            self.reduced[node] = self._reduction(node, dtype, range(len(self.sums) + self.in_pieces))
        with self._along_row():
            self.access("store", len(inputs), (*self.starts, self.value(expr)), (0, 1), self.axes)
        return self.new.finish()

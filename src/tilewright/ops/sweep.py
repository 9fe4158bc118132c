"""Elementwise maps and reductions as one op: an expression swept over strided tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeVar

from tilewright.dtypes import DType
from tilewright.ops.tensor import Axis, Tensor, merge_axes
from tilewright.scalar.expr import READS, REDUCTIONS, Expr, fold, nodes, substitute

_SHORT_AXIS = 8
LONGEST_F32_SUM = 1024  # a worker that adds more terms than this, one after another, keeps its total in f64
T = TypeVar("T")
Place = TypeVar("Place")


@dataclass(frozen=True)
class Sweep:
    """out = expr(inputs), at every index of their common shape. A gathered input has further axes of its own.

    The last `row_rank` axes form a row, over which the expression's reductions run; a map has none.
    If `out` has no stride along the row, it takes one value for each row. A check is a map whose `out` is one word.
    """

    expr: Expr
    out: Tensor
    inputs: tuple[Tensor, ...]
    row_rank: int
    vector_axis: int  # the last of the row, unless that is short or the largest tensor is dense across rows
    arguments: tuple[int, ...] = ()

    @staticmethod
    def simplest(expr: Expr, out: Tensor, inputs: Sequence[Tensor], row_axes: Sequence[int] = ()) -> Sweep:
        """The same work over the fewest axes, in the order of memory."""
        tensors, rank = (out, *inputs), len(out.shape)
        largest = max(range(len(tensors)), key=lambda slot: tensors[slot].distinct_bytes)

        def merged(axes: Sequence[int], guide: Tensor) -> list[Axis]:
            order = sorted(axes, key=lambda axis: -abs(guide.strides[axis]))
            return merge_axes([out.shape[axis] for axis in order], [[t.strides[a] for a in order] for t in tensors])

        kept = merged([axis for axis in range(rank) if axis not in row_axes], out) or [(1, (0,) * len(tensors))]
        row = merged(row_axes, tensors[largest])
        out, *inputs = (
            tensor.with_axes([(extent, strides[slot]) for extent, strides in kept + row] + tensor.axes[rank:])
            for slot, tensor in enumerate(tensors)
        )
        dense = [strides[largest] == 1 for _, strides in (kept[-1], *row[-1:])]
        is_across = not row or dense == [True, False] or row[-1][0] < _SHORT_AXIS <= kept[-1][0]
        sizes = [node for node in nodes(expr) if node.op == "size"]
        expr = substitute(expr, {node: Expr("argument", index=at) for at, node in enumerate(sizes)}) if sizes else expr
        vector_axis = len(kept) - 1 + (0 if is_across else len(row))
        return Sweep(expr, out, tuple(inputs), len(row), vector_axis, tuple(node.index for node in sizes))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, self.out)

    @property
    def output_slots(self) -> tuple[int, ...]:
        return (len(self.inputs),)

    @property
    def scalars(self) -> int:
        return max((node.index + 1 for node in nodes(self.expr) if node.op == "scalar"), default=0)

    @property
    def flops(self) -> int:
        return 0  # it is priced by its traffic

    @property
    def pin_key(self) -> Expr:
        return self.expr

    @property
    def shape(self) -> tuple[int, ...]:
        return self.out.shape

    @property
    def kept_rank(self) -> int:
        return len(self.shape) - self.row_rank

    @property
    def row_length(self) -> int:
        return prod(self.shape[self.kept_rank :])

    @property
    def is_check(self) -> bool:
        """It stores some one of its values that is not zero, and otherwise nothing."""
        return self.expr.op == "fault"

    @property
    def real(self) -> DType:
        """The type in which reals are computed."""
        return DType.f64 if any(tensor.dtype is DType.f64 for tensor in self.tensors) else DType.f32

    @property
    def least_bytes(self) -> int:
        return sum(min(t.distinct_bytes, self.out.size * t.dtype.itemsize) for t in self.tensors)

    def varies_in_row(self, tensor: Tensor) -> bool:
        return any(tensor.strides[self.kept_rank : len(self.shape)])

    def trace(
        self,
        start: Place,
        emit: Callable[[Place, Expr, list[T]], T],
        reduce: Callable[[str, Callable[[Place], T]], T],
    ) -> Callable[[Place], T]:
        """Hoists the row's loop invariants to its `start`, and returns the emitter of the loop's body.

        Each reduction is one pass over the row: `reduce` gets the combining operation and the pass's body.
        """
        known: dict[Expr, T] = {}

        def body(expr: Expr) -> Callable[[Place], T]:
            return lambda place: fold(expr, lambda node, args: emit(place, node, args), dict(known))

        for node in nodes(self.expr):
            if node.op in REDUCTIONS:
                known[node] = reduce(REDUCTIONS[node.op], body(node.args[0]))
            elif node.op in READS and self.varies_in_row(self.inputs[node.index]):
                continue
            elif all(arg in known for arg in node.args):
                known[node] = emit(start, node, [known[arg] for arg in node.args])
        return body(self.expr)

    def __str__(self) -> str:
        if self.is_check:
            return f"check {self.out.size} indices"
        if self.row_rank:
            return f"reduce {self.out.size // self.row_length} rows of {self.row_length}, {self.out.dtype}"
        return f"map {'x'.join(map(str, self.shape))}, {self.out.dtype}"

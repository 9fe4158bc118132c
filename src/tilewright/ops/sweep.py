"""Elementwise maps and reductions as one op: expressions swept over strided tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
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
    """Each of the `outputs` takes one of the `results` of the `inputs`, at every index of `shape`.

    The last `row_rank` axes form a row, over which reductions run; a map has none. An output that has no stride
    along the row takes one value for each row. A gathered input has further axes of its own.

    Two results are special. `scatter(value, index)` has an output with one further axis, and stores nothing where
    the index is out of range. `fault(value)` has an output of one word, and stores some one value that is not zero.
    """

    shape: tuple[int, ...]
    results: tuple[Expr, ...]
    outputs: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    row_rank: int
    vector_axis: int  # the last of the row, unless that is short or the largest tensor is dense across rows
    arguments: tuple[int, ...] = ()

    @staticmethod
    def simplest(expr: Expr, out: Tensor, inputs: Sequence[Tensor], row_axes: Sequence[int] = ()) -> Sweep:
        return Sweep.over(out.shape, [expr], [out], inputs, row_axes)

    @staticmethod
    def over(
        shape: Sequence[int],
        results: Sequence[Expr],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        row_axes: Sequence[int] = (),
    ) -> Sweep:
        """The same work over the fewest axes, in the order of memory."""
        tensors, rank = (*outputs, *inputs), len(shape)

        def largest_of(slots: Sequence[int]) -> int:
            return max(slots, key=lambda slot: tensors[slot].distinct_bytes)

        def merged(axes: Sequence[int], guide: int) -> list[Axis]:
            order = sorted(axes, key=lambda axis: -abs(tensors[guide].strides[axis]))
            return merge_axes([shape[axis] for axis in order], [[t.strides[a] for a in order] for t in tensors])

        unscattered = [slot for slot, result in enumerate(results) if result.op != "scatter"]
        largest = largest_of([*unscattered, *range(len(outputs), len(tensors))] or [0])
        kept = merged([axis for axis in range(rank) if axis not in row_axes], largest_of(unscattered or [largest]))
        kept, row = kept or [(1, (0,) * len(tensors))], merged(row_axes, largest)
        tensors = tuple(
            tensor.with_axes([(extent, strides[slot]) for extent, strides in kept + row] + tensor.axes[rank:])
            for slot, tensor in enumerate(tensors)
        )
        dense = [strides[largest] == 1 for _, strides in (kept[-1], *row[-1:])]
        is_across = not row or dense == [True, False] or row[-1][0] < _SHORT_AXIS <= kept[-1][0]
        sizes = dict.fromkeys(node for result in results for node in nodes(result) if node.op == "size")
        arguments = {node: Expr("argument", index=at) for at, node in enumerate(sizes)}
        return Sweep(
            tuple(extent for extent, _ in kept + row),
            tuple(substitute(result, arguments) if sizes else result for result in results),
            tensors[: len(outputs)],
            tensors[len(outputs) :],
            len(row),
            len(kept) - 1 + (0 if is_across else len(row)),
            tuple(node.index for node in sizes),
        )

    @property
    def expr(self) -> Expr:
        """The first result. Only a CPU and a GPU are given more."""
        return self.results[0]

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    @property
    def terms(self) -> tuple[Expr, ...]:
        """The distinct nodes of all the results, arguments before their users."""
        return nodes(Expr("results", self.results))[:-1]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def output_slots(self) -> tuple[int, ...]:
        return tuple(range(len(self.inputs), len(self.tensors)))

    @property
    def scalars(self) -> int:
        return max((node.index + 1 for node in self.terms if node.op == "scalar"), default=0)

    @property
    def flops(self) -> int:
        return 0  # it is priced by its traffic

    @property
    def pin_key(self) -> tuple[Expr, ...]:
        return self.results

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def kept_rank(self) -> int:
        return len(self.shape) - self.row_rank

    @property
    def row_length(self) -> int:
        return prod(self.shape[self.kept_rank :])

    @property
    def real(self) -> DType:
        """The type in which reals are computed."""
        return DType.f64 if any(tensor.dtype is DType.f64 for tensor in self.tensors) else DType.f32

    @property
    def least_bytes(self) -> int:
        return sum(min(t.distinct_bytes, self.size * t.dtype.itemsize) for t in self.tensors)

    def varies_in_row(self, tensor: Tensor) -> bool:
        return any(tensor.strides[self.kept_rank : len(self.shape)])

    def _stores(self) -> tuple[list[Expr], list[Expr]]:
        """Those at each element of a row, and those that are made once for a row."""
        each_element, once = list[Expr](), list[Expr]()
        for slot, result, out in zip(self.output_slots, self.results, self.outputs, strict=True):
            is_special = result.op in ("scatter", "fault")
            store = Expr(result.op, result.args, slot) if is_special else Expr("store", (result,), slot)
            (each_element if self.varies_in_row(out) or (is_special and self.row_rank) else once).append(store)
        return each_element, once

    def trace(
        self,
        start: Place,
        emit: Callable[[Place, Expr, list[T]], T],
        walk: Callable[[Sequence[Expr], Callable[[Place], list[T]]], list[T]],
    ) -> None:
        """Emits the work on one row, in the fewest passes, with loop invariants hoisted to the row's `start`.

        `walk` makes a pass and returns its totals. It gets the pass's reductions, and a body that emits their terms.
        `emit` also gets a `store`, `scatter` or `fault` for each result, whose index is the slot of its output.
        """
        terms, (each_element, once) = self.terms, self._stores()
        known: dict[Expr, T] = {}

        def hoist() -> None:
            for node in terms:
                varies = node.op in READS and self.varies_in_row(self.inputs[node.index])
                is_value = node.op not in (*REDUCTIONS, "scatter", "fault")
                if is_value and not varies and node not in known and all(arg in known for arg in node.args):
                    known[node] = emit(start, node, [known[arg] for arg in node.args])

        def body(exprs: Sequence[Expr], place: Place) -> list[T]:
            values = dict(known)
            return [fold(expr, partial(emit, place), values) for expr in exprs]

        passes_before: dict[Expr, int] = {}
        for store in (*each_element, *once):
            fold(store, lambda node, before: max(before, default=0) + (node.op in REDUCTIONS), passes_before)
        reductions = [node for node in terms if node.op in REDUCTIONS]
        count = max([0, *map(passes_before.__getitem__, reductions), *(passes_before[s] + 1 for s in each_element)])
        for number in range(1, count + 1):
            hoist()
            own = [node for node in reductions if passes_before[node] == number]
            exprs = [*(node.args[0] for node in own), *(each_element if number == count else ())]
            known |= zip(own, walk(own, partial(body, exprs)), strict=True)
        hoist()
        body(once, start)

    def __str__(self) -> str:
        if self.expr.op == "fault":
            return f"check {self.size} indices"
        types = " and ".join(out.dtype for out in self.outputs)
        if self.row_rank:
            return f"reduce {self.size // self.row_length} rows of {self.row_length}, {types}"
        return f"{'scatter' if self.expr.op == 'scatter' else 'map'} {'x'.join(map(str, self.shape))}, {types}"


@dataclass(frozen=True)
class SweepGroup:
    """Sweeps that share a launch. None touches an element that another writes."""

    parts: tuple[Sweep, ...]

    scalars = 0
    flops = 0

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for part in self.parts for tensor in part.tensors)

    @property
    def first_slots(self) -> list[int]:
        """Where the tensors of each part start."""
        return list(accumulate((len(part.tensors) for part in self.parts[:-1]), initial=0))

    @property
    def output_slots(self) -> tuple[int, ...]:
        parts = zip(self.first_slots, self.parts, strict=True)
        return tuple(first + slot for first, part in parts for slot in part.output_slots)

    @property
    def least_bytes(self) -> int:
        return sum(part.least_bytes for part in self.parts)

    @property
    def pin_key(self) -> tuple[object, ...]:
        return tuple(part.pin_key for part in self.parts)

    def __str__(self) -> str:
        return "; ".join(map(str, self.parts))

"""Nodes that evaluate expressions element by element, or row by row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

from tilewright.graph.views import View
from tilewright.ops.sweep import Sweep, SweepGroup
from tilewright.scalar.expr import READS, Expr, nodes, renumber

Remap: TypeAlias = Callable[[View], View]


@dataclass(frozen=True, eq=False)
class Computation:
    """Stores `expr` into `out`. The expression's tensors are the `operands`, which have `out`'s shape."""

    name: str
    out: View
    expr: Expr
    operands: tuple[View, ...]

    @property
    def reads(self) -> tuple[View, ...]:
        return self.operands

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def remapped(self, remap: Remap) -> Self:
        return replace(self, out=remap(self.out), operands=tuple(map(remap, self.operands)))

    def computing(self, expr: Expr, operands: Sequence[View]) -> Self:
        """With another expression. Operands that it does not read, or that repeat another, are dropped."""
        used = dict.fromkeys(node.index for node in nodes(expr) if node.op in READS)
        slots: dict[View, int] = {}
        for index in used:
            slots.setdefault(operands[index], len(slots))
        indices = tuple(slots.get(view, 0) for view in operands)
        return replace(self, expr=renumber(expr, indices), operands=tuple(slots))


@dataclass(frozen=True, eq=False)
class Map(Computation):
    """A map or, if it has `row_axes`, a reduce: see `Sweep`."""

    row_axes: tuple[int, ...] = ()

    @property
    def arguments(self) -> tuple[View, ...]:
        """In the order of the op's tensors."""
        return (*self.operands, self.out)

    @property
    def problem(self) -> Sweep:
        return Sweep.simplest(self.expr, self.out.tensor, [view.tensor for view in self.operands], self.row_axes)


@dataclass(frozen=True, eq=False)
class MultiMap:
    """A map or a reduce with any number of results, or one that scatters: see `Sweep`. Only the last passes make it."""

    name: str
    shape: tuple[int, ...]
    results: tuple[Expr, ...]
    outs: tuple[View, ...]
    operands: tuple[View, ...]
    row_axes: tuple[int, ...] = ()

    operator: ClassVar[str] = "a map with several results"

    @staticmethod
    def of(node: Map | MultiMap) -> MultiMap:
        if isinstance(node, MultiMap):
            return node
        return MultiMap(node.name, node.out.shape, (node.expr,), (node.out,), node.operands, node.row_axes)

    @property
    def reads(self) -> tuple[View, ...]:
        return self.operands

    @property
    def writes(self) -> tuple[View, ...]:
        return self.outs

    @property
    def scatters(self) -> bool:
        return any(result.op == "scatter" for result in self.results)

    def remapped(self, remap: Remap) -> Self:
        return replace(self, outs=tuple(map(remap, self.outs)), operands=tuple(map(remap, self.operands)))

    @property
    def arguments(self) -> tuple[View, ...]:
        return (*self.operands, *self.outs)

    @property
    def problem(self) -> Sweep:
        outputs, inputs = ([view.tensor for view in views] for views in (self.outs, self.operands))
        return Sweep.over(self.shape, self.results, outputs, inputs, self.row_axes)


@dataclass(frozen=True, eq=False)
class MapGroup:
    """Independent maps and reduces that share a launch."""

    name: str
    parts: tuple[MultiMap, ...]

    operator: ClassVar[str] = "a group of maps"

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(view for part in self.parts for view in part.reads)

    @property
    def writes(self) -> tuple[View, ...]:
        return tuple(view for part in self.parts for view in part.writes)

    def remapped(self, remap: Remap) -> Self:
        return replace(self, parts=tuple(part.remapped(remap) for part in self.parts))

    @property
    def arguments(self) -> tuple[View, ...]:
        return tuple(view for part in self.parts for view in part.arguments)

    @property
    def problem(self) -> SweepGroup:
        return SweepGroup(tuple(part.problem for part in self.parts))


@dataclass(frozen=True, eq=False)
class ScatterNode:
    """`out` is `base`, but with `source` at the positions along `axis` that `index` gives, which has its shape.

    It becomes maps once it is known whether `out` can lie over `base`.
    """

    name: str
    base: View
    source: View
    index: View
    out: View
    axis: int

    operator: ClassVar[str] = "a scatter"

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.base, self.source, self.index)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def remapped(self, remap: Remap) -> Self:
        base, source, index, out = map(remap, (*self.reads, self.out))
        return replace(self, base=base, source=source, index=index, out=out)

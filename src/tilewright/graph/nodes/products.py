"""Nodes that multiply matrices, or convolve."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

from tilewright.graph.nodes.maps import Computation, Remap
from tilewright.graph.views import View
from tilewright.ops.coding import Coding
from tilewright.ops.contraction import Epilogue
from tilewright.ops.conv import Conv, Window
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.quantized import coded_tensor
from tilewright.ops.tensor import Tensor
from tilewright.ops.vector_product import VectorProduct
from tilewright.scalar.expr import Expr


@dataclass(frozen=True, eq=False)
class ContractionNode(Computation):
    """A `Conv` if it has `windows`, and otherwise a `Matmul`. The expression is its epilogue."""

    a: View
    b: View
    windows: tuple[Window, Window] | None = None
    groups: int = 1
    precision: str | None = None

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.a, self.b, *self.operands)

    def remapped(self, remap: Remap) -> Self:
        return replace(super().remapped(remap), a=remap(self.a), b=remap(self.b))

    @property
    def column_axis(self) -> int:
        """The axis of `out` that counts columns, or filters."""
        return 1 if self.windows else 3

    @property
    def weight_axis(self) -> int:
        """The axis of `b` that counts the same."""
        return 0 if self.windows else 2

    def per_column(self, side: View) -> View | None:
        """One of the operands as a vector, if it varies only from column to column."""
        others = [axis for axis in range(4) if axis != self.column_axis]
        return None if any(side.strides[axis] for axis in others) else side.without(others)

    def spread(self, vector: View) -> View:
        """The reverse of `per_column`."""
        return vector.unsqueeze(*(axis for axis in range(4) if axis != self.column_axis)).broadcast(self.out.shape)

    @property
    def arguments(self) -> tuple[View, ...]:
        return (self.a, self.b, self.out, *self.operands)

    @property
    def problem(self) -> Matmul | Conv:
        epilogue = Epilogue(self.expr, tuple(view.tensor for view in self.operands))
        common = (self.a.tensor, self.b.tensor, self.out.tensor, epilogue, self.precision)
        return Conv(*common, *self.windows, self.groups) if self.windows else Matmul(*common)


@dataclass(frozen=True, eq=False)
class ExpertsNode(Computation):
    """The rows of `a` up to each of the `offsets` meet one matrix of `b`, which is (experts, n, k).

    With a `coding`, `b` is instead the bytes of all the experts' packed codes.
    """

    a: View
    b: View
    offsets: View
    coding: Coding | None = None

    operator: ClassVar[str] = "a product among experts"

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.a, self.b, self.offsets, *self.operands)

    def remapped(self, remap: Remap) -> Self:
        return replace(super().remapped(remap), a=remap(self.a), b=remap(self.b), offsets=remap(self.offsets))

    @property
    def arguments(self) -> tuple[View, ...]:
        return (self.a, self.b, self.out, *self.operands, self.offsets)

    @property
    def problem(self) -> ExtendedMatmul:
        (experts,), b = self.offsets.shape, self.b.tensor
        if self.coding:
            b = coded_tensor(self.coding, self.out.shape[1], self.a.shape[1], self.a.dtype)
            b = b.with_axes([(experts, 1), *b.axes])
        shared = (self.a, self.out, *self.operands)
        a, out, *sides = (view.tensor.with_axes([(1, 0), (experts, 0), *view.axes]) for view in shared)
        matmul = Matmul(a, b.with_axes([(1, 0), *b.axes]), out, Epilogue(self.expr, tuple(sides)))
        return ExtendedMatmul(matmul, offsets=self.offsets.tensor)


Layer: TypeAlias = ContractionNode | ExpertsNode


@dataclass(frozen=True, eq=False)
class GatedNode:
    """The result of `gate` is the last operand of `up`, and has no memory."""

    name: str
    gate: Layer
    up: Layer

    operator: ClassVar[str] = "a gated product"

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.up.reads[:-1], *self.gate.reads[1:])

    @property
    def writes(self) -> tuple[View, ...]:
        return self.up.writes

    def remapped(self, remap: Remap) -> Self:
        return replace(self, gate=self.gate.remapped(remap), up=self.up.remapped(remap))


@dataclass(frozen=True, eq=False)
class BlockScaledNode:
    """A product with scales for blocks, which `ExtendedMatmul` names and describes."""

    name: str
    product: ContractionNode | GatedNode
    a_scale: View | None = None
    b_scale: View | None = None
    out_scale: View | None = None

    operator: ClassVar[str] = "a product that is scaled in blocks"

    @property
    def scales(self) -> dict[str, View]:
        return {name: view for name, view in vars(self).items() if isinstance(view, View)}

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.product.reads, *filter(None, (self.a_scale, self.b_scale)))

    @property
    def writes(self) -> tuple[View, ...]:
        return (*self.product.writes, *filter(None, [self.out_scale]))

    def remapped(self, remap: Remap) -> Self:
        scales = {name: remap(view) for name, view in self.scales.items()}
        return type(self)(self.name, self.product.remapped(remap), **scales)


@dataclass(frozen=True, eq=False)
class VectorProductNode:
    """See `VectorProduct`."""

    name: str
    prologue: Expr
    inputs: tuple[View, ...]
    weights: tuple[View, ...]
    epilogue: Expr
    sides: tuple[View, ...]
    out: View

    operator: ClassVar[str] = "a product of one row"

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.inputs, *self.weights, *self.sides)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def remapped(self, remap: Remap) -> Self:
        inputs, weights, sides = (tuple(map(remap, views)) for views in (self.inputs, self.weights, self.sides))
        return replace(self, inputs=inputs, weights=weights, sides=sides, out=remap(self.out))

    def problem(self, prepacked: Callable[[Tensor], Tensor]) -> VectorProduct:
        inputs, sides = (tuple(view.tensor for view in views) for views in (self.inputs, self.sides))
        weights = tuple(prepacked(view.tensor) for view in self.weights)
        return VectorProduct(self.prologue, inputs, weights, self.epilogue, sides, self.out.tensor)

"""The graph: a list of nodes in the order in which they run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeAlias

from tilewright.graph.views import Buffer, View
from tilewright.ops.attention import Attention, AttentionGradients, Visibility
from tilewright.ops.coding import Coding
from tilewright.ops.contraction import Epilogue
from tilewright.ops.conv import Conv, Window
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.quantized import coded_tensor
from tilewright.ops.sweep import Sweep, SweepGroup
from tilewright.ops.tensor import Tensor
from tilewright.ops.vector_product import VectorProduct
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
    def of(node: Node) -> MultiMap:
        if isinstance(node, MultiMap):
            return node
        assert isinstance(node, Map)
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
class AttentionNode:
    """Over (batch, heads, length, width). `mask` has the shape of the scores.

    The diagonal starts at key 0, unless there are `lengths`: then it ends at each sequence's last key.
    """

    name: str
    q: View
    k: View
    v: View
    out: View
    mask: View | None
    scale: float
    is_causal: bool = False
    lengths: View | None = None
    left: int | None = None
    softcap: float | None = None
    bounds: View | None = None
    logsumexp: View | None = None  # which the gradients need

    operator: ClassVar[str] = "attention"

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.q, self.k, self.v, *filter(None, (self.mask, self.lengths, self.bounds)))

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out, self.logsumexp) if self.logsumexp else (self.out,)

    def remapped(self, remap: Remap) -> Self:
        views: dict[str, Any] = {name: remap(view) for name, view in vars(self).items() if isinstance(view, View)}
        return replace(self, **views)

    @property
    def arguments(self) -> tuple[View, ...]:
        return (*self.reads[:3], *self.writes, *self.reads[3:])

    @property
    def problem(self) -> Attention:
        mask, lengths, bounds = (view.tensor if view else None for view in (self.mask, self.lengths, self.bounds))
        right, top_left = 0 if self.is_causal else None, self.is_causal and not lengths
        seen = Visibility(self.left, right, top_left, mask, lengths, bounds=bounds)
        q, k, v, out = (view.tensor for view in (self.q, self.k, self.v, self.out))
        return Attention(
            q, k, v, out, self.scale, self.softcap, seen, self.logsumexp.tensor if self.logsumexp else None
        )


@dataclass(frozen=True, eq=False)
class AttentionGradientsNode:
    """It reads all that `forward` read and wrote."""

    name: str
    forward: AttentionNode
    d_out: View
    writes: tuple[View, ...]  # the gradients of q, k and v

    operator: ClassVar[str] = "the gradients of attention"

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.forward.arguments, self.d_out)

    def remapped(self, remap: Remap) -> Self:
        writes = tuple(map(remap, self.writes))
        return replace(self, forward=self.forward.remapped(remap), d_out=remap(self.d_out), writes=writes)

    @property
    def arguments(self) -> tuple[View, ...]:
        given = self.forward.arguments
        return (*given[:5], self.d_out, *self.writes, *given[5:])

    @property
    def problem(self) -> AttentionGradients:
        return AttentionGradients(self.forward.problem, *(view.tensor for view in (self.d_out, *self.writes)))


@dataclass(frozen=True, eq=False)
class ExpertsNode:
    """The rows of `a` up to each of the `offsets` meet one matrix of `b`, which is (experts, n, k).

    With a `coding`, `b` is instead the bytes of all the experts' packed codes.
    """

    name: str
    a: View
    b: View
    offsets: View
    out: View
    coding: Coding | None = None

    operator: ClassVar[str] = "a product among experts"

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.a, self.b, self.offsets)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def remapped(self, remap: Remap) -> Self:
        return replace(self, a=remap(self.a), b=remap(self.b), offsets=remap(self.offsets), out=remap(self.out))

    @property
    def arguments(self) -> tuple[View, ...]:
        return (self.a, self.b, self.out, self.offsets)

    @property
    def problem(self) -> ExtendedMatmul:
        (experts,), b = self.offsets.shape, self.b.tensor
        if self.coding:
            b = coded_tensor(self.coding, self.out.shape[1], self.a.shape[1], self.a.dtype)
            b = b.with_axes([(experts, 1), *b.axes])
        a, out = (view.tensor.with_axes([(1, 0), (experts, 0), *view.axes]) for view in (self.a, self.out))
        return ExtendedMatmul(Matmul(a, b.with_axes([(1, 0), *b.axes]), out), offsets=self.offsets.tensor)


@dataclass(frozen=True, eq=False)
class BlockScaledNode:
    """a · bᵀ of 8-bit matrices, with scales as in `ExtendedMatmul`."""

    name: str
    a: View
    b: View
    a_scale: View
    b_scale: View
    out: View

    operator: ClassVar[str] = "a product that is scaled in blocks"

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.a, self.b, self.a_scale, self.b_scale)

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def remapped(self, remap: Remap) -> Self:
        return type(self)(self.name, *map(remap, (*self.reads, self.out)))

    @property
    def arguments(self) -> tuple[View, ...]:
        return (self.a, self.b, self.out, self.a_scale, self.b_scale)

    @property
    def problem(self) -> ExtendedMatmul:
        a, b, out, *scales = (view.unsqueeze(0, 1).tensor for view in self.arguments)
        return ExtendedMatmul(Matmul(a, b, out), *scales)


@dataclass(frozen=True, eq=False)
class GatedNode:
    """The result of `gate` is the last operand of `up`, and has no memory."""

    name: str
    gate: ContractionNode
    up: ContractionNode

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


@dataclass(frozen=True, eq=False)
class Foreign:
    """An operator that is left to the front end's library, which also allocates what it writes.

    `call` takes the numbers of a call and that library's arrays for `reads`, and returns those for `writes`.
    """

    name: str
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    operator: str
    call: Callable[..., Sequence[Any]]
    is_plain: bool  # it reads any pitch, and can be captured in a CUDA graph
    in_place: Callable[..., Sequence[Any]] | None = None  # if it changes a copy of its first operand: that operand

    def remapped(self, remap: Remap) -> Self:
        return replace(self, reads=tuple(map(remap, self.reads)))


KernelNode: TypeAlias = (
    Map
    | MultiMap
    | MapGroup
    | ContractionNode
    | AttentionNode
    | AttentionGradientsNode
    | ExpertsNode
    | BlockScaledNode
    | GatedNode
    | VectorProductNode
)
Node: TypeAlias = KernelNode | ScatterNode | Foreign


@dataclass(frozen=True)
class Graph:
    """Only a concatenation's buffer has several writers. The caller lays out `inputs` and `outputs`.

    `updates` names the outputs that are new values of inputs, and those inputs.
    """

    inputs: Mapping[str, View]
    outputs: Mapping[str, View]
    nodes: Sequence[Node]
    updates: Mapping[str, str] = field(default_factory=dict)

    @property
    def fixed(self) -> set[Buffer]:
        """The buffers whose layout is not ours to change."""
        foreign = (view for node in self.nodes if isinstance(node, Foreign) for view in node.writes)
        return {view.buffer for view in (*self.inputs.values(), *self.outputs.values(), *foreign)} | set(self.faults)

    @property
    def faults(self) -> list[Buffer]:
        return [view.buffer for node in self.nodes for view in node.writes if view.buffer.fault]

    def writers(self) -> dict[Buffer, list[Node]]:
        writers: dict[Buffer, list[Node]] = {}
        for node in self.nodes:
            for view in node.writes:
                writers.setdefault(view.buffer, []).append(node)
        return writers

    def users(self) -> dict[Buffer, list[int]]:
        """The positions of the nodes that write or read each buffer, in order."""
        users = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for buffer in dict.fromkeys(view.buffer for view in (*node.reads, *node.writes)):
                users[buffer].append(position)
        return users


def relocated(node: Node, old: View, new: View) -> Node | None:
    """`node`, once what lay in `old` lies in `new`. None if one of its views could not follow."""
    moves = {view: view.through(old, new) for view in (*node.reads, *node.writes) if view.buffer is old.buffer}
    if isinstance(node, Foreign) and not node.is_plain:
        return None
    return None if None in moves.values() else node.remapped(lambda view: moves.get(view) or view)

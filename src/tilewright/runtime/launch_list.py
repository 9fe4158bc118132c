"""A graph as data to run: the kernel of each launch, and where its arguments lie. Any number in it may be open."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.graph.checks import Check
from tilewright.graph.nodes import (
    AttentionGradientsNode,
    BlockScaledNode,
    ContractionNode,
    ExpertsNode,
    Foreign,
    GatedNode,
    KernelNode,
    Layer,
    MapGroup,
    ScatterNode,
    VectorProductNode,
)
from tilewright.graph.program import GraphLayout, weights_of
from tilewright.graph.quantization import coded_as
from tilewright.graph.views import Buffer, View
from tilewright.runtime.variants import Variant
from tilewright.sizes import Numbers, Trace

Place = tuple[int, int]  # the slot of a block, and the bytes past its address


class Call(NamedTuple):
    """`action` numbers one of the distinct ops, unless it is foreign.

    A foreign node's results go into the slots `results`. The slots `spent` are needed no more after this call.
    """

    name: str
    action: int | Foreign
    places: tuple[Place, ...]
    results: tuple[int, ...] = ()
    spent: Sequence[int] = ()


class Stored(NamedTuple):
    """A constant buffer whole or, with `groups`, a view of it prepacked."""

    view: View
    groups: int = 0


class Fault(NamedTuple):
    name: str
    check: Check


@dataclass(frozen=True)
class LaunchList:
    """The slots are the graph's inputs, its results, the arena, the workspace, the `faults` and the `blocks`.

    A block that is None is allocated by a foreign node.
    """

    calls: Sequence[Call]
    ops: int
    faults: Sequence[Fault]
    blocks: Sequence[Stored | None]
    arena_bytes: int


def results_of(layout: GraphLayout) -> list[Buffer]:
    return list(dict.fromkeys(view.buffer for view in layout.graph.outputs.values()))


def _kind(node: KernelNode) -> tuple[object, ...]:
    """Equal for nodes that are the same op."""
    if isinstance(node, GatedNode):
        return _kind(node.gate), _kind(node.up)
    if isinstance(node, BlockScaledNode):
        return _kind(node.product), *((name, view.tensor) for name, view in node.scales.items())
    if isinstance(node, AttentionGradientsNode):
        return _kind(node.forward), *(view.tensor for view in node.arguments)
    if isinstance(node, MapGroup):
        return tuple(map(_kind, node.parts))
    _, *fields = vars(node.remapped(lambda view: view.tensor)).values()  # type: ignore[arg-type, return-value]
    weights = weights_of(node)
    coded = weights and coded_as(weights)
    return *fields, weights is None, coded and coded.coding


class Lowering:
    """The launch list of a layout, and a node for each of its distinct ops."""

    def __init__(self, layout: GraphLayout) -> None:
        self.layout, graph = layout, layout.graph
        given, faults = [*(view.buffer for view in graph.inputs.values()), *results_of(layout)], graph.faults
        self._workspace = (len(given) + 1, 0)
        self._places: dict[Buffer, Place] = {buffer: (slot, 0) for slot, buffer in enumerate(given)}
        self._places |= {buffer: (len(given), offset) for buffer, offset in layout.arena.offsets.items()}
        self._places |= {buffer: (slot, 0) for slot, buffer in enumerate(faults, len(given) + 2)}
        self._first_block = len(given) + 2 + len(faults)
        self._blocks: list[Stored | None] = []
        self._kinds: dict[tuple[object, ...], int] = {}
        self.nodes: list[KernelNode] = []

        users, spent, calls = graph.users(), defaultdict[int, list[int]](list), []
        for position, node in enumerate(graph.nodes):
            assert not isinstance(node, ScatterNode)
            if not isinstance(node, Foreign):
                calls.append(Call(node.name, self._op(node), self._arguments(node), (), spent[position]))
                continue
            results = tuple(self._start(view.buffer)[0] for view in node.writes)
            for view, slot in zip(node.writes, results, strict=True):
                if slot >= self._first_block:
                    spent[users[view.buffer][-1]].append(slot)
            places = tuple(self._start(view.buffer) for view in node.reads)
            calls.append(Call(node.name, node, places, results, spent[position]))
        checks = [Fault(buffer.name, buffer.fault) for buffer in faults if buffer.fault]
        self.launches = LaunchList(calls, len(self.nodes), checks, self._blocks, layout.arena.nbytes)

    def _op(self, node: KernelNode) -> int:
        if (number := self._kinds.setdefault(_kind(node), len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
        return number

    def _keep(self, block: Stored | None) -> Place:
        self._blocks.append(block)
        return self._first_block + len(self._blocks) - 1, 0

    def _start(self, buffer: Buffer) -> Place:
        if buffer not in self._places:
            self._places[buffer] = self._keep(Stored(View(buffer, (), ())) if buffer.constant else None)
        return self._places[buffer]

    def _place(self, view: View) -> Place:
        slot, offset = self._start(view.buffer)
        return slot, offset + view.offset * view.dtype.itemsize

    def _arguments(self, node: KernelNode) -> tuple[Place, ...]:
        if isinstance(node, GatedNode):
            gate, up = node.gate, node.up
            of_up = self._place(up.a), self._weights(up), *map(self._place, (up.out, *up.operands[:-1]))
            rest = (*gate.operands, gate.offsets) if isinstance(gate, ExpertsNode) else gate.operands
            return *of_up, self._weights(gate), *map(self._place, rest), self._workspace
        if isinstance(node, BlockScaledNode):
            return *self._arguments(node.product)[:-1], *map(self._place, node.scales.values()), self._workspace
        if isinstance(node, VectorProductNode):
            weights = (self._keep(Stored(each, 1)) for each in node.weights)
            return *map(self._place, (*node.inputs, *node.sides, node.out)), *weights, self._workspace
        if isinstance(node, ContractionNode):
            a, _, *others = node.arguments
            return self._place(a), self._weights(node), *map(self._place, others), self._workspace
        return *map(self._place, node.arguments), self._workspace

    def _weights(self, node: Layer) -> Place:
        if isinstance(node, ContractionNode) and (weights := weights_of(node)):
            return self._keep(Stored(weights, node.groups))
        return self._place(node.b)

    def variant(self, op: int, trace: Trace) -> Variant:
        return Variant.of(self.layout.schedule(self.nodes[op], trace))

    def has_narrow_buckets(self, op: int, numbers: Numbers) -> bool:
        return self.layout.has_narrow_buckets(self.nodes[op], numbers)

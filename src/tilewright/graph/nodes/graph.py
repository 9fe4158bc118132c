"""The graph: a list of nodes in the order in which they run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from tilewright.graph.nodes.attention import AttentionGradientsNode, AttentionNode
from tilewright.graph.nodes.maps import Map, MapGroup, MultiMap, Remap, ScatterNode
from tilewright.graph.nodes.products import BlockScaledNode, ContractionNode, ExpertsNode, GatedNode, VectorProductNode
from tilewright.graph.views import Buffer, View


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

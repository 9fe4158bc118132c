"""Which nodes of a finished graph must keep their order. By then, an input may be written, and more than once."""

from collections.abc import Sequence
from functools import cache

from tilewright.graph.nodes import Foreign, Graph, MultiMap, Node
from tilewright.graph.views import Buffer


def _touched(node: Node) -> tuple[frozenset[Buffer], frozenset[Buffer]]:
    """What it reads, and what it writes. A foreign node with no results works in place."""
    written = node.reads if isinstance(node, Foreign) and not node.writes else node.writes
    return frozenset(view.buffer for view in node.reads), frozenset(view.buffer for view in written)


class Ordering:
    def __init__(self, graph: Graph) -> None:
        self.touched = cache(_touched)
        scatters = (node for node in graph.nodes if isinstance(node, MultiMap) and node.scatters)
        # The writers of any other buffer each have a part of their own.
        self._rewritten = {view.buffer for view in (*graph.inputs.values(), *(v for n in scatters for v in n.writes))}

    def overwrites(self, first: Node, second: Node) -> bool:
        """Whether the second may write what the first reads or writes."""
        (reads, writes), (_, later) = self.touched(first), self.touched(second)
        return not (reads.isdisjoint(later) and self._rewritten.isdisjoint(writes & later))

    def binds(self, first: Node, second: Node) -> bool:
        """Foreign nodes keep their order, since they may draw random numbers."""
        if isinstance(first, Foreign) and isinstance(second, Foreign):
            return True
        return not self.touched(first)[1].isdisjoint(self.touched(second)[0]) or self.overwrites(first, second)

    def parted(self, first: Node, between: Sequence[Node], last: Node) -> tuple[list[Node], list[Node]] | None:
        """Those `between` that go before two nodes, and those that go after, if the two are to be neighbours."""
        before, after = list[Node](), list[Node]()
        for node in between:
            is_bound = any(self.binds(earlier, node) for earlier in (first, *reversed(after)))
            if is_bound and self.binds(node, last):
                return None
            (after if is_bound else before).append(node)
        return before, after

"""The passes, in order. None of them knows a back end."""

from tilewright.graph.fusion import fuse
from tilewright.graph.nodes import Graph
from tilewright.graph.rounding import with_narrowings, without_idle_narrowings
from tilewright.graph.weights import fold_scales, merge_products


def optimise(graph: Graph) -> Graph:
    """What pays on every machine. Row padding and the arena come after, as they depend on the machine."""
    return merge_products(fold_scales(without_idle_narrowings(fuse(with_narrowings(graph)))))

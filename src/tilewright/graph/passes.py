"""The passes, in order. None of them knows a back end."""

from tilewright.graph.fusion import fuse
from tilewright.graph.nodes import Graph
from tilewright.graph.weights import fold_scales, merge_products


def optimise(graph: Graph) -> Graph:
    """What pays on every machine. Row padding and the arena come after, as they depend on the machine."""
    return merge_products(fold_scales(fuse(graph)))

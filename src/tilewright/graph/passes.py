"""The passes, in order. None of them knows a back end."""

from tilewright.graph.fusion import fuse, fuse_sweeps
from tilewright.graph.halves import join_halves
from tilewright.graph.nodes import Graph
from tilewright.graph.rounding import with_narrowings, without_idle_narrowings
from tilewright.graph.weights import fold_scales, merge_products


def optimise(graph: Graph, has_any_strides: bool = False) -> Graph:
    """What pays on every machine, and more where maps take any strides at full speed.

    Row padding and the arena come after, as they depend on the machine.
    """
    graph = fuse(with_narrowings(graph))
    if has_any_strides and len((joined := join_halves(graph)).nodes) < len(graph.nodes):
        graph = fuse_sweeps(joined)
    return merge_products(fold_scales(without_idle_narrowings(graph)))

"""The passes, in order. None of them knows a back end."""

from tilewright.graph.duplicates import drop_duplicates
from tilewright.graph.fusion import fuse, fuse_gathers, fuse_sweeps, is_cheap, is_widening, recompute
from tilewright.graph.halves import join_halves
from tilewright.graph.layouts import transpose_tables
from tilewright.graph.nodes import Graph
from tilewright.graph.rounding import with_narrowings, without_idle_narrowings
from tilewright.graph.weights import fold_scales, merge_products


def optimise(graph: Graph, has_any_strides: bool = False) -> Graph:
    """What pays on every machine, and more where maps take any strides at full speed.

    Row padding and the arena come after, as they depend on the machine.
    """
    graph = with_narrowings(graph)
    if not has_any_strides:
        return merge_products(fold_scales(without_idle_narrowings(fuse(graph))))
    fused = fuse(recompute(graph, is_widening))
    graph = recompute(fuse_gathers(join_halves(fused)), is_cheap)
    graph = fuse_sweeps(graph) if len(graph.nodes) < len(fused.nodes) else graph
    graph = drop_duplicates(transpose_tables(without_idle_narrowings(graph)))
    return merge_products(fold_scales(graph))

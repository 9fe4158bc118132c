"""A small table that a map reads many times across its rows, such as rotary angles, is first laid out along them."""

from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Map, Node
from tilewright.graph.views import View, memory_order
from tilewright.sizes import example

_FEWEST_READS = 4  # of each element
_SMALLEST_MAP = 1 << 18  # elements: for fewer, the copy's launch would cost more than it saves


def _with_dense_tables(node: Map) -> list[Node]:
    g, order = Builder(), memory_order(node.out.strides)
    g.name, fastest = node.name, [axis for axis in order if node.out.strides[axis]][-1]

    def laid_out(view: View) -> View:
        table = view.with_axes(view.tensor.unbroadcast.axes)
        is_across = view.rank == node.out.rank and abs(example(view.strides[fastest])) > 1
        if not is_across or example(table.size) * _FEWEST_READS > example(view.size):
            return view
        return g.copy(table, order).broadcast(view.shape)

    operands = tuple(map(laid_out, node.operands))
    return [*g.nodes, replace(node, operands=operands)]


def transpose_tables(graph: Graph) -> Graph:
    def is_large_map(node: Node) -> bool:
        return isinstance(node, Map) and not node.out.repeats and example(node.out.size) >= _SMALLEST_MAP

    work = (
        _with_dense_tables(node) if isinstance(node, Map) and is_large_map(node) else [node] for node in graph.nodes
    )
    return replace(graph, nodes=[node for nodes in work for node in nodes])

"""The bounds of a mask that several layers share, as maps that run once."""

from collections import Counter
from dataclasses import replace
from itertools import product
from math import inf

from tilewright.dtypes import DType
from tilewright.graph.builder import Builder
from tilewright.graph.fusion import fuse_sweeps
from tilewright.graph.nodes import AttentionNode, Graph, Node
from tilewright.graph.operators import counting, take
from tilewright.graph.views import View
from tilewright.hardware.machine import Machine
from tilewright.kernels.masks import BOUNDED_ROWS, HALF, SHORT, count_halves
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import Expr
from tilewright.scalar.functions import equal, less, logical_not, select
from tilewright.sizes import is_open


def _bounds_of(g: Builder, mask: View) -> View:
    """See `Visibility.bounds`."""
    distinct, (batch, heads, queries, keys) = mask.with_axes(mask.tensor.unbroadcast.axes), mask.shape
    halves = count_halves(keys)

    def position(half: int, shift: int, fill: int) -> View:
        def if_seen(entry: Expr, key: Expr, fill: Expr) -> Expr:
            found = select(entry if mask.dtype is DType.bool else logical_not(equal(entry, -inf)), key + shift, fill)
            return select(less(HALF - 1, key) if half else less(key, HALF), found, fill) if halves > 1 else found

        return g.map(if_seen, distinct, counting(keys), fill, dtype=DType.i64)

    tiles, ends = ceil_div(queries, BOUNDED_ROWS) if mask.strides[2] else 1, []
    for half, (op, shift, fill) in product(range(halves), [("row_min", 0, keys), ("row_max", 1, 0)]):
        end = g.reduce(op, position(half, shift, fill), [3])
        if mask.strides[2]:  # the last tile's spare rows repeat the last row
            rows = g.reshape(counting(tiles * BOUNDED_ROWS), (tiles, BOUNDED_ROWS))
            end = g.reduce(op, take(g, end.select(3, 0), 2, [rows]), [3])
        ends.append(end)
    return g.concat(ends, 3).broadcast((batch, heads, tiles, len(ends)))


def share_mask_bounds(graph: Graph, machine: Machine) -> Graph:
    """An attention finds which keys its mask hides altogether. Layers that have one mask do that once."""
    masks = Counter(node.mask for node in graph.nodes if isinstance(node, AttentionNode))
    known, work = dict[View, View](), list[Node]()
    for node in graph.nodes:
        if isinstance(node, AttentionNode) and (mask := node.mask) and masks[mask] > 1:
            is_decoding = machine.kind == "cuda" and mask.shape[2] == 1  # whose kernel looks as it goes
            is_long = not is_open(mask.shape[3]) and mask.shape[3] > SHORT  # whose kernel reads runs instead
            if mask not in known and mask.strides[3] and not (mask.strides[1] or is_decoding or is_long):
                g = Builder()
                g.name = f"{mask.buffer.name}: bounds"
                known[mask] = _bounds_of(g, mask)
                work += fuse_sweeps(g.graph({"bounds": known[mask]})).nodes
            node = replace(node, bounds=known.get(mask))
        work.append(node)
    return replace(graph, nodes=work)

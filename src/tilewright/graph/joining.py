"""Several results from one pass: maps and reduces that walk over the same tensor become one `MultiMap`.

That puts a norm beside its statistics, a residual sum beside its norm, and a gradient beside its sums. A value that
passes from one to another is rounded as its tensor would round it, so joining changes no result.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import TypeGuard

from tilewright.dtypes import DType
from tilewright.graph.nodes import Graph, Map, MultiMap, Node
from tilewright.graph.ordering import Ordering
from tilewright.graph.rounding import narrowed
from tilewright.graph.views import View, memory_order
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import nodes, renumber, substitute, tensor

_REACH = 40  # nodes
_MOST_OPERANDS, _MOST_RESULTS, _MOST_TERMS = 12, 8, 96


def _is_joinable(node: Node) -> TypeGuard[Map | MultiMap]:
    return isinstance(node, Map | MultiMap) and not node.writes[0].buffer.fault


def _has_f64(node: MultiMap) -> bool:
    return any(view.dtype is DType.f64 for view in node.arguments)


def _links(host: MultiMap, guest: MultiMap) -> Iterator[tuple[View, View]]:
    """Views of the same elements, of which the guest has one for each index. So has the host, or one for each row."""
    for own in host.arguments:
        for other in guest.arguments:
            if own.buffer is other.buffer and (own.rank, other.rank) == (len(host.shape), len(guest.shape)):
                fits = not own.repeats or (own.repeats == host.row_axes and not guest.row_axes)
                if fits and other.has_distinct_elements and own.without(own.repeats).is_rearrangement_of(other):
                    yield own, other


def _moved(guest: MultiMap, host: MultiMap, own: View, other: View) -> MultiMap | None:
    """The guest over the host's indices."""
    row_axes = host.row_axes
    if guest.row_axes:
        kept = [1 if axis in guest.row_axes else extent for axis, extent in enumerate(guest.shape)]
        row_numbers = View.allocate("", Tensor.dense(DType.u8, kept, memory_order(other.strides)))
        if not (rows := own.through(other, row_numbers.broadcast(guest.shape))) or row_axes not in ((), rows.repeats):
            return None
        row_axes = rows.repeats
        if prod(host.shape[axis] for axis in row_axes) != prod(guest.shape[axis] for axis in guest.row_axes):
            return None
    places = {view: place for view in guest.arguments if (place := own.through(other, view))}
    if len(places) < len(set(guest.arguments)):
        return None
    return replace(guest.remapped(places.__getitem__), shape=host.shape, row_axes=row_axes)


def _fastest_axis(view: View) -> int | None:
    return min((axis for axis in range(view.rank) if view.strides[axis]), key=view.strides.__getitem__, default=None)


def _chained(first: MultiMap, second: MultiMap) -> MultiMap | None:
    """Both are over the same indices. The second may read of the first only what that has just computed."""
    operands, values, has_f64 = list(first.operands), {}, _has_f64(first)
    updated = {view.buffer for view in first.outs} & {view.buffer for view in first.operands}
    for slot, view in enumerate(second.operands):
        if view.buffer in updated:  # one thread could store its new value while another has yet to load the old
            return None
        if view in first.outs and (result := first.results[first.outs.index(view)]).op != "scatter":
            values[tensor(slot)] = result if view.dtype is DType.f32 and not has_f64 else narrowed(result, view.dtype)
        elif any(view.buffer is out.buffer for out in first.outs):
            return None
        elif view not in operands:
            operands.append(view)
    # Until they are replaced, those that are passed on take numbers past the end.
    slots = tuple(
        len(operands) + slot if tensor(slot) in values else operands.index(view)
        for slot, view in enumerate(second.operands)
    )
    passed = {tensor(slots[leaf.index]): value for leaf, value in values.items()}
    results = (*first.results, *(substitute(renumber(result, slots), passed) for result in second.results))
    outs, terms = (*first.outs, *second.outs), {term for result in results for term in nodes(result)}
    if len(operands) > _MOST_OPERANDS or len(outs) > _MOST_RESULTS or len(terms) > _MOST_TERMS:
        return None
    if len({_fastest_axis(out) for out in outs if not out.repeats}) > 1:  # vectors would suit only one of them
        return None
    return MultiMap(second.name, first.shape, results, outs, tuple(operands), first.row_axes or second.row_axes)


def _joined(first: MultiMap, second: MultiMap) -> MultiMap | None:
    if _has_f64(first) != _has_f64(second):
        return None
    follows = first.row_axes and not second.row_axes and set(first.outs) & set(second.operands)
    if follows and first.shape == second.shape:  # last, as it leaves guards on open sizes
        return _chained(first, second)
    for link in _links(first, second):
        if moved := _moved(second, first, *link):
            return _chained(first, moved)
    for link in _links(second, first):
        if moved := _moved(first, second, *link):
            return _chained(moved, second)
    return None


def _with(done: list[Node], node: Node, order: Ordering) -> None:
    """Appends it, or joins it to an earlier one."""
    if not _is_joinable(node):
        done.append(node)
        return
    buffers = frozenset().union(*order.touched(node))
    for position in reversed(range(max(len(done) - _REACH, 0), len(done))):
        earlier = done[position]
        if not _is_joinable(earlier) or all(map(buffers.isdisjoint, order.touched(earlier))):
            continue
        if order.overwrites(earlier, node) or not (parts := order.parted(earlier, done[position + 1 :], node)):
            continue
        if joined := _joined(MultiMap.of(earlier), MultiMap.of(node)):
            done[position:], after = parts
            _with(done, joined, order)
            done += after
            return
    done.append(node)


def join_maps(graph: Graph) -> Graph:
    order, done = Ordering(graph), list[Node]()
    for node in graph.nodes:
        _with(done, node, order)
    needed = graph.fixed | {view.buffer for node in done for view in node.reads}

    def without_unread(node: MultiMap) -> MultiMap:
        kept = [pair for pair in zip(node.results, node.outs, strict=True) if pair[1].buffer in needed]
        results, outs = zip(*kept, strict=True) if kept else (node.results, node.outs)
        lighter = replace(node, results=results, outs=outs)
        return lighter if _has_f64(lighter) == _has_f64(node) else node  # only a tensor makes it compute in f64

    return replace(graph, nodes=[without_unread(node) if isinstance(node, MultiMap) else node for node in done])

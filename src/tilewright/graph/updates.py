"""Updates in place, as of a cache's next slot.

The graph is functional: an input's new value is another buffer, most of it copied from the old one, perhaps by way
of several versions. This pass lays them all over the input, so that those copies have nothing to do. It comes after
every pass that moves a node, for an input is then no longer written just once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Foreign, Graph, Map, MultiMap, Node, ScatterNode
from tilewright.graph.views import Buffer, View
from tilewright.scalar.expr import apply, tensor


class _Home(NamedTuple):
    """All of a version, and where that lies in the input."""

    whole: View
    place: View


def _carry(node: Node) -> tuple[View, View] | None:
    """From where and to where it copies elements unchanged, if it does."""
    if isinstance(node, Map) and node.expr == tensor(0) and node.operands[0].dtype is node.out.dtype:
        return node.operands[0], node.out
    if isinstance(node, ScatterNode) or (isinstance(node, Foreign) and node.in_place):
        return node.reads[0], node.writes[0]
    return None


def _homes(graph: Graph, old: View, new: View) -> dict[Buffer, _Home]:
    """Of the buffers through which elements are carried from `old` to `new`."""
    carries = [carry for node in graph.nodes if (carry := _carry(node))]
    descendants, outputs = {old.buffer}, {view.buffer for view in graph.outputs.values()}
    for source, target in carries:
        if source.buffer in descendants and target.buffer not in outputs:
            descendants.add(target.buffer)
    homes = {old.buffer: _Home(old, old), new.buffer: _Home(new, old)}
    for source, target in reversed(carries):
        if source.buffer in descendants and source.buffer not in homes and (home := homes.get(target.buffer)):
            if source[1:] == target[1:] and source.buffer.size == target.buffer.size:
                homes[source.buffer] = _Home(home.whole._replace(buffer=source.buffer), home.place)
            elif source.size == source.buffer.size and not source.repeats and (place := target.through(*home)):
                homes[source.buffer] = _Home(source, place)
    return homes


def _moved(node: Node, places: Mapping[View, View]) -> list[Node] | None:
    """What does its work once its views lie at their `places`. None if it cannot follow them."""
    moved = node.remapped(lambda view: places.get(view, view))
    stays = (carry := _carry(node)) and carry[1] in places and places.get(carry[0]) == places[carry[1]]
    if not isinstance(moved, Foreign):
        return [] if stays and isinstance(moved, Map) else [moved]
    if stays and moved.in_place:
        return [replace(moved, operator=f"{moved.operator}, in place", call=moved.in_place, in_place=None, writes=())]
    keeps_strides = all(own.strides == other.strides for own, other in zip(node.reads, moved.reads, strict=True))
    return [moved] if (moved.is_plain or keeps_strides) and not any(view in places for view in node.writes) else None


def _is_in_place(node: Node) -> bool:
    return node.base == node.out if isinstance(node, ScatterNode) else not node.writes


def _staged(node: Map) -> list[Node]:
    """Through a buffer of its own, for a kernel may not write what it reads."""
    g = Builder()
    g.name, target = node.name, node.out.without(node.out.repeats)
    staging = g.new(node.out.dtype, [1 if axis in node.out.repeats else n for axis, n in enumerate(node.out.shape)])
    g.copy_into(target, staging.without(node.out.repeats))
    return [replace(node, out=staging.broadcast(node.out.shape)), *g.nodes]


def _spans(part: View, whole: View) -> Iterator[tuple[int, int]]:
    """Along each axis of `whole`, bounds on the indices that `part` touches."""
    for axis, extent in enumerate(whole.shape):
        index = View(whole.buffer, (), ()).with_axes([(n, int(each == axis)) for each, n in enumerate(whole.shape)])
        if extent > 1 and (own := part.through(whole, index)):
            reaches = [(n - 1) * stride for n, stride in own.axes]
            yield own.offset + sum(min(each, 0) for each in reaches), own.offset + sum(max(each, 0) for each in reaches)
        else:
            yield 0, extent - 1


class _History:
    """The writes to an input so far, each on behalf of one version."""

    def __init__(self, old: View) -> None:
        self._spans = cache(lambda part: list(_spans(part, old)))
        self._writes: list[tuple[Buffer, View]] = []
        self._births = {old.buffer: 0}  # how many writes came before each version's first

    def may_overlap(self, x: View, y: View) -> bool:
        pairs = zip(self._spans(x), self._spans(y), strict=True)
        return all(low <= top and bottom <= high for (low, high), (bottom, top) in pairs)

    def begin(self, version: Buffer) -> None:
        self._births.setdefault(version, len(self._writes))

    def write(self, version: Buffer, place: View) -> None:
        self._writes.append((version, place))

    def is_intact(self, version: Buffer, place: View) -> bool:
        since = self._writes[self._births[version] :]
        return not any(other is not version and self.may_overlap(place, written) for other, written in since)


def _updated(graph: Graph, old: View, new: View) -> Sequence[Node] | None:
    """The nodes that write `new` over `old`. None if that would save nothing, or clobber what is still to be read."""
    homes, history, nodes, saves = _homes(graph, old, new), _History(old), list[Node](), False
    for node in graph.nodes:
        reads, writes = ([view for view in views if view.buffer in homes] for views in (node.reads, node.writes))
        if not (reads or writes):
            nodes.append(node)
            continue
        places = {view: place for view in (*reads, *writes) if (place := view.through(*homes[view.buffer]))}
        if len(places) < len({*reads, *writes}) or (moved := _moved(node, places)) is None:
            return None
        if not all(history.is_intact(view.buffer, places[view]) for view in reads):
            return None
        saves |= bool(writes) and (not moved or _is_in_place(moved[0]))
        for view in writes:
            history.begin(view.buffer)
            if moved:
                history.write(view.buffer, places[view])
                others = reads[1:] if _is_in_place(moved[0]) else reads
                if any(history.may_overlap(places[read], places[view]) for read in others):
                    if not isinstance(moved[0], Map):
                        return None
                    moved = _staged(moved[0])
        nodes += moved
    return nodes if saves and history.is_intact(new.buffer, old) else None


def _overwritten(graph: Graph, old: View, new: View) -> Sequence[Node]:
    """All of it, as soon as both are done with. A last reader that takes each element just there writes it itself."""
    users, nodes = graph.users(), list(graph.nodes)
    last = max([*users[old.buffer], *users[new.buffer]])
    if users[new.buffer] == [last] and isinstance(node := nodes[last], Map) and not node.row_axes:
        place = node.out.through(new, old)
        if place and all(view == place for view in node.operands if view.buffer is old.buffer):
            return [*nodes[:last], replace(node, out=place), *nodes[last + 1 :]]
    return [*nodes[: last + 1], Map(new.buffer.name, old, tensor(0), (new,)), *nodes[last + 1 :]]


def _as_maps(node: ScatterNode) -> list[Node]:
    shape, (name, out, axis) = node.source.shape, (node.name, node.out, node.axis)
    axes = [(extent, 0 if each == axis else out.strides[each]) for each, extent in enumerate(shape)]
    table, result = out.with_axes([*axes, out.axes[axis]]), apply("scatter", tensor(0), tensor(1))
    scatter = MultiMap(name, shape, (result,), (table,), (node.source, node.index))
    return [scatter] if _is_in_place(node) else [Map(name, out, tensor(0), (node.base,)), scatter]


def update_in_place(graph: Graph) -> Graph:
    """The outputs that are then written over their inputs are no longer listed, and scatters are maps."""
    for output, name in graph.updates.items():
        old, new = graph.inputs[name], graph.outputs[output]
        rest = replace(graph, outputs={other: view for other, view in graph.outputs.items() if other != output})
        if all(view.buffer is not new.buffer for view in rest.outputs.values()) and old.has_distinct_elements:
            nodes = _updated(rest, old, new)
            graph = replace(rest, nodes=_overwritten(rest, old, new) if nodes is None else nodes)
    work = (_as_maps(node) if isinstance(node, ScatterNode) else [node] for node in graph.nodes)
    return replace(graph, nodes=[node for nodes in work for node in nodes], updates={})

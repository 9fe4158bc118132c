"""Horizontal fusion: maps and reduces that do not depend on each other share a launch, whatever their shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from tilewright.graph.nodes import Graph, Map, MapGroup, MultiMap, Node
from tilewright.graph.ordering import Ordering
from tilewright.sizes import example

_REACH = 16  # nodes
_SMALL = 1 << 20  # elements: so few take about as long as their launch
_MOST_PARTS, _MOST_WORDS = 8, 320  # a GPU's kernel takes 4 kB of parameters


def _parts(node: Node) -> tuple[MultiMap, ...]:
    if isinstance(node, MapGroup):
        return node.parts
    return (MultiMap.of(node),) if isinstance(node, Map | MultiMap) else ()


def _size(part: MultiMap) -> int:
    return example(prod(part.shape))


def _fit_together(parts: Sequence[MultiMap]) -> bool:
    """All take the registers and threads of the greediest, which is a reduce, so a large part is beside no reduce."""
    words = sum((view.rank + 3) for part in parts for view in part.arguments)
    crowded = (_size(x) > _SMALL and y.row_axes for x in parts for y in parts if x is not y)
    return len(parts) <= _MOST_PARTS and words <= _MOST_WORDS and not any(crowded)


def _gathered(work: Sequence[Node], binds: Callable[[Node, Node], bool]) -> list[Node]:
    """Each moves up to the nearest launch that can take it. A large one stays near, where the caches serve it."""
    done: list[Node] = []
    for node in work:
        own = _parts(node)
        reach = 0 if not own else _REACH if max(map(_size, own)) <= _SMALL else 1
        for position in reversed(range(max(len(done) - reach, 0), len(done))):
            if binds(done[position], node):
                done.append(node)
                break
            if (others := _parts(done[position])) and _fit_together(parts := (*others, *own)):
                parts = tuple(sorted(parts, key=_size, reverse=True))
                done[position] = MapGroup(parts[0].name, parts)
                break
        else:
            done.append(node)
    return done


def group_maps(graph: Graph) -> Graph:
    order = Ordering(graph)
    hoisted = _gathered(graph.nodes, order.binds)
    sunk = _gathered(hoisted[::-1], lambda later, earlier: order.binds(earlier, later))
    return replace(graph, nodes=sunk[::-1])

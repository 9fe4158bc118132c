"""The stretches of a traced graph that none of its changing sizes reach. Each is translated and fused only once.

A decoder's graph changes with every token, but only around attention.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import getitem
from typing import Any, NamedTuple

from tilewright.frontends.pytorch.traced import is_symbolic, results_of
from tilewright.graph.builder import Builder
from tilewright.graph.fusion import fuse
from tilewright.graph.nodes import Graph, Node
from tilewright.graph.rounding import with_narrowings
from tilewright.graph.views import Buffer, View

Values = dict[Any, Any]  # what each traced node has become


class _Translation(NamedTuple):
    """It holds for any inputs of the same `form`, once their buffers take the place of these."""

    form: list[Any]
    buffers: list[Buffer]
    nodes: list[Node]
    results: Values


@dataclass
class Stretch:
    """Consecutive traced nodes, which read `inputs` from before them and leave `outputs` for later."""

    members: list[Any]
    inputs: list[Any]
    outputs: list[Any]
    _latest: _Translation | None = None

    def add(self, g: Builder, values: Values, translate: Callable[[Any], None]) -> None:
        given = [values[node] for node in self.inputs]
        buffers = list(dict.fromkeys(view.buffer for view in given if isinstance(view, View)))
        form = [_form(value, buffers) if isinstance(value, View) else value for value in given]
        if not self._latest or self._latest.form != form:
            self._latest = _Translation(form, buffers, *self._translated(g, values, translate))
        moves = dict(zip(self._latest.buffers, buffers, strict=True))

        def moved(value: Any) -> Any:
            return View(moves[value.buffer], *value[1:]) if isinstance(value, View) and value.buffer in moves else value

        for node in self._latest.nodes:
            g.append(node.remapped(moved))
        values |= {node: moved(value) for node, value in self._latest.results.items()}

    def _translated(self, g: Builder, values: Values, translate: Callable[[Any], None]) -> tuple[list[Node], Values]:
        with g.apart() as nodes:
            for node in self.members:
                translate(node)
        results = {node: values[node] for node in self.outputs}
        views = (getattr(value, "view", value) for value in results.values())  # an opaque value has one too
        kept = {str(index): view for index, view in enumerate(views) if isinstance(view, View)}
        return list(fuse(with_narrowings(Graph({}, kept, nodes))).nodes), results


def _form(view: View, buffers: list[Buffer]) -> tuple[object, ...]:
    buffer = view.buffer
    return buffers.index(buffer), buffer.dtype, buffer.size, buffer.alignment, buffer.constant, *view[1:]


def _is_fixed(node: Any) -> bool:
    if node.target is getitem:
        return _is_fixed(node.args[0])
    traced = (result for each in (node, *node.all_input_nodes) for result in results_of(each))
    return node.op == "call_function" and not any(map(is_symbolic, traced))


def stretches(module: Any) -> Iterator[Any]:
    """The graph's nodes in order, with a Stretch in the place of each run of them that is worth remembering."""
    nodes = list(module.graph.nodes)
    changes = any(is_symbolic(result) for node in nodes for result in results_of(node))
    for is_fixed, run in groupby(nodes, lambda node: changes and _is_fixed(node)):
        members = dict.fromkeys(run)
        inputs = dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in members)
        outputs = [node for node in members if any(user not in members for user in node.users)]
        cuts_a_tuple = any(isinstance(node.meta.get("val"), list | tuple) for node in (*inputs, *outputs))
        if is_fixed and len(members) > 1 and not cuts_a_tuple:
            yield Stretch(list(members), list(inputs), outputs)
        else:
            yield from members

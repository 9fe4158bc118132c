"""What an operator's translation may ask for, and the table of translations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

from tilewright.frontends.onnx.loading import Unsupported
from tilewright.graph.builder import Builder
from tilewright.graph.constants import value_of
from tilewright.graph.views import View

# An old opset's attribute that newer ones take as an input.
Integers: TypeAlias = View | Sequence[int] | None
_MOST_SHAPE_ELEMENTS = 64

# Each takes a Context, the node's inputs in order, and its attributes by name.
OPERATORS: dict[str, Callable[..., View | Sequence[View]]] = {}
F = TypeVar("F", bound=Callable[..., Any])


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


class ValuesNeeded(Exception):
    """A shape depends on the values of these inputs, so the model must be imported for each of their values."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@dataclass(frozen=True)
class Context:
    g: Builder
    opset: int
    outputs: int

    def value(self, view: View) -> NDArray[Any]:
        if view.is_constant:
            return value_of(view)
        sources = {view.buffer}
        for node in reversed(self.g.nodes):
            if any(written.buffer in sources for written in node.writes):
                sources |= {read.buffer for read in node.reads}
        inputs = {name: given for name, given in self.g.inputs.items() if given.buffer in sources}
        if any(given.size > _MOST_SHAPE_ELEMENTS for given in inputs.values()) or not inputs:
            raise Unsupported("a shape that depends on the data")
        raise ValuesNeeded(set(inputs))

    def integers(self, given: Integers) -> list[int]:
        return [int(each) for each in (self.value(given).ravel() if isinstance(given, View) else given or ())]

"""What a front end answers, for its models to be served."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from tilewright.dtypes import DType
from tilewright.frontends.serving.ports import Port
from tilewright.graph.nodes import Graph
from tilewright.graph.views import View
from tilewright.ops.tensor import Tensor

# By a value's name: its layout, or a view if it is known as sizes or a constant, or None if only the host can hold it.
Given: TypeAlias = Callable[[str], Tensor | View | None]


@dataclass(frozen=True)
class Imported:
    """The nodes before `stop`. They leave the graph's outputs and the `known` values, for which no kernel runs.

    Then the host runs the node at `stop`, or else that node must be told the value named `needed`.
    """

    graph: Graph
    known: Mapping[str, View]
    stop: int
    needed: str | None = None


class HostStep(NamedTuple):
    """`run` takes the values named in `reads`, as NumPy arrays where they are tensors."""

    name: str
    description: str
    reads: Sequence[str]
    run: Callable[[Mapping[str, Any]], Mapping[str, Any]]


class Source(Protocol):
    """A list of `length` nodes. A saved file holds its `definition` and its `constants`, under its `kind`."""

    kind: str
    title: str
    length: int
    inputs: Sequence[Port]
    optional_inputs: Sequence[Port]
    outputs: Sequence[Port]
    constants: Mapping[str, View]

    def definition_bytes(self) -> bytes: ...

    def check(self, inputs: Mapping[str, Tensor]) -> None:
        """Refuses shapes that suit the ports, but not the model."""

    def alive_at(self, position: int) -> Sequence[str]:
        """The values that the nodes from this one on need of those before, or of the caller."""

    def import_stage(self, start: int, names: Collection[str], given: Given, dtype: DType | None) -> Imported:
        """`names` are the values that the caller or earlier stages have left."""

    def host_step(self, position: int) -> HostStep: ...

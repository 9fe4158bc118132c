"""A model as plain records. Saved models hold these, and importing them needs no onnx package."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.serving.ports import Port
from tilewright.graph.views import View

# By their codes in TensorProto
_ELEMENT_TYPES = {1: "f32", 2: "u8", 3: "i8", 6: "i32", 7: "i64", 9: "bool", 10: "f16", 11: "f64", 16: "bf16"}


class Unsupported(Exception):
    """A valid node needs what our kernels lack."""


def dtype_of(element_type: int) -> DType:
    if element_type not in _ELEMENT_TYPES:
        raise Unsupported(f"element type {element_type}")
    return DType(_ELEMENT_TYPES[element_type])


class Node(Struct, frozen=True, omit_defaults=True):
    """`operator` has its domain in front, unless that is the standard's. `proto` is the NodeProto.

    The attributes are `values`, `tensors` and `bodies`. A tensor is named here, and lies among the model's constants.
    """

    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    proto: bytes
    values: dict[str, Any] = {}
    tensors: dict[str, str] = {}
    bodies: dict[str, Body] = {}
    function: str = ""  # the key of the model's own definition of it

    @property
    def reads(self) -> list[str]:
        """Including what its bodies take from outside."""
        captured = (name for body in self.bodies.values() for name in body.captures)
        return [name for name in dict.fromkeys((*self.inputs, *captured)) if name]


class Body(Struct, frozen=True):
    """A branch, or the body of a loop. `constants` gives the model's name for each of its own."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    constants: dict[str, str]
    captures: tuple[str, ...]


class Definition(Struct, frozen=True):
    """All of a model but the values of its constants. Those of types that we lack are `other_constants`."""

    inputs: tuple[Port, ...]
    optional_inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    opsets: dict[str, int]
    functions: dict[str, bytes]  # each a FunctionProto
    other_constants: dict[str, bytes]  # each a TensorProto


def extents_name(position: int) -> str:
    """Of the extents that a kernel computes for the node at that position."""
    return f"<extents of node {position}>"


class OnnxModel:
    def __init__(self, title: str, definition: Definition, constants: dict[str, View]) -> None:
        self.title, self.definition, self.constants = title, definition, constants
        self.inputs, self.optional_inputs = definition.inputs, definition.optional_inputs
        self.outputs, self.nodes = definition.outputs, definition.nodes

    @cached_property
    def _lives(self) -> dict[str, range]:
        """The positions at which each value is waiting to be read. The outputs are read after the last node."""
        firsts = {port.name: 0 for port in (*self.inputs, *self.optional_inputs)}
        firsts |= {name: position + 1 for position, node in enumerate(self.nodes) for name in node.outputs}
        lasts = {name: position for position, node in enumerate(self.nodes) for name in node.reads}
        lasts |= {port.name: len(self.nodes) for port in self.outputs}
        return {name: range(first, lasts[name] + 1) for name, first in firsts.items() if name in lasts}

    @cached_property
    def _constant_makers(self) -> dict[str, int]:
        """The values that follow from constants alone, and the position of the node that makes each."""
        makers: dict[str, int] = {}
        given = self.constants.keys() - {port.name for port in self.optional_inputs}
        for position, node in enumerate(self.nodes):
            if node.operator in _REPEATABLE and all(name in given or name in makers for name in node.reads):
                makers |= dict.fromkeys(node.outputs, position)
        return makers

    def is_constant(self, name: str) -> bool:
        is_optional = any(port.name == name for port in self.optional_inputs)
        return not name or name in self._constant_makers or (name in self.constants and not is_optional)

    def alive_at(self, position: int) -> list[str]:
        """What the nodes from this one on need of those before, or of the caller. Constants are folded again."""
        return [name for name, life in self._lives.items() if position in life and name not in self._constant_makers]

    def constant_nodes(self, name: str) -> Sequence[Node]:
        """Those that make a value from constants alone, in order."""
        positions, pending = set(), [name]
        while pending:
            if (position := self._constant_makers.get(pending.pop())) is not None and position not in positions:
                positions.add(position)
                pending += self.nodes[position].reads
        return [self.nodes[position] for position in sorted(positions)]

    def check_reads(self) -> None:
        made = {*self.constants, *self.definition.other_constants, *(port.name for port in self.inputs)}
        for node in self.nodes:
            for name in (name for name in node.reads if name not in made):
                raise InputError(f"node {node.name!r} reads {name!r}, which nothing in the model makes")
            made.update(node.outputs)
        for name in (port.name for port in self.outputs if port.name not in made):
            raise InputError(f"output {name!r} is made by nothing in {self.title}")


# What exporters do to weights. Each is always translated, so any stage can fold it for itself.
_REPEATABLE = {"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Mul", "Div"}

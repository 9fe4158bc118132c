"""What an operator's translation may ask for, and the table of translations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.frontends.onnx.source import Node
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant, value_of
from tilewright.graph.size_values import sizes_in
from tilewright.graph.views import View
from tilewright.sizes import is_open

# An old opset's attribute that newer ones take as an input.
Integers: TypeAlias = View | Sequence[int] | None

# Each takes a Context, the node's inputs in order, and its attributes by name.
OPERATORS: dict[str, Callable[..., View | Sequence[View]]] = {}
_ONLY: dict[str, Mapping[str, Any]] = {}
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def operator(*names: str, only: Mapping[str, Any] | None = None) -> Callable[[F], F]:
    """`only` gives the attributes that it takes with just one value, and with "" the inputs that must be absent."""

    def register(function: F) -> F:
        _ONLY.update(dict.fromkeys(names, only or {}))
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def is_refused(node: Node, given: Mapping[str, Any]) -> bool:
    """Whether an argument that we take with just one value has another."""
    return any(given.get(key, value) != value for key, value in _ONLY.get(node.operator, {}).items())


def arguments(node: Node, inputs: Sequence[T]) -> tuple[Sequence[T], dict[str, Any]]:
    """Without the absent inputs at the end, and without the attributes that have the one value we take."""
    count, only = max((at + 1 for at, each in enumerate(inputs) if each), default=0), _ONLY.get(node.operator, {})
    return inputs[:count], {key: value for key, value in node.values.items() if key not in only or value != only[key]}


class ValueNeeded(Exception):
    """A shape depends on what this view holds, which is known only once the nodes before it have run."""

    def __init__(self, view: View) -> None:
        self.view = view


class ExtentsNeeded(ValueNeeded):
    """The view is one that the node itself computes."""


@dataclass(frozen=True)
class Context:
    """`told` holds the node's `extents`, once an earlier stage has computed them."""

    g: Builder
    opset: int
    outputs: int
    told: View | None
    is_nested: bool

    def extents(self, compute: Callable[..., View], *given: View) -> list[int]:
        """A vector of integers that follow from floats. They stay open, as the floats themselves could not.

        No stage can end inside a branch or a function, so there the floats are fixed.
        """
        if self.is_nested:
            return self.integers(compute(*(constant(self.value(each)) for each in given)))
        if self.told:
            return self.integers(self.told)
        if not (computed := compute(*given)).is_constant:
            raise ExtentsNeeded(computed)
        return self.integers(computed)

    def value(self, view: View) -> NDArray[Any]:
        if (sizes := sizes_in(view)) is not None:
            return np.array([int(size) for size in sizes], view.dtype.numpy).reshape(view.shape)
        if not view.buffer.constant:
            raise ValueNeeded(view)
        return value_of(view)

    def numbers(self, view: View) -> list[Any]:
        """Its elements in order. Open sizes among them stay open."""
        sizes = sizes_in(view)
        return self.value(view).ravel().tolist() if sizes is None else sizes

    def integers(self, given: Integers) -> list[int]:
        numbers = self.numbers(given) if isinstance(given, View) else given or ()
        return [number if is_open(number) else int(number) for number in numbers]

    def axes(self, given: Integers) -> list[int]:
        return [int(axis) for axis in self.integers(given)]

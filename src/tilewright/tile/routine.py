"""Routines: statements in loops and branches, and the writer that collects them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright.errors import InputError
from tilewright.tile.names import free_name, identifier
from tilewright.tile.values import Call, Int, IntOperation, IntValue, IntVariable, NamedConstant


@dataclass(frozen=True)
class Let:
    variable: IntVariable
    value: Int


@dataclass(frozen=True)
class Loop:
    variable: IntVariable
    start: Int
    stop: Int
    step: Int
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Branch:
    condition: Int
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class Comment:
    text: str


Statement: TypeAlias = Call | Let | Loop | Branch | Comment


@dataclass(frozen=True, eq=False)
class Routine:
    """What one processor runs. Its variables are all of the C++ type `integer`."""

    name: str
    parameters: tuple[IntVariable, ...]
    body: tuple[Statement, ...]
    integer: str = "int64_t"

    def values(self) -> list[IntValue]:
        """Every value and call in the routine, once each, and each after those it is made of."""
        return list(dict.fromkeys(_values(self.body)))

    def constants(self) -> list[NamedConstant]:
        return list({value.name: value for value in self.values() if isinstance(value, NamedConstant)}.values())


def _values(nodes: Sequence[Any]) -> Iterator[IntValue]:
    for node in nodes:
        match node:
            case Call(_, parts) | IntOperation(_, parts):
                yield from _values(parts)
            case Let(_, value):
                yield from _values([value])
            case Loop(_, start, stop, step, body):
                yield from _values([start, stop, step, *body])
            case Branch(condition, body, otherwise):
                yield from _values([condition, *body, *otherwise])
        if isinstance(node, IntValue):
            yield node


class Writer:
    """Collects a routine, statement by statement. What is known while writing leaves no trace in it."""

    def __init__(self, name: str, integer: str = "int64_t") -> None:
        self._name, self._integer = name, integer
        self._parameters: dict[str, IntVariable] = {}
        self._blocks: list[list[Statement]] = [[]]
        self._scopes: list[set[str]] = [set()]

    def routine(self) -> Routine:
        return Routine(self._name, tuple(self._parameters.values()), tuple(self._blocks[0]), self._integer)

    def parameter(self, name: str) -> IntVariable:
        """The run-time argument of this name, which is declared on first use."""
        if name not in self._parameters:
            self._parameters[name] = IntVariable(identifier(name))
            self._scopes[0].add(name)
        return self._parameters[name]

    def do(self, *calls: Call) -> None:
        self._blocks[-1] += calls

    def comment(self, text: str) -> None:
        # A backslash at the end would continue the comment over the next line of C++.
        self._blocks[-1] += [Comment(line.rstrip("\\ \t")) for line in text.splitlines()]

    def let(self, name: str, value: Int) -> Int:
        if not isinstance(value, IntOperation | Call):
            return value
        variable = self._declare(name)
        self._blocks[-1].append(Let(variable, value))
        return variable

    @contextmanager
    def loop(self, name: str, stop: Int, *, start: Int = 0, step: Int = 1) -> Iterator[IntVariable]:
        with self._block() as body:
            variable = self._declare(name)
            yield variable
        self._blocks[-1].append(Loop(variable, start, stop, step, tuple(body)))

    @contextmanager
    def when(self, condition: Int) -> Iterator[None]:
        with self._block() as body:
            yield
        self._blocks[-1].append(Branch(condition, tuple(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._blocks[-1][-1] if self._blocks[-1] else None
        if not isinstance(branch, Branch) or branch.otherwise:
            raise InputError("`otherwise` must come straight after a `when`")
        with self._block() as body:
            yield
        self._blocks[-1][-1] = replace(branch, otherwise=tuple(body))

    @contextmanager
    def _block(self) -> Iterator[list[Statement]]:
        self._blocks.append([])
        self._scopes.append(set())
        try:
            yield self._blocks[-1]
        finally:
            self._blocks.pop()
            self._scopes.pop()

    def _declare(self, name: str) -> IntVariable:
        """A name that is in use gets a number, so nothing is ever shadowed."""
        unique = free_name(name, lambda each: any(each in scope for scope in self._scopes))
        self._scopes[-1].add(unique)
        return IntVariable(unique)

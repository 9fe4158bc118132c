"""Runs routines. Each becomes a Python generator once, which is ten times as fast as walking its tree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from inspect import isgeneratorfunction
from typing import Any

import numpy as np

from tilewright.errors import InputError, SimulationError
from tilewright.tile.engine import Steps
from tilewright.tile.routine import Branch, Let, Loop, Routine, Statement
from tilewright.tile.values import OPERATORS, Call, IntOperation, IntVariable, NamedConstant

_AS_IN_PYTHON = {"+", "-", "*", "<", "<=", ">", ">=", "=="}


def run(routine: Routine, actor: Any, arguments: Mapping[str, Any]) -> Steps:
    """The steps of `routine`. Each instruction's effect gets `actor` first."""
    if missing := [each.name for each in routine.parameters if each.name not in arguments]:
        raise InputError(f"{routine.name} lacks the arguments {', '.join(missing)}")
    return _compiled(routine)(actor, *(arguments[each.name] for each in routine.parameters))


@lru_cache(64)
def _compiled(routine: Routine) -> Callable[..., Steps]:
    return _Translation(routine).function()


class _Translation:
    """No text of the routine enters the source: variables are numbered, and all else is passed as an object."""

    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        self.limits = np.iinfo(routine.integer.removesuffix("_t"))
        self.objects: dict[str, Any] = {}
        self.variables: dict[IntVariable, str] = {}

    def function(self) -> Callable[..., Steps]:
        parameters = ", ".join(["actor", *map(self.declare, self.routine.parameters)])
        lines = [f"def steps({parameters}):", *self.block(self.routine.body), " yield from ()"]
        exec("\n".join(lines), self.objects)
        steps: Callable[..., Steps] = self.objects["steps"]
        return steps

    def declare(self, variable: IntVariable) -> str:
        return self.variables.setdefault(variable, f"v{len(self.variables)}")

    def refer(self, thing: Any) -> str:
        self.objects[name := f"o{len(self.objects)}"] = thing
        return name

    def overflow(self, name: str, value: int) -> None:
        raise SimulationError(f"{name} = {value:,} does not fit {self.routine.integer}")

    def block(self, body: Sequence[Statement]) -> Iterator[str]:
        lines = [line for statement in body for line in self.statement(statement)]
        return (f" {line}" for line in lines or ["pass"])

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Let(variable, value):
                text, name = self.value(value), self.declare(variable)
                yield f"{name} = {text}"
                yield f"if not {self.limits.min} <= {name} <= {self.limits.max}:"
                yield f" {self.refer(self.overflow)}({self.refer(variable.name)}, {name})"
            case Loop(variable, start, stop, step, body):
                bounds = ", ".join(map(self.value, (start, stop, step)))
                yield f"for {self.declare(variable)} in range({bounds}):"
                yield from self.block(body)
            case Branch(condition, body, otherwise):
                yield from [f"if {self.value(condition)}:", *self.block(body), "else:", *self.block(otherwise)]
            case Call():
                yield self.value(statement)

    def value(self, value: Any) -> str:
        match value:
            case IntVariable(name):
                if value not in self.variables:
                    raise InputError(f"{self.routine.name} uses {name}, which belongs to another routine")
                return self.variables[value]
            case NamedConstant(_, known):
                return self.value(known)
            case Call(instruction, arguments):
                call = f"{self.refer(instruction.effect)}({', '.join(['actor', *map(self.value, arguments)])})"
                return f"(yield from {call})" if isgeneratorfunction(instruction.effect) else call
            case IntOperation(symbol, operands):
                left, right = map(self.value, operands)
                if symbol == "[]":
                    return f"{left}[{right}]"
                if symbol in _AS_IN_PYTHON:
                    return f"({left} {symbol} {right})"
                return f"{self.refer(OPERATORS[symbol].meaning)}({left}, {right})"
        return f"({value})" if type(value) is int else self.refer(value)

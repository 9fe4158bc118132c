"""Routines as C++. A back end adds its own includes, signature and way of passing arguments."""

from collections.abc import Iterator, Sequence
from textwrap import dedent
from typing import Any

from tilewright.tile.routine import Branch, Comment, Let, Loop, Routine, Statement
from tilewright.tile.values import OPERATORS, Call, IntOperation, IntValue, IntVariable, NamedConstant

INDENT = "    "


def expression(value: Any, integer: str = "int64_t", binding: int = 0) -> str:
    """`binding` is how tightly the surrounding operator binds."""
    match value:
        case IntVariable(name) | NamedConstant(name):
            return name
        case Call(instruction, arguments):
            if callable(instruction.spelling):
                return instruction.spelling(*arguments)
            return instruction.spelling.format(*(expression(argument, integer) for argument in arguments))
        case IntOperation("[]", (array, index)):
            return f"{expression(array, integer)}[{expression(index, integer)}]"
        case IntOperation(symbol, (left, right)):
            own = OPERATORS[symbol].binding
            if own is None:
                return f"std::{symbol}<{integer}>({expression(left, integer)}, {expression(right, integer)})"
            text = f"{expression(left, integer, own)} {symbol} {expression(right, integer, own + 1)}"
            return f"({text})" if own < binding else text
        case bool():
            return str(value).lower()
    return str(value)


def definitions(routine: Routine) -> list[str]:
    """The C++ that the routine's instructions need in front, each piece once."""
    calls = (value for value in routine.values() if isinstance(value, Call))
    return list(filter(None, dict.fromkeys(dedent(call.instruction.definition).strip() for call in calls)))


def constants(routine: Routine) -> list[str]:
    """Declares the named integers. Other constants are the back end's to declare."""
    numbers = (each for each in routine.constants() if isinstance(each.value, int))
    return [f"constexpr {routine.integer} {each.name} = {each.value};" for each in numbers]


def function(routine: Routine, signature: str, prologue: Sequence[str] = ()) -> str:
    lines = [*prologue, *([""] if prologue else []), *_statements(routine.body, routine.integer)]
    return "\n".join([f"{signature} {{", *_indented(lines), "}"])


def _indented(lines: Iterator[str] | Sequence[str]) -> Iterator[str]:
    return (INDENT + line if line else "" for line in lines)


def _statements(body: Sequence[Statement], integer: str) -> Iterator[str]:
    def text(value: Any) -> str:
        return expression(value, integer)

    for statement in body:
        match statement:
            case Comment(words):
                yield f"// {words}"
            case Let(IntVariable(name), value):
                yield f"const {integer} {name} = {text(value)};"
            case Loop(IntVariable(name), start, stop, step, inner):
                advance = f"++{name}" if text(step) == "1" else f"{name} += {text(step)}"
                yield f"for ({integer} {name} = {text(start)}; {name} < {text(stop)}; {advance}) {{"
                yield from _indented(_statements(inner, integer))
                yield "}"
            case Branch(condition, inner, otherwise) if not isinstance(condition, IntValue):
                taken = inner if condition else otherwise
                lines = _statements(taken, integer)
                yield from ["{", *_indented(lines), "}"] if any(isinstance(s, Let) for s in taken) else lines
            case Branch(condition, inner, otherwise):
                yield f"if ({text(condition)}) {{"
                yield from _indented(_statements(inner, integer))
                if otherwise:
                    yield "} else {"
                    yield from _indented(_statements(otherwise, integer))
                yield "}"
            case Call() if spelled := text(statement):  # an instruction may need no code on some targets
                yield from f"{spelled};".splitlines()

"""Walks over a routine's statements."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.errors import InputError
from tilewright.ops.tensor import ceil_div
from tilewright.tile.routine import Branch, Let, Loop, Statement
from tilewright.tile.values import Call, IntOperation, IntVariable

Block: TypeAlias = Sequence[Statement]


def blocks_of(statement: Statement) -> list[Block]:
    if isinstance(statement, Branch):
        return [statement.body, statement.otherwise]
    return [statement.body] if isinstance(statement, Loop) else []


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)


def surrounded(block: Block, around: Callable[[Statement], tuple[Iterable[Statement], ...]]) -> tuple[Statement, ...]:
    """The block with what `around` gives before and after each statement, at any depth."""
    result: list[Statement] = []
    for statement in block:
        before, after = around(statement)
        if isinstance(statement, Branch):
            statement = replace(statement, otherwise=surrounded(statement.otherwise, around))
        if isinstance(statement, Loop | Branch):
            statement = replace(statement, body=surrounded(statement.body, around))
        result += [*before, statement, *after]
    return tuple(result)


def variables_of(value: object) -> set[IntVariable]:
    if isinstance(value, IntOperation | Call):
        parts = value.operands if isinstance(value, IntOperation) else value.arguments
        return set().union(*map(variables_of, parts))
    return {value} if isinstance(value, IntVariable) else set()


def check_scopes(block: Block, outer: Iterable[IntVariable]) -> None:
    """Python lets a variable outlive its `with`, and C++ does not."""
    known = set(outer)
    for statement in block:
        fields = [statement] if isinstance(statement, Call) else vars(statement).values()
        own = {statement.variable} if isinstance(statement, Let | Loop) else set()
        if strays := set().union(*map(variables_of, fields)) - known - own:
            raise InputError(f"{strays.pop().name} is used outside the loop, branch or program that made it")
        for inner in blocks_of(statement):
            check_scopes(inner, known | own)
        if isinstance(statement, Let):
            known |= own


def calls_in(block: Block) -> int:
    """About how many statements run. A loop starts at 0 if its start is unknown, and runs once if its end is."""
    total = len(block)
    for statement in block:
        turns = 1
        if isinstance(statement, Loop) and isinstance(statement.stop, int) and isinstance(statement.step, int):
            start = statement.start if isinstance(statement.start, int) else 0
            turns = max(0, ceil_div(statement.stop - start, statement.step))
        total += turns * max((calls_in(inner) or 1 for inner in blocks_of(statement)), default=0)
    return total

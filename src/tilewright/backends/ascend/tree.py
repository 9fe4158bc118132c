"""Walks over a routine's statements."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.backends.ascend.operands import Declaration
from tilewright.backends.ascend.steps import Step
from tilewright.program.routine import Branch, Loop, Statement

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


def steps_in(block: Block) -> Iterator[Step]:
    return (statement for statement in walk(block) if isinstance(statement, Step))


def touched(block: Block) -> set[Declaration]:
    return {stage.declaration for step in steps_in(block) for stage in (*step.written, *step.read)}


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


def least_calls(block: Block) -> int:
    """The statements that are sure to run, counting a loop of unknown length as one turn."""
    total = len(block)
    for loop in block:
        if isinstance(loop, Loop):
            start, stop, step = loop.start, loop.stop, loop.step
            turns = 1
            if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
                turns = len(range(start, stop, step))
            total += turns * max(1, least_calls(loop.body))
    return total

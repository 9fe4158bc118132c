"""Integer expressions that are known only when a program runs, and the instructions that take them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tilewright.layout.core import quotient

Int: TypeAlias = "IntValue | int"


class IntValue:
    """Arithmetic and ordering build larger values. `==` is Python's own, so a program compares with `equal`."""

    def __add__(self, other: Int) -> Int:
        return apply("+", self, other)

    def __radd__(self, other: int) -> Int:
        return apply("+", other, self)

    def __sub__(self, other: Int) -> Int:
        return apply("-", self, other)

    def __rsub__(self, other: int) -> Int:
        return apply("-", other, self)

    def __mul__(self, other: Int) -> Int:
        return apply("*", self, other)

    def __rmul__(self, other: int) -> Int:
        return apply("*", other, self)

    def __floordiv__(self, other: Int) -> Int:
        return apply("/", self, other)

    def __rfloordiv__(self, other: int) -> Int:
        return apply("/", other, self)

    def __rmod__(self, other: int) -> Int:
        return apply("%", other, self)

    def __mod__(self, other: Int) -> Int:
        return apply("%", self, other)

    def __lt__(self, other: Int) -> Int:
        return apply("<", self, other)

    def __le__(self, other: Int) -> Int:
        return apply("<=", self, other)

    def __gt__(self, other: Int) -> Int:
        return apply(">", self, other)

    def __ge__(self, other: Int) -> Int:
        return apply(">=", self, other)

    def __and__(self, other: Int) -> Int:
        return apply("&&", self, other)

    def __or__(self, other: Int) -> Int:
        return apply("||", self, other)

    def __getitem__(self, index: Int) -> IntValue:
        return IntOperation("[]", (self, index))

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the program runs; branch on it with `when`")


@dataclass(frozen=True, eq=False)
class IntVariable(IntValue):
    name: str


@dataclass(frozen=True, eq=False)
class NamedConstant(IntValue):
    """Printed as its name, and simulated as `value`: a number, or any object, such as a pair of tiles to index."""

    name: str
    value: Any


@dataclass(frozen=True, eq=False)
class IntOperation(IntValue):
    symbol: str
    operands: tuple[Int, ...]


@dataclass(frozen=True, eq=False)
class Instruction:
    """The one definition of an instruction: its C++, and what it does to a simulated machine.

    `spelling` is a format string over the printed arguments, or a function of the arguments that returns the text.
    `definition` is C++ that the spelling needs in front. `effect` takes the running actor and the arguments'
    values; it moves bytes, charges its cost, and is a generator if it can wait.
    """

    spelling: str | Callable[..., str]
    effect: Callable[..., Any]
    definition: str = ""

    def __call__(self, *arguments: Any) -> Call:
        return Call(self, arguments)


@dataclass(frozen=True, eq=False)
class Call(IntValue):
    """Arguments that are not values reach the effect as they are, and are printed with `str`."""

    instruction: Instruction
    arguments: tuple[Any, ...]


def instruction(
    spelling: str | Callable[..., str], definition: str = ""
) -> Callable[[Callable[..., Any]], Instruction]:
    """Turns an effect into an instruction."""
    return lambda effect: Instruction(spelling, effect, definition)


def remainder(dividend: int, divisor: int) -> int:
    return dividend - quotient(dividend, divisor) * divisor


class IntOperator(NamedTuple):
    """`binding` is C++'s precedence, higher for tighter. Those written as functions have none."""

    meaning: Callable[..., Any]
    binding: int | None = None


OPERATORS = {
    "*": IntOperator(operator.mul, 6),
    "/": IntOperator(quotient, 6),
    "%": IntOperator(remainder, 6),
    "+": IntOperator(operator.add, 5),
    "-": IntOperator(operator.sub, 5),
    "<": IntOperator(operator.lt, 4),
    "<=": IntOperator(operator.le, 4),
    ">": IntOperator(operator.gt, 4),
    ">=": IntOperator(operator.ge, 4),
    "==": IntOperator(operator.eq, 3),
    "&&": IntOperator(lambda left, right: bool(left and right), 2),
    "||": IntOperator(lambda left, right: bool(left or right), 1),
    "min": IntOperator(min),
    "max": IntOperator(max),
}


def _is(value: Int, number: int) -> bool:
    return not isinstance(value, IntValue) and value == number


def apply(symbol: str, left: Int, right: Int) -> Int:
    """Folds what is already known, so that the printed program has no `+ 0` or `* 1`."""
    if not isinstance(left, IntValue) and not isinstance(right, IntValue):
        return int(OPERATORS[symbol].meaning(left, right))
    if (symbol in ("+", "-") and _is(right, 0)) or (symbol in ("*", "/") and _is(right, 1)):
        return left
    if (symbol == "+" and _is(left, 0)) or (symbol == "*" and _is(left, 1)):
        return right
    if (symbol == "*" and (_is(left, 0) or _is(right, 0))) or (symbol == "%" and _is(right, 1)):
        return 0
    return IntOperation(symbol, (left, right))


def minimum(left: Int, right: Int) -> Int:
    return apply("min", left, right)


def maximum(left: Int, right: Int) -> Int:
    return apply("max", left, right)


def equal(left: Int, right: Int) -> Int:
    return apply("==", left, right)

"""Evaluates one pasted expression, in CuTe's notation or in C++.

expression = layout ["o" expression]
layout     = choice [":" choice]
choice     = C++'s operators on terms, up to `condition ? choice : choice`
term       = (integer | "(" list ")" | "[" list "]" | "<" list ">" | name) {("::" | ".") name}
name       = word ["<" list ">"] ["(" list ")" | "{" list "}"]
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError
from tilewright.layout import vocabulary
from tilewright.layout.core import MAX_DEPTH, Layout, quotient, show
from tilewright.layout.swizzle import SwizzledLayout
from tilewright.layout.tokens import Token, pointing, tokenise
from tilewright.layout.vocabulary import UnknownName, number, ungrouped

MAX_LEAVES = 100
MAX_INTEGER = 2**64
MAX_TERMS = 100_000  # templates can ask for far more work than their text is long

_CLOSERS = {"(": ")", "[": "]", "<": ">", "{": "}"}


def _shift(value: int, count: int) -> int:
    if not 0 <= count <= 64:
        raise InputError(f"a shift must be by 0 to 64 bits, not {count}")
    return value << count


# Each operator's precedence and meaning.
_OPERATORS: dict[str, tuple[int, Callable[[Any, Any], int]]] = {
    "||": (0, lambda left, right: bool(left or right)),
    "&&": (1, lambda left, right: bool(left and right)),
    "==": (2, operator.eq),
    "!=": (2, operator.ne),
    "<": (3, operator.lt),
    "<=": (3, operator.le),
    ">": (3, operator.gt),
    ">=": (3, operator.ge),
    "<<": (4, _shift),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, quotient),
    "%": (6, lambda left, right: left - quotient(left, right) * right),
}


def _calculate(symbol: str, left: Any, right: Any) -> int:
    read = ungrouped if symbol in ("==", "!=") else number
    left, right = read(left), read(right)
    if symbol in ("/", "%") and not right:
        raise InputError("division by zero")
    return int(_OPERATORS[symbol][1](left, right))


def _count_leaves(value: Any, depth: int = 0) -> int:
    """Also holds a value to the limits, which names for other values could otherwise get around."""
    if depth > MAX_DEPTH:
        raise InputError(f"nested more than {MAX_DEPTH} deep")
    if isinstance(value, SwizzledLayout):
        value = value.layout
    if isinstance(value, Layout):
        return max(_count_leaves(value.shape, depth), _count_leaves(value.stride, depth))
    if isinstance(value, int) and abs(value) > MAX_INTEGER:
        raise InputError("integers may not exceed 2^64")
    count = max(1, sum(_count_leaves(entry, depth + 1) for entry in value)) if isinstance(value, tuple) else 1
    if count > MAX_LEAVES:
        raise InputError(f"more than {MAX_LEAVES} entries")
    return count


@dataclass(frozen=True)
class Template:
    """A struct, which has members once it is given its arguments."""

    instantiate: Callable[[tuple[Any, ...]], vocabulary.Struct]


class ExpressionParser:
    def __init__(self, text: str) -> None:
        self.text, self.tokens = text, tokenise(text)
        self.position = self.depth = self.terms = 0
        self.names: MutableMapping[str, Any] = {}  # a name whose value is not known holds the reason
        self.closer = ""  # between angle brackets, ">" compares nothing
        self.in_condition = False  # of an #if, where an unknown name is 0
        self.last_comparison = ""

    @property
    def token(self) -> Token:
        return self.tokens[self.position]

    def take(self, *texts: str) -> Token | None:
        if (token := self.token).text not in texts:
            return None
        self.position += 1
        return token

    def error(self, token: Token, problem: str) -> InputError:
        return InputError(pointing(self.text, token.at, problem))

    def expected(self, what: str) -> InputError:
        found = "the end" if self.token.kind == "end" else repr(self.token.text[:40])
        return self.error(self.token, f"expected {what} but found {found}")

    def require(self, text: str) -> None:
        if not self.take(text):
            raise self.expected(repr(text))

    def word(self) -> Token:
        if (token := self.token).kind != "word":
            raise self.expected("a name")
        self.position += 1
        return token

    def build(self, token: Token, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, and blames `token` if it refuses."""
        try:
            _count_leaves(value := function(*arguments))
        except InputError as reason:
            raise type(reason)(pointing(self.text, token.at, str(reason))) from None
        return value

    @contextmanager
    def inside(self, opener: Token, closer: str) -> Iterator[None]:
        if self.depth == MAX_DEPTH:
            raise self.error(opener, f"nested more than {MAX_DEPTH} deep")
        outer, self.closer, self.depth = self.closer, closer, self.depth + 1
        try:
            yield
        finally:
            self.closer, self.depth = outer, self.depth - 1

    def expression(self) -> Any:
        value, pending = self.layout(), []
        while mark := self.take("o", "∘"):
            pending.append((mark, value))
            value = self.layout()
        for mark, outer in reversed(pending):
            value = self.build(mark, vocabulary.compose, outer, value)
        if isinstance(value, vocabulary.Shifted):
            raise self.error(pending[0][0], "an offset must follow a swizzle, as in Sw<3,3,3> o 0 o 8:1")
        return value

    def layout(self) -> Any:
        shape = self.choice()
        if not self.take(":"):
            return shape
        return self.build(self.token, vocabulary.make_layout, shape, self.choice())

    def choice(self) -> Any:
        condition = self.binary()
        if not (mark := self.take("?")):
            return condition
        with self.inside(mark, self.closer):
            first = self.choice()
            self.require(":")
            return ungrouped(self.build(mark, vocabulary.choose, condition, first, self.choice()))

    def binary(self, lowest: int = 0) -> Any:
        value = self.unary()
        while (mark := self.token).text in _OPERATORS and mark.text != self.closer:
            if (level := _OPERATORS[mark.text][0]) < lowest:
                break
            self.position += 1
            left, right = value, self.binary(level + 1)
            value = self.build(mark, _calculate, mark.text, left, right)
            self.last_comparison = f"{show(left)} {mark.text} {show(right)}" if level in (2, 3) else ""
        return value

    def unary(self) -> Any:
        if mark := self.take("-", "!"):
            return self.build(mark, _calculate, "-" if mark.text == "-" else "==", 0, self.term())
        return self.term()

    def bracketed(self, *openers: str) -> tuple[Any, ...] | None:
        if not (opener := self.take(*openers)):
            return None
        entries, closer = [], _CLOSERS[opener.text]
        with self.inside(opener, closer):
            while not self.take(closer):
                entries.append(self.expression())
                if not self.take(",") and self.token.text != closer:
                    raise self.expected(f"',' or {closer!r}")
        return tuple(entries)

    def arguments(self) -> tuple[Any, ...] | None:
        """After a struct's base, a brace opens its body."""
        return self.bracketed("(") if self.closer == "{" else self.bracketed("(", "{")

    def term(self) -> Any:
        self.take("::")
        token, self.terms = self.token, self.terms + 1
        if self.terms > MAX_TERMS:
            raise self.error(token, f"the templates expand to more than {MAX_TERMS} terms")
        if (entries := self.bracketed("(", "[", "<")) is not None:
            if not entries:
                raise self.error(token, "these brackets are empty")
            return self.build(token, tuple, entries)
        if token.kind not in ("word", "integer", "pointer", "string"):
            raise self.expected("a number, a tuple or a name")
        self.position += 1
        if token.kind == "string":
            return vocabulary.Tag(token.text)
        if token.kind == "pointer":
            return vocabulary.SmemPointer(int(re.findall("[0-9]+", token.text)[0]))
        if token.kind == "integer":
            self.bracketed("{")
            # More digits than these are over the limit anyway, and slow to convert.
            return self.build(token, int, token.text.lstrip("_").replace("m", "-")[:100])
        value = self.name(token)
        while self.take("::", "."):
            value = self.member(value, self.word())
        return value

    def name(self, token: Token) -> Any:
        while token.text not in self.names and not vocabulary.is_known(token.text) and self.take("::"):
            scope, token = token, self.word()
            if scope.text == "Major":  # its K is not the text's own
                return self.build(token, vocabulary.apply, token.text, ())
        if self.in_condition and token.text == "defined":
            with_brackets, macro = self.take("("), self.word()
            if with_brackets:
                self.require(")")
            return int(macro.text in self.names)
        if token.text in self.names:
            return self.defined(self.names[token.text])
        if self.in_condition:
            return int(token.text == "true")
        template, call = self.bracketed("<"), self.arguments()
        if template is None:
            return self.build(token, vocabulary.apply, token.text, call or ())
        if call and token.text in vocabulary.BY_MODE:
            return self.build(token, vocabulary.apply_to_mode, token.text, template, call)
        return self.indexed(token, self.build(token, vocabulary.apply, token.text, template), call)

    def defined(self, value: Any) -> Any:
        """A value that the text has named, with any arguments that follow."""
        token = self.tokens[self.position - 1]
        if isinstance(value, UnknownName):
            raise value
        if isinstance(value, Template):
            arguments = self.bracketed("<") or ()
            with self.inside(token, ""):
                value = value.instantiate(arguments)
        return self.indexed(token, value, self.arguments())

    def indexed(self, token: Token, value: Any, call: tuple[Any, ...] | None) -> Any:
        return self.build(token, vocabulary.index, value, call) if call else value

    def member(self, owner: Any, token: Token) -> Any:
        if isinstance(owner, vocabulary.Struct) and token.text in owner.members:
            return self.defined(owner.members[token.text])
        return self.build(token, vocabulary.member, owner, token.text, self.arguments() or ())

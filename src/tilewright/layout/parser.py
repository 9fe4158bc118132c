"""Reads what people paste: CuTe's notation, its printed output, and its C++. Nothing is ever run as code.

program    = statement {";" statement}
statement  = [{word} word "="] expression
expression = layout ["o" expression]
layout     = sum [":" sum]
sum        = integer arithmetic on terms
term       = integer | "(" list ")" | "[" list "]" | "<" list ">" | word ["<" list ">"] ["(" list ")" | "{" list "}"]
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.errors import InputError
from tilewright.layout import vocabulary
from tilewright.layout.core import MAX_DEPTH, Layout, integer, quotient, read
from tilewright.layout.swizzle import SwizzledLayout

MAX_CHARACTERS = 20_000
MAX_LEAVES = 100
MAX_INTEGER = 2**64

_TOKEN = re.compile(
    r"""(?P<skip>  [\s\ufeff\u200b`]+ | //[^\n]* | /\*.*?\*/ | \\\r?\n | (?:::\s*)(?=[A-Za-z]) )
      | (?P<integer> (?:_-?|_m)?[0-9]+ )
      | (?P<mark>    o(?![A-Za-z]|_[A-Za-z]) | /(?!\*) | [-+*()\[\]<>{}:,;=∘] )
      | (?P<pointer> smem_ptr\s*\[\s*[0-9]{1,3}b\s*\]\s*\(\w*\) )
      | (?P<scope>   [A-Za-z]\w*\s*::\s*(?=[A-Za-z_]) )
      | (?P<word>    [A-Za-z_]\w* )""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "<": ">", "{": "}"}
_OPERATORS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": quotient},
)


class Token(NamedTuple):
    kind: str
    text: str
    at: int


def _pointing(text: str, at: int, problem: str) -> InputError:
    """The problem, the line it is on, and a caret under the character."""
    start = text.rfind("\n", 0, at) + 1
    line, column = text[start:].partition("\n")[0], at - start
    left = max(0, column - 60)
    excerpt = "".join(c if c.isprintable() else " " for c in line[left : column + 40])
    where = f"line {text.count(chr(10), 0, at) + 1}, column" if "\n" in text.rstrip() else "character"
    return InputError(f"{problem}, at {where} {column + 1}:\n  {excerpt}\n  {' ' * (column - left)}^")


def _tokens(text: str) -> list[Token]:
    tokens, at = [], 0
    while at < len(text):
        if not (match := _TOKEN.match(text, at)):
            problem = "this comment is never closed" if text.startswith("/*", at) else f"unexpected {text[at]!r}"
            raise _pointing(text, at, problem)
        if match.lastgroup not in ("skip", "scope"):
            tokens.append(Token(str(match.lastgroup), match[0], at))
        at = match.end()
    return [*tokens, Token("end", "", len(text.rstrip()))]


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


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.tokens = text, _tokens(text)
        self.position = self.depth = 0
        self.names: dict[str, Any] = {}

    @property
    def token(self) -> Token:
        return self.tokens[self.position]

    def take(self, *texts: str) -> Token | None:
        if (token := self.token).text not in texts:
            return None
        self.position += 1
        return token

    def expected(self, what: str) -> InputError:
        found = "the end" if self.token.kind == "end" else repr(self.token.text[:40])
        return _pointing(self.text, self.token.at, f"expected {what} but found {found}")

    def build(self, token: Token, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, and blames `token` if it refuses."""
        try:
            _count_leaves(value := function(*arguments))
        except InputError as reason:
            raise _pointing(self.text, token.at, str(reason)) from None
        return value

    def program(self) -> Any:
        while True:
            value = self.statement()
            ended = self.take(";")
            if self.token.kind == "end":
                return value
            if not ended:
                raise self.expected("the end")

    def statement(self) -> Any:
        end = self.position
        while self.tokens[end].kind == "word":
            end += 1
        if end == self.position or self.tokens[end].text != "=":
            self.take("return")
            return self.expression()
        self.position = end + 1
        value = self.names[self.tokens[end - 1].text] = self.expression()
        return value

    def expression(self) -> Any:
        value, pending = self.layout(), []
        while mark := self.take("o", "∘"):
            pending.append((mark, value))
            value = self.layout()
        for mark, outer in reversed(pending):
            value = self.build(mark, vocabulary.compose, outer, value)
        if isinstance(value, vocabulary.Shifted):
            raise _pointing(self.text, pending[0][0].at, "an offset must follow a swizzle, as in Sw<3,3,3> o 0 o 8:1")
        return value

    def layout(self) -> Any:
        shape = self.arithmetic()
        if not self.take(":"):
            return shape
        return self.build(self.token, vocabulary.make_layout, shape, self.arithmetic())

    def arithmetic(self, level: int = 0) -> Any:
        if level == len(_OPERATORS):
            minus = self.take("-")
            return self.build(minus, _calculate, operator.sub, 0, self.term()) if minus else self.term()
        value = self.arithmetic(level + 1)
        while mark := self.take(*_OPERATORS[level]):
            value = self.build(mark, _calculate, _OPERATORS[level][mark.text], value, self.arithmetic(level + 1))
        return value

    def bracketed(self, *openers: str) -> tuple[Any, ...] | None:
        if not (opener := self.take(*openers)):
            return None
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _pointing(self.text, opener.at, f"nested more than {MAX_DEPTH} deep")
        entries, closer = [], _CLOSERS[opener.text]
        while not self.take(closer):
            entries.append(self.expression())
            if not self.take(",") and self.token.text != closer:
                raise self.expected(f"',' or {closer!r}")
        self.depth -= 1
        return tuple(entries)

    def term(self) -> Any:
        token = self.token
        if (entries := self.bracketed("(", "[", "<")) is not None:
            if not entries:
                raise _pointing(self.text, token.at, "these brackets are empty")
            return self.build(token, tuple, entries)
        if token.kind in ("mark", "end"):
            raise self.expected("a number, a tuple or a name")
        self.position += 1
        if token.kind == "pointer":
            return vocabulary.SmemPointer(int(re.findall("[0-9]+", token.text)[0]))
        if token.kind == "integer":
            self.bracketed("{")
            # More digits than these are over the limit anyway, and slow to convert.
            return self.build(token, int, token.text.lstrip("_").replace("m", "-")[:100])
        template, call = self.bracketed("<"), self.bracketed("(", "{")
        if token.text in self.names:
            value = self.names[token.text]
        elif template is None:
            return self.build(token, vocabulary.apply, token.text, call or ())
        else:
            value = self.build(token, vocabulary.apply, token.text, template)
        if call:
            return self.build(token, vocabulary.index, value, call)
        return value


def _calculate(operation: Callable[[int, int], int], *operands: Any) -> int:
    left, right = (integer(x[0] if isinstance(x, tuple) and len(x) == 1 else x, "an operand") for x in operands)
    if not right and operation is quotient:
        raise InputError("division by zero")
    return operation(left, right)


@read.register(str)
def evaluate(text: str) -> Any:
    """The value of the last statement: an integer, tuple, layout, swizzle, atom or TiledMMA, or None for `_`."""
    if not isinstance(text, str):
        raise InputError(f"expected text such as '(4,2):(1,4)', not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the expression has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    return _Parser(text).program()

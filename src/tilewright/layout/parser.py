"""Reads what people paste: CuTe's notation, its printed output, and its C++. Nothing is ever run as code.

statement = [{word} word "="] expression ";" | expression word ";" | assertion | print | struct | namespace | directive
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping
from functools import partial
from typing import Any
from warnings import warn

from tilewright.errors import InputError
from tilewright.layout.core import LayoutWarning, read, read_all
from tilewright.layout.expressions import ExpressionParser, Template
from tilewright.layout.tokens import Token, pointing
from tilewright.layout.vocabulary import Struct, Tag, UnknownName, number, ungrouped

MAX_CHARACTERS = 50_000
_MACROS = {"__CUDA_ARCH__": 800}  # the first with cp.async; #define it to take other branches
_ASSERTIONS = ("static_assert", "assert", "CUTE_STATIC_ASSERT", "CUTE_STATIC_ASSERT_V")
_PRINTS = ("print", "print_latex", "print_layout", "print_svg", "print_tensor")
_CONDITIONALS = ("#if", "#ifdef", "#ifndef")


class _Parser(ExpressionParser):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.names.update(_MACROS)
        self.values: list[Any] = []  # of each statement that has one, or the reason why it is not known

    def program(self) -> list[Any]:
        while self.token.kind != "end":
            self.statement()
        if not self.values:
            raise self.expected("a number, a tuple or a name")
        if isinstance(last := self.values[-1], UnknownName):
            raise last
        return self.values

    def statement(self) -> None:
        if self.take(";", "}"):  # a brace here ends a namespace
            return
        if self.token.kind == "directive":
            self.directive()
        elif self.take("namespace"):
            self.skip_to("{", ";")
            self.take("{")
        elif self.token.text in ("template", "struct"):
            self.struct()
        else:
            self.simple_statement()
            if not self.take(";") and self.token.kind != "end":
                raise self.expected("the end")

    def ahead(self, *texts: str) -> int:
        """The position of the next of `texts`, or of the end."""
        last = len(self.tokens) - 1
        return next((at for at in range(self.position, last) if self.tokens[at].text in texts), last)

    def skip_to(self, *texts: str) -> None:
        self.position = self.ahead(*texts)

    def simple_statement(self) -> None:
        equals = self.ahead("=", ";")
        if token := self.take(*_ASSERTIONS):
            self.assertion(token)
        elif self.take(*_PRINTS):
            self.values += [value for value in (self.bracketed("(") or ())[:1] if not isinstance(value, Tag)]
        elif self.tokens[equals].text == "=" and equals > self.position and self.tokens[equals - 1].kind == "word":
            is_number = self.token.text in ("int", "bool", "unsigned", "size_t", "int64_t", "uint32_t")
            self.position = equals + 1
            self.define(self.tokens[equals - 1], is_number)
        elif self.take("using", "printf"):
            self.skip_to(";")
        else:
            self.take("return", "typedef")
            self.values.append(self.expression())
            if self.token.kind == "word" and self.tokens[self.position + 1].text in (";", "{"):
                self.names[self.word().text] = self.values[-1]
                self.bracketed("{")

    def define(self, name: Token, is_number: bool) -> None:
        """Kernels mix run-time sizes with their layouts, so an unknown name is an error only where it is needed."""
        try:
            value = ungrouped(self.expression()) if is_number else self.expression()
        except UnknownName as reason:
            value = reason
            self.skip_to(";")
        self.names[name.text] = value
        self.values.append(value)

    def assertion(self, token: Token) -> None:
        self.last_comparison = ""
        try:
            condition, *message = self.bracketed("(") or [None]
        except UnknownName as reason:
            warn(f"an assertion was not checked: {reason}", LayoutWarning, stacklevel=2)
            self.skip_to(";")
            return
        if not self.build(token, number, condition):
            facts = [f"{self.last_comparison} is false"] if self.last_comparison else []
            raise self.error(token, ": ".join(["this assertion fails", *facts, *map(str, message)]))

    def directive(self) -> None:
        token = self.token
        self.position += 1
        if token.text == "#define":
            name = self.word()
            self.names[name.text] = 1
            if self.token.text not in (";", ""):
                self.define(name, is_number=True)
        elif token.text in _CONDITIONALS:
            while not self.holds(token):
                token = self.skip_branch("#elif", "#else", "#endif")
        elif token.text in ("#elif", "#else"):  # an earlier branch was taken
            self.skip_branch("#endif")
        elif token.text != "#endif":
            raise self.error(token, f"{token.text} is not understood; remove this line")

    def holds(self, directive: Token) -> bool:
        if directive.text in ("#else", "#endif"):
            return True
        if directive.text in ("#ifdef", "#ifndef"):
            return (self.word().text in self.names) == (directive.text == "#ifdef")
        self.in_condition = True
        condition, self.in_condition = self.expression(), False
        return bool(self.build(directive, number, condition))

    def skip_branch(self, *ends: str) -> Token:
        depth = 0
        while (token := self.token).kind != "end":
            self.position += 1
            if depth == 0 and token.text in ends:
                return token
            depth += (token.text in _CONDITIONALS) - (token.text == "#endif")
        raise self.expected("#endif")

    def struct(self) -> None:
        """Notes where the struct is. It is read each time that it is given arguments."""
        start, scope = self.position, self.names
        self.skip_to("struct", "{")
        self.require("struct")
        name = self.word()
        self.skip_to("{")
        self.require("{")
        depth = 1
        while depth:
            if self.token.kind == "end":
                raise self.expected("'}'")
            depth += (self.token.text == "{") - (self.token.text == "}")
            self.position += 1
        self.names[name.text] = Template(partial(self.instantiate, start, scope))
        hint = f"name what you want of this struct on a last line, as in `{name.text}<...>::member`"
        self.values.append(UnknownName(pointing(self.text, name.at, hint)))

    def instantiate(self, start: int, scope: MutableMapping[str, Any], arguments: tuple[Any, ...]) -> Struct:
        caller, use = (self.position, self.names, self.values), self.tokens[self.position - 1]
        members: dict[str, Any] = {}
        self.position, self.names, self.values = start, ChainMap(members, scope), []
        try:
            if (count := self.parameters(use, arguments) if self.take("template") else 0) < len(arguments):
                raise self.error(use, f"this struct takes {count} arguments, not {len(arguments)}")
            self.require("struct")
            name = self.word()
            if colon := self.take(":"):
                self.take("public")
                with self.inside(colon, "{"):
                    if isinstance(base := self.term(), Struct):
                        members.update(base.members | members)
            self.require("{")
            while not self.take("}"):
                if self.token.kind == "end":
                    raise self.expected("'}'")
                self.statement()
            return Struct(name.text, members)
        finally:
            self.position, self.names, self.values = caller

    def parameters(self, use: Token, arguments: tuple[Any, ...]) -> int:
        """Gives each of a template's parameters its argument or its default, and counts them."""
        opener, count = self.token, 0
        self.require("<")
        with self.inside(opener, ">"):
            while not self.take(">"):
                name = self.word()
                while self.token.kind == "word":
                    name = self.word()
                has_default = self.take("=")
                default = self.expression() if has_default else None
                if count >= len(arguments) and not has_default:
                    raise self.error(use, f"this struct needs an argument for {name.text}")
                self.names[name.text] = arguments[count] if count < len(arguments) else default
                self.take(",")
                count += 1
        return count


@read_all.register(str)
def _values(text: str) -> list[Any]:
    if not isinstance(text, str):
        raise InputError(f"expected text such as '(4,2):(1,4)', not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the expression has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    return _Parser(text).program()


@read.register(str)
def evaluate(text: str) -> Any:
    """The value of the last statement: a number, a tuple, one of this package's values, or None for `_`."""
    return _values(text)[-1]

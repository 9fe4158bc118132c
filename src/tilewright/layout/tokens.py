"""Pasted text as tokens, and errors that point into it."""

import re
from typing import NamedTuple

from tilewright.errors import InputError

_TOKEN = re.compile(
    r"""(?P<newline> \n )
      | (?P<skip>    [^\S\n]+ | [\ufeff\u200b`] | //[^\n]* | /\*.*?\*/ | \\\r?\n | \[\[[a-z_]+\]\]
                   | (?:typename|const|constexpr|static|inline)\b | (?:public|private):(?!:)
                   | \#[ \t]*(?:include|pragma)\b[^\n]* | \#[ \t]*define[ \t]+\w+\((?:\\\r?\n|[^\n])* )
      | (?P<directive> \#[ \t]*[a-z]+ )
      | (?P<string>  "(?:[^"\\\n]|\\.)*" )
      | (?P<integer> (?:_-?|_m)?[0-9]+ ) (?:[uUlL]{1,3}\b)?
      | (?P<mark>    o(?![A-Za-z]|_[A-Za-z]) | /(?!\*) | :: | && | \|\| | << | [=!<]= | >=(?!=)
                   | [-+*%!?.()\[\]<>{}:,;=∘] )
      | (?P<pointer> smem_ptr\s*\[\s*[0-9]{1,3}b\s*\]\s*\(\w*\) )
      | (?P<word>    [A-Za-z_]\w* )
      | (?P<other>   . )""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str
    at: int


def pointing(text: str, at: int, problem: str) -> str:
    """The problem, the line it is on, and a caret under the character."""
    start = text.rfind("\n", 0, at) + 1
    line, column = text[start:].partition("\n")[0], at - start
    left = max(0, column - 60)
    excerpt = "".join(c if c.isprintable() else " " for c in line[left : column + 40])
    where = f"line {text.count(chr(10), 0, at) + 1}, column" if "\n" in text.rstrip() else "character"
    return f"{problem}, at {where} {column + 1}:\n  {excerpt}\n  {' ' * (column - left)}^"


def tokenise(text: str) -> list[Token]:
    """A preprocessor line ends in a semicolon, like any statement."""
    tokens, in_directive = [], False
    for match in _TOKEN.finditer(text):
        kind = str(match.lastgroup)
        if kind == "other" and text.startswith("/*", match.start()):
            raise InputError(pointing(text, match.start(), "this comment is never closed"))
        if kind == "newline" and in_directive:
            tokens.append(Token("mark", ";", match.start()))
            in_directive = False
        elif kind == "directive":
            tokens.append(Token(kind, "#" + match[0][1:].strip(), match.start()))
            in_directive = True
        elif kind not in ("skip", "newline"):
            tokens.append(Token(kind, match[kind], match.start()))
    return [*tokens, Token("end", "", len(text.rstrip()))]

"""One execution of a kernel's Python. The language's values hand it their nodes, to evaluate or to record."""

from __future__ import annotations

import linecache
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

from msgspec.structs import replace

from tilewright.errors import InputError
from tilewright.scalar import expr
from tilewright.tile.meaning import Array
from tilewright.tile.program import Axes, TileNode

_OUR_FOLDERS = tuple(str(Path(file).parent) for file in (__file__, expr.__file__))
_current: ContextVar[Session] = ContextVar("session")


def users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FOLDERS):
        frame = frame.f_back
    return frame


def located(file: str, line: int, message: str) -> str:
    text = linecache.getline(file, line).strip()
    return f"{file}:{line}: {message}\n    {text}" if text else f"{file}:{line}: {message}"


def refuse(message: str) -> InputError:
    """The error for the line that the kernel is at."""
    frame = users_frame()
    return InputError(located(frame.f_code.co_filename, frame.f_lineno, message))


def current() -> Session:
    try:
        return _current.get()
    except LookupError:
        raise refuse("tiles exist only inside a function marked with @tilewright.lang.kernel") from None


class Session(ABC):
    def __init__(self) -> None:
        self.nodes: list[TileNode] = []
        self.depth = 0  # of the loops that are open
        self.has_parallel = False

    def run(self, function: Callable[[], object]) -> None:
        token = _current.set(self)
        try:
            if function() is not None:
                raise InputError("a kernel returns nothing; write its results into tensors, as in out[rows] = tile")
        finally:
            _current.reset(token)

    def add(self, node: TileNode) -> int:
        self.nodes.append(replace(node, line=users_frame().f_lineno))
        return len(self.nodes) - 1

    def describe(self, axes: Sequence[int]) -> str:
        names = [str(-axis) if axis < 0 else self.nodes[axis].text or "a loop's tiles" for axis in axes]
        return f"({', '.join(names)})"

    @abstractmethod
    def emit(self, node: TileNode) -> int: ...

    @abstractmethod
    def value(self, position: int) -> Array | None:
        """None while tracing."""

    @abstractmethod
    def iterate(self, loops: Sequence[TileNode], wrap: Callable[[list[int]], Any]) -> Iterator[Any]:
        """Runs some parallel loops, or one sequential one. `wrap` makes the loop's variables from its nodes."""

    @abstractmethod
    def merge(self, carries: Sequence[int], combine: Callable[[list[int]], Sequence[int]]) -> None: ...

    def shape(self, axes: Axes) -> tuple[int, int]:
        raise refuse("the size of a tile is the planner's to pick; use its range's `size`, which is a run-time value")

"""What the three kernels share as they are written: the walk over the program, and a tally of their cycles."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.stores import Cores
from tilewright.dtypes import FLOATS
from tilewright.hardware.tensix import Tensix
from tilewright.tile.pipeline.order import TileOrder, tile_order
from tilewright.tile.pipeline.scalars import Element, Scalars
from tilewright.tile.program import NOWHERE, TileNode
from tilewright.tile.routine import Routine, Writer
from tilewright.tile.values import Instruction, Int, IntVariable

_as_float = Instruction("__builtin_bit_cast(float, int32_t({}))", lambda _, bits: np.int32(bits).view(np.float32))


class Seating(NamedTuple):
    """With a `shared` parallel axis, each row of cores is a group that takes adjacent tiles along it."""

    machine: Tensix
    cores: Cores
    shared: int | None = None  # its place among the parallel axes

    @property
    def group_size(self) -> int:
        return 1 if self.shared is None else self.cores.across

    @property
    def groups(self) -> int:
        return self.cores.size // self.group_size

    def order(self, homes: Homes) -> TileOrder:
        order = tile_order(homes.program, self.groups, 2**62, None)
        counts = tuple(
            count // self.group_size if axis == self.shared else count for axis, count in enumerate(order.counts)
        )
        return order._replace(counts=counts)


class _Code(Writer):
    def loop(self, name: str, stop: Int, *, start: Int = 0, step: int = 1) -> AbstractContextManager[IntVariable]:  # type: ignore[override]
        return super().loop(_spelled(name), stop, start=start, step=step)

    def let(self, name: str, value: Int) -> Int:
        return super().let(_spelled(name), value)


def _spelled(name: str) -> str:
    """None can meet a word of C++, or a name of Metalium's."""
    return f"{name}_" if name.isascii() and name[:1].isalpha() else "index_"


class Kernel(ABC):
    """It runs the program once for each of its `inputs`. `cycles` and `steps` are of an average parallel iteration."""

    def __init__(self, name: str, homes: Homes, seating: Seating) -> None:
        self.homes, self.program, self.seating, self.machine = homes, homes.program, seating, seating.machine
        self.code = _Code(name, homes.integer)
        self.scalars = Scalars(self.program, self.code, self._given, self.fetch)
        self.cycles, self.steps, self._times = 0.0, 0.0, 1.0
        self.input: Int = 0
        self.worker = self.code.parameter("worker")
        self.member = self.worker % seating.group_size

    def _given(self, number: int) -> Int:
        is_real = any(
            (node.op, node.number) == ("scalar", number) and node.dtype in FLOATS for node in self.program.nodes
        )
        word = self.code.parameter(f"scalar{number}")
        return _as_float(word) if is_real else word

    @abstractmethod
    def fetch(self, load: TileNode, element: Element) -> Int: ...

    @abstractmethod
    def body(self, scope: int) -> None: ...

    @contextmanager
    def around_all(self) -> Iterator[None]:
        yield

    @contextmanager
    def around_input(self) -> Iterator[None]:
        yield

    def charge(self, cycles: float, steps: float = 1) -> None:
        self.cycles += self._times * cycles
        self.steps += self._times * steps

    @contextmanager
    def repeated(self, times: float) -> Iterator[None]:
        before, self._times = self._times, self._times * times
        yield
        self._times = before

    @contextmanager
    def counting(self, name: str, count: int) -> Iterator[Int]:
        if count == 1:
            yield 0
            return
        with self.repeated(count), self.scalars.scope(self.code.loop(name, count)) as index:
            yield index

    @contextmanager
    def loop(self, loop: int) -> Iterator[None]:
        visits = self.homes.visits
        with self.repeated(visits[loop] / (visits[self.program.scopes[loop]] or 1)), self.scalars.sequential(loop):
            yield

    def pages(self, position: int) -> int:
        return prod(self.homes.tiles(self.program[position].axes))

    def routine(self) -> Routine:
        seating, scalars = self.seating, self.scalars
        with (
            self.around_all(),
            scalars.scope(self.code.loop("input", self.code.parameter("inputs"))) as self.input,
            self.around_input(),
        ):
            if (order := seating.order(self.homes)).tiles:
                with scalars.parallel(order, self.worker // seating.group_size, seating.groups):
                    if seating.shared is not None:
                        axis = self.program.find("parallel")[seating.shared]
                        own = scalars[axis] * seating.group_size + self.member * self.program[axis].number
                        scalars.values[axis] = self.code.let("own", own)
                    self.body(NOWHERE)
        return self.code.routine()

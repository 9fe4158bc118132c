"""What the three kernels share as they are written: the walk over the program, and a tally of their cycles."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from math import prod
from typing import cast

import numpy as np

from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.seating import Blocked, Holding, Seating
from tilewright.tile.passes.work import mean_trips
from tilewright.tile.pipeline.frequency import FrequencyTracker
from tilewright.tile.pipeline.scalars import Element, Scalars
from tilewright.tile.program import NOWHERE, TileNode
from tilewright.tile.routine import Routine, Writer
from tilewright.tile.values import Instruction, Int, IntVariable

_as_float = Instruction("__builtin_bit_cast(float, int32_t({}))", lambda _, bits: np.int32(bits).view(np.float32))


class _Code(Writer):
    def loop(self, name: str, stop: Int, *, start: Int = 0, step: int = 1) -> AbstractContextManager[IntVariable]:  # type: ignore[override]
        return super().loop(_spelled(name), stop, start=start, step=step)

    def let(self, name: str, value: Int) -> Int:
        return super().let(_spelled(name), value)


def _spelled(name: str) -> str:
    """None can meet a word of C++, or a name of Metalium's."""
    return f"{name}_" if name.isascii() and name[:1].isalpha() else "index_"


class Kernel(FrequencyTracker, ABC):
    """It runs the program once for each of its `inputs`. `cycles` and `steps` are of an average parallel iteration."""

    def __init__(self, name: str, homes: Homes, seating: Seating) -> None:
        self.homes, self.program, self.seating, self.machine = homes, homes.program, seating, seating.machine
        self.code = _Code(name, homes.integer)
        super().__init__(Scalars(self.program, self.code, self._given, self.fetch))
        self.cycles = self.steps = 0.0
        self.input: Int = 0
        self.worker: Int = self.code.parameter("worker")
        self.is_inside: Int = 1
        self._counters: list[tuple[int, Int, int]] = []  # those that are open, each with its loop and its count

    def _given(self, number: int) -> Int:
        word = self.code.parameter(f"scalar{number}")
        return _as_float(word) if number in self.program.real_scalars else word

    @abstractmethod
    def fetch(self, load: TileNode, element: Element) -> Int: ...

    @abstractmethod
    def body(self, scope: int) -> None: ...

    @contextmanager
    def around_all(self) -> Iterator[None]:
        yield

    @contextmanager
    def around_slice(self, band: Int, column: Int) -> Iterator[None]:
        yield

    def charge(self, cycles: float, steps: float = 1) -> None:
        self.cycles += self.frequency * cycles
        self.steps += self.frequency * steps

    @contextmanager
    def along(self, loop: int, name: str, count: int) -> Iterator[Int]:
        """Counts through some of a parallel loop's blocks."""
        with self.repeated(1 / count), self.counting(name, count) as counter:
            self._counters.append((loop, counter, count))
            yield counter
            self._counters.pop()

    @contextmanager
    def loop(self, loop: int) -> Iterator[None]:
        with self.repeated(mean_trips(self.program, loop)), self.scalars.sequential(loop) as at:
            self._counters.append((loop, at // self.program[loop].number, self.homes.trips(loop)))
            yield
            self._counters.pop()

    def pages(self, position: int) -> int:
        return prod(self.homes.tiles(self.program[position].axes))

    def held_blocks(self, load: int) -> int:
        """The distinct blocks that one core takes of a constant."""
        assert isinstance(self.seating, Blocked)
        program, counts = self.program, self.seating.counts(self.program)
        counts |= {loop: self.homes.trips(loop) for loop in program.enclosing(load)}
        return prod(counts[loop] for loop in program.sources([load]) if loop in counts)

    def held_index(self, load: int) -> Int:
        """Which of those is the present one."""
        sources, index = self.program.sources([load]), cast(Int, 0)
        for loop, counter, count in self._counters:
            index = index * count + counter if loop in sources else index
        return index

    def holding(self, load: int) -> Holding | None:
        return self.seating.held.get(self.program[load].number) if self.program[load].op == "load" else None

    def routine(self) -> Routine:
        with (
            self.around_all(),
            self.scalars.scope(self.code.loop("input", self.code.parameter("inputs"))) as self.input,
        ):
            if self.seating.iterations(self.program):
                with self.seating.walk(self):
                    self.body(NOWHERE)
        return self.code.routine()

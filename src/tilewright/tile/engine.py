"""Simulated time, in cycles.

Events are slow, so each actor keeps a clock of its own and runs ahead of the engine's. That is exact as long as
actors meet only through counters, which remember when they reached each value. Before it books a channel that
others share, an actor lets the engine catch up.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Generator
from typing import Any, TypeAlias

import simpy

from tilewright.errors import SimulationError
from tilewright.tile.trace import Trace

Steps: TypeAlias = Generator[simpy.Event, Any, Any]
_WAITERS_SHOWN = 3


class Counter:
    """A count that only rises: a semaphore, a flag's sets, or the pages pushed into a ring."""

    __slots__ = ("_counts", "_times", "_waiters", "count", "name")

    def __init__(self, name: str) -> None:
        self.name, self.count = name, 0
        self._counts, self._times = [0], [0.0]
        self._waiters: list[tuple[int, simpy.Event]] = []

    def add(self, amount: int, at: float) -> None:
        self.count += amount
        self._counts.append(self.count)
        self._times.append(max(at, self._times[-1]))
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for count, event in waiters:
                if count <= self.count:
                    event.succeed()
                else:
                    self._waiters.append((count, event))

    def time_of(self, count: int) -> float:
        """When it reached `count`, which it must have."""
        return self._times[bisect_left(self._counts, count)]


class Channel:
    """Serves one use at a time, in the order of booking: a link, a memory bank or a pipe."""

    __slots__ = ("busy", "free_at", "name")

    def __init__(self, name: str) -> None:
        self.name, self.free_at, self.busy = name, 0.0, 0.0

    def book(self, earliest: float, cycles: float) -> float:
        """When the use ends."""
        self.free_at = (earliest if earliest > self.free_at else self.free_at) + cycles
        self.busy += cycles
        return self.free_at


class Actor:
    """One stream of instructions: the `unit` of a `place`, such as the reader of a core."""

    def __init__(self, engine: Engine, place: str, unit: str) -> None:
        self.engine, self.place, self.unit = engine, place, unit
        self.now = engine.now
        self.awaited: tuple[Counter, int] | None = None

    def __str__(self) -> str:
        return f"{self.unit} of {self.place}"

    def spend(self, cycles: float, activity: str) -> None:
        self.idle_until(self.now + cycles, activity)

    def idle_until(self, time: float, activity: str) -> None:
        if time > self.now:
            if self.engine.trace:
                self.engine.trace.add(self.place, self.unit, activity, self.now, time)
            self.now = time

    def wait(self, counter: Counter, count: int) -> Steps:
        """Until `counter` has reached `count`."""
        if counter.count < count:
            self.awaited, event = (counter, count), self.engine.events.event()
            counter._waiters.append((count, event))
            yield event
            self.awaited = None
        self.idle_until(counter.time_of(count), f"wait for {counter.name}")

    def catch_up(self, slack: float = 0.0) -> Steps:
        """Lets all that happens more than `slack` cycles before this actor's time happen."""
        if (lead := self.now - self.engine.now) > slack:
            yield self.engine.events.timeout(lead)


class Engine:
    def __init__(self, trace: Trace | None = None) -> None:
        self.events, self.trace = simpy.Environment(), trace
        self._actors: list[Actor] = []

    @property
    def now(self) -> float:
        return self.events.now

    def start(self, actor: Actor, steps: Steps) -> None:
        self._actors.append(actor)
        self.events.process(self._blamed(actor, steps))

    def run(self) -> float:
        """When the last actor ends. A broken rule or a deadlock raises SimulationError."""
        try:
            self.events.run()
        except SimulationError as fault:
            raise fault from None  # SimPy chains a copy to the original
        if stuck := self._who_waits():
            raise SimulationError("\n  ".join(["deadlock:", *stuck]))
        return max((actor.now for actor in self._actors), default=0.0)

    def _blamed(self, actor: Actor, steps: Steps) -> Steps:
        try:
            yield from steps
        except SimulationError as fault:
            raise type(fault)(f"{actor}, at cycle {actor.now:,.0f}: {fault}") from None

    def _who_waits(self) -> list[str]:
        """Actors that wait alike share a line, and the rarest waits, which tell the most, come first."""
        places: dict[tuple[str, str], list[str]] = defaultdict(list)
        for actor in self._actors:
            if actor.awaited:
                counter, count = actor.awaited
                places[actor.unit, f"{counter.name} to reach {count}, but it stays at {counter.count}"] += [actor.place]
        lines = []
        for (unit, what), where in sorted(places.items(), key=lambda entry: len(entry[1])):
            more = f" and {len(where) - _WAITERS_SHOWN} more" * (len(where) > _WAITERS_SHOWN)
            lines.append(f"{unit} of {', '.join(where[:_WAITERS_SHOWN])}{more} waits for {what}")
        return lines

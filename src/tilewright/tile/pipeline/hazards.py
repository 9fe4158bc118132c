"""Finding races: each actor knows what it has heard of the others, and each buffer who has used it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

from tilewright.errors import SimulationError
from tilewright.tile.engine import Actor, Counter, Engine, Steps
from tilewright.tile.meaning import Array

VectorClock: TypeAlias = dict["OrderedActor", int]


class Signal(Counter):
    """A counter whose arrivals carry what their senders had seen."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.clocks: list[VectorClock] = []


class OrderedActor(Actor):
    def __init__(self, engine: Engine, place: str, unit: str) -> None:
        super().__init__(engine, place, unit)
        self.clock: VectorClock = defaultdict(int, {self: 1})

    def signal(self, signal: Signal) -> None:
        signal.clocks.append(dict(self.clock))
        self.clock[self] += 1
        signal.add(1, self.now)

    def await_signal(self, signal: Signal, count: int) -> Steps:
        yield from self.wait(signal, count)
        for clock in signal.clocks[:count]:
            for actor, time in clock.items():
                self.clock[actor] = max(self.clock[actor], time)

    def check_after(self, uses: Mapping["OrderedActor", float], doing: str, done: str) -> None:
        for actor, time in uses.items():
            if self.clock[actor] < time:
                raise SimulationError(f"race: it {doing}, but nothing orders that after {actor} {done} it")


class WatchedTile:
    """One tile in shared memory. Several actors may each write a part of it."""

    def __init__(self, name: str) -> None:
        self.name, self.values = name, dict[object, Array]()
        self.writes: dict[OrderedActor, float] = {}
        self.reads: dict[OrderedActor, float] = {}

    def write(self, actor: OrderedActor, key: object, values: Array) -> None:
        actor.check_after(self.reads, f"writes {self.name}", "reads")
        self.writes[actor], self.values[key] = actor.clock[actor], values

    def read(self, actor: OrderedActor, key: object, is_finished: bool = True) -> Array:
        """One that is not finished goes on until `finish_reading`."""
        if key not in self.values:
            raise SimulationError(f"race: it reads {self.name}, which nobody has written")
        actor.check_after(self.writes, f"reads {self.name}", "writes")
        self.reads[actor] = actor.clock[actor] if is_finished else float("inf")
        return self.values[key]

    def finish_reading(self, actor: OrderedActor) -> None:
        self.reads[actor] = actor.clock[actor]

"""The scheduled program. Back ends print it, the event engine runs it, and reports draw it.

| Action | Target | |
|---|---|---|
| compute | node | Evaluates it, with the nodes that are inlined in it |
| advance | loop | Gives its carries their next values |
| acquire, fill | ring | The producer waits for an empty stage, and loads its tiles |
| wait, release | ring | A consumer waits for the next full stage, and gives back the oldest that it holds |
| hold | dot | Readies its accumulator, and any operand that comes from registers |
| issue | dot | Starts it. It goes on reading its operands, and has no result, until it is drained |
| drain | count | Waits until at most so many issued dots are unfinished |
| anchor | | Keeps a compiler from moving later arithmetic ahead of the drain before it |
| scrub | dot | Zeroes what lies past the edge of its operands in rings, and has the consumers meet if it did |
| stage | node | Writes its operands, or its partial results, to shared memory |
| sync | | All the consumers meet |
| take, give | | Consumers issue in turn, so that one's arithmetic hides behind another's products |
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.tile.memory import Region
from tilewright.tile.parts import Group, Ring, Tile
from tilewright.tile.passes.edges import Interior, TileExtents
from tilewright.tile.pipeline.order import TileOrder
from tilewright.tile.program import TileProgram


class Action(NamedTuple):
    kind: str
    target: int = 0


class Versions(NamedTuple):
    """An iteration that is run without its masks while those hide nothing."""

    interior: Interior
    body: Actions


class PipelinedLoop(NamedTuple):
    """If it runs at all: `first` for its first iteration, if there is one; `steady` for the others; then `last`."""

    loop: int
    steady: Actions
    first: Actions | None = None
    last: Actions = ()


Actions: TypeAlias = Sequence[Action | Versions | PipelinedLoop]


class SharedOperand(NamedTuple):
    """A value in shared memory. The tile's second mode is dense, and runs along the value's axis `dense_side`."""

    tile: Tile
    dense_side: int
    ring: int | None = None  # otherwise consumers stage it
    offset: int = 0  # within a stage


class RingLoad(NamedTuple):
    load: int
    operand: SharedOperand
    is_multicast: bool  # each block of the group fetches a part of it for all


class FilledRing(NamedTuple):
    ring: Ring
    loads: Sequence[RingLoad]
    stage_pitch: int

    @property
    def is_multicast(self) -> bool:
        return any(load.is_multicast for load in self.loads)


@dataclass(frozen=True)
class ScheduledProgram:
    program: TileProgram
    extents: TileExtents
    order: TileOrder
    consumers: int
    group: Group
    rings: Sequence[FilledRing]
    shared: Mapping[tuple[int, int], SharedOperand]  # by the node that reads it, and which argument it is
    prefetched: Mapping[int, SharedOperand]  # the other loads that come through rings
    regions: Mapping[object, Region]  # of each ring by its number, and of each staged operand by its key
    inlined: frozenset[int]
    accumulators: Mapping[int, int]  # dots that add into a carry in place, and that carry
    scrubbed: Mapping[int, Sequence[int]]  # for each dot, which of its operands need it
    produced: frozenset[int]  # the nodes that the producer needs
    producer: Actions
    consumer: Actions

    @property
    def shared_bytes(self) -> int:
        return max((region.end for region in self.regions.values()), default=0)

    @property
    def parts(self) -> list[Tile | Ring | Group]:
        in_rings = (tile for each in self.rings for tile in each.ring.tiles)
        staged = (operand.tile for operand in self.shared.values() if operand.ring is None)
        return [*in_rings, *staged, *(each.ring for each in self.rings), self.group]

    @property
    def takes_turns(self) -> bool:
        return Action("give") in flattened(self.consumer)

    def extent(self, axis: int) -> int:
        return self.extents.of(self.program, axis)


def flattened(actions: Actions) -> Iterator[Action]:
    for action in actions:
        if isinstance(action, Action):
            yield action
        elif isinstance(action, Versions):
            yield from flattened(action.body)
        else:
            yield from flattened([*(action.first or ()), *action.steady, *action.last])

"""Automatic placement: addresses from lifetimes."""

from collections.abc import Mapping, Sequence

from tilewright.backends.ascend.operands import Declaration, Stage
from tilewright.backends.ascend.rules import BUFFERS
from tilewright.backends.ascend.steps import pipe_barrier, tassign, touched
from tilewright.errors import InputError
from tilewright.hardware.ascend import Ascend
from tilewright.ops.tensor import round_up
from tilewright.tile.memory import Region, first_fit
from tilewright.tile.routine import Statement
from tilewright.tile.tree import Block


def stage_pitch(declared: Declaration) -> int:
    return round_up(declared.tile.nbytes, BUFFERS[declared.tile.location].alignment)


def _fit(machine: Ascend, location: str, lives: Mapping[Declaration, range]) -> dict[Declaration, Region]:
    """Sharing bytes costs a barrier, so tiles lie apart if they can."""
    buffer = BUFFERS[location]
    largest_first = dict(sorted(lives.items(), key=lambda entry: -entry[0].stages * entry[0].tile.nbytes))
    for attempt in (dict.fromkeys(lives, range(1)), largest_first):
        placed = first_fit({each: Region(each.name, 0, each.stages * stage_pitch(each)) for each in attempt}, attempt)
        if (end := max((region.end for region in placed.values()), default=0)) <= buffer.capacity(machine):
            return placed
    raise InputError(
        f"tile past its buffer's end: {', '.join(each.name for each in lives)} need {end:,} bytes of {buffer.name} "
        f"even where their lifetimes let them share, and it has {buffer.capacity(machine):,}"
    )


def place(
    machine: Ascend, declarations: Sequence[Declaration], body: Block, lasting: Sequence[Declaration]
) -> tuple[list[Statement], list[Statement]]:
    """The assignments, and the body with a barrier wherever a tile takes over another's bytes.

    A tile lives from the first outermost statement that touches it to the last, so through all of any loop.
    Other cores may write those that are `lasting` at any time.
    """
    uses = [touched([statement]) for statement in body]
    lives = {}
    for declared in declarations:
        positions = [position for position, used in enumerate(uses) if declared in used] or [0]
        lives[declared] = range(len(body) + 1) if declared in lasting else range(positions[0], positions[-1] + 1)
    assignments: list[Statement] = []
    takeovers = set()
    for location in BUFFERS:
        placed = _fit(machine, location, {each: life for each, life in lives.items() if each.tile.location == location})
        for declared, region in placed.items():
            addresses = range(region.address, region.end, stage_pitch(declared))
            assignments += [tassign(machine, Stage(declared, stage), at) for stage, at in enumerate(addresses)]
            start = lives[declared].start
            if any(region.overlaps(placed[other]) and lives[other].stop <= start for other in placed):
                takeovers.add(start)
    guarded = list(body)
    for position in sorted(takeovers, reverse=True):
        guarded.insert(position, pipe_barrier())
    return assignments, guarded

"""Automatic flags.

Where one pipe fills a tile and another then drains it, within one block and at one stage, the two hand it back and
forth with a "ready" and a "free" flag for each stage, and so run side by side. Any other tile gets a fence before
each use, which is always right and seldom fast. A step that could overtake one of its own pipe gets a barrier.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

from tilewright.backends.ascend.operands import Declaration, Stage
from tilewright.backends.ascend.rules import EVENTS, PIPES
from tilewright.backends.ascend.steps import (
    Assignment,
    PipeStep,
    drain,
    drain_if_small,
    set_flag,
    steps_in,
    touched,
    wait_flag,
)
from tilewright.tile.cpp import expression
from tilewright.tile.memory import Region
from tilewright.tile.routine import Branch, Comment, Let, Loop, Statement
from tilewright.tile.tree import Block, blocks_of, surrounded, variables_of, walk
from tilewright.tile.values import Int

_Pending: TypeAlias = frozenset[tuple[Declaration, bool]]  # tiles, and whether they are written
_FENCE = EVENTS - 1
_ANYWHERE = 2**63  # the bytes that a tile may cover when its address is known only at run time


@dataclass
class _Handover:
    """The statements of `block` that touch `tiles` take turns: the producer's, then the consumer's."""

    tiles: list[Declaration]
    block: Block
    producer: str
    consumer: str
    stage: Int

    def turns(self) -> list[list[Statement]] | None:
        users = [(statement, pipes) for statement in self.block if (pipes := _pipes([statement], self.tiles))]
        runs = [(pipes, [user for user, _ in run]) for pipes, run in groupby(users, lambda user: user[1])]
        alternating = [[self.producer], [self.consumer]] * (len(runs) // 2)
        return [run for _, run in runs] if [pipes for pipes, _ in runs] == alternating else None

    def can_share_flags_with(self, other: "_Handover") -> bool:
        def traits(each: _Handover) -> tuple[object, ...]:
            return id(each.block), each.producer, each.consumer, each.tiles[0].stages, expression(each.stage)

        joint = _Handover(self.tiles + other.tiles, self.block, self.producer, self.consumer, self.stage)
        return traits(self) == traits(other) and joint.turns() is not None


def _uses(block: Block, tiles: Sequence[Declaration]) -> Iterator[tuple[str, Stage]]:
    for step in steps_in(block):
        yield from ((step.pipe, stage) for stage in (*step.written, *step.read) if stage.declaration in tiles)


def _pipes(block: Block, tiles: Sequence[Declaration]) -> list[str]:
    """In the order of their first use."""
    return list(dict.fromkeys(pipe for pipe, _ in _uses(block, tiles)))


def _home(block: Block, declared: Declaration) -> Block:
    """The innermost block that holds every use."""
    users = [statement for statement in block if declared in touched([statement])]
    inner = [each for user in users for each in blocks_of(user) if declared in touched(each)]
    return _home(inner[0], declared) if len(users) == len(inner) == 1 else block


def _handover(body: Block, declared: Declaration) -> _Handover | None:
    if len(pipes := _pipes(body, [declared])) != 2:
        return None
    block = _home(body, declared)
    stages = [stage for _, stage in _uses(block, [declared])]
    if len({expression(stage.index) for stage in stages}) != 1:
        return None
    nested = (each for statement in block for inner in blocks_of(statement) for each in walk(inner))
    hidden = {each.variable for each in nested if isinstance(each, Let | Loop)}
    hidden |= {each.variable for each in block if isinstance(each, Loop)}
    if hidden & variables_of(stages[0].index):
        return None
    handover = _Handover([declared], block, pipes[0], pipes[1], stages[0].index)
    return handover if handover.turns() else None


def _sharers(body: Block, declarations: Sequence[Declaration]) -> dict[Declaration, list[Declaration]]:
    """For each tile whose stages move about or lie on others, the tiles that may have its bytes, itself included."""
    regions: dict[Declaration, list[Region]] = defaultdict(list)
    for each in walk(body):
        if isinstance(each, Assignment):
            where = (each.address, each.stage.tile.nbytes) if isinstance(each.address, int) else (0, _ANYWHERE)
            regions[each.stage.declaration].append(Region("", *where))

    def meet(first: Declaration, second: Declaration) -> bool:
        pairs = ((one, other) for one in regions[first] for other in regions[second] if one is not other)
        return first.tile.location == second.tile.location and any(one.overlaps(other) for one, other in pairs)

    found = {each: [other for other in declarations if meet(each, other)] for each in declarations}
    moving = {each for each in declarations if any(region.nbytes == _ANYWHERE for region in regions[each])}
    return {each: [each, *others] for each, others in found.items() if others or each in moving}


def _barriers(
    block: Block, sharers: Mapping[Declaration, list[Declaration]], found: dict[int, list[Statement]], pending: _Pending
) -> _Pending:
    """Adds those that `block` needs to `found`. Returns what the vector unit may still be using after it."""
    for statement in block:
        if isinstance(statement, Loop):
            # What one iteration leaves is among all that it touches.
            steps = [step for step in steps_in(statement.body) if step.pipe == "V"]
            pending = pending | {use for step in steps for use in _vector_uses(step, sharers)}
            _barriers(statement.body, sharers, found, pending)
        elif isinstance(statement, Branch):
            pending = frozenset().union(*(_barriers(each, sharers, found, pending) for each in blocks_of(statement)))
        elif isinstance(statement, PipeStep) and statement.pipe == "V":
            uses = _vector_uses(statement, sharers)
            clashes = any((tile, True) in pending or (writes and (tile, False) in pending) for tile, writes in uses)
            if statement.overtakes and clashes:
                found[id(statement)].append(drain("V"))
                pending = frozenset()
            pending |= uses
        elif isinstance(statement, PipeStep) and statement.overtakes:
            found[id(statement)] += drain_if_small(statement.written[0])
    return pending


def _vector_uses(step: PipeStep, sharers: Mapping[Declaration, list[Declaration]]) -> _Pending:
    uses = ((stage.declaration, stage in step.written) for stage in (*step.written, *step.read))
    return frozenset((tile, writes) for own, writes in uses for tile in sharers.get(own, [own]))


def insert_flags(body: Block, declarations: Sequence[Declaration]) -> list[Statement]:
    sharers = _sharers(body, declarations)
    handovers: list[_Handover] = []
    for found in filter(None, (_handover(body, each) for each in declarations if each not in sharers)):
        if partner := next((each for each in handovers if each.can_share_flags_with(found)), None):
            partner.tiles += found.tiles
        else:
            handovers.append(found)

    before: dict[int, list[Statement]] = defaultdict(list)
    after: dict[int, list[Statement]] = defaultdict(list)
    opening: list[Statement] = []
    closing: list[Statement] = []
    taken: Counter[frozenset[str]] = Counter()
    fenced = set(declarations)
    for each in handovers:
        ready, free = (each.producer, each.consumer), (each.consumer, each.producer)
        events = range(first := taken[frozenset(ready)], first + each.tiles[0].stages)
        if events.stop > _FENCE:
            continue
        taken[frozenset(ready)] = events.stop
        fenced -= set(each.tiles)
        opening += [set_flag(*free, event) for event in events]
        closing += [wait_flag(*free, event) for event in events]
        for turn, run in enumerate(each.turns() or ()):
            awaited, given = (ready, free) if turn % 2 else (free, ready)
            before[id(run[0])].append(wait_flag(*awaited, first + each.stage))
            after[id(run[-1])].append(set_flag(*given, first + each.stage))

    pipes: dict[Declaration, set[str]] = defaultdict(set)
    for step in steps_in(body):
        for tile in touched([step]):
            pipes[tile].add(step.pipe)
    for step in steps_in(body):
        tiles = [other for each in touched([step]) & fenced for other in sharers.get(each, [each])]
        for pipe in sorted({pipe for tile in tiles for pipe in pipes[tile]} - {step.pipe}, key=PIPES.index):
            before[id(step)] += [set_flag(pipe, step.pipe, _FENCE), wait_flag(pipe, step.pipe, _FENCE)]

    _barriers(body, sharers, before, frozenset())
    flagged = surrounded(body, lambda statement: (before[id(statement)], after[id(statement)]))
    if not opening:
        return list(flagged)
    return [Comment("Every stage starts free."), *opening, *flagged, Comment("Leave no flag set."), *closing]

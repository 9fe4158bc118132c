"""From a tile program to the actions of its producer and its consumers.

Tiles are immutable, so a load may run as far ahead as its ring allows. A product is issued as soon as its
operands have landed, and drained only when its result is needed; a stage is released once its last reader has been.
"""

from collections.abc import Sequence
from functools import lru_cache

from tilewright.errors import PlanError
from tilewright.tile.parts import Group
from tilewright.tile.passes.edges import Interior, TileExtents, ends_with_tensor, masked, with_interiors
from tilewright.tile.passes.fusion import accumulators
from tilewright.tile.pipeline.form import Action, Actions, PipelinedLoop, ScheduledProgram, Versions
from tilewright.tile.pipeline.order import TileOrder
from tilewright.tile.pipeline.placement import Placement, Workers
from tilewright.tile.program import NOWHERE, TileProgram


@lru_cache(16)  # candidates differ in much else
def _with_edges(program: TileProgram, extents: TileExtents) -> tuple[TileProgram, dict[int, Interior]]:
    return with_interiors(masked(program, extents), extents)


class _Consumer:
    """Writes the actions of one stretch of statements, keeping track of the products that are in flight."""

    def __init__(self, plan: "_Synchroniser") -> None:
        self.plan, self.actions = plan, list[Action | Versions | PipelinedLoop]()
        self.in_flight: list[tuple[int, list[int]]] = []  # each with the rings to release after it

    def do(self, kind: str, *targets: int) -> None:
        self.actions += [Action(kind, target) for target in targets]

    def drain(self, count: int) -> None:
        """The first `count` in flight."""
        if count:
            self.do("drain", len(self.in_flight) - count)
            for _, rings in self.in_flight[:count]:
                self.do("release", *rings)
            del self.in_flight[:count]

    def drain_for(self, statement: int) -> None:
        needed, into = self.plan.placement.inputs(statement), self.plan.accumulators
        awaited = [at for at, (dot, _) in enumerate(self.in_flight, 1) if dot in needed or into.get(dot) in needed]
        self.drain(max(awaited, default=0))

    def evaluate(self, statement: int) -> None:
        """For a product, all that comes before its issue."""
        prefetched = [ring for each, ring in self.plan.placement.prefetches.items() if each == statement]
        self.drain_for(statement)
        self.do("wait", *prefetched)
        if self.plan.is_staged(statement):
            self.drain(len(self.in_flight))
            self.actions += Action("sync"), Action("stage", statement), Action("sync")
        self.do("hold" if self.plan.program[statement].op == "dot" else "compute", statement)
        self.do("release", *prefetched)

    def receive(self, statement: int, has_edge: bool = True) -> None:
        """Waits for the rings that a statement is the first to read, and clears its operands' edges."""
        self.do("wait", *self.plan.rings_first_read(statement))
        if has_edge and statement in self.plan.scrubbed:
            self.do("scrub", statement)

    def issue(self, dot: int) -> None:
        self.do("issue", dot)
        self.in_flight.append((dot, self.plan.rings_last_read(dot)))

    def statement(self, statement: int) -> None:
        op = self.plan.program[statement].op
        if op == "loop":
            self.drain(len(self.in_flight))
            self.receive(statement)
            self.actions.append(self.plan.loop(statement))
            self.do("release", *self.plan.rings_last_read(statement))
            return
        self.evaluate(statement)
        if op == "dot":
            self.receive(statement)
            self.issue(statement)


class _Synchroniser:
    def __init__(self, program: TileProgram, extents: TileExtents, workers: Workers) -> None:
        self.program, self.interiors = _with_edges(program, extents)
        self.workers, self.placement = workers, Placement(self.program, extents, workers)
        self.accumulators, self.is_rotated = accumulators(self.program), False
        self.scrubbed: dict[int, list[int]] = {}
        for (dot, side), operand in self.placement.shared.items():
            load = self.program[self.program[dot].args[side]]
            if operand.ring is not None and not ends_with_tensor(self.program, extents, load, 1 - side):
                self.scrubbed.setdefault(dot, []).append(side)

    def _factor_rings(self, statement: int, end: int) -> list[int]:
        rings = (ring for ring, life in enumerate(self.placement.uses) if life[end] == statement)
        return [ring for ring in rings if ring not in self.placement.prefetches.values()]

    def rings_first_read(self, statement: int) -> list[int]:
        return self._factor_rings(statement, 0)

    def rings_last_read(self, statement: int) -> list[int]:
        return self._factor_rings(statement, 1)

    def is_staged(self, statement: int) -> bool:
        return any(reader == statement and each.ring is None for (reader, _), each in self.placement.shared.items())

    def straight(self, scope: int) -> Actions:
        consumer = _Consumer(self)
        for statement in self.placement.statements[scope]:
            consumer.statement(statement)
        consumer.drain(len(consumer.in_flight))
        return consumer.actions

    def loop(self, loop: int) -> PipelinedLoop:
        statements = self.placement.statements[loop]
        scalars = [Action("compute", each) for each in statements[: self._leading_scalars(statements)]]
        rest, advance = statements[len(scalars) :], Action("advance", loop)
        if self._is_mainloop(rest):
            return self._overlapped(loop, scalars, rest)
        if self.workers.rotate and self._may_rotate(rest):
            return self._rotated(loop, scalars, rest)
        body = self.straight(loop)[len(scalars) :]
        return PipelinedLoop(loop, [*scalars, *self._versions(loop, [*body, advance])])

    def _leading_scalars(self, statements: Sequence[int]) -> int:
        is_scalar = [each in self.program.uniform and self.program[each].op != "loop" for each in statements]
        return [*is_scalar, False].index(False)

    def _versions(self, loop: int, body: Actions) -> Actions:
        return [Versions(self.interiors[loop], body)] if loop in self.interiors else body

    def _is_mainloop(self, statements: Sequence[int]) -> bool:
        """Whether they are all products of operands in rings, which add into carries just as those are."""
        program, shared = self.program, self.placement.shared
        in_rings = all((dot, side) in shared for dot in statements for side in (0, 1))
        are_plain = all(
            dot in self.accumulators and program[dot].args[2] == self.accumulators[dot] for dot in statements
        )
        is_deep = self.placement.stages > 1
        return bool(statements) and in_rings and are_plain and is_deep and not any(map(self.is_staged, statements))

    def _overlapped(self, loop: int, scalars: Actions, dots: Sequence[int]) -> PipelinedLoop:
        """Each iteration's products are drained only once the next one's are issued."""
        consumer = _Consumer(self)
        for dot in dots:
            consumer.do("hold", dot)
            consumer.receive(dot)
            consumer.do("issue", dot)
        first = [*scalars, *consumer.actions, Action("advance", loop)]
        releases = [Action("release", ring) for dot in dots for ring in self.rings_last_read(dot)]
        return PipelinedLoop(loop, [*first, Action("drain", len(dots)), *releases], first, [Action("drain"), *releases])

    def _may_rotate(self, statements: Sequence[int]) -> bool:
        """Whether an iteration opens with a product, and closes with another whose result is only carried."""
        ops = [self.program[each].op for each in statements]
        if ops.count("dot") < 2 or ops[-1] != "dot" or "loop" in ops or any(map(self.is_staged, statements)):
            return False
        last = statements[-1]
        has_own_rings = self.rings_first_read(last) == self.rings_last_read(last)
        is_shared = any(life[0] < last <= life[1] for life in self.placement.uses if life[0] in statements)
        return last in self.accumulators and has_own_rings and not is_shared

    def _rotated(self, loop: int, scalars: Actions, statements: Sequence[int]) -> PipelinedLoop:
        """The closing product is issued behind the next iteration's opening one, and runs during its arithmetic.

        Without turns it is drained at the first reduction. Its next operand is then packed between the exponentials.
        """
        *others, closing = statements
        opening = next(each for each in others if self.program[each].op == "dot")
        self.is_rotated, has_turns = True, self.workers.turns and self.workers.consumers > 1
        depth = self.program[self.program[closing].args[0]].axes[1]
        only_last_has_edge = depth == loop and self.placement.extents.is_exact(self.program, loop)

        def iteration(is_first: bool) -> Actions:
            consumer = _Consumer(self)
            for statement in others:
                if statement != opening or is_first:
                    consumer.statement(statement)
                    if not has_turns and self.program[statement].op == "reduce" and consumer.in_flight:
                        consumer.drain(len(consumer.in_flight))
                        consumer.actions.append(Action("anchor"))
                    continue
                consumer.evaluate(opening)
                consumer.receive(opening)
                consumer.receive(closing, has_edge=not only_last_has_edge)
                consumer.actions += [Action("take")] if has_turns else []
                consumer.issue(opening)
                consumer.issue(closing)
                consumer.actions += [Action("give")] if has_turns else []
            consumer.drain(len(consumer.in_flight))
            consumer.evaluate(closing)
            return [*consumer.actions, Action("advance", loop)]

        tail = _Consumer(self)
        tail.receive(closing)
        tail.issue(closing)
        tail.drain(1)
        steady, first = (self._versions(loop, iteration(is_first)) for is_first in (False, True))
        return PipelinedLoop(loop, [*scalars, *steady], [*scalars, *first], tail.actions)

    def producer(self, scope: int, needed: set[int]) -> Actions:
        """The fills in the order of their first uses, with the scalars and loops that they need."""
        actions: list[Action | PipelinedLoop] = []
        for statement in self.placement.statements[scope]:
            prefetched = [ring for each, ring in self.placement.prefetches.items() if each == statement]
            for ring in (*prefetched, *self.rings_first_read(statement)):
                actions += Action("acquire", ring), Action("fill", ring)
            if statement in needed and self.program[statement].op == "loop":
                actions.append(
                    PipelinedLoop(statement, [*self.producer(statement, needed), Action("advance", statement)])
                )
            elif statement in needed and statement in self.program.uniform:
                actions.append(Action("compute", statement))
        return actions


def scheduled(program: TileProgram, extents: TileExtents, workers: Workers, order: TileOrder) -> ScheduledProgram:
    plan = _Synchroniser(program, extents, workers)
    program, placement = plan.program, plan.placement
    consumer = plan.straight(NOWHERE)
    if workers.rotate and not plan.is_rotated:
        raise PlanError(
            "rotate needs a loop that opens with one product, and closes with another that only accumulates"
        )
    if workers.paired is not None:
        axis = program.find("parallel")[workers.paired]
        if axis in program.sources(program.find("loop")):
            raise PlanError("paired blocks must run the same steps, but a loop's bounds differ between them")
        if any(axis not in program[store].axes for store in program.find("store")):
            raise PlanError("the last of the paired blocks may have no tile, so each store must run along their axis")
        if not any(ring.is_multicast for ring in placement.rings):
            raise PlanError("paired blocks would have no operand in common that TMA can multicast")
    loads = [fill.load for ring in placement.rings for fill in ring.loads]
    needed = program.sources([*loads, *(loop for load in loads for loop in program.enclosing(load))])
    is_paired = workers.paired is not None
    return ScheduledProgram(
        program,
        extents,
        order,
        workers.consumers,
        Group("blocks of a cluster", m=2 if is_paired else 1, multicast=is_paired),
        placement.rings,
        placement.shared,
        placement.prefetched,
        placement.regions(),
        frozenset(placement.inlined),
        plan.accumulators,
        plan.scrubbed,
        frozenset(needed),
        plan.producer(NOWHERE, needed) if loads else (),
        consumer,
    )

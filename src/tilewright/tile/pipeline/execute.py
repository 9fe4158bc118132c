"""Runs a scheduled program on the event engine, with whole tiles as a device has them, and with every use checked.

Each consumer computes all of every value, and the first of a block stores them. What is checked is the program's
order: a race, a deadlock, a result used before it is drained, or a tile outside its memory raises SimulationError.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tilewright.errors import SimulationError
from tilewright.tile import meaning
from tilewright.tile.engine import Engine, Steps
from tilewright.tile.meaning import Array
from tilewright.tile.memory import misplacement
from tilewright.tile.pipeline.form import Action, Actions, PipelinedLoop, ScheduledProgram, Versions
from tilewright.tile.pipeline.hazards import OrderedActor, Signal, WatchedTile
from tilewright.tile.program import TileNode


class _Block:
    def __init__(self, plan: ScheduledProgram, rank: int, group: list["_Block"]) -> None:
        self.rank, self.group = rank, group
        stages = [(number, stage) for number, each in enumerate(plan.rings) for stage in range(each.ring.stages)]
        names = {(ring, stage): f"stage {stage} of the {plan.rings[ring].ring.name}" for ring, stage in stages}
        self.full = {key: Signal(f"{name} to be full") for key, name in names.items()}
        self.empty = {key: Signal(f"{name} to be empty") for key, name in names.items()}
        self.stages = {key: WatchedTile(name) for key, name in names.items()}
        self.staging = WatchedTile("the staged tiles")  # which may share their bytes
        self.meeting = Signal("the consumers' meeting")
        self.turns = [Signal(f"the turn of consumer {number}") for number in range(plan.consumers)]


class _Worker(OrderedActor):
    """A producer has no `number`."""

    def __init__(self, run: "_Run", block: _Block, place: str, number: int | None) -> None:
        super().__init__(run.engine, place, "producer" if number is None else f"consumer {number}")
        self.run, self.plan, self.program, self.block, self.number = run, run.plan, run.plan.program, block, number
        self.values: dict[int, Array] = {}
        self.shortcuts: dict[int, int] = {}
        self.counts: Counter[tuple[str, int]] = Counter()  # of each action so far
        self.held: dict[int, tuple[list[Array | None], int]] = {}
        self.in_flight: list[tuple[int, list[WatchedTile]]] = []

    def shape(self, node: TileNode) -> tuple[int, int]:
        return self.plan.extent(node.axes[0]), self.plan.extent(node.axes[1])

    def count(self, axis: int) -> int:
        """Of the tile's elements that lie before its edge."""
        if axis < 0:
            return -axis
        loop = self.program[axis]
        return max(0, min(loop.number, int((self.values[loop.args[1]] - self.values[axis]).item())))

    def value(self, position: int) -> Array:
        if any(position in (dot, self.plan.accumulators.get(dot)) for dot, _ in self.in_flight):
            raise SimulationError(f"race: it uses the product of line {self.program[position].line} before it is done")
        return self.evaluate(position) if position in self.plan.inlined else self.values[position]

    def evaluate(self, position: int) -> Array:
        node, shape = self.program[position], self.shape(self.program[position])
        if position in self.shortcuts:
            return np.broadcast_to(self.value(self.shortcuts[position]), shape)
        if node.op == "scalar":
            return meaning.held([[self.run.scalars[node.number]]], node.dtype)
        if (position, 0) in self.plan.shared:
            return meaning.evaluate(node, [self.block.staging.read(self, (position, 0))], shape)
        if self.number is not None and (operand := self.plan.prefetched.get(position)):
            tile = self._held_stage(operand.ring or 0).read(self, operand.offset)
            return tile if operand.dense_side else tile.T
        args = [self.value(arg) for arg in node.args]
        if node.op != "load":
            return meaning.evaluate(node, args, shape)
        return meaning.load(node, args, shape, self.run.tensors[node.number])

    def compute(self, position: int) -> None:
        node = self.program[position]
        if node.op == "store":
            shape = self.count(node.axes[0]), self.count(node.axes[1])
            args = [self.value(arg)[: shape[0], : shape[1]] for arg in node.args]
            if not self.number and not meaning.store(node, args, shape, *self.run.output(node.number)):
                raise SimulationError(f"race: line {node.line} writes an element for the second time")
        elif node.op != "parallel":
            self.values[position] = self.evaluate(position)

    def _stage(self, ring: int, use: int) -> tuple[tuple[int, int], int]:
        """The stage of a ring's `use`, counted from 0, and how often that stage has been used before."""
        round_, stage = divmod(use, self.plan.rings[ring].ring.stages)
        return (ring, stage), round_

    def _sharers(self, ring: int) -> list[_Block]:
        return self.block.group if self.plan.rings[ring].is_multicast else [self.block]

    def fill(self, ring: int) -> None:
        key, filled = self._stage(ring, self.counts["fill", ring])[0], self.plan.rings[ring]
        for load, operand, is_multicast in filled.loads:
            tile = self.evaluate(load)
            for block in self.block.group if is_multicast else [self.block]:
                block.stages[key].write(self, operand.offset, tile if operand.dense_side else tile.T)
        for block in self._sharers(ring):
            self.signal(block.full[key])

    def _held_stage(self, ring: int) -> WatchedTile:
        if self.counts["wait", ring] <= self.counts["release", ring]:
            raise SimulationError(f"race: it reads the {self.plan.rings[ring].ring.name}, but holds no stage of it")
        return self.block.stages[self._stage(ring, self.counts["wait", ring] - 1)[0]]

    def _place(self, dot: int, side: int) -> tuple[WatchedTile, object]:
        _, _, ring, offset = self.plan.shared[dot, side]
        return (self.block.staging, (dot, side)) if ring is None else (self._held_stage(ring), offset)

    def hold(self, dot: int) -> None:
        node = self.program[dot]
        is_in_place = node.args[2:] == (self.plan.accumulators.get(dot),)
        args = [
            None if (dot, side) in self.plan.shared or (side == 2 and is_in_place) else self.value(arg)
            for side, arg in enumerate(node.args)
        ]
        self.held[dot] = args, self.count(self.program[node.args[0]].axes[1])

    def scrub(self, dot: int) -> Steps:
        depth = self.held[dot][1]
        if depth < self.plan.extent(self.program[self.program[dot].args[0]].axes[1]):
            yield from self.meet()
            for side in self.plan.scrubbed[dot]:
                place, key = self._place(dot, side)
                tile = place.values[key].copy()
                (tile if self.plan.shared[dot, side].dense_side != side else tile.T)[:, depth:] = 0
                place.write(self, key, tile)
            yield from self.meet()

    def issue(self, dot: int) -> None:
        node, args, places = self.program[dot], list(self.held[dot][0]), []
        for side in (side for side in (0, 1) if (dot, side) in self.plan.shared):
            place, key = self._place(dot, side)
            tile = place.read(self, key, is_finished=False)
            args[side] = tile if self.plan.shared[dot, side].dense_side else tile.T
            places.append(place)
        home = self.plan.accumulators.get(dot, dot)
        operands = [self.values[home] if arg is None else arg for arg in args]
        self.values[home] = meaning.evaluate(node, operands, self.shape(node))
        self.in_flight.append((dot, places))

    def drain(self, pending: int) -> None:
        while len(self.in_flight) > pending:
            for place in self.in_flight.pop(0)[1]:
                if not any(place in places for _, places in self.in_flight):
                    place.finish_reading(self)

    def meet(self) -> Steps:
        self.counts["meet", 0] += 1
        self.signal(self.block.meeting)
        yield from self.await_signal(self.block.meeting, self.counts["meet", 0] * self.plan.consumers)

    def act(self, action: Action) -> Steps:
        kind, target = action
        block, done, number = self.block, self.counts[action], self.number or 0
        match kind:
            case "acquire":
                key, round_ = self._stage(target, self.counts["fill", target])
                yield from self.await_signal(
                    block.empty[key], round_ * self.plan.consumers * len(self._sharers(target))
                )
            case "wait":
                key, round_ = self._stage(target, done)
                yield from self.await_signal(block.full[key], (round_ + 1) * len(self._sharers(target)))
            case "release":
                key = self._stage(target, done)[0]
                if any(block.stages[key] in places for _, places in self.in_flight):
                    raise SimulationError(f"race: it releases {block.stages[key].name}, which a product still reads")
                for sharer in self._sharers(target):
                    self.signal(sharer.empty[key])
            case "stage":
                for (reader, side), operand in self.plan.shared.items():
                    if reader == target and operand.ring is None:
                        block.staging.write(self, (reader, side), self.value(self.program[reader].args[side]))
            case "advance":
                carried = self.program.carried[target].items()
                updated = [(carry, value) for carry, value in carried if value not in self.plan.accumulators]
                self.values |= {carry: self.value(value) for carry, value in updated if self._computes(carry)}
            case "sync":
                yield from self.meet()
            case "scrub":
                yield from self.scrub(target)
            case "take":
                yield from self.await_signal(block.turns[number], done + 1)
            case "give":
                self.signal(block.turns[(number + 1) % self.plan.consumers])
            case "anchor":
                pass
            case _:
                getattr(self, kind)(target)
        self.counts[action] += 1

    def _computes(self, carry: int) -> bool:
        return self.number is not None or carry in self.plan.produced

    def perform(self, actions: Actions) -> Steps:
        for action in actions:
            if isinstance(action, Versions):
                self.shortcuts = action.interior.shortcuts if self.values[action.interior.condition].item() else {}
                yield from self.perform(action.body)
                self.shortcuts = {}
            elif isinstance(action, PipelinedLoop):
                yield from self.loop(action)
            else:
                yield from self.act(action)

    def loop(self, loop: PipelinedLoop) -> Steps:
        node = self.program[loop.loop]
        for carry in filter(self._computes, self.program.carried[loop.loop]):
            self.values[carry] = self.value(self.program[carry].args[0])
        first, stop = (int(self.values[arg].item()) for arg in node.args)
        starts = range(first, stop, node.number)
        for start in starts:
            self.values[loop.loop] = np.array([[start]])
            yield from self.perform(loop.first if loop.first is not None and start == starts[0] else loop.steady)
        yield from self.perform(loop.last if starts else ())

    def work(self, tiles: Sequence[int]) -> Steps:
        plan, order = self.plan, self.plan.order
        if plan.takes_turns and self.number == plan.consumers - 1:
            self.signal(self.block.turns[0])
        for tile in tiles:
            for number, (axis, at) in enumerate(
                zip(self.program.find("parallel"), order.coordinates(tile), strict=True)
            ):
                at = 2 * at + self.block.rank if number == order.paired else at
                self.values[axis] = np.array([[at * self.program[axis].number]])
            yield from self.perform(plan.producer if self.number is None else plan.consumer)
        held = [
            each.ring.name
            for ring, each in enumerate(plan.rings)
            if self.counts["wait", ring] != self.counts["release", ring]
        ]
        if held or self.in_flight or self.counts["take", 0] != self.counts["give", 0]:
            raise SimulationError(f"it ends out of step with the {held[0] if held else 'products or the turns'}")


class _Run:
    def __init__(self, plan: ScheduledProgram, tensors: Sequence[Array], scalars: Sequence[float]) -> None:
        self.plan, self.tensors, self.scalars, self.engine = plan, tensors, scalars, Engine()
        self.writes: dict[int, Array] = {}

    def output(self, slot: int) -> tuple[Array, Array]:
        return self.tensors[slot], self.writes.setdefault(slot, np.zeros(self.tensors[slot].shape, np.int32))


def execute(
    plan: ScheduledProgram, tensors: Sequence[Array], scalars: Sequence[float], capacity: int, groups: int = 2
) -> None:
    """`groups` of blocks share the tiles. With few of them, the rings wrap round even in a small problem."""
    staged = [[region] for key, region in plan.regions.items() if not isinstance(key, int)]
    for other in staged or [[]]:
        if fault := misplacement(
            [*(plan.regions[ring] for ring in range(len(plan.rings))), *other], "shared memory", capacity
        ):
            raise SimulationError(fault)
    for key, operand in plan.shared.items():
        room = plan.regions[key].nbytes if operand.ring is None else plan.rings[operand.ring].stage_pitch
        if operand.offset + operand.tile.nbytes > room:
            raise SimulationError(
                f"overrun: {operand.tile} ends at byte {operand.offset + operand.tile.nbytes:,} of {room:,}"
            )
    run = _Run(plan, tensors, scalars)
    for number in range(groups):
        group: list[_Block] = []
        group += [_Block(plan, rank, group) for rank in range(plan.group.size)]
        tiles = list(plan.order.taken_by(number, groups))
        for block in group:
            for role in (None, *range(plan.consumers)):
                worker = _Worker(run, block, f"block {number * len(group) + block.rank}", role)
                run.engine.start(worker, worker.work(tiles))
    run.engine.run()

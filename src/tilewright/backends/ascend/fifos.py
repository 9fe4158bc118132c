"""The handover between a cube core and its two vector cores: PTO's TPipe, with TPUSH, TPOP and TFREE.

On A2 a tile goes through a ring of slots in global memory. A pop loads it into its landing tile and frees the slot,
and a wait holds up all that the core issues later. On A5 a push writes straight into the landing tile, which is the
only slot, and a wait holds up one pipe.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.core import AiCore, Held
from tilewright.backends.ascend.operands import Slot, Stage
from tilewright.backends.ascend.rules import GENERATIONS, VECTOR_CORES, one_of
from tilewright.backends.ascend.steps import PipeStep, expect, step
from tilewright.dtypes import DType
from tilewright.errors import SimulationError
from tilewright.hardware.ascend import Ascend
from tilewright.tile.values import Call, Instruction

MOST_FIFOS = 7  # each takes two of the 16 flags between cores
_SLOTS_IN_MEMORY = 4


@dataclass(frozen=True, eq=False)
class Fifo:
    """Tiles arrive in `landing`. If `is_split`, each vector core has half of the rows, or else the first has all."""

    name: str
    number: int
    machine: Ascend
    landing: Stage
    is_split: bool

    @property
    def to_vector(self) -> bool:
        return self.landing.tile.location == "Vec"

    @property
    def is_on_chip(self) -> bool:
        return GENERATIONS[self.machine.generation].hands_over_on_chip

    @property
    def lanes(self) -> int:
        return VECTOR_CORES if self.is_split else 1

    @property
    def slots(self) -> int:
        return 1 if self.is_on_chip else _SLOTS_IN_MEMORY

    @property
    def slot_bytes(self) -> int:
        return self.landing.tile.nbytes * (self.lanes if self.to_vector and not self.is_on_chip else 1)

    @property
    def workspace_bytes(self) -> int:
        """For one cube core."""
        return 0 if self.is_on_chip else self.slots * self.slot_bytes

    @property
    def cpp_type(self) -> str:
        direction = f"Direction::DIR_{'C2V' if self.to_vector else 'V2C'}"
        alone = ", true" if self.is_on_chip and not self.is_split else ""
        return f"TPipe<{2 * self.number}, {direction}, {self.slot_bytes}, {self.slots}, 1{alone}>"

    def spelling(self, name: str, stage: Stage | None = None) -> str:
        split = f"TileSplitAxis::TILE_{'UP_DOWN' if self.is_split else 'NO_SPLIT'}"
        if stage is None:
            return f"{name}<{self.name}_t, {split}>({self.name})"
        return f"{name}<{self.name}_t, {stage.declaration.name}_t, {split}>({self.name}, {{0}})"


@dataclass
class Queue:
    """One FIFO as it runs. For each core at either end: when it pushed each tile, and what; or when it freed each."""

    pushed: list[list[tuple[float, NDArray[Any] | None]]]
    freed: list[list[float]]
    popped: list[int] = field(default_factory=lambda: [0] * VECTOR_CORES)

    @staticmethod
    def of(fifo: Fifo) -> "Queue":
        producers, consumers = (1, fifo.lanes) if fifo.to_vector else (fifo.lanes, 1)
        return Queue([[] for _ in range(producers)], [[] for _ in range(consumers)])


def _hold(core: AiCore, fifo: Fifo, pipe: str, time: float) -> None:
    for each in [core.pipes[pipe]] if fifo.is_on_chip else core.pipes.values():
        each.idle_until(time, f"wait for {fifo.name}")


def _waiting(plain: PipeStep, before: Any) -> PipeStep:
    """The step, after a wait that may give way to the other cores."""

    def effect(core: AiCore, slot: Slot) -> Iterator[str]:
        yield from before(core)
        plain.instruction.effect(core, slot)

    instruction = Instruction(plain.instruction.spelling, effect)
    return PipeStep(instruction, plain.arguments, plain.pipe, plain.written, plain.read, plain.cycles)


def tpush(fifo: Fifo, source: Stage) -> PipeStep:
    tile, landing, routes = source.tile, fifo.landing.tile, fifo.machine.routes
    one_of("location", tile.location, ["Acc" if fifo.to_vector else "Vec"], f"the source of TPUSH into {fifo.name}")
    one_of("dtype", tile.dtype, [landing.dtype], f"the source of TPUSH into {fifo.name}")
    if not fifo.to_vector:
        one_of("layout", tile.layout, ["NZ" if fifo.is_on_chip else "ND"], f"TPUSH on {fifo.machine.name}")
    whole, part = (tile, landing) if fifo.to_vector else (landing, tile)
    fits = whole.dims == (part.dims[0] * fifo.lanes, part.dims[1])
    expect(fits, f"{fifo.lanes} vector cores with {part.dims} each do not make the cube's {whole.dims}")
    pipe = "FIX" if fifo.to_vector else "MTE3"
    to_vector = fifo.machine.vector.from_l0c if fifo.is_on_chip else routes.from_l0c
    route = to_vector if fifo.to_vector else routes.from_ub
    cycles, period = route.cycles(tile.nbytes), fifo.slots if fifo.slots <= 2 else fifo.slots // 2

    def wait_for_room(core: AiCore) -> Iterator[str]:
        """Slots are given back a period at a time."""
        queue = core.queues[fifo]
        if (needed := len(queue.pushed[core.half]) // period * period + period - fifo.slots) > 0:
            while min(map(len, queue.freed)) < needed:
                yield f"room in {fifo.name}"
            _hold(core, fifo, pipe, max(times[needed - 1] for times in queue.freed))

    def effect(core: AiCore, held: Held) -> float:
        expect(held.dims == tile.dims, f"a FIFO takes whole tiles, and this is bound to {held.dims}")
        core.queues[fifo].pushed[core.half].append(
            (core.pipes[pipe].now + cycles, held.read() if core.with_data else None)
        )
        return cycles

    plain = step("TPUSH", pipe, effect, source, spelling=fifo.spelling("TPUSH", source), writes=(), cycles=cycles)
    return _waiting(plain, wait_for_room)


def _reader(fifo: Fifo) -> str:
    return "V" if fifo.to_vector else "MTE1"


def tpop(fifo: Fifo) -> PipeStep:
    pipe, routes = _reader(fifo) if fifo.is_on_chip else "MTE2", fifo.machine.routes
    route = routes.to_ub if fifo.to_vector else routes.to_l1
    cycles = 0 if fifo.is_on_chip else route.cycles(fifo.landing.tile.nbytes)

    def wait_for_tile(core: AiCore) -> Iterator[str]:
        queue = core.queues[fifo]
        while min(map(len, queue.pushed)) <= (index := queue.popped[core.half]):
            yield f"a tile in {fifo.name}"
        _hold(core, fifo, pipe, max(parts[index][0] for parts in queue.pushed))

    def effect(core: AiCore, held: Held) -> float:
        queue = core.queues[fifo]
        index, queue.popped[core.half] = queue.popped[core.half], queue.popped[core.half] + 1
        if core.with_data:
            values = np.concatenate([parts[index][1] for parts in queue.pushed])
            held.write(np.split(values, len(queue.freed))[core.half])
            if min(queue.popped[: len(queue.freed)]) > index:
                for parts in queue.pushed:
                    parts[index] = parts[index][0], None
        if not fifo.is_on_chip:
            queue.freed[core.half].append(core.pipes[pipe].now + cycles)
        return cycles

    plain = step("TPOP", pipe, effect, fifo.landing, spelling=fifo.spelling("TPOP", fifo.landing), cycles=cycles)
    return _waiting(plain, wait_for_tile)


def tfree(fifo: Fifo) -> Call:
    """A2's pop has freed its slot already, but the same source serves both."""

    def effect(core: AiCore) -> None:
        if fifo.is_on_chip:
            queue, site = core.queues[fifo], core.held(fifo.landing.declaration[0]).site
            if len(queue.freed[core.half]) == queue.popped[core.half]:
                raise SimulationError(f"TFREE({fifo.name}) has no TPOP before it")
            reader = core.pipes[_reader(fifo)]
            if any(count > reader.seen[pipe] for pipe, count in site.reads.items()):
                raise SimulationError(f"missing flag: TFREE({fifo.name}) waits only for {reader.unit} to have read it")
            queue.freed[core.half].append(reader.now)
            core.held(fifo.landing.declaration[0]).memory.forget(*site.region[1:])

    return Instruction(lambda: fifo.spelling("TFREE"), effect)()


def check_landing(landing: Stage) -> None:
    tile = landing.tile
    one_of("location", tile.location, ["Vec", "Mat"], "the tile in which a FIFO lands")
    one_of("layout", tile.layout, ["ND" if tile.location == "Vec" else "NZ"], "the tile in which a FIFO lands")
    if tile.location == "Vec":
        one_of("dtype", tile.dtype, [DType.f32, DType.i32], "sums that land in Vec")

"""A program with its kernels built and its constants in place."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

from tilewright.graph.nodes import ContractionNode, Foreign
from tilewright.graph.program import GraphProgram, Step
from tilewright.graph.views import Buffer, View
from tilewright.planning.schedule import AnySchedule, Kernel
from tilewright.runtime.arrays import HOST, library_of
from tilewright.runtime.memory import Allocation, Constants

Place = tuple[int, int]  # the slot of a block, and the bytes past its address


class _Call(NamedTuple):
    """A foreign node's results go into the slots `results`. The slots `spent` are needed no more after it."""

    action: Kernel | Foreign
    places: Sequence[Place]
    results: Sequence[int]
    spent: list[int]


@lru_cache(1024)
def _kernel(schedule: AnySchedule, device: int) -> Kernel:
    return schedule.build(device)


def _distinct_code(program: GraphProgram) -> list[AnySchedule]:
    schedules = dict.fromkeys(step.schedule for step in program.steps if step.schedule)
    return list({tuple(schedule.sources().values()): schedule for schedule in schedules}.values())


class Executable:
    """A run is given blocks for the graph's inputs, for its `results`, and for the arena, in that order."""

    def __init__(self, program: GraphProgram, constants: Constants) -> None:
        self.program, self._constants, graph = program, constants, program.graph
        self.results = list(dict.fromkeys(view.buffer for view in graph.outputs.values()))
        given = [*(view.buffer for view in graph.inputs.values()), *self.results]
        self._places: dict[Buffer, Place] = {buffer: (slot, 0) for slot, buffer in enumerate(given)}
        self._places |= {buffer: (len(given), offset) for buffer, offset in program.arena.offsets.items()}
        self.faults = constants.memory.faults
        self._places |= {buffer: (len(given) + 1, self.faults.offset_of(buffer)) for buffer in graph.faults}
        self._first_own_slot = len(given) + 2
        self._own: list[Allocation] = []

        device = constants.memory.device
        with ThreadPoolExecutor() as pool:  # NVRTC compiles on all cores while the weights are laid out
            early = _distinct_code(program) if device != HOST else []
            pending = [pool.submit(_kernel, schedule, device.number) for schedule in early]
            arguments = [self._arguments(step) for step in program.steps]
            for compilation in pending:
                compilation.result()
        constants.memory.synchronize()
        users, spent = graph.users(), defaultdict[int, list[int]](list)
        self._calls = []
        for position, (step, (places, results)) in enumerate(zip(program.steps, arguments, strict=True)):
            for view, slot in zip(step.node.writes, results, strict=False):
                if slot >= self._first_own_slot:
                    spent[users[view.buffer][-1]].append(slot)
            action = step.node if isinstance(step.node, Foreign) else _kernel(step.schedule, device.number)
            self._calls.append(_Call(action, places, results, spent[position]))
        self._owners, self._addresses = [block.owner for block in self._own], [block.address for block in self._own]

    def _keep(self, block: Allocation) -> Place:
        self._own.append(block)
        return self._first_own_slot + len(self._own) - 1, 0

    def _start(self, buffer: Buffer) -> Place:
        if buffer not in self._places:
            self._places[buffer] = self._keep(
                self._constants.plain(buffer) if buffer.constant else Allocation(None, 0, 0)
            )
        return self._places[buffer]

    def _place(self, view: View) -> Place:
        slot, offset = self._start(view.buffer)
        return slot, offset + view.offset * view.dtype.itemsize

    def _arguments(self, step: Step) -> tuple[list[Place], list[int]]:
        node = step.node
        if isinstance(node, Foreign):
            results = [self._start(view.buffer)[0] for view in node.writes]
            return [self._start(view.buffer) for view in node.reads], results
        if not isinstance(node, ContractionNode):
            places = [*map(self._place, (*node.operands, node.out))]
        else:
            weights, target = step.weights, self.program.target
            b = self._keep(self._constants.prepacked(weights, node.groups, target)) if weights else self._place(node.b)
            places = [self._place(node.a), b, *map(self._place, (node.out, *node.operands))]
        return [*places, self._start(step.workspace)] if step.workspace else places, []

    def run(self, addresses: Sequence[int], stream: int, owners: Sequence[Any] = ()) -> list[Any]:
        """`owners` are the arrays at the `addresses`, which only foreign nodes need. Returns them, and our own."""
        owners = [*(owners or addresses), None, *self._owners]
        addresses = [*addresses, self.faults.address, *self._addresses]
        for action, places, results, spent in self._calls:
            if isinstance(action, Foreign):
                located = zip(action.reads, places, strict=True)
                arrays = action.call(
                    *(self._constants.memory.array(owners[slot], view, at) for view, (slot, at) in located)
                )
                for slot, array, view in zip(results, arrays, action.writes, strict=True):
                    owners[slot] = array
                    addresses[slot] = library_of(type(array)).address(array) if view.size else 0
            else:
                action(tuple([addresses[slot] + offset for slot, offset in places]), (), stream)
            for slot in spent:
                owners[slot] = None
        return owners

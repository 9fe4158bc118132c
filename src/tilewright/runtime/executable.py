"""A launch list with its constants in place. Its kernels are built as sizes come that need them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tilewright.graph.checks import Bounds
from tilewright.graph.nodes import Foreign
from tilewright.graph.views import View
from tilewright.hardware.machine import Cpu, Machine
from tilewright.planning.schedule import Command, Kernel
from tilewright.runtime.arrays import library_of
from tilewright.runtime.launch_list import Fault, LaunchList, Lowering, Place
from tilewright.runtime.machines import linker_of
from tilewright.runtime.memory import Allocation, Constants
from tilewright.runtime.regions import Calls, Region, Regions
from tilewright.runtime.variants import LinkedVariant, Variant
from tilewright.sizes import Guard, Numbers, Trace, evaluator

_MOST_VARIANTS = 256  # of one op
_VARYING = 3  # an op with so many variants will need more


class Kernels:
    """The variants of each op of a launch list. The `lowering` plans others, within the list's own `guards`."""

    def __init__(
        self,
        launches: LaunchList,
        machine: Machine,
        lowering: Callable[[], Lowering],
        guards: Iterable[Guard] = (),
        known: Sequence[Iterable[Region[Variant]]] = (),
    ) -> None:
        self.launches, self.machine, self._lowering = launches, machine, lowering
        self.variants = [Regions(_MOST_VARIANTS, each, guards) for each in known or [()] * launches.ops]
        self._plans = [partial(self._plan, op) for op in range(launches.ops)]

    @staticmethod
    def of(lowering: Lowering, guards: Iterable[Guard] = ()) -> "Kernels":
        return Kernels(lowering.launches, lowering.layout.target.machine, lambda: lowering, guards)

    def _plan(self, op: int, trace: Trace) -> Variant:
        return self._lowering().variant(op, trace)

    def likely_commands(self, numbers: Numbers) -> list[Command]:
        """Of the ops whose sizes have been seen to vary."""
        varying = (op for op, own in enumerate(self.variants) if len(own.regions) >= _VARYING)
        return [command for op in varying for command in self._lowering().likely_commands(op, numbers)]

    def at(self, numbers: Numbers) -> list[Region[Variant]]:
        return [regions.get(numbers, plan) for regions, plan in zip(self.variants, self._plans, strict=True)]

    def cover(self, calls: Calls) -> Iterator[Region[Variant]]:
        for regions, plan in zip(self.variants, self._plans, strict=True):
            yield from (region for region, _ in regions.cover(calls, plan))


def sources_of(variants: Iterable[Region[Variant]]) -> list[str]:
    return list(dict.fromkeys(command.source for variant in variants for command in variant.value.commands))


class _Foreign(NamedTuple):
    call: Callable[..., Sequence[Any]]
    reads: tuple[View, ...]
    sizes: tuple[int, ...]  # of what it writes


class Executable:
    def __init__(self, kernels: Kernels, constants: Constants) -> None:
        self.kernels, self.memory, self._constants = kernels, constants.memory, constants
        self._linked: WeakKeyDictionary[Region[Variant], LinkedVariant] = WeakKeyDictionary()
        self.blocks: list[Allocation] | None = None
        launches = kernels.launches

        def action(own: int | Foreign) -> int | _Foreign:
            return own if isinstance(own, int) else _Foreign(own.call, own.reads, tuple(v.size for v in own.writes))

        calls = [(action(call.action), call.places, call.results, call.spent) for call in launches.calls]
        extents = [check.extent if isinstance(check, Bounds) else 0 for _, check in launches.faults]
        self._evaluate = evaluator((calls, extents, launches.arena_bytes))
        self.fault_offsets = [self.memory.faults.offset_of(fault) for fault in launches.faults]

    def _place_constants(self) -> None:
        if self.blocks is None:
            stored, machine = self.kernels.launches.blocks, self.kernels.machine
            blocks = [self._constants.get(*each, machine) if each else Allocation(None, 0, 0) for each in stored]
            self.memory.synchronize()
            self.owners, self.addresses = [block.owner for block in blocks], [block.address for block in blocks]
            self.blocks = blocks

    def link(self, variants: Sequence[Region[Variant]], numbers: Numbers | None = None) -> None:
        """A call that must wait for NVRTC also builds and loads what others are likely to need, on all cores."""
        machine, missing = self.kernels.machine, [each for each in variants if each not in self._linked]
        sources = [] if isinstance(machine, Cpu) else sources_of(missing)
        linker = linker_of(machine)
        if self.blocks is None or not all(map(partial(linker.is_compiled, machine), sources)):
            likely = self.kernels.likely_commands(numbers) if numbers and sources and self.blocks is not None else []
            sources = list({*sources, *(command.source for command in likely)})
            with ThreadPoolExecutor(1) as thread:
                compilation = sources and thread.submit(linker.compile_all, sources, machine, int)
                self._place_constants()
                if compilation:
                    compilation.result()
            if likely:
                linker.link(likely, self.memory.device.number)
        for variant in missing:
            self._linked[variant] = LinkedVariant(variant.value, machine, self.memory.device.number)

    def at(self, numbers: Numbers) -> "Run":
        variants = self.kernels.at(numbers)
        if self.blocks is None or not all(map(self._linked.__contains__, variants)):
            self.link(variants, numbers)
        sized = [self._linked[variant].at(numbers) for variant in variants]
        workspace_bytes = max((needed for _, needed in sized), default=0)
        return Run(self, numbers, [kernel for kernel, _ in sized], workspace_bytes, *self._evaluate(numbers))


class Run:
    """An executable at the sizes of one call. It is given blocks for the inputs, the results and the arena."""

    def __init__(
        self,
        executable: Executable,
        numbers: Numbers,
        kernels: Sequence[Kernel],
        workspace_bytes: int,
        calls: Sequence[tuple[int | _Foreign, Sequence[Place], Sequence[int], Sequence[int]]],
        extents: Sequence[int],
        activation_bytes: int,
    ) -> None:
        self.executable, self.numbers, self._kernels, self._calls = executable, numbers, kernels, calls
        self._workspace_offset, self.arena_bytes = activation_bytes, activation_bytes + workspace_bytes
        faults = zip(executable.fault_offsets, executable.kernels.launches.faults, extents, strict=True)
        self.checks = {
            offset: Fault(name, Bounds(extent, check.from_end) if isinstance(check, Bounds) else check)
            for offset, (name, check), extent in faults
        }

    def __call__(
        self,
        addresses: Sequence[int],
        stream: int,
        owners: Sequence[Any] = (),
        mark: Callable[[], object] | None = None,
    ) -> list[Any]:
        """`owners` are the arrays at the `addresses`, which only foreign nodes need. Returns them, and our own.

        `mark` is called after each launch.
        """
        executable, kernels = self.executable, self._kernels
        memory, words = executable.memory, executable.memory.faults.address
        faults = [words + offset for offset in executable.fault_offsets]
        owners = [*(owners or addresses), None, *faults, *executable.owners]
        addresses = [*addresses, addresses[-1] + self._workspace_offset, *faults, *executable.addresses]
        for action, places, results, spent in self._calls:
            if isinstance(action, int):
                kernels[action](tuple([addresses[slot] + offset for slot, offset in places]), (), stream)
            else:
                located = zip(action.reads, places, strict=True)
                arrays = action.call(self.numbers, *[memory.array(owners[s], view, at) for view, (s, at) in located])
                for slot, array, size in zip(results, arrays, action.sizes, strict=True):
                    owners[slot] = array
                    addresses[slot] = library_of(type(array)).address(array) if size else 0
            for slot in spent:
                owners[slot] = None
            if mark:
                mark()
        return owners

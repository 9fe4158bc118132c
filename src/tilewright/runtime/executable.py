"""A launch list with its constants in place. Its kernels are built as sizes come that need them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import le
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tilewright.errors import InputError, PlanError
from tilewright.graph.checks import Bounds
from tilewright.graph.nodes import Foreign
from tilewright.graph.views import View
from tilewright.hardware.machine import Cpu, Machine
from tilewright.planning.schedule import Kernel
from tilewright.runtime.arrays import library_of
from tilewright.runtime.launch_list import Fault, LaunchList, Lowering, Place
from tilewright.runtime.machines import linker_of
from tilewright.runtime.memory import Allocation, Constants
from tilewright.runtime.regions import Calls, Region, Regions
from tilewright.runtime.variants import LinkedVariant, Variant
from tilewright.sizes import Guard, Numbers, Trace, evaluator

_MOST_VARIANTS = 256  # of one op
_MOST_LIKELY_CALLS = 1 << 16
# After so many calls that had to plan, others are planned ahead: by a call that waits for NVRTC anyway, or by any.
_VARYING, _TRAFFIC = 3, 8


class Kernels:
    """The variants of each op of a launch list. The `lowering` plans others, within the list's own `guards`."""

    def __init__(
        self,
        launches: LaunchList,
        machine: Machine,
        lowering: Callable[[], Lowering],
        guards: Sequence[Guard] = (),
        known: Sequence[Iterable[Region[Variant]]] = (),
    ) -> None:
        self.launches, self.machine, self._lowering = launches, machine, lowering
        self.variants = [Regions(_MOST_VARIANTS, each, guards) for each in known or [()] * launches.ops]
        self._region = Region(tuple(guards), None)
        self._novel: list[Numbers] = []  # the last calls that had to plan
        self._foreseen: Numbers = ()  # the largest call that was planned ahead
        self._plans = [partial(self._plan, op) for op in range(launches.ops)]

    @staticmethod
    def of(lowering: Lowering, guards: Sequence[Guard] = ()) -> "Kernels":
        return Kernels(lowering.launches, lowering.layout.target.machine, lambda: lowering, guards)

    def _plan(self, op: int, trace: Trace) -> Variant:
        return self._lowering().variant(op, trace)

    def at(self, numbers: Numbers) -> list[Region[Variant]]:
        return [regions.find(numbers) or self._planned(op, numbers) for op, regions in enumerate(self.variants)]

    def _planned(self, op: int, numbers: Numbers) -> Region[Variant]:
        if numbers not in self._novel:
            self._novel = [numbers, *self._novel][:_TRAFFIC]
        return self.variants[op].get(numbers, self._plans[op])

    def likely(self, numbers: Numbers, least_novel: int) -> list[Region[Variant]]:
        """If this call and enough others had to plan, the variants of every narrow bucket around their sizes."""
        if numbers not in (novel := self._novel) or len(novel) < least_novel:
            return []
        if self._foreseen and all(map(le, numbers, self._foreseen)):
            return []
        calls = Calls.like(novel, _MOST_LIKELY_CALLS)
        self._foreseen = calls.largest()
        calls, likely = calls.where(self._region.admitted(calls)), list[Region[Variant]]()
        for op, regions in enumerate(self.variants):
            if self._lowering().has_narrow_buckets(op, numbers) and len(regions.regions) < _MOST_VARIANTS:
                with suppress(InputError, PlanError):  # sizes that nobody has asked for may be too large
                    likely += (region for region, _ in islice(regions.cover(calls, self._plans[op]), _MOST_VARIANTS))
        return likely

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

    def _is_compiled(self, variants: Iterable[Region[Variant]]) -> bool:
        machine = self.kernels.machine
        return all(linker_of(machine).is_compiled(machine, source) for source in sources_of(variants))

    def link(self, variants: Sequence[Region[Variant]]) -> None:
        """NVRTC compiles on all cores, while the constants are placed."""
        machine, missing = self.kernels.machine, [each for each in variants if each not in self._linked]
        sources = [] if isinstance(machine, Cpu) or self._is_compiled(missing) else sources_of(missing)
        with ThreadPoolExecutor(1) as thread:
            compilation = sources and thread.submit(linker_of(machine).compile_all, sources, machine, int)
            self._place_constants()
            if compilation:
                compilation.result()
        for variant in missing:
            self._linked[variant] = LinkedVariant(variant.value, machine, self.memory.device.number)

    def at(self, numbers: Numbers) -> "Run":
        variants = self.kernels.at(numbers)
        if (missing := [each for each in variants if each not in self._linked]) or self.blocks is None:
            if not isinstance(self.kernels.machine, Cpu):
                missing += self.kernels.likely(numbers, _TRAFFIC if self._is_compiled(missing) else _VARYING)
            self.link(list(dict.fromkeys(missing)))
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

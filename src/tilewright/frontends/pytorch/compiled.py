"""One traced graph as something to call. It is planned once for each region of sizes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from tilewright.frontends.pytorch.capture import capture
from tilewright.frontends.pytorch.frozen import FrozenWeights, Weights, constants_on
from tilewright.frontends.pytorch.importer import (
    UPDATES,
    Alias,
    Imported,
    Opaque,
    TracedOutput,
    import_graph,
    left_whole,
)
from tilewright.frontends.pytorch.memory import Boxed, TorchMemory
from tilewright.frontends.pytorch.symbols import RoundedSizes, Symbols, numbers_of
from tilewright.frontends.pytorch.traced import Untranslatable, is_ours, is_symbolic, storage_of
from tilewright.graph.nodes import Foreign
from tilewright.graph.program import GraphLayout, Target
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor
from tilewright.runtime.arrays import HOST, library_of
from tilewright.runtime.cuda import graphs
from tilewright.runtime.executable import Executable, Kernels
from tilewright.runtime.launch_list import Lowering, results_of
from tilewright.runtime.log import CHOICES, log
from tilewright.runtime.machines import backend_of, find_machine
from tilewright.runtime.regions import Region, Regions
from tilewright.runtime.replay import Replay, Replays
from tilewright.sizes import Numbers, Trace, evaluator

IS_FORWARD = "tilewright_is_forward"  # a key of a graph's `meta`
_MOST_REGIONS, _MANY_ALIKE = 256, 4


def graph_device(module: Any) -> Any:
    """The accelerator that the graph uses, if any."""
    devices = (node.meta["val"].device for node in module.graph.nodes if torch.is_tensor(node.meta.get("val")))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class _Result(NamedTuple):
    """It is a `value`, or else comes from the `source` at `position`: whole, or as the view that `part` gives."""

    source: str | None
    position: int = 0
    part: tuple[Any, ...] | None = None
    value: Any = None


class _Planned:
    """For a region of sizes."""

    def __init__(
        self, imported: Imported, memory: TorchMemory, may_capture: bool, overrides: Mapping[str, object]
    ) -> None:
        graph, results, self.opaque, updates = imported
        machine = find_machine(None, memory.device if memory.device.kind in ("cpu", "cuda") else HOST)
        layout = GraphLayout.of(graph, Target(machine, backend_of(machine)), overrides)
        self.lowering, self.memory, nodes = Lowering(layout), memory, layout.graph.nodes
        log(CHOICES, f"a model of {len(nodes)} steps on {machine.name}")
        self.executable: Executable | None = None
        self.positions = [int(name) for name in graph.inputs]
        slots = {buffer: slot for slot, buffer in enumerate(results_of(layout), len(self.positions))}
        results = [
            Alias(updates[at]) if at in updates and result.view.buffer not in slots else result
            for at, result in enumerate(results)
        ]
        whole = {each.view.buffer: each for each in results if isinstance(each, TracedOutput) and each.is_whole}
        layouts = [whole[b].layout if b in whole else Tensor.dense(b.dtype, [b.size]) for b in slots]

        def described(result: Any) -> _Result:
            if isinstance(result, TracedOutput):
                part = result.layout.shape, result.layout.strides, result.view.offset
                return _Result("block", slots[result.view.buffer], None if result in whole.values() else part)
            if isinstance(result, Alias):
                return _Result(
                    "argument",
                    result.argument,
                    (result.layout.shape, result.layout.strides, result.offset) if result.layout else None,
                )
            return (
                _Result("box", slots[result.view.buffer]) if isinstance(result, Opaque) else _Result(None, value=result)
            )

        distinct = {id(result): described(result) for result in results}
        numbers = {key: number for number, key in enumerate(distinct)}
        self.order = [numbers[id(result)] for result in results]
        self.at = evaluator(([(each.dtype, each.shape, each.strides) for each in layouts], list(distinct.values())))
        self.has_foreign_nodes = any(isinstance(node, Foreign) for node in nodes)
        is_plain = all(node.is_plain for node in nodes if isinstance(node, Foreign))
        is_plain &= not any(isinstance(result, Opaque) for result in results)
        is_plain &= len(nodes) > 1  # a lone launch gains nothing
        self.may_capture = may_capture and is_plain and memory.device.kind == "cuda"


class _Sized:
    """For the sizes of one call."""

    def __init__(self, region: Region[_Planned], numbers: Numbers) -> None:
        self.plan, self.memory = plan, memory = region.value, region.value.memory
        if plan.executable is None:
            plan.executable = Executable(Kernels.of(plan.lowering, region.guards), constants_on(memory.native))
        self.run, self.faults = plan.executable.at(numbers), plan.executable.memory.faults
        layouts, self.results = plan.at(numbers)
        distinct = {each: library_of(torch.Tensor).allocator(Tensor(*each), memory.device) for each in set(layouts)}
        self.allocators = [distinct[each] for each in layouts]
        self.replays = Replays() if plan.may_capture else None

    def _record(self, addresses: Sequence[int], stream: int, owners: Sequence[Any]) -> Replay:
        if self.plan.has_foreign_nodes:
            return capture(self.memory, lambda: self.run(addresses, self.memory.stream(), owners))
        return graphs.record(partial(self.run, addresses), stream, self.memory.device.number)

    def __call__(self, arguments: Sequence[Any], addresses: list[int]) -> list[Any]:
        """`addresses` are those of the arguments that are ours."""
        run, memory, positions, opaque = self.run, self.memory, self.plan.positions, self.plan.opaque
        if memory.device != HOST:
            self.faults.raise_earlier(run.checks)
        arena = memory.lend_arena(run.arena_bytes)
        fresh = [*(allocate() for allocate in self.allocators), arena.owner]
        owners = [*map(arguments.__getitem__, positions), *fresh]
        if opaque:
            owners[: len(positions)] = [Boxed(arguments[at]) if at in opaque else arguments[at] for at in positions]
            addresses = [0 if at in opaque else arguments[at].data_ptr() for at in positions]
        addresses += [array.data_ptr() for array in fresh]
        stream = memory.stream()
        if self.replays and not torch.cuda.is_current_stream_capturing():
            record = partial(self._record, addresses, stream, owners)
            self.replays.run((stream, *addresses), partial(run, addresses, stream, owners), record)
        else:
            owners = run(addresses, stream, owners)
        memory.take_back(arena)
        if memory.device == HOST:
            self.faults.raise_any(run.checks)
        made = [_made(result, arguments, owners) for result in self.results]
        return [made[number] for number in self.plan.order]


def _made(result: _Result, arguments: Sequence[Any], owners: Sequence[Any]) -> Any:
    source, position, part, value = result
    if source == "block":
        return owners[position].as_strided(*part) if part else owners[position]
    if source == "argument":
        base = arguments[position]
        return base.as_strided(part[0], part[1], base.storage_offset() + part[2]) if part else base
    return owners[position].value if source == "box" else value


def _numbered(parts: Mapping[int, Sequence[int]]) -> tuple[dict[int, int], tuple[int, ...]]:
    """Where each argument's numbers start among the call's, and those.

    Dynamo gives each layer's cache a length of its own. Many arguments that are alike are taken to stay so, and share
    their numbers, so that the layers share their ops.
    """
    counts, starts, firsts, numbers = Counter(parts.values()), dict[Sequence[int], int](), {}, list[int]()
    for position, own in parts.items():
        if own not in starts or counts[own] < _MANY_ALIKE:
            starts[own] = len(numbers)
            numbers += own
        firsts[position] = starts[own]
    return firsts, tuple(numbers)


class Compiled:
    """`frozen` are the positions of the arguments that are parameters and buffers to fold.

    A forward graph that we cannot take raises `Untranslatable` before it runs, as eager mode can still stand in for it.
    """

    def __init__(
        self, module: Any, frozen: Sequence[int], is_inference: bool, may_capture: bool, overrides: Mapping[str, object]
    ) -> None:
        self.module, self.may_capture, self.overrides = module, may_capture and is_inference, overrides
        self._boxed_call = True  # AOTAutograd then passes one list
        self.memory = TorchMemory(graph_device(module))
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.tensors = [position for position, value in enumerate(traced) if is_ours(value, self.memory.native)]
        fixed = (position for position in self.tensors if not is_symbolic(traced[position]))
        self.tokens = [position for position in fixed if traced[position].shape == (0,)]
        self.frozen = FrozenWeights(module, [position for position in self.tensors if position in frozen])
        scalars = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
        self.scalars = [position for position, value in enumerate(traced) if isinstance(value, scalars)]
        # Dynamo's guards hold what was traced as a fixed size. Gradients come with no guards.
        self.varying = [
            position
            for position, value in enumerate(traced)
            if torch.is_tensor(value) and value.layout is torch.strided
            if is_symbolic(value) or (not is_inference and position in self.tensors)
        ]
        self.offsets = [at for at in self.varying if not isinstance(traced[at].storage_offset(), int)]
        self.updated = [position for position in module.meta.get(UPDATES, {}).values() if position in self.tensors]
        self.unfrozen = [position for position in self.tensors if position not in frozen or position in self.updated]
        self.rounded = RoundedSizes(module)
        self.traced_sharers = self._sharers(traced)

    def _sharers(self, arguments: Sequence[Any]) -> int:
        """How many arguments lie in the storage of those that are updated. No guard says when more do."""
        updated = {storage_of(arguments[position]) for position in self.updated}
        return sum(storage_of(arguments[position]) in updated for position in self.unfrozen) if updated else 0

    def _sized(self, arguments: Sequence[Any], weights: Weights, misalignments: object, has_aliases: bool) -> _Sized:
        integers = [position for position in self.scalars if type(arguments[position]) is int]
        parts = {position: numbers_of(arguments[position]) for position in (*integers, *self.varying)}
        firsts, numbers = _numbered(parts)
        numbers += self.rounded.at(parts)
        others = (repr(arguments[position]) for position in self.scalars if position not in parts)
        regions = weights.plans.get(
            (misalignments, has_aliases, *firsts.items(), *others), partial(Regions, _MOST_REGIONS)
        )

        def plan(trace: Trace) -> _Planned:
            symbols, device = Symbols(trace, firsts, self.rounded.exprs), self.memory.native
            try:
                imported = import_graph(
                    self.module, arguments, weights.constants, device, device.type == "cpu", symbols
                )
            except Untranslatable as reason:
                if self.module.meta.get(IS_FORWARD):
                    raise
                imported = left_whole(self.module, len(arguments), reason)
            if has_aliases:  # an update in place could change what is yet to be read
                imported = imported._replace(graph=replace(imported.graph, updates={}))
            return _Planned(imported, self.memory, self.may_capture, self.overrides)

        return _Sized(regions.get(numbers, plan), numbers)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        for position in self.tokens:  # what orders side effects is traced as an empty tensor, and passed as None
            if arguments[position] is None:
                arguments[position] = torch.empty(0, device=self.memory.native)
        addresses = [arguments[position].data_ptr() for position in self.tensors]
        weights = self.frozen.of(arguments)
        misalignments = reduce(or_, addresses, 0) % MAX_ALIGNMENT and tuple(each % MAX_ALIGNMENT for each in addresses)
        has_aliases = self._sharers(arguments) > self.traced_sharers
        key = (
            misalignments,
            has_aliases,
            *[repr(arguments[position]) for position in self.scalars],  # 0.0 equals −0.0
            *[(arguments[position].shape, arguments[position].stride()) for position in self.varying],
            *[arguments[position].storage_offset() for position in self.offsets],
        )
        run: _Sized = weights.runs.get(key, partial(self._sized, arguments, weights, misalignments, has_aliases))
        return run(arguments, addresses)

"""One traced graph as something to call. It is planned again for each set of sizes, from the same kernels."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import torch

from tilewright.frontends.pytorch.frozen import constants_on, freezer
from tilewright.frontends.pytorch.importer import Alias, Imported, Opaque, TracedOutput, import_graph
from tilewright.frontends.pytorch.memory import Boxed, TorchMemory
from tilewright.frontends.pytorch.stretches import stretches
from tilewright.frontends.pytorch.traced import is_ours, is_symbolic
from tilewright.graph.nodes import Foreign
from tilewright.graph.program import Target, schedule_graph
from tilewright.graph.views import Constant
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor
from tilewright.runtime.arrays import HOST, Device, library_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.log import CHOICES, log
from tilewright.runtime.machines import backend_of, find_machine
from tilewright.runtime.recent import Recent
from tilewright.runtime.replay import Replay, Replays

_REMEMBERED_SIZES, _REMEMBERED_WEIGHTS = 1024, 8


def graph_device(module: Any) -> Any:
    """The accelerator that the graph uses, if any."""
    devices = (node.meta["val"].device for node in module.graph.nodes if torch.is_tensor(node.meta.get("val")))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


# For each stream that graphs are replayed on: the stream to capture on, and a graph whose memory later ones share.
_captures: dict[tuple[Device, int], tuple[Any, Any]] = {}


def _capture(executable: Executable, memory: TorchMemory, addresses: list[int], owners: list[Any]) -> Replay:
    """Not through torch.cuda.graph, which empties the allocator's cache and so changes the next addresses."""
    graph = torch.cuda.CUDAGraph()
    key, alone = (memory.device, memory.stream()), (torch.cuda.Stream(memory.native), None)
    side, first = _captures.get(key, alone)
    with torch.cuda.stream(side):
        graph.capture_begin(pool=first and first.pool(), capture_error_mode="thread_local")
        try:
            executable.run(addresses, memory.stream(), owners)
        finally:
            graph.capture_end()
    _captures.setdefault(key, (side, graph))
    replay: Replay = graph.replay
    return replay


class _Specialised:
    def __init__(self, imported: Imported, memory: TorchMemory, may_capture: bool) -> None:
        graph, self.results, self.opaque = imported
        machine = find_machine(None, memory.device if memory.device.kind in ("cpu", "cuda") else HOST)
        program = schedule_graph(graph, Target(machine, backend_of(machine)), {})
        log(CHOICES, f"a model of {len(program.steps)} steps on {machine.name}")
        self.executable, self.memory = Executable(program, constants_on(memory.native)), memory
        self.positions, self.arena_bytes = [int(name) for name in graph.inputs], program.arena.nbytes
        self.slots = {buffer: len(self.positions) + slot for slot, buffer in enumerate(self.executable.results)}
        whole = {each.view.buffer: each for each in self.results if isinstance(each, TracedOutput) and each.is_whole}
        layouts = [whole[b].layout if b in whole else Tensor.dense(b.dtype, [b.size]) for b in self.slots]
        self.whole = set(whole.values())
        self.allocators = [library_of(torch.Tensor).allocator(layout, memory.device) for layout in layouts]
        is_plain = all(node.is_plain for node in program.graph.nodes if isinstance(node, Foreign))
        is_plain &= not any(isinstance(result, Opaque) for result in self.results)
        is_plain &= len(program.steps) > 1  # a lone launch gains nothing
        self.replays = Replays() if may_capture and is_plain and memory.device.kind == "cuda" else None

    def __call__(self, arguments: Sequence[Any], addresses: list[int]) -> list[Any]:
        """`addresses` are those of the arguments that are ours."""
        arena = self.memory.lend_arena(self.arena_bytes)
        fresh = [*(allocate() for allocate in self.allocators), arena.owner]
        owners = [*map(arguments.__getitem__, self.positions), *fresh]
        if self.opaque:
            owners[: len(self.positions)] = [
                Boxed(arguments[at]) if at in self.opaque else arguments[at] for at in self.positions
            ]
            addresses = [0 if at in self.opaque else arguments[at].data_ptr() for at in self.positions]
        addresses += [array.data_ptr() for array in fresh]
        stream = self.memory.stream()
        if self.replays and not torch.cuda.is_current_stream_capturing():
            directly = partial(self.executable.run, addresses, stream, owners)
            self.replays.run(
                (stream, *addresses), directly, partial(_capture, self.executable, self.memory, addresses, owners)
            )
        else:
            owners = self.executable.run(addresses, stream, owners)
        self.memory.take_back(arena)
        return [self._result(result, arguments, owners) for result in self.results]

    def _result(self, result: Any, arguments: Sequence[Any], owners: Sequence[Any]) -> Any:
        if isinstance(result, TracedOutput):
            owner, layout = owners[self.slots[result.view.buffer]], result.layout
            return owner if result in self.whole else owner.as_strided(layout.shape, layout.strides, result.view.offset)
        if isinstance(result, Alias):
            base, part = arguments[result.argument], result.layout
            return base.as_strided(part.shape, part.strides, base.storage_offset() + result.offset) if part else base
        return owners[self.slots[result.view.buffer]].value if isinstance(result, Opaque) else result


class Compiled:
    """`frozen` are the positions of the arguments whose values never change."""

    def __init__(self, module: Any, frozen: Sequence[int], is_inference: bool, may_capture: bool) -> None:
        self.module, self.may_capture = module, may_capture and is_inference
        self._boxed_call = True  # AOTAutograd then passes one list
        self.memory = TorchMemory(graph_device(module))
        self.parts, self.freeze = list(stretches(module)), freezer()
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.tensors = [position for position, value in enumerate(traced) if is_ours(value, self.memory.native)]
        self.frozen = [slot for slot, position in enumerate(self.tensors) if position in frozen]
        self.numbers = [
            position
            for position, value in enumerate(traced)
            if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
        ]
        # Dynamo's guards hold what was traced as a fixed size. Gradients come with no guards.
        self.varying = [position for position in self.tensors if not is_inference or is_symbolic(traced[position])]
        self.specialised = Recent[_Specialised](_REMEMBERED_SIZES)
        self.weights = Recent[Mapping[int, Constant]](_REMEMBERED_WEIGHTS)

    def _specialise(self, arguments: Sequence[Any], weights_key: tuple[int, ...]) -> _Specialised:
        positions = [self.tensors[slot] for slot in self.frozen]
        frozen = self.weights.get(weights_key, lambda: {at: self.freeze(arguments[at]) for at in positions})
        imported = import_graph(self.module, self.parts, arguments, frozen, self.memory.native)
        return _Specialised(imported, self.memory, self.may_capture)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        addresses = [arguments[position].data_ptr() for position in self.tensors]
        # Dynamo reuses a graph for other modules of one class, so frozen weights are told apart by their addresses.
        weights_key = tuple(map(addresses.__getitem__, self.frozen))
        key = (
            weights_key,
            reduce(or_, addresses, 0) % MAX_ALIGNMENT and tuple(address % MAX_ALIGNMENT for address in addresses),
            *(arguments[position] for position in self.numbers),
            *((arguments[position].shape, arguments[position].stride()) for position in self.varying),
        )
        return self.specialised.get(key, partial(self._specialise, arguments, weights_key))(arguments, addresses)

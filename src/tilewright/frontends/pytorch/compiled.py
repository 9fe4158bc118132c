"""One traced graph as something to call. It is planned again for each set of sizes, from the same kernels."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import torch

from tilewright.frontends.pytorch.capture import capture
from tilewright.frontends.pytorch.frozen import FrozenWeights, Weights, constants_on
from tilewright.frontends.pytorch.importer import Alias, Imported, Opaque, TracedOutput, import_graph
from tilewright.frontends.pytorch.memory import Boxed, TorchMemory
from tilewright.frontends.pytorch.stretches import stretches
from tilewright.frontends.pytorch.traced import is_ours, is_symbolic
from tilewright.graph.nodes import Foreign
from tilewright.graph.program import Target, schedule_graph
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor
from tilewright.runtime.arrays import HOST, library_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.log import CHOICES, log
from tilewright.runtime.machines import backend_of, find_machine
from tilewright.runtime.replay import Replays


def graph_device(module: Any) -> Any:
    """The accelerator that the graph uses, if any."""
    devices = (node.meta["val"].device for node in module.graph.nodes if torch.is_tensor(node.meta.get("val")))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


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
        self.executable.faults.raise_any()  # of an earlier call on a GPU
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
            record = partial(capture, self.memory, lambda: self.executable.run(addresses, self.memory.stream(), owners))
            self.replays.run((stream, *addresses), directly, record)
        else:
            owners = self.executable.run(addresses, stream, owners)
        self.memory.take_back(arena)
        if self.memory.device == HOST:
            self.executable.faults.raise_any()
        made = {id(result): self._result(result, arguments, owners) for result in self.results}
        return [made[id(result)] for result in self.results]

    def _result(self, result: Any, arguments: Sequence[Any], owners: Sequence[Any]) -> Any:
        if isinstance(result, TracedOutput):
            owner, layout = owners[self.slots[result.view.buffer]], result.layout
            return owner if result in self.whole else owner.as_strided(layout.shape, layout.strides, result.view.offset)
        if isinstance(result, Alias):
            base, part = arguments[result.argument], result.layout
            return base.as_strided(part.shape, part.strides, base.storage_offset() + result.offset) if part else base
        return owners[self.slots[result.view.buffer]].value if isinstance(result, Opaque) else result


class Compiled:
    """`frozen` are the positions of the arguments that are parameters and buffers to fold."""

    def __init__(self, module: Any, frozen: Sequence[int], is_inference: bool, may_capture: bool) -> None:
        self.module, self.may_capture = module, may_capture and is_inference
        self._boxed_call = True  # AOTAutograd then passes one list
        self.memory = TorchMemory(graph_device(module))
        self.parts = list(stretches(module))
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.tensors = [position for position, value in enumerate(traced) if is_ours(value, self.memory.native)]
        self.frozen = FrozenWeights([position for position in self.tensors if position in frozen])
        self.numbers = [
            position
            for position, value in enumerate(traced)
            if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
        ]
        # Dynamo's guards hold what was traced as a fixed size. Gradients come with no guards.
        self.varying = [position for position in self.tensors if not is_inference or is_symbolic(traced[position])]

    def _specialise(self, arguments: Sequence[Any], weights: Weights) -> _Specialised:
        frozen = weights.constants
        imported = import_graph(self.module, self.parts, arguments, frozen, self.memory.native)
        return _Specialised(imported, self.memory, self.may_capture)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        addresses = [arguments[position].data_ptr() for position in self.tensors]
        weights = self.frozen.of(arguments)
        key = (
            reduce(or_, addresses, 0) % MAX_ALIGNMENT and tuple(address % MAX_ALIGNMENT for address in addresses),
            *(arguments[position] for position in self.numbers),
            *((arguments[position].shape, arguments[position].stride()) for position in self.varying),
        )
        plan: _Specialised = weights.plans.get(key, partial(self._specialise, arguments, weights))
        return plan(arguments, addresses)

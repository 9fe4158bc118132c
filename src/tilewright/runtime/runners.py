"""Three ways to feed an executable whose nodes are all ours, by where it runs and where its arrays are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from tilewright.dtypes import DType
from tilewright.graph.nodes import Graph
from tilewright.ops.tensor import Tensor, round_up
from tilewright.runtime.arrays import HOST, Device, Library, array_at
from tilewright.runtime.executable import Run
from tilewright.runtime.memory import roomy
from tilewright.runtime.profile import Timeline
from tilewright.runtime.replay import Replays

_STAGED_ALIGNMENT = 256


class Interface(NamedTuple):
    """An input is its name, the bytes from its first element back to its block, and that block's. Outputs are dense."""

    inputs: tuple[tuple[str, int, int], ...]
    outputs: tuple[tuple[str, DType, tuple[int, ...]], ...]

    @staticmethod
    def of(graph: Graph) -> "Interface":
        inputs = ((name, -x.offset * x.dtype.itemsize, x.buffer.nbytes) for name, x in graph.inputs.items())
        return Interface(tuple(inputs), tuple((name, x.dtype, x.shape) for name, x in graph.outputs.items()))


class Runner(ABC):
    """Takes the address of each input's first element, and returns the outputs by name."""

    def __init__(self, run: Run, interface: Interface, library: Library, where: Device) -> None:
        self.run, self.interface, self.library, self.memory = run, interface, library, run.executable.memory
        kinds = {name: (dtype, shape) for name, dtype, shape in interface.outputs}
        layouts = {kind: Tensor.dense(*kind) for kind in set(kinds.values())}  # a decoder has many caches alike
        allocators = {kind: library.allocator(layout, where) for kind, layout in layouts.items()}
        self.layouts = {name: layouts[kind] for name, kind in kinds.items()}
        self.allocators = {name: allocators[kind] for name, kind in kinds.items()}

    def __call__(self, addresses: Sequence[int], timeline: Timeline | None = None) -> dict[str, Any]:
        outputs = {name: allocate() for name, allocate in self.allocators.items()}
        starts = [address + start for address, (_, start, _) in zip(addresses, self.interface.inputs, strict=True)]
        self.feed(starts, [self.library.address(array) for array in outputs.values()], timeline)
        return outputs

    @abstractmethod
    def feed(self, inputs: list[int], outputs: list[int], timeline: Timeline | None) -> None: ...


class _OnHost(Runner):
    def feed(self, inputs: list[int], outputs: list[int], timeline: Timeline | None) -> None:
        arena = self.memory.lend_arena(self.run.arena_bytes)
        addresses = [*inputs, *outputs, arena.address]
        if timeline:
            timeline.on_host(self.run, addresses)
        else:
            self.run(addresses, 0)
        self.memory.take_back(arena)
        self.memory.faults.raise_any(self.run.checks)


class _OnGpu(Runner):
    """The arena comes from the caller's library, which keeps it in the order of the caller's stream."""

    def __init__(self, run: Run, interface: Interface, library: Library, where: Device) -> None:
        super().__init__(run, interface, library, where)
        self.replays, self.stream = Replays(), library.stream_getter(where)
        self.new_arena = library.allocator(Tensor.dense(DType.u8, [roomy(run.arena_bytes)]), where)

    def feed(self, inputs: list[int], outputs: list[int], timeline: Timeline | None) -> None:
        self.memory.faults.raise_earlier(self.run.checks)
        arena = self.new_arena()
        self.launch((*inputs, *outputs, self.library.address(arena)), self.stream(), timeline)

    def launch(self, addresses: tuple[int, ...], stream: int, timeline: Timeline | None) -> None:
        from tilewright.runtime.cuda.device import is_capturing
        from tilewright.runtime.cuda.graphs import record

        enqueue, number = partial(self.run, addresses), self.memory.device.number
        if timeline:
            timeline.on_gpu(self.run, addresses, stream)
        elif is_capturing(stream, number):
            enqueue(stream)
        else:
            self.replays.run((addresses, stream), partial(enqueue, stream), partial(record, enqueue, stream, number))


class _Staged(_OnGpu):
    """Host arrays are copied to the GPU and back, so a call waits. One block holds them and the arena."""

    def feed(self, inputs: list[int], outputs: list[int], timeline: Timeline | None) -> None:
        sizes = [*(nbytes for _, _, nbytes in self.interface.inputs), *(x.span_bytes for x in self.layouts.values())]
        offsets = list(accumulate((round_up(nbytes, _STAGED_ALIGNMENT) for nbytes in sizes), initial=0))
        spans = zip([*inputs, *outputs], sizes, offsets, strict=False)
        copies = [(array_at(at, Tensor.dense(DType.u8, [nbytes])), offset) for at, nbytes, offset in spans if nbytes]
        given = sum(map(bool, sizes[: len(inputs)]))
        with self.memory.staging:
            block = self.memory.lend_arena(offsets[-1] + self.run.arena_bytes)
            for array, offset in copies[:given]:
                block.owner.write(array, offset)
            self.launch(tuple(block.address + offset for offset in offsets), 0, timeline)
            for array, offset in copies[given:]:
                block.owner.read(array, offset)
            self.memory.synchronize()
            self.memory.take_back(block)
            self.memory.faults.raise_any(self.run.checks)


def runner(run: Run, interface: Interface, library: Library, where: Device) -> Runner:
    kind = _OnHost if run.executable.memory.device == HOST else _Staged if where == HOST else _OnGpu
    return kind(run, interface, library, where)

"""Three ways to feed an executable whose nodes are all ours, by where it runs and where its arrays are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilewright.dtypes import DType
from tilewright.graph.program import GraphProgram
from tilewright.hardware.system import ForkSafeLock
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import HOST, Device, Library, array_at
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import Constants
from tilewright.runtime.replay import Replays

# Takes the address of each input's first element, and returns the outputs by name.
Runner: TypeAlias = Callable[[Sequence[int]], dict[str, Any]]


class _Runner(ABC):
    def __init__(self, program: GraphProgram, constants: Constants, library: Library, where: Device) -> None:
        self.executable, self.memory, self.library = Executable(program, constants), constants.memory, library
        self.inputs, outputs = list(program.graph.inputs.values()), program.graph.outputs
        self.starts = [-view.offset * view.dtype.itemsize for view in self.inputs]
        sizes = {name: Tensor.dense(view.dtype, view.shape) for name, view in outputs.items()}
        self.allocators = {name: library.allocator(layout, where) for name, layout in sizes.items()}
        self.arena_bytes = program.arena.nbytes

    def __call__(self, addresses: Sequence[int]) -> dict[str, Any]:
        outputs = {name: allocate() for name, allocate in self.allocators.items()}
        starts = [address + start for address, start in zip(addresses, self.starts, strict=True)]
        self.run(starts, [self.library.address(array) for array in outputs.values()])
        return outputs

    @abstractmethod
    def run(self, inputs: list[int], outputs: list[int]) -> None: ...


class _OnHost(_Runner):
    def run(self, inputs: list[int], outputs: list[int]) -> None:
        arena = self.memory.lend_arena(self.arena_bytes)
        self.executable.run([*inputs, *outputs, arena.address], 0)
        self.memory.take_back(arena)
        self.memory.faults.raise_any()


class _OnGpu(_Runner):
    """The arena comes from the caller's library, which keeps it in the order of the caller's stream."""

    def __init__(self, program: GraphProgram, constants: Constants, library: Library, where: Device) -> None:
        super().__init__(program, constants, library, where)
        self.replays, self.stream = Replays(), library.stream_getter(where)
        self.new_arena = library.allocator(Tensor.dense(DType.u8, [self.arena_bytes]), where)

    def run(self, inputs: list[int], outputs: list[int]) -> None:
        self.memory.faults.raise_any()
        arena = self.new_arena()
        self.launch((*inputs, *outputs, self.library.address(arena)), self.stream())

    def launch(self, addresses: tuple[int, ...], stream: int) -> None:
        from tilewright.runtime.cuda.device import CudaGraph, capture_stream, is_capturing

        enqueue, number = partial(self.executable.run, addresses), self.memory.device.number

        def capture() -> Callable[[], None]:
            side = capture_stream(number)
            return partial(CudaGraph(side, partial(enqueue, side.handle)).replay, stream)

        if is_capturing(stream, number):
            enqueue(stream)
        else:
            self.replays.run((addresses, stream), partial(enqueue, stream), capture)


class _Staged(_OnGpu):
    """Host arrays are copied to the GPU and back, so a call waits for its result."""

    def __init__(self, program: GraphProgram, constants: Constants, library: Library, where: Device) -> None:
        super().__init__(program, constants, library, where)
        self.buffers = [*(view.buffer for view in self.inputs), *self.executable.results]
        self.blocks = [self.memory.allocate(n) for n in (*(buffer.nbytes for buffer in self.buffers), self.arena_bytes)]
        self.lock = ForkSafeLock()

    def run(self, inputs: list[int], outputs: list[int]) -> None:
        spans = zip([*inputs, *outputs], self.buffers, self.blocks, strict=False)
        pairs = [(block.owner, array_at(at, Tensor.dense(DType.u8, [buffer.nbytes]))) for at, buffer, block in spans]
        with self.lock:
            for staged, array in pairs[: len(inputs)]:
                staged.write(array)
            self.launch(tuple(block.address for block in self.blocks), 0)
            for staged, array in pairs[len(inputs) :]:
                staged.read(array)
            self.memory.faults.raise_any()


def runner(program: GraphProgram, constants: Constants, library: Library, where: Device) -> Runner:
    kind = _OnHost if constants.memory.device == HOST else _Staged if where == HOST else _OnGpu
    return kind(program, constants, library, where)

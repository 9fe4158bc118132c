"""Scratch operands on a GPU, and the method of timing launches on them."""

from collections.abc import Callable
from functools import partial

from tilewright.backends.cuda import launch
from tilewright.backends.cuda.device import Buffer, Graph, own_stream
from tilewright.backends.cuda.output import OUT_SLOT
from tilewright.backends.cuda.schedule import GpuSchedule
from tilewright.runtime.samples import normal_memory
from tilewright.runtime.timing import Stopwatch
from tilewright.tiling.problem import Problem
from tilewright.tiling.tensor import ceil_div

# Calls rotate through copies of the inputs, so that they come from memory as they would in a model.
_ROTATED_BYTES, _MOST_COPIES = 150_000_000, 64
_GRAPH_SECONDS, _MOST_CALLS = 3e-3, 256


class Testbed:
    """`memories` are the inputs' spans on the host. Each of `copies` has a buffer for each tensor."""

    def __init__(self, problem: Problem, device: int) -> None:
        self.problem, self.stream = problem, own_stream(device)
        inputs = {slot: tensor for slot, tensor in enumerate(problem.tensors) if slot != OUT_SLOT}
        count = min(_MOST_COPIES, ceil_div(_ROTATED_BYTES, 1 + sum(len(tensor.span) for tensor in inputs.values())))
        self.out = Buffer(len(problem.out.span), device)
        self.copies = [
            [
                Buffer(len(tensor.span), device) if slot in inputs else self.out
                for slot, tensor in enumerate(problem.tensors)
            ]
            for _ in range(count)
        ]
        self.memories = {slot: normal_memory(tensor, seed=slot) for slot, tensor in inputs.items()}
        for buffers in self.copies:
            for slot, memory in self.memories.items():
                buffers[slot].write(memory)

    def calls(self, schedule: GpuSchedule) -> list[Callable[[], object]]:
        """One for each copy of the inputs."""
        kernel = launch.kernel(schedule.launches(), self.stream.device)
        workspace = Buffer(schedule.workspace_bytes, self.stream.device)

        def call(buffers: list[Buffer]) -> None:
            addresses = [buffer.address - t.span.start for buffer, t in zip(buffers, self.problem.tensors, strict=True)]
            kernel((*addresses, workspace.address), (1.0,) * self.problem.epilogue.scalars, self.stream.handle)

        return [partial(call, buffers) for buffers in self.copies]

    def stopwatch(self, calls: list[Callable[[], object]], expected_seconds: float) -> Stopwatch:
        """Replays a graph of whole rounds of `calls`."""
        rounds = ceil_div(min(_MOST_CALLS, int(_GRAPH_SECONDS / expected_seconds) + 1), len(calls))

        def enqueue() -> None:
            for call in calls * rounds:
                call()

        return Graph(self.stream, enqueue).stopwatch(len(calls) * rounds)

"""Scratch operands on a GPU, and the method of timing launches on them."""

from collections.abc import Callable
from functools import partial

from tilewright.ops.op import Op
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import AnySchedule
from tilewright.runtime.cuda.device import CudaGraph, DeviceBuffer, own_stream
from tilewright.runtime.samples import normal_memory
from tilewright.runtime.timing import Stopwatch

# Calls rotate through copies of the inputs, so that they come from memory as they would in a model.
_ROTATED_BYTES, _MOST_COPIES = 150_000_000, 64
_GRAPH_SECONDS, _MOST_CALLS = 2e-3, 256


class Testbed:
    """`memories` are the inputs' spans on the host. Each of `copies` has a buffer for each tensor."""

    def __init__(self, problem: Op, device: int) -> None:
        self.problem, self.stream = problem, own_stream(device)
        inputs = {slot: tensor for slot, tensor in enumerate(problem.tensors) if slot not in problem.output_slots}
        count = min(_MOST_COPIES, ceil_div(_ROTATED_BYTES, 1 + sum(len(tensor.span) for tensor in inputs.values())))
        self.outputs = {slot: DeviceBuffer(len(problem.tensors[slot].span), device) for slot in problem.output_slots}
        self.copies = [
            [
                DeviceBuffer(len(tensor.span), device) if slot in inputs else self.outputs[slot]
                for slot, tensor in enumerate(problem.tensors)
            ]
            for _ in range(count)
        ]
        self.memories = {slot: normal_memory(tensor, seed=slot) for slot, tensor in inputs.items()}
        for buffers in self.copies:
            for slot, memory in self.memories.items():
                buffers[slot].write(memory)

    def calls(self, schedule: AnySchedule) -> list[Callable[[], object]]:
        """One for each copy of the inputs."""
        kernel = schedule.build(self.stream.device)
        workspace = DeviceBuffer(schedule.workspace_bytes, self.stream.device)

        def call(buffers: list[DeviceBuffer]) -> None:
            addresses = [buffer.address - t.span.start for buffer, t in zip(buffers, self.problem.tensors, strict=True)]
            kernel((*addresses, workspace.address), (1.0,) * self.problem.scalars, self.stream.handle)

        return [partial(call, buffers) for buffers in self.copies]

    def stopwatch(
        self, calls: list[Callable[[], object]], expected_seconds: float, between: Callable[[], object] = lambda: None
    ) -> Stopwatch:
        """Replays a graph of whole rounds of `calls`. Each one's time includes that of `between`."""
        rounds = ceil_div(min(_MOST_CALLS, int(_GRAPH_SECONDS / expected_seconds) + 1), len(calls))

        def enqueue() -> None:
            for call in calls * rounds:
                call()
                between()

        return CudaGraph.captured(self.stream, enqueue).stopwatch(self.stream, len(calls) * rounds)

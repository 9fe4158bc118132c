"""A model as launches on one block of global memory, with their weights converted once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace as changed
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tilewright.backends.ascend import backend
from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.feeds import Arrangement, ConvFeed
from tilewright.backends.ascend.host import Transfer, host_files
from tilewright.backends.ascend.language.planner import cheapest
from tilewright.backends.ascend.launches import Block, Launch, Placed, run_launches
from tilewright.backends.ascend.model.layouts import IN_BLOCKS, Step, copy, has_rows, laid_out, split_axis
from tilewright.backends.ascend.schedule import AscendSchedule
from tilewright.errors import PlanError
from tilewright.graph.constants import elements_of, run_map, value_of
from tilewright.graph.nodes import ContractionNode, Graph, Map
from tilewright.graph.views import Buffer, View
from tilewright.hardware.ascend import Ascend
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.ops.tensor import Tensor
from tilewright.planning.search import search
from tilewright.runtime.simulated import Timing
from tilewright.tile.memory import Bytes
from tilewright.tile.sweeps import as_tile_program


class PlannedStep(NamedTuple):
    name: str
    summary: str
    seconds: float
    launches: Sequence[Launch]


class AscendProgram:
    """Every buffer has a place of its own, so padding that starts as zeros stays so."""

    def __init__(self, graph: Graph, machine: Ascend, overrides: Mapping[str, object]) -> None:
        self.graph, self.machine, self._overrides = graph, machine, overrides
        self.block, self.steps = Block(), list[PlannedStep]()
        self._addresses: dict[Buffer, int] = {}
        self._constants: list[tuple[Placed, Callable[[], NDArray[Any]]]] = []
        self._schedules: dict[tuple[Op, Arrangement], AscendSchedule] = {}
        self._names: dict[Assembled, Assembled] = {}
        steps, self.blocked = laid_out(graph, machine)
        self._place_constants(steps)
        for step in steps:
            try:
                if isinstance(step, Map):
                    self._map(step)
                else:
                    (self._convolution if step.windows else self._matmul)(step)
            except PlanError as error:
                raise PlanError(f"{step.name}: {error}") from None
        self.inputs, self.outputs = (
            {name: self._placed(view) for name, view in ports.items()} for ports in (graph.inputs, graph.outputs)
        )

    def _place_constants(self, steps: Sequence[Step]) -> None:
        """Those that kernels read as they are. The cube's weights follow, as their kernels are planned."""
        views = [view for step in steps for view in (step.operands if isinstance(step, Map) else (step.a,))]
        for buffer in dict.fromkeys(view.buffer for view in (*views, *self.graph.outputs.values()) if view.is_constant):
            flat = Tensor.dense(buffer.dtype, (buffer.size,))
            self._addresses[buffer] = self._constant(flat, partial(elements_of, buffer))

    def _constant(self, tensor: Tensor, load: Callable[[], NDArray[Any]]) -> int:
        self._constants.append((self.block.place(tensor), load))
        return self._constants[-1][0].address

    def _placed(self, view: View) -> Placed:
        if view.buffer not in self._addresses:
            self._addresses[view.buffer] = self.block.take(view.buffer.nbytes)
        return Placed(self._addresses[view.buffer] + view.offset * view.dtype.itemsize, view.tensor)

    def _add(self, name: str, summary: str, seconds: float, launches: Sequence[Launch]) -> None:
        """Layers that are alike share a kernel, and each kernel gets a name of its own."""
        named = []
        for launch in launches:
            if (kernel := launch.kernel) not in self._names:
                routine = changed(kernel.routine, name=f"{kernel.routine.name}_{len(self._names)}")
                self._names[kernel] = changed(kernel, routine=routine)
            named.append(launch._replace(kernel=self._names[kernel]))
        self.steps.append(PlannedStep(name, summary, seconds, named))

    def _map(self, node: Map) -> None:
        sweep = node.problem
        schedule = cheapest(as_tile_program(sweep, "reduce" if node.row_axes else "map"), self.machine)
        addresses = [self._placed(view).address for view in (*node.operands, node.out)]
        self._add(node.name, str(sweep), schedule.price.seconds, schedule.launches(addresses, (), self.block))

    def _schedule(self, problem: Op, arrangement: Arrangement) -> AscendSchedule:
        if (problem, arrangement) not in self._schedules:
            found = cast(AscendSchedule, search(backend, problem, self.machine, self._overrides).schedule)
            self._schedules[problem, arrangement] = changed(found, arrangement=arrangement)
        return self._schedules[problem, arrangement]

    def _launch(self, node: ContractionNode, schedule: AscendSchedule, places: Sequence[Sequence[int]]) -> None:
        """Once for each of `places`: the addresses of a, b and the output."""
        bias, sizes = [], schedule.blocking.sizes
        for side in node.operands:
            row = partial(value_of, cast(View, node.per_column(side)))
            tensor = schedule.program.arguments[2].as_tensor(sizes)
            bias.append(self._constant(tensor, lambda row=row: schedule.padded_bias(row())))  # type: ignore[misc]
        launches = [
            Launch(schedule.program, [a, b, *bias, out], sizes, schedule.problem.least_bytes) for a, b, out in places
        ]
        self._add(node.name, str(node.problem), schedule.price.seconds * len(places), launches)

    def _matmul(self, node: ContractionNode) -> None:
        """The kernel runs along the longer axis of the batch, and is launched for each index of the other."""
        dtype, b = node.problem.dtype, node.b
        if b.is_constant:
            distinct = b.with_axes(
                [(extent if stride or axis > 1 else 1, stride) for axis, (extent, stride) in enumerate(b.axes)]
            )
            dense = Tensor.dense(dtype, distinct.shape)
            weights = Placed(self._constant(dense, partial(value_of, distinct)), cast(Tensor, dense.broadcast(b.shape)))
        by_rows = not b.is_constant and not has_rows(b)
        placed = self._placed(node.a), weights if b.is_constant else self._placed(b), self._placed(node.out)
        inner = int(node.out.shape[1] >= node.out.shape[0])

        def strides(tensor: Tensor, is_swapped: bool = False) -> tuple[int, int, int]:
            (rows, pitch), (columns, _) = tensor.axes[:1:-1] if is_swapped else tensor.axes[2:]
            return tensor.strides[inner] if tensor.shape[inner] > 1 else 0, pitch if rows > 1 else columns, 1

        batch, pitch, _ = strides(placed[1].tensor, by_rows)
        named = (
            ("a", strides(placed[0].tensor)),
            ("b", (batch, pitch, 1) if by_rows else (batch, 1, pitch)),
            ("out", strides(placed[2].tensor)),
        )

        def one_launch(tensor: Tensor) -> Tensor:
            return tensor.with_axes([(1, 0), tensor.axes[inner], *tensor.axes[2:]])

        epilogue = replace(node.problem.epilogue, tensors=tuple(map(one_launch, node.problem.epilogue.tensors)))
        a_tensor, b_tensor, out_tensor = (one_launch(each.tensor) for each in placed)
        schedule = self._schedule(Matmul(a_tensor, b_tensor, out_tensor, epilogue), Arrangement(named, by_rows))
        places = [
            [address + index * tensor.strides[1 - inner] * tensor.dtype.itemsize for address, tensor in placed]
            for index in range(node.out.shape[1 - inner])
        ]
        self._launch(node, schedule, places)

    def _convolution(self, node: ContractionNode) -> None:
        schedule = self._schedule(node.problem, Arrangement(out_in_blocks=node.out.buffer in self.blocked))
        feed, sizes = cast(ConvFeed, schedule.blocking.feed), schedule.blocking.sizes
        if not node.b.is_constant:
            raise PlanError(f"{self.machine.name} converts filters ahead of time, so they must be constants")
        filters = self._constant(schedule.program.arguments[1].as_tensor(sizes), lambda: feed.filters(value_of(node.b)))
        images = self.blocked.get(node.a.buffer) or self._in_blocks(node, feed)
        out = self.blocked.get(node.out.buffer, node.out)
        self._launch(node, schedule, [[self._placed(images).address, filters, self._placed(out).address]])

    def _in_blocks(self, node: ContractionNode, feed: ConvFeed) -> View:
        """A copy of its images in NC1HWC0: the whole blocks of each group's channels, and then any others."""
        channels, c0, (down, across) = node.b.shape[1], feed.c0, feed.axes
        shape = (node.a.shape[0], feed.groups, feed.depth // c0, c0, down.extent, across.extent)
        blocks = View.allocate(
            f"{node.name}.x", Tensor.dense(feed.dtype, shape, (0, *(axis + 1 for axis in IN_BLOCKS)))
        )
        inside, source = blocks, split_axis(node.a, 1, channels)
        for axis, image_axis in zip((4, 5), feed.axes, strict=True):
            inside = inside.slice(axis, image_axis.written[0], image_axis.extent - image_axis.written[1])
        whole, rest = divmod(channels, c0)
        for first, count, width in (0, whole, c0), (whole, 1, rest):
            if count * width:
                part = split_axis(source.slice(2, first * c0, first * c0 + count * width), 2, width)
                self._map(
                    copy(f"{node.name}: to NC1HWC0", inside.slice(2, first, first + count).slice(3, 0, width), part)
                )
        return blocks

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.steps for launch in step.launches]

    @cached_property
    def _start(self) -> Bytes:
        """The block with its weights, each converted once."""
        memory = np.zeros(self.block.nbytes, np.uint8)
        for placed, load in self._constants:
            placed.array(memory)[...] = load().reshape(placed.tensor.shape)
        return memory

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> tuple[dict[str, NDArray[Any]], Timing]:
        """The kernels clamp a bad index. The host then finds it in the block, and raises."""
        memory = self._start.copy()
        for name, array in inputs.items():
            self.inputs[name].array(memory)[...] = array
        checks = [node for node in self.graph.nodes if isinstance(node, Map) and node.out.buffer.fault]
        given = {view.buffer for view in self.graph.inputs.values()}
        self._check([node for node in checks if given.issuperset(view.buffer for view in node.operands)], memory)
        timing = run_launches(self.launches, memory)
        self._check(checks, memory)
        return {name: placed.array(memory) for name, placed in self.outputs.items()}, timing

    def _check(self, checks: Sequence[Map], memory: Bytes) -> None:
        for node in checks:
            operands = [
                value_of(view) if view.is_constant else self._placed(view).array(memory) for view in node.operands
            ]
            run_map(node, blamed := np.zeros(node.out.shape, np.int64), operands)
            if blamed.any() and node.out.buffer.fault:
                raise node.out.buffer.fault.error(blamed[blamed != 0][0])

    def _transfers(self, ports: Mapping[str, Placed], kind: str) -> dict[str, Transfer]:
        return {
            f"{kind}{number}.bin": Transfer(
                address + tensor.span.start, len(tensor.span), f"{tensor.dtype} {tensor.shape}"
            )
            for number, (address, tensor) in enumerate(ports.values())
        }

    def sources(self) -> dict[str, str]:
        weights = {}
        for number, (address, tensor) in enumerate(placed for placed, _ in self._constants):
            weights[f"weights/{number}.bin"] = Transfer(address, len(tensor.span))
        inputs, outputs = self._transfers(self.inputs, "input"), self._transfers(self.outputs, "output")
        return host_files(self.launches, self.block.nbytes, weights | inputs, outputs)

    def weights(self) -> dict[str, bytes]:
        return {
            f"weights/{number}.bin": placed.array(self._start).tobytes()
            for number, (placed, _) in enumerate(self._constants)
        }

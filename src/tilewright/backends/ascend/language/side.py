"""What the cube's and the vector cores' programs share as they are written: scalars, addresses and a tally of time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.backends.ascend.language import slices
from tilewright.backends.ascend.language.division import Division
from tilewright.backends.ascend.operands import Argument, Stage
from tilewright.backends.ascend.program import Program
from tilewright.backends.ascend.steps import PipeStep
from tilewright.backends.ascend.tiles import MatrixTile
from tilewright.dtypes import DType
from tilewright.tile.passes.transfers import steps_along
from tilewright.tile.passes.work import mean_trips
from tilewright.tile.pipeline.frequency import FrequencyTracker
from tilewright.tile.pipeline.scalars import Box, Element, Scalars, all_of
from tilewright.tile.program import TileNode
from tilewright.tile.values import Call, Int, equal


class _Code:
    """A Program, which keeps names apart, that also takes any call."""

    def __init__(self, p: Program) -> None:
        self.let, self.loop, self.when, self.do = p.let, p.loop, p.when, p._writer.do


class Side(FrequencyTracker):
    """`cycles` tallies each pipe's work, and `steps` the instructions, for an average parallel iteration."""

    def __init__(self, division: Division, p: Program, arguments: Sequence[Argument], given: Sequence[Int]) -> None:
        self.division, self.program, self.p, self.machine = division, division.program, p, p._machine
        super().__init__(Scalars(self.program, _Code(p), given.__getitem__, self.fetch))
        self.arguments = arguments
        self.cycles: dict[str, float] = defaultdict(float)
        self.steps = 0.0
        self.turn: Int = 0  # of the innermost loop

    def do(self, *calls: Call) -> None:
        for call in calls:
            if isinstance(call, PipeStep):
                self.steps += self.frequency
                drain = self.machine.vector.drain_cycles if call.overtakes else 0
                self.cycles[call.pipe] += self.frequency * (call.cycles + drain)
            self.p._writer.do(call)

    def tile(
        self, location: str, dtype: DType, shape: tuple[int, int], name: str, layout: str | None = None, stages: int = 1
    ) -> Stage:
        """At the stage of the present iteration."""
        return self.p.ring(MatrixTile(location, dtype, shape, layout, name=name), stages)[self.turn]

    @contextmanager
    def loop(self, loop: int, lag: int = 0) -> Iterator[None]:
        """A skewed one runs on, until its tail has caught up the `lag`."""
        node, outer = self.program[loop], self.turn
        with self.repeated(mean_trips(self.program, loop)), self.scalars.sequential(loop, extra=lag) as variable:
            self.turn = (variable - self.scalars[node.args[0]]) // node.number
            yield
        self.turn = outer

    @contextmanager
    def head(self, loop: int) -> Iterator[None]:
        with self.scalars.when(self.scalars[loop] < self.scalars[self.program[loop].args[1]]):
            yield

    @contextmanager
    def tail(self, loop: int, lag: int) -> Iterator[None]:
        """The loop's variable is that of `lag` iterations before."""
        node, scalars = self.program[loop], self.scalars
        earlier = self.p.let(f"earlier_{node.text}", scalars[loop] - lag * node.number)
        with scalars.when(earlier >= scalars[node.args[0]]):
            scalars.values[loop] = earlier
            yield

    def offset(self, access: TileNode, indices: Sequence[Int]) -> Int:
        tensor = self.program.tensors[access.number]
        offset: Int = -tensor.span.start // tensor.dtype.itemsize
        for index, stride in zip(indices, tensor.strides, strict=True):
            offset += index * stride
        return offset

    def fetch(self, load: TileNode, element: Element) -> Int:
        return slices.fetch(self.arguments[load.number], self.offset(load, element.indices), element.is_inside)

    def move(self, stage: Stage, access: TileNode, box: Box, row: "Int | None" = None) -> None:
        down, across = steps_along(self.program, access)
        pitch = max(across if stage.tile.layout == "ZN" else down, 1)
        offset = self.offset(access, box.indices)
        self.do(
            slices.move_box(
                self.machine, stage, self.arguments[access.number], offset, box.rows, box.columns, pitch, row
            )
        )

    def load_box(self, stage: Stage, load: TileNode, box: Box, filled: tuple[int, int]) -> None:
        """What it leaves of the `filled` extents is zero."""
        is_whole = all_of(equal(box.rows, filled[0]), equal(box.columns, filled[1]))
        if is_whole != 1:
            with self.scalars.when(equal(is_whole, 0)):
                self.do(slices.clear(self.machine, stage))
        self.move(stage, load, box)

"""A matmul or a convolution on Ascend: what is refused, its price, and its run in the simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend import cost
from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.choices import AscendChoices
from tilewright.backends.ascend.epilogue import SplitEpilogue, split_epilogue
from tilewright.backends.ascend.feeds import Arrangement, feed_of
from tilewright.backends.ascend.kernel import CubeBlocking, write_kernel
from tilewright.backends.ascend.language.planner import AscendTileSchedule, cheapest
from tilewright.backends.ascend.launches import Block, Launch, run_launches
from tilewright.backends.ascend.program import assemble
from tilewright.backends.ascend.rules import BUFFERS, MOST_SIDE, MULTIPLIED, STORED_AS
from tilewright.backends.ascend.source import kernel_source
from tilewright.dtypes import EPSILON, FLOATS, DType, accumulator
from tilewright.errors import InputError, PlanError
from tilewright.hardware.ascend import Ascend
from tilewright.layout.formats import FRACTAL_ROWS, c0_of
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import CHANNELS_LAST, Conv
from tilewright.ops.sweep import Sweep
from tilewright.ops.tensor import Tensor
from tilewright.planning.assignment import Assignment, in_turns
from tilewright.planning.schedule import Price, require
from tilewright.runtime.simulated import SimulatedSchedule, Timing
from tilewright.tile.parts import Group, Ring, Tile
from tilewright.tile.sweeps import as_tile_program
from tilewright.tile.trace import Trace

# Each is a few minutes of simulating.
MOST_STEPS, MOST_STEPS_WITH_DATA, MOST_FLOPS_WITH_DATA = 2_000_000, 300_000, 300_000_000_000


def _column_axis(problem: Contraction) -> int:
    return 1 if isinstance(problem, Conv) else 3


@lru_cache(16)
def divided_epilogue(problem: Contraction, machine: Ascend) -> SplitEpilogue:
    """Also refuses whatever the cube and its store cannot do."""
    name, dtype, epilogue = machine.name, problem.dtype, problem.epilogue
    require(dtype in MULTIPLIED, f"{name} multiplies {', '.join(MULTIPLIED)}, not {dtype}; convert the operands")
    stored = STORED_AS[accumulator(dtype)]
    require(
        problem.out.dtype in stored, f"{name} stores sums of {dtype} as {', '.join(stored)}, not {problem.out.dtype}"
    )
    require(problem.precision is None, f"{name} has no precision={problem.precision!r}; leave it out")
    rows = []
    for index, side in enumerate(epilogue.tensors):
        others = [axis for position, axis in enumerate(side.axes) if position != _column_axis(problem)]
        fits = dtype in FLOATS or side.dtype in (DType.i8, DType.u8, DType.i32)
        rows += [index] if fits and not any(extent > 1 and stride for extent, stride in others) else []
    return split_epilogue(epilogue.expr, tuple(rows), problem.out.dtype)


def _result_order(problem: Contraction) -> Sequence[int]:
    return CHANNELS_LAST if isinstance(problem, Conv) else range(4)


def _finished_tensors(problem: Contraction) -> list[Tensor]:
    """As the host lays them out: the epilogue's own, the sums, and the output. All lie in the order of the sums."""

    def dense(dtype: DType, like: Tensor) -> Tensor:
        shape = [extent if stride else 1 for extent, stride in like.axes]
        strides = Tensor.dense(dtype, shape, _result_order(problem)).strides
        return Tensor(
            dtype, like.shape, tuple(own if stride else 0 for own, stride in zip(strides, like.strides, strict=True))
        )

    sides = [dense(DType.f32 if side.dtype is DType.f64 else side.dtype, side) for side in problem.epilogue.tensors]
    whole = (
        Tensor.dense(dtype, problem.out.shape, _result_order(problem))
        for dtype in (accumulator(problem.dtype), problem.out.dtype)
    )
    return [*sides, *whole]


@lru_cache(16)
def _finish(problem: Contraction, machine: Ascend) -> AscendTileSchedule | None:
    epilogue = divided_epilogue(problem, machine)
    if epilogue.rest is None or not problem.out.size:
        return None
    *inputs, out = _finished_tensors(problem)
    sweep = Sweep.simplest(epilogue.reading(len(inputs) - 1), out, inputs)
    return cheapest(as_tile_program(sweep, "epilogue"), machine)


@dataclass(frozen=True)
class AscendSchedule(SimulatedSchedule[Contraction, Ascend, AscendChoices]):
    arrangement: Arrangement = Arrangement()  # noqa: RUF009  # it is immutable

    def __post_init__(self) -> None:
        choices, machine, c0 = self.choices, self.machine, c0_of(self.problem.dtype)
        _finish(self.problem, machine)
        for key, multiple in (("block_m", FRACTAL_ROWS), ("block_n", FRACTAL_ROWS), ("block_k", c0), ("chunk", c0)):
            value = getattr(choices, key)
            require(value % multiple == 0, f"{key}={value} must be a multiple of {multiple}, a fractal's side")
            require(key == "chunk" or value <= MOST_SIDE, f"{key}={value} is over the cube's {MOST_SIDE}")
        require(choices.cores <= machine.cores, f"cores={choices.cores} is more than the machine's {machine.cores}")
        require(isinstance(self.problem, Conv) or not choices.within_row, "within_row applies to convolutions")
        try:
            taken = {buffer: self.blocking.nbytes(buffer.name) for buffer in reversed(BUFFERS.values())}
        except InputError as reason:
            raise PlanError(str(reason)) from None
        for buffer, needed in taken.items():
            capacity = buffer.capacity(machine)
            require(needed <= capacity, f"the tiles take {needed:,} bytes of {buffer.name}, which has {capacity:,}")

    @cached_property
    def blocking(self) -> CubeBlocking:
        problem, (bias, relu, rest) = self.problem, divided_epilogue(self.problem, self.machine)
        stored = problem.out.dtype if rest is None else accumulator(problem.dtype)
        feed = feed_of(problem, self.choices, self.arrangement)
        return CubeBlocking(self.machine, feed, stored, bias is not None, relu, self.arrangement)

    @property
    def finish(self) -> AscendTileSchedule | None:
        """The launch on the vector cores, if the epilogue needs one."""
        return _finish(self.problem, self.machine)

    @property
    def name(self) -> str:
        return "conv2d" if isinstance(self.problem, Conv) else "matmul"

    @cached_property
    def program(self) -> Assembled:
        return assemble(write_kernel(self.blocking, self.name))

    @cached_property
    def price(self) -> Price:
        seconds, limits = cost.price(self.blocking, self.problem.least_bytes)
        more = {"the epilogue": self.finish.price.seconds} if self.finish else {}
        return Price(seconds + sum(more.values()), {**limits, **more})

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        blocking = self.blocking
        tiles = [tile for ring in blocking.rings for tile in ring.tiles]
        return [*tiles, *blocking.bias_tiles, *blocking.rings, blocking.group]

    @property
    def capacities(self) -> Mapping[str, int]:
        return {buffer.name: buffer.capacity(self.machine) for buffer in BUFFERS.values()}

    @property
    def steps(self) -> Sequence[str]:
        blocking = self.blocking
        copies = [*blocking.feed.host_steps(), *(["widen and pad the bias"] if blocking.has_bias else [])]
        work = f"{blocking.tiles:,} tiles, each of {blocking.chunks:,} loads and {blocking.steps:,} cube steps"
        launch = f"launch {self.name} on {blocking.group.size} cores, simulated: {work}"
        return [
            *(f"on the host, untimed: {copy}" for copy in copies),
            launch,
            *(self.finish.steps if self.finish else ()),
        ]

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.choices.block_m, self.choices.block_n

    @property
    def assignment(self) -> Assignment:
        blocking, feed, (rows, columns) = self.blocking, self.blocking.feed, self.output_tile
        tops: Sequence[int] = range(0, feed.line, rows)
        if feed.lines > 1:
            tops = [line * feed.line + top for line in range(feed.lines) for top in tops]

        def taker(down: int, across: int) -> tuple[int, int]:
            return in_turns(down * blocking.tiles_across + across, blocking.group.size)

        return Assignment(
            "core", (feed.lines * feed.line, feed.n), tops, range(0, feed.n, columns), taker, "through L2"
        )

    @property
    def peak_flops(self) -> float:
        machine, dtype = self.machine, self.problem.dtype
        step_cycles = machine.cube.cycles(1, dtype is DType.f32, products=0)
        return 2 * FRACTAL_ROWS**2 * c0_of(dtype) / step_cycles * machine.cores * machine.clock_hz

    @property
    def tolerance(self) -> float:
        drift = (4 + sqrt(self.problem.extents[3])) * EPSILON.get(accumulator(self.problem.dtype), 0.0)
        return EPSILON.get(self.problem.out.dtype, 0.0) + drift

    def sources(self) -> dict[str, str]:
        own = f"// {self.problem}\n// {self.choices}\n{kernel_source(self.program)}"
        return {f"{self.name}.cpp": own, **(self.finish.sources() if self.finish else {})}

    def check_simulable(self, with_data: bool) -> None:
        steps = self.blocking.tiles * self.blocking.steps
        limits = [("cube steps", steps, MOST_STEPS_WITH_DATA if with_data else MOST_STEPS)]
        if with_data:
            limits.append(("FLOP", self.problem.flops, MOST_FLOPS_WITH_DATA))
        for what, count, most in limits:
            if count > most:
                timing = ", and `run --timing-only` time it" * (steps <= MOST_STEPS)
                raise InputError(
                    f"{self.problem} takes {count:,} {what}, over the simulator's limit of {most:,}; "
                    f"`explain` and `emit` can still plan it{timing}"
                )

    def inputs(self, arrays: Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """The problem's arrays, as the kernel takes them."""
        (a, b, _, *sides), feed = arrays, self.blocking.feed
        dtype = feed.dtype.numpy
        inputs = dict(zip(feed.tensors, feed.operands(a.astype(dtype), b.astype(dtype)), strict=True))
        if (index := divided_epilogue(self.problem, self.machine).bias) is not None:
            inputs["bias"] = self.padded_bias(np.moveaxis(sides[index], _column_axis(self.problem), -1)[0, 0, 0])
        return inputs

    def padded_bias(self, row: NDArray[Any]) -> NDArray[Any]:
        feed = self.blocking.feed
        padded = np.zeros(self.blocking.bias_shape, accumulator(feed.dtype).numpy)
        padded[:, : feed.n] = row.reshape(feed.groups, feed.n)
        return padded

    def simulate(
        self, arrays: Sequence[NDArray[Any]] | None, scalars: Sequence[float] = (), trace: Trace | None = None
    ) -> Timing:
        block, sizes, problem = Block(), self.blocking.sizes, self.problem
        placed = {each.key: block.place(each.as_tensor(sizes)) for each in self.program.arguments}
        launches = [Launch(self.program, [each.address for each in placed.values()], sizes, problem.least_bytes)]
        *side_tensors, _, out_tensor = _finished_tensors(problem)
        sides, out = [block.place(tensor) for tensor in side_tensors], block.place(out_tensor)
        if self.finish:
            launches += self.finish.launches([each.address for each in (*sides, placed["out"], out)], scalars, block)
        if arrays is None:
            return run_launches(launches, None, trace)
        memory = np.zeros(block.nbytes, np.uint8)
        for key, array in self.inputs(arrays).items():
            placed[key].array(memory)[...] = array
        for side, array in zip(sides, arrays[3:], strict=True):
            side.array(memory)[...] = array
        timing = run_launches(launches, memory, trace)
        if self.finish:
            arrays[2][...] = out.array(memory)
        else:
            arrays[2][...] = self.blocking.feed.result(placed["out"].array(memory), arrays[2].shape)
        return timing

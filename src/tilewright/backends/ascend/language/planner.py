"""The tile sizes worth pricing on Ascend, their price, and their launches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.fifos import MOST_FIFOS, Fifo
from tilewright.backends.ascend.language.division import Division
from tilewright.backends.ascend.language.products import CubeSide
from tilewright.backends.ascend.language.vectors import VectorSide
from tilewright.backends.ascend.launches import Block, Launch, run_launches
from tilewright.backends.ascend.operands import Declaration, GlobalTensor
from tilewright.backends.ascend.placement import stage_pitch
from tilewright.backends.ascend.program import Program, assemble
from tilewright.backends.ascend.rules import BUFFERS, MOST_SIDE, VECTOR_CORES
from tilewright.backends.ascend.source import kernel_source
from tilewright.backends.ascend.tiles import MatrixTile, PtoTile
from tilewright.dtypes import EPSILON, DType
from tilewright.errors import InputError, PlanError
from tilewright.hardware.ascend import Ascend
from tilewright.hardware.machine import Count
from tilewright.layout.formats import FRACTAL_ROWS
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning import tile_programs
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Choices, Price, require
from tilewright.runtime.simulated import SimulatedSchedule, Timing
from tilewright.tile.parts import Group, Ring, Tile
from tilewright.tile.passes.rewrite import free_loops
from tilewright.tile.passes.split import split_loop
from tilewright.tile.passes.work import grid, mean_visits, reach
from tilewright.tile.pipeline.order import tile_order
from tilewright.tile.program import TileProgram
from tilewright.tile.trace import Trace

_MOST_CANDIDATES = 36
_ROWS, _COLUMNS, _DEPTHS = (128, 64, 32, 96), (128, 256, 32, 384, 512), (256, 64, 32)  # of products
_LINES, _LENGTHS, _LONE_LENGTHS = (32, 1, 8, 128), (256, 8, 64, 1024), (1024, 64, 4096)  # of other tiles
_UNHIDDEN = 0.1  # of the other pipes' work, which does not hide behind the busiest's
_PIPES = {"M": "cube", "V": "vector unit", "S": "scalar unit"}
MOST_STEPS = 4_000_000  # a few minutes of simulating


class AscendTileChoices(Choices, frozen=True, kw_only=True):
    cores: Count  # cube cores, each with two vector cores
    stages: Literal[1, 2] = 2  # in L1
    splits: Count = 1


class Written(NamedTuple):
    """A kernel, and the cycles of each pipe for an average parallel iteration."""

    programs: Sequence[Program]
    cycles: Mapping[str, float]
    steps: float  # the instructions of all cores together
    turns: int  # the parallel iterations of the busiest core

    @property
    def declarations(self) -> list[Declaration]:
        return [declared for p in self.programs for declared in p._declarations]

    def nbytes(self, location: str) -> int:
        return sum(each.stages * stage_pitch(each) for each in self.declarations if each.tile.location == location)


def _links(division: Division, cube: Program, vector: Program) -> dict[object, Fifo]:
    program, links = division.program, dict[object, Fifo]()
    count = len(division.dots) + len(division.sent)
    require(count <= MOST_FIFOS, f"{count} values pass between the cube and the vector cores, of at most {MOST_FIFOS}")
    for dot in division.dots:
        links[dot] = vector.fifo(MatrixTile("Vec", DType.f32, division.vector_shape(program[dot].axes), name="sums"))
    for factor in division.sent:
        shape = [division.extent(axis) for axis in program[factor.value].axes]
        links[factor] = cube.fifo(MatrixTile("Mat", factor.dtype, shape, name="factor_l1"))
    return links


def _write(division: Division, machine: Ascend, choices: AscendTileChoices, name: str, in_place: bool) -> Written:
    program, is_mixed = division.program, bool(division.dots)
    most = choices.cores * (1 if is_mixed else VECTOR_CORES)
    workers = max(min(most, prod(grid(program))), 1)
    p = Program(machine, flags="auto", cores=workers, name=name, unit="cube" if is_mixed else "vector")
    for slot, (key, tensor) in enumerate(zip(program.names, program.tensors, strict=True)):
        flat = GlobalTensor(
            DType.u8 if tensor.dtype is DType.bool else tensor.dtype,
            (max(len(tensor.span) // tensor.dtype.itemsize, 1),),
        )
        (p.output if slot in program.output_slots else p.input)(_spelled(key, f"tensor{slot}"), flat)
    reals = program.real_scalars
    given = [p.scalar(f"scalar_{number}", "float" if number in reals else "int64") for number in range(program.scalars)]
    vector = p.vector_cores(split=division.is_split) if is_mixed else p
    links, order, cycles = _links(division, p, vector), tile_order(program, workers, 2**62, None), dict[str, float]()
    sides: list[VectorSide | CubeSide] = [VectorSide(division, vector, p._arguments, given)]
    if is_mixed:
        sides.append(CubeSide(division, p, p._arguments, given))
    for side in sides if order.tiles else ():
        side.write(order, links, in_place if isinstance(side, VectorSide) else choices.stages)  # type: ignore[arg-type]
        core = "vector" if isinstance(side, VectorSide) else "cube"
        cycles |= {_PIPES.get(pipe, f"{pipe} of the {core} cores"): spent for pipe, spent in side.cycles.items()}
    if in_place and order.tiles:  # the vector unit waits while the next sums land
        cycles["vector unit"] += cycles.get("MTE2 of the vector cores") or cycles["FIX of the cube cores"]
    steps = order.tiles * (sides[0].steps * (1 + division.is_split) + sum(side.steps for side in sides[1:]))
    return Written([side.p for side in sides], cycles, steps, ceil_div(order.tiles, workers))


def _spelled(wish: str, otherwise: str) -> str:
    return wish if wish.isascii() and wish.isidentifier() and wish[0] != "_" else otherwise


@lru_cache(256)
def _written(program: TileProgram, machine: Ascend, choices: AscendTileChoices) -> Written:
    division = Division(program)
    sides = [division.extent(axis) for dot in division.dots for axis in division.program[dot].axes]
    rows = [division.vector_shape(node.axes)[0] for node in division.program.nodes]
    require(max(sides + rows) <= MOST_SIDE, f"a tile has over {MOST_SIDE:,} rows; cut its long axes with tl.tiles")
    for in_place in (False, True) if division.dots else (False,):
        try:
            written = _write(division, machine, choices, _spelled(program.name, "kernel"), in_place)
        except InputError as reason:
            raise PlanError(f"{reason}; cut its long axes with tl.tiles") from None
        if written.nbytes("Vec") <= machine.buffers.ub:
            break
    for location, buffer in BUFFERS.items():
        needed, capacity = written.nbytes(location), buffer.capacity(machine)
        require(needed <= capacity, f"the tiles take {needed:,} bytes of {buffer.name}, which has {capacity:,}")
    return written


_assembled = lru_cache(64)(assemble)


def staged(tensor: Tensor) -> Tensor:
    """As the host lays out a call's tensor: as it is if the transfers can follow it, and otherwise dense."""
    strides = [stride for extent, stride in tensor.axes if extent > 1]
    return tensor if 1 in strides and min(strides) > 0 else Tensor.dense(tensor.dtype, tensor.shape)


@dataclass(frozen=True)
class AscendTileSchedule(SimulatedSchedule[TileProgram, Ascend, AscendTileChoices]):
    def __post_init__(self) -> None:
        cores = self.choices.cores
        require(cores <= self.machine.cores, f"cores={cores} is more than the machine's {self.machine.cores}")
        _ = self.written

    @cached_property
    def pieces(self) -> tile_programs.Launches:
        return tile_programs.launches(self.laid_out, self.choices)

    @property
    def laid_out(self) -> TileProgram:
        return replace(self.problem, tensors=tuple(map(staged, self.problem.tensors)))

    @cached_property
    def written(self) -> list[Written]:
        main, merging = _written(self.pieces.main, self.machine, self.choices), self.pieces.merging
        return [main, *(cheapest(replace(merging, name="merge"), self.machine).written if merging else ())]

    @property
    def kernels(self) -> list[Assembled]:
        return [_assembled(each.programs[0]) for each in self.written]

    def launches(self, addresses: Sequence[int], scalars: Sequence[float], block: Block) -> list[Launch]:
        """`addresses` are those of each tensor's first element. Any workspace is taken from `block`."""
        workspace = block.take(self.pieces.workspace_bytes) if self.pieces.offsets else 0
        firsts = [*addresses, *(workspace + offset for offset in self.pieces.offsets)]
        lowest = [first + tensor.span.start for first, tensor in zip(firsts, self.pieces.main.tensors, strict=True)]
        launches: list[Launch] = []
        for kernel in self.kernels:
            given = zip(kernel.scalars, scalars or [0] * len(kernel.scalars), strict=False)
            values = {each.key: np.float32(value) if each.is_real else int(value) for each, value in given}
            launches.append(Launch(kernel, lowest, values, 0 if launches else self._least_bytes))
        return launches

    @property
    def _least_bytes(self) -> int:
        """A table that is gathered from is not read whole."""
        program = self.problem
        gathered = {
            node.number for node in program.nodes if node.op == "load" and not program.uniform.issuperset(node.args)
        }
        return sum(tensor.distinct_bytes for slot, tensor in enumerate(program.tensors) if slot not in gathered)

    @cached_property
    def price(self) -> Price:
        machine, total, limits = self.machine, 0.0, dict[str, float]()
        trips = max(mean_visits(self.pieces.main).values())
        for written in self.written:
            seconds = {pipe: cycles * written.turns / machine.clock_hz for pipe, cycles in written.cycles.items()}
            busiest = max(seconds.values(), default=0)
            total += busiest + (sum(seconds.values()) - busiest) * max(_UNHIDDEN, 1 / max(written.turns * trips, 1))
            limits = {pipe: limits.get(pipe, 0) + seconds.get(pipe, 0) for pipe in limits | seconds}
        limits |= {
            "memory": self._least_bytes / machine.memory_bandwidth,
            "launch": machine.launch_seconds * len(self.written),
        }
        return Price(limits["launch"] + max(total, limits["memory"]), limits)

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        parts: list[Tile | Ring | Group] = []
        for declared in self.written[0].declarations:
            parts.append(tile := PtoTile.of(declared.tile, self.machine, declared.name))
            if declared.stages > 1:
                parts.append(Ring(f"{tile.memory} ring", (tile,), declared.stages))
        return parts

    @property
    def capacities(self) -> Mapping[str, int]:
        return {buffer.name: buffer.capacity(self.machine) for buffer in BUFFERS.values()}

    @property
    def steps(self) -> Sequence[str]:
        pairs = zip(self.problem.names, self.problem.tensors, self.laid_out.tensors, strict=True)
        steps = [
            f"on the host, untimed: make {name} dense" for name, own, laid in pairs if own.size > 1 and own != laid
        ]
        for written, kernel in zip(self.written, self.kernels, strict=True):
            cores = f"{kernel.cores} vector cores"
            if kernel.partner:
                partners = "two vector cores" if kernel.is_split else "one vector core"
                cores = f"{kernel.cores} cube cores, each with {partners} and {len(kernel.fifos)} FIFOs"
            steps.append(f"launch {kernel.routine.name} on {cores}, simulated: up to {written.turns:,} tiles each")
        return steps

    @property
    def peak_flops(self) -> float:
        return 2 * FRACTAL_ROWS**3 * self.machine.cores * self.machine.clock_hz

    @property
    def tolerance(self) -> float:
        return 4 * max(EPSILON.get(tensor.dtype, EPSILON[DType.f32]) for tensor in self.problem.tensors)

    def sources(self) -> dict[str, str]:
        return {f"{kernel.routine.name}.cpp": f"// {self.choices}\n{kernel_source(kernel)}" for kernel in self.kernels}

    def check_simulable(self, with_data: bool) -> None:
        if (steps := sum(each.steps for each in self.written)) > MOST_STEPS:
            raise InputError(
                f"{self.problem} is some {steps:,.0f} instructions, and the simulator takes {MOST_STEPS:,}; "
                "`explain` and `emit` can still plan it"
            )

    def simulate(
        self, arrays: Sequence[NDArray[Any]] | None, scalars: Sequence[float] = (), trace: Trace | None = None
    ) -> Timing:
        block = Block()
        placed = [block.place(tensor) for tensor in self.laid_out.tensors]
        launches = self.launches([each.address for each in placed], scalars, block)
        if arrays is None:
            return run_launches(launches, None, trace)
        memory = np.zeros(block.nbytes, np.uint8)
        for place, array in zip(placed, arrays, strict=True):
            place.array(memory)[...] = array
        timing = run_launches(launches, memory, trace)
        for slot in self.problem.output_slots:
            arrays[slot][...] = placed[slot].array(memory)
        return timing


@dataclass(frozen=True)
class _AsItLies(AscendTileSchedule):
    """For tensors that are on the device already."""

    @property
    def laid_out(self) -> TileProgram:
        return self.problem


@lru_cache(256)
def cheapest(program: TileProgram, machine: Ascend) -> AscendTileSchedule:
    legal, reasons = [], []
    for choices in _candidates(program, machine):
        try:
            legal.append(_AsItLies(program, machine, choices))
        except PlanError as reason:
            reasons.append(reason)
    if not legal:
        raise reasons[-1]
    return min(legal, key=lambda schedule: schedule.price.seconds)


def _sizes(program: TileProgram, loop: int) -> list[int]:
    """Any that would cover the loop become the least that does."""
    dots, is_column = [program[dot] for dot in program.find("dot")], any(node.axes[1] == loop for node in program.nodes)
    if dots:
        sides = [side for side in (0, 1) if any(dot.axes[side] == loop for dot in dots)]
        options: tuple[int, ...] = (_ROWS, _COLUMNS)[sides[0]] if sides else _DEPTHS
    elif is_column:
        options = _LENGTHS if any(node.axes[0] >= 0 for node in program.nodes) else _LONE_LENGTHS
    else:
        options = _LINES
    enough = round_up(max(reach(program, loop), 1), 32 if dots else 8 if is_column else 1)
    return [min(size, enough) for size in options]


def _candidates(program: TileProgram, machine: Ascend) -> Iterator[AscendTileChoices]:
    options = {loop: _sizes(program, loop) for loop in free_loops(program)}
    for blocks in tile_programs.combinations(program, options, _MOST_CANDIDATES):
        yield (whole := tile_programs.choices_with(AscendTileChoices, blocks, cores=machine.cores))
        if split_loop(program) is not None:
            tasks = prod(grid(tile_programs.launches(program, whole).main))
            if 0 < 2 * tasks <= machine.cores:
                yield replace(whole, splits=machine.cores // tasks)
    smallest = {program[loop].text: min(sizes) for loop, sizes in options.items()}
    yield tile_programs.choices_with(AscendTileChoices, smallest, cores=machine.cores, stages=1)


PLANNER = Planner(_candidates, AscendTileSchedule)

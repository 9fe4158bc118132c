"""A tile program or a convolution as one call on Tensix: the host tilizes its tensors, and it runs on one rectangle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray

from tilewright.backends.tensix.device.vector import float_bits
from tilewright.backends.tensix.formats import BF16, FP32, TILE, parse_fidelity
from tilewright.backends.tensix.language import programs
from tilewright.backends.tensix.language.dataflow import Control, Neighbours
from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.pages import Cores
from tilewright.backends.tensix.language.search import blocks_of, why_unshared
from tilewright.backends.tensix.language.seating import Dealt
from tilewright.backends.tensix.language.stores import Arenas, Store, Stored
from tilewright.dtypes import EPSILON, FLOATS, DType
from tilewright.errors import InputError
from tilewright.hardware.tensix import Tensix
from tilewright.layout import Layout
from tilewright.ops.conv import Conv
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning import tile_programs
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Choices, Price, require
from tilewright.runtime.simulated import SimulatedSchedule, Timing
from tilewright.tile.contractions import conv_program
from tilewright.tile.parts import Group, Ring, Tile
from tilewright.tile.passes.rewrite import sized
from tilewright.tile.passes.split import whole
from tilewright.tile.passes.work import grid
from tilewright.tile.program import TileProgram
from tilewright.tile.trace import Trace

_MOST_BLOCKS = 12


class TensixTileChoices(Choices, frozen=True, kw_only=True):
    grid: Annotated[str, Meta(pattern=r"^[1-9][0-9]?x[1-9][0-9]?$")]
    share: str = "none"  # the parallel loop along which a row of cores takes adjacent tiles, and multicasts the rest
    stages: Literal[1, 2] = 2


def _as_matrices(conv: Conv, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """As `conv_program` takes them. The output's is a copy."""
    (x, w, *results), groups = arrays, conv.groups
    images = x.reshape(x.shape[0], groups, w.shape[1], *x.shape[2:]).transpose(1, 0, 3, 4, 2)
    filters = w.reshape(groups, w.shape[0] // groups, *w.shape[1:]).transpose(0, 3, 4, 2, 1)
    shape = conv.extents[1], groups, conv.extents[2]
    return [images, filters, *(each.transpose(0, 2, 3, 1).reshape(shape).swapaxes(0, 1) for each in results)]


@lru_cache(16)
def _program_of(op: TileProgram | Conv) -> TileProgram:
    if isinstance(op, TileProgram):
        return whole(op)
    require(op.dtype in FLOATS, f"Tensix convolves floats, not {op.dtype}; convert to bf16")
    (groups, pixels, filters, _), (images, _, height, width), (_, channels, r, s) = op.extents, op.a.shape, op.b.shape
    tensors = [
        Tensor.dense(op.a.dtype, (groups, images, height, width, channels)),
        Tensor.dense(op.b.dtype, (groups, r, s, channels, filters)),
    ]
    for tensor in op.tensors[2:]:
        has_rows = tensor is op.out or any(tensor.strides[axis] for axis in (0, 2, 3))
        tensors.append(Tensor(tensor.dtype, (groups, pixels, filters), (filters, groups * filters * has_rows, 1)))
    positions = images, *op.out.shape[2:]
    return conv_program(tensors, (op.vertical, op.horizontal), positions, op.dtype, op.epilogue.expr, op.scalars)


@lru_cache(16)
def _laid_out(op: TileProgram | Conv) -> tuple[TileProgram, Arenas, tuple[Stored, ...]]:
    """Each tensor is a stack of matrices, padded to whole tiles. Any type but bf16 is held as f32."""
    program, arenas, stored = _program_of(op), Arenas(), []
    for slot, (name, tensor) in enumerate(zip(program.names, program.tensors, strict=True)):
        require(tensor.dtype is not DType.f64, f"{name} is f64, which Tensix does not have; convert it to f32")
        distinct = [max(extent, 1) if stride else 1 for extent, stride in tensor.axes]
        *batch, rows, width = [1, 1, *distinct]
        padded = [*batch, round_up(rows, TILE) if prod(batch) > 1 else rows, width]
        strides = Tensor.dense(tensor.dtype, padded).strides[2:]
        own = Tensor(
            tensor.dtype,
            tensor.shape,
            tuple(new if old or extent == 1 else 0 for new, (extent, old) in zip(strides, tensor.axes, strict=True)),
        )
        store = arenas.place(Store.of(BF16 if tensor.dtype is DType.bf16 else FP32, (1, prod(padded[:-1]), width)))
        stored.append(Stored(store.format, (store,), own, is_clean=slot not in program.output_slots))
    return replace(program, tensors=tuple(each.tensor for each in stored)), arenas, tuple(stored)


@lru_cache(64)
def _homes(op: TileProgram | Conv, blocks: tuple[tuple[str, int], ...]) -> Homes:
    program, _, stored = _laid_out(op)
    return Homes(sized(program, dict(blocks)), stored)


@dataclass(frozen=True)
class TensixTileSchedule(SimulatedSchedule[Any, Tensix, TensixTileChoices]):
    def __post_init__(self) -> None:
        _ = self.operator.buffers, self._dram().starts

    @cached_property
    def operator(self) -> programs.OperatorKernels:
        machine, choices = self.machine, self.choices
        require(machine.matrix.fp32, f"tile programs need f32 in DEST, which {machine.name} lacks")
        homes = _homes(self.problem, tuple(tile_programs.blocks_of(choices).items()))
        down, across = map(int, choices.grid.split("x"))
        most = machine.grid
        require(
            down <= most[0] and across <= most[1],
            f"grid={choices.grid} exceeds the {most[0]}x{most[1]} cores that {machine.name} offers",
        )
        names = ["none", *(homes.program[loop].text for loop in homes.program.find("parallel"))]
        require(choices.share in names, f"share={choices.share} must be one of {', '.join(names)}")
        shared = names.index(choices.share) - 1 if choices.share != "none" else None
        if shared is not None:
            require(not (reason := why_unshared(homes.program, shared, across)), str(reason))
        phases = parse_fidelity(getattr(self.problem, "precision", None) or "HiFi4")
        seating, stages = Dealt(machine, Cores(0, 0, across, down), shared), (choices.stages, choices.stages)
        operator = programs.OperatorKernels(homes, seating, Control(), Neighbours(), phases, stages)
        require(shared is None or operator.shared, "the cores of a row would have no operand in common")
        return operator

    def _dram(self) -> programs.Dram:
        return programs.Dram(self.machine, _laid_out(self.problem)[1])

    def program(self, scalars: Sequence[float]) -> programs.Program:
        program, words = self.operator.homes.program, []
        used = {program[at].number for at in program.find("scalar")}
        for number, value in enumerate(scalars or [0] * program.scalars):
            if number in program.real_scalars:
                words.append((float_bits(value) + 2**31) % 2**32 - 2**31)  # as a signed word
            elif number in used and not abs(value) < 2**31:
                raise InputError(f"the integer {value:.0f} does not fit the 32 bits of a Tensix kernel's argument")
            else:
                words.append(int(value))
        return programs.Program([self.operator], Control(), words)

    @cached_property
    def price(self) -> Price:
        seconds, limits = self.operator.price
        return Price(seconds + self.machine.launch_seconds, {**limits, "launch": self.machine.launch_seconds})

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        operator, parts = self.operator, list[Tile | Ring | Group]()
        for buffer in operator.buffers:
            stages = self.choices.stages if buffer.number in operator.homes.rings.values() else 1
            layout = Layout((buffer.pages // stages, TILE * TILE), (TILE * TILE, 1))
            parts.append(tile := Tile(buffer.name, "L1", buffer.format.dtype or DType.u8, layout))
            parts += [Ring(f"buffer {buffer.number}", (tile,), stages)] if stages > 1 else []
        size = operator.seating.cores.across if operator.shared else 1
        return [*parts, Group("cores of a row", n=size, multicast=bool(operator.shared))]

    @property
    def steps(self) -> Sequence[str]:
        operator = self.operator
        shared = f", and each row multicasts {' and '.join(dict.fromkeys(operator.shared))}" if operator.shared else ""
        return [
            "on the host, untimed: tilize the tensors into interleaved DRAM",
            f"launch a reader, compute and writer on {self.choices.grid} cores, simulated: "
            f"up to {operator.turns:,} tiles each{shared}",
        ]

    @property
    def peak_flops(self) -> float:
        product_cycles = self.operator.arithmetic.phases * self.machine.matrix.phase_cycles
        return 2 * TILE**3 / product_cycles * prod(self.machine.grid) * self.machine.clock_hz

    @property
    def tolerance(self) -> float:
        rounding = max(EPSILON.get(each.dtype, 0) for each in self.problem.tensors)
        return 2.0 ** -min(8, 2 * self.operator.arithmetic.phases) + 2 * rounding

    def sources(self) -> dict[str, str]:
        return self.operator.sources()

    def check_simulable(self, with_data: bool) -> None:
        programs.check_simulable([self.program(())])

    def matrices(self, arrays: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        """The problem's arrays, as its program takes them."""
        return _as_matrices(self.problem, arrays) if isinstance(self.problem, Conv) else arrays

    def simulate(
        self, arrays: Sequence[NDArray[Any]] | None, scalars: Sequence[float] = (), trace: Trace | None = None
    ) -> Timing:
        dram, homes = self._dram(), self.operator.homes
        if arrays is None:
            return programs.simulate(self.program(scalars), dram, with_data=False, trace=trace)
        matrices, outputs = self.matrices(arrays), homes.program.output_slots
        for slot, (stored, array) in enumerate(zip(homes.tensors, matrices, strict=True)):
            # What an output held comes back wherever nothing is stored. Integers may not fit f32, so NaN stands in.
            if slot in outputs and stored.tensor.dtype not in FLOATS:
                array = np.full(array.shape, np.nan)
            dram.put(homes.program.names[slot], stored, array)
        timing = programs.simulate(self.program(scalars), dram, trace=trace)
        for slot in outputs:
            stored, array = homes.tensors[slot], arrays[slot]
            result = dram.get(stored)
            if isinstance(self.problem, Conv):
                images, filters, p, q = array.shape
                result = result.swapaxes(0, 1).reshape(images, p, q, filters).transpose(0, 3, 1, 2)
            with np.errstate(all="ignore"):
                np.copyto(array, result, "unsafe", stored.tensor.dtype in FLOATS or ~np.isnan(result))
        return timing


def _candidates(op: TileProgram | Conv, machine: Tensix) -> Iterator[TensixTileChoices]:
    program, (most_down, most_across) = _laid_out(op)[0], machine.grid
    for blocks in blocks_of(program, _MOST_BLOCKS):
        fixed = sized(program, blocks)
        tiles = max(prod(grid(fixed)), 1)
        across = min(most_across, tiles)
        alone = tile_programs.choices_with(
            TensixTileChoices, blocks, grid=f"{min(most_down, ceil_div(tiles, across))}x{across}"
        )
        yield alone
        for axis, loop in enumerate(fixed.find("parallel") if fixed.find("dot") else ()):
            if widths := [width for width in range(2, most_across + 1) if not why_unshared(fixed, axis, width)]:
                yield replace(
                    alone, grid=f"{min(most_down, max(tiles // widths[-1], 1))}x{widths[-1]}", share=fixed[loop].text
                )
    yield replace(alone, stages=1)


PLANNER = Planner(_candidates, TensixTileSchedule)

"""Where a task keeps its tiles, and the microtile of each product."""

from functools import cached_property
from typing import NamedTuple

from tilewright.backends.cpu.amx.microkernel import microtile_side
from tilewright.backends.cpu.amx.tiles import DEPTH, SIDE
from tilewright.backends.cpu.launch import LINE_BYTES
from tilewright.dtypes import FLOATS, DType
from tilewright.hardware.machine import Cpu
from tilewright.layout import Layout
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.memory import Region, first_fit
from tilewright.tile.parts import Tile
from tilewright.tile.passes.fusion import accumulators, inlined
from tilewright.tile.passes.work import elements
from tilewright.tile.program import SCALAR, UNIT, Axes, TileProgram

_PAGE_ALIASING = 1024  # bytes: rows this far apart would crowd a few of L1's sets
_MOST_FMA_ROWS = 6  # so few read b where it lies, which a product of pairs cannot


class Microshape(NamedTuple):
    mr: int
    nr: int


def held_type(dtype: DType) -> DType:
    return DType.f32 if dtype in FLOATS else DType.i64


def vector_side(axes: Axes) -> int:
    """Vectors lie along rows, unless the tile is one column."""
    return 0 if axes[1] == UNIT else 1


def suits_pairs(program: TileProgram, dot: int, machine: Cpu) -> bool:
    return (machine.amx or machine.bf16_pairs) and machine.vector_bytes == 64 and program[dot].text == DType.bf16


class Homes:
    """Keys are nodes, and (dot, side) for the copies of a product's operands: a strip of `a`, and panels of `b`."""

    def __init__(self, program: TileProgram, machine: Cpu) -> None:
        self.program, self.machine, self.lanes = program, machine, machine.vector_bytes // 4
        # A row or a column is a few values that many elements read.
        self.inlined = inlined(program, lambda tile: UNIT not in program[tile].axes or self._is_read_alike(tile))
        self.accumulators = accumulators(program)
        self.paired = {dot for dot in program.find("dot") if suits_pairs(program, dot, machine) and self._is_tall(dot)}
        self.on_amx = machine.amx and bool(self.paired)
        self.microshapes = {dot: self._microshape(dot) for dot in program.find("dot")}

    def _is_read_alike(self, tile: int) -> bool:
        users = (self.program[user] for user in self.program.users[tile])
        return all(user.axes == self.program[tile].axes or user.op == "reduce" for user in users)

    def _is_tall(self, dot: int) -> bool:
        return self.extents(self.program[dot].axes)[0] > _MOST_FMA_ROWS

    def extents(self, axes: Axes) -> tuple[int, int]:
        return elements(self.program, axes[0]), elements(self.program, axes[1])

    def _microshape(self, dot: int) -> Microshape:
        """The one that wastes least on this tile, of those that nearly fill the registers."""
        (rows, columns), registers = self.extents(self.program[dot].axes), self.machine.vector_registers
        if self.on_amx and dot in self.paired:
            return Microshape(microtile_side(rows), microtile_side(columns))

        def cycles(shape: Microshape) -> int:
            vectors = shape.nr // self.lanes
            step = max(shape.mr * vectors, shape.mr + vectors, 8)  # FMAs, loads, or the FMAs' latency
            return ceil_div(rows, shape.mr) * ceil_div(columns, shape.nr) * step

        widths = (4, 2, 1) if registers > 16 else (2, 4, 1)
        heights = [min(rows, 12, (registers - 1 - vectors) // vectors) for vectors in widths]
        return min(
            (Microshape(mr, vectors * self.lanes) for mr, vectors in zip(heights, widths, strict=True)), key=cycles
        )

    def is_read_in_place(self, dot: int, side: int) -> bool:
        """Whether an operand's own home serves the microkernel."""
        node = self.program[dot]
        is_rounded = node.text in (DType.f32, self.program[node.args[side]].dtype)
        return side == 0 and is_rounded and node.args[side] not in self.inlined

    def _matrix(self, name: str, dtype: DType, rows: int, columns: int) -> Tile:
        """Sweeps and microtiles may run past its edges."""
        pitch = round_up(columns, max([2 * self.lanes, *(shape.nr for shape in self.microshapes.values())]))
        pitch += LINE_BYTES // dtype.itemsize * (rows > 1 and pitch * dtype.itemsize % _PAGE_ALIASING == 0)
        rows = max([rows, *(round_up(rows, shape.mr) for shape in self.microshapes.values() if rows > 1)])
        return Tile(name, "scratch", dtype, Layout((rows, pitch), (pitch, 1)))

    def _copies(self, dot: int, name: str) -> dict[object, Tile]:
        """Of a product's operands."""
        (mr, nr), (depth, columns) = self.microshapes[dot], self.extents(self.program[self.program[dot].args[1]].axes)
        if dot in self.paired:
            steps = ceil_div(depth, DEPTH)
            strip = Layout((mr, pitch := (steps | 1) * DEPTH), (pitch, 1))  # its rows spread over the sets of L1
            shape = (2, steps * SIDE), (SIDE, round_up(columns, max(DEPTH, nr)) // SIDE)
            pairs = Layout(shape, ((1, DEPTH), (2, SIDE * steps * DEPTH)))
            return {
                (dot, 0): Tile(f"a of {name}", "scratch", DType.bf16, strip),
                (dot, 1): Tile(f"b of {name}", "scratch", DType.bf16, pairs),
            }
        copies: dict[object, Tile] = {}
        if not self.is_read_in_place(dot, 0):
            copies[dot, 0] = self._matrix(f"a of {name}", DType.f32, max(mr, 2), depth)
        panels = Layout((depth, (nr, ceil_div(columns, nr))), (nr, (1, nr * depth)))
        return copies | {(dot, 1): Tile(f"b of {name}", "scratch", DType.f32, panels)}

    @cached_property
    def tiles(self) -> dict[object, Tile]:
        program, tiles = self.program, dict[object, Tile]()
        for position, node in enumerate(program.nodes):
            name = f"{node.op} at line {node.line}" if node.line else node.op
            rows, columns = self.extents(node.axes)
            if node.op == "dot":
                tiles |= self._copies(position, name)
            if node.axes != SCALAR and node.op != "store" and position not in {*self.inlined, *self.accumulators}:
                shape = (rows, columns) if vector_side(node.axes) else (1, rows)
                tiles[position] = self._matrix(name, held_type(node.dtype), *shape)
        return tiles

    def _last_read(self, position: int) -> int:
        program, last = self.program, position
        for user in program.users[position]:
            reader = self._last_read(user) if user in self.inlined else user
            loops = set(program.enclosing(reader)) - set(program.enclosing(position))
            last = max(last, reader, *(end for end in program.find("end") if program[end].args[0] in loops))
        return last

    def _life(self, key: object) -> range:
        if isinstance(key, tuple):
            return range(key[0], key[0] + 1)
        assert isinstance(key, int)
        is_carry = self.program[key].op == "carry"
        return range(len(self.program.nodes)) if is_carry else range(key, self._last_read(key) + 1)

    @cached_property
    def regions(self) -> dict[object, Region]:
        regions = {key: Region(tile.name, 0, round_up(tile.nbytes, LINE_BYTES)) for key, tile in self.tiles.items()}
        return first_fit(regions, {key: self._life(key) for key in regions})

    @property
    def nbytes(self) -> int:
        return max((region.end for region in self.regions.values()), default=0)

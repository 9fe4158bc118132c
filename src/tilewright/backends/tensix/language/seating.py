"""How the cores of a rectangle share a tile program's parallel iterations, and which of them load together."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.pages import Blocks, Cores, Pair
from tilewright.hardware.tensix import Tensix
from tilewright.ops.tensor import ceil_div
from tilewright.tile.passes.work import grid, stop_of
from tilewright.tile.pipeline.order import TileOrder, tile_order
from tilewright.tile.pipeline.scalars import Scalars, all_of
from tilewright.tile.program import TileProgram
from tilewright.tile.values import Int, minimum


class Line(NamedTuple):
    """A row or a column of cores that load a block together. They are `stride` workers apart, from the `leader` on."""

    way: int  # 0 for a row and 1 for a column, which have semaphores of their own
    size: int
    member: Int
    leader: Int
    stride: int


class Walker(Protocol):
    """A kernel that is being written."""

    program: TileProgram
    homes: Homes
    scalars: Scalars
    worker: Int
    is_inside: Int  # whether the present iteration is more than padding

    def along(self, loop: int, name: str, count: int) -> Any: ...
    def around_slice(self, band: Int, column: Int) -> Any: ...


class Dealt(NamedTuple):
    """The iterations go round the cores. With a `shared` parallel axis, each row takes adjacent tiles along it."""

    machine: Tensix
    cores: Cores
    shared: int | None = None  # its place among the parallel axes

    @property
    def held(self) -> Mapping[int, Holding]:
        return {}

    @property
    def ublock(self) -> Pair:
        return 1, 1

    @property
    def group_size(self) -> int:
        return 1 if self.shared is None else self.cores.across

    def _order(self, program: TileProgram) -> TileOrder:
        order = tile_order(program, self.cores.size // self.group_size, 2**62, None)
        counts = tuple(
            count // self.group_size if axis == self.shared else count for axis, count in enumerate(order.counts)
        )
        return order._replace(counts=counts)

    def iterations(self, program: TileProgram) -> int:
        return self._order(program).tiles * self.group_size

    def line(self, program: TileProgram, load: int, worker: Int) -> Line | None:
        if self.shared is None or program.find("parallel")[self.shared] in program.sources([load]):
            return None
        return Line(0, self.group_size, worker % self.group_size, worker - worker % self.group_size, 1)

    @contextmanager
    def walk(self, kernel: Walker, only: Collection[int] | None = None) -> Iterator[None]:
        program, scalars, size = kernel.program, kernel.scalars, self.group_size
        with scalars.parallel(self._order(program), kernel.worker // size, self.cores.size // size):
            if self.shared is not None:
                axis = program.find("parallel")[self.shared]
                own = scalars[axis] * size + kernel.worker % size * program[axis].number
                scalars.values[axis] = scalars.code.let("own", own)
            yield


Holding: TypeAlias = Literal["resident", "shared"]


class Blocked(NamedTuple):
    """Each core makes its own mblock of every slice, as `blocks` has them. The last parallel loops are `rows` and,
    unless those stay whole, `columns`. Any others count matrices.

    Constants that are `held`, by their slots, are loaded once. Those that are shared lie at `shared_address`, dealt
    over a column of cores. A product's factors are multicast along the rows and down the columns.
    """

    machine: Tensix
    cores: Cores
    blocks: Blocks
    held: Mapping[int, Holding] = {}
    shared_address: int = 0

    @property
    def ublock(self) -> Pair:
        return self.blocks.ublock

    def _sides(self, program: TileProgram) -> dict[int, int]:
        loops = program.find("parallel")
        return {loop: side for loop in loops for side in (0, 1) if program[loop].text == ("rows", "columns")[side]}

    def counts(self, program: TileProgram) -> dict[int, int]:
        """How many blocks one core goes over, along each parallel loop."""
        counts, blocks = dict(zip(program.find("parallel"), grid(program), strict=True)), self.blocks
        for loop, side in self._sides(program).items():
            counts[loop] = blocks.t[side] * TILE * blocks.tiles[side] // program[loop].number
        return counts

    def iterations(self, program: TileProgram) -> int:
        return prod(self.counts(program).values()) * self.cores.size

    def line(self, program: TileProgram, load: int, worker: Int) -> Line | None:
        (rows, columns), slot = self.blocks.grid, program[load].number
        if not program.find("dot") or slot > 1 or (columns, rows)[slot] == 1:
            return None
        if slot == 0:
            return Line(0, columns, worker % columns, worker - worker % columns, 1)
        return Line(1, rows, worker // columns, worker % columns, columns)

    @contextmanager
    def walk(self, kernel: Walker, only: Collection[int] | None = None) -> Iterator[None]:
        """Along `only` some loops, it is no part of any slice. A block of padding repeats the last one."""
        program, scalars, blocks, sides = kernel.program, kernel.scalars, self.blocks, self._sides(kernel.program)
        batch = {loop: count for loop, count in self.counts(program).items() if loop not in sides}
        with ExitStack() as nest:

            def counter(loop: int, name: str, count: int) -> Int:
                return nest.enter_context(kernel.along(loop, name, count)) if only is None or loop in only else 0

            nest.enter_context(scalars.scope(ExitStack()))
            rows, slices = next(iter(sides)), list[Int]([0, 0])
            if blocks.is_z_major:
                slices[0] = counter(rows, "band", blocks.t[0])
            matrix: Int = 0
            for loop, count in batch.items():
                scalars.values[loop] = counter(loop, program[loop].text, count)
                matrix = matrix * count + scalars.values[loop]
            for loop, side in sides.items():
                if side or not blocks.is_z_major:
                    slices[side] = counter(loop, ("band", "panel")[side], blocks.t[side])
            if only is None:
                band = slices[0] * blocks.matrices + matrix if blocks.is_z_major else matrix * blocks.t[0] + slices[0]
                nest.enter_context(kernel.around_slice(band, slices[1]))
            kernel.is_inside = 1
            for loop, side in sides.items():
                size, span, stop = program[loop].number, TILE * blocks.tiles[side], stop_of(program, loop)
                cell = kernel.worker % blocks.grid[1] if side else kernel.worker // blocks.grid[1]
                start = (slices[side] * blocks.grid[side] + cell) * span + counter(loop, "block", span // size) * size
                if blocks.t[side] * blocks.grid[side] * span - size >= stop:
                    start = scalars.code.let("start", start)
                    kernel.is_inside = all_of(kernel.is_inside, start < stop)
                    start = minimum(start, (ceil_div(stop, size) - 1) * size)
                scalars.values[loop] = scalars.code.let(program[loop].text, start)
            yield


Seating: TypeAlias = Dealt | Blocked

"""Where the tiles of a stack of matrices lie: in DRAM banks, or in a ring in some cores' L1.

Each rule is written once, over `Int`. With numbers it serves the simulator and the host, and with variables it is
printed into the kernels.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from tilewright.ops.tensor import ceil_div
from tilewright.tile.passes.scalar_unit import choose
from tilewright.tile.values import Instruction, Int, IntValue

Pair: TypeAlias = tuple[int, int]
ROW_PITCH = 256  # a core is named by y * ROW_PITCH + x


def pick(index: Int, table: Sequence[int]) -> Int:
    if not isinstance(index, IntValue):
        return table[index]
    if len(set(table)) == 1:
        return table[0]
    entries = ", ".join(map(str, table))
    spelling = f"[](int32_t i) {{{{ static constexpr int32_t TABLE[] = {{{{{entries}}}}}; return TABLE[i]; }}}}({{0}})"
    return Instruction(spelling, lambda _, at: table[at])(index)


class Cores(NamedTuple):
    """A rectangle of workers, in the device's logical coordinates. They count by rows, or transposed by columns."""

    x: int
    y: int
    across: int
    down: int
    is_transposed: bool = False

    @property
    def size(self) -> int:
        return self.across * self.down

    def at(self, index: Int) -> tuple[Int, Int]:
        if self.is_transposed:
            return self.x + index // self.down, self.y + index % self.down
        return self.x + index % self.across, self.y + index // self.across

    @property
    def each(self) -> list[Pair]:
        return [self.at(index) for index in range(self.size)]  # type: ignore[misc]


class TileIndex(NamedTuple):
    """`input` counts through a microbatch."""

    input: Int
    matrix: Int
    row: Int
    column: Int


class Blocks(NamedTuple):
    """Each of `matrices` is cut into `t` slices, a slice into a `grid` of mblocks, and those into ublocks of tiles.

    If it `is_z_major`, a band of rows of every matrix comes before the next band.
    """

    matrices: int
    grid: Pair
    t: Pair
    mblock: Pair
    ublock: Pair
    is_z_major: bool = False

    @property
    def tiles(self) -> Pair:
        """Of an mblock."""
        return self.mblock[0] * self.ublock[0], self.mblock[1] * self.ublock[1]

    @property
    def row_slices(self) -> int:
        return self.matrices * self.t[0]

    def place(self, tile: TileIndex) -> tuple[Int, Int, Int]:
        """Its slice, counting through all inputs; its cell of the grid; and its place in that mblock."""
        (height, width), (a, b), (rows, columns) = self.tiles, self.ublock, self.grid
        down, across = tile.row // (height * rows), tile.column // (width * columns)
        band = down * self.matrices + tile.matrix if self.is_z_major else tile.matrix * self.t[0] + down
        cell = tile.row // height % rows * columns + tile.column // width % columns
        ublock = tile.row % height // a * self.mblock[1] + tile.column % width // b
        within = (ublock * a + tile.row % a) * b + tile.column % b
        return (tile.input * self.row_slices + band) * self.t[1] + across, cell, within


class Interleaved(NamedTuple):
    """Page by page round all the banks, from `first_page` after `address`. Each of the `slots` holds one input."""

    tiles: tuple[int, int, int]
    slots: int = 1
    first_page: int = 0
    slot_pages: int = 0
    address: int = 0
    memory: str = "arena"

    def place(self, tile: TileIndex, page_bytes: int, banks: Int) -> tuple[Int, Int]:
        _, rows, columns = self.tiles
        page = self.first_page + tile.input % self.slots * self.slot_pages
        page += (tile.matrix * rows + tile.row) * columns + tile.column
        return page % banks, self.address + page // banks * page_bytes


class Panels(NamedTuple):
    """Each cell of the grid is a buffer in one bank, which holds `slots` inputs."""

    blocks: Blocks
    slots: int
    banks: tuple[int, ...]
    addresses: tuple[int, ...]
    memory: str = "queues"

    def place(self, tile: TileIndex, page_bytes: int, banks: Int) -> tuple[Int, Int]:
        number, cell, within = self.blocks.place(tile._replace(input=tile.input % self.slots))
        page = number * prod(self.blocks.tiles) + within
        return pick(cell, self.banks), pick(cell, self.addresses) + page * page_bytes


class Segment(NamedTuple):
    """Room for so many slices, at one address on each of some cores."""

    cores: Cores
    address: int
    slots: int


class SliceRing(NamedTuple):
    """Slices take the slots of all the `segments` in turn. In the first, each mblock lies on the core that made it."""

    blocks: Blocks
    segments: tuple[Segment, ...]
    memory: str = "heap"

    @property
    def slots(self) -> int:
        return sum(segment.slots for segment in self.segments)

    def place(self, tile: TileIndex, page_bytes: int, banks: Int) -> tuple[Int, Int]:
        (number, cell, within), cells = self.blocks.place(tile), prod(self.blocks.grid)
        slot, index = number % self.slots, within * cells + cell

        def within_segments(slot: Int, segment: Segment, *rest: Segment) -> tuple[Int, Int]:
            (x, y), size = segment.cores.at(index % segment.cores.size), segment.cores.size
            page = slot * ceil_div(prod(self.blocks.tiles) * cells, size) + index // size
            here = y * ROW_PITCH + x, segment.address + page * page_bytes
            if not rest:
                return here
            later, is_here = within_segments(slot - segment.slots, *rest), slot < segment.slots
            if isinstance(is_here, IntValue):
                return choose(is_here, here[0], later[0]), choose(is_here, here[1], later[1])
            return here if is_here else later

        return within_segments(slot, *self.segments)


# An address counts from the start of its `memory`: the "arena" of its format, the "queues" in DRAM or the "heap" in L1.
Pages: TypeAlias = Interleaved | Panels | SliceRing

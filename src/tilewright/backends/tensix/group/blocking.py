"""A group's product cut into panels, blocks and sub-blocks, and the L1 that this takes. Sizes count tiles."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from tilewright.backends.tensix.device.chip import CircularBufferConfig
from tilewright.backends.tensix.device.matrix import Arithmetic
from tilewright.backends.tensix.formats import FORMATS, FP32, Format, tiles_layout
from tilewright.backends.tensix.group.operands import L1Map, Operand
from tilewright.backends.tensix.group.team import ADDENDS, INPUTS, SIDES, Side, Team, share
from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.layout import Layout
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.tile.memory import Region, misplacement
from tilewright.tile.parts import Ring, Tile

BUFFER_NUMBERS = {"activation": 0, "weight": 1, "addend0": 2, "addend1": 3, "output": 16, "partial sums": 24}
STAGES = 2
_WORDS = ("reader status", "writer status", "stop flag")
_SEMAPHORES = tuple(f"{side} {use}" for side in INPUTS for use in ("ready", "arrival", "valid"))
# Offsets in the control region. The NoC moves no less than 16 bytes.
CONTROL = {name: 16 * index for index, name in enumerate((*_WORDS, *_SEMAPHORES))}
CONTROL_BYTES = 192
_MOST_PAGES = 2**16 - 1


class Addend(NamedTuple):
    """A matrix that is added to the product, or one row that is added to every row."""

    operand: Operand
    is_row: bool


def check_aligned(region: Region, alignment: int) -> None:
    if region.address % alignment:
        nearest = round_up(region.address, alignment)
        raise PlanError(f"{region} is misaligned: it needs {alignment} bytes, as {nearest:#x} has")


def runs(extent: int, size: int) -> list[tuple[int, int]]:
    """`extent` cut into pieces of `size`: each size that occurs, and how often."""
    return [(length, count) for length, count in ((size, extent // size), (extent % size, 1)) if length and count]


@lru_cache(4096)
def block_cycles(
    arithmetic: Arithmetic, left: Format, right: Format, block: tuple[int, int, int], subblock: tuple[int, int]
) -> float:
    """One step of compute. The packer spills a sub-block while the next is multiplied."""
    return sum(
        tall
        * wide
        * max(
            arithmetic.multiply_cycles(left, right, rows, columns, block[2]),
            arithmetic.pack_cycles(arithmetic.sums, rows * columns),
        )
        for rows, tall in runs(block[0], subblock[0])
        for columns, wide in runs(block[1], subblock[1])
    )


@lru_cache(1024)
def _fastest_subblock(
    arithmetic: Arithmetic, left: Format, right: Format, block: tuple[int, int, int], most: int
) -> tuple[int, int]:
    """Among those of at most `most` tiles."""
    shapes = [(rows, min(most // rows, block[1])) for rows in range(1, min(most, block[0]) + 1)]
    return min(shapes, key=lambda shape: block_cycles(arithmetic, left, right, block, shape))


@dataclass(frozen=True)
class GroupBlocking:
    """A member walks its panel in blocks of `block_m` × `block_n`, and K in steps of `depth`."""

    team: Team
    mt: int
    kt: int
    nt: int
    block_m: int
    block_n: int
    depth: int
    activation: Operand
    weight: Operand
    output: Operand
    arithmetic: Arithmetic
    function: str | None = None
    l1: L1Map = field(default_factory=L1Map)
    k_tail: int = 0  # how much of K the last tile holds, if the rest may not be zero
    addends: tuple[Addend, ...] = ()
    is_scaled: bool = False  # by a run-time alpha, before the addends

    def __post_init__(self) -> None:
        machine, group = self.team.machine, self.team.group
        for name, tiles, parts in (("columns", self.nt, group.n), ("rows", self.mt, group.m)):
            require(parts <= tiles, f"{parts} members share {tiles} {name} of tiles, so one has no {name}; use fewer")
        require(self.kt % self.depth == 0, f"a block depth of {self.depth} does not divide Kt = {self.kt}")
        formats = [self.arithmetic.sums, *map(self.format, self.sides)]
        require(machine.matrix.fp32 or FP32 not in formats, f"{machine.name} has no fp32; use bf16")
        require(self.sums_in_dest, f"the DEST of {machine.name} has no tile to spare for a bias or a residual")
        require(self.weight.place != "l1", "weights stream from DRAM; only the activation and output lie in L1")
        require(
            self.team.mode == "cooperative_2d" or "l1" not in (self.activation.place, self.output.place),
            "an operand block-sharded in L1 needs mode='cooperative_2d'",
        )
        require(self.l1_size <= machine.l1_bytes, f"L1 has {machine.l1_bytes:,} bytes, not {self.l1_size:,}")
        reason = misplacement(self.regions, "L1", self.l1_size)
        require(not reason, f"the buffers overflow L1 or overlap: {reason}; use smaller blocks")
        require(self.buffers[0].address >= self.regions[0].end, "the buffers must lie above the kernel text")
        require(max(buffer.pages for buffer in self.buffers) <= _MOST_PAGES, "a buffer has too many pages to count")
        read_into = self.regions[1 : 1 + len(INPUTS) + len(self.addends)]
        for region in self.regions[1:]:
            check_aligned(region, machine.dram.read_alignment if region in read_into else machine.noc.alignment)

    @cached_property
    def added(self) -> dict[Side, Addend]:
        return dict(zip(ADDENDS, self.addends, strict=False))

    @property
    def sides(self) -> tuple[Side, ...]:
        return (*SIDES, *self.added)

    def operand(self, side: Side) -> Operand:
        operand: Operand = self.added[side].operand if side in ADDENDS else getattr(self, side)
        return operand

    def format(self, side: Side) -> Format:
        return FORMATS[self.operand(side).format]

    def extents(self, side: Side) -> tuple[int, int]:
        if side in INPUTS:
            return (self.mt, self.kt) if side == "activation" else (self.kt, self.nt)
        return 1 if self.is_row(side) else self.mt, self.nt

    @property
    def exact_buffers(self) -> list[int]:
        """These are unpacked straight to DEST, or sums and addends would lose bits in a source register."""
        wide = [each.number for each in self.buffers if each.format is FP32 and each.name not in SIDES]
        return wide if self.arithmetic.sums is FP32 else []

    def is_row(self, side: Side) -> bool:
        return side in ADDENDS and self.added[side].is_row

    def panel(self, member: int) -> tuple[range, range]:
        """The member's rows and columns of the output."""
        (row, column), group = self.team.seats[member], self.team.group
        return share(self.mt, group.m, row), share(self.nt, group.n, column)

    @cached_property
    def widest(self) -> tuple[int, int]:
        return ceil_div(self.mt, self.team.group.m), ceil_div(self.nt, self.team.group.n)

    @property
    def counts(self) -> tuple[int, int, int]:
        """The blocks along m and n and the steps along k. They are the widest panel's, so that all keep in step."""
        return ceil_div(self.widest[0], self.block_m), ceil_div(self.widest[1], self.block_n), self.kt // self.depth

    @cached_property
    def subblock(self) -> tuple[int, int]:
        """The fastest shape that DEST holds."""
        left, right = map(self.format, INPUTS)
        block = self.block_m, self.block_n, self.depth
        return _fastest_subblock(self.arithmetic, left, right, block, self.sums_in_dest)

    @property
    def sums_in_dest(self) -> int:
        """An addend passes through a tile of its own on its way to the sums."""
        return self.arithmetic.dest_tiles - (1 if self.addends else 0)

    def is_even(self, axis: int) -> bool:
        """Whether every block of every member is whole along m or n."""
        tiles, group = (self.mt, self.nt)[axis], self.team.group
        return tiles % ((group.m * self.block_m, group.n * self.block_n)[axis]) == 0

    @property
    def shard_depth(self) -> int:
        """The columns of a block-sharded activation that one member holds."""
        return ceil_div(self.kt, self.team.group.n)

    # L1

    @property
    def l1_size(self) -> int:
        return self.team.machine.l1_bytes if self.l1.size is None else self.l1.size

    @cached_property
    def _stages(self) -> dict[str, tuple[Format, int, int, int]]:
        """For each buffer the format, the rows and columns of a stage, and the number of stages."""
        stages: dict[str, tuple[Format, int, int, int]] = {
            "activation": (self.format("activation"), self.block_m, self.depth, STAGES),
            "weight": (self.format("weight"), self.depth, self.block_n, STAGES),
        }
        for side in self.added:
            stages[side] = self.format(side), 1 if self.is_row(side) else self.block_m, self.block_n, 1
        stages["output"] = self.format("output"), 1, 1, STAGES
        if self.depth < self.kt:
            count = ceil_div(self.block_m, self.subblock[0]) * ceil_div(self.block_n, self.subblock[1])
            stages["partial sums"] = (self.arithmetic.sums, *self.subblock, count)
        return stages

    @cached_property
    def _text_end(self) -> int:
        return self.team.machine.l1_first_address if self.l1.text_end is None else self.l1.text_end

    @cached_property
    def buffers(self) -> tuple[CircularBufferConfig, ...]:
        aligned = round_up(self._text_end, self.team.machine.dram.read_alignment)
        address, buffers = aligned if self.l1.buffers is None else self.l1.buffers, []
        for name, (format, rows, columns, stages) in self._stages.items():
            buffers.append(CircularBufferConfig(BUFFER_NUMBERS[name], name, format, rows * columns * stages, address))
            address += buffers[-1].nbytes
        return tuple(buffers)

    @cached_property
    def control(self) -> Region:
        top = self.l1_size - self.l1_size % self.team.machine.dram.read_alignment
        return Region(
            "the control region", top - CONTROL_BYTES if self.l1.control is None else self.l1.control, CONTROL_BYTES
        )

    @cached_property
    def shards(self) -> dict[Side, Region]:
        tiles: dict[Side, int] = {
            "activation": self.widest[0] * self.shard_depth,
            "output": self.widest[0] * self.widest[1],
        }
        top, shards = self.control.address if self.l1.control is None else self.l1_size, {}
        for side, count in tiles.items():
            if (operand := self.operand(side)).place == "l1":
                top -= (nbytes := count * operand.page_bytes)
                shards[side] = Region(f"the {side} shard", top if operand.address is None else operand.address, nbytes)
        return shards

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        buffers = (Region(str(buffer), buffer.address, buffer.nbytes) for buffer in self.buffers)
        return Region("kernel text", 0, self._text_end), *buffers, *self.shards.values(), self.control

    @property
    def semaphores(self) -> dict[int, str]:
        return {self.control.address + CONTROL[name]: f"the {name} semaphore" for name in _SEMAPHORES}

    @property
    def rings(self) -> list[Ring]:
        return [
            Ring(str(buffer), (_tile(buffer.name, format, rows, columns),), stages)
            for buffer, (format, rows, columns, stages) in zip(self.buffers, self._stages.values(), strict=True)
        ]


def _tile(name: str, format: Format, rows: int, columns: int) -> Tile:
    if format.dtype:
        return Tile(name, "L1", format.dtype, tiles_layout(rows, columns))
    layout = Layout((rows, columns, format.tile_bytes), (columns * format.tile_bytes, format.tile_bytes, 1))
    return Tile(f"{name} in {format.name}", "L1", DType.u8, layout)

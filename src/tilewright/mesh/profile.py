"""What an operator's kernels take, in a form that scales to any blocking.

They are written once, for blocks of one tile, and each cost is noted with the axes of a block that it grows with.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

from tilewright.backends.tensix.formats import BF16, FP32, TILE, Format
from tilewright.backends.tensix.language import units
from tilewright.backends.tensix.language.dataflow import Control, Neighbours, Transfer
from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.movement import Movement, TileCost
from tilewright.backends.tensix.language.pages import Blocks, Cores, Pair
from tilewright.backends.tensix.language.programs import OperatorKernels
from tilewright.backends.tensix.language.seating import Blocked
from tilewright.backends.tensix.language.stores import Stored
from tilewright.errors import PlanError
from tilewright.hardware.tensix import Tensix
from tilewright.ops.tensor import ceil_div
from tilewright.tile.passes.rewrite import sized
from tilewright.tile.passes.work import stop_of
from tilewright.tile.program import NOWHERE, TileProgram

ROWS, COLUMNS, DEPTH = AXES = "rows", "columns", "depth"
Block: TypeAlias = Mapping[str, int]  # tiles along each of those
Side: TypeAlias = str | int  # one of those, or a fixed number of tiles


def tiles_of(sides: Sequence[Side], block: Block) -> list[int]:
    return [block[side] if isinstance(side, str) else side for side in sides]


class Flow(NamedTuple):
    """A load or a store. For each block it runs `times`, or so often in each step if its sides take in the depth.

    It `follows` some axes, and apart from those has so many `distinct` blocks. In all it `spans` so many tiles.
    Its indices take `fetching` cycles for each row of tiles, less the share that the last row is `short`.
    """

    slot: int
    format: Format
    sides: tuple[Side, ...]
    spans: Pair
    follows: frozenset[str]
    distinct: int
    times: int
    movement: Movement
    fetching: float = 0
    short: float = 0


class Profile(NamedTuple):
    """`cycles` are the compute kernel's for one block, but for a product's own, and `scratch` its bytes.

    If the operator has no kernels there is no `program`, and the figures are those of a copy.
    """

    program: TileProgram | None
    loads: Sequence[Flow]
    store: Flow
    cycles: Sequence[tuple[Sequence[str], bool, float]]  # by the axes that they grow with, and if they are a step's
    scratch: Sequence[tuple[Sequence[Side], int]]
    has_ublocks: bool = False  # whether both factors go from their buffers to the matrix unit as they are
    refusal: str = ""

    def scratch_bytes(self, block: Block) -> int:
        return sum(nbytes * prod(tiles_of(sides, block)) for sides, nbytes in self.scratch)


def _sides(homes: Homes, axes: tuple[int, int]) -> tuple[Side, ...]:
    names = (homes.program[axis].text if axis >= 0 else "" for axis in axes)
    return tuple(name if name in AXES else tiles for name, tiles in zip(names, homes.tiles(axes), strict=True))


def _flow(homes: Homes, position: int, transfer: Transfer) -> Flow:
    program, node = homes.program, homes.program[position]
    counts = {loop: stop_of(program, loop) for loop in program.find("parallel")}
    counts |= {loop: homes.trips(loop) for loop in program.enclosing(position)}
    followed = [loop for loop in program.sources([position]) if loop in counts]
    rows, columns = (ceil_div(extent, TILE) for extent in transfer.access.extents)
    return Flow(
        node.number,
        homes.tensors[node.number].format,
        _sides(homes, node.axes),
        (rows, columns),
        frozenset(program[loop].text for loop in followed) & frozenset(AXES),
        prod(counts[loop] for loop in followed if program[loop].text not in AXES),
        prod(counts[loop] for loop in program.enclosing(position) if program[loop].text != DEPTH),
        transfer.movement,
        transfer.fetching,
        -transfer.access.extents[0] % TILE / TILE if rows > 1 else 0,
    )


def _written(program: TileProgram, stored: Sequence[Stored], machine: Tensix) -> Profile:
    homes = Homes(sized(program, dict.fromkeys(AXES, TILE)), stored)
    seating = Blocked(machine, Cores(0, 0, 1, 1), Blocks(1, (1, 1), (1, 1), (1, 1), (1, 1)))
    kernels, fixed = OperatorKernels(homes, seating, Control(), Neighbours(), 1), homes.program
    cycles = Counter[tuple[tuple[str, ...], bool]]()
    for (axes, scope), own in kernels.compute.tally.items():
        is_step = scope != NOWHERE and fixed[scope].text == DEPTH
        grows = tuple(side for side in _sides(homes, axes) if isinstance(side, str))
        cycles[grows, is_step] += own / max(homes.trips(scope), 1) if is_step else own  # type: ignore[assignment]
    formats = {units.VALUES: FP32, units.NARROW_FACTORS: BF16, units.WIDE_FACTORS: FP32}
    taken = kernels.compute.scratch_blocks.items()
    scratch = [(_sides(homes, axes), count * formats[buffer].tile_bytes) for (buffer, axes), count in taken]
    return Profile(
        program,
        [_flow(homes, *each) for each in kernels.reader.transfers.items()],
        _flow(homes, *next(iter(kernels.writer.transfers.items()))),
        [(*key, own) for key, own in cycles.items()],
        [*scratch, ((), FP32.tile_bytes + BF16.tile_bytes)],  # two of the buffers are there even if they are unused
        kernels.compute.has_ublocks,
    )


def _copy(stored: Sequence[Stored], slot: int, machine: Tensix, refusal: str) -> Profile:
    format = stored[slot].format
    tile = TileCost(format.tile_bytes / machine.noc.bytes_per_cycle, 1, format.tile_bytes)
    store = Flow(
        slot, format, (ROWS, COLUMNS), stored[slot].stores[0].tiles[1:], frozenset(), 1, 1, Movement(tile, (0, 0), 0)
    )
    return Profile(None, [], store, [((ROWS, COLUMNS), False, machine.matrix.function_cycles)], [], refusal=refusal)


@lru_cache(1024)
def profile(programs: tuple[TileProgram, ...], stored: tuple[Stored, ...], machine: Tensix, most_bytes: int) -> Profile:
    """Of the first program whose smallest blocks fit in `most_bytes`. Its inputs count twice, to leave edges room."""
    one, refusal = dict.fromkeys(AXES, 1), ""
    for program in programs:
        try:
            found = _written(program, stored, machine)
        except PlanError as error:
            refusal = str(error)
            continue
        *loads, store = (
            2 * flow.format.tile_bytes * prod(tiles_of(flow.sides, one)) for flow in (*found.loads, found.store)
        )
        if (nbytes := found.scratch_bytes(one) + 2 * sum(loads) + store) <= most_bytes:
            return found
        refusal = f"its kernels' buffers take {nbytes:,} bytes of L1, and can have {most_bytes:,}"
    return _copy(stored, programs[0].output_slots[0], machine, refusal)

"""Runs a group's kernels on a simulated chip, and plays the host that loads and collects the operands."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.device.chip import Chip
from tilewright.backends.tensix.device.dataflow import Mover
from tilewright.backends.tensix.device.matrix import Compute
from tilewright.backends.tensix.device.noc import NOCS
from tilewright.backends.tensix.formats import TILE_VALUES, Floats, tilize, untilize
from tilewright.backends.tensix.group.blocking import GroupBlocking
from tilewright.backends.tensix.group.storage import Piece, Storage
from tilewright.backends.tensix.group.team import INPUTS
from tilewright.errors import InputError
from tilewright.ops.tensor import ceil_div
from tilewright.runtime.simulated import Timing
from tilewright.tile.memory import Bytes, CheckedMemory
from tilewright.tile.routine import Routine
from tilewright.tile.trace import Trace

Operands: TypeAlias = Sequence[NDArray[Any]]  # the two inputs, then the addends
Outcome: TypeAlias = tuple[Floats | None, Timing]
MOST_OPERATIONS = 20_000_000  # transfers and sub-block products: some minutes
MOST_PRODUCTS = 2**24  # of tiles, with data: 8192 × 8192 × 8192


def check_size(blocking: GroupBlocking, launches: int, with_data: bool) -> None:
    team, (rows, columns), cores = blocking.team, blocking.widest, len(blocking.team.cores)
    m_blocks, n_blocks, steps = blocking.counts
    reads = len(team.movers("activation")) * rows * n_blocks + len(team.movers("weight")) * columns * m_blocks
    subblocks = prod(map(ceil_div, blocking.widest, blocking.subblock))
    per_core = steps * (subblocks + 4 * m_blocks * n_blocks) + 3 * rows * columns + 100
    for side in blocking.added:  # a row's tiles are each read, and then filled by nine copies
        per_core += 10 * m_blocks * columns if blocking.is_row(side) else rows * columns
    operations = launches * (reads * blocking.kt + cores * per_core)
    products = launches * blocking.mt * blocking.kt * blocking.nt * (cores if team.mode == "independent" else 1)
    if operations > MOST_OPERATIONS:
        raise InputError(
            f"this simulation would take {operations:,} operations, over the limit of {MOST_OPERATIONS:,}; "
            "a plan still predicts its time, as `tilewright explain` shows"
        )
    if with_data:
        check_products(products)


def check_products(products: int) -> None:
    if products > MOST_PRODUCTS:
        raise InputError(
            f"simulating with data would multiply {products:,} pairs of tiles, over the limit of {MOST_PRODUCTS:,} "
            "(8192x8192x8192); simulate the timing only, as `tilewright run --timing-only` does"
        )


def simulate(
    storage: Storage,
    routines: Mapping[str, Routine],
    arguments: Sequence[Mapping[str, Mapping[str, Any]]],
    operands: Operands | None,
    trace: Trace | None,
) -> Outcome:
    """The outputs, one unless the members are independent, and the time."""
    blocking, team = storage.blocking, storage.team
    chip = Chip(team.machine, with_data=operands is not None, trace=trace)
    for coordinate, own in zip(team.cores, arguments, strict=True):
        core = chip.add_core(coordinate, blocking.buffers, blocking.semaphores)
        for name, routine in routines.items():
            processor = Mover(core, name, NOCS[name]) if name in NOCS else Compute(core, blocking.arithmetic)
            processor.start(routine, own[name])
    if operands is None:
        return None, chip.run()

    with np.errstate(all="ignore"):  # infinities and NaNs pass through as they would on the card
        for side, matrix in zip((*INPUTS, *blocking.added), operands, strict=True):
            tiles = blocking.format(side).encode(tilize(matrix))
            for piece in dict.fromkeys(storage.pieces[side]):
                _load(chip, piece, blocking.operand(side).page_bytes, tiles)
        timing = chip.run()
    apart, format = team.mode == "independent", blocking.format("output")
    outputs = np.empty((len(team.cores) if apart else 1, blocking.mt, blocking.nt, TILE_VALUES), np.float32)
    for index, piece in enumerate(dict.fromkeys(storage.pieces["output"])):
        for memory, address, row, column in _homes(chip, piece, blocking.output.page_bytes):
            outputs[index * apart, row, column] = format.decode(memory.read(address, format.tile_bytes))
    return np.stack(list(map(untilize, outputs))), timing


def _load(chip: Chip, piece: Piece, page_bytes: int, tiles: Bytes) -> None:
    for memory, address, row, column in _homes(chip, piece, page_bytes):
        memory.write(address, tiles[row, column])


def _homes(chip: Chip, piece: Piece, page_bytes: int) -> Iterator[tuple[CheckedMemory, int, int, int]]:
    """The memory, address, row and column of each tile."""
    memories = (
        [chip.core(piece.core).l1] if piece.core else chip.banks if piece.bank is None else [chip.banks[piece.bank]]
    )
    for row in piece.rows:
        for column in piece.columns:
            slot, turn = divmod(piece.page(row, column), len(memories))
            yield memories[turn], piece.address + slot * page_bytes, row, column

"""The instructions with which a reader or a writer moves a tile program's slices.

A tile that lies whole in a page moves as that page. Otherwise it moves in runs within the rows of faces, and a run
that the NoC cannot align goes through a bounce buffer. Each effect below takes the same steps as its C++.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.tensix.device import dataflow
from tilewright.backends.tensix.device.chip import TensixCore
from tilewright.backends.tensix.device.dataflow import Mover, NocAddress
from tilewright.backends.tensix.formats import FACE, TILE, tilize
from tilewright.backends.tensix.language.addresses import Located, Spot, on_worker, spot_of
from tilewright.backends.tensix.language.pages import ROW_PITCH, TileIndex
from tilewright.backends.tensix.language.stores import Stored, place_in_tile
from tilewright.errors import SimulationError
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.engine import Steps
from tilewright.tile.values import instruction

CHUNK, STAGED = 64, 32  # a run is at most 64 bytes, and no chip's DRAM needs more alignment than that
COPY_CYCLES = 4  # for the processor to move one word in L1
ZERO_BYTES = 512  # that the firmware keeps in L1


_DEFINITIONS = """
    // Some rows and columns of a tensor, and where they start in a block of tiles.
    struct Slice { int32_t offset, down, across, rows, columns; };
    struct Block { uint32_t address, tiles_down, tiles_across, row, column; };

    inline uint32_t place_in_tile(uint32_t row, uint32_t column) {
        return (row % 32 / 16 * 2 + column % 32 / 16) * 256 + row % 16 * 16 + column % 16;
    }

    // In a block format only a tile's first element has an address.
    inline uint32_t address_in(const Block& b, uint32_t page_bytes, uint32_t row, uint32_t column) {
        const uint32_t tile = row / 32 * b.tiles_across + column / 32;
        return b.address + tile * page_bytes + place_in_tile(row, column) * (page_bytes / 1024);
    }

    inline void copy_halves(uint32_t from, uint32_t to, uint32_t bytes) {
        for (uint32_t i = 0; i < bytes; i += 2) {
            *(volatile tt_l1_ptr uint16_t*)(to + i) = *(volatile tt_l1_ptr uint16_t*)(from + i);
        }
    }

    // The bounce buffer has a chunk of 64 bytes for each staged run, and one more for all else.
    static struct { uint32_t address, count; struct { uint32_t near; uint8_t skew, bytes; } runs[32]; } bounce;

    [[maybe_unused]] static void finish_reads() {
        noc_async_read_barrier();
        invalidate_l1_cache();
        for (uint32_t i = 0; i < bounce.count; ++i) {
            copy_halves(bounce.address + 64 * i + bounce.runs[i].skew, bounce.runs[i].near, bounce.runs[i].bytes);
        }
        bounce.count = 0;
    }

    static void move_run(bool writes, uint64_t far, uint32_t alignment, uint32_t near, uint32_t bytes) {
        const uint32_t skew = uint32_t(far) % 64, spare = bounce.address + 64 * 32 + skew;
        if (writes && (skew - near) % 16 == 0) {
            noc_async_write(near, far, bytes);
        } else if (writes) {
            copy_halves(near, spare, bytes);
            noc_async_write(spare, far, bytes);
            noc_async_write_barrier();
        } else if ((skew | near | bytes) % 16 == 0 && (skew - near) % alignment == 0) {
            noc_async_read(far, near, bytes);
        } else {
            noc_async_read(far - skew, bounce.address + 64 * bounce.count, 64);
            bounce.runs[bounce.count] = {near, uint8_t(skew), uint8_t(bytes)};
            if (++bounce.count == 32) finish_reads();
        }
    }

    static void clear(uint32_t address, uint32_t bytes) {
        for (uint32_t done = 0; done < bytes; done += MEM_ZEROS_SIZE) {
            const uint32_t count = std::min<uint32_t>(bytes - done, MEM_ZEROS_SIZE);
            noc_async_read(get_noc_addr(MEM_ZEROS_BASE), address + done, count);
        }
    }

    static void clear_beyond(uint32_t tile, uint32_t page_bytes, uint32_t rows, uint32_t columns) {
        noc_async_read_barrier();
        const uint32_t halves = page_bytes / 2048;
        for (uint32_t row = 0; row < 32; ++row) {
            for (uint32_t column = row < rows ? columns : 0; column < 32; ++column) {
                auto* element = (volatile tt_l1_ptr uint16_t*)tile + place_in_tile(row, column) * halves;
                element[0] = element[halves - 1] = 0;
            }
        }
    }

    // A load of a whole block zeroes the tiles that it does not fill. A page's padding may hold anything, and is
    // zeroed below the slice if `trims` has bit 0, and beside it if bit 1. With no `tiles_down` it is part of a block.
    [[maybe_unused]]
    static void move_slice(bool writes, const Store& s, const Slice& slice, const Block& b, int trims) {
        const int32_t height = b.tiles_down ? 32 * b.tiles_down : slice.rows;
        const int32_t width = b.tiles_down ? 32 * b.tiles_across : slice.columns;
        for (int32_t top = 0; top < height; top += 32) for (int32_t left = 0; left < width; left += 32) {
            const uint32_t rows = std::clamp<int32_t>(slice.rows - top, 0, 32);
            const uint32_t columns = std::clamp<int32_t>(slice.columns - left, 0, 32);
            const int32_t first = slice.offset + top * slice.down + left * slice.across;
            const uint32_t tile = address_in(b, s.page_bytes, b.row + top, b.column + left);
            if (rows > 0 && columns > 0) {
                const Spot at = locate(s, first);
                const bool is_even = (rows == 1 || (slice.down == at.down && rows <= at.rows)) &&
                                     (columns == 1 || (slice.across == at.across && columns <= at.columns));
                const bool fills = (rows == 32 || at.row + rows == at.height) &&
                                   (columns == 32 || at.column + columns == at.width);
                if (is_even && fills && (at.row | at.column | b.row | b.column) % 32 == 0) {
                    if (writes) noc_async_write(tile, at.page, s.page_bytes);
                    else noc_async_read(at.page, tile, s.page_bytes);
                    if (trims & ((rows < 32) | (columns < 32) << 1)) clear_beyond(tile, s.page_bytes, rows, columns);
                    continue;
                }
            }
            if (!writes && b.tiles_down && rows * columns < 1024) {
                clear(tile, s.page_bytes);
                if (rows * columns > 0) noc_async_read_barrier();
            }
            for (uint32_t i = 0; i < rows; ++i) for (uint32_t j = 0, run; j < columns; j += run) {
                const Spot at = locate(s, first + int32_t(i) * slice.down + int32_t(j) * slice.across);
                const uint32_t own = b.column + left + j, size = s.page_bytes / 1024;
                run = std::min({columns - j, at.columns, 16 - at.column % 16, 16 - own % 16});
                if (slice.across != at.across) run = 1;
                const uint32_t near = address_in(b, s.page_bytes, b.row + top + i, own);
                move_run(writes, at.page + place_in_tile(at.row, at.column) * size, at.alignment, near, run * size);
            }
        }
    }

    // Integers are stored as f32.
    [[maybe_unused]] static int32_t fetch(const Store& s, int32_t offset) {
        const Spot at = locate(s, offset);
        const uint64_t far = at.page + place_in_tile(at.row, at.column) * 4;
        const uint32_t skew = uint32_t(far) % 64, spare = bounce.address + 64 * 32;
        noc_async_read(far - skew, spare, 64);
        noc_async_read_barrier();
        invalidate_l1_cache();
        return int32_t(*(volatile tt_l1_ptr float*)(spare + skew));
    }
"""


class TileMover(Mover):
    """All the movers of a program share `contents`: the tile that was last written to each page of a ring."""

    def __init__(self, core: TensixCore, unit: str, noc: int, contents: dict[NocAddress, TileIndex]) -> None:
        super().__init__(core, unit, noc)
        self.contents, self.bounce = contents, 0
        self.staged: list[tuple[int, int, int]] = []


@instruction("bounce = {{uint32_t(({0} + 63) / 64 * 64), 0, {{}}}}", _DEFINITIONS)
def bounce_at(mover: TileMover, address: int) -> None:
    mover.bounce = round_up(address, CHUNK)


def _far(mover: TileMover, at: Located, spot: Spot, writes: bool) -> NocAddress:
    pages, nbytes, chip = spot.store.pages, spot.store.format.tile_bytes, mover.chip
    assert pages is not None
    tile = TileIndex(at.input, spot.matrix, spot.row // TILE, spot.column // TILE)
    place: Any = pages.place(tile, nbytes, len(chip.banks))
    holder, address = place[0], at.starts[pages.memory] + place[1]
    within = place_in_tile(spot.row, spot.column) * (nbytes // TILE**2)
    if pages.memory != "heap":
        return mover.machine.dram.banks[holder].ports[mover.noc], chip.offsets[holder] + address + within
    page = on_worker(mover, holder % ROW_PITCH, holder // ROW_PITCH, address)
    if writes:
        mover.contents[page] = tile
    elif mover.contents.get(page) != tile:
        raise SimulationError(f"stale data: {tile} is read from a ring's page that holds {mover.contents.get(page)}")
    return page[0], address + within


class Move(NamedTuple):
    """So many `columns` of one row, from `spot` to that `row` and `column` of a tile. With none, the whole page."""

    spot: Spot
    row: int = 0
    column: int = 0
    columns: int = 0


def moves(
    stored: Stored, first: int, steps: tuple[int, int], shape: tuple[int, int], own: tuple[int, int]
) -> Iterator[Move]:
    """Of the `shape` of elements that go into one tile, from its row and column `own`."""
    (down, across), (rows, columns), at = steps, shape, spot_of(stored, first)
    (_, height, width), (row_step, column_step) = at.store.shape, at.store.steps
    is_even = (rows == 1 or (down == row_step and rows <= at.rows)) and (
        columns == 1 or (across == column_step and columns <= at.columns)
    )
    fills = (rows == TILE or at.row + rows == height) and (columns == TILE or at.column + columns == width)
    if is_even and fills and (at.row | at.column | own[0] | own[1]) % TILE == 0:
        yield Move(at)
        return
    if stored.format.dtype is None:
        raise SimulationError(f"a tile of {stored.format.name} moves only as a whole page")
    for row in range(rows):
        done = 0
        while done < columns:
            at, column = spot_of(stored, first + row * down + done * across), own[1] + done
            run = min(columns - done, at.columns, FACE - at.column % FACE, FACE - column % FACE)
            run = run if across == at.store.steps[1] else 1
            yield Move(at, own[0] + row, column, run)
            done += run


def _copy(mover: Mover, source: int, target: int, nbytes: int) -> None:
    mover.spend(COPY_CYCLES * nbytes / 2, "copy")
    if mover.chip.with_data:
        mover.core.l1.write(target, mover.core.l1.read(source, nbytes))


@instruction("finish_reads()", _DEFINITIONS)
def finish_reads(mover: TileMover) -> None:
    mover.idle_until(mover.read_at, "read")
    for run in mover.staged:
        _copy(mover, *run)
    mover.staged.clear()


def is_direct(writes: bool, far: int, near: int, nbytes: int, alignment: int) -> bool:
    """Whether the NoC can move a run with no bounce."""
    return (far - near) % 16 == 0 if writes else (far | near | nbytes) % 16 == 0 and (far - near) % alignment == 0


def _move_run(mover: TileMover, writes: bool, far: NocAddress, alignment: int, near: int, nbytes: int) -> Steps:
    skew = far[1] % CHUNK
    if is_direct(writes, skew, near, nbytes, alignment):
        yield from (
            dataflow.write.effect(mover, near, far, nbytes)
            if writes
            else dataflow.read.effect(mover, far, near, nbytes)
        )
    elif writes:
        _copy(mover, near, spare := mover.bounce + CHUNK * STAGED + skew, nbytes)
        yield from dataflow.write.effect(mover, spare, far, nbytes)
        mover.idle_until(mover.acknowledged_at, "write")
    else:
        chunk = mover.bounce + CHUNK * len(mover.staged)
        yield from dataflow.read.effect(mover, (far[0], far[1] - skew), chunk, CHUNK)
        mover.staged.append((chunk + skew, near, nbytes))
        if len(mover.staged) == STAGED:
            finish_reads.effect(mover)


@instruction("clear({0}, {1})", _DEFINITIONS)
def clear(mover: Mover, address: int, nbytes: int) -> None:
    noc = mover.machine.noc
    mover.spend(ceil_div(nbytes, ZERO_BYTES) * noc.issue_cycles, "clear")
    mover.read_at = max(mover.read_at, mover.now + noc.round_trip_cycles)
    mover.core.receive(address, nbytes, mover.now, mover.read_at)
    if mover.chip.with_data:
        mover.core.l1.write(address, np.zeros(nbytes, np.uint8))


@instruction(
    "move_slice({0}, {1},\n           Slice{{int32_t({2}), {3}, {4}, int32_t({5}), int32_t({6})}}, "
    "Block{{uint32_t({7}), {8}, {9}, uint32_t({10}), uint32_t({11})}}, {12})",
    _DEFINITIONS,
)
def move_slice(mover: TileMover, writes: bool, at: Located, offset: int, down: int, across: int, *rest: int) -> Steps:
    (height, width, block, tiles_down, tiles_across, own_row, own_column, trims), format = rest, at.stored.format
    nbytes, size = format.tile_bytes, format.tile_bytes // TILE**2
    for top in range(0, TILE * tiles_down or height, TILE):
        for left in range(0, TILE * tiles_across if tiles_down else width, TILE):
            rows, columns = min(max(height - top, 0), TILE), min(max(width - left, 0), TILE)
            first, own = offset + top * down + left * across, (own_row + top, own_column + left)
            found = list(moves(at.stored, first, (down, across), (rows, columns), own)) if rows * columns else []
            tile = block + (own[0] // TILE * tiles_across + own[1] // TILE) * nbytes
            if found and not found[0].columns:
                far = _far(mover, at, found[0].spot, writes)
                yield from _move_run(mover, writes, far, 16, tile, nbytes)
                if trims & ((rows < TILE) | (columns < TILE) << 1):
                    mover.idle_until(mover.read_at, "read")
                    dataflow.clear_padding.effect(mover, tile, rows, columns, 0, format.value_bits)
                continue
            if not writes and tiles_down and rows * columns < TILE**2:
                clear.effect(mover, tile, nbytes)
                if found:
                    mover.idle_until(mover.read_at, "read")
            for spot, row, column, run in found:
                in_l1 = spot.store.pages is not None and spot.store.pages.memory == "heap"
                alignment = 16 if in_l1 else mover.machine.dram.read_alignment
                near = (
                    block + (row // TILE * tiles_across + column // TILE) * nbytes + place_in_tile(row, column) * size
                )
                yield from _move_run(mover, writes, _far(mover, at, spot, writes), alignment, near, run * size)


@instruction("(({1}) ? fetch({0}, {2}) : 0)", _DEFINITIONS)
def fetch(mover: TileMover, at: Located, is_inside: int, offset: int) -> Steps:
    """In a run without data it is zero."""
    if not is_inside:
        return 0
    (holder, address), spare = _far(mover, at, spot_of(at.stored, offset), False), mover.bounce + CHUNK * STAGED
    yield from dataflow.read.effect(mover, (holder, address - address % CHUNK), spare, CHUNK)
    mover.idle_until(mover.read_at, "read")
    return int(mover.core.l1.read(spare + address % CHUNK, 4).view(np.float32)[0]) if mover.chip.with_data else 0


@instruction(
    "*(volatile tt_l1_ptr float*)address_in(Block{{uint32_t({0}), 0, {1}, 0, 0}}, 4096, {2}, {3}) = {4}", _DEFINITIONS
)
def put(mover: Mover, block: int, tiles: int, row: int, column: int, value: int) -> None:
    """An integer, into a block of f32."""
    mover.spend(10 * COPY_CYCLES, "copy")
    if mover.chip.with_data:
        index = (row // TILE * tiles + column // TILE) * TILE**2 + place_in_tile(row, column)
        mover.core.l1.write(block + 4 * index, np.array(value, np.float32))


@instruction("*(volatile tt_l1_ptr int32_t*)({0}) = {1}")
def put_word(mover: Mover, address: int, value: int) -> None:
    mover.core.l1.write(address, np.array(value, np.int32))


@instruction(
    "write_positions({0})",
    """
    // Two tiles of f32: each element's row, and its column.
    inline void write_positions(uint32_t address) {
        auto* tiles = (volatile tt_l1_ptr float*)address;
        float values[32];
        for (int i = 0; i < 32; ++i) values[i] = i;
        for (int i = 0; i < 1024; ++i) {
            tiles[i] = values[i / 512 * 16 + i / 16 % 16];
            tiles[1024 + i] = values[i / 256 % 2 * 16 + i % 16];
        }
    }
    """,
)
def write_positions(mover: Mover, address: int) -> None:
    mover.spend(2 * TILE**2 * COPY_CYCLES, "positions")
    mover.core.l1.write(address, np.stack([tilize(each) for each in np.indices((TILE, TILE))]))

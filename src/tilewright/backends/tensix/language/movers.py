"""The instructions with which a reader or a writer moves a tile program's slices.

A tile that lies whole in a page moves as that page. Otherwise it moves in runs within the rows of faces, and a run
that the NoC cannot align goes through a bounce buffer. Each effect below takes the same steps as its C++.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.backends.tensix.device import dataflow
from tilewright.backends.tensix.device.dataflow import Mover, NocAddress
from tilewright.backends.tensix.formats import FACE, TILE, tilize
from tilewright.backends.tensix.language.stores import Store, place_in_tile
from tilewright.errors import SimulationError
from tilewright.tile.engine import Steps
from tilewright.tile.values import Call, Instruction, Int, instruction

BOUNCE_BYTES, _CHUNK = 128, 64  # a run is at most 64 bytes, and no chip's DRAM needs more alignment than that
COPY_CYCLES = 4  # for the processor to move one word in L1

_WORKERS = """
    // The host defines these: the NoC coordinate of each logical column and row.
    inline uint64_t worker_address(uint32_t x, uint32_t y, uint32_t address) {
        static constexpr uint8_t COLUMNS[] = {WORKER_COLUMNS}, ROWS[] = {WORKER_ROWS};
        return get_noc_addr(COLUMNS[x], ROWS[y], address);
    }

    inline uint64_t row_address(uint32_t x, uint32_t y, uint32_t cores, uint32_t address) {
        static constexpr uint8_t COLUMNS[] = {WORKER_COLUMNS}, ROWS[] = {WORKER_ROWS};
        return get_noc_multicast_addr(COLUMNS[x], ROWS[y], COLUMNS[x + cores - 1], ROWS[y], address);
    }
"""
_STORES = """
    // A matrix of tiles. Its pages are dealt over the DRAM banks or, if it has `cores`, over their L1.
    struct Store { uint32_t base, first_page, page_bytes, width, height, x, y, across, cores; };
    // Some rows and columns of a tensor, and where they start in a block of tiles that is `tiles` wide.
    struct Slice { int32_t offset, down, across, rows, columns; };
    struct Block { uint32_t address, tiles, row, column; };

    inline uint32_t place_in_tile(uint32_t row, uint32_t column) {
        return (row % 32 / 16 * 2 + column % 32 / 16) * 256 + row % 16 * 16 + column % 16;
    }

    // In a block format only a tile's first element has an address.
    static uint64_t address_in(const Store& s, uint32_t row, uint32_t column) {
        const uint32_t page = s.first_page + row / 32 * ((s.width + 31) / 32) + column / 32;
        const uint32_t address = s.base + place_in_tile(row, column) * (s.page_bytes / 1024);
        if (s.cores == 0) {
            const uint32_t turn = page / NUM_DRAM_BANKS;
            return get_noc_addr_from_bank_id<true>(page % NUM_DRAM_BANKS, address + turn * s.page_bytes);
        }
        const uint32_t core = page % s.cores;
        return worker_address(s.x + core % s.across, s.y + core / s.across, address + page / s.cores * s.page_bytes);
    }

    inline uint32_t address_in(const Block& b, uint32_t page_bytes, uint32_t row, uint32_t column) {
        const uint32_t tile = row / 32 * b.tiles + column / 32;
        return b.address + tile * page_bytes + place_in_tile(row, column) * (page_bytes / 1024);
    }

    inline void copy_halves(uint32_t from, uint32_t to, uint32_t bytes) {
        for (uint32_t i = 0; i < bytes; i += 2) {
            *(volatile tt_l1_ptr uint16_t*)(to + i) = *(volatile tt_l1_ptr uint16_t*)(from + i);
        }
    }

    static void move_run(bool writes, uint64_t far, uint32_t near, uint32_t bytes, uint32_t bounce) {
        const uint32_t skew = uint32_t(far) % 64;
        if (writes && (skew - near) % 16 == 0) {
            noc_async_write(near, far, bytes);
        } else if (writes) {
            copy_halves(near, bounce + skew, bytes);
            noc_async_write(bounce + skew, far, bytes);
            noc_async_write_barrier();
        } else if ((skew | near | bytes) % 16 == 0 && (skew - near) % NOC_DRAM_READ_ALIGNMENT_BYTES == 0) {
            noc_async_read(far, near, bytes);
        } else {
            noc_async_read(far - skew, bounce, 64);
            noc_async_read_barrier();
            invalidate_l1_cache();
            copy_halves(bounce + skew, near, bytes);
        }
    }

    // Padding may hold anything, except in a block format, which only the host writes.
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

    static void move_slice(bool writes, const Store& s, const Slice& slice, const Block& b, uint32_t bounce) {
        for (int32_t top = 0; top < slice.rows; top += 32) for (int32_t left = 0; left < slice.columns; left += 32) {
            const uint32_t rows = std::min<int32_t>(slice.rows - top, 32);
            const uint32_t columns = std::min<int32_t>(slice.columns - left, 32);
            const uint32_t first = slice.offset + top * slice.down + left * slice.across;
            const uint32_t row = first / s.width, column = first % s.width;
            // What a page holds beyond the slice must be the store's own padding.
            const bool fills_rows = rows == 32 || row + rows == s.height;
            const bool fills_columns = columns == 32 ? column + 32 <= s.width : column + columns == s.width;
            const bool is_even = (rows == 1 || slice.down == int32_t(s.width)) && (columns == 1 || slice.across == 1);
            if (is_even && fills_rows && fills_columns && (row | column | b.row | b.column) % 32 == 0) {
                const uint32_t near = address_in(b, s.page_bytes, b.row + top, b.column + left);
                if (writes) noc_async_write(near, address_in(s, row, column), s.page_bytes);
                else noc_async_read(address_in(s, row, column), near, s.page_bytes);
                const bool has_padding = rows * columns < 1024 && s.page_bytes % 1024 == 0;
                if (!writes && has_padding) clear_beyond(near, s.page_bytes, rows, columns);
                continue;
            }
            for (uint32_t i = 0; i < rows; ++i) for (uint32_t j = 0, run; j < columns; j += run) {
                const uint32_t at = first + int32_t(i) * slice.down + int32_t(j) * slice.across, c = at % s.width;
                const uint32_t own = b.column + left + j;
                run = slice.across == 1 ? std::min({columns - j, 16 - c % 16, s.width - c, 16 - own % 16}) : 1;
                const uint32_t near = address_in(b, s.page_bytes, b.row + top + i, own);
                move_run(writes, address_in(s, at / s.width, c), near, run * (s.page_bytes / 1024), bounce);
            }
        }
    }

    // Integers are stored as f32.
    [[maybe_unused]] static int32_t fetch(const Store& s, uint32_t offset, uint32_t bounce) {
        move_run(false, address_in(s, offset / s.width, offset % s.width), bounce + 64, 4, bounce);
        return int32_t(*(volatile tt_l1_ptr float*)(bounce + 64));
    }
"""
DEFINITIONS = _WORKERS + _STORES


class Located(NamedTuple):
    """A store's present slot, as a running kernel has it."""

    store: Store
    base: int
    first_page: int


def _worker(mover: Mover, x: int, y: int, address: int) -> NocAddress:
    return (mover.machine.worker_columns[x], mover.machine.worker_rows[y]), address


worker_address = instruction("worker_address({0}, {1}, {2})", DEFINITIONS)(_worker)


@instruction("row_address({0}, {1}, {2}, {3})", DEFINITIONS)
def row_address(mover: Mover, x: int, y: int, cores: int, address: int) -> dataflow.MulticastAddress:
    (start, _), (end, _) = _worker(mover, x, y, 0), _worker(mover, x + cores - 1, y, 0)
    found: dataflow.MulticastAddress = dataflow.multicast_address.effect(mover, *start, *end, address)
    return found


def located(store: Store, base: Int, first_page: Int) -> Call:
    x, y, across, down = store.cores or (0, 0, 0, 0)
    fields = ", ".join(map(str, (store.format.tile_bytes, store.width, store.height, x, y, across, across * down)))
    spelling = f"Store{{{{uint32_t({{0}}), uint32_t({{1}}), {fields}}}}}"
    return Instruction(spelling, lambda _, base, first: Located(store, base, first), DEFINITIONS)(base, first_page)


def _address_in(mover: Mover, at: Located, row: int, column: int) -> NocAddress:
    store, nbytes = at.store, at.store.format.tile_bytes
    if not 0 <= row < store.height:
        raise SimulationError(f"overrun: row {row:,} leaves a store of {store.height:,} × {store.width:,}")
    page = at.first_page + row // TILE * store.tiles_across + column // TILE
    address = at.base + place_in_tile(row, column) * (nbytes // TILE**2)
    if store.cores is None:
        found: NocAddress = dataflow.interleaved_page.effect(mover, address, page, nbytes)
        return found
    turn, core = divmod(page, store.cores.size)
    return _worker(
        mover,
        store.cores.x + core % store.cores.across,
        store.cores.y + core // store.cores.across,
        address + turn * nbytes,
    )


def _copy(mover: Mover, source: int, target: int, nbytes: int) -> None:
    mover.spend(COPY_CYCLES * nbytes / 2, "copy")
    if mover.chip.with_data:
        mover.core.l1.write(target, mover.core.l1.read(source, nbytes))


def _move_run(mover: Mover, writes: bool, far: NocAddress, near: int, nbytes: int, bounce: int) -> Steps:
    skew = far[1] % _CHUNK
    if writes and (skew - near) % 16 == 0:
        yield from dataflow.write.effect(mover, near, far, nbytes)
    elif writes:
        _copy(mover, near, bounce + skew, nbytes)
        yield from dataflow.write.effect(mover, bounce + skew, far, nbytes)
        mover.idle_until(mover.acknowledged_at, "write")
    elif (skew | near | nbytes) % 16 == 0 and (skew - near) % mover.machine.dram.read_alignment == 0:
        yield from dataflow.read.effect(mover, far, near, nbytes)
    else:
        yield from dataflow.read.effect(mover, (far[0], far[1] - skew), bounce, _CHUNK)
        mover.idle_until(mover.read_at, "read")
        _copy(mover, bounce + skew, near, nbytes)


def _runs(store: Store, first: int, across: int, columns: int, own: int) -> Iterator[tuple[int, int, int]]:
    """Of one row: where each starts in the store and in the block, and its length."""
    done = 0
    while done < columns:
        at = first + done * across
        column = at % store.width
        run = (
            min(columns - done, FACE - column % FACE, store.width - column, FACE - (own + done) % FACE)
            if across == 1
            else 1
        )
        yield at, own + done, run
        done += run


@instruction(
    "move_slice({0}, {1},\n           Slice{{int32_t({2}), {3}, {4}, int32_t({5}), int32_t({6})}}, "
    "Block{{uint32_t({7}), {8}, uint32_t({9}), uint32_t({10})}}, {11})",
    DEFINITIONS,
)
def move_slice(mover: Mover, writes: bool, at: Located, offset: int, down: int, across: int, *rest: int) -> Steps:
    (height, width, block, tiles, own_row, own_column, bounce), store = rest, at.store
    nbytes, size = store.format.tile_bytes, store.format.tile_bytes // TILE**2

    def near(row: int, column: int) -> int:
        return block + (row // TILE * tiles + column // TILE) * nbytes + place_in_tile(row, column) * size

    for top in range(0, height, TILE):
        for left in range(0, width, TILE):
            rows, columns, first = min(height - top, TILE), min(width - left, TILE), offset + top * down + left * across
            row, column = divmod(first, store.width)
            fills_rows = rows == TILE or row + rows == store.height
            fills_columns = column + TILE <= store.width if columns == TILE else column + columns == store.width
            is_even = (rows == 1 or down == store.width) and (columns == 1 or across == 1)
            if is_even and fills_rows and fills_columns and (row | column | own_row | own_column) % TILE == 0:
                ends = near(own_row + top, own_column + left), _address_in(mover, at, row, column)
                yield from (
                    dataflow.write.effect(mover, *ends, nbytes)
                    if writes
                    else dataflow.read.effect(mover, *ends[::-1], nbytes)
                )
                if not writes and rows * columns < TILE**2 and store.format.dtype:
                    mover.idle_until(mover.read_at, "read")
                    dataflow.clear_padding.effect(mover, ends[0], rows, columns, 0, store.format.value_bits)
                continue
            if store.format.dtype is None:
                raise SimulationError(f"a tile of {store.format.name} moves only as a whole page")
            for i in range(rows):
                for start, own, run in _runs(store, first + i * down, across, columns, own_column + left):
                    far = _address_in(mover, at, *divmod(start, store.width))
                    yield from _move_run(mover, writes, far, near(own_row + top + i, own), run * size, bounce)


@instruction("(({1}) ? fetch({0}, {2}, {3}) : 0)", DEFINITIONS)
def fetch(mover: Mover, at: Located, is_inside: int, offset: int, bounce: int) -> Steps:
    """In a run without data it is zero."""
    if is_inside:
        far = _address_in(mover, at, *divmod(offset, at.store.width))
        yield from _move_run(mover, False, far, bounce + _CHUNK, 4, bounce)
    return int(mover.core.l1.read(bounce + _CHUNK, 4).view(np.float32)[0]) if is_inside and mover.chip.with_data else 0


@instruction("for (uint32_t i = 0; i < {1}; i += 4) *(volatile tt_l1_ptr uint32_t*)({0} + i) = 0")
def clear(mover: Mover, address: int, nbytes: int) -> None:
    mover.spend(nbytes / 4, "clear")
    if mover.chip.with_data:
        mover.core.l1.write(address, np.zeros(nbytes, np.uint8))


@instruction(
    "*(volatile tt_l1_ptr float*)address_in(Block{{uint32_t({0}), {1}, 0, 0}}, 4096, {2}, {3}) = {4}", DEFINITIONS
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

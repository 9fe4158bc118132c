"""How a reader or a writer finds a worker, and the page of a tensor's element, in Python and in C++."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

from tilewright.backends.tensix.device import dataflow
from tilewright.backends.tensix.device.dataflow import Mover, NocAddress
from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.language.pages import ROW_PITCH, TileIndex
from tilewright.backends.tensix.language.stores import Store, Stored
from tilewright.errors import SimulationError
from tilewright.tile import cpp
from tilewright.tile.pipeline.scalars import all_of
from tilewright.tile.routine import Writer
from tilewright.tile.values import Call, Instruction, Int, IntVariable, instruction

MEMORIES = ("arena", "queues", "heap")
# Every reader and writer starts with these, and ends with its own `locate_source`.
DECLARATIONS = """
    // The host defines these: the NoC coordinate of each logical column and row.
    static constexpr uint8_t COLUMNS[] = {WORKER_COLUMNS}, ROWS[] = {WORKER_ROWS};

    inline uint64_t worker_address(uint32_t x, uint32_t y, uint32_t address) {
        return get_noc_addr(COLUMNS[x], ROWS[y], address);
    }

    inline uint64_t group_address(uint32_t x, uint32_t y, uint32_t last_x, uint32_t last_y, uint32_t address) {
        return get_noc_multicast_addr(COLUMNS[x], ROWS[y], COLUMNS[last_x], ROWS[last_y], address);
    }

    // An element's page, and its place in its matrix. So many `rows` and `columns` follow it, `down` and `across`
    // elements apart, and the matrix ends after `height` and `width`.
    struct Spot { uint64_t page; uint32_t alignment, row, column, rows, columns, height, width; int32_t down, across; };
    // A tensor's pages for one input, and where the memories that they lie in start.
    struct Store { uint32_t layout, page_bytes; int32_t input, arena, queues, heap; };
    static Spot locate(const Store& s, int32_t offset);
"""


def on_worker(mover: Mover, x: int, y: int, address: int) -> NocAddress:
    return (mover.machine.worker_columns[x], mover.machine.worker_rows[y]), address


worker_address = instruction("worker_address({0}, {1}, {2})")(on_worker)


@instruction("group_address({0}, {1}, {2}, {3}, {4})")
def group_address(mover: Mover, x: int, y: int, last_x: int, last_y: int, address: int) -> dataflow.MulticastAddress:
    (start, _), (end, _) = on_worker(mover, x, y, 0), on_worker(mover, last_x, last_y, 0)
    found: dataflow.MulticastAddress = dataflow.multicast_address.effect(mover, *start, *end, address)
    return found


class Spot(NamedTuple):
    store: Store
    matrix: int
    row: int
    column: int
    rows: int
    columns: int


def spot_of(stored: Stored, offset: int) -> Spot:
    for store in reversed(stored.stores):
        place: Any = store.position(offset)
        if all(place.conditions):
            rows, columns = (1, 1) if stored.overlaps else (place.rows, place.columns)
            return Spot(store, place.matrix, place.row, place.column, rows, columns)
    raise SimulationError(f"overrun: element {offset:,} leaves its tensor's {stored.size:,}")


@lru_cache(256)
def _locator(stores: tuple[Store, ...], overlaps: bool) -> tuple[str, str]:
    """`spot_of` and the page's address, as a C++ function: a hash that names it, and its text."""
    code, offset, banks = Writer("locate", "int32_t"), IntVariable("offset"), IntVariable("int32_t(NUM_DRAM_BANKS)")
    for number, store in reversed(list(enumerate(stores))):
        at = store.position(offset, code.let)
        with code.when(all_of(*at.conditions) if number else 1):
            row, column = code.let("row", at.row), code.let("column", at.column)
            tile = TileIndex(IntVariable("s.input"), at.matrix, row // TILE, column // TILE)
            holder, address = store.pages.place(tile, store.format.tile_bytes, banks) if store.pages else (0, 0)
            memory = store.pages.memory if store.pages else "arena"
            holder, address = code.let("holder", holder), code.let("address", IntVariable(f"s.{memory}") + address)
            page = (
                f"worker_address({{0}} % {ROW_PITCH}, {{0}} / {ROW_PITCH}, {{1}}), 16"
                if memory == "heap"
                else "get_noc_addr_from_bank_id<true>({0}, {1}), NOC_DRAM_READ_ALIGNMENT_BYTES"
            )
            fixed = ", ".join(map(str, (*store.shape[1:], *store.steps)))
            fields = ", ".join(f"uint32_t({{{field}}})" for field in range(2, 6))
            following = (1, 1) if overlaps else (at.rows, at.columns)
            result = Instruction(f"return {{{{{page},\n        {fields}, {fixed}}}}}", lambda *_: None)
            code.do(result(holder, address, row, column, *following))
    if not stores:
        code.do(Instruction("return {{}}", lambda *_: None)())
    layout = f"{crc32(cpp.function(code.routine(), '').encode()):08x}"
    signature = f"static Spot locate_{layout}(const Store& s, [[maybe_unused]] int32_t offset)"
    return layout, cpp.function(code.routine(), signature)


def locate_source(tensors: Iterable[Stored]) -> str:
    """The C++ of `locate`, for a kernel that moves these.

    It chooses by a number, as Metalium loads a function's address with an AUIPC that Wolfpine does not wrap to 32 bits.
    """
    texts = dict(_locator(each.stores, each.overlaps) for each in tensors)
    cases = "".join(f"    if (s.layout == 0x{layout}) return locate_{layout}(s, offset);\n" for layout in texts)
    signature = "static Spot locate([[maybe_unused]] const Store& s, [[maybe_unused]] int32_t offset)"
    return "\n\n".join([*texts.values(), f"[[gnu::noinline]] {signature} {{\n{cases}    return {{}};\n}}\n"])


class Located(NamedTuple):
    """A tensor for one input, as a running kernel has it. `starts` go by memory."""

    stored: Stored
    input: int
    starts: Mapping[str, int]


def located(stored: Stored, input: Int, starts: Mapping[str, Int]) -> Call:
    layout, _ = _locator(stored.stores, stored.overlaps)
    fields = f"0x{layout}", str(stored.format.tile_bytes), *(f"int32_t({{{n}}})" for n in range(4))
    spelling = f"Store{{{{{', '.join(fields)}}}}}"

    def effect(_: Mover, input: int, *own: int) -> Located:
        return Located(stored, input, dict(zip(MEMORIES, own, strict=True)))

    return Instruction(spelling, effect)(input, *(starts.get(memory, 0) for memory in MEMORIES))

"""The instructions of the two kernels that move data.

Bytes move at once and in program order; their times are kept beside them, and a use that comes too early is a fault.
"""

from enum import IntEnum
from typing import TypeAlias

import numpy as np

from tilewright.backends.tensix.device.chip import Processor, TensixCore
from tilewright.backends.tensix.device.noc import Path, Rectangle
from tilewright.backends.tensix.formats import TILE_VALUES, tilize
from tilewright.errors import SimulationError
from tilewright.hardware.tensix import Coordinate
from tilewright.tile.engine import Steps
from tilewright.tile.memory import CheckedMemory
from tilewright.tile.values import instruction

NocAddress: TypeAlias = tuple[Coordinate, int]
MulticastAddress: TypeAlias = tuple[Rectangle, int]
WORD_BYTES = 4
_SLACK_CYCLES = 200  # how far out of order links may be booked
SPIN_LIMIT = 2**28  # some seconds
_SPIN_CYCLES, CLEAR_CYCLES = 10, 1000


class Status(IntEnum):
    """What a kernel leaves in its status word."""

    FINE = 0
    STOPPED = 1
    SEMAPHORE_TIMEOUT = 2
    ACKNOWLEDGEMENT_TIMEOUT = 3
    WRONG_WRITE_POINTER = 4


class Mover(Processor):
    """A RISC-V core that moves data over one of the two NoCs."""

    def __init__(self, core: TensixCore, unit: str, noc: int) -> None:
        super().__init__(core, unit)
        self.noc, self.network = noc, core.chip.network
        self.read_at = self.sent_at = self.acknowledged_at = self.multicast_at = 0.0
        self.patience = float("inf")
        self._destinations: dict[Rectangle, tuple[Coordinate, ...]] = {}

    def issue(self, activity: str) -> Steps:
        self.spend(self.machine.noc.issue_cycles, activity)
        return self.catch_up(_SLACK_CYCLES)

    def carry(self, path: Path, nbytes: int, bank: int | None = None) -> float:
        return self.network.carry(path, nbytes, self.engine.now, self.now, bank)

    def send(self, path: Path, nbytes: int, bank: int | None = None) -> float:
        """When the data arrives."""
        sent = self.sent_at = max(self.sent_at, self.carry(path, nbytes, bank))
        self.acknowledged_at = max(self.acknowledged_at, sent + path.round_trip)
        return sent + path.one_way

    def destinations(self, rectangle: Rectangle, count: int) -> tuple[Coordinate, ...]:
        """The workers in the rectangle, of which `count` should be others than this one."""
        if rectangle not in self._destinations:
            self._destinations[rectangle] = tuple(rectangle.workers(self.machine))
        cores, (start, end) = self._destinations[rectangle], rectangle.corners(self.noc)
        if self.core.coordinate not in cores or len(cores) == 1:
            raise SimulationError(f"a multicast from {start} to {end} must take in its sender and another worker")
        if count != len(cores) - 1:
            raise SimulationError(
                f"wrong destination count: a multicast counts {count}, but {start} to {end} holds {len(cores) - 1} "
                "workers besides the sender; its barrier would hang"
            )
        return cores

    def copy(
        self, source: CheckedMemory, start: int, target: CheckedMemory, address: int, nbytes: int, alignment: int
    ) -> None:
        if (start - address) % alignment:
            raise SimulationError(
                f"misaligned transfer: {start:#x} in {source.name} and {address:#x} in {target.name} "
                f"must be equal modulo {alignment}, or the data arrives shifted"
            )
        if self.chip.with_data:
            target.write(address, source.read(start, nbytes))
        else:
            source.check(start, nbytes)
            target.check(address, nbytes)


# Addresses


@instruction("get_noc_addr({0}, {1}, {2})")
def noc_address(mover: Mover, x: int, y: int, address: int) -> NocAddress:
    return (x, y), address


@instruction("get_noc_addr({0})")
def own_address(mover: Mover, address: int) -> NocAddress:
    return mover.core.coordinate, address


@instruction(
    "interleaved_page({0}, {1}, {2})",
    """
    inline uint64_t interleaved_page(uint32_t base, uint32_t page, uint32_t page_bytes) {
        return get_noc_addr_from_bank_id<true>(page % NUM_DRAM_BANKS, base + page / NUM_DRAM_BANKS * page_bytes);
    }
    """,
)
def interleaved_page(mover: Mover, base: int, page: int, page_bytes: int) -> NocAddress:
    row, bank = divmod(page, len(mover.chip.banks))
    return mover.machine.dram.banks[bank].ports[mover.noc], mover.chip.offsets[bank] + base + row * page_bytes


@instruction("get_noc_multicast_addr({0}, {1}, {2}, {3}, {4})")
def multicast_address(
    mover: Mover, start_x: int, start_y: int, end_x: int, end_y: int, address: int
) -> MulticastAddress:
    start, end = (start_x, start_y), (end_x, end_y)
    rectangle = Rectangle.around([start, end])
    if rectangle.corners(mover.noc) != (start, end):
        raise SimulationError(f"a multicast from {start} to {end} wraps around NoC {mover.noc}; swap its corners")
    return rectangle, address


# Transfers


@instruction("noc_async_read({0}, {1}, {2})")
def read(mover: Mover, source: NocAddress, address: int, nbytes: int) -> Steps:
    yield from mover.issue("read")
    chip, core, machine = mover.chip, mover.core, mover.machine
    bank, start = chip.locate(*source)
    path = mover.network.topology.path(mover.noc, source[0], core.coordinate)
    arrival = mover.carry(path, nbytes, bank) + path.round_trip
    if bank is None:
        mover.copy(chip.core(source[0]).l1, start, core.l1, address, nbytes, machine.noc.alignment)
    else:
        arrival += machine.dram.latency_cycles
        mover.copy(chip.banks[bank], start, core.l1, address, nbytes, machine.dram.read_alignment)
    core.receive(address, nbytes, mover.now, arrival)
    mover.read_at = max(mover.read_at, arrival)


@instruction("noc_async_read_barrier()")
def read_barrier(mover: Mover) -> None:
    mover.idle_until(mover.read_at, "read")


@instruction("noc_async_write({0}, {1}, {2})")
def write(mover: Mover, source: int, target: NocAddress, nbytes: int) -> Steps:
    yield from mover.issue("write")
    chip, core = mover.chip, mover.core
    bank, address = chip.locate(*target)
    arrival = mover.send(mover.network.topology.path(mover.noc, core.coordinate, target[0]), nbytes, bank)
    if (ring := core.buffer_at(source)) and ring.front == source and ring.seen > ring.popped.count:
        ring.drained_at = mover.sent_at
    if bank is None:
        chip.core(target[0]).receive(address, nbytes, mover.now, arrival)
    memory = chip.core(target[0]).l1 if bank is None else chip.banks[bank]
    mover.copy(core.l1, source, memory, address, nbytes, mover.machine.noc.alignment)


@instruction("noc_async_writes_flushed()")
def flush(mover: Mover) -> None:
    mover.idle_until(mover.sent_at, "flush")


@instruction(
    "clear_padding<{3}, {4}>({0}, {1}, {2})",
    """
    // Zeroes all of a tile but its first rows and columns. Each line is one row of a face.
    template <uint32_t EXPONENT_BYTES, uint32_t VALUE_BITS>
    inline void clear_padding(uint32_t tile, uint32_t rows, uint32_t columns) {
        constexpr uint32_t LINE_WORDS = 16 * VALUE_BITS / 32;
        auto* words = reinterpret_cast<volatile tt_l1_ptr uint32_t*>(tile + EXPONENT_BYTES);
        for (uint32_t line = 0; line < 64; ++line, words += LINE_WORDS) {
            const uint32_t row = line / 32 * 16 + line % 16, first = line / 16 % 2 * 16;
            const uint32_t kept = row < rows ? (std::clamp(columns, first, first + 16) - first) * VALUE_BITS : 0;
            for (uint32_t i = kept / 32; i < LINE_WORDS; ++i) {
                words[i] = i == kept / 32 ? words[i] & ((1u << kept % 32) - 1) : 0;
            }
        }
    }
    """,
)
def clear_padding(mover: Mover, tile: int, rows: int, columns: int, exponent_bytes: int, value_bits: int) -> None:
    mover.spend(CLEAR_CYCLES, "clear padding")
    if mover.chip.with_data:
        kept = np.repeat(tilize(np.ones((rows, columns))) > 0, value_bits)
        values = mover.core.l1.read(tile + exponent_bytes, TILE_VALUES * value_bits // 8)
        values &= np.packbits(kept, bitorder="little")


# Waits that end, and what they guard


@instruction(
    "guard_waits({0}, {1}, {2})",
    f"""
    // A wait that gives up leaves a status. From then on this kernel waits for no other core and multicasts
    // nothing, but still turns its buffers, so that the other kernels of its core end too.
    enum Status : uint32_t {{ {", ".join(status.name for status in Status)} }};

    inline volatile tt_l1_ptr uint32_t& word(uint32_t address) {{
        return *reinterpret_cast<volatile tt_l1_ptr uint32_t*>(address);
    }}

    static struct {{ uint32_t status, stop, spin_limit; }} guard;

    inline void guard_waits(uint32_t status, uint32_t stop, uint32_t spin_limit) {{
        guard = {{status, stop, spin_limit}};
    }}

    inline bool healthy() {{ return word(guard.status) == FINE; }}

    template <typename Done>
    inline void spin_until(Done done, Status timeout) {{
        for (uint32_t spins = 0; healthy(); ++spins) {{
            invalidate_l1_cache();
            if (word(guard.stop)) word(guard.status) = STOPPED;
            else if (done()) return;
            else if (spins == guard.spin_limit) word(guard.status) = timeout;
        }}
    }}
    """,
)
def guard_waits(mover: Mover, status: int, stop: int, spin_limit: int) -> None:
    """Comes before the instructions below. The simulator raises where a card would leave a status."""
    mover.patience = spin_limit * _SPIN_CYCLES


@instruction(
    "wait_for_count({0}, {1})",
    """
    inline void wait_for_count(uint32_t semaphore, uint32_t count) {
        spin_until([=] { return word(semaphore) >= count; }, SEMAPHORE_TIMEOUT);
    }
    """,
)
def wait_for_count(mover: Mover, semaphore: int, count: int) -> Steps:
    counter, begun = mover.core.semaphore(semaphore), mover.now
    yield from mover.wait(counter, count)
    if mover.now - begun > mover.patience:
        raise SimulationError(f"the wait for {counter.name} to reach {count} outlasts its spin limit")


@instruction(
    "finish_writes()",
    """
    inline void finish_writes() {
        spin_until([] { return ncrisc_noc_nonposted_writes_flushed(noc_index); }, ACKNOWLEDGEMENT_TIMEOUT);
        noc_async_atomic_barrier();
    }
    """,
)
def finish_writes(mover: Mover) -> None:
    mover.idle_until(mover.acknowledged_at, "write")


@instruction(
    "check_pointer({0}, {1})",
    """
    inline void check_pointer(uint32_t actual, uint32_t expected) {
        if (healthy() && actual != expected) word(guard.status) = WRONG_WRITE_POINTER;
    }
    """,
)
def check_pointer(mover: Mover, actual: int, expected: int) -> None:
    if actual != expected:
        raise SimulationError(f"the write pointer is {actual:#x}, but the block's index puts it at {expected:#x}")


@instruction("noc_semaphore_inc({0}, 1)")
def signal(mover: Mover, target: NocAddress) -> None:
    """One flit, which slips between those of long transfers."""
    mover.spend(mover.machine.noc.issue_cycles, "signal")
    path = mover.network.topology.path(mover.noc, mover.core.coordinate, target[0])
    mover.chip.core(target[0]).semaphore(target[1]).add(1, mover.now + path.one_way)


@instruction(
    "multicast({0}, {1}, {2}, {3})",
    """
    // The sender lies in the rectangle. It loops back to itself, so it is counted beside the other destinations.
    inline void multicast(uint32_t source, uint64_t target, uint32_t bytes, uint32_t destinations) {
        if (healthy() && bytes > 0) noc_async_write_multicast_loopback_src(source, target, bytes, destinations + 1);
    }
    """,
)
def multicast(mover: Mover, source: int, target: MulticastAddress, nbytes: int, count: int) -> Steps:
    if not nbytes:
        return
    yield from mover.issue("multicast")
    cores, address = mover.destinations(target[0], count), target[1]
    if (ring := mover.core.buffer_at(source)) and ring.filled_at > mover.now:
        raise SimulationError(f"{ring.buffer} is multicast before its data has arrived; a barrier is missing")
    mover.multicast_at = mover.send(mover.network.topology.tree(mover.noc, mover.core.coordinate, cores), nbytes)
    for core in map(mover.chip.core, cores):
        core.receive(address, nbytes, mover.now, mover.multicast_at)
        mover.copy(mover.core.l1, source, core.l1, address, nbytes, mover.machine.noc.alignment)


@instruction(
    "multicast_count({0}, {1}, {2}, {3})",
    """
    // It follows the data on the same route and channel, so it arrives last. `source` must hold until it has left.
    inline void multicast_count(uint32_t source, uint64_t target, uint32_t count, uint32_t destinations) {
        if (!healthy()) return;
        word(source) = count;
        noc_semaphore_set_multicast_loopback_src(source, target, destinations + 1);
        noc_async_writes_flushed();
    }
    """,
)
def multicast_count(mover: Mover, source: int, target: MulticastAddress, value: int, count: int) -> None:
    mover.spend(mover.machine.noc.issue_cycles, "multicast")
    mover.core.l1.check(source, WORD_BYTES)
    cores = mover.destinations(target[0], count)
    tree = mover.network.topology.tree(mover.noc, mover.core.coordinate, cores)
    mover.acknowledged_at = max(mover.acknowledged_at, mover.now + tree.round_trip)
    for core in cores:
        counter = mover.chip.core(core).semaphore(target[1])
        counter.add(value - counter.count, max(mover.now + tree.one_way, mover.multicast_at))

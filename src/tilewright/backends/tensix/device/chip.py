"""The state of a simulated chip: DRAM, and each core's L1, circular buffers, semaphores and processors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.backends.tensix.device.noc import Network
from tilewright.backends.tensix.formats import Format
from tilewright.errors import SimulationError
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.runtime.simulated import Timing
from tilewright.tile.engine import Actor, Counter, Engine, Steps
from tilewright.tile.interpreter import run
from tilewright.tile.memory import CheckedMemory
from tilewright.tile.routine import Routine
from tilewright.tile.trace import Trace


class CircularBufferConfig(NamedTuple):
    """A circular buffer as the host sets it up. Each page is a tile."""

    number: int
    name: str
    format: Format
    pages: int
    address: int

    @property
    def nbytes(self) -> int:
        return self.pages * self.format.tile_bytes

    def __str__(self) -> str:
        return f"buffer {self.number} ({self.name})"


class CircularBuffer:
    """Pages are counted from the start. The producer owns pushed to reserved; the consumer, popped to seen."""

    def __init__(self, buffer: CircularBufferConfig) -> None:
        self.buffer, self.format, self.page_bytes = buffer, buffer.format, buffer.format.tile_bytes
        self.start, self.end = buffer.address, buffer.address + buffer.nbytes
        self.pushed, self.popped = Counter(f"pages pushed to {buffer}"), Counter(f"pages popped from {buffer}")
        self.reserved = self.seen = 0
        self.back = self.front = self.reserved_end = self.start
        self.reserved_at = self.filled_at = self.drained_at = 0.0

    def reserve(self, producer: Actor, pages: int) -> Steps:
        self._check_block(self.back, pages)
        self.reserved = self.pushed.count + pages
        yield from producer.wait(self.popped, self.reserved - self.buffer.pages)
        self.reserved_end, self.reserved_at = self.back + pages * self.page_bytes, producer.now

    def fill(self, address: int, nbytes: int, begun: float, ended: float) -> None:
        if address < self.back or address + nbytes > self.reserved_end or begun < self.reserved_at:
            raise SimulationError(
                f"overrun: {nbytes:,} bytes at {address:#x} land in pages of {self.buffer} that are not reserved"
            )
        if ended > self.filled_at:
            self.filled_at = ended

    def push(self, producer: Actor, pages: int) -> None:
        if self.pushed.count + pages > self.reserved:
            raise SimulationError(f"overrun: {pages} pages are pushed to {self.buffer} without being reserved")
        if self.filled_at > producer.now:
            raise SimulationError(f"pages are pushed to {self.buffer} before their data has arrived; a wait is missing")
        self.pushed.add(pages, producer.now)
        if (back := self._advanced(self.back, pages)) == self.start:
            self.reserved_end = back
        self.back = back

    def wait(self, consumer: Actor, pages: int) -> Steps:
        self._check_block(self.front, pages)
        self.seen = self.popped.count + pages
        yield from consumer.wait(self.pushed, self.seen)

    def tiles(self, first: int, count: int) -> int:
        """The address of tiles at the front, which the consumer must have waited for."""
        if self.popped.count + first + count > self.seen:
            raise SimulationError(f"overrun: tile {first + count - 1} of {self.buffer} is used without a wait for it")
        return self.front + first * self.page_bytes

    def pop(self, consumer: Actor, pages: int) -> None:
        self.tiles(0, pages)
        if self.drained_at > consumer.now:
            raise SimulationError(f"pages are popped from {self.buffer} before they have left L1; a flush is missing")
        self.popped.add(pages, consumer.now)
        self.front = self._advanced(self.front, pages)

    def _advanced(self, pointer: int, pages: int) -> int:
        pointer += pages * self.page_bytes
        return self.start if pointer == self.end else pointer

    def _check_block(self, pointer: int, pages: int) -> None:
        if pointer + pages * self.page_bytes > self.end:
            raise SimulationError(f"overrun: a block of {pages} pages would straddle the end of {self.buffer}")


class TensixCore:
    def __init__(
        self,
        chip: Chip,
        coordinate: Coordinate,
        buffers: tuple[CircularBufferConfig, ...],
        semaphores: Mapping[int, str],
    ) -> None:
        self.chip, self.coordinate, self.name = chip, coordinate, f"core {coordinate}"
        self.l1 = CheckedMemory(f"L1 of {self.name}", chip.machine.l1_bytes)
        self.buffers = {buffer.number: CircularBuffer(buffer) for buffer in buffers}
        self._semaphores = {address: Counter(name) for address, name in semaphores.items()}
        for buffer in buffers:
            self.l1.check(buffer.address, buffer.nbytes)
            if buffer.address % (alignment := chip.machine.noc.alignment):
                raise SimulationError(f"{buffer} at {buffer.address:#x} is misaligned: L1 needs {alignment} bytes")

    def semaphore(self, address: int) -> Counter:
        if address not in self._semaphores:
            raise SimulationError(f"{self.name} has no semaphore at {address:#x}")
        return self._semaphores[address]

    def buffer_at(self, address: int) -> CircularBuffer | None:
        for buffer in self.buffers.values():
            if buffer.start <= address < buffer.end:
                return buffer
        return None

    def receive(self, address: int, nbytes: int, begun: float, ended: float) -> None:
        """Checks a write from the NoC."""
        if buffer := self.buffer_at(address):
            buffer.fill(address, nbytes, begun, ended)
        elif address < self.chip.machine.l1_first_address:
            raise SimulationError(f"overrun: a write at {address:#x} lands in the kernel text of {self.name}")
        else:
            self.l1.check(address, nbytes)


class Processor(Actor):
    """Runs one kernel. `producer` is the thread that reserves and pushes pages."""

    def __init__(self, core: TensixCore, unit: str) -> None:
        super().__init__(core.chip.engine, core.name, unit)
        self.core, self.chip, self.machine = core, core.chip, core.chip.machine
        self.producer: Actor = self

    def start(self, routine: Routine, arguments: Mapping[str, Any]) -> None:
        self.chip.processors.append(self)
        self.engine.start(self, run(routine, self, arguments))

    @property
    def busy(self) -> Mapping[str, float]:
        """The cycles for which its units worked."""
        return {}


class Chip:
    """Without data it keeps time and checks all but the bytes."""

    def __init__(self, machine: Tensix, with_data: bool = True, trace: Trace | None = None) -> None:
        self.machine, self.with_data = machine, with_data
        self.engine = Engine(trace)
        self.network = Network(machine)
        self.banks = [CheckedMemory(bank.name, machine.dram.bank_bytes) for bank in self.network.banks]
        self.offsets = [machine.dram.offset(bank) for bank in range(len(self.banks))]
        self.cores: dict[Coordinate, TensixCore] = {}
        self.processors: list[Processor] = []
        self._banks_at = {port: machine.dram.banks_at(port) for ports in machine.dram.channels for port in ports}

    def add_core(
        self,
        coordinate: Coordinate,
        buffers: tuple[CircularBufferConfig, ...] = (),
        semaphores: Mapping[int, str] | None = None,
    ) -> TensixCore:
        self.cores[coordinate] = TensixCore(self, coordinate, buffers, semaphores or {})
        return self.cores[coordinate]

    def core(self, coordinate: Coordinate) -> TensixCore:
        if coordinate not in self.cores:
            raise SimulationError(f"{coordinate} is neither a DRAM port nor a core of this program")
        return self.cores[coordinate]

    def locate(self, coordinate: Coordinate, address: int) -> tuple[int | None, int]:
        """The bank that a NoC address names, or None for a core, and the address within it."""
        if not (banks := self._banks_at.get(coordinate)):
            return None, address
        index = min(address // self.machine.dram.bank_bytes, len(banks) - 1)
        return banks[index], address - index * self.machine.dram.bank_bytes

    def run(self) -> Timing:
        cycles = self.engine.run()
        for core in self.cores.values():
            for ring in core.buffers.values():
                if ring.pushed.count != ring.popped.count:
                    raise SimulationError(
                        f"unequal block counts on {core.name}: {ring.pushed.count} pages were pushed to "
                        f"{ring.buffer}, but {ring.popped.count} popped"
                    )
        worked = [
            *(entry for processor in self.processors for entry in processor.busy.items()),
            *(("DRAM bank", bank.busy) for bank in self.network.banks),
            *(("NoC link", link.busy) for link in self.network.links),
        ]
        seconds = self.machine.launch_seconds + cycles / self.machine.clock_hz
        busiest = dict(sorted(worked, key=lambda entry: entry[1]))
        shares = {unit: busiest[unit] / self.machine.clock_hz / seconds for unit in dict(worked)}
        return Timing(seconds, shares, self.engine.trace)

"""Metalium programs made of operators, each on its own cores, and their run in the chip simulator."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.device import metalium
from tilewright.backends.tensix.device.chip import Chip, CircularBufferConfig
from tilewright.backends.tensix.device.noc import NOCS
from tilewright.backends.tensix.formats import BF16, FIDELITIES, FP32, Format
from tilewright.backends.tensix.language import homes as numbers
from tilewright.backends.tensix.language import units
from tilewright.backends.tensix.language.addresses import DECLARATIONS, locate_source
from tilewright.backends.tensix.language.compute import ComputeKernel
from tilewright.backends.tensix.language.dataflow import BOUNCE_PAGES, Control, Neighbours, Reader, Writer
from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.movers import TileMover
from tilewright.backends.tensix.language.seating import Seating
from tilewright.backends.tensix.language.stores import Arenas, Store, Stored, arena_of
from tilewright.errors import InputError
from tilewright.hardware.tensix import Tensix
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import Price, require
from tilewright.runtime.simulated import Timing
from tilewright.tile.memory import Bytes, CheckedMemory, Region
from tilewright.tile.passes.work import mean_visits
from tilewright.tile.trace import Trace

MOST_STEPS = 10_000_000  # a few minutes of simulating
_UNHIDDEN = 0.1  # of the other kernels' work, which does not hide behind the busiest's


class OperatorKernels:
    """One tile program's three kernels and its buffers.

    `rooms` are where the buffers go, by their purpose and their tensor's slot. Those that have none follow the
    control words. `stages` are the blocks in the buffer of a load, and in that of a store.
    """

    def __init__(
        self,
        homes: Homes,
        seating: Seating,
        control: Control,
        neighbours: Neighbours,
        phases: int,
        stages: tuple[int, int] = (2, 2),
        rooms: Mapping[tuple[str, int | None], Region] = {},
    ) -> None:
        self.homes, self.seating, self.machine, self.stages = homes, seating, seating.machine, stages
        self.reader = reader = Reader("reader", homes, seating, control, neighbours)
        self.writer = writer = Writer("writer", homes, seating, control, neighbours)
        self.compute = compute = ComputeKernel(homes, seating, phases)
        kernels = {"reader": reader, "compute": compute, "writer": writer}
        self.routines = {name: kernel.routine() for name, kernel in kernels.items()}
        self.arithmetic, iterations = compute.arithmetic, seating.iterations(homes.program)
        self.turns = ceil_div(iterations, seating.cores.size)
        self.cycles = {name: kernel.cycles * self.turns for name, kernel in kernels.items()}
        self.steps = iterations * sum(kernel.steps for kernel in kernels.values())
        self.dram_bytes = iterations * (reader.dram_bytes + writer.dram_bytes)
        loads = (at for at in reader.work if at in homes.rings and reader.line(at))
        self.shared = [homes.program.names[homes.program[at].number] for at in loads]
        self._control, self._rooms = control, rooms

    def _wanted(self) -> Iterator[tuple[tuple[str, int | None], int, str, Format, int]]:
        """Each buffer's room, number, name, format and pages."""
        program, homes, scratch = self.homes.program, self.homes, self.compute.scratch_pages
        small, between = ("runtime", None), ("intermediate", None)
        yield between, units.VALUES, "values", FP32, scratch[units.VALUES] or 1
        yield between, units.NARROW_FACTORS, "bf16 factors", BF16, scratch[units.NARROW_FACTORS] or 1
        yield between, units.WIDE_FACTORS, "f32 factors", FP32, scratch[units.WIDE_FACTORS]
        yield small, numbers.FENCE, "fence", BF16, 1
        yield small, numbers.WORDS, "words", BF16, 2 * bool(homes.words)
        yield small, numbers.POSITIONS, "positions", FP32, 2 * any(program[at].op == "iota" for at in homes.needed)
        yield small, numbers.READER_BOUNCE, "reader's bounce", BF16, BOUNCE_PAGES
        yield small, numbers.WRITER_BOUNCE, "writer's bounce", BF16, BOUNCE_PAGES
        for position, number in homes.rings.items():
            slot, is_store = program[position].number, program[position].op == "store"
            room, blocks = between if is_store else ("input", slot), self.stages[is_store]
            if self.reader.holding(position) == "resident":
                room, blocks = ("weights", slot), self.reader.held_blocks(position)
            yield room, number, program.names[slot], homes.tensors[slot].format, blocks * self.reader.pages(position)

    @cached_property
    def buffers(self) -> tuple[CircularBufferConfig, ...]:
        start = self.machine.l1_first_address + self._control.nbytes
        end = min((room.address for room in self._rooms.values()), default=self.machine.l1_bytes)
        rest, found, used = Region("L1", start, end - start), [], Counter[Region]()
        for key, number, name, format, pages in self._wanted():
            if pages:
                room = self._rooms.get(key, rest)
                found.append(CircularBufferConfig(number, name, format, pages, room.address + used[room]))
                used[room] += round_up(found[-1].nbytes, 64)
        for room, nbytes in used.items():
            require(
                nbytes <= room.nbytes, f"the buffers take {nbytes:,} bytes of {room.name}, which has {room.nbytes:,}"
            )
        return tuple(found)

    @property
    def price(self) -> Price:
        """Of one input, without the launch."""
        machine, trips = self.machine, max(mean_visits(self.homes.program).values())
        limits = {name: cycles / machine.clock_hz for name, cycles in self.cycles.items()}
        busiest = max(limits.values())
        unhidden = max(_UNHIDDEN, 1 / max(self.turns * trips, 1)) if self.stages[0] > 1 else 1
        seconds = busiest + (sum(limits.values()) - busiest) * unhidden
        limits["DRAM"] = self.dram_bytes / machine.memory_bandwidth
        return Price(max(seconds, limits["DRAM"]), limits)

    def sources(self, prefix: str = "") -> dict[str, str]:
        cores, name = self.seating.cores, self.homes.program.name
        built = f"Build it for {FIDELITIES[self.arithmetic.phases - 1]}, with fp32 in DEST."
        texts = {
            kernel: metalium.source(
                routine,
                f"Generated by Tilewright: the {kernel} kernel of {name}, on {cores.down} x {cores.across} cores.\n"
                + (f"It runs on NoC {NOCS[kernel]}." if kernel in NOCS else built),
                computes=kernel == "compute",
                declarations=[DECLARATIONS] if kernel in NOCS else [],
            )
            for kernel, routine in self.routines.items()
        }
        for mover in (self.reader, self.writer):
            texts[mover.name] += "\n" + locate_source(mover.located)
        return {f"{prefix}{kernel}.cpp": text for kernel, text in texts.items()}


class Program(NamedTuple):
    """Its operators run together, each on the scalars' words. Their planned buffers lie in L1 from `heap` on."""

    operators: Sequence[OperatorKernels]
    control: Control
    scalars: Sequence[int] = ()
    heap: int = 0


@dataclass(frozen=True)
class Dram:
    """The banks, which keep their contents from one program to the next. The arenas follow `queue_bytes` of each."""

    machine: Tensix
    arenas: Arenas
    queue_bytes: int = 0

    @cached_property
    def starts(self) -> dict[str, int]:
        dram = self.machine.dram
        starts, address = {"queues": dram.first_address}, dram.first_address + self.queue_bytes
        for format, pages in self.arenas.pages.items():
            starts[arena_of(format)] = round_up(address, 64)
            address = round_up(address, 64) + ceil_div(pages, len(dram.banks)) * format.tile_bytes
        require(
            address <= dram.bank_bytes,
            f"the tensors take {address:,} bytes of a DRAM bank, which has {dram.bank_bytes:,}",
        )
        return starts

    @cached_property
    def banks(self) -> list[CheckedMemory]:
        dram = self.machine.dram
        return [CheckedMemory(f"bank {bank}", dram.bank_bytes) for bank in range(len(dram.banks))]

    def _pages(self, store: Store, input: int) -> Iterator[tuple[CheckedMemory, int]]:
        assert store.pages is not None
        start = self.starts[arena_of(store.format) if store.pages.memory == "arena" else store.pages.memory]
        return ((self.banks[bank], start + address) for bank, address in store.places(input, len(self.banks)))

    def write(self, store: Store, pages: Bytes, input: int = 0) -> None:
        for page, (bank, address) in zip(pages, self._pages(store, input), strict=True):
            bank.write(address, page)

    def read(self, store: Store, input: int = 0) -> Bytes:
        return np.stack([bank.read(address, store.format.tile_bytes) for bank, address in self._pages(store, input)])

    def put(self, name: str, stored: Stored, array: NDArray[Any], input: int = 0) -> None:
        for store, pages in zip(stored.stores, stored.encode(name, array), strict=True):
            self.write(store, pages, input)

    def get(self, stored: Stored, input: int = 0) -> NDArray[np.float32]:
        return stored.decode([self.read(store, input) for store in stored.stores])


def check_simulable(programs: Sequence[Program], inputs: int = 1) -> None:
    if (steps := inputs * sum(operator.steps for program in programs for operator in program.operators)) > MOST_STEPS:
        raise InputError(
            f"that is some {steps:,.0f} instructions, and the simulator takes {MOST_STEPS:,}; "
            "`explain` and `emit` can still plan it"
        )


def simulate(
    program: Program, dram: Dram, inputs: int = 1, with_data: bool = True, trace: Trace | None = None
) -> Timing:
    machine, control, base = dram.machine, program.control, dram.machine.l1_first_address
    chip = Chip(machine, with_data, trace)
    if with_data:
        chip.banks = dram.banks
    words: dict[Any, str] = {Control.loaded: "the cores that hold their weights"}
    words |= dict.fromkeys(Control.waiting, "the cores that wait") | dict.fromkeys(Control.arrived, "the multicasts")
    for y, x in np.ndindex(control.grid):
        words[control.progress(x, y)] = f"the slices of core {machine.worker_columns[x], machine.worker_rows[y]}"
    given, contents = {"control": base, "inputs": inputs, "heap": program.heap, **dram.starts}, dict[Any, Any]()
    given |= {f"scalar{number}": word for number, word in enumerate(program.scalars)}
    starts = []
    for operator in program.operators:
        for worker, (x, y) in enumerate(operator.seating.cores.each):
            place = machine.worker_columns[x], machine.worker_rows[y]
            core = chip.add_core(place, operator.buffers, {base + offset: name for offset, name in words.items()})
            core.l1.write(base, np.zeros(control.nbytes, np.uint8))
            for name, routine in operator.routines.items():
                processor = (
                    TileMover(core, name, NOCS[name], contents)
                    if name in NOCS
                    else units.TileCompute(core, operator.arithmetic)
                )
                starts.append((processor, routine, {**given, "worker": worker}))
    for processor, routine, arguments in starts:
        processor.start(routine, arguments)
    with np.errstate(all="ignore"):
        return chip.run()

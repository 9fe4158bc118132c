"""Metalium programs made of operators, each on its own cores, and their run in the chip simulator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.tensix.device import metalium
from tilewright.backends.tensix.device.chip import Chip, CircularBufferConfig
from tilewright.backends.tensix.device.dataflow import Mover
from tilewright.backends.tensix.formats import BF16, FIDELITIES, FP32, Format
from tilewright.backends.tensix.group.team import READER_NOC, WRITER_NOC
from tilewright.backends.tensix.language import homes as numbers
from tilewright.backends.tensix.language import units
from tilewright.backends.tensix.language.compute import ComputeKernel
from tilewright.backends.tensix.language.dataflow import Control, Neighbours, Reader, Writer
from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.kernel import Seating
from tilewright.backends.tensix.language.stores import Arenas, Cores, Store
from tilewright.errors import InputError
from tilewright.hardware.tensix import Tensix
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import Price, require
from tilewright.runtime.simulated import Timing
from tilewright.tile.memory import Bytes, CheckedMemory
from tilewright.tile.trace import Trace

NOCS = {"reader": READER_NOC, "writer": WRITER_NOC}
MOST_STEPS = 10_000_000  # a few minutes of simulating
_UNHIDDEN = 0.1  # of the other kernels' work, which does not hide behind the busiest's


class Operator:
    """One tile program's three kernels and its buffers."""

    def __init__(
        self, homes: Homes, seating: Seating, control: Control, neighbours: Neighbours, phases: int, stages: int = 2
    ) -> None:
        self.homes, self.seating, self.machine, self.stages = homes, seating, seating.machine, stages
        reader, writer = (
            Reader("reader", homes, seating, control, neighbours),
            Writer("writer", homes, seating, control, neighbours),
        )
        self.producers = neighbours.producers
        compute = ComputeKernel(homes, seating, phases)
        kernels = {"reader": reader, "compute": compute, "writer": writer}
        self.routines = {name: kernel.routine() for name, kernel in kernels.items()}
        self.arithmetic, order = compute.arithmetic, seating.order(homes)
        self.turns, iterations = ceil_div(order.tiles, seating.groups), order.tiles * seating.group_size
        self.cycles = {name: kernel.cycles * self.turns for name, kernel in kernels.items()}
        self.steps = iterations * sum(kernel.steps for kernel in kernels.values())
        self.dram_bytes = iterations * (reader.dram_bytes + writer.dram_bytes)
        self.shared = [
            homes.program.names[homes.program[at].number]
            for at in reader.work
            if at in homes.rings and reader.is_shared(at)
        ]
        require(seating.shared is None or self.shared, "the cores of a row would have no operand in common")
        self.buffers = self._buffers(compute.scratch_pages, self.machine.l1_first_address + control.nbytes)

    def _buffers(self, scratch: Mapping[int, int], address: int) -> tuple[CircularBufferConfig, ...]:
        program, homes, found = self.homes.program, self.homes, []
        wanted = [
            (units.VALUES, "values", FP32, scratch[units.VALUES] or 1),
            (units.NARROW_FACTORS, "bf16 factors", BF16, scratch[units.NARROW_FACTORS] or 1),
            (units.WIDE_FACTORS, "f32 factors", FP32, scratch[units.WIDE_FACTORS]),
            (numbers.FENCE, "fence", BF16, 1),
            (numbers.WORDS, "words", BF16, 2 * bool(homes.words)),
            (numbers.POSITIONS, "positions", FP32, 2 * any(program[at].op == "iota" for at in homes.needed)),
            (numbers.READER_BOUNCE, "reader's bounce", BF16, 1),
            (numbers.WRITER_BOUNCE, "writer's bounce", BF16, 1),
        ]
        for position, number in homes.rings.items():
            (rows, columns), slot = homes.tiles(program[position].axes), program[position].number
            wanted.append((number, program.names[slot], homes.tensors[slot].store.format, self.stages * rows * columns))
        for number, name, format, pages in wanted:
            if pages:
                found.append(CircularBufferConfig(number, name, format, pages, round_up(address, 64)))
                address = found[-1].address + found[-1].nbytes
        require(
            address <= self.machine.l1_bytes,
            f"the buffers end at {address:,} bytes of L1, which has {self.machine.l1_bytes:,}",
        )
        return tuple(found)

    @property
    def price(self) -> Price:
        """Of one input, without the launch."""
        machine, trips = self.machine, max(self.homes.visits.values())
        limits = {name: cycles / machine.clock_hz for name, cycles in self.cycles.items()}
        busiest, unhidden = (
            max(limits.values()),
            max(_UNHIDDEN, 1 / max(self.turns * trips, 1)) if self.stages > 1 else 1,
        )
        seconds = busiest + (sum(limits.values()) - busiest) * unhidden
        limits["DRAM"] = self.dram_bytes / machine.memory_bandwidth
        return Price(max(seconds, limits["DRAM"]), limits)

    def sources(self, prefix: str = "") -> dict[str, str]:
        cores, name = self.seating.cores, self.homes.program.name
        built = f"Build it for {FIDELITIES[self.arithmetic.phases - 1]}, with fp32 in DEST."
        return {
            f"{prefix}{kernel}.cpp": metalium.source(
                routine,
                f"Generated by Tilewright: the {kernel} kernel of {name}, on {cores.down} x {cores.across} cores.\n"
                + (f"It runs on NoC {NOCS[kernel]}." if kernel in NOCS else built),
                computes=kernel == "compute",
            )
            for kernel, routine in self.routines.items()
        }


class Program(NamedTuple):
    """Its operators run together, each on the scalars' words."""

    operators: Sequence[Operator]
    control: Control
    scalars: Sequence[int] = ()


@dataclass(frozen=True)
class Dram:
    """The banks, which keep their contents from one program to the next."""

    machine: Tensix
    arenas: Arenas

    @cached_property
    def bases(self) -> dict[Format, int]:
        dram, bases = self.machine.dram, {}
        address = dram.first_address
        for format, pages in self.arenas.pages.items():
            bases[format] = round_up(address, 64)
            address = bases[format] + ceil_div(pages, len(dram.banks)) * format.tile_bytes
        require(
            address <= dram.bank_bytes,
            f"the tensors take {address:,} bytes of a DRAM bank, which has {dram.bank_bytes:,}",
        )
        return bases

    @cached_property
    def banks(self) -> list[CheckedMemory]:
        dram = self.machine.dram
        return [CheckedMemory(f"bank {bank}", dram.bank_bytes) for bank in range(len(dram.banks))]

    def _shares(self, store: Store, slot: int) -> Iterator[tuple[slice, CheckedMemory, int]]:
        """Which of a slot's pages each bank has, and where."""
        for own in range(min(len(self.banks), store.pages)):
            row, bank = divmod(store.first_page + slot * store.pages + own, len(self.banks))
            yield (
                slice(own, None, len(self.banks)),
                self.banks[bank],
                self.bases[store.format] + row * store.format.tile_bytes,
            )

    def write(self, store: Store, pages: Bytes, slot: int = 0) -> None:
        for own, bank, address in self._shares(store, slot):
            bank.write(address, pages[own])

    def read(self, store: Store, slot: int = 0) -> Bytes:
        pages = np.empty((store.pages, store.format.tile_bytes), np.uint8)
        for own, bank, address in self._shares(store, slot):
            pages[own] = bank.read(address, pages[own].size).reshape(-1, store.format.tile_bytes)
        return pages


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
    words: dict[Any, str] = {Control.waiting: "the cores that wait", Control.arrived: "the multicasts"}
    for number in range(inputs):
        words |= {
            control.ready(number): f"the writers of input {number}",
            control.freed(number): f"the readers of input {number}",
        }
    given = {"control": base, "inputs": inputs, **{f"arena_{format.name}": at for format, at in dram.bases.items()}}
    given |= {f"scalar{number}": word for number, word in enumerate(program.scalars)}
    starts = []
    for operator in program.operators:
        for worker, (x, y) in enumerate(operator.seating.cores.each):
            place = machine.worker_columns[x], machine.worker_rows[y]
            core = chip.add_core(place, operator.buffers, {base + offset: name for offset, name in words.items()})
            core.l1.write(base, np.zeros(control.nbytes, np.uint8))
            for name, routine in operator.routines.items():
                processor = (
                    Mover(core, name, NOCS[name]) if name in NOCS else units.TileCompute(core, operator.arithmetic)
                )
                starts.append((processor, routine, {**given, "worker": worker}))
    for processor, routine, arguments in starts:
        processor.start(routine, arguments)
    with np.errstate(all="ignore"):
        return chip.run()


def pipelined_seconds(program: Program, inputs: int) -> float:
    """The first input goes along the longest chain of operators, and the others follow at the pace of the slowest."""
    ends: dict[Cores, float] = {}
    for operator in program.operators:
        ends[operator.seating.cores] = operator.price.seconds + max(
            (ends[each] for each in operator.producers), default=0
        )
    machine = program.operators[0].machine
    pace = max(
        sum(each.dram_bytes for each in program.operators) / machine.memory_bandwidth,
        *(each.price.seconds for each in program.operators),
    )
    return machine.launch_seconds + max(ends.values()) + (inputs - 1) * pace

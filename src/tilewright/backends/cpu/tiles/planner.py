"""The tile sizes worth pricing on a CPU, and their price."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from math import prod

from tilewright.backends.cpu.amx import cost as amx
from tilewright.backends.cpu.amx.schedule import check_amx
from tilewright.backends.cpu.amx.tiles import DEPTH
from tilewright.backends.cpu.launch import Job, JobOperand, commands
from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.backends.cpu.schedule import JobSchedule, check_pairs, core_bandwidth, fma_cycles, shared_among
from tilewright.backends.cpu.tiles.emit import source
from tilewright.backends.cpu.tiles.homes import Homes, suits_pairs
from tilewright.backends.cpu.tiles.vectors import sizes
from tilewright.hardware.machine import Count, Cpu
from tilewright.ops.tensor import ceil_div
from tilewright.planning import tile_programs
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Choices, Command, require
from tilewright.sizes import example
from tilewright.tile.parts import Tile
from tilewright.tile.passes.fusion import swept_axes
from tilewright.tile.passes.rewrite import free_loops
from tilewright.tile.passes.split import split_loop
from tilewright.tile.passes.work import grid, instructions, mean_elements, reach, visits
from tilewright.tile.program import TileProgram

_MOST_CANDIDATES = 64
_ROWS, _COLUMNS = (192, 96, 384, 48, 256, 128, 512, 24), (256, 128, 512, 64)  # of products
_DEPTHS = (256, 512)
_AMX_ROWS, _AMX_COLUMNS, _AMX_DEPTHS = (256, 128, 512, 64, 192, 96, 384, 32), (256, 128, 64), (512, 1024)
_FEW_ROWS = (1, 2, 4, 6)  # as in decoding
_LINES, _LENGTHS = (8, 1, 32), (4096, 512)  # of other tiles
_ROW_CYCLES = 12  # to start on a row of a tile
_MICROTILE_CYCLES = 40  # to load and store its sums


class CpuTileChoices(Choices, frozen=True, kw_only=True):
    threads: Count
    splits: Count = 1


def _limits(homes: Homes, machine: Cpu, threads: int) -> dict[str, float]:
    """The seconds that one thread would take."""
    program, counts = homes.program, visits(homes.program)
    runs = {scope: float(count.mean()) * example(prod(grid(program))) for scope, count in counts.items()}
    issue = machine.vector_bytes / machine.fma_bytes_per_cycle
    products = tile_products = vectors = traffic = 0.0
    for position, node in enumerate(program.nodes):
        rows, columns = (mean_elements(program, axis) for axis in swept_axes(program, position))
        times = runs[program.scopes[position]]
        if node.op == "dot":
            (mr, nr), depth = homes.microshapes[position], mean_elements(program, program[node.args[0]].axes[1])
            microtiles = times * -(-rows // mr) * -(-columns // nr)
            is_paired = position in homes.paired
            if is_paired and homes.on_amx:
                is_in_l1 = homes.tiles[position, 0].nbytes <= machine.l1.nbytes * 0.7
                tile_products += microtiles * (amx.product_cycles(mr, nr, -(-depth // DEPTH), is_in_l1) + amx.MICROTILE)
            else:
                step = fma_cycles(machine, mr * nr // homes.lanes, mr + nr // homes.lanes)
                products += microtiles * (depth * step / (2 if is_paired else 1) + _MICROTILE_CYCLES)
            if is_paired:
                vectors += times * depth / DEPTH * (rows * amx.COPY + columns * amx.PACK)
            else:
                vectors += times * depth * (rows + columns) / homes.lanes
        elif rows * columns > 1:
            vectors += times * rows * columns / homes.lanes * instructions(node) * issue
            vectors += times * min(rows, columns) * _ROW_CYCLES * (position not in homes.inlined)
        if node.op in ("load", "store"):
            traffic += times * rows * columns * program.tensors[node.number].dtype.itemsize
    spilled = max(0.0, 1 - 0.75 * machine.l2.nbytes / max(homes.nbytes, 1))  # of its tiles, out of L2
    units = {"FMA units": products, "AMX": tile_products} if homes.on_amx else {"FMA units": products}
    return {name: cycles * (1 + 0.3 * spilled) / machine.clock_hz for name, cycles in units.items()} | {
        "vector units": vectors * (1 + 2 * spilled) / machine.clock_hz,
        "memory": traffic / core_bandwidth(machine, program.least_bytes, threads),
    }


@dataclass(frozen=True)
class CpuTileSchedule(JobSchedule[TileProgram, CpuTileChoices]):
    def __post_init__(self) -> None:
        threads, cores, nbytes = self.choices.threads, self.machine.cores, self.homes.nbytes
        require(threads <= cores, f"threads={threads} is over the {cores} cores")
        require(
            nbytes <= SCRATCH_BYTES,
            f"the tiles take {nbytes:,} bytes a thread, of {SCRATCH_BYTES:,}; cut their long axes with tl.tiles",
        )

    def check_host(self) -> None:
        if self.homes.on_amx:
            check_amx(self.machine)
        elif self.homes.paired:
            check_pairs(self.machine)

    @cached_property
    def pieces(self) -> tile_programs.Launches:
        return tile_programs.launches(self.problem, self.choices)

    @cached_property
    def homes(self) -> Homes:
        return _homes(self.pieces.main, self.machine)

    @cached_property
    def launches(self) -> list[Job]:
        return self.jobs_at(tile_programs.Places.own(self.problem))

    def commands_at(self, places: tile_programs.Places) -> list[Command]:
        self.check_host()
        return commands(self.jobs_at(places), places.slots)

    def jobs_at(self, own: tile_programs.Places) -> list[Job]:
        program, threads, merging = self.pieces.main, self.choices.threads, self.pieces.merging
        places = own.with_temporaries(self.pieces.offsets)
        operands = [JobOperand(tensor, *place) for tensor, place in zip(program.tensors, places, strict=True)]
        tasks = prod(grid(program))
        limits = shared_among(self.machine, tasks, threads, _limits(self.homes, self.machine, threads))
        code = partial(source, program, self.machine)
        job = Job("tiles", program.name, code, operands, sizes(program), tasks, threads, limits, program.scalars)
        if merging is None:
            return [job]
        choices = _cheapest(tile_programs.at_example(merging), self.machine)
        return [
            job,
            CpuTileSchedule(merging, self.machine, choices).launches[0]._replace(name="merge", operands=operands),
        ]

    @property
    def parts(self) -> list[Tile]:
        return list(self.homes.tiles.values())

    @property
    def peak_flops(self) -> float:
        in_vectors = self.machine.fma_bytes_per_cycle / (1 if self.homes.paired else 2)
        flops_per_cycle = amx.FLOPS_PER_CYCLE if self.homes.on_amx else in_vectors
        return flops_per_cycle * self.machine.cores * self.machine.clock_hz


_homes = lru_cache(128)(Homes)


@lru_cache(16)
def _cheapest(program: TileProgram, machine: Cpu) -> CpuTileChoices:
    schedules = (CpuTileSchedule(program, machine, choices) for choices in _candidates(program, machine))
    return min(schedules, key=lambda schedule: schedule.price.seconds).choices


def _sizes(program: TileProgram, loop: int, machine: Cpu) -> list[int]:
    """Those that would cover all of the loop count as the least of them."""
    dots = [program[dot] for dot in program.find("dot")]
    has_amx = machine.amx and any(suits_pairs(program, dot, machine) for dot in program.find("dot"))
    if any(dot.axes[0] == loop for dot in dots):
        few = (rows for rows in _FEW_ROWS if rows >= reach(program, loop))
        options: tuple[int, ...] = (*(_AMX_ROWS if has_amx else _ROWS), *few)
    elif any(dot.axes[1] == loop for dot in dots):
        options = _AMX_COLUMNS if has_amx else _COLUMNS
    elif any(program[dot.args[1]].axes[0] == loop for dot in dots):
        options = _AMX_DEPTHS if has_amx else _DEPTHS
    else:
        options = _LINES if any(node.axes[0] == loop for node in program.nodes) else _LENGTHS
    enough = min((size for size in options if size >= reach(program, loop)), default=max(options))
    return [min(size, enough) for size in options]


def _candidates(program: TileProgram, machine: Cpu) -> Iterator[CpuTileChoices]:
    options = {loop: _sizes(program, loop, machine) for loop in free_loops(program)}
    for blocks in tile_programs.combinations(program, options, _MOST_CANDIDATES):
        choices = partial(tile_programs.choices_with, CpuTileChoices, blocks)
        yield from (choices(threads=threads) for threads in dict.fromkeys((1, machine.cores)))
        if split_loop(program) is not None:
            tasks = prod(grid(tile_programs.launches(program, choices(threads=1)).main))
            if 0 < tasks < 2 * machine.cores:
                yield choices(threads=machine.cores, splits=ceil_div(2 * machine.cores, tasks))


PLANNER = Planner(_candidates, CpuTileSchedule, tile_programs.representative)

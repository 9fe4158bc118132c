"""A matmul of any size as one group's plan, from the few choices that define it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tilewright.backends.tensix.device.matrix import LEFT_BITS, RIGHT_BITS, Arithmetic
from tilewright.backends.tensix.device.noc import topology
from tilewright.backends.tensix.formats import FORMATS, TILE, FormatName, phases_for
from tilewright.backends.tensix.group import cost
from tilewright.backends.tensix.group.blocking import Addend, GroupBlocking
from tilewright.backends.tensix.group.operands import Operand
from tilewright.backends.tensix.group.program import GroupProgram
from tilewright.backends.tensix.group.simulation import check_size
from tilewright.backends.tensix.group.team import INPUTS, SIDES, Mode, Side, Team, share
from tilewright.backends.tensix.product_script import script
from tilewright.dtypes import EPSILON, DType
from tilewright.hardware.machine import Count
from tilewright.hardware.tensix import Tensix
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.planning.assignment import Assignment
from tilewright.planning.schedule import Choices, Price, require
from tilewright.runtime.simulated import SimulatedSchedule, Timing, activation_of
from tilewright.tile.parts import Group, Ring, Tile
from tilewright.tile.trace import Trace

WeightPlace: TypeAlias = Literal["interleaved", "sharded"]
FORMAT_OF: dict[DType, FormatName] = {DType.bf16: "bf16", DType.f32: "fp32"}


class TensixChoices(Choices, frozen=True):
    """`grid` is rows x columns of cores, and blocks count tiles. A small problem uses only as much as it can fill."""

    mode: Mode
    grid: Annotated[str, Meta(pattern=r"^[1-9][0-9]?x[1-9][0-9]?$")]
    block_m: Count
    block_n: Count
    block_k: Count
    weight: WeightPlace
    activation: Literal["interleaved", "l1"]
    output: Literal["interleaved", "l1"]
    activation_format: FormatName
    weight_format: FormatName
    output_format: FormatName
    accumulate: Literal["fp32", "bf16"]
    packer_adds: bool = False


def tile_counts(problem: Matmul) -> tuple[int, int, int]:
    """Mt, Kt and Nt. An empty extent is padded to one tile of zeros."""
    m, n, k = (max(1, ceil_div(extent, TILE)) for extent in problem.extents[1:])
    return m, k, n


@lru_cache(1024)
def team_on(machine: Tensix, mode: Mode, rows: int, columns: int, mt: int, nt: int) -> Team:
    """The largest part of a grid in which every member has work."""
    if mode == "cooperative_2d":
        rows, columns = min(rows, mt), min(columns, nt)
    elif mode != "independent":
        panels = mt if mode == "cooperative_rows" else nt
        columns = min(columns, panels)
        rows = min(rows, panels // columns)
    alone = rows * columns == 1 and mode in ("cooperative", "cooperative_rows", "cooperative_2d")
    return Team(machine, machine.rectangle(rows, columns), "split" if alone else mode)


@lru_cache(1024)
def shard_banks(team: Team) -> tuple[int, ...]:
    """For each member, the nearest of the least used banks. No two ports in use share a row."""
    noc, path = team.noc("weight"), topology(team.machine).path
    ports = [bank.ports[noc] for bank in team.machine.dram.banks]
    use, chosen = dict.fromkeys(range(len(ports)), 0), {}
    for member in team.movers("weight"):
        core = team.cores[member]
        bank = min(use, key=lambda each: (use[each], len(path(noc, ports[each], core).links)))
        use = {each: count for each, count in use.items() if each == bank or ports[each][1] != ports[bank][1]}
        use[bank] += 1
        chosen[team.seats[member][1]] = bank
    return tuple(chosen[column] for _, column in team.seats)


@lru_cache(1024)
def _operand(team: Team, place: str, format: str) -> Operand:
    if place == "sharded":
        return Operand.sharded(shard_banks(team), format=format)
    return Operand.block_sharded(format=format) if place == "l1" else Operand.interleaved(format=format)


def _addend(team: Team, tensor: Tensor) -> Addend:
    rows, row_stride = tensor.axes[2]
    return Addend(_operand(team, "interleaved", FORMAT_OF[tensor.dtype]), is_row=rows <= 1 or row_stride == 0)


def _check_dram(team: Team, mt: int, kt: int, nt: int, operands: Sequence[Operand], addends: Sequence[Addend]) -> None:
    """As the group's plan would, but without placing anything: every candidate comes through here."""
    dram, copies = team.machine.dram, len(team.cores) // team.group.size
    fullest = [ceil_div(tiles, len(dram.banks)) for tiles in (mt * kt, kt * nt, copies * mt * nt)]
    if banks := operands[1].banks:
        shards = {(bank, column) for bank, (_, column) in zip(banks, team.seats, strict=True)}
        fullest[1] = kt * ceil_div(nt, team.group.n) * max(Counter(bank for bank, _ in shards).values())
    needed = sum(tiles * operand.page_bytes for tiles, operand in zip(fullest, operands, strict=True))
    for operand, is_row in addends:
        needed += ceil_div(nt if is_row else mt * nt, len(dram.banks)) * operand.page_bytes
    room = dram.bank_bytes - dram.first_address
    require(needed <= room, f"the operands take {needed:,} bytes of a DRAM bank, which has {room:,}")


@dataclass(frozen=True)
class TensixSchedule(SimulatedSchedule[Matmul, Tensix, TensixChoices]):
    def __post_init__(self) -> None:
        _ = self.blocking  # which checks that the choices are legal

    @cached_property
    def blocking(self) -> GroupBlocking:
        choices, machine, (mt, kt, nt) = self.choices, self.machine, tile_counts(self.problem)
        rows, columns = map(int, choices.grid.split("x"))
        require(
            rows <= machine.grid[0] and columns <= machine.grid[1],
            f"grid={choices.grid} exceeds the {machine.grid[0]}x{machine.grid[1]} cores that {machine.name} offers",
        )
        team = team_on(machine, choices.mode, rows, columns, mt, nt)
        a, b, out = (_operand(team, getattr(choices, side), getattr(choices, f"{side}_format")) for side in SIDES)
        epilogue = self.problem.epilogue
        addends = tuple(_addend(team, tensor) for tensor in epilogue.tensors)
        _check_dram(team, mt, kt, nt, (a, b, out), addends)
        phases = phases_for(self.problem.precision, a.format, b.format)
        return GroupBlocking(
            team,
            mt,
            kt,
            nt,
            block_m=min(choices.block_m, ceil_div(mt, team.group.m)),
            block_n=min(choices.block_n, ceil_div(nt, team.group.n)),
            depth=choices.block_k,
            activation=a,
            weight=b,
            output=out,
            arithmetic=Arithmetic(machine.matrix, phases, FORMATS[choices.accumulate], choices.packer_adds),
            function=activation_of(epilogue),
            addends=addends,
            is_scaled=bool(epilogue.scalars),
        )

    @cached_property
    def program(self) -> GroupProgram:
        return GroupProgram(self.blocking)

    @property
    def launches(self) -> int:
        return self.problem.extents[0]

    @cached_property
    def price(self) -> Price:
        seconds, limits = cost.price(self.blocking)
        return Price(seconds * self.launches, {name: alone * self.launches for name, alone in limits.items()})

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        rings = self.blocking.rings
        return [*(tile for ring in rings for tile in ring.tiles), *rings, self.blocking.team.group]

    @property
    def steps(self) -> Sequence[str]:
        blocking, team, arithmetic = self.blocking, self.blocking.team, self.blocking.arithmetic
        storage = self.program.storage
        used = sum(region.nbytes for region in blocking.regions)
        return [
            f"{self.launches} launch{'es' * (self.launches != 1)} of reader, compute and writer, {team.mode} on "
            f"{len(team.cores)} cores from {team.cores[0]} to {team.cores[-1]}; host arrays run in the simulator",
            "each core walks up to {} × {} tiles in {} × {} blocks, of {} steps and sub-blocks of {} × {}".format(
                *blocking.widest, *blocking.counts, *blocking.subblock
            ),
            f"it multiplies at {arithmetic.fidelity}, sums in {arithmetic.sums.name}, "
            f"and uses {used:,} of its {self.machine.l1_bytes:,} bytes of L1",
            *map(self._journey, blocking.sides),
            f"{storage.distinct_endpoints} DRAM ports are read, with {len(storage.collisions)} row collisions",
        ]

    def _journey(self, side: Side) -> str:
        team, operand = self.blocking.team, self.blocking.operand(side)
        place = {
            "interleaved": f"interleaved over {len(self.machine.dram.banks)} banks",
            "sharded": f"in panels in banks {', '.join(map(str, dict.fromkeys(operand.banks)))}",
            "l1": "block-sharded in L1",
        }[operand.place]
        verb = "written" if side == "output" else "read and multicast" if team.shares(side) else "read"
        name = f"{side}, one row" if self.blocking.is_row(side) else side
        return f"{name}: {operand.format}, {place}; {verb} by {len(team.movers(side))} cores on NoC {team.noc(side)}"

    @property
    def output_tile(self) -> tuple[int, int]:
        return TILE * self.blocking.block_m, TILE * self.blocking.block_n

    @property
    def assignment(self) -> Assignment:
        blocking, team = self.blocking, self.blocking.team
        axes = (blocking.mt, team.group.m, blocking.block_m), (blocking.nt, team.group.n, blocking.block_n)
        rows, columns = (
            [
                (seat, turn, TILE * first)
                for seat in range(seats)
                for turn, first in enumerate(share(tiles, seats, seat)[::block])
            ]
            for tiles, seats, block in axes
        )

        def taker(down: int, across: int) -> tuple[int, int]:
            (row, m, _), (column, n, _) = rows[down], columns[across]
            return team.seats.index((row, column)), m * blocking.counts[1] + n

        tops, lefts = ([first for _, _, first in cuts] for cuts in (rows, columns))
        shared = "by multicast" if team.cooperates else "only in DRAM: each core reads its own copy"
        return Assignment("core", self.problem.extents[1:3], tops, lefts, taker, shared)

    @property
    def peak_flops(self) -> float:
        machine = self.machine
        product_cycles = self.blocking.arithmetic.phases * machine.matrix.phase_cycles
        return 2 * TILE**3 / product_cycles * prod(machine.grid) * machine.clock_hz

    @property
    def tolerance(self) -> float:
        """Each rounding or truncation of an operand, the result and the sums, added up."""
        blocking, phases = self.blocking, self.blocking.arithmetic.phases
        multiplied = LEFT_BITS[phases > 2] + 1, RIGHT_BITS[phases > 1] + 1
        bits = [min(blocking.format(side).precision, kept) for side, kept in zip(INPUTS, multiplied, strict=True)]
        drift = blocking.kt**0.5 * 2.0**-blocking.arithmetic.sums.precision
        stored = sum(2.0 ** (1 - each) for each in (*bits, blocking.format("output").precision))
        return min(0.75, stored + drift + EPSILON[self.problem.out.dtype])

    def sources(self) -> dict[str, str]:
        return {**self.program.sources, "group.json": self.program.to_json()}

    def harness(self) -> Mapping[str, str | bytes]:
        return script(self.program, self.tolerance)

    def check_simulable(self, with_data: bool) -> None:
        check_size(self.blocking, self.launches if with_data else 1, with_data)

    def simulate(
        self, arrays: Sequence[NDArray[Any]] | None, scalars: Sequence[float] = (), trace: Trace | None = None
    ) -> Timing:
        if arrays is None:
            _, timing = self.program.run(None, trace)
        else:
            a, b, out, *addends = arrays
            pairs = zip(addends, self.blocking.addends, strict=True)
            addends = [array[:, :, :1] if addend.is_row else array for array, addend in pairs]
            for index in np.ndindex(out.shape[:2]):
                operands = [a[index], b[index].T, *(addend[index] for addend in addends)]
                results, timing = self.program.run(operands, None if any(index) else trace, *scalars)
                assert results is not None
                out[index] = results[0, : out.shape[2], : out.shape[3]]
        return replace(timing, seconds=timing.seconds * self.launches, trace=trace)  # every launch takes the same time

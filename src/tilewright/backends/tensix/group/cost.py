"""What a group's product will take, by arithmetic on the simulator's rates, and with the contention of writes."""

from functools import lru_cache, partial
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.device.noc import topology
from tilewright.backends.tensix.group.blocking import GroupBlocking, block_cycles, runs
from tilewright.backends.tensix.group.operands import Operand
from tilewright.backends.tensix.group.storage import endpoints
from tilewright.backends.tensix.group.team import SIDES, Side, Team
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.planning.schedule import Price


class LinkLoad(NamedTuple):
    """The bytes over the busiest link and bank, when each mover moves one, and the cycles that latency adds."""

    link: float
    bank: float
    latency: float
    multicast_latency: float


@lru_cache(4096)
def _loads(
    machine: Tensix, noc: int, core: Coordinate, ends: tuple[Coordinate, ...], reads: bool
) -> NDArray[np.float64]:
    """Each link's share of what a core exchanges evenly with `ends`."""
    network = topology(machine)
    paths = [network.path(noc, *((end, core) if reads else (core, end))) for end in ends]
    return np.bincount([link for path in paths for link in path.links], minlength=len(network.link_names)) / len(ends)


@lru_cache(1024)
def traffic(team: Team, side: Side, operand: Operand) -> LinkLoad:
    machine, noc, network = team.machine, team.noc(side), topology(team.machine)
    links, banks = np.zeros(len(network.link_names)), np.zeros(len(machine.dram.banks))
    own, movers = endpoints(team, side, operand), team.movers(side)

    def far_ends(member: int) -> tuple[Coordinate, ...]:
        if operand.place == "l1" and (line := team.line(member, side)):
            return line.cores
        port = own[member].port
        return (port,) if port else tuple(each.ports[noc] for each in machine.dram.banks)

    for member in movers:
        bank, ends = own[member].bank, far_ends(member)
        if operand.place != "l1":
            banks[slice(None) if bank is None else bank] += 1 / len(ends)
        links += _loads(machine, noc, team.cores[member], ends, side != "output")

    last = movers[-1]  # its latency stands for every mover's
    latency = max(network.path(noc, end, team.cores[last]).round_trip for end in far_ends(last))
    if operand.place != "l1" and side != "output":
        latency += machine.dram.latency_cycles
    line = team.line(last, side)
    tree = network.tree(noc, line.leader, line.cores).one_way if line else 0.0
    return LinkLoad(float(links.max()), float(banks.max()), latency, tree)


class _Move(NamedTuple):
    """The cycles to move one operand's block: for one core alone, on the busiest link and bank, and to multicast it."""

    alone: float
    link: float
    bank: float
    multicast: float
    latency: float

    @staticmethod
    def of(blocking: GroupBlocking, side: Side, tiles: int) -> "_Move":
        machine, flow = blocking.team.machine, traffic(blocking.team, side, blocking.operand(side))
        nbytes = tiles * blocking.format(side).tile_bytes
        issuing, streaming = tiles * machine.noc.issue_cycles, nbytes / machine.noc.bytes_per_cycle
        # Reads are issued while others are under way, but each write must leave before its page is free.
        alone = issuing + streaming if side == "output" else max(issuing, streaming)
        bank = nbytes * flow.bank / machine.bank_bytes_per_cycle
        at_bank = max(streaming, nbytes / machine.bank_bytes_per_cycle)  # for so long it holds the links
        place, link = blocking.operand(side).place, flow.link
        if side == "output" and place == "interleaved":  # a packet that waits for its bank blocks those for others
            link += max(link - 1, 0) * machine.write_contention
        return _Move(
            alone,
            (streaming if place == "l1" else at_bank) * link,
            bank,
            (streaming + flow.multicast_latency) * blocking.team.shares(side),
            flow.latency,
        )

    def beside(self, other: "_Move") -> "_Move":
        """Both, by one kernel."""
        return _Move._make(map(add, self, other))._replace(latency=max(self.latency, other.latency))

    @property
    def first(self) -> float:
        """When all the movers start together."""
        return max(self.alone, self.link, self.bank) + self.latency + self.multicast

    @property
    def steady(self) -> float:
        """Once they have fallen out of step, some multicast while the others read."""
        return max(self.alone + self.latency + self.multicast, self.link, self.bank)


class _Block(NamedTuple):
    """Cycles for one block of the output: before its first step, from then on, and on each resource alone."""

    lead_in: float
    cycles: float
    limits: dict[str, float]


def _repeating(blocking: GroupBlocking, side: Side, tiles: int) -> float:
    """The cycles in which the reader fills tiles with their first rows."""
    noc, doublings = blocking.team.machine.noc, blocking.format(side).row_doublings if blocking.is_row(side) else []
    return sum(tiles * len(starts) * noc.issue_cycles + noc.round_trip_cycles for starts, _ in doublings)


def _block(blocking: GroupBlocking, rows: int, columns: int) -> _Block:
    """The slower of feeding and computing sets the pace of the steps, and the writes end the last one."""
    arithmetic, depth, steps, tiles = blocking.arithmetic, blocking.depth, blocking.counts[2], rows * columns
    a, b, out = map(partial(_Move.of, blocking), SIDES, (rows * depth, depth * columns, tiles))
    writer_feeds = blocking.team.noc("activation") == blocking.team.noc("output")
    feeds, dram = [a, b] if writer_feeds else [a.beside(b)], a.bank + b.bank
    first, steady = max(dram, *(each.first for each in feeds)), max(dram, *(each.steady for each in feeds))
    if not writer_feeds and (a.multicast or b.multicast):  # one rendezvous holds every reader in step
        steady = first

    left, right, result = map(blocking.format, SIDES)
    compute = block_cycles(arithmetic, left, right, (rows, columns, depth), blocking.subblock)
    reload = arithmetic.unpack_cycles(arithmetic.sums, tiles)
    functions = blocking.is_scaled + bool(blocking.function)
    last = compute + reload * (steps > 1) + tiles * arithmetic.unit.function_cycles * functions
    last += sum(arithmetic.add_cycles(blocking.format(side), tiles) for side in blocking.added)
    # Addends are read after the last inputs, in whatever time the step before the last leaves over.
    addends = [_Move.of(blocking, side, columns if blocking.is_row(side) else tiles) for side in blocking.added]
    fetching = sum(each.first for each in addends) + sum(_repeating(blocking, side, columns) for side in blocking.added)
    late = max(0, fetching - (max(0, compute - steady) if steps > 1 else 0))
    if steps > 2 and not arithmetic.packer_adds:  # the first step has nothing to reload
        compute += reload * (steps - 2) / (steps - 1)
    writing = max(out.alone, out.link, out.bank, arithmetic.pack_cycles(result, tiles))
    overlap = 1 - min(1, arithmetic.dest_tiles / tiles)  # nothing is written beside the first sub-block
    ending = late + last + writing - overlap * min(last, writing)

    stall = a.first * writer_feeds  # the reader runs ahead into the next block, but the writer cannot
    runs_ahead = blocking.counts[:2] != (1, 1)
    cycles = (steps - 1) * max(compute, steady) + max(ending + stall, max(steady, dram + out.bank) * runs_ahead)
    limits = {
        "the matrix unit": (steps - 1) * compute + last,
        "DRAM": steps * dram + out.bank + sum(each.bank for each in addends),
        "the NoC": steps * max(max(each.link, each.alone + each.multicast) for each in feeds) + out.link,
    }
    return _Block(first - stall, cycles, limits)


def price(blocking: GroupBlocking) -> Price:
    machine = blocking.team.machine
    blocks = [
        (tall * wide, _block(blocking, rows, columns))
        for rows, tall in runs(blocking.widest[0], blocking.block_m)
        for columns, wide in runs(blocking.widest[1], blocking.block_n)
    ]
    ends = blocks[0][1].lead_in + traffic(blocking.team, "output", blocking.output).latency
    cycles = ends + sum(count * block.cycles for count, block in blocks)
    limits = {
        name: sum(count * block.limits[name] for count, block in blocks) / machine.clock_hz
        for name in blocks[0][1].limits
    }
    return Price(machine.launch_seconds + cycles / machine.clock_hz, {**limits, "the launch": machine.launch_seconds})

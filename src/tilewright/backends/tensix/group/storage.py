"""Where every tile of the operands lies, and the port through which each member reaches it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from tilewright.backends.tensix.group.blocking import GroupBlocking, check_aligned
from tilewright.backends.tensix.group.operands import Operand
from tilewright.backends.tensix.group.team import INPUTS, Side, Team
from tilewright.hardware.tensix import Coordinate
from tilewright.layout import Layout
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.tile.memory import Region


class Endpoint(NamedTuple):
    """A bank and one of its ports; or a core, and no bank; or neither, for an operand in all the banks."""

    bank: int | None
    port: Coordinate | None


@dataclass(frozen=True)
class Piece:
    """Some rows and columns of an operand. `layout` gives each tile's page, counted from `first`."""

    bank: int | None
    core: Coordinate | None
    address: int
    rows: range
    columns: range
    layout: Layout
    first: int = 0

    @cached_property
    def steps(self) -> tuple[int, int]:
        (_, row), (_, column) = self.layout.leaves
        return row, column

    def page(self, row: int, column: int) -> int:
        return self.first + (row - self.rows.start) * self.steps[0] + (column - self.columns.start) * self.steps[1]


def endpoints(team: Team, side: Side, operand: Operand) -> list[Endpoint]:
    """For each member."""
    dram, count, noc = team.machine.dram, len(team.cores), team.noc(side)
    for bank in operand.banks:
        require(bank < len(dram.banks), f"the {side}'s bank {bank} does not exist; use 0 to {len(dram.banks) - 1}")
    match operand.place:
        case "interleaved":
            return [Endpoint(None, None)] * count
        case "l1":
            return [Endpoint(None, core) for core in team.cores]
        case "coordinate":
            banks = dram.banks_at(operand.port) if operand.port else []
            require(banks, f"the {side}'s {operand.port} is no DRAM port; {dram.ports(0)[0]} is one")
            index = min((operand.address or 0) // dram.bank_bytes, len(banks) - 1)
            return [Endpoint(banks[index], operand.port)] * count
        case "sharded":
            for given in (operand.banks, operand.addresses or operand.banks):
                require(
                    len(given) == count, f"the {side} has shards for {len(given)} of {count} members; give each one"
                )
            return [Endpoint(bank, dram.banks[bank].ports[noc]) for bank in operand.banks]
    [bank] = operand.banks
    ports = dram.ports(bank)
    if operand.place == "striped":
        return [Endpoint(bank, ports[member % len(ports)]) for member in range(count)]
    require(operand.port in (None, *ports), f"{operand.port} is not a port of bank {bank}; use one of {list(ports)}")
    return [Endpoint(bank, operand.port or dram.banks[bank].ports[noc])] * count


class _Claim(NamedTuple):
    side: Side
    bank: int | None  # None is every bank
    region: Region

    def clashes(self, other: "_Claim") -> bool:
        shared = self.bank is None or other.bank is None or self.bank == other.bank
        return shared and self.region.overlaps(other.region)


class Storage:
    """`pieces` holds, for each operand and member, the piece that the member's own tiles are in."""

    def __init__(self, blocking: GroupBlocking) -> None:
        self.blocking, self.team, self.dram = blocking, blocking.team, blocking.team.machine.dram
        self.endpoints = {side: endpoints(self.team, side, blocking.operand(side)) for side in blocking.sides}
        self._claims: list[_Claim] = []
        self._bases: dict[tuple[object, ...], int] = {}
        self.pieces: dict[Side, list[Piece]] = {}
        # Those with addresses of their own go first, and the others around them.
        for side in sorted(blocking.sides, key=lambda side: self._given_address(side, 0) is None):
            self.pieces[side] = [self._piece(side, member) for member in range(len(self.team.cores))]

    def needed(self, side: Side, member: int) -> tuple[range, range]:
        """The rows and columns of an operand that the member's panel involves."""
        (rows, columns), depth = self.blocking.panel(member), range(self.blocking.kt)
        if side in INPUTS:
            return (rows, depth) if side == "activation" else (depth, columns)
        return range(1) if self.blocking.is_row(side) else rows, columns

    def _piece(self, side: Side, member: int) -> Piece:
        operand = self.blocking.operand(side)
        require(operand.major == "k" or side == "weight", f"only weights may be N-major, not the {side}")
        alignment = self.team.machine.noc.alignment if side == "output" else self.dram.read_alignment
        require(operand.page_bytes % alignment == 0, f"the {side}'s tile_bytes is misaligned: it needs {alignment}")
        return self._in_l1(side, member) if operand.place == "l1" else self._in_dram(side, member, alignment)

    def _in_l1(self, side: Side, member: int) -> Piece:
        rows, columns = self.needed(side, member)
        pitch = len(columns)
        if side == "activation":  # whose depth the members of a row share out
            pitch, (_, seat) = self.blocking.shard_depth, self.team.seats[member]
            columns = columns[seat * pitch :][:pitch]
        layout = Layout((len(rows), max(len(columns), 1)), (pitch, 1))
        return Piece(None, self.team.cores[member], self.blocking.shards[side].address, rows, columns, layout)

    def _in_dram(self, side: Side, member: int, alignment: int) -> Piece:
        """The piece starts at page `first` of an allocation of `pages`, which members with one `owner` share."""
        operand, bank = self.blocking.operand(side), self.endpoints[side][member].bank
        (height, width), (rows, columns) = self.blocking.extents(side), self.needed(side, member)
        first, pages = 0, height * width
        owner: object = None
        if side == "output" and self.team.mode == "independent":
            first, pages = member * pages, len(self.team.cores) * pages
        if operand.place == "sharded" and side != "activation":
            first, pages, owner = 0, len(rows) * len(columns), member if side == "output" else columns
        elif side == "output" and operand.place != "interleaved":  # panel-major
            first += columns.start * height + rows.start * len(columns)
        else:
            rows, columns = range(height), range(width)
        layout = Layout((len(rows), len(columns)), (len(columns), 1) if operand.major == "k" else (1, len(rows)))

        nbytes = operand.page_bytes * (ceil_div(pages, len(self.dram.banks)) if bank is None else pages)
        given = self._given_address(side, member)
        if (key := (side, bank, owner, given)) not in self._bases:
            self._bases[key] = self._claim(side, bank, given, nbytes, alignment)
        if bank is None:
            return Piece(None, None, self._bases[key], rows, columns, layout, first)
        return Piece(bank, None, self._bases[key] + first * operand.page_bytes, rows, columns, layout)

    def _given_address(self, side: Side, member: int) -> int | None:
        operand, bank = self.blocking.operand(side), self.endpoints[side][member].bank
        if operand.place == "coordinate" and operand.address is not None and bank is not None:
            return operand.address - self.dram.offset(bank)
        return operand.addresses[member] if operand.addresses else operand.address

    def _claim(self, side: Side, bank: int | None, address: int | None, nbytes: int, alignment: int) -> int:
        def claim_at(start: int) -> _Claim:
            return _Claim(side, bank, Region(f"the {side}", start, nbytes))

        if address is None:
            ends = [self.dram.first_address, *(claim.region.end for claim in self._claims)]
            starts = sorted(round_up(end, self.dram.read_alignment) for end in ends if end >= ends[0])
            address = next(start for start in starts if not any(map(claim_at(start).clashes, self._claims)))
        claim, where = claim_at(address), "each bank" if bank is None else f"bank {bank}"
        check_aligned(claim.region, alignment)
        require(
            claim.region.end <= self.dram.bank_bytes,
            f"{claim.region} overflows {where}, which ends at {self.dram.bank_bytes:#x}",
        )
        for other in self._claims:
            require(not claim.clashes(other), f"{claim.region} overlaps {other.region} in {where}")
        self._claims.append(claim)
        return address

    # Sharing of the NoC

    def _ports_read(self, *places: str) -> dict[Coordinate, tuple[Side, int]]:
        """The ports in use for operands in such places, each with an operand and bank that it serves."""
        ports = {}
        for side in INPUTS:
            if self.blocking.operand(side).place in places:
                for bank, port in (self.endpoints[side][member] for member in self.team.movers(side)):
                    if bank is not None and port:
                        ports[port] = side, bank
                    else:
                        noc = self.team.noc(side)
                        ports |= {each.ports[noc]: (side, index) for index, each in enumerate(self.dram.banks)}
        return ports

    @property
    def distinct_endpoints(self) -> int:
        return len(self._ports_read("bank", "striped", "sharded", "interleaved"))

    @property
    def collisions(self) -> list[str]:
        """A warning for each pair of ports in one row. Interleaving leaves no choice of ports, so it has none."""
        ports, warnings = self._ports_read("bank", "striped", "sharded"), []
        taken = {y for _, y in ports}
        for one, other in combinations(ports, 2):
            if one[1] == other[1]:
                side, bank = ports[other]
                banks = sorted(range(len(self.dram.banks)), key=lambda each: each != bank)
                free = (
                    f"port {p} of bank {each}" for each in banks for p in self.dram.ports(each) if p[1] not in taken
                )
                warnings.append(
                    f"ports {one} and {other} share NoC row {one[1]}, and so its bandwidth; "
                    f"for the {side}, use {next(free, 'fewer ports, or interleaving,')} instead"
                )
        return warnings

"""The two networks on the chip: which links a transfer takes, and how long it holds them.

NoC 0 moves toward +x and then +y, NoC 1 toward -y and then -x, and both wrap around.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.tile.engine import Channel

READER_NOC, WRITER_NOC = 0, 1  # DRAM is read faster over NoC 0, and written faster over NoC 1
NOCS = {"reader": READER_NOC, "writer": WRITER_NOC}
_WAYS = ("x link from", "y link from", "entry at", "exit at")


class Rectangle(NamedTuple):
    """Both corners belong to it."""

    left: int
    top: int
    right: int
    bottom: int

    @staticmethod
    def around(cores: Iterable[Coordinate]) -> "Rectangle":
        xs, ys = zip(*cores, strict=True)
        return Rectangle(min(xs), min(ys), max(xs), max(ys))

    def workers(self, machine: Tensix) -> list[Coordinate]:
        """It may also span DRAM, Ethernet and harvested tiles, which ignore a multicast."""
        return [(x, y) for x, y in machine.workers if self.left <= x <= self.right and self.top <= y <= self.bottom]

    def corners(self, noc: int) -> tuple[Coordinate, Coordinate]:
        """The start and the end, in the order in which that NoC reaches them."""
        near, far = (self.left, self.top), (self.right, self.bottom)
        return (far, near) if noc else (near, far)


class Path(NamedTuple):
    """The links that the data holds, the cycles until it arrives, and until the sender could know that."""

    links: tuple[int, ...]
    one_way: float
    round_trip: float


class Topology:
    """Numbers the links, with each tile's entry to and exit from the network, and then the DRAM banks."""

    def __init__(self, machine: Tensix) -> None:
        self.machine, self.noc = machine, machine.noc
        tiles = [(x, y) for x in range(self.noc.width) for y in range(self.noc.height)]
        keys = [(noc, way, tile) for noc in (0, 1) for way in range(len(_WAYS)) for tile in tiles]
        self._numbers = {key: number for number, key in enumerate(keys)}
        self.link_names = [f"NoC {noc} {_WAYS[way]} {tile}" for noc, way, tile in keys]
        self.path = cache(self._path)
        self.tree = cache(self._tree)

    def route(self, noc: int, source: Coordinate, target: Coordinate) -> list[int]:
        """The links between routers, in order."""
        here, links = list(source), []
        for axis in (1, 0) if noc else (0, 1):
            while here[axis] != target[axis]:
                links.append(self._numbers[noc, axis, (here[0], here[1])])
                here[axis] = (here[axis] + (-1 if noc else 1)) % (self.noc.width, self.noc.height)[axis]
        return links

    def _path(self, noc: int, source: Coordinate, target: Coordinate) -> Path:
        there, back = self.route(noc, source, target), self.route(noc, target, source)
        return Path(
            (self._numbers[noc, 2, source], *there, self._numbers[noc, 3, target]),
            self.noc.round_trip_cycles / 2 + len(there) * self.noc.hop_cycles,
            self.noc.round_trip_cycles + (len(there) + len(back)) * self.noc.hop_cycles,
        )

    def _tree(self, noc: int, source: Coordinate, targets: tuple[Coordinate, ...]) -> Path:
        """A multicast crosses each link on the way to any target once."""
        paths = [self.path(noc, source, target) for target in targets]
        return Path(
            tuple({link for path in paths for link in path.links}),
            max(path.one_way for path in paths) + self.noc.multicast_cycles,
            max(path.round_trip for path in paths) + self.noc.multicast_cycles,
        )


topology = lru_cache(16)(Topology)


class Network:
    """Links and banks in time. Each works off its own backlog, and a transfer ends when the slowest has served it."""

    def __init__(self, machine: Tensix) -> None:
        self.topology = topology(machine)
        self.links = [Channel(name) for name in self.topology.link_names]
        self.banks = [Channel(f"bank {bank}") for bank in range(len(machine.dram.banks))]
        self._link_rate, self._bank_rate = machine.noc.bytes_per_cycle, machine.bank_bytes_per_cycle

    def carry(self, path: Path, nbytes: int, booked: float, issued: float, bank: int | None = None) -> float:
        """When the last byte is under way. Bookings must come in order of time, so `booked` may precede `issued`."""
        # A packet holds every link on its way until its tail has passed, so a bank slows them to its own rate.
        cycles = nbytes / (self._link_rate if bank is None else min(self._link_rate, self._bank_rate))
        end, links = issued + cycles, self.links
        for number in path.links:
            if (free := links[number].book(booked, cycles)) > end:
                end = free
        if bank is not None:
            end = max(end, self.banks[bank].book(booked, nbytes / self._bank_rate))
        return end

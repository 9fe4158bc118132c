"""Transfers between rectangles of cores, and the links that they keep busy."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tilewright.backends.tensix.device.noc import topology
from tilewright.backends.tensix.group.team import READER_NOC, WRITER_NOC
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.mesh.operators import Pair, Role
from tilewright.mesh.placer import Seat
from tilewright.ops.tensor import ceil_div


class Delivery(NamedTuple):
    """A `share` of a tensor lies in one `part` of its source, and goes to a run of the consumer's `cores`."""

    part: int
    cores: slice
    share: float


class Transfer(NamedTuple):
    """It keeps each of its `links` busy for `cycles`."""

    cycles: float
    links: Sequence[int]


def _overlaps(parts: int, others: int) -> Iterator[tuple[int, int, float]]:
    """Where two even divisions of one length meet, and for what share of it."""
    for part in range(parts):
        for other in range(part * others // parts, ceil_div((part + 1) * others, parts)):
            shared = min((part + 1) * others, (other + 1) * parts) - max(part * others, other * parts)
            yield part, other, shared / (parts * others)


@cache
def pieces(source: Pair, split: Pair, role: Role) -> list[Delivery]:
    """From a tensor divided as `source` to cores divided as `split`. A matmul's operands are multicast."""
    (rows, columns), found = split, []
    for from_row, row, height in _overlaps(source[0], 1 if role == "right" else rows):
        for from_column, column, width in _overlaps(source[1], 1 if role == "left" else columns):
            first = row * columns + column
            multicasts = {"left": slice(first, first + columns), "right": slice(first, None, columns)}
            cores = multicasts.get(role, slice(first, first + 1))
            found.append(Delivery(from_row * source[1] + from_column, cores, height * width))
    return found


class Router:
    """A list of `busy` cycles, by link, holds what has been routed so far."""

    def __init__(self, machine: Tensix) -> None:
        self.machine, self.topology = machine, topology(machine)

    def idle(self) -> list[float]:
        return [0.0] * len(self.topology.link_names)

    def read(self, cycles: float, source: Coordinate, line: Sequence[Coordinate]) -> Transfer:
        """The first of a line of cores reads, and multicasts to any others."""
        links = self.topology.path(READER_NOC, source, line[0]).links
        return Transfer(
            cycles, links + self.topology.tree(READER_NOC, line[0], tuple(line[1:])).links if line[1:] else links
        )

    def write(self, cycles: float, source: Coordinate, target: Coordinate) -> Transfer:
        return Transfer(cycles, self.topology.path(WRITER_NOC, source, target).links)

    def between(self, holder: Seat, taker: Seat, role: Role, nbytes: float) -> Iterator[Transfer]:
        sources, targets = holder.cores(self.machine), taker.cores(self.machine)
        for part, cores, share in pieces(holder.model.split, taker.model.split, role):
            yield self.read(nbytes * share / self.machine.noc.bytes_per_cycle, sources[part], targets[cores])


def lay(transfers: Iterable[Transfer], busy: list[float], sign: int = 1) -> None:
    """Adds them to the links' cycles, or with a negative sign takes them off."""
    for cycles, links in transfers:
        for link in links:
            busy[link] += sign * cycles

"""Transfers between rectangles of cores, and the routes that crowd the links least."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tilewright.backends.tensix.device.noc import topology
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.mesh.operators import Pair, Role
from tilewright.mesh.placer import Seat
from tilewright.ops.tensor import ceil_div

Ends = tuple[Coordinate, tuple[Coordinate, ...]]  # a source and its targets
_CROWDING = 4  # the power of a link's load that a route pays


class Delivery(NamedTuple):
    """A `share` of a tensor lies in one `part` of its source, and goes to a run of the consumer's `cores`."""

    part: int
    cores: slice
    share: float


class Transfer(NamedTuple):
    """It keeps each link of one of its `routes` busy for `cycles`."""

    cycles: float
    routes: Sequence[Sequence[int]]


class Routed(NamedTuple):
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

    def transfer(self, nbytes: float, *ends: Ends) -> Transfer:
        """Between any one of the `ends`, on either NoC."""
        routes = [self.topology.tree(noc, source, targets).links for source, targets in ends for noc in (0, 1)]
        return Transfer(nbytes / self.machine.noc.bytes_per_cycle, routes)

    def between(self, holder: Seat, taker: Seat, role: Role, nbytes: float) -> Iterator[Transfer]:
        sources, targets = holder.cores(self.machine), taker.cores(self.machine)
        for part, cores, share in pieces(holder.model.split, taker.model.split, role):
            if others := tuple([core for core in targets[cores] if core != sources[part]]):
                yield self.transfer(nbytes * share, (sources[part], others))


def lay(transfer: Transfer, busy: list[float]) -> Routed:
    cycles, routes = transfer
    prices = [sum([(busy[link] + cycles) ** _CROWDING for link in links]) for links in routes]
    links = routes[prices.index(min(prices))]
    for link in links:
        busy[link] += cycles
    return Routed(cycles, links)


def lift(routed: Iterable[Routed], busy: list[float]) -> None:
    for cycles, links in routed:
        for link in links:
            busy[link] -= cycles


def spread(transfers: Sequence[Transfer], busy: list[float]) -> list[Routed]:
    """Largest first, each takes the route that crowds the links least, and then all choose once more."""
    chosen = [Routed(0, ())] * len(transfers)
    for index in sorted(range(len(transfers)), key=lambda index: -transfers[index].cycles) * 2:
        lift([chosen[index]], busy)
        chosen[index] = lay(transfers[index], busy)
    return chosen

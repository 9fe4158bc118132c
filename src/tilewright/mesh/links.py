"""Transfers between rectangles of cores, and the links that they keep busy."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.device.noc import READER_NOC, WRITER_NOC, topology
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.mesh.operators import Pair, Role
from tilewright.mesh.placer import Seat
from tilewright.ops.tensor import ceil_div

Line: TypeAlias = tuple[Coordinate, ...]
Route: TypeAlias = NDArray[np.int64]  # the numbers of links
LinkLoads: TypeAlias = NDArray[np.float64]  # cycles, by the number of a link


class Delivery(NamedTuple):
    """A `share` of a tensor lies in one `part` of its source, and goes to a run of the consumer's `cores`."""

    part: int
    cores: slice
    share: float


class Spread(NamedTuple):
    """A queue's `grid` of parts, and the `banks` that each of them lies in."""

    grid: Pair
    banks: Sequence[tuple[int, ...]]

    @staticmethod
    def even(machine: Tensix) -> "Spread":
        return Spread((1, 1), [tuple(range(len(machine.dram.banks)))])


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
    """Each method gives the cycles for which one byte of a tensor keeps every link busy."""

    def __init__(self, machine: Tensix) -> None:
        self.machine, self.topology = machine, topology(machine)
        self._read, self._with_banks = cache(self._links_of_read), cache(self._links_with_banks)

    def idle(self) -> LinkLoads:
        return np.zeros(len(self.topology.link_names))

    def _summed(self, routes: Sequence[Route], shares: Sequence[float]) -> LinkLoads:
        weights = np.repeat(shares, list(map(len, routes)))
        return np.bincount(np.concatenate(routes), weights, len(self.topology.link_names)).astype(float)

    def _links_of_read(self, source: Coordinate, line: Line) -> Route:
        """The first of a line of cores reads, and multicasts to any others."""
        onward = self.topology.tree(READER_NOC, line[0], line[1:]).links if line[1:] else ()
        return np.array(self.topology.path(READER_NOC, source, line[0]).links + onward)

    def _links_with_banks(self, banks: tuple[int, ...], line: Line, is_write: bool) -> Route:
        ports = [self.machine.dram.banks[bank].ports for bank in banks]
        if is_write:
            return np.concatenate([self.topology.path(WRITER_NOC, line[0], each[WRITER_NOC]).links for each in ports])
        return np.concatenate([self._read(each[READER_NOC], line) for each in ports])

    def between(self, holder: Seat, taker: Seat, role: Role) -> LinkLoads:
        sources, targets = holder.cores(self.machine), tuple(taker.cores(self.machine))
        own = pieces(holder.model.split, taker.model.split, role)
        routes = [self._read(sources[part], targets[cores]) for part, cores, _ in own]
        return self._summed(routes, [each.share for each in own]) / self.machine.noc.bytes_per_cycle

    def queued(self, seat: Seat, role: Role, is_write: bool, spread: Spread | None = None) -> LinkLoads:
        """With no `spread`, the queue is taken to be interleaved. A transfer holds its links at its bank's rate."""
        machine, cores = self.machine, tuple(seat.cores(self.machine))
        grid, banks = spread or Spread.even(machine)
        own = pieces(grid, seat.model.split, role)
        routes = [self._with_banks(banks[part], cores[run], is_write) for part, run, _ in own]
        rate = min(machine.bank_bytes_per_cycle, machine.noc.bytes_per_cycle)
        return self._summed(routes, [each.share / len(banks[each.part]) for each in own]) / rate

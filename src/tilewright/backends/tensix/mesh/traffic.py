"""Routes: the NoC and the DRAM port for each transfer, and so the links and banks that an operator keeps busy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.backends.tensix.device.noc import topology
from tilewright.backends.tensix.mesh.epoch import HOST_BYTES_PER_CYCLE, Epoch, PlacedOp
from tilewright.backends.tensix.mesh.legaliser import Pair, passes
from tilewright.backends.tensix.mesh.mapping import MeshMapping
from tilewright.backends.tensix.mesh.operators import Read, Role
from tilewright.backends.tensix.mesh.queues import Queue
from tilewright.hardware.tensix import Coordinate
from tilewright.tiling.tensor import ceil_div

Load = dict[str, float]  # cycles, by the name of a link or bank
_CROWDING = 4  # the power of a link's load that a route pays


def _overlaps(parts: int, others: int) -> Iterator[tuple[int, int, float]]:
    """Where two even divisions of one length meet, and for what share of it."""
    for part in range(parts):
        for other in range(part * others // parts, ceil_div((part + 1) * others, parts)):
            shared = min((part + 1) * others, (other + 1) * parts) - max(part * others, other * parts)
            yield part, other, shared / (parts * others)


def _pieces(source: Pair, op: PlacedOp, role: Role) -> Iterator[tuple[int, tuple[Coordinate, ...], float]]:
    """Which part of a divided tensor goes to which cores. A matmul's operands are multicast along its grid."""
    rows, columns = op.model.split
    for from_row, row, height in _overlaps(source[0], 1 if role == "right" else rows):
        for from_column, column, width in _overlaps(source[1], 1 if role == "left" else columns):
            first = row * columns + column
            targets = {"left": slice(first, first + columns), "right": slice(first, None, columns)}
            cores = op.cores[targets.get(role, slice(first, first + 1))]
            yield from_row * source[1] + from_column, tuple(cores), height * width


class Traffic(NamedTuple):
    """Of one operator: `steady` for each input, and `preload` once in the epoch."""

    steady: Load
    preload: Load


class _Transfer(NamedTuple):
    """It adds `cycles` to the `load` of each link on one of the `routes`."""

    cycles: float
    routes: Sequence[Sequence[int]]
    load: Load


class _Router:
    def __init__(self, mapping: MeshMapping, epoch: Epoch) -> None:
        self._mapping, self._epoch, self._machine = mapping, epoch, mapping.machine
        self._topology = topology(mapping.machine)
        self._steady: list[_Transfer] = []
        self._preload: list[_Transfer] = []

    def route(self) -> list[Traffic]:
        traffic = [self._traffic_of(op) for op in self._epoch.ops]
        for transfers in (self._steady, self._preload):
            for transfer, links in _spread(transfers):
                for link in links:
                    transfer.load[self._topology.link_names[link]] += transfer.cycles
        return traffic

    def _traffic_of(self, op: PlacedOp) -> Traffic:
        steady, preload = traffic = Traffic(defaultdict(float), defaultdict(float))
        placed = {other.operator: other for other in self._epoch.ops}
        for edge in op.edges:
            if not edge.is_spilled:
                self._steady += self._passed_on(steady, placed[edge.producer], op, edge.read)
        for read in op.queued_reads:
            queue = self._mapping.queues[read.tensor]
            if not op.model.is_preloaded(read):
                nbytes = read.nbytes * passes(op.operator, read, op.model.t)
                self._steady += self._accesses(steady, op, queue, read.role, nbytes)
            elif op.model.weights == "shared" and read.role == "right":
                self._preload += self._accesses(preload, op, queue, "side", read.nbytes)
                self._steady += self._passed_on(steady, op, op, read)
            else:
                self._preload += self._accesses(preload, op, queue, read.role, read.nbytes)
        if (out := op.operator.out) in self._epoch.stores:
            self._steady += self._accesses(steady, op, self._mapping.queues[out], "side", out.nbytes, is_write=True)
        return traffic

    def _transfer(self, load: Load, nbytes: float, *ends: tuple[Coordinate, tuple[Coordinate, ...]]) -> _Transfer:
        """From a source to its targets, for any one of the `ends`, on either NoC."""
        routes = [self._topology.tree(noc, source, targets).links for source, targets in ends for noc in (0, 1)]
        return _Transfer(nbytes / self._machine.noc.bytes_per_cycle, routes, load)

    def _passed_on(self, load: Load, holder: PlacedOp, op: PlacedOp, read: Read) -> Iterator[_Transfer]:
        nbytes = read.nbytes * passes(op.operator, read, op.model.t)
        for part, cores, share in _pieces(holder.model.split, op, read.role):
            if others := tuple(core for core in cores if core != holder.cores[part]):
                yield self._transfer(load, nbytes * share, (holder.cores[part], others))

    def _accesses(
        self, load: Load, op: PlacedOp, queue: Queue, role: Role, nbytes: float, is_write: bool = False
    ) -> Iterator[_Transfer]:
        """Banks and the host leave no choice, so their load is added at once."""
        if queue.is_on_host:
            load["the link to the host"] += nbytes / HOST_BYTES_PER_CYCLE
            return
        for buffer, cores, share in _pieces(queue.blocking.grid, op, role):
            bank = queue.places[buffer].bank
            load[f"bank {bank}"] += nbytes * share / self._machine.bank_bytes_per_cycle
            ends = ((cores[0], (port,)) if is_write else (port, cores) for port in self._machine.dram.ports(bank))
            yield self._transfer(load, nbytes * share, *ends)


def _spread(transfers: Sequence[_Transfer]) -> Iterator[tuple[_Transfer, Sequence[int]]]:
    """Largest first, each takes the route that crowds the links least, and then all choose once more."""
    ordered = sorted(transfers, key=lambda transfer: -transfer.cycles)
    busy, chosen = defaultdict[int, float](float), list[Sequence[int]]([()] * len(ordered))
    for index, (cycles, routes, _) in [*enumerate(ordered)] * 2:
        for link in chosen[index]:
            busy[link] -= cycles
        prices = [sum([(busy[link] + cycles) ** _CROWDING for link in links]) for links in routes]
        chosen[index] = routes[prices.index(min(prices))]
        for link in chosen[index]:
            busy[link] += cycles
    return zip(ordered, chosen, strict=True)


def route(mapping: MeshMapping, epoch: Epoch) -> list[Traffic]:
    return _Router(mapping, epoch).route()

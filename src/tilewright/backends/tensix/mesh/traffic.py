"""The links and banks that an operator keeps busy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilewright.backends.tensix.device.noc import topology
from tilewright.backends.tensix.mesh.epoch import HOST_BYTES_PER_CYCLE, Epoch, PlacedOp
from tilewright.backends.tensix.mesh.legaliser import Pair, passes
from tilewright.backends.tensix.mesh.mapping import MeshMapping
from tilewright.backends.tensix.mesh.operators import Read, Role
from tilewright.backends.tensix.mesh.queues import Queue, nearest_port
from tilewright.hardware.tensix import Coordinate

Load = dict[str, float]  # cycles, by the name of a link or bank


def _overlaps(parts: int, others: int) -> Iterator[tuple[int, int, float]]:
    """Where two even divisions of one length meet, and for what share of it."""
    for part in range(parts):
        for other in range(part * others // parts, -(-(part + 1) * others // parts)):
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


class Traffic:
    """Of one operator: `steady` for each input, and `preload` once in the epoch."""

    def __init__(self, mapping: MeshMapping, epoch: Epoch, op: PlacedOp) -> None:
        self._machine, self._op, self._topology = mapping.machine, op, topology(mapping.machine)
        self.steady: Load = defaultdict(float)
        self.preload: Load = defaultdict(float)
        placed = {other.operator: other for other in epoch.ops}
        for edge in op.edges:
            if not edge.is_spilled:
                self._pass_on(placed[edge.producer], edge.read)
        for read in op.queued_reads:
            queue = mapping.queues[read.tensor]
            if not op.model.is_preloaded(read):
                self._access(self.steady, queue, read.role, read.nbytes * passes(op.operator, read, op.model.t))
            elif op.model.weights == "shared" and read.role == "right":
                self._access(self.preload, queue, "side", read.nbytes)
                self._pass_on(op, read)
            else:
                self._access(self.preload, queue, read.role, read.nbytes)
        if (out := op.operator.out) in epoch.stores:
            self._access(self.steady, mapping.queues[out], "side", out.nbytes, is_write=True)

    def _send(self, load: Load, source: Coordinate, targets: Sequence[Coordinate], nbytes: float) -> None:
        """On the NoC that needs fewer links for it."""
        if others := tuple(core for core in targets if core != source):
            for link in min((self._topology.tree(noc, source, others).links for noc in (0, 1)), key=len):
                load[self._topology.link_names[link]] += nbytes / self._machine.noc.bytes_per_cycle

    def _pass_on(self, holder: PlacedOp, read: Read) -> None:
        nbytes = read.nbytes * passes(self._op.operator, read, self._op.model.t)
        for part, cores, share in _pieces(holder.model.split, self._op, read.role):
            self._send(self.steady, holder.cores[part], cores, nbytes * share)

    def _access(self, load: Load, queue: Queue, role: Role, nbytes: float, is_write: bool = False) -> None:
        if queue.is_on_host:
            load["the link to the host"] += nbytes / HOST_BYTES_PER_CYCLE
            return
        for buffer, cores, share in _pieces(queue.blocking.grid, self._op, role):
            bank = queue.places[buffer].bank
            _, port = nearest_port(self._machine, bank, cores[0])
            load[f"bank {bank}"] += nbytes * share / self._machine.bank_bytes_per_cycle
            source, targets = (cores[0], (port,)) if is_write else (port, cores)
            self._send(load, source, targets, nbytes * share)

"""The links and banks that each operator of an epoch keeps busy."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.backends.tensix.mesh.epoch import Epoch, PlacedOp
from tilewright.backends.tensix.mesh.links import Router, Transfer, pieces, spread
from tilewright.backends.tensix.mesh.mapping import MeshMapping
from tilewright.backends.tensix.mesh.operators import Role, Tensor

Load = dict[str, float]  # cycles, by the name of a link or bank


class Traffic(NamedTuple):
    """Of one operator: `steady` for each input, and `preload` once in the epoch."""

    steady: Load
    preload: Load


class _Access(NamedTuple):
    tensor: Tensor
    role: Role
    nbytes: float
    is_preload: bool = False
    is_write: bool = False


def _accesses(op: PlacedOp, epoch: Epoch) -> Iterator[_Access]:
    storage, out = op.model.storage, op.operator.out
    for read in op.queued_reads:
        if storage.preloads(read):
            yield _Access(read.tensor, "side" if storage.shares(read) else read.role, read.nbytes, is_preload=True)
        else:
            yield _Access(read.tensor, read.role, op.arriving(read))
    if out in epoch.stores:
        yield _Access(out, "side", out.nbytes, is_write=True)


def _through_queue(
    mapping: MeshMapping, router: Router, op: PlacedOp, access: _Access, load: Load
) -> Iterator[Transfer]:
    """Banks and the host leave no choice of route, so their load is added at once."""
    machine, queue = mapping.machine, mapping.queues[access.tensor]
    if queue.is_on_host:
        load["the link to the host"] += access.nbytes / machine.mesh.host_bytes_per_cycle
        return
    for part, run, share in pieces(queue.form.grid, op.model.split, access.role):
        cores, banks = tuple(op.cores[run]), queue.banks_of(part)
        nbytes = access.nbytes * share / len(banks)
        for bank in banks:
            load[f"bank {bank}"] += nbytes / machine.bank_bytes_per_cycle
            ends = ((cores[0], (port,)) if access.is_write else (port, cores) for port in machine.dram.ports(bank))
            yield router.transfer(nbytes, *ends)


def route(mapping: MeshMapping, epoch: Epoch) -> list[Traffic]:
    router, seats = Router(mapping.machine), {op.operator: op.seat for op in epoch.ops}
    traffic = [Traffic(defaultdict(float), defaultdict(float)) for _ in epoch.ops]
    phases: tuple[list[tuple[Transfer, Load]], ...] = ([], [])  # in the order of a Traffic
    for op, loads in zip(epoch.ops, traffic, strict=True):
        for holder, read in op.feeds:
            transfers = router.between(seats[holder], op.seat, read.role, op.arriving(read))
            phases[0].extend((transfer, loads.steady) for transfer in transfers)
        for access in _accesses(op, epoch):
            load = loads[access.is_preload]
            phases[access.is_preload].extend((each, load) for each in _through_queue(mapping, router, op, access, load))
    for phase in phases:
        routed = spread([transfer for transfer, _ in phase], router.idle())
        for (cycles, links), (_, load) in zip(routed, phase, strict=True):
            for link in links:
                load[router.topology.link_names[link]] += cycles
    return traffic

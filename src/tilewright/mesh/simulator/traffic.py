"""The links and banks that each operator of an epoch keeps busy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.mesh.epoch import Access, Epoch, PlacedOp
from tilewright.mesh.links import Router, Transfer, pieces, spread
from tilewright.mesh.mapping import MeshMapping

Load = dict[str, float]  # cycles, by the name of a link or bank


class Traffic(NamedTuple):
    """Of one operator: `steady` for each input, and `preload` once in the epoch."""

    steady: Load
    preload: Load


def _through_queue(
    mapping: MeshMapping, router: Router, op: PlacedOp, access: Access, load: Load
) -> Iterator[Transfer]:
    """Banks and the host leave no choice of route, so their load is added at once."""
    machine, queue = mapping.machine, mapping.queues[access.tensor]
    if queue.is_on_host:
        load["the link to the host"] += access.nbytes / machine.mesh.host_bytes_per_cycle
        return
    for part, run, share in pieces(queue.form.grid, op.model.split, "side" if access.is_shared else access.role):
        cores, banks = tuple(op.cores[run]), queue.banks_of(part)
        nbytes = access.nbytes * share / len(banks)
        for bank in banks:
            load[f"bank {bank}"] += nbytes / machine.bank_bytes_per_cycle
            ends = ((cores[0], (port,)) if access.is_write else (port, cores) for port in machine.dram.ports(bank))
            yield router.transfer(nbytes, *ends)


def _charge(router: Router, transfers: Sequence[tuple[Transfer, Load]]) -> None:
    """Routes transfers that run at the same time, and adds each one's links to its load."""
    routed = spread([transfer for transfer, _ in transfers], router.idle())
    for (cycles, links), (_, load) in zip(routed, transfers, strict=True):
        for link in links:
            load[router.topology.link_names[link]] += cycles


def route(mapping: MeshMapping, epoch: Epoch) -> list[Traffic]:
    router, seats = Router(mapping.machine), {op.operator: op.seat for op in epoch.ops}
    traffic = [Traffic(defaultdict(float), defaultdict(float)) for _ in epoch.ops]
    steady, preload = list[tuple[Transfer, Load]](), list[tuple[Transfer, Load]]()
    for op, own in zip(epoch.ops, traffic, strict=True):
        for holder, read in op.feeds:
            transfers = router.between(seats[holder], op.seat, read.role, op.arriving(read))
            steady += [(transfer, own.steady) for transfer in transfers]
        for access in op.accesses(epoch.stores):
            phase, load = (preload, own.preload) if access.is_preload else (steady, own.steady)
            phase += [(transfer, load) for transfer in _through_queue(mapping, router, op, access, load)]
    _charge(router, steady)
    _charge(router, preload)
    return traffic

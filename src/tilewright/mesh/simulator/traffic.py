"""The links and banks that each operator of an epoch keeps busy."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.backends.tensix.group.team import READER_NOC, WRITER_NOC
from tilewright.mesh.epoch import Access, Epoch, PlacedOp
from tilewright.mesh.links import Router, Transfer, pieces
from tilewright.mesh.mapping import MeshMapping

Load = dict[str, float]  # cycles, by the name of a link or bank


class Traffic(NamedTuple):
    """Of one operator: `steady` for each input, and `preload` once in the epoch."""

    steady: Load
    preload: Load


def _through_queue(
    mapping: MeshMapping, router: Router, op: PlacedOp, access: Access, load: Load
) -> Iterator[Transfer]:
    """It adds the load of the banks. A transfer holds its links at its bank's rate."""
    machine, queue = mapping.machine, mapping.queues[access.tensor]
    grid = (1, 1) if queue.is_on_host else queue.form.grid  # what the host gives or takes is staged over all the banks
    for part, run, share in pieces(grid, op.model.split, "side" if access.is_shared else access.role):
        cores, banks = op.cores[run], range(len(machine.dram.banks)) if queue.is_on_host else queue.banks_of(part)
        cycles = access.nbytes * share / len(banks) / min(machine.bank_bytes_per_cycle, machine.noc.bytes_per_cycle)
        for bank in banks:
            load[f"bank {bank}"] += access.nbytes * share / len(banks) / machine.bank_bytes_per_cycle
            ports = machine.dram.banks[bank].ports
            if access.is_write:
                yield router.write(cycles, cores[0], ports[WRITER_NOC])
            else:
                yield router.read(cycles, ports[READER_NOC], cores)


def _traffic(mapping: MeshMapping, router: Router, epoch: Epoch, op: PlacedOp) -> Traffic:
    own = Traffic(defaultdict(float), defaultdict(float))
    flows = [
        (own.steady, router.between(epoch.placed[holder].seat, op.seat, read.role, op.arriving(read)))
        for holder, read in op.feeds
    ]
    for access in op.accesses(epoch.stores):
        load = own.preload if access.is_preload else own.steady
        flows.append((load, _through_queue(mapping, router, op, access, load)))
    for load, transfers in flows:
        for cycles, links in transfers:
            for link in links:
                load[router.topology.link_names[link]] += cycles
    return own


def route(mapping: MeshMapping, epoch: Epoch) -> list[Traffic]:
    router = Router(mapping.machine)
    traffic = [_traffic(mapping, router, epoch, op) for op in epoch.ops]
    first_users = {
        access.tensor: own
        for op, own in zip(epoch.ops[::-1], traffic[::-1], strict=True)
        for access in op.accesses(epoch.stores)
    }
    for tensor, own in first_users.items():
        if tensor.is_on_host(mapping.machine):
            own.steady["the link to the host"] += tensor.nbytes / mapping.machine.mesh.host_bytes_per_cycle
    return traffic

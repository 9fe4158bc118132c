"""The links and banks that each operator of an epoch keeps busy."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tilewright.mesh.epoch import Epoch, PlacedOp
from tilewright.mesh.links import LinkLoads, Router, Spread
from tilewright.mesh.mapping import MeshMapping

Load = dict[str, float]  # cycles, by the name of a link or bank


class Traffic(NamedTuple):
    """Of one operator: `steady` for each input, and `preload` once in the epoch."""

    steady: Load
    preload: Load


def _add_links(load: Load, router: Router, cycles: LinkLoads) -> None:
    for link in np.flatnonzero(cycles):
        load[router.topology.link_names[link]] += float(cycles[link])


def _traffic(mapping: MeshMapping, router: Router, epoch: Epoch, op: PlacedOp) -> Traffic:
    """What the host gives or takes is staged over all the banks."""
    machine, own = mapping.machine, Traffic(defaultdict(float), defaultdict(float))
    for holder, read in op.feeds:
        _add_links(
            own.steady, router, op.arriving(read) * router.between(epoch.placed[holder].seat, op.seat, read.role)
        )
    for access in op.accesses(epoch.stores):
        load, queue = own.preload if access.is_preload else own.steady, mapping.queues[access.tensor]
        spread = Spread.even(machine) if queue.is_on_host else queue.spread
        role = "side" if access.is_shared else access.role
        _add_links(load, router, access.nbytes * router.queued(op.seat, role, access.is_write, spread))
        for banks in spread.banks:
            for bank in banks:
                load[f"bank {bank}"] += access.nbytes / len(spread.banks) / len(banks) / machine.bank_bytes_per_cycle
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

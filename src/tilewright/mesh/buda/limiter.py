"""TT-BUDA's limiter cycles: the kernel's, or those of one core's slowest transfer at a flat rate."""

from collections.abc import Iterable, Mapping
from math import ceil
from typing import NamedTuple

from tilewright.hardware.tensix import Tensix
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import MeshTensor, Operator

_PORTS_FOR_A_CORE = 1.5
_LEAST_SHARERS = 2


class Rates(NamedTuple):
    """Bytes a cycle at one core. Weights that are `resident` come once in a microbatch."""

    reads: tuple[float, ...]
    output: float
    resident: float
    shared: float


def _dram_rate(machine: Tensix, cores: int) -> float:
    ports = sum(map(len, machine.dram.channels))
    return machine.mesh.port_bytes_per_cycle / max(_LEAST_SHARERS, ceil(cores * _PORTS_FOR_A_CORE / ports))


def _comes_from_queue(tensor: MeshTensor, epoch: Mapping[Operator, OpModel]) -> bool:
    return not tensor.producer or (bool(epoch) and tensor.producer not in epoch)


def _goes_to_queue(tensor: MeshTensor, epoch: Mapping[Operator, OpModel]) -> bool:
    return tensor.is_output or (bool(epoch) and any(user not in epoch for user in tensor.consumers))


def rates_of(
    ops: Iterable[Operator], epoch: Mapping[Operator, OpModel], machine: Tensix, microbatch: int
) -> dict[Operator, Rates]:
    """DRAM and the host are shared among the cores of the `epoch` that use them.

    With no epoch yet, every operator is taken to be beside its neighbours.
    """
    host_cores = dram_cores = 0
    for op, model in epoch.items():
        queued = [r.tensor for r in op.reads if _comes_from_queue(r.tensor, epoch) and not model.storage.preloads(r)]
        if _goes_to_queue(op.out, epoch):
            queued.append(op.out)
        if any(tensor.is_on_host(machine) for tensor in queued):
            host_cores += model.cores
        if not all(tensor.is_on_host(machine) for tensor in queued):
            dram_cores += model.cores
    host = machine.mesh.host_bytes_per_cycle / max(1, host_cores)
    dram, alone = _dram_rate(machine, dram_cores), _dram_rate(machine, 0)

    def rate(tensor: MeshTensor, is_queued: bool) -> float:
        if not is_queued:
            return machine.mesh.core_bytes_per_cycle
        return host if tensor.is_on_host(machine) else dram

    def rates(op: Operator) -> Rates:
        reads = tuple(rate(read.tensor, _comes_from_queue(read.tensor, epoch)) for read in op.reads)
        return Rates(reads, rate(op.out, _goes_to_queue(op.out, epoch)), alone * microbatch, alone)

    return {op: rates(op) for op in ops}


def limiter_cycles(op: Operator, model: OpModel, rates: Rates) -> float:
    worst = max(model.kernel_cycles, op.out.nbytes / model.cores / rates.output)
    for read, intake, rate in zip(op.reads, model.intakes, rates.reads, strict=True):
        if model.storage.preloads(read):
            rate = rates.shared if model.storage.shares(read) else rates.resident
            worst = max(worst, read.nbytes / model.split[1] / rate)
        else:
            worst = max(worst, intake.core_bytes / rate)
    return worst

"""TT-BUDA's limiter cycles: the kernel's, or those of one core's slowest transfer at a flat rate."""

from collections.abc import Iterable, Mapping
from math import ceil
from typing import NamedTuple

from tilewright.backends.tensix.mesh.epoch import HOST_BYTES_PER_CYCLE, is_on_host
from tilewright.backends.tensix.mesh.legaliser import OpModel
from tilewright.backends.tensix.mesh.operators import Operator, Tensor
from tilewright.hardware.tensix import Tensix

_CORE_TO_CORE = 16  # bytes a cycle


class Rates(NamedTuple):
    """Bytes a cycle at one core. Weights that are `resident` come once in a microbatch."""

    reads: tuple[float, ...]
    output: float
    resident: float
    shared: float


def _dram_rate(machine: Tensix, cores: int) -> float:
    """Blackhole, which TT-BUDA does not know, takes Wormhole's."""
    peak, ports = (11, 8) if machine.architecture == "grayskull" else (20.4, 18)
    return peak / max(2, ceil(cores / (ports / 1.5)))


def _is_queued(tensor: Tensor, epoch: Mapping[Operator, OpModel], is_written: bool = False) -> bool:
    """With no epoch yet, every operator is taken to be beside its neighbours."""
    if is_written:
        return tensor.is_output or (bool(epoch) and any(user not in epoch for user in tensor.consumers))
    return not tensor.producer or (bool(epoch) and tensor.producer not in epoch)


def rates_of(
    ops: Iterable[Operator], epoch: Mapping[Operator, OpModel], machine: Tensix, microbatch: int
) -> dict[Operator, Rates]:
    """DRAM and the host are shared among the cores of the `epoch` that use them."""
    users = {True: 0, False: 0}
    for op, model in epoch.items():
        queued = [read.tensor for read in op.reads if _is_queued(read.tensor, epoch) and not model.is_preloaded(read)]
        queued += [op.out] * _is_queued(op.out, epoch, is_written=True)
        for on_host in {is_on_host(tensor, machine) for tensor in queued}:
            users[on_host] += model.cores
    host, dram, alone = (
        HOST_BYTES_PER_CYCLE / max(1, users[True]),
        _dram_rate(machine, users[False]),
        _dram_rate(machine, 0),
    )

    def rate(tensor: Tensor, is_written: bool = False) -> float:
        if not _is_queued(tensor, epoch, is_written):
            return _CORE_TO_CORE
        return host if is_on_host(tensor, machine) else dram

    return {
        op: Rates(tuple(rate(read.tensor) for read in op.reads), rate(op.out, True), alone * microbatch, alone)
        for op in ops
    }


def limiter_cycles(op: Operator, model: OpModel, rates: Rates) -> float:
    worst = max(model.kernel_cycles, op.out.nbytes / model.cores / rates.output)
    for read, nbytes, rate in zip(op.reads, model.operand_bytes, rates.reads, strict=True):
        if model.is_preloaded(read):
            is_shared = model.weights == "shared" and read.role == "right"
            worst = max(worst, read.nbytes / model.split[1] / (rates.shared if is_shared else rates.resident))
        else:
            worst = max(worst, nbytes / rate)
    return worst

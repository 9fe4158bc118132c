"""Kernels that run one after another, on one block of global memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.simulation import run_cores, timing_of
from tilewright.ops.tensor import Tensor, round_up
from tilewright.runtime.simulated import Timing
from tilewright.tile.memory import Bytes
from tilewright.tile.trace import Trace

_ALIGNMENT = 512


class Launch(NamedTuple):
    """`addresses` has a byte offset for each of the kernel's arguments. No fewer than `least_bytes` must move."""

    kernel: Assembled
    addresses: Sequence[int]
    scalars: Mapping[str, Any]
    least_bytes: int = 0


class Placed(NamedTuple):
    address: int
    tensor: Tensor

    def array(self, memory: Bytes) -> NDArray[Any]:
        dtype = self.tensor.dtype.numpy
        strides = [stride * dtype.itemsize for stride in self.tensor.strides]
        return np.ndarray(self.tensor.shape, dtype, memory, self.address, strides)


class Block:
    """Hands out addresses, in order."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> int:
        address, self.nbytes = self.nbytes, self.nbytes + round_up(max(nbytes, 1), _ALIGNMENT)
        return address

    def place(self, tensor: Tensor) -> Placed:
        return Placed(self.take(len(tensor.span)) - tensor.span.start, tensor)


def run_launch(launch: Launch, memory: Bytes | None, trace: Trace | None = None) -> Timing:
    """Without `memory` it only keeps time."""
    kernel, arrays = launch.kernel, None
    if memory is not None:
        pairs = zip(kernel.arguments, launch.addresses, strict=True)
        arrays = {each: Placed(address, each.as_tensor(launch.scalars)).array(memory) for each, address in pairs}
    cores = run_cores(kernel, arrays, trace, launch.scalars)
    return timing_of(kernel.machine, cores, trace, launch.least_bytes / kernel.machine.memory_bandwidth)


def run_launches(launches: Sequence[Launch], memory: Bytes | None, trace: Trace | None = None) -> Timing:
    """The trace is of the first."""
    timings = [run_launch(launch, memory, None if number else trace) for number, launch in enumerate(launches)]
    seconds, busy = sum(timing.seconds for timing in timings), dict[str, float]()
    for timing in timings:
        for pipe, share in timing.busy.items():
            busy[pipe] = busy.get(pipe, 0) + share * timing.seconds / seconds
    return Timing(seconds, busy, trace)

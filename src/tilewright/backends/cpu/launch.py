"""A launch is one job for the thread pool. A schedule is a few of them, run in order."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.backends.cpu import jit, pool
from tilewright.backends.cpu.arguments import packer
from tilewright.tiling.schedule import Kernel
from tilewright.tiling.tensor import Tensor, round_up

WORKSPACE = -1  # the slot of its address
LINE_BYTES = 64  # the workspace is used from its first whole cache line on
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05


class Operand(NamedTuple):
    """A tensor, `offset` bytes after the address in one of the kernel's slots."""

    tensor: Tensor
    slot: int
    offset: int = 0


class Launch(NamedTuple):
    """`limits` are the predicted seconds spent on each resource, and add up to the whole."""

    name: str
    step: str
    source: Callable[[], str]
    operands: Sequence[Operand]
    sizes: Sequence[int]
    tasks: int
    threads: int
    limits: Mapping[str, float]
    scalars: int = 0


def _kernel(launch: Launch) -> Kernel:
    tasks, threads, count = launch.tasks, launch.threads, launch.scalars
    task = jit.address_of("task", launch.source())
    block = packer([operand.tensor for operand in launch.operands], count, launch.sizes)
    quota = max(1, int(_SECONDS_BETWEEN_SIGNAL_CHECKS / (sum(launch.limits.values()) or 1) * tasks / threads))
    places = [operand[1:] for operand in launch.operands]
    if places == [(slot, 0) for slot in range(len(places))]:
        return lambda addresses, scalars, _: pool.run(
            task, block(*addresses[: len(places)], *scalars[:count]), tasks, threads, quota
        )

    def run(addresses: tuple[int, ...], scalars: tuple[float, ...], _: int) -> None:
        moved = [addresses[slot] + offset for slot, offset in places]
        pool.run(task, block(*moved, *scalars[:count]), tasks, threads, quota)

    return run


def kernel(launches: Sequence[Launch], tensors: int) -> Kernel:
    """It takes the addresses of that many `tensors`, and then that of the workspace if any launch uses it."""
    kernels = [_kernel(launch) for launch in launches]
    if len(kernels) == 1:  # the workspace only carries data from one launch to another
        return kernels[0]

    def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> None:
        addresses = (*addresses, round_up(addresses[tensors], LINE_BYTES))
        for each in kernels:
            each(addresses, scalars, stream)

    return run

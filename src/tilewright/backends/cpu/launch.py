"""A launch is one job for the thread pool. A schedule is a few of them, run in order."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.backends.cpu import jit, pool
from tilewright.backends.cpu.arguments import TASK_SYMBOL, packer
from tilewright.ops.tensor import Tensor, round_up
from tilewright.planning.schedule import Kernel

WORKSPACE = -1  # the slot of its address
LINE_BYTES = 64  # the workspace is used from its first whole cache line on
_SECONDS_A_CLAIM = 5e-6  # threads that claimed less at a time would mostly fight over the counter
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05


class JobOperand(NamedTuple):
    """A tensor, `offset` bytes after the address in one of the kernel's slots."""

    tensor: Tensor
    slot: int
    offset: int = 0


class Job(NamedTuple):
    """`limits` are the predicted seconds spent on each resource, and add up to the whole."""

    name: str
    step: str
    source: Callable[[], str]
    operands: Sequence[JobOperand]
    sizes: Sequence[int]
    tasks: int
    threads: int
    limits: Mapping[str, float]
    scalars: int = 0


def _kernel(launch: Job) -> Kernel:
    task_seconds = sum(launch.limits.values()) * launch.threads / max(launch.tasks, 1) or 1
    grain, quota = (max(1, int(span / task_seconds)) for span in (_SECONDS_A_CLAIM, _SECONDS_BETWEEN_SIGNAL_CHECKS))
    task = jit.address_of(TASK_SYMBOL, launch.source())
    run = pool.runner(pool.Terms(task, launch.tasks, launch.threads, grain, quota))
    block, count = packer([operand.tensor for operand in launch.operands], launch.scalars, launch.sizes), launch.scalars
    places = [operand[1:] for operand in launch.operands]
    if places == [(slot, 0) for slot in range(len(places))]:
        return lambda addresses, scalars, _: run(block(*addresses[: len(places)], *scalars[:count]))
    return lambda addresses, scalars, _: run(block(*[addresses[slot] + at for slot, at in places], *scalars[:count]))


def kernel(launches: Sequence[Job], tensors: int) -> Kernel:
    """It takes the addresses of that many `tensors`, and then that of the workspace if any launch uses it."""
    kernels = [_kernel(launch) for launch in launches]
    if len(kernels) == 1:  # the workspace only carries data from one launch to another
        return kernels[0]

    def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> None:
        addresses = (*addresses, round_up(addresses[tensors], LINE_BYTES))
        for each in kernels:
            each(addresses, scalars, stream)

    return run

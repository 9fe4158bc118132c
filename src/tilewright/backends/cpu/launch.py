"""A launch is one job for the thread pool. A schedule is a few of them, run in order."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.backends.cpu.arguments import words
from tilewright.backends.cpu.linking import LINE_BYTES as LINE_BYTES
from tilewright.backends.cpu.linking import link
from tilewright.ops.tensor import Tensor
from tilewright.planning.schedule import Command, Kernel

WORKSPACE = -1  # the slot of its address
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


def _command(launch: Job, tensors: int) -> Command:
    task_seconds = sum(launch.limits.values()) * launch.threads / max(launch.tasks, 1) or 1
    grain, quota = (max(1, int(span / task_seconds)) for span in (_SECONDS_A_CLAIM, _SECONDS_BETWEEN_SIGNAL_CHECKS))
    operands, slots, offsets = zip(*launch.operands, strict=True)
    terms = launch.tasks, launch.threads, grain, quota
    return Command(launch.source(), (tensors, slots, launch.scalars), (terms, offsets, words(operands, launch.sizes)))


def commands(launches: Sequence[Job], tensors: int) -> list[Command]:
    """They take the addresses of that many `tensors`, and then that of the workspace if any launch uses it."""
    return [_command(launch, tensors) for launch in launches]


def kernel(launches: Sequence[Job], tensors: int) -> Kernel:
    listed = commands(launches, tensors)
    return link(listed, 0)([command.numbers for command in listed])

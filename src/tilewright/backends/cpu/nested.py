"""A matmul's kernel, called by another task on a corner of the product that is known only at run time."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.backends.cpu import jit
from tilewright.backends.cpu.arguments import TASK_SYMBOL, words
from tilewright.backends.cpu.blocked.schedule import BlockedSchedule
from tilewright.backends.cpu.integer.words import Words
from tilewright.backends.cpu.ir import I64, VOID, Function, Value
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.schedule import OVERHEAD, AnyChoices, AnyOp, JobSchedule
from tilewright.dtypes import BYTES, DType
from tilewright.hardware.machine import Cpu
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.tensor import Tensor

_MC = 4  # among the sizes of every matmul's kernel, with nc after it


def bytes_between_columns(b: Tensor, columns: int, machine: Cpu) -> int:
    """From one run of so many of an (n, k) operand's rows to the next. They fill whole panels."""
    if b.coding:
        return b.coding.nbytes(columns, b.shape[-1])
    if b.panel and b.dtype in BYTES:
        return columns * Words.on(machine).panel_rows(b.shape[-1]) * DType.i32.itemsize
    return columns * (b.shape[-1] if b.panel else b.strides[-2]) * b.dtype.itemsize


def block_of(listed: Sequence[Value]) -> Value:
    """A task's arguments, on its caller's stack."""
    block = listed[0].function.stack(I64, len(listed))
    for index, word in enumerate(listed):
        (Pointer(block, DType.i64) + index).store(word)
    return block


class Callee(NamedTuple):
    """What the caller's code depends on. Positions count the words after the addresses and the scalars."""

    source: str
    slots: tuple[int, ...]
    length: int
    blocks_at: int
    rows_at: int
    is_swapped: bool

    def call(
        self,
        name: str,
        addresses: Sequence[Value],
        scalars: Sequence[Value],
        given: Sequence[Value],
        shape: tuple[Value, Value],
        scratch: Value,
    ) -> None:
        """Runs all its tasks on a product of that `shape`. `given` starts with the words that it was planned with."""
        f, (m, n) = scratch.function, shape[::-1] if self.is_swapped else shape
        own = list(given[: self.length])
        own[self.rows_at : self.rows_at + 2] = m, n
        listed = [*(addresses[slot] for slot in self.slots), *(each.convert("bitcast", I64) for each in scalars), *own]
        block = block_of(listed)
        with f.loop(0, m.blocks_of(own[self.blocks_at]) * n.blocks_of(own[self.blocks_at + 1])) as task:
            f.call_named(name, VOID, block, task, scratch)


@dataclass(frozen=True)
class Nested:
    """`schedule` is for one thread, one matrix and one launch."""

    schedule: JobSchedule[Any, Any]

    @property
    def step(self) -> str:
        return self.schedule.launches[0].step

    @property
    def limits(self) -> dict[str, float]:
        return {name: seconds for name, seconds in self.schedule.price.limits.items() if name != OVERHEAD}

    @property
    def words(self) -> tuple[int, ...]:
        (job,) = self.schedule.launches
        return words([operand.tensor for operand in job.operands], job.sizes)

    @property
    def callee(self) -> Callee:
        (job,), length = self.schedule.launches, len(self.words)
        first, slots = length - len(job.sizes), tuple(operand.slot for operand in job.operands)
        if isinstance(self.schedule.problem, GatedMatmul):
            return Callee(job.source(), slots, length, first + 2, first, False)
        rows_at = first + (not isinstance(self.schedule, BlockedSchedule))
        return Callee(job.source(), slots, length, first + _MC, rows_at, getattr(self.schedule, "swap", False))


@dataclass(frozen=True)
class NestingSchedule(JobSchedule[AnyOp, AnyChoices]):
    @property
    @abstractmethod
    def nested(self) -> Sequence[Nested]: ...

    @property
    def peak_flops(self) -> float:
        return self.nested[-1].schedule.peak_flops * self.machine.cores

    def check_host(self) -> None:
        for each in self.nested:
            each.schedule.check_host()


def with_callees(caller: Function, callees: Mapping[str, Callee]) -> str:
    return jit.joined(caller.source, TASK_SYMBOL, {name: callee.source for name, callee in callees.items()})

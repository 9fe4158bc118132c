"""An operator's buffers in L1. They lie at the same addresses on each of its cores."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from tilewright.hardware.tensix import Tensix
from tilewright.mesh.operators import MeshTensor, Operator, Read
from tilewright.ops.tensor import round_up

_RUNTIME_BYTES = 32 << 10  # for the semaphores, and the small buffers that every kernel has
Purpose: TypeAlias = Literal["input", "weights", "intermediate", "output", "fork-join"]


class Need(NamedTuple):
    """`operand` is an index into the operator's reads, or None for what it makes.

    `nbytes` are whole tiles, which keeps every buffer aligned for the NoC.
    """

    purpose: Purpose
    operand: int | None
    nbytes: int


class L1Buffer(NamedTuple):
    purpose: Purpose
    tensor: MeshTensor
    read: Read | None
    address: int
    nbytes: int


def heap_start(machine: Tensix) -> int:
    return round_up(max(machine.mesh.l1_reserved_bytes, machine.l1_first_address + _RUNTIME_BYTES), 64)


def usable_l1(machine: Tensix) -> int:
    return machine.l1_bytes - heap_start(machine)


def lay_out(op: Operator, needs: Iterable[Need], machine: Tensix) -> list[L1Buffer]:
    """One after another, as all of them live for the whole epoch."""
    buffers, address = [], heap_start(machine)
    for purpose, operand, nbytes in needs:
        read = None if operand is None else op.reads[operand]
        buffers.append(L1Buffer(purpose, read.tensor if read else op.out, read, address, nbytes))
        address += nbytes
    return buffers

"""A task's signature, and the block of 64-bit words through which it receives addresses, scalars and sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tilewright.backends.cpu.ir import F64, I64, POINTER, Function, Number, Type, Value, new_module
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.ops.coding import Coding
from tilewright.ops.tensor import Tensor

TASK_SYMBOL = "task"


@dataclass(frozen=True)
class Form:
    """What a kernel knows of a tensor when it is compiled: each stride is 0, 1, or None if it may vary."""

    dtype: DType
    strides: tuple[int | None, ...]
    panel: int = 0
    coding: Coding | None = None  # but for the length of its groups

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        """Only the last two strides shape the code."""
        *batch, rows, columns = (stride if stride in (0, 1) else None for stride in tensor.strides)
        if tensor.is_contiguous_along(-1):
            columns = 1
        rows = 1 if rows == 1 and columns != 1 else None
        coding = tensor.coding and replace(tensor.coding, group=1)
        return Form(tensor.dtype, (*[None] * len(batch), rows, columns), tensor.panel, coding)


def sizeless(tensor: Tensor) -> Tensor:
    """The same for all tensors whose strides are 0 and 1 along the same axes."""
    strides = tuple(int(stride) if stride in (0, 1) else 2 for stride in tensor.strides)
    return Tensor(tensor.dtype, (2,) * len(strides), strides)


@dataclass(frozen=True)
class StridedPointer:
    """A tensor inside a kernel."""

    base: Pointer
    strides: tuple[Number, ...]

    def at(self, *indices: Value) -> Pointer:
        pointer = self.base
        for index, stride in zip(indices, self.strides, strict=True):
            pointer += index * stride
        return pointer


def new_task(name: str) -> Function:
    """`void task(arguments, index, scratch)`, as the pool calls it, in a module of its own."""
    return Function(new_module(name), TASK_SYMBOL, [POINTER, I64, POINTER])


def words(tensors: Sequence[Tensor], sizes: Sequence[int]) -> tuple[int, ...]:
    """What follows the addresses and the scalars in the block."""
    return (*(stride for tensor in tensors for stride in tensor.strides), *sizes)


def unpack(
    block: Value, forms: Sequence[Form], scalars: int, sizes: int
) -> tuple[list[StridedPointer], list[Value], list[Value]]:
    """Reads, inside a kernel, the addresses, the scalars and the `words`."""
    function, position = block.function, 0

    def read(type_: Type) -> Value:
        nonlocal position
        position += 1
        return function.emit("load", function.emit("gep", block, [I64(position - 1)], source_etype=I64), typ=type_)

    bases = [Pointer(read(POINTER), form.dtype) for form in forms]
    scalar_values = [read(F64) for _ in range(scalars)]
    views = []
    for base, form in zip(bases, forms, strict=True):
        given = [read(I64) for _ in form.strides]
        views.append(
            StridedPointer(base, tuple(g if s is None else s for g, s in zip(given, form.strides, strict=True)))
        )
    return views, scalar_values, [read(I64) for _ in range(sizes)]

"""What the search, the runtime and the reports know of any operator."""

from collections.abc import Hashable
from typing import Protocol

from tilewright.ops.tensor import Tensor


class Op(Protocol):
    """What one kernel computes, down to strides and alignment. It is a hashable value, and `str` gives its title."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Inputs and outputs, in the order in which a kernel takes their addresses."""

    @property
    def output_slots(self) -> tuple[int, ...]:
        """Those of `tensors` that are written."""

    @property
    def scalars(self) -> int:
        """How many numbers a kernel takes at run time."""

    @property
    def flops(self) -> int: ...

    @property
    def least_bytes(self) -> int:
        """The traffic if each element moved once."""

    @property
    def pin_key(self) -> Hashable:
        """A plan may be pinned on any op of the same type and key."""


def outputs_of(op: Op) -> list[Tensor]:
    return [op.tensors[slot] for slot in op.output_slots]

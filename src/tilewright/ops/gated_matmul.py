"""Two products of one input, where the epilogue of the second reads the first, as in SwiGLU and GEGLU."""

from tilewright.hardware.machine import Record
from tilewright.ops.contraction import FIRST_SIDE_SLOT, OUT_SLOT
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor


class GatedMatmul(Record, frozen=True):
    """Each is of one matrix. The result of `gate` is the last of the tensors of `up`, and is never stored."""

    gate: Matmul
    up: Matmul

    output_slots = (OUT_SLOT,)
    scalars = 0

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.up.tensors[:-1], self.gate.b, *self.gate.tensors[FIRST_SIDE_SLOT:])

    @property
    def flops(self) -> int:
        return self.gate.flops + self.up.flops

    @property
    def least_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    @property
    def pin_key(self) -> tuple[object, ...]:
        return self.up.pin_key

    def __str__(self) -> str:
        return f"gated {self.up}"

"""Two products of one input, where the epilogue of the second reads the first, as in SwiGLU and GEGLU."""

from msgspec.structs import replace

from tilewright.hardware.machine import Record
from tilewright.ops.contraction import FIRST_SIDE_SLOT, OUT_SLOT, Epilogue
from tilewright.ops.extended_matmul import ExtendedMatmul, scale_with_rows
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import ACC, apply, substitute, tensor


class GatedMatmul(Record, frozen=True):
    """The result of `gate` is the last of the tensors of `up`, and is never stored.

    Each is of one matrix, unless there are `offsets`. Those and `out_scale` are as in `ExtendedMatmul`.
    """

    gate: Matmul
    up: Matmul
    offsets: Tensor | None = None
    out_scale: Tensor | None = None

    scalars = 0

    def _extended(self, half: Matmul) -> ExtendedMatmul:
        return ExtendedMatmul(half, offsets=self.offsets, out_scale=self.out_scale)

    @property
    def extras(self) -> dict[str, Tensor]:
        return self._extended(self.up).extras

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.up.tensors[:-1], self.gate.b, *self.gate.tensors[FIRST_SIDE_SLOT:], *self.extras.values())

    @property
    def output_slots(self) -> tuple[int, ...]:
        return (OUT_SLOT, len(self.tensors) - 1) if self.out_scale else (OUT_SLOT,)

    @property
    def weight_slots(self) -> tuple[int, int]:
        """The gate's weights take the place of its result."""
        return 1, len(self.up.tensors) - 1

    @property
    def matmul(self) -> Matmul:
        """`up`, with both epilogues. The gate's sums are one of its tensors, which has no memory and so no strides."""
        *own, result = self.up.epilogue.tensors
        moved = {tensor(index): tensor(len(own) + 1 + index) for index in range(len(self.gate.epilogue.tensors))}
        gate = substitute(self.gate.epilogue.expr, moved | {ACC: tensor(len(own))})
        expr = substitute(self.up.epilogue.expr, {tensor(len(own)): apply(f"as_{result.dtype}", gate)})
        sides = (*own, replace(result, strides=(0, 0, 0, 0)), *self.gate.epilogue.tensors)
        return replace(self.up, epilogue=Epilogue(expr, sides))

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return self.up.extents

    def with_rows(self, m: int) -> "GatedMatmul":
        return GatedMatmul(
            self.gate.with_rows(m), self.up.with_rows(m), self.offsets, scale_with_rows(self.out_scale, m)
        )

    def one_expert(self, rows: int, columns: int) -> "GatedMatmul":
        gate, up = (self._extended(half).one_expert(rows, columns).matmul for half in (self.gate, self.up))
        return GatedMatmul(gate, up)

    @property
    def flops(self) -> int:
        return 2 * self._extended(self.up).flops

    @property
    def least_bytes(self) -> int:
        return sum(each.distinct_bytes for each in self.tensors)

    @property
    def pin_key(self) -> tuple[object, ...]:
        return self.up.pin_key

    def __str__(self) -> str:
        return f"gated {self._extended(self.up)}"

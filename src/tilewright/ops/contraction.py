"""What matmul and convolution share: two operands, an accumulator, and its epilogue."""

from __future__ import annotations

from math import prod

from tilewright.dtypes import DType, promote
from tilewright.errors import InputError, unknown
from tilewright.hardware.machine import Record
from tilewright.ops.tensor import Tensor
from tilewright.scalar import expr
from tilewright.scalar.activations import ACTIVATIONS
from tilewright.scalar.expr import ACC, Expr

OUT_SLOT, FIRST_SIDE_SLOT = 2, 3  # among a contraction's tensors
EXACT_SUM = expr.apply("as_i32", ACC)  # of a product of bytes. Alone, ACC is a real


class Epilogue(Record, frozen=True, omit_defaults=True):
    """What becomes of each accumulator before it is stored. `tensors` are broadcast to the output's shape."""

    expr: Expr = ACC
    tensors: tuple[Tensor, ...] = ()
    scalars: int = 0

    @staticmethod
    def standard(
        sides: tuple[Tensor, ...] = (), activation: str | None = None, scaled: bool = False, factors: int = 0
    ) -> Epilogue:
        """activation(alpha · factors · sum + addends), where alpha is a run-time scalar if `scaled`.

        The last so many of the `sides` are the factors, and the others the addends.
        """
        result, addends = ACC, len(sides) - factors
        for index in range(addends, len(sides)):
            result *= expr.tensor(index)
        if scaled:
            result *= expr.scalar(0)
        for index in range(addends):
            result += expr.tensor(index)
        if activation is not None:
            if activation not in ACTIVATIONS:
                raise unknown("activation", activation, ACTIVATIONS)
            result = ACTIVATIONS[activation](result)
        return Epilogue(result, sides, int(scaled))


class Contraction(Record, frozen=True, tag_field="kind", omit_defaults=True):
    """Sums of products of `a` and `b`. Each kind is `batch` products of an m × k and an n × k matrix."""

    a: Tensor
    b: Tensor
    out: Tensor
    epilogue: Epilogue = Epilogue()
    precision: str | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.a, self.b, self.out, *self.epilogue.tensors)

    @property
    def output_slots(self) -> tuple[int, ...]:
        return (OUT_SLOT,)

    @property
    def scalars(self) -> int:
        return self.epilogue.scalars

    @property
    def pin_key(self) -> tuple[object, ...]:
        return self.extents[2:], self.dtype

    @property
    def dtype(self) -> DType:
        """The type in which the operands are multiplied."""
        return promote(self.a.dtype, self.b.dtype)

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """Batch, m, n and k."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return 2 * prod(self.extents)

    @property
    def least_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    def _check_shapes(self, b_shape: tuple[int, ...], out_shape: tuple[int, ...]) -> None:
        shapes = [tensor.shape for tensor in self.tensors]
        if shapes[1] != b_shape or any(shape != out_shape for shape in shapes[2:]):
            raise InputError(f"operands of shapes {shapes} do not fit each other")

    @property
    def types(self) -> str:
        return f"{self.a.dtype}×{self.b.coding.format if self.b.coding else self.b.dtype}→{self.out.dtype}"

"""One vector times constant matrices, with what comes before and after it: a layer of a model that decodes a token."""

from dataclasses import dataclass

from tilewright.ops.sweep import Sweep
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import Expr, tensor

DEEPEST = 1 << 15
DEEPEST_PROLOGUE = 1 << 14


@dataclass(frozen=True)
class VectorProduct:
    """out = epilogue(weights[0] · x, weights[1] · x, sides), where x = prologue(inputs), rounded like the weights.

    The `weights` are one or two (n, k) matrices that no kernel writes. `acc` at index i is the sum with matrix i.
    The prologue may reduce along k, as a norm does.
    """

    prologue: Expr
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    epilogue: Expr
    sides: tuple[Tensor, ...]
    out: Tensor

    scalars = 0

    @property
    def before(self) -> Sweep | None:
        """The prologue, unless the input is taken as it is."""
        x = Tensor.dense(self.weights[0].dtype, self.weights[0].shape[1:])
        return (
            None
            if (self.prologue, self.inputs) == (tensor(0), (x,))
            else Sweep.simplest(self.prologue, x, self.inputs, [0])
        )

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.sides, self.out, *self.weights)

    @property
    def output_slots(self) -> tuple[int, ...]:
        return (len(self.inputs) + len(self.sides),)

    @property
    def flops(self) -> int:
        return 2 * sum(matrix.size for matrix in self.weights)

    @property
    def least_bytes(self) -> int:
        return sum(each.distinct_bytes for each in (*self.inputs, *self.sides, self.out, *self.weights))

    @property
    def pin_key(self) -> tuple[object, ...]:
        return self.weights

    def __str__(self) -> str:
        (n, k), dtype = self.weights[0].shape, self.weights[0].dtype
        return f"{'gated ' if self.weights[1:] else ''}matmul 1x{n}x{k}, {dtype}×{dtype}→{self.out.dtype}"

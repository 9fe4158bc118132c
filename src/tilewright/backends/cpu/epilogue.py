"""From a vector of sums to the output."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.cpu import vector_math
from tilewright.backends.cpu.arguments import StridedPointer
from tilewright.backends.cpu.ir import Value
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.scalar.expr import Expr, interpret, nodes

_ONE_INSTRUCTION = {"add", "sub", "mul", "max", "min"}
_POLYNOMIAL = 16  # instructions, or thereabouts


def instructions(expr: Expr) -> int:
    """Roughly how many the expression takes for each vector."""
    return sum(1 if node.op in _ONE_INSTRUCTION else _POLYNOMIAL for node in nodes(expr) if node.args)


@dataclass(frozen=True)
class OutputWriter:
    """`views` are the output and then the epilogue's tensors. Vectors run along their last axis."""

    expr: Expr
    dtype: DType
    views: Sequence[StridedPointer]
    scalars: Sequence[Value]

    def row(self, *indices: Value) -> list[Pointer]:
        """Where each tensor has the element at `indices`."""
        return [view.at(*indices) for view in self.views]

    def moved(self, row: Sequence[Pointer], columns: Value) -> list[Pointer]:
        return [pointer + columns * view.strides[-1] for pointer, view in zip(row, self.views, strict=True)]

    def result(self, acc: Value, row: Sequence[Pointer], count: Value | None = None) -> Value:
        sides = zip(row[1:], self.views[1:], strict=True)
        inputs = {
            "acc": [acc],
            "tensor": [pointer.load(self.dtype, acc.lanes, count, view.strides[-1]) for pointer, view in sides],
            "scalar": [acc.like(scalar.convert("fptrunc", acc.element)) for scalar in self.scalars],
        }

        def leaf(node: Expr) -> Value:
            return acc.like(node.value) if node.op == "const" else inputs[node.op][node.index]

        return interpret(self.expr, vector_math.OPERATIONS, leaf)

    def store(self, acc: Value, row: Sequence[Pointer], count: Value | None = None) -> None:
        row[0].store(self.result(acc, row, count), count, self.views[0].strides[-1])

"""From a vector of sums to the output."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.cpu import vector_math
from tilewright.backends.cpu.arguments import StridedPointer
from tilewright.backends.cpu.ir import I64, Value
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.dtypes import FLOATS, DType
from tilewright.ops.contraction import EXACT_SUM
from tilewright.scalar.expr import ACC, NARROWINGS, Expr, fold, nodes, scalar, tensor

_ONE_INSTRUCTION = {"add", "sub", "mul", "max", "min", "round", "to_real", "to_int", *NARROWINGS}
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
        """`acc` is real, or the 32-bit sums of bytes."""
        f, lanes, real = acc.function, acc.lanes, STORAGE[self.dtype]
        known = {ACC: acc} if acc.is_float else {ACC: acc.convert("sitofp", real), EXACT_SUM: acc.convert("sext", I64)}
        for index, (pointer, view) in enumerate(zip(row[1:], self.views[1:], strict=True)):
            dtype = self.dtype if pointer.dtype in FLOATS else DType.i64
            known[tensor(index)] = pointer.load(dtype, lanes, count, view.strides[-1])
        known |= {scalar(index): each.convert("fptrunc", real).splat(lanes) for index, each in enumerate(self.scalars)}

        def visit(node: Expr, args: list[Value]) -> Value:
            if args:
                return vector_math.operate(node, args, real)
            return f.constant(node.index, I64, lanes) if node.op == "int" else f.constant(node.value, real, lanes)

        return fold(self.expr, visit, known)

    def store(self, acc: Value, row: Sequence[Pointer], count: Value | None = None) -> None:
        row[0].store(self.result(acc, row, count), count, self.views[0].strides[-1])

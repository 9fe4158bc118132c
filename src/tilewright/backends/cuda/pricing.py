"""What the cost models of the tensor-core kernels have in common."""

from functools import lru_cache
from math import gcd
from typing import Any

from tilewright.backends.cuda.operands import DEPTH, LINE_BYTES, ROWS, GemmOperand
from tilewright.ops.contraction import Contraction
from tilewright.scalar.expr import Expr, nodes

KIB, SHARED_BYTES_PER_CYCLE = 1024, 128
_ARITHMETIC, _FUNCTION_OPERATIONS = ("add", "sub", "mul", "max"), 8
GATHER_OPERATIONS = 24  # a load from global memory in the accumulator's scattered order


def longest(p: float, *times: Any) -> Any:
    """A maximum with a rounded corner: limits that are close to each other cost more than either."""
    return sum(time**p for time in times) ** (1 / p)


def hot_spot(demand: Any, costs: Any) -> Any:
    """A small b lies in few slices of L2, which must then serve every reading of it."""
    return costs.hot_per_kib * demand.b_readings * demand.b_kib / (1 + demand.b_kib / costs.hot_kib) ** 2


@lru_cache(64)
def operations(expr: Expr) -> int:
    return sum(1 if node.op in _ARITHMETIC else _FUNCTION_OPERATIONS for node in nodes(expr) if node.args)


@lru_cache(64)
def traffic(problem: Contraction) -> tuple[int, int]:
    """The bytes of the inputs and of the output."""
    return problem.least_bytes - problem.out.distinct_bytes, problem.out.distinct_bytes


def straddling(pitch_bytes: int) -> float:
    """The share of the rows that do not start on a line of L2, so that a piece of one lies across two."""
    return 1 - gcd(pitch_bytes, LINE_BYTES) / LINE_BYTES


def straddling_rows(operand: GemmOperand) -> float:
    return straddling(operand.tensor.strides[ROWS if operand.k_major else DEPTH] * operand.tensor.dtype.itemsize)

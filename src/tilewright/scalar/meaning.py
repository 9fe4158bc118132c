"""What each operation means, in NumPy. Back ends are tested against this."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.scalar.expr import Expr, interpret

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


def evaluate(
    expr: Expr, acc: NDArray[Any], tensors: Sequence[NDArray[Any]] = (), scalars: Sequence[float] = ()
) -> NDArray[Any]:
    def leaf(node: Expr) -> Any:
        if node.op in ("tensor", "scalar"):
            return (tensors if node.op == "tensor" else scalars)[node.index]
        return acc if node.op == "acc" else node.value

    return np.asarray(interpret(expr, OPERATIONS, leaf))

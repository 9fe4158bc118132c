"""What each operation means, in NumPy. Back ends are tested against this."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.scalar.expr import NARROWINGS, Expr, interpret
from tilewright.scalar.murmur import GAMMA, ROUNDS


def _quotient(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y


def _random(key: Any, counter: Any) -> Any:
    x, low, high = (np.asarray(each).astype(np.uint32) for each in (np.multiply(counter, GAMMA), key, key >> 32))
    for half, (shift, multiplier) in zip((low, high), ROUNDS, strict=True):
        x = np.add(x, half)
        x = np.multiply(x ^ x >> np.uint32(shift), np.uint32(multiplier))
    return x.astype(np.int64)


def _narrowed(dtype: DType, x: Any) -> Any:
    return np.asarray(x).astype(dtype.numpy).astype(np.result_type(x))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "quotient": _quotient,  # of integers, rounded towards zero; by zero it is zero
    "remainder": np.fmod,  # has the dividend's sign; of integers, by zero it is zero
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "floor": np.floor,
    "round": np.rint,
    "sqrt": np.sqrt,
    "pow": np.power,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "less": lambda x, y: np.int64(1) * (x < y),
    "at_most": lambda x, y: np.int64(1) * (x <= y),
    "equal": lambda x, y: np.int64(1) * (x == y),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "random": _random,  # 32 bits, from a key and a counter
    "select": np.where,
    "to_int": lambda x: np.asarray(x).astype(np.int64),
    **{name: partial(_narrowed, dtype) for name, dtype in NARROWINGS.items()},
    "fault": np.asarray,  # at the root of a sweep, which then stores only what is not zero
    "exp": np.exp,
    "exp2": np.exp2,
    "tanh": np.tanh,
    "erf": lambda x: np.vectorize(math.erf, otypes=[np.result_type(x)])(x),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


def evaluate(
    expr: Expr, acc: NDArray[Any], tensors: Sequence[NDArray[Any]] = (), scalars: Sequence[float] = ()
) -> NDArray[Any]:
    def leaf(node: Expr) -> Any:
        if node.op in ("tensor", "scalar"):
            return (tensors if node.op == "tensor" else scalars)[node.index]
        return {"acc": acc, "const": node.value, "int": node.index}[node.op]

    return np.asarray(interpret(expr, OPERATIONS, leaf))

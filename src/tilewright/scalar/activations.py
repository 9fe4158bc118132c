"""The activations, written once as expressions."""

from collections.abc import Callable
from math import pi, sqrt

from tilewright.scalar.expr import Expr, apply

_GELU_SLOPE = sqrt(2 / pi)

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: apply("max", x, 0),
    "gelu": lambda x: x * (apply("erf", x * sqrt(0.5)) * 0.5 + 0.5),
    "gelu_tanh": lambda x: x * (apply("tanh", x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)) * 0.5 + 0.5),
    "silu": lambda x: x * apply("sigmoid", x),
    "sigmoid": lambda x: apply("sigmoid", x),
    "tanh": lambda x: apply("tanh", x),
}
NUMBERED = (None, *ACTIVATIONS)  # for where only a number can be passed

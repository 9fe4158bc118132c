"""What a scalar processor can compute, and how C++ spells it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import FLOATS
from tilewright.tile.program import LOOPS, TileProgram
from tilewright.tile.values import Instruction

_DIVISIONS = """
    // As in Python, but by zero both are zero.
    [[maybe_unused]] static constexpr int64_t modulo(int64_t x, int64_t y) { return y ? (x % y + y) % y : 0; }
    [[maybe_unused]] static constexpr int64_t floor_divide(int64_t x, int64_t y) {
        return y ? (x - modulo(x, y)) / y : 0;
    }
"""


def _spelled(spelling: str, meaning: Callable[..., Any], definition: str = "") -> Instruction:
    return Instruction(spelling, lambda _, *values: meaning(*values), definition)


choose = _spelled("(({}) ? ({}) : ({}))", lambda condition, first, second: first if condition else second)
SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "less": "<", "at_most": "<=", "equal": "==", "min": "min", "max": "max"}
ON_INTEGERS = {
    "and": _spelled("(({}) & ({}))", lambda x, y: x & y),
    "or": _spelled("(({}) | ({}))", lambda x, y: x | y),
    "xor": _spelled("(({}) ^ ({}))", lambda x, y: x ^ y),
    "floor_divide": _spelled("floor_divide({}, {})", lambda x, y: x // y if y else 0, _DIVISIONS),
    "modulo": _spelled("modulo({}, {})", lambda x, y: x % y if y else 0, _DIVISIONS),
    "quotient": _spelled(
        "(({1}) ? ({0}) / ({1}) : 0)", lambda x, y: int(abs(x) // abs(y) * np.sign(x * y)) if y else 0
    ),
    "remainder": _spelled("(({1}) ? ({0}) % ({1}) : 0)", lambda x, y: int(np.fmod(x, y)) if y else 0),
    "abs": _spelled("(({0}) < 0 ? -({0}) : ({0}))", abs),
    "to_real": _spelled("float({})", np.float32),
}
ON_REALS = {
    "div": _spelled("(({}) / ({}))", np.divide),
    "min": _spelled("std::min<float>({}, {})", min),
    "max": _spelled("std::max<float>({}, {})", max),
    "abs": ON_INTEGERS["abs"],
    "to_int": _spelled("int64_t({})", lambda x: int(x) if np.isfinite(x) else -(2**63)),
    "floor": _spelled("__builtin_floorf({})", np.floor),
    "round": _spelled("__builtin_rintf({})", np.rint),
}


def computable(program: TileProgram) -> set[int]:
    """The nodes of which the scalar processor can compute any one element."""
    found = set()
    for position, node in enumerate(program.nodes):
        on_reals = any(program[arg].dtype in FLOATS for arg in node.args)
        if node.op in ("load", "carry"):
            is_known = node.dtype not in FLOATS and (node.op == "load" or position in program.uniform)
        else:
            leaves = ("int", "size", "real", "parameter", "scalar", "iota", "select", "broadcast", *LOOPS)
            is_known = node.op in (*leaves, *SYMBOLS, *(ON_REALS if on_reals else ON_INTEGERS))
        if is_known:
            found.add(position)
    following = {carry: value for carried in program.carried.values() for carry, value in carried.items()}
    while stray := {at for at in found if not found.issuperset((*program[at].args, following.get(at, at)))}:
        found -= stray
    return found


def on_scalar_unit(program: TileProgram) -> set[int]:
    return computable(program) & program.uniform

"""What is known of a program's integers before it runs: their ranges, and what divides them."""

from functools import reduce
from itertools import product
from math import gcd
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.sizes import factor_of, is_open
from tilewright.tile.program import LOOPS, TileProgram

_WIDEST_TILE = 1 << 20
_OPEN_REACH = 1 << 26  # small enough that a few of them add up within 32 bits


class IntegerRange(NamedTuple):
    low: int = -(2**63)
    high: int = 2**63 - 1
    divisor: int = 1  # 0 for zero, which everything divides

    def fits(self, bits: int) -> bool:
        return -(1 << bits - 1) <= self.low and self.high < 1 << bits - 1


def _range(program: TileProgram, position: int, args: list[IntegerRange]) -> IntegerRange:
    node = program[position]
    lows, highs, divisors = zip(*args, strict=True) if args else ((), (), ())
    if node.dtype is DType.bool:
        return IntegerRange(0, 1)
    match node.op:
        case "size" if is_open(node.number):  # the comparisons leave guards
            reach = _OPEN_REACH if -_OPEN_REACH <= node.number <= _OPEN_REACH else 2**62
            return IntegerRange(1 if node.number > 0 else -reach, reach, factor_of(node.number))
        case "int" | "size":
            return IntegerRange(node.number, node.number, abs(node.number))
        case "iota":
            return IntegerRange(0, _WIDEST_TILE)
        case op if op in LOOPS:  # it steps once past its stop, and twice in a pair of blocks
            return IntegerRange(lows[0], max(highs) + 2 * node.number, gcd(divisors[0], node.number))
        case "load" if (dtype := program.tensors[node.number].dtype) not in (DType.i64, *FLOATS):
            return IntegerRange(min(np.iinfo(dtype.numpy).min, -8), np.iinfo(dtype.numpy).max)
        case "add":
            return IntegerRange(sum(lows), sum(highs), gcd(*divisors))
        case "sub":
            return IntegerRange(lows[0] - highs[1], highs[0] - lows[1], gcd(*divisors))
        case "mul":
            corners = [x * y for x, y in product(args[0][:2], args[1][:2])]
            return IntegerRange(min(corners), max(corners), divisors[0] * divisors[1])
        case "min":
            return IntegerRange(min(lows), min(highs), gcd(*divisors))
        case "max":
            return IntegerRange(max(lows), max(highs), gcd(*divisors))
        case "select":
            return IntegerRange(min(lows[1:]), max(highs[1:]), reduce(gcd, divisors[1:]))
        case "floor_divide" if lows[1] > 0:
            return IntegerRange(min(lows[0], 0), max(highs[0], 0))
        case "modulo" if lows[1] > 0:
            return IntegerRange(0, highs[1])
        case "broadcast" | "transpose":
            return args[0]
    return IntegerRange()


def integer_ranges(program: TileProgram) -> list[IntegerRange]:
    """One for each node of a program whose tile sizes are fixed."""
    ranges: list[IntegerRange] = []
    for position, node in enumerate(program.nodes):
        found = IntegerRange() if node.dtype in FLOATS else _range(program, position, [ranges[a] for a in node.args])
        ranges.append(found if found.fits(64) else IntegerRange())
    return ranges

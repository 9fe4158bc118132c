"""How much work a program is, for prices: how often each loop runs in each parallel iteration."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from tilewright.dtypes import FLOATS
from tilewright.sizes import example
from tilewright.tile.meaning import ELEMENTWISE, Array
from tilewright.tile.passes.rewrite import free_loops, sized
from tilewright.tile.program import NOWHERE, TileNode, TileProgram

_MOST_SAMPLES = 256  # along one parallel axis
_MOST_UNKNOWNS = 7
# About how many simple vector instructions each takes. Others take one.
_INSTRUCTIONS = {"broadcast": 0, "div": 4, "exp": 8, "exp2": 7, "sqrt": 4, "sigmoid": 12, "tanh": 14, "erf": 18}
_INSTRUCTIONS |= dict.fromkeys(("log", "sin", "cos", "pow", "floor_divide", "modulo"), 24)


def instructions(node: TileNode) -> int:
    return _INSTRUCTIONS.get(node.op, 1) if node.is_elementwise or node.op in ("reduce", "load", "store") else 0


def stop_of(program: TileProgram, parallel: int) -> int:
    return max(program[program[parallel].args[1]].number, 0)


def grid(program: TileProgram) -> list[int]:
    """The iterations along each parallel axis."""
    return [-(-stop_of(program, axis) // program[axis].number) for axis in program.find("parallel")]


def _largest(program: TileProgram) -> int:
    sizes = (example(program[position].number) for position in program.find("size"))
    return max([1, *sizes, *(example(extent) for tensor in program.tensors for extent in tensor.shape)])


def reach(program: TileProgram, loop: int) -> int:
    """The extent that a loop is likely to cover: a known bound, or else that of the tensors along it."""
    start, stop = (program[arg] for arg in program[loop].args)
    if program[loop].usually_once:
        return 1
    if stop.op in ("int", "size"):
        return max(example(stop.number - (start.number if start.op in ("int", "size") else 0)), 0)
    extents = [
        example(extent)
        for access in (program[position] for position in program.find("load", "store"))
        for extent, axis in zip(program.extents(access), access.along, strict=True)
        if axis != NOWHERE and access.axes[axis] == loop
    ]
    return max(extents, default=_largest(program))


def _unknown(program: TileProgram, position: int) -> tuple[object, ...]:
    """Loads from one column of a table are taken to be alike."""
    node = program[position]
    last = program[node.args[-1]] if node.args else node
    return node.op, node.number, last.number if last.op == "int" else -position


@lru_cache(64)
def visits(program: TileProgram) -> dict[int, Array]:
    """For each scope, how often its body runs, as an array that broadcasts over samples of the parallel axes.

    Each value that is known only on the device is taken to be 0 or large, whichever makes a loop longest. An
    enclosing loop is taken to be halfway, and a carried value to have had one step.
    """
    parallel, counts = program.find("parallel"), [*map(example, grid(program))]
    found: dict[int, Array] = {NOWHERE: np.ones((1,) * len(parallel))}
    sources = sorted({*program.sources(program.find("loop")), *program.find("end")})
    kinds = {at: _unknown(program, at) for at in sources if program[at].op in ("load", "scalar")}
    unknown = list(dict.fromkeys(kinds.values()))[-_MOST_UNKNOWNS:]
    guesses = np.arange(1 << len(unknown)).reshape(-1, *found[NOWHERE].shape)  # along a new first axis
    guessed = {kind: (guesses >> bit & 1) * _largest(program) for bit, kind in enumerate(unknown)}
    values: dict[int, Any] = {at: guessed.get(kind, 0) for at, kind in kinds.items()}
    for position in sources:
        node = program[position]
        args = [values.get(arg, 0) for arg in node.args]
        if node.op == "parallel":
            count = counts[axis := parallel.index(position)]
            samples = np.linspace(0, max(count - 1, 0), min(max(count, 1), _MOST_SAMPLES)).astype(np.int64)
            values[position] = node.number * samples.reshape([-1 if each == axis else 1 for each in range(len(counts))])
        elif node.op == "carry":
            values[position] = args[0]
        elif node.op == "end":
            values |= dict(zip(program.carried[node.args[0]], args[1:], strict=True))
        elif node.op == "loop":
            lengths = np.clip(args[1] - args[0] + 0 * guesses, node.usually_once, reach(program, position))
            length = lengths[lengths.reshape(len(guesses), -1).sum(1).argmax()]
            found[position] = found[program.scopes[position]] * -(-length // node.number)
            values[position] = args[0] + (0 if node.stretches else length // 2)
        elif node.op in ("int", "size"):
            values[position] = np.int64(example(node.number))
        elif node.is_elementwise and node.dtype not in FLOATS:
            with np.errstate(all="ignore"):
                values[position] = ELEMENTWISE[node.op](*args)
    return found


@lru_cache(64)
def mean_visits(program: TileProgram) -> dict[int, float]:
    """Likewise, in an average parallel iteration."""
    return {scope: float(count.mean()) for scope, count in visits(program).items()}


def mean_trips(program: TileProgram, loop: int) -> float:
    """Of a sequential loop, each time that it is entered."""
    counts = mean_visits(program)
    return counts[loop] / (counts[program.scopes[loop]] or 1)


def elements(program: TileProgram, axis: int) -> int:
    """Of a whole tile along an axis."""
    return -axis if axis < 0 else program[axis].number


def mean_elements(program: TileProgram, axis: int) -> float:
    """Likewise, where the last tile is only part full."""
    if axis < 0:
        return -axis
    extent = max(reach(program, axis), 1)
    return extent / -(-extent // program[axis].number)


def flops(program: TileProgram) -> int:
    """Of its products, with tiles so small that none is part full."""
    fine = sized(program, {program[loop].text: 1 for loop in free_loops(program)})
    counts = visits(fine)
    total = 0.0
    for dot in fine.find("dot"):
        axes = (*fine[dot].axes, fine[fine[dot].args[0]].axes[1])
        total += 2 * prod(elements(fine, axis) for axis in axes) * counts[fine.scopes[dot]].mean()
    return int(total * example(prod(grid(fine))))

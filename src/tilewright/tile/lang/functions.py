"""The functions of the language: loops, new tiles, and elementwise arithmetic from `scalar`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

from tilewright.dtypes import FLOATS, DType
from tilewright.scalar import expr
from tilewright.scalar.functions import FUNCTIONS
from tilewright.sizes import Size
from tilewright.tile.lang.session import current, refuse
from tilewright.tile.lang.values import (
    Operand,
    TensorRef,
    TileRange,
    TileValue,
    as_tile,
    elementwise,
    literal,
    new,
    scalar_integer,
)
from tilewright.tile.meaning import ELEMENTWISE
from tilewright.tile.program import PACKINGS, SCALAR, UNIT, TileNode


@dataclass(frozen=True)
class LoopRange:
    """From `start` to `stop`, in tiles or one index at a time. Iterating over it is a sequential loop."""

    start: Operand
    stop: Operand
    size: int | None
    is_tiled: bool
    overruns: bool = False  # only the built-in programs promise these
    usually_once: bool = False
    grain: int = 0
    stretches: bool = False

    def node(self, op: str) -> TileNode:
        bounds = (scalar_integer(bound, "a loop's bound").position for bound in (self.start, self.stop))
        promises = {name: getattr(self, name) for name in ("overruns", "usually_once", "grain", "stretches")}
        return TileNode(op, tuple(bounds), number=self.size or 0, **promises)

    def variable(self, position: int) -> TileRange | TileValue:
        start = TileValue(position, DType.i64, SCALAR, 0)
        return TileRange(position, start) if self.is_tiled else start

    def __iter__(self) -> Iterator[Any]:
        return _loop("loop", [self])


def _loop(op: str, axes: Sequence[LoopRange]) -> Iterator[Any]:
    def variables(positions: list[int]) -> Any:
        found = tuple(steps.variable(position) for steps, position in zip(axes, positions, strict=True))
        return found if len(found) > 1 else found[0]

    session = current()
    session.depth += 1
    yield from session.iterate([steps.node(op) for steps in axes], variables)
    session.depth -= 1


def _count(value: Any, role: str) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise refuse(f"{role} must be a positive Python integer, such as a tensor's extent, not {value!r}")
    return int(value)


def tiles(start: Operand, stop: Operand | None = None, /, *, size: int | None = None) -> LoopRange:
    """The indices up to `stop`, cut into ranges. The planner picks their size, unless `size` fixes it."""
    size = None if size is None else _count(size, "size")
    return LoopRange(0, start, size, True) if stop is None else LoopRange(start, stop, size, True)


def range(start: Operand, stop: Operand | None = None, /) -> LoopRange:
    """A sequential loop over single indices. Python's own `range` is unrolled, and needs fixed bounds."""
    return replace(tiles(start, stop, size=1), is_tiled=False)


def parallel(*axes: int | LoopRange) -> Iterator[Any]:
    """The kernel's one loop whose iterations are independent. Each axis is an extent, or `tiles` of one."""
    session = current()
    if session.depth or session.has_parallel or not axes:
        raise refuse("a kernel has one parallel loop, outside all others; list all of its axes in one tl.parallel")
    session.has_parallel = True
    steps = [axis if isinstance(axis, LoopRange) else range(axis) for axis in axes]
    if not all(
        isinstance(each.stop, Integral | Size) and isinstance(each.start, int) and not each.start for each in steps
    ):
        raise refuse("a parallel axis runs from 0 to an extent that follows from the tensors' shapes")
    return _loop("parallel", steps)


def span(length: int) -> TileRange:
    """The first `length` indices, as one range. `span(16) + start` is a slice at a run-time offset."""
    return TileRange(-_count(length, "a span's length"), literal(0))


def full(shape: Any, value: Operand, dtype: Any = "f32") -> TileValue:
    """Each entry of `shape` is a range or an integer."""
    entries = shape if isinstance(shape, tuple | list) else (shape,)
    if len(entries) > 2:
        raise refuse(f"tiles have at most two axes, not {len(entries)}")
    axes = [each.axis if isinstance(each, TileRange) else -_count(each, "a tile's extent") for each in entries]
    rows, columns = [UNIT, UNIT, *axes][-2:]
    tile = as_tile(value).astype(dtype)
    if any(own not in (UNIT, axis) for own, axis in zip(tile.axes, (rows, columns), strict=True)):
        raise refuse(f"a tile of shape {tile.outline} does not broadcast to {current().describe(axes)}")
    return new("broadcast", (tile,), tile.dtype, (rows, columns), len(entries))


def zeros(shape: Any, dtype: Any = "f32") -> TileValue:
    return full(shape, 0, dtype)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> TileValue:
    return elementwise("select", condition, if_true, if_false)


def maximum(x: Operand, y: Operand) -> TileValue:
    return elementwise("max", x, y)


def minimum(x: Operand, y: Operand) -> TileValue:
    return elementwise("min", x, y)


def unpacked(tensor: TensorRef, dtype: str) -> TensorRef:
    """A tensor of bytes, read as twice as many "int4" or "uint4" along its last axis. The low half comes first."""
    if not (isinstance(tensor, TensorRef) and tensor.dtype in (DType.u8, DType.i8) and tensor.shape) or tensor.packing:
        raise refuse("tl.unpacked takes one of the kernel's tensors, of uint8 or int8")
    if dtype not in PACKINGS:
        raise refuse(f"dtype={dtype!r} must be one of {', '.join(PACKINGS)}")
    return replace(tensor, shape=(*tensor.shape[:-1], 2 * tensor.shape[-1]), packing=dtype)


def merge(combine: Callable[[Any, Any], Any], *values: TileValue) -> Any:
    """Lets the planner split the loop that carried `values` among workers, and returns them.

    Each part starts from the loop's initial values. `combine(earlier, later)` takes the values of two parts, as
    tuples if there are several, and is applied in order. Combining with the initial values must change nothing.
    """
    own = [as_tile(value) for value in values]

    def packed(tiles: Sequence[TileValue]) -> Any:
        return tuple(tiles) if len(tiles) != 1 else tiles[0]

    def trace(others: list[int]) -> list[int]:
        later = [replace(tile, position=position) for tile, position in zip(own, others, strict=True)]
        result = combine(packed(own), packed(later))
        merged = [as_tile(tile) for tile in (result if isinstance(result, tuple | list) else (result,))]
        if [(tile.dtype, tile.axes) for tile in merged] != [(tile.dtype, tile.axes) for tile in own]:
            raise refuse(f"the merge must return tiles like its inputs: {', '.join(tile.outline for tile in own)}")
        return [tile.position for tile in merged]

    current().merge([tile.position for tile in own], trace)
    return packed(own)


def parameter(value: float) -> TileValue:
    """A number that the kernel takes at run time, as it does sizes. Only the built-in programs use it."""
    return new("parameter", (), DType.f32, SCALAR, 0, text=repr(value))


def tile_size(loop: str) -> TileValue:
    """That which the planner picks for a later loop, given its variable's name. Only the built-in programs use it."""
    return new("block", (), DType.i64, SCALAR, 0, text=loop)


def _function(name: str) -> Callable[[Operand], TileValue]:
    operations = {op: partial(elementwise, op) for op in ELEMENTWISE}

    def apply(x: Operand) -> TileValue:
        tile = as_tile(x)
        real = tile if tile.dtype in FLOATS else tile.astype(DType.f32)

        def leaf(node: expr.Expr) -> Any:
            return real if node.op == "tensor" else node.value

        return expr.interpret(FUNCTIONS[name](expr.tensor(0)), operations, leaf)

    apply.__name__ = apply.__qualname__ = name
    return apply


exp, exp2, log, sqrt, rsqrt, floor = map(_function, ("exp", "exp2", "log", "sqrt", "rsqrt", "floor"))
sin, cos, tanh, erf, sigmoid = map(_function, ("sin", "cos", "tanh", "erf", "sigmoid"))
relu, gelu, silu = map(_function, ("relu", "gelu", "silu"))

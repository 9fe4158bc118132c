"""What a kernel's variables hold: tiles, the ranges that loops give, and tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from tilewright.dtypes import FLOATS, DType, parse_dtype
from tilewright.sizes import Size
from tilewright.tile.lang.session import current, refuse
from tilewright.tile.program import NOWHERE, SCALAR, UNIT, Axes, TileNode

Operand: TypeAlias = "TileValue | float"
_COMPARISONS = ("less", "at_most", "equal")
_BITWISE = ("and", "or", "xor")
_ON_INTEGERS = ("floor_divide", "modulo", *_BITWISE)
_ON_EITHER = ("add", "sub", "mul", "max", "min", "abs", *_COMPARISONS)
_LARGEST_INTEGER = 2.0**62


def new(op: str, args: Sequence[TileValue], dtype: DType, axes: Axes, rank: int, **attributes: Any) -> TileValue:
    node = TileNode(op, tuple(arg.position for arg in args), dtype, axes, **attributes)
    return TileValue(current().emit(node), dtype, axes, rank)


def literal(number: int) -> TileValue:
    return new("int", (), DType.i64, SCALAR, 0, number=number)


def as_tile(value: Any) -> TileValue:
    """Python's integers are mostly sizes, so kernels take them at run time. Its floats are compiled in."""
    if isinstance(value, TileValue):
        return value
    if isinstance(value, bool | np.bool_):
        return new("int", (), DType.bool, SCALAR, 0, number=int(value))
    if isinstance(value, Size):
        return new("size", (), DType.i64, SCALAR, 0, number=value)
    if isinstance(value, Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise refuse(f"{value} does not fit in 64 bits; write it as a float")
        return new("int" if abs(int(value)) <= 1 else "size", (), DType.i64, SCALAR, 0, number=int(value))
    if isinstance(value, Real):
        with np.errstate(over="ignore"):
            return new("real", (), DType.f32, SCALAR, 0, text=repr(float(np.float32(float(value)))))
    hints = {TileRange: "; its `index` is a tile of integers", TensorRef: "; index it to get a tile, as in x[rows]"}
    raise refuse(f"expected a tile or a number, not a {type(value).__name__}{hints.get(type(value), '')}")


def common_axes(tiles: Sequence[TileValue]) -> Axes:
    """By NumPy's rules of broadcasting."""
    choices = [{tile.axes[axis] for tile in tiles} - {UNIT} or {UNIT} for axis in (0, 1)]
    if any(len(each) > 1 for each in choices):
        shapes = " and ".join(tile.outline for tile in tiles)
        raise refuse(f"tiles of shapes {shapes} do not broadcast; each axis must match or be 1, perhaps by [:, None]")
    return choices[0].pop(), choices[1].pop()


def elementwise(op: str, *operands: Operand) -> TileValue:
    """Integers become f32 beside floats, and arithmetic on any float is in f32."""
    tiles = [as_tile(operand) for operand in operands]
    condition = [tiles.pop(0).astype(DType.bool)] if op == "select" else []
    is_real = any(tile.dtype in FLOATS for tile in tiles)
    if op in _ON_INTEGERS and is_real:
        raise refuse(f"{op} takes integers, not {' and '.join(tile.dtype for tile in tiles)}; use astype, or tl.floor")
    dtype = DType.f32 if is_real or op not in (*_ON_INTEGERS, *_ON_EITHER, "select") else DType.i64
    if op in (*_BITWISE, "select", "max", "min") and len({tile.dtype for tile in tiles}) == 1:
        dtype = tiles[0].dtype
    tiles = [
        *condition,
        *(tile.astype(dtype) if dtype in FLOATS and tile.dtype not in FLOATS else tile for tile in tiles),
    ]
    dtype = DType.bool if op in _COMPARISONS else dtype
    return new(op, tiles, dtype, common_axes(tiles), max(tile.rank for tile in tiles))


def _forward(op: str) -> Callable[[TileValue, Operand], TileValue]:
    return lambda x, y: elementwise(op, x, y)


def _backward(op: str) -> Callable[[TileValue, Operand], TileValue]:
    return lambda x, y: elementwise(op, y, x)


def _divisor(value: Operand) -> Operand:
    """A power of two is compiled in, since dividing by it is then a shift."""
    return literal(value) if type(value) is int and value > 0 and value & (value - 1) == 0 else value


@dataclass(frozen=True, eq=False, repr=False)
class TileValue:
    """An immutable tile of up to two axes. With none it is a scalar, and with one it lies along the second."""

    position: int
    dtype: DType
    axes: Axes
    rank: int

    __array_ufunc__ = None  # so NumPy's scalars defer to the reflected operators
    __add__, __radd__ = _forward("add"), _backward("add")
    __sub__, __rsub__ = _forward("sub"), _backward("sub")
    __mul__, __rmul__ = _forward("mul"), _backward("mul")
    __truediv__, __rtruediv__ = _forward("div"), _backward("div")
    __and__, __rand__ = _forward("and"), _backward("and")
    __or__, __ror__ = _forward("or"), _backward("or")
    __xor__, __rxor__ = _forward("xor"), _backward("xor")
    __lt__, __gt__ = _forward("less"), _backward("less")
    __le__, __ge__ = _forward("at_most"), _backward("at_most")
    __rfloordiv__, __rmod__, __rpow__ = _backward("floor_divide"), _backward("modulo"), _backward("pow")

    def __eq__(self, other: Operand) -> TileValue:  # type: ignore[override]
        return elementwise("equal", self, other)

    def __ne__(self, other: Operand) -> TileValue:  # type: ignore[override]
        return ~(self == other)

    def __floordiv__(self, other: Operand) -> TileValue:
        return elementwise("floor_divide", self, _divisor(other))

    def __mod__(self, other: Operand) -> TileValue:
        return elementwise("modulo", self, _divisor(other))

    def __pow__(self, exponent: Operand) -> TileValue:
        return self * self if type(exponent) is int and exponent == 2 else elementwise("pow", self, exponent)

    def __neg__(self) -> TileValue:
        return self * -1

    def __abs__(self) -> TileValue:
        return elementwise("abs", self)

    def __invert__(self) -> TileValue:
        return self ^ (True if self.dtype is DType.bool else -1)

    def __matmul__(self, other: TileValue) -> TileValue:
        a, b = self, as_tile(other)
        if (a.rank, b.rank) != (2, 2) or a.axes[1] != b.axes[0]:
            fix = "transpose it with .T" if b.rank == 2 and a.axes[1] == b.axes[1] else "both need two axes that meet"
            raise refuse(f"a tile of shape {a.outline} cannot be multiplied by one of shape {b.outline}; {fix}")
        if a.dtype not in FLOATS or b.dtype not in FLOATS:
            raise refuse(f"@ multiplies floats, not {a.dtype} and {b.dtype}; convert them with astype")
        if a.axes[1] == UNIT:
            return a * b
        if UNIT in (a.axes[0], b.axes[1]):
            return (a * b.T).sum(1, keepdims=True) if b.axes[1] == UNIT else (a.T * b).sum(0, keepdims=True)
        factors = a.dtype if a.dtype == b.dtype else DType.f32
        return new("dot", (a, b), DType.f32, (a.axes[0], b.axes[1]), 2, text=factors.value)

    def _transposed(self, rank: int) -> TileValue:
        if self.axes == SCALAR:
            return replace(self, rank=rank)
        return new("transpose", (self,), self.dtype, self.axes[::-1], rank)

    @property
    def T(self) -> TileValue:
        return self._transposed(2) if self.rank == 2 else self

    def __getitem__(self, key: Any) -> TileValue:
        """Adds an axis to a vector: `x[:, None]` or `x[None, :]`."""
        entries = [repr(entry) for entry in (key if isinstance(key, tuple) else (key, slice(None)))]
        if self.rank != 1 or sorted(entries) != ["None", repr(slice(None))]:
            raise refuse(f"a tile of shape {self.outline} takes no such index; a vector takes [:, None] or [None, :]")
        return replace(self, rank=2) if entries[0] == "None" else self._transposed(2)

    def astype(self, dtype: Any) -> TileValue:
        """Floats round to nearest even. Integers come from floats by truncation, and wrap to a narrow type."""
        dtype = element_type(dtype)
        if dtype == self.dtype:
            return self
        if dtype is DType.bool:
            return self != 0
        if dtype in FLOATS:
            real = self if self.dtype in FLOATS else new("to_real", (self,), DType.f32, self.axes, self.rank)
            return real if real.dtype == dtype else new("cast", (real,), dtype, self.axes, self.rank)
        whole = self + 0
        if self.dtype in FLOATS:  # machines differ on NaN and overflow
            number = elementwise("select", self == self, self, 0.0)
            number = elementwise("min", elementwise("max", number, -_LARGEST_INTEGER), _LARGEST_INTEGER)
            whole = new("to_int", (number,), DType.i64, self.axes, self.rank)
        if dtype is DType.i64:
            return whole
        limits = np.iinfo(dtype.numpy)
        return (whole - limits.min & literal(limits.max - limits.min)) + limits.min

    def _reduce(self, operation: str, axis: int | None, keepdims: bool) -> TileValue:
        if axis is not None and axis not in range(-self.rank, self.rank):
            raise refuse(f"axis={axis!r} is not one of a tile of shape {self.outline}")
        tile, dtype = self, DType.f32 if self.dtype in FLOATS else DType.i64
        sides = (1, 0) if axis is None else (axis % self.rank + 2 - self.rank,)
        for side in sides:
            if tile.axes[side] != UNIT:
                axes = (tile.axes[0], UNIT) if side else (UNIT, tile.axes[1])
                tile = new("reduce", (tile,), dtype, axes, self.rank, number=side, text=operation)
        tile = tile.astype(dtype)
        if keepdims:
            return tile
        return tile._transposed(self.rank - 1) if sides == (1,) else replace(tile, rank=2 - len(sides))

    def sum(self, axis: int | None = None, keepdims: bool = False) -> TileValue:
        return self._reduce("add", axis, keepdims)

    def max(self, axis: int | None = None, keepdims: bool = False) -> TileValue:
        return self._reduce("max", axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = False) -> TileValue:
        return self._reduce("min", axis, keepdims)

    @property
    def outline(self) -> str:
        return current().describe(self.axes[2 - self.rank :])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        values = current().value(self.position)
        if values is None:
            raise refuse(
                "Python cannot read a tile's values, which exist only on the device; use tl.where for a choice, "
                "tl.range for a loop, and tl.maximum or tl.minimum for max or min"
            )
        values = values.astype(dtype or (bool if self.dtype is DType.bool else values.dtype))
        return values.reshape(values.shape[2 - self.rank :])

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __index__(self) -> int:
        return int(self.__array__())

    def __float__(self) -> float:
        return float(self.__array__())

    def __repr__(self) -> str:
        is_known = current().value(self.position) is not None
        return str(self.__array__()) if is_known else f"<{self.dtype} tile of shape {self.outline}>"


def element_type(dtype: Any) -> DType:
    if (parsed := parse_dtype(dtype)) is DType.f64:
        raise refuse("tiles do not hold f64; use f32")
    if parsed is DType.e4m3:
        raise refuse("tiles do not hold fp8, which is loaded as f16 and rounded as it is stored; use f16")
    return parsed


def scalar_integer(value: Any, role: str) -> TileValue:
    tile = as_tile(value)
    if tile.axes != SCALAR or tile.dtype is not DType.i64:
        raise refuse(f"{role} must be one integer, not {tile.dtype} of shape {tile.outline}")
    return replace(tile, rank=0)


@dataclass(frozen=True, eq=False, repr=False)
class TileRange:
    """The indices of one tile along one axis. It indexes a tensor as a slice does, and `+` moves it."""

    axis: int
    start: TileValue

    @property
    def size(self) -> TileValue:
        """How many indices it has, which is fewer at an edge."""
        if self.axis < 0:
            return as_tile(-self.axis)
        loop = current().nodes[self.axis]
        first, stop = (TileValue(position, DType.i64, SCALAR, 0) for position in (self.axis, loop.args[1]))
        return elementwise("min", new("block", (first,), DType.i64, SCALAR, 0), stop - first)

    @property
    def stop(self) -> TileValue:
        return self.start + self.size

    @property
    def index(self) -> TileValue:
        """Its indices, as a vector."""
        if self.axis == UNIT:
            return replace(self.start, rank=1)
        return new("iota", (), DType.i64, (UNIT, self.axis), 1) + self.start

    def __add__(self, offset: Operand) -> TileRange:
        return TileRange(self.axis, self.start + scalar_integer(offset, "a range's offset"))

    __radd__ = __add__

    def __sub__(self, offset: Operand) -> TileRange:
        return TileRange(self.axis, self.start - scalar_integer(offset, "a range's offset"))

    def __repr__(self) -> str:
        return f"{self.start}:{self.stop}"


@dataclass(frozen=True)
class TensorRef:
    """One of a kernel's arrays. Indexing loads a tile, and assigning to an index stores one."""

    name: str
    slot: int
    shape: tuple[int, ...]
    dtype: DType
    packing: str = ""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _range(self, entry: slice, extent: int) -> TileRange:
        if entry.step not in (None, 1) or not all(
            isinstance(end, Integral | None) for end in (entry.start, entry.stop)
        ):
            raise refuse(f"a slice of {self.name} needs fixed bounds and no step; use tl.span(length) + start")
        indices = range(extent)[entry]
        if not indices:
            raise refuse(f"this slice of {self.name}, of shape {self.shape}, is empty; loop over tl.tiles instead")
        return TileRange(-len(indices), as_tile(indices.start))

    def _locate(self, key: Any) -> tuple[list[TileValue], tuple[int, ...], Axes, int]:
        """Each index, where each runs along the tile, and the tile's axes and rank."""
        entries = list(key) if isinstance(key, tuple) else [key]
        if len(entries) > self.ndim:
            raise refuse(f"{self.name} has shape {self.shape}, so it cannot take {len(entries)} indices")
        entries += [slice(None)] * (self.ndim - len(entries))
        axes, gathered, indices, places = list[int](), None, [], []
        for entry, extent in zip(entries, self.shape, strict=True):
            entry = self._range(entry, extent) if isinstance(entry, slice) else entry
            place = None
            if isinstance(entry, TileRange):
                place = len(axes)
                axes.append(entry.axis)
                entry = entry.start
            elif isinstance(entry, TileValue) and entry.rank:
                if (
                    entry.rank > 1
                    or entry.dtype is not DType.i64
                    or (gathered is not None and axes[gathered] != entry.axes[1])
                ):
                    raise refuse(f"tiles that index {self.name} must be vectors of integers, all of one shape")
                if gathered is None:
                    gathered = len(axes)
                    axes.append(entry.axes[1])
            else:
                is_from_end = isinstance(entry, int) and entry < 0
                entry = scalar_integer(entry + extent if is_from_end else entry, f"an index of {self.name}")
            indices.append(entry)
            places.append(place)
        if (rank := len(axes)) > 2:
            raise refuse(f"this tile of {self.name} has shape {current().describe(axes)}; tiles have at most two axes")
        if (gathered, rank) == (0, 2):
            indices = [index[:, None] if index.rank else index for index in indices]
        along = tuple(NOWHERE if at is None or axes[at] == UNIT else at + 2 - rank for at in places)
        rows, columns = [UNIT, UNIT, *axes][-2:]
        return indices, along, (rows, columns), rank

    def __getitem__(self, key: Any) -> TileValue:
        indices, along, axes, rank = self._locate(key)
        if self.dtype is DType.e4m3:  # f16 holds it exactly, and tensor cores multiply that
            return new("load", indices, DType.f32, axes, rank, number=self.slot, along=along).astype(DType.f16)
        dtype = element_type(self.dtype) if self.dtype in (*FLOATS, DType.bool) else DType.i64
        return new("load", indices, dtype, axes, rank, number=self.slot, along=along, text=self.packing)

    def __setitem__(self, key: Any, value: Operand) -> None:
        if self.packing:
            raise refuse(f"{self.name} is packed, so it can only be read; pack the bytes yourself, and store those")
        indices, along, axes, rank = self._locate(key)
        tile, dtype = as_tile(value), self.dtype if self.dtype is DType.e4m3 else element_type(self.dtype)
        if any(own not in (UNIT, full) for own, full in zip(tile.axes, axes, strict=True)):
            place = current().describe(axes[2 - rank :])
            raise refuse(f"a tile of shape {tile.outline} does not fit a part of {self.name} of shape {place}")
        if dtype is DType.bool or (dtype in FLOATS) != (tile.dtype in FLOATS):
            tile = tile.astype(DType.f32 if dtype in FLOATS else dtype if dtype is DType.bool else DType.i64)
        new("store", (*indices, tile), dtype, axes, rank, number=self.slot, along=along)

"""Tiles: fixed capacities in a core's buffers, whose extents may shrink while a program runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

from tilewright.backends.ascend.rules import BUFFERS, CPP_TYPES, GENERATIONS, STORED_AS, element_type, one_of, whole
from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.hardware.ascend import Ascend
from tilewright.layout import Layout
from tilewright.layout.formats import BLOCK_BYTES, FORMATS, FRACTAL_ROWS
from tilewright.program.memory import Region, misplacement
from tilewright.tiling.parts import Tile
from tilewright.tiling.tensor import Tensor, ceil_div, round_up

DYNAMIC = -1
Dims: TypeAlias = tuple[int, ...]
_MOST_DIMS = 6
_MATRIX_LAYOUTS = {  # the first is the default
    "Mat": ("NZ", "ZN", "ND"),
    "Left": ("NZ",),
    "Right": ("ZN",),
    "Acc": ("NZ",),
    "Bias": ("ND",),
    "Vec": ("ND",),
}
_CPP_ORDERS = {"NZ": ("ColMajor", "RowMajor"), "ZN": ("RowMajor", "ColMajor"), "ND": ("RowMajor", "NoneBox")}


def c0_of(dtype: DType) -> int:
    return BLOCK_BYTES // dtype.itemsize


def check_layout_is_defined(layout: object) -> None:
    if layout == "FRACTAL_Z_S16S8":
        raise InputError(
            "illegal layout FRACTAL_Z_S16S8: PTO names it, but defines no order for it and no instruction takes it; "
            "use FRACTAL_Z"
        )


class ConvTileShape:
    """One to six extents, each static or DYNAMIC."""

    def __init__(self, *dims: int) -> None:
        if not 1 <= len(dims) <= _MOST_DIMS:
            raise InputError(f"a ConvTileShape has 1 to {_MOST_DIMS} dimensions, not {len(dims)}")
        self.dims = tuple(DYNAMIC if dim == DYNAMIC else whole("a dimension that is not DYNAMIC", dim) for dim in dims)
        self._declared = self.dims

    def bind(self, *values: int) -> ConvTileShape:
        """This shape with one value for each dynamic dimension, in order. They stay dynamic in the C++."""
        bound = ConvTileShape(*self._declared)
        bound.dims = self._filled([whole("a bound dimension", value) for value in values])
        return bound

    def _filled(self, values: Sequence[Any]) -> tuple[Any, ...]:
        if len(values) != (count := self._declared.count(DYNAMIC)):
            raise InputError(f"shape {self._declared} takes {count} values, one for each DYNAMIC, not {len(values)}")
        rest = iter(values)
        return tuple(next(rest) if dim == DYNAMIC else dim for dim in self._declared)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConvTileShape) and self.dims == other.dims

    def __hash__(self) -> int:
        return hash(self.dims)

    def __repr__(self) -> str:
        return f"ConvTileShape{self.dims}"


class BufferTile:
    """What the two kinds of tile share. Each is the common `Tile` once its machine and extents are known."""

    location: str
    dtype: DType
    layout: str
    buffer_size: int
    name: str | None
    _dims: Dims

    @property
    def nbytes(self) -> int:
        return self.buffer_size * self.dtype.itemsize

    def _tile(self, name: str, machine: Ascend, dims: Dims) -> Tile:
        return Tile(name, BUFFERS[self.location].name, self.dtype, self._layout(machine, dims))

    def _capacity(self, machine: Ascend) -> Tile:
        """All that it takes of its buffer."""
        name = self.name or self.location
        if DYNAMIC in self._dims:
            return Tile(name, BUFFERS[self.location].name, self.dtype, Layout(self.buffer_size))
        return self._tile(name, machine, self._dims)

    def _check_address(self, name: str, machine: Ascend, address: int) -> None:
        buffer = BUFFERS[self.location]
        if address < 0 or address % buffer.alignment:
            raise InputError(
                f"misaligned address: {name} is at {address:#x}, but a tile in {buffer.name} starts at a multiple of "
                f"{buffer.alignment} bytes, such as {round_up(max(address, 0), buffer.alignment):#x}"
            )
        if reason := misplacement([Region(name, address, self.nbytes)], buffer.name, buffer.capacity(machine)):
            raise InputError(f"tile past its buffer's end: {reason}")

    def _layout(self, machine: Ascend, dims: Dims) -> Layout:
        raise NotImplementedError

    def _resized(self, values: Sequence[int]) -> Dims:
        """The extents after `Program.bind`, checked."""
        raise NotImplementedError

    def _cpp(self, is_resized: bool) -> tuple[str, list[str]]:
        """The type, and the arguments of its constructor."""
        raise NotImplementedError


class ConvTile(BufferTile):
    """Images or filters in L1 ("Mat") or the unified buffer ("Vec"). `buffer_size` counts elements."""

    def __init__(
        self, location: str, dtype: Any, buffer_size: int, layout: str, shape: ConvTileShape, *, name: str | None = None
    ) -> None:
        one_of("location", location, ("Mat", "Vec"), "a ConvTile")
        check_layout_is_defined(layout)
        one_of("layout", layout, FORMATS, "a ConvTile")
        if not isinstance(shape, ConvTileShape):
            raise InputError(f"shape={shape!r} must be a ConvTileShape, such as ConvTileShape(1, 1, 16, 16, 16)")
        self.location, self.dtype, self.layout, self.name = location, element_type(dtype), layout, name
        self.buffer_size, self.shape, self._dims = whole("buffer_size", buffer_size), shape, shape.dims
        self._check(shape.dims)

    def _check(self, dims: Dims) -> None:
        axes = FORMATS[self.layout].stored.split()
        if (self.layout, len(dims)) == ("FRACTAL_Z", 5):
            axes = ["I1", "H", "W", "O", "I0"]
        if len(dims) != len(axes):
            raise InputError(f"illegal layout {self.layout} for shape {dims}: its axes are ({', '.join(axes)})")
        blocks = {"C0": c0_of(self.dtype), "I0": c0_of(self.dtype), "O0": FRACTAL_ROWS}
        for axis, dim, declared in zip(axes, dims, self.shape._declared, strict=True):
            if declared != blocks.get(axis, declared):
                raise InputError(
                    f"illegal layout {self.layout} for {self.dtype} of shape {dims}: "
                    f"{axis} must be a static {blocks[axis]}"
                )
            if axis == "O" and dim != DYNAMIC and dim % FRACTAL_ROWS:
                raise InputError(
                    f"illegal layout FRACTAL_Z for shape {dims}: pad its {dim} filters to a multiple of 16"
                )
        if (needed := abs(prod(dims))) > self.buffer_size:
            raise InputError(
                f"shape over capacity: {dims} takes {needed:,} elements, but buffer_size is {self.buffer_size:,}"
            )

    def _resized(self, values: Sequence[int]) -> Dims:
        self._check(dims := self.shape.bind(*values).dims)
        return dims

    def _layout(self, machine: Ascend, dims: Dims) -> Layout:
        return Tensor.dense(self.dtype, dims).layout

    def _cpp(self, is_resized: bool) -> tuple[str, list[str]]:
        declared = self.shape._declared
        kind = f"TileType::{self.location}, {CPP_TYPES[self.dtype]}, {self.buffer_size}, Layout::{self.layout}"
        bound = [dim for dim, was in zip(self._dims, declared, strict=True) if dim != was]
        return f"ConvTile<{kind}, ConvTileShape<{', '.join(map(str, declared))}>>", [f"int64_t{{{n}}}" for n in bound]

    def __repr__(self) -> str:
        return f"ConvTile({self.location!r}, '{self.dtype}', {self.buffer_size}, {self.layout!r}, {self.shape})"


class MatrixTile(BufferTile):
    """Rows by columns in "Mat", "Left", "Right", "Acc", "Bias" or "Vec". Only "Mat" has a choice of layouts."""

    def __init__(
        self, location: str, dtype: Any, shape: Sequence[int], layout: str | None = None, *, name: str | None = None
    ) -> None:
        one_of("location", location, _MATRIX_LAYOUTS, "a MatrixTile")
        self.location, self.dtype, self.name = location, element_type(dtype), name
        self.layout = layout or _MATRIX_LAYOUTS[location][0]
        one_of("layout", self.layout, _MATRIX_LAYOUTS[location], f"a MatrixTile in {location}")
        if location in ("Acc", "Bias"):
            one_of("dtype", self.dtype, STORED_AS, f"a tile in {location}")
        if not isinstance(shape, Sequence) or len(shape) != 2:
            raise InputError(f"shape={shape!r} must be rows and columns, such as (128, 64)")
        self.shape = self._dims = tuple(whole("a side of a MatrixTile", side) for side in shape)
        self.buffer_size = prod(self.shape)
        c0 = FRACTAL_ROWS if location in ("Acc", "Bias") else c0_of(self.dtype)
        self._fractal = {"NZ": (FRACTAL_ROWS, c0), "ZN": (c0, FRACTAL_ROWS), "ND": (1, c0)}[self.layout]
        fitting = tuple(map(round_up, self.shape, self._fractal))
        if (fitting := (1, fitting[1]) if location == "Bias" else fitting) != self.shape:
            raise InputError(
                f"illegal layout: {self.dtype} in {location} lies in {self.layout} blocks of {self._fractal}, "
                f"which shape {self.shape} does not suit; {fitting} would work"
            )

    def _resized(self, values: Sequence[int]) -> Dims:
        rows, columns = values
        if not (0 < rows <= self.shape[0] and 0 < columns <= self.shape[1]):
            raise InputError(f"shape over capacity: {(rows, columns)} must lie between (1, 1) and {self.shape}")
        return rows, columns

    def _layout(self, machine: Ascend, dims: Dims) -> Layout:
        """In L0 the fractals in use lie side by side, as the cube expects. Elsewhere the pitch is the capacity's."""
        order = GENERATIONS[machine.generation].left_layout if self.location == "Left" else self.layout
        return fractal_layout(order, dims if self._is_in_l0 else self.shape, self._fractal)

    @property
    def _is_in_l0(self) -> bool:
        return self.location in ("Left", "Right", "Acc")

    def _cpp(self, is_resized: bool) -> tuple[str, list[str]]:
        sides = ", ".join(map(str, self.shape))
        kind, valid = f"{CPP_TYPES[self.dtype]}, {sides}", "-1, -1" if is_resized else sides
        if self._is_in_l0:
            cpp = f"Tile{self.location}Compact<{kind}, {valid}>" if is_resized else f"Tile{self.location}<{kind}>"
        else:
            outer, inner = _CPP_ORDERS[self.layout]
            cpp = f"Tile<TileType::{self.location}, {kind}, BLayout::{outer}, {valid}, SLayout::{inner}>"
        return cpp, [sides] * is_resized

    def __repr__(self) -> str:
        return f"MatrixTile({self.location!r}, '{self.dtype}', {self.shape}, {self.layout!r})"


@lru_cache(256)
def fractal_layout(order: str, dims: Dims, fractal: Dims) -> Layout:
    """A matrix, rounded up to fractals. The first letter orders the fractals, and the second their elements."""
    (tall, wide), (down, across) = fractal, map(ceil_div, dims, fractal)
    size = tall * wide
    outer = (size, down * size) if order == "NZ" else (across * size, size)
    inner = (1, tall) if order == "ZN" else (wide, 1)
    return Layout(((tall, down), (wide, across)), ((inner[0], outer[0]), (inner[1], outer[1])))

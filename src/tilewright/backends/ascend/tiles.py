"""Tiles: fixed capacities in a core's buffers, whose extents may shrink while a program runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

from tilewright.backends.ascend.rules import BUFFERS, GENERATIONS, L0, STORED_AS, element_type, one_of, whole
from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.hardware.ascend import Ascend
from tilewright.layout import Layout
from tilewright.layout.formats import FORMATS, FRACTAL_ROWS, c0_of
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.tile.parts import Tile

DYNAMIC = -1
Dims: TypeAlias = tuple[int, ...]
_MOST_DIMS = 6
_MATRIX_LAYOUTS = {  # the first is the default
    "Mat": ("NZ", "ZN", "ND"),
    "Left": ("NZ",),
    "Right": ("ZN",),
    "Acc": ("NZ",),
    "Bias": ("ND",),
    "Vec": ("ND", "NZ", "DN"),
}


def check_layout_is_defined(layout: object) -> None:
    if layout == "FRACTAL_Z_S16S8":
        raise InputError(
            "illegal layout FRACTAL_Z_S16S8: PTO names it, but defines no order for it and no instruction takes it; "
            "use FRACTAL_Z"
        )


class ConvTileShape:
    """One to six extents, each static or DYNAMIC. `dims` are as bound, and `declared` as they were before."""

    def __init__(self, *dims: int) -> None:
        if not 1 <= len(dims) <= _MOST_DIMS:
            raise InputError(f"a ConvTileShape has 1 to {_MOST_DIMS} dimensions, not {len(dims)}")
        self.dims = tuple(DYNAMIC if dim == DYNAMIC else whole("a dimension that is not DYNAMIC", dim) for dim in dims)
        self.declared = self.dims

    def bind(self, *values: int) -> ConvTileShape:
        """This shape with one value for each dynamic dimension, in order. They stay dynamic in the C++."""
        bound = ConvTileShape(*self.declared)
        check_count(self, values)
        given = iter(whole("a bound dimension", value) for value in values)
        bound.dims = tuple(next(given) if dim == DYNAMIC else dim for dim in self.declared)
        return bound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConvTileShape) and self.dims == other.dims

    def __hash__(self) -> int:
        return hash(self.dims)

    def __repr__(self) -> str:
        return f"ConvTileShape{self.dims}"


def check_count(shape: ConvTileShape, values: Sequence[object]) -> None:
    if len(values) != (count := shape.declared.count(DYNAMIC)):
        raise InputError(f"shape {shape.declared} takes {count} values, one for each DYNAMIC, not {len(values)}")


class BufferTile:
    """What the two kinds of tile share. `dims` are the extents that it starts with."""

    location: str
    dtype: DType
    layout: str
    buffer_size: int
    name: str | None
    dims: Dims

    @property
    def nbytes(self) -> int:
        return self.buffer_size * self.dtype.itemsize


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
        self.buffer_size, self.shape, self.dims = whole("buffer_size", buffer_size), shape, shape.dims
        self._check(shape.dims)

    def _check(self, dims: Dims) -> None:
        axes = FORMATS[self.layout].stored.split()
        if (self.layout, len(dims)) == ("FRACTAL_Z", 5):
            axes = ["I1", "H", "W", "O", "I0"]
        if len(dims) != len(axes):
            raise InputError(f"illegal layout {self.layout} for shape {dims}: its axes are ({', '.join(axes)})")
        blocks = {"C0": c0_of(self.dtype), "I0": c0_of(self.dtype), "O0": FRACTAL_ROWS}
        for axis, dim, declared in zip(axes, dims, self.shape.declared, strict=True):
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

    def __repr__(self) -> str:
        return f"ConvTile({self.location!r}, '{self.dtype}', {self.buffer_size}, {self.layout!r}, {self.shape})"


class MatrixTile(BufferTile):
    """Rows by columns in "Mat", "Left", "Right", "Acc", "Bias" or "Vec". "Mat" and "Vec" have a choice of layouts."""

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
        self.shape = self.dims = tuple(whole("a side of a MatrixTile", side) for side in shape)
        self.buffer_size = prod(self.shape)
        rows, columns = map(round_up, self.shape, _fractal(self))
        fitting = (1 if location == "Bias" else rows, 1 if self.layout == "DN" else columns)
        if fitting != self.shape:
            raise InputError(
                f"illegal layout: {self.dtype} in {location} lies in {self.layout} blocks of {_fractal(self)}, "
                f"which shape {self.shape} does not suit; {fitting} would work"
            )

    def __repr__(self) -> str:
        return f"MatrixTile({self.location!r}, '{self.dtype}', {self.shape}, {self.layout!r})"


def _fractal(tile: BufferTile) -> Dims:
    c0 = FRACTAL_ROWS if tile.location in ("Acc", "Bias") else c0_of(tile.dtype)
    return {"NZ": (FRACTAL_ROWS, c0), "ZN": (c0, FRACTAL_ROWS), "ND": (1, c0), "DN": (c0, 1)}[tile.layout]


def resized(tile: BufferTile, values: Sequence[int]) -> Dims:
    """The extents after `Program.bind`, checked."""
    if isinstance(tile, ConvTile):
        tile._check(dims := tile.shape.bind(*values).dims)
        return dims
    if not all(0 < value <= most for value, most in zip(values, tile.dims, strict=True)):
        raise InputError(f"shape over capacity: {tuple(values)} must lie between (1, 1) and {tile.dims}")
    return tuple(values)


def layout_of(tile: BufferTile, machine: Ascend, dims: Dims) -> Layout:
    """In L0 the fractals in use lie side by side, as the cube expects. Elsewhere a matrix has its capacity's pitch."""
    if isinstance(tile, ConvTile):
        return Tensor.dense(tile.dtype, dims).layout
    order = GENERATIONS[machine.generation].left_layout if tile.location == "Left" else tile.layout
    return fractal_layout(order, dims if tile.location in L0 else tile.dims, _fractal(tile))


@dataclass(frozen=True, kw_only=True)
class PtoTile(Tile):
    """The Tile that every machine's schedules are made of, with the type by which a PTO kernel declares it."""

    declared: BufferTile

    @staticmethod
    def of(tile: BufferTile, machine: Ascend, name: str = "") -> PtoTile:
        """Its layout spans all that it takes of its buffer."""
        layout = Layout(tile.buffer_size) if DYNAMIC in tile.dims else layout_of(tile, machine, tile.dims)
        memory = BUFFERS[tile.location].name
        return PtoTile(name or tile.name or tile.location, memory, tile.dtype, layout, declared=tile)


@lru_cache(256)
def fractal_layout(order: str, dims: Dims, fractal: Dims) -> Layout:
    """A matrix, rounded up to fractals. The first letter orders the fractals, and the second their elements."""
    (tall, wide), (down, across) = fractal, map(ceil_div, dims, fractal)
    size = tall * wide
    outer = (size, down * size) if order == "NZ" else (across * size, size)
    inner = (1, tall) if order == "ZN" else (wide, 1)
    return Layout(((tall, down), (wide, across)), ((inner[0], outer[0]), (inner[1], outer[1])))

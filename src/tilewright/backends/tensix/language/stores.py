"""How a tensor's elements lie in tiles. `pages.py` says where the tiles are."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.formats import FACE, TILE, TILE_VALUES, Format, tilize, untilize
from tilewright.backends.tensix.language.pages import Interleaved, Pages, TileIndex
from tilewright.dtypes import FLOATS
from tilewright.errors import InputError, SimulationError
from tilewright.ops.tensor import Tensor, ceil_div, merge_axes
from tilewright.tile.memory import Bytes
from tilewright.tile.passes.expand import EXACT_INTEGERS
from tilewright.tile.values import Int, equal

Axis: TypeAlias = tuple[int, int]  # an extent and a stride


class InexactIntegerError(InputError, SimulationError):
    """An integer, given or computed, is too large for the f32 that holds it."""


class Position(NamedTuple):
    """Of an element in a store. So many `rows` and `columns` follow it at the store's `steps`, itself included.

    It is there if all the `conditions` hold.
    """

    matrix: Int
    row: Int
    column: Int
    rows: Int
    columns: Int
    conditions: Sequence[Int]


@dataclass(frozen=True)
class Store:
    """A stack of matrices, each padded to whole tiles, that holds elements of a buffer from `offset` on.

    Its three `modes` are the axes of the buffer that count its matrices, its rows and its columns.
    """

    format: Format
    modes: tuple[tuple[Axis, ...], ...]
    offset: int = 0
    pages: Pages | None = None  # until it has been placed

    @staticmethod
    def of(format: Format, shape: Sequence[int], axes: Sequence[Axis] | None = None, offset: int = 0) -> "Store":
        """The `axes` run through `shape` in order. Without them it is dense."""
        _, rows, columns = shape
        rest, modes = list(zip(shape, (rows * columns, columns, 1), strict=True) if axes is None else axes), []
        for extent in reversed(shape):
            own: list[Axis] = []
            while prod(count for count, _ in own) < extent:
                own.insert(0, rest.pop())
            merged = merge_axes([count for count, _ in own], [[stride for _, stride in own]])
            modes.append(tuple((count, stride) for count, (stride,) in merged))
        return Store(format, tuple(reversed(modes)), offset)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        matrices, rows, columns = (prod(extent for extent, _ in mode) for mode in self.modes)
        return matrices, rows, columns

    @property
    def tiles(self) -> tuple[int, int, int]:
        return self.shape[0], ceil_div(self.shape[1], TILE), ceil_div(self.shape[2], TILE)

    @property
    def axes(self) -> list[Axis]:
        return [axis for mode in self.modes for axis in mode]

    @cached_property
    def steps(self) -> tuple[int, ...]:
        """The elements of the buffer from row to row, and from column to column."""
        return tuple(mode[-1][1] if mode else 0 for mode in self.modes[1:])

    @cached_property
    def _digits(self) -> list[tuple[int, int, int, int]]:
        """Each axis, by falling stride: the stride, its extent, its mode, and its weight there."""
        digits = [
            (stride, extent, number, prod(count for count, _ in mode[place + 1 :]))
            for number, mode in enumerate(self.modes)
            for place, (extent, stride) in enumerate(mode)
        ]
        return sorted(digits, reverse=True)

    def position(self, offset: Int, let: Callable[[str, Int], Int] = lambda _, value: value) -> Position:
        rest = offset - self.offset
        place: list[Int] = [0, 0, 0]
        following: list[Int] = [1, 1, 1]
        conditions = [rest >= 0]
        for stride, extent, mode, weight in self._digits:
            digit, rest = let("digit", rest // stride), rest % stride
            place[mode] += digit * weight
            conditions.append(digit < extent)
            if weight == 1:
                following[mode] = extent - digit
        conditions.append(equal(rest, 0))
        return Position(place[0], place[1], place[2], following[1], following[2], conditions)

    def places(self, input: int, banks: int) -> list[tuple[int, int]]:
        """The bank and the address of each of its pages, in order."""
        assert self.pages is not None
        tiles: Any = (TileIndex(input, *tile) for tile in np.ndindex(self.tiles))
        return [self.pages.place(tile, self.format.tile_bytes, banks) for tile in tiles]  # type: ignore[misc]

    def encode(self, values: NDArray[Any]) -> Bytes:
        """Its pages in order, from its values in order. A lone row that is given 32 times fills its tiles."""
        matrices = values.astype(np.float32).reshape(self.shape[0], -1, self.shape[2])
        return self.format.encode(np.stack(list(map(tilize, matrices)))).reshape(prod(self.tiles), -1)

    def decode(self, pages: Bytes) -> NDArray[np.float32]:
        (matrices, rows, columns), across = self.shape, self.tiles[2]
        padded = untilize(self.format.decode(pages).reshape(-1, across, TILE_VALUES))
        return padded.reshape(matrices, -1, TILE * across)[:, :rows, :columns]


def place_in_tile(row: int, column: int) -> int:
    row, column = row % TILE, column % TILE
    return (row // FACE * 2 + column // FACE) * FACE * FACE + row % FACE * FACE + column % FACE


def _strided(elements: NDArray[np.float32], axes: Sequence[Axis], offset: int) -> NDArray[np.float32]:
    shape, strides = [extent for extent, _ in axes], [stride * elements.itemsize for _, stride in axes]
    return np.ndarray(shape, np.float32, elements, offset * elements.itemsize * all(shape), strides)


def check_exact(name: str, array: NDArray[Any]) -> None:
    if array.dtype.kind in "iu" and array.size and max(-int(array.min()), int(array.max())) >= EXACT_INTEGERS:
        raise InexactIntegerError(
            f"{name} holds integers past 2^24, which are not exact in the f32 that a Tensix core uses"
        )


class Stored(NamedTuple):
    """A tensor whose first element is element `offset` of a buffer. A load takes each element from the last of the
    `stores` that has it, and a store writes to all of them.

    The padding of what `is_clean` is zero. A row that `is_repeated` fills its tiles. A few integers may be known as
    the `values` of the whole buffer.
    """

    format: Format
    stores: tuple[Store, ...]
    tensor: Tensor
    offset: int = 0
    is_clean: bool = False
    is_repeated: bool = False
    overlaps: bool = False  # whether some element is in several stores
    values: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """Of the buffer, as far as the tensor or its stores reach."""
        layouts = (self.tensor.axes, self.offset), *((store.axes, store.offset) for store in self.stores)
        return 1 + max(
            offset + sum(max((extent - 1) * stride, 0) for extent, stride in axes) for axes, offset in layouts
        )

    def encode(self, name: str, array: NDArray[Any]) -> list[Bytes]:
        """The pages of each store, with zeros wherever the tensor is not."""
        if self.tensor.dtype not in FLOATS:
            check_exact(name, array)
        elements = np.zeros(self.size, np.float32)
        with np.errstate(over="ignore"):
            _strided(elements, self.tensor.axes, self.offset)[...] = array
            return [store.encode(_strided(elements, store.axes, store.offset)) for store in self.stores]

    def decode(self, pages: Sequence[Bytes]) -> NDArray[np.float32]:
        elements = np.zeros(self.size, np.float32)
        for store, own in zip(self.stores, pages, strict=True):
            target = _strided(elements, store.axes, store.offset)
            target[...] = store.decode(own).reshape(target.shape)
        return _strided(elements, self.tensor.axes, self.offset)


def arena_of(format: Format) -> str:
    return f"arena_{format.name}"


class Arenas:
    """Hands out interleaved pages. Each format has an arena of its own, since the pages of one are alike."""

    def __init__(self) -> None:
        self.pages: Counter[Format] = Counter()

    def place(self, store: Store, slots: int = 1) -> Store:
        pages = Interleaved(store.tiles, slots, self.pages[store.format], prod(store.tiles))
        self.pages[store.format] += slots * prod(store.tiles)
        return Store(store.format, store.modes, store.offset, pages)

"""Where tensors lie: as the tiles of one matrix, dealt page by page over the DRAM banks or over some cores' L1."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.formats import FACE, TILE, TILE_VALUES, Format, tilize, untilize
from tilewright.dtypes import FLOATS
from tilewright.errors import InputError, SimulationError
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.tile.memory import Bytes
from tilewright.tile.passes.expand import EXACT_INTEGERS


class InexactIntegerError(InputError, SimulationError):
    """An integer, given or computed, is too large for the f32 that holds it."""


class Cores(NamedTuple):
    """A rectangle of workers, in the device's logical coordinates. They are counted row by row."""

    x: int
    y: int
    across: int
    down: int

    @property
    def size(self) -> int:
        return self.across * self.down

    @property
    def each(self) -> list[tuple[int, int]]:
        return [(self.x + index % self.across, self.y + index // self.across) for index in range(self.size)]


class Store(NamedTuple):
    """Element i is at row i // width and column i % width. There is a slot for each of so many inputs in turn.

    In DRAM it starts at `first_page` of its format's arena. On `cores` it follows their control words.
    """

    format: Format
    width: int
    height: int
    slots: int = 1
    first_page: int = 0
    cores: Cores | None = None

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.width, TILE)

    @property
    def pages(self) -> int:
        """Of one slot."""
        return ceil_div(self.height, TILE) * self.tiles_across

    def encode(self, elements: NDArray[Any]) -> Bytes:
        return self.format.encode(tilize(elements.reshape(self.height, self.width))).reshape(self.pages, -1)

    def decode(self, pages: Bytes) -> NDArray[np.float32]:
        tiles = self.format.decode(pages).reshape(-1, self.tiles_across, TILE_VALUES)
        return untilize(tiles)[: self.height, : self.width].flatten()


def place_in_tile(row: int, column: int) -> int:
    row, column = row % TILE, column % TILE
    return (row // FACE * 2 + column // FACE) * FACE * FACE + row % FACE * FACE + column % FACE


class Stored(NamedTuple):
    """A tensor whose first element is element `offset` of a store."""

    store: Store
    tensor: Tensor
    offset: int = 0

    def within(self, elements: NDArray[np.float32]) -> NDArray[np.float32]:
        strides = [stride * elements.itemsize for stride in self.tensor.strides]
        return np.ndarray(
            self.tensor.shape, np.float32, elements, self.offset * elements.itemsize * bool(self.tensor.size), strides
        )

    def encode(self, name: str, array: NDArray[Any]) -> Bytes:
        """The whole store, with zeros wherever the tensor is not."""
        if (
            self.tensor.dtype not in FLOATS
            and array.size
            and max(-int(array.min()), int(array.max())) >= EXACT_INTEGERS
        ):
            raise InexactIntegerError(
                f"{name} holds integers past 2^24, which are not exact in the f32 that a Tensix core uses"
            )
        elements = np.zeros(self.store.height * self.store.width, np.float32)
        with np.errstate(over="ignore"):
            self.within(elements)[...] = array
            return self.store.encode(elements)


class Arenas:
    """Hands out pages. Each format has an arena of its own, since the pages of one are alike."""

    def __init__(self) -> None:
        self.pages: Counter[Format] = Counter()

    def take(self, format: Format, width: int, height: int, slots: int = 1) -> Store:
        store = Store(format, max(width, 1), max(height, 1), slots, self.pages[format])
        self.pages[format] += slots * store.pages
        return store

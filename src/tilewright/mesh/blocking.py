"""The order of a tensor's tiles in its buffers: in blocks, or interleaved page by page as in TT-Metalium."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from numpy.typing import NDArray

from tilewright.layout import Layout
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import MeshTensor, Pair, Role
from tilewright.ops.tensor import ceil_div


@dataclass(frozen=True)
class TileDeal(ABC):
    """It deals `tiles`, by (matrix, row, column), into `buffers` of `buffer_tiles` each."""

    tiles: tuple[int, int, int]

    @property
    @abstractmethod
    def buffers(self) -> int: ...

    @property
    @abstractmethod
    def buffer_tiles(self) -> int: ...

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """From a tile to its place, counting through one buffer after another."""

    @property
    @abstractmethod
    def places(self) -> NDArray[np.int64]:
        """The layout as a table by (matrix, row, column), without the padding."""


@dataclass(frozen=True)
class MeshBlocking(TileDeal):
    """A `grid` of buffers. Each has `t` mblocks of every matrix, an mblock has ublocks, and those have tiles."""

    grid: Pair
    t: int
    mblock: Pair
    ublock: Pair

    @staticmethod
    def expected_by(model: OpModel, role: Role, tensor: MeshTensor, split: Pair) -> "MeshBlocking":
        """A buffer for each band of `split` that the tensor has tiles for, in the pieces that the kernel unpacks."""
        _, rows, columns = tensor.tiles
        height, width = ceil_div(rows, split[0]), ceil_div(columns, split[1])
        t = 1 if role == "right" else gcd(model.t[0], height)
        a = gcd(model.u_kt if role == "right" else model.ublock[0], height // t)
        b = gcd(model.u_kt if role == "left" else model.ublock[1], width)
        grid = ceil_div(rows, height), ceil_div(columns, width)
        return MeshBlocking(tensor.tiles, grid, t, (height // t // a, width // b), (a, b))

    @property
    def buffers(self) -> int:
        return prod(self.grid)

    @property
    def buffer_tiles(self) -> int:
        return self.tiles[0] * self.t * prod(self.mblock) * prod(self.ublock)

    @property
    def layout(self) -> Layout:
        """A tile is (column, row, matrix)."""
        (rows, columns), (m, n), (a, b), size = self.grid, self.mblock, self.ublock, self.buffer_tiles
        block = m * n * a * b
        return Layout(
            ((b, n, columns), (a, m, rows, self.t), self.tiles[0]),
            ((1, a * b, size), (b, n * a * b, columns * size, block), self.t * block),
        )

    @property
    def places(self) -> NDArray[np.int64]:
        matrices, rows, columns = self.tiles
        width = self.grid[1] * self.mblock[1] * self.ublock[1]
        return self.layout.offsets().reshape(matrices, -1, width)[:, :rows, :columns]


@dataclass(frozen=True)
class Interleaved(TileDeal):
    """A tile is a page, and the pages go round the `banks`. So it has one `grid` cell, which lies in all of them."""

    banks: int
    grid = (1, 1)

    @property
    def buffers(self) -> int:
        return self.banks

    @property
    def buffer_tiles(self) -> int:
        return ceil_div(prod(self.tiles), self.banks)

    @property
    def layout(self) -> Layout:
        """A tile is its number, row by row."""
        return Layout((self.banks, self.buffer_tiles), (self.buffer_tiles, 1))

    @property
    def places(self) -> NDArray[np.int64]:
        return self.layout.offsets()[: prod(self.tiles)].reshape(self.tiles)

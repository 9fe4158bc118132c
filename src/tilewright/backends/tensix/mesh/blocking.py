"""The order of a tensor's tiles in memory: in blocks for a queue, or interleaved page by page as in TT-Metalium."""

from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.mesh.legaliser import OpModel, Pair
from tilewright.backends.tensix.mesh.operators import Role, Tensor
from tilewright.layout import Layout
from tilewright.tiling.tensor import ceil_div


class Blocking(NamedTuple):
    """A `grid` of buffers. Each has `t` mblocks of every matrix, an mblock has ublocks, and those have tiles."""

    tiles: tuple[int, int, int]
    grid: Pair
    t: int
    mblock: Pair
    ublock: Pair

    @staticmethod
    def expected_by(model: OpModel, role: Role, tensor: Tensor, least: int) -> "Blocking":
        """A buffer for each core that the tensor has tiles for, in the pieces that the kernel unpacks.

        They are cut narrower if there would be fewer than `least`, as a buffer is only as fast as its bank.
        """
        _, rows, columns = tensor.tiles
        height, width = ceil_div(rows, model.split[0]), ceil_div(columns, model.split[1])
        width = ceil_div(width, ceil_div(least, model.cores))
        t = 1 if role == "right" else gcd(model.t[0], height)
        a = gcd(model.u_kt if role == "right" else model.ublock[0], height // t)
        b = gcd(model.u_kt if role == "left" else model.ublock[1], width)
        grid = ceil_div(rows, height), ceil_div(columns, width)
        return Blocking(tensor.tiles, grid, t, (height // t // a, width // b), (a, b))

    @property
    def buffer_tiles(self) -> int:
        return self.tiles[0] * self.t * prod(self.mblock) * prod(self.ublock)

    @property
    def layout(self) -> Layout:
        """From a tile's (column, row, matrix) to its place, counting through one buffer after another."""
        (rows, columns), (m, n), (a, b), size = self.grid, self.mblock, self.ublock, self.buffer_tiles
        block = m * n * a * b
        return Layout(
            ((b, n, columns), (a, m, rows, self.t), self.tiles[0]),
            ((1, a * b, size), (b, n * a * b, columns * size, block), self.t * block),
        )

    @property
    def places(self) -> NDArray[np.int64]:
        """The layout as a table by (matrix, row, column), without the padding."""
        matrices, rows, columns = self.tiles
        width = self.grid[1] * self.mblock[1] * self.ublock[1]
        return self.layout.offsets().reshape(matrices, -1, width)[:, :rows, :columns]

    def blocked(self, tiles: NDArray[Any]) -> NDArray[Any]:
        """From tiles by (matrix, row, column) to tiles by (buffer, place)."""
        stored = np.zeros((prod(self.grid) * self.buffer_tiles, tiles.shape[-1]), tiles.dtype)
        stored[self.places] = tiles
        return stored.reshape(-1, self.buffer_tiles, tiles.shape[-1])

    def unblocked(self, buffers: NDArray[Any]) -> NDArray[Any]:
        return buffers.reshape(-1, buffers.shape[-1])[self.places]

    def to_interleaved(self, buffers: NDArray[Any], banks: int) -> NDArray[Any]:
        """From tiles by (buffer, place) to tiles by (bank, page)."""
        pages = interleaved(prod(self.tiles), banks).offsets()
        stored = np.zeros((len(pages), buffers.shape[-1]), buffers.dtype)
        stored[pages[: prod(self.tiles)].reshape(self.tiles)] = self.unblocked(buffers)
        return stored.reshape(banks, -1, buffers.shape[-1])

    def from_interleaved(self, stored: NDArray[Any]) -> NDArray[Any]:
        pages = interleaved(prod(self.tiles), len(stored)).offsets()[: prod(self.tiles)]
        return self.blocked(stored.reshape(-1, stored.shape[-1])[pages.reshape(self.tiles)])


def interleaved(pages: int, banks: int) -> Layout:
    """From a tile's number, row by row, to its place, counting through one bank after another."""
    depth = ceil_div(pages, banks)
    return Layout((banks, depth), (depth, 1))

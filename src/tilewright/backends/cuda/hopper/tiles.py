"""Tiles in shared memory as TMA writes them and wgmma reads them."""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd, prod

from tilewright.dtypes import DType
from tilewright.layout import Layout, Swizzle, size
from tilewright.layout.core import concatenate
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.parts import Tile

WIDEST_ROW_BYTES = 128
SWIZZLE_ALIGNMENT = 1024
WARP_ROWS = 16
_DESCRIPTOR_SWIZZLES = {128: 1, 64: 2, 32: 3}


def depths(dtype: DType) -> tuple[int, ...]:
    """The lengths of row that TMA can swizzle, the longest first."""
    return tuple(row_bytes // dtype.itemsize for row_bytes in _DESCRIPTOR_SWIZZLES)


def swizzle(row_elements: int, dtype: DType) -> Swizzle:
    """TMA permutes the 16-byte pieces of each row by the index of its 128-byte line."""
    piece = 16 // dtype.itemsize
    return Swizzle((row_elements // piece).bit_length() - 1, piece.bit_length() - 1, 3)


@dataclass(frozen=True)
class OperandTile:
    """A (row, k) tile made of TMA boxes. Each of `sharers` blocks loads an equal part of its rows."""

    tile: Tile
    k_major: bool
    box_rows: int
    sharers: int

    @property
    def box(self) -> tuple[int, int]:
        """Fastest axis first."""
        depth = self.tile.shape[1]
        return (depth, self.box_rows) if self.k_major else (self.box_rows, depth)

    def repeated(self, *counts: int) -> Tile:
        """Copies of the tile, one after another, with a further mode for each count."""
        one = self.tile.layout
        copies = (Layout(count, size(one) * prod(counts[:mode])) for mode, count in enumerate(counts))
        return replace(self.tile, layout=concatenate(*one.modes, *copies))

    def lines(self, rows: float) -> float:
        """The pieces of memory that TMA reads for so many of the tile's rows."""
        return rows if self.k_major else rows / self.box_rows * self.tile.shape[1]

    @property
    def descriptor(self) -> int:
        """wgmma's matrix descriptor, without the address. It steps between groups of eight swizzled rows."""
        layout, width = self.tile.layout, self.tile.dtype.itemsize
        if self.k_major:
            leading, stride = 16, layout.modes[0](8) * width
        else:
            leading, stride = layout(self.box_rows, 0) * width, layout(0, 8) * width
        return leading // 16 << 16 | stride // 16 << 32 | _DESCRIPTOR_SWIZZLES[self.box[0] * width] << 62


@cache
def operand_tile(name: str, dtype: DType, rows: int, depth: int, k_major: bool, sharers: int) -> OperandTile:
    if k_major:
        box_rows, layout = rows // sharers, Layout((rows, depth), (depth, 1))
    else:
        box_rows = gcd(rows // sharers, WIDEST_ROW_BYTES // dtype.itemsize)
        layout = Layout(((box_rows, rows // box_rows), depth), ((1, box_rows * depth), box_rows))
    tile = Tile(name, "shared memory", dtype, layout, swizzle(depth if k_major else box_rows, dtype))
    return OperandTile(tile, k_major, box_rows, sharers)


@cache
def output_slot(dtype: DType, block_n: int) -> Tile:
    """One warp's rows, as wide as TMA can swizzle and still divide the tile."""
    columns = gcd(block_n, WIDEST_ROW_BYTES // dtype.itemsize)
    return Tile("out", "shared memory", dtype, Layout((WARP_ROWS, columns), (columns, 1)), swizzle(columns, dtype))


@cache
def column_slot(dtype: DType, block_n: int) -> Tile:
    """A warpgroup's rows, which make one swizzled line for each column. Its warps store sixteen columns each."""
    rows = 4 * WARP_ROWS
    layout = Layout((rows, min(64, round_up(block_n, 16))), (1, rows))
    return Tile("out", "shared memory", dtype, layout, swizzle(rows, dtype))


@cache
def inbox(threads: int, quads: int, split: int) -> Tile:
    """Where a block receives partial sums: (value, thread, sender, quad)."""
    shape = (4, threads, split, ceil_div(quads, split))
    return Tile("partial sums", "shared memory", DType.f32, Layout(shape, (1, 4, 4 * threads, 4 * threads * split)))

"""Tiles of 32 × 32 values, and the number formats that they are stored in."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.errors import unknown
from tilewright.layout import Layout
from tilewright.ops.tensor import ceil_div
from tilewright.tile.memory import Bytes

TILE, FACE = 32, 16
TILE_VALUES = TILE * TILE
_EXPONENTS = TILE_VALUES // FACE  # in a block format, each row of a face shares one

Floats: TypeAlias = NDArray[np.float32]
FormatName: TypeAlias = Literal["bf16", "fp32", "bfp8_b", "bfp4_b"]
FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")  # of one to four phases


def tiles_layout(rows: int, columns: int) -> Layout:
    """From (row, column) to the value's index, for tiles that lie row by row, each as four faces."""
    return Layout(
        ((FACE, 2, rows), (FACE, 2, columns)),
        ((FACE, 2 * FACE * FACE, columns * TILE_VALUES), (1, FACE * FACE, TILE_VALUES)),
    )


def tilize(matrix: NDArray[Any]) -> Floats:
    """The matrix padded with zeros, as (rows of tiles, columns of tiles, the values of a tile)."""
    rows, columns = (max(1, ceil_div(extent, TILE)) for extent in matrix.shape)
    whole = np.zeros((rows * TILE, columns * TILE), np.float32)
    whole[: matrix.shape[0], : matrix.shape[1]] = matrix
    return whole.reshape(rows, 2, FACE, columns, 2, FACE).transpose(0, 3, 1, 4, 2, 5).reshape(rows, columns, -1)


def untilize(tiles: Floats) -> Floats:
    rows, columns, _ = tiles.shape
    return tiles.reshape(rows, columns, 2, 2, FACE, FACE).transpose(0, 2, 4, 1, 3, 5).reshape(rows * TILE, -1)


@dataclass(frozen=True)
class Format:
    """`precision` counts significant bits, and `phases` is the least fidelity that multiplies all it can of them."""

    name: str
    tile_bytes: int
    precision: int
    phases: int
    dtype: DType | None = None  # a block format has none

    @property
    def exponent_bytes(self) -> int:
        """They come before a tile's values."""
        return 0 if self.dtype else _EXPONENTS

    @property
    def value_bits(self) -> int:
        return 8 * (self.tile_bytes - self.exponent_bytes) // TILE_VALUES

    @property
    def row_doublings(self) -> list[tuple[tuple[int, ...], int]]:
        """Copies, in turn, that fill a tile with its first row: where each starts, and the bytes that it repeats."""
        face = self.tile_bytes // 4
        return [*(((0, face), face // FACE * rows) for rows in (1, 2, 4, 8)), ((0,), 2 * face)]

    def encode(self, tiles: Floats, by_packer: bool = False) -> Bytes:
        """The bytes of each tile along the last axis. The host and a core's packer round block formats differently."""
        if self.dtype:
            return np.ascontiguousarray(tiles, self.dtype.numpy).view(np.uint8)
        values = tiles.astype(DType.bf16.numpy).astype(np.float32) if by_packer else np.ascontiguousarray(tiles)
        bits = values.view(np.uint32).reshape(*tiles.shape[:-1], _EXPONENTS, FACE)
        own = bits >> 23 & 0xFF
        shared = own.max(axis=-1, keepdims=True)
        significand = np.where(own > 0, bits & 0x7FFFFF | 0x800000, 0) >> np.minimum(shared - own, 31)
        if by_packer:  # ties go away from zero, and bfp4 is bfp8 cut short
            magnitude = np.minimum((significand + (1 << 16)) >> 17, 127) >> (7 - self.precision)
        else:
            magnitude = np.minimum(np.rint(significand / 2.0 ** (24 - self.precision)), 2**self.precision - 1)
        negative = (bits >> 31) * (magnitude > 0)  # a negative zero would decode as minus infinity
        codes = (magnitude + (negative << self.precision)).astype(np.uint8).reshape(tiles.shape)
        if self.precision == 3:
            codes = (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)
        return np.concatenate([shared[..., 0].astype(np.uint8), codes], axis=-1)

    def decode(self, data: Bytes) -> Floats:
        if self.dtype:
            return np.ascontiguousarray(data).view(self.dtype.numpy).astype(np.float32)
        exponents, codes = data[..., :_EXPONENTS, None].astype(np.int32), data[..., _EXPONENTS:]
        if self.precision == 3:
            codes = np.stack([codes & 0xF, codes >> 4], axis=-1)
        codes = codes.reshape(*data.shape[:-1], _EXPONENTS, FACE)
        magnitude = np.ldexp((codes & (2**self.precision - 1)).astype(np.float32), exponents - 126 - self.precision)
        values: Floats = np.where(codes >> self.precision, -magnitude, magnitude)
        return values.reshape(*data.shape[:-1], TILE_VALUES)


BF16 = Format("bf16", 2048, 8, 4, DType.bf16)
FP32 = Format("fp32", 4096, 24, 4, DType.f32)
FORMATS = {each.name: each for each in (BF16, FP32, Format("bfp8_b", 1088, 7, 2), Format("bfp4_b", 576, 3, 1))}


def parse_format(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return FORMATS[name]


def parse_fidelity(name: object) -> int:
    """Its number of phases."""
    for phases, fidelity in enumerate(FIDELITIES, 1):
        if str(name).lower() == fidelity.lower():
            return phases
    raise unknown("fidelity", name, FIDELITIES)


def phases_for(fidelity: str | None, *formats: str) -> int:
    """With no fidelity named, the fewest that multiply all they can of operands in these formats."""
    return max(FORMATS[each].phases for each in formats) if fidelity is None else parse_fidelity(fidelity)

"""Layouts: functions from coordinates to offsets, in CuTe's notation and under its names."""

from tilewright.layout import parser, pictures  # noqa: F401  # they give layouts `parse` and their drawings
from tilewright.layout.algebra import coalesce, complement, composition, cosize, left_inverse, right_inverse, size
from tilewright.layout.banks import bank_conflicts, find_padding, find_swizzle
from tilewright.layout.copy_solver import find_copy
from tilewright.layout.core import Layout
from tilewright.layout.formats import from_format, to_format
from tilewright.layout.mma import TiledMMA, contiguous_permutation
from tilewright.layout.slices import local_partition, local_tile
from tilewright.layout.swizzle import Swizzle
from tilewright.layout.tiled_copy import (
    TiledCopy,
    make_tiled_copy,
    make_tiled_copy_A,
    make_tiled_copy_B,
    make_tiled_copy_C,
)
from tilewright.layout.tiling import (
    blocked_product,
    logical_divide,
    logical_product,
    raked_product,
    tile_to_shape,
    tiled_divide,
    zipped_divide,
)

__all__ = [
    "Layout",
    "Swizzle",
    "TiledCopy",
    "TiledMMA",
    "bank_conflicts",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "contiguous_permutation",
    "cosize",
    "find_copy",
    "find_padding",
    "find_swizzle",
    "from_format",
    "left_inverse",
    "local_partition",
    "local_tile",
    "logical_divide",
    "logical_product",
    "make_tiled_copy",
    "make_tiled_copy_A",
    "make_tiled_copy_B",
    "make_tiled_copy_C",
    "raked_product",
    "right_inverse",
    "size",
    "tile_to_shape",
    "tiled_divide",
    "to_format",
    "zipped_divide",
]

"""Layouts: functions from coordinates to offsets, in CuTe's notation and under its names."""

from tilewright.layout import parser, pictures  # noqa: F401  # they give layouts `parse` and their drawings
from tilewright.layout.algebra import coalesce, complement, composition, cosize, left_inverse, right_inverse, size
from tilewright.layout.banks import bank_conflicts, find_padding, find_swizzle
from tilewright.layout.core import Layout
from tilewright.layout.formats import from_format, to_format
from tilewright.layout.mma import TiledMMA, contiguous_permutation
from tilewright.layout.swizzle import Swizzle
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
    "TiledMMA",
    "bank_conflicts",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "contiguous_permutation",
    "cosize",
    "find_padding",
    "find_swizzle",
    "from_format",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "raked_product",
    "right_inverse",
    "size",
    "tile_to_shape",
    "tiled_divide",
    "to_format",
    "zipped_divide",
]

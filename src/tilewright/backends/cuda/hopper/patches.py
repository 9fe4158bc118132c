"""Convolution from patches: each 8 × 8 square of output pixels loads its inputs once, for all the taps.

im2col reads a pixel again for each tap, which is what limits layers of few channels. wgmma takes its rows
in groups of eight, any distance apart, so a square's lines can be read in place within its patch, and a
tap is only an offset. The filters stay in shared memory throughout.
"""

from dataclasses import dataclass
from math import prod

from tilewright.backends.cuda.gemm import Im2col
from tilewright.backends.cuda.hopper.tiles import SWIZZLE_ALIGNMENT, OperandTile, swizzle
from tilewright.dtypes import DType
from tilewright.layout import Layout
from tilewright.ops.contraction import Contraction
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.tile.parts import Tile

SQUARE, _LONGEST_BOX = 8, 256


def squares(conv: Contraction) -> tuple[int, int, int]:
    """Images, and the squares down and across each."""
    images, _, lines, pixels = conv.out.shape
    return images, ceil_div(lines, SQUARE), ceil_div(pixels, SQUARE)


@dataclass(frozen=True)
class Patches:
    gather: Im2col
    dtype: DType
    block_k: int

    def __post_init__(self) -> None:
        require(self.gather.horizontal.stride == 1, "patches need a horizontal stride of 1")
        require(max(self.box) <= _LONGEST_BOX, f"a patch of {self.box[1:]} pixels is over TMA's {_LONGEST_BOX}")

    @property
    def box(self) -> tuple[int, int, int]:
        """Channels, pixels across and lines."""
        g = self.gather
        windows = zip((g.vertical, g.horizontal), g.taps, strict=True)
        lines, across = (window.reach(SQUARE, taps) for window, taps in windows)
        return self.block_k, across, lines

    @property
    def nbytes(self) -> int:
        return prod(self.box) * self.dtype.itemsize

    def tile(self, squares: int) -> OperandTile:
        """(row, k, tap). Rows and taps overlap in memory."""
        g, (depth, across, _) = self.gather, self.box
        line, square = across * depth, round_up(self.nbytes, SWIZZLE_ALIGNMENT) // self.dtype.itemsize
        layout = Layout(
            ((SQUARE, SQUARE, squares), depth, g.taps[::-1]),
            ((depth, g.vertical.stride * line, square), 1, (g.horizontal.dilation * depth, g.vertical.dilation * line)),
        )
        tile = Tile("a", "shared memory", self.dtype, layout, swizzle(depth, self.dtype))
        return OperandTile(tile, k_major=True, box_rows=SQUARE * SQUARE, sharers=1)

    @property
    def filter_tiles(self) -> tuple[int, int]:
        """Taps, and steps in each."""
        return prod(self.gather.taps), ceil_div(self.gather.channels, self.block_k)

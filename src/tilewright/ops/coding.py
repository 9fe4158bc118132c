"""How quantised weights lie in memory. One packing serves every M, and every machine that reads it.

Columns come in panels of 64, and depth in groups. A panel is its groups in order, so it is read as one stream. A group
is a row of f32 scales, a row of f32 zero points if there are any, and then rows of one byte for each column. A byte
holds one step of depth or, in the 4-bit formats, two, with the first in its low half. The codes are signed
bytes, unsigned halves, e4m3 or e2m1.
"""

from typing import Literal, TypeAlias

from tilewright.hardware.machine import Count, Record
from tilewright.layout.core import ceil_div

PANEL = 64
SCALE_BLOCK = 128  # steps of depth that an 8-bit operand's scale may serve, and columns of b where they too share it
LEAST_SCALE = 2.0**-126  # of activations that are all zero
Format: TypeAlias = Literal["int8", "int4", "fp8", "mxfp4"]


class Coding(Record, frozen=True):
    """weight = (code − zero) · scale, with a scale and a zero point for each `group` steps of each column.

    Unless it `has_zeros`, they are all the usual one. Whole ones are integers that a signed byte holds, and so come off
    the codes exactly in 16 bits.
    """

    format: Format
    group: Count
    has_zeros: bool = False
    has_whole_zeros: bool = True

    @property
    def steps_in_byte(self) -> int:
        return 2 if self.format in ("int4", "mxfp4") else 1

    @property
    def usual_zero(self) -> int:
        return 8 if self.format == "int4" else 0

    @property
    def header_bytes(self) -> int:
        return 4 * PANEL * (1 + self.has_zeros)

    @property
    def group_bytes(self) -> int:
        return self.header_bytes + PANEL * ceil_div(self.group, self.steps_in_byte)

    def suits_wgmma(self, k: int) -> bool:
        """A stage must be whole groups of whole instructions, or lie within one group."""
        is_cut_evenly = self.group % SCALE_BLOCK == 0 or SCALE_BLOCK % self.group == 0 or self.group >= k
        return self.has_whole_zeros and self.group % 16 == 0 and is_cut_evenly

    def nbytes(self, n: int, k: int) -> int:
        return ceil_div(n, PANEL) * ceil_div(k, self.group) * self.group_bytes

    def __str__(self) -> str:
        return f"{self.format} in groups of {self.group}{' with zero points' if self.has_zeros else ''}"

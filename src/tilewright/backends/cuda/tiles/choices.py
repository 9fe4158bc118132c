"""The free decisions of a tile program's kernel. Each loop adds the size of its tiles."""

from typing import Annotated, Literal

from msgspec import Meta

from tilewright.hardware.machine import Count
from tilewright.planning.schedule import Choices


class GpuTileChoices(Choices, frozen=True, kw_only=True):
    kernel: Literal["wgmma", "mma_sync"] = "mma_sync"  # for products of 16-bit floats
    consumers: Count = 1  # warpgroups that share a tile by rows
    across: Count = 4  # without products, the threads that share a row
    blocks_per_sm: Count = 1  # with products, that stay resident
    stages: Annotated[int, Meta(ge=0)] = 0  # of the rings in innermost loops, or 0 for as many as fit
    rotate: bool = False  # a loop's last product overlaps the next iteration's arithmetic
    turns: bool = False  # and the consumers issue their products in turn
    pair: bool = False  # two blocks take neighbouring rows, and multicast the operands that they share
    prefetch: bool = True  # the producer fetches what epilogues and masks read, too
    repack: bool = False  # factors that are not aligned to 16 bytes are copied first
    splits: Count = 1  # the parts of a loop that has a merge

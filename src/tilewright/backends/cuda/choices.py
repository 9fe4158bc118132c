"""What may be chosen on an NVIDIA GPU."""

from typing import Annotated, Literal

from msgspec import Meta

from tilewright.hardware.machine import Count
from tilewright.tiling.schedule import Choices


class GpuChoices(Choices, frozen=True, kw_only=True):
    kernel: Literal["wgmma", "gemv", "diagonal", "direct", "portable"] = "wgmma"
    block_m: Count
    block_n: Count
    block_k: Count = 64
    stages: Count = 1
    slots: Annotated[int, Meta(ge=0)] = 0  # each warp's staging tiles for the output; 0 stores from registers
    group_m: Count = 1
    group_n: Count = 1
    split_k: Count = 1
    shards: Count = 1  # cuts k among blocks that leave their sums in memory, for a second launch to add
    pingpong: bool = False
    swap: bool = False  # computes outᵀ = b · aᵀ, so that a small m becomes the instruction's narrow side
    patches: bool = False  # a convolution loads each pixel once for all taps, and keeps its filters resident
    resident: bool = False  # a block loads all of b once, and keeps it for each of its tiles
    permute: bool = False  # gives each thread of the portable kernel adjacent columns, for wide stores
    widen: bool = False  # multiplies fp32 on the fp64 tensor cores
    dependent_launch: bool = True

"""What may be chosen for each family of an NVIDIA GPU's contraction kernels."""

from typing import Annotated, ClassVar

from msgspec import Meta

from tilewright.hardware.machine import Count
from tilewright.planning.schedule import Choices


class LaunchChoices(Choices, frozen=True, kw_only=True):
    dependent_launch: bool = True  # programmatic dependent launch: set up while the kernel before is ending


class GpuChoices(LaunchChoices, frozen=True):
    block_m: Count
    block_n: Count


class MainloopChoices(GpuChoices, frozen=True):
    block_k: Count = 64
    stages: Count = 1


class WgmmaChoices(MainloopChoices, frozen=True):
    SELECTED_BY: ClassVar = {"kernel": "wgmma"}
    slots: Annotated[int, Meta(ge=0)] = 0  # each warp's staging tiles for the output; 0 stores from registers
    group_m: Count = 1
    group_n: Count = 1
    split_k: Count = 1  # within a cluster
    shards: Count = 1  # split-K through the workspace, whose partial sums a second launch adds
    pingpong: bool = False
    swap: bool = False  # computes outᵀ = b · aᵀ, so that a small m becomes the instruction's narrow side
    patches: bool = False  # a convolution loads each pixel once for all taps, and keeps its filters resident
    resident: bool = False  # a block loads all of b once, and keeps it for each of its tiles
    # Each warpgroup's staging tiles for an output that is dense down the kernel's columns, as under `swap`
    column_slots: Annotated[int, Meta(ge=0)] = 0
    stream_k: Annotated[int, Meta(ge=0)] = 0  # the pieces of each tile of the last wave that idle blocks take
    batch_invariant: bool = False


class GemvChoices(MainloopChoices, frozen=True):
    SELECTED_BY: ClassVar = {"kernel": "gemv"}


class DiagonalChoices(GpuChoices, frozen=True):
    SELECTED_BY: ClassVar = {"kernel": "diagonal"}


class DirectChoices(GpuChoices, frozen=True):
    SELECTED_BY: ClassVar = {"kernel": "direct"}


class PortableChoices(MainloopChoices, frozen=True):
    SELECTED_BY: ClassVar = {"kernel": "portable"}
    shards: Count = 1
    permute: bool = False  # gives each thread adjacent columns, for wide stores
    widen: bool = False  # multiplies fp32 on the fp64 tensor cores
    batch_invariant: bool = False

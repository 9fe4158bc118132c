"""The free decisions of a matmul or a convolution on Ascend."""

from typing import Literal

from tilewright.hardware.machine import Count
from tilewright.planning.schedule import Choices


class AscendChoices(Choices, frozen=True):
    block_m: Count  # the tile in L0C
    block_n: Count
    block_k: Count  # of one step in L0A and L0B
    chunk: Count  # the channels of one load into L1, which for a matmul is its k
    stages: Literal[1, 2]  # in L1
    cores: Count
    within_row: bool = False  # whether a tile's pixels lie in one row, so that L1 need not hold whole rows

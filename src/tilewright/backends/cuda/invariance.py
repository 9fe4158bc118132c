"""Batch invariance: schedules under which the bits of a row do not depend on how many rows there are.

A tile's shape does not change the order of a sum, and nor does `swap`. So it is enough that the instruction follows
from the type and the filter alone, and that one block takes each sum from its first term to its last.
"""

from tilewright.backends.cuda.choices import PortableChoices, WgmmaChoices
from tilewright.backends.cuda.gemm import product
from tilewright.backends.cuda.hopper.tiling import why_not_im2col
from tilewright.backends.cuda.instructions import suits_wgmma
from tilewright.hardware.machine import Gpu
from tilewright.ops.contraction import Contraction
from tilewright.planning.schedule import require


def check(problem: Contraction, machine: Gpu, choices: WgmmaChoices | PortableChoices) -> None:
    if isinstance(choices, WgmmaChoices):
        is_in_order = choices.split_k == choices.shards == 1 and not (choices.stream_k or choices.patches)
        require(is_in_order, "batch_invariant goes with neither split_k, shards, stream_k nor patches")
        return
    gather = product(problem).gather
    has_wgmma = machine.capability == 90 and suits_wgmma(problem) and not (gather and why_not_im2col(gather))
    require(not has_wgmma, "batch_invariant takes the wgmma kernel wherever that applies")
    require(choices.shards == 1 and not choices.widen, "batch_invariant goes with neither shards nor widen")

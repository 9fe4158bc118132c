"""A tiling for the wgmma kernel, with its price and its launch."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.cuda.hopper import cost, emit
from tilewright.backends.cuda.hopper.tiling import HopperTiling
from tilewright.backends.cuda.launch import Launch
from tilewright.planning.schedule import Price


@dataclass(frozen=True)
class HopperSchedule(HopperTiling):
    @cached_property
    def price(self) -> Price:
        return cost.price(self)

    def launch(self) -> Launch:
        return emit.launch(self)

"""Which thread holds which element. All tiles of a kernel share one layout for each side, so none needs converting."""

from dataclasses import dataclass
from functools import cache, cached_property

from tilewright.layout import Layout, coalesce, composition, size
from tilewright.layout.atoms import wgmma_accumulator
from tilewright.layout.core import concatenate, from_leaves
from tilewright.ops.tensor import ceil_div

WARP, WARPGROUP, ATOM_ROWS = 32, 128, 64


@dataclass(frozen=True)
class SideLayout:
    """A thread holds the positions `threads(thread) + run(value)`, and the same again in every `period`."""

    threads: Layout
    run: Layout
    period: int

    @property
    def layout(self) -> Layout:
        """From (thread, value). Its last mode runs on."""
        return concatenate(self.threads, concatenate(self.run, Layout(2, self.period)))

    @cached_property
    def run_length(self) -> int:
        return size(self.run)

    def values(self, extent: int) -> int:
        return ceil_div(extent, self.period) * self.run_length

    @cached_property
    def shuffles(self) -> list[int]:
        """The bits of a lane's number that move it along this side."""
        return [1 << bit for bit in range(5) if self.threads(1 << bit)]

    @cached_property
    def warp_starts(self) -> list[int]:
        """Evenly spaced. A reduction has one partial result from each."""
        return sorted({self.threads(first) for first in range(0, size(self.threads), WARP)})


Sides = tuple[SideLayout, SideLayout]


@cache
def accumulator_sides(consumers: int) -> Sides:
    """Those of wgmma's result, with the consumers one below another. Each warp's part is also mma.sync's."""
    shape, sides = (ATOM_ROWS, 8), []
    for strides, step, period in ((1, 0), ATOM_ROWS, ATOM_ROWS * consumers), ((0, 1), 0, shape[1]):
        threads, values = composition(Layout(shape, strides), wgmma_accumulator(shape[1])).modes
        run = from_leaves([leaf for leaf in coalesce(values).leaves if leaf[1]])
        sides.append(SideLayout(concatenate(threads, Layout(consumers, step)), run, period))
    return sides[0], sides[1]


@cache
def coalesced_sides(threads: int, across: int, run: int) -> Sides:
    """`across` neighbouring threads share a row, in runs of adjacent elements."""
    shape = across, threads // across
    rows = SideLayout(Layout(shape, (0, 1)), Layout(1, 0), threads // across)
    return rows, SideLayout(Layout(shape, (run, 0)), Layout(run, 1), across * run)

"""XOR swizzles, which spread a column over the banks of shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from tilewright.errors import InputError
from tilewright.layout.core import Coordinate, IntTuple, Layout, integer, notebook_svg, span

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Offsets = TypeVar("Offsets", int, "NDArray[np.int64]")

_MAX_BIT = 62
_MAX_SEARCHED = 1 << 20


@dataclass(frozen=True, slots=True)
class Swizzle:
    """XORs the `bits` bits that start at bit `base + shift` into those that start at bit `base`.

    A negative `shift` swaps the roles: the bits at `base` go into those at `base - shift`.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        bits, base, shift = (integer(getattr(self, name), f"a swizzle's {name}") for name in ("bits", "base", "shift"))
        if min(bits, base) < 0 or bits + base + abs(shift) > _MAX_BIT:
            raise InputError(f"{self} must work on bits 0 to {_MAX_BIT - 1}, as Sw<3,3,3> does")
        if abs(shift) < bits:
            raise InputError(f"{self} reads bits that it writes: the shift must be at least {bits}")

    def __call__(self, offset: Offsets) -> Offsets:
        mask = ((1 << self.bits) - 1) << self.base
        return offset ^ (offset >> self.shift & mask if self.shift >= 0 else (offset & mask) << -self.shift)

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"


@dataclass(frozen=True, slots=True)
class SwizzledLayout:
    """`swizzle(offset + layout(c))`, which CuTe prints as `Sw<3,3,3> o _0 o layout`."""

    swizzle: Swizzle
    layout: Layout
    offset: int = 0

    @property
    def shape(self) -> IntTuple:
        return self.layout.shape

    def __call__(self, *coordinate: Coordinate) -> int | SwizzledLayout:
        kept, offset = self.layout.slice(*coordinate)
        offset += self.offset
        return self.swizzle(offset) if kept.shape == () else replace(self, layout=kept, offset=offset)

    def offsets(self) -> NDArray[np.int64]:
        if abs(self.offset) + span(self.layout) >= 2**63:
            raise InputError(f"the offsets of {self} do not fit in 64 bits")
        return self.swizzle(self.layout.offsets() + self.offset)

    def span(self) -> int:
        """One past the highest offset, which can exceed the unswizzled figure that C++ reports."""
        if not (length := span(self.layout)):
            return 0
        highest = self.offset + length - 1
        # The swizzle keeps each aligned block in place, so only the last block matters.
        start = highest & -(1 << self.swizzle.base + self.swizzle.bits + max(0, -self.swizzle.shift))
        reached = {highest}
        for extent, stride in self.layout.leaves:
            if step := abs(stride):
                if len(reached) * min(extent, 1 + (highest - start) // step) > _MAX_SEARCHED:
                    raise InputError(f"{self} moves too many offsets for its cosize to be searched")
                reached = {x for top in reached for x in range(top, max(start - 1, top - extent * step), -step)}
        return 1 + max(map(self.swizzle, reached))

    def __str__(self) -> str:
        return f"{self.swizzle} o {self.offset} o {self.layout}"

    def _repr_svg_(self) -> str | None:
        return notebook_svg(self)

"""Two-dimensional convolution."""

from __future__ import annotations

from math import prod
from typing import Any, TypeVar

from tilewright.hardware.machine import Count, Record
from tilewright.ops.contraction import Contraction

CHANNELS_LAST = (0, 2, 3, 1)  # the axes of (N, C, H, W), slowest first


Number = TypeVar("Number", int, float)  # a price takes the average tile


class Window(Record, frozen=True):
    """How a filter slides along one axis of an image."""

    stride: Count = 1
    dilation: Count = 1
    before: int = 0
    after: int = 0

    def positions(self, extent: int, taps: int) -> int:
        return (extent + self.before + self.after - (taps - 1) * self.dilation - 1) // self.stride + 1

    def reach(self, positions: Number, taps: int) -> Number:
        """The extent of the image that so many adjacent positions read."""
        return (positions - 1) * self.stride + (taps - 1) * self.dilation + 1

    def source(self, position: Any, tap: Any) -> Any:
        """The index in the image under a tap of the filter. Outside the image it is padding."""
        return position * self.stride + tap * self.dilation - self.before


class Conv(Contraction, frozen=True, tag="conv"):
    """`a` is the images (N, C, H, W), `b` the filters (K, C / groups, R, S), `out` is (N, K, P, Q)."""

    vertical: Window = Window()
    horizontal: Window = Window()
    groups: Count = 1

    def __post_init__(self) -> None:
        (images, channels, height, width), (filters, _, r, s) = self.a.shape, self.b.shape
        p, q = self.vertical.positions(height, r), self.horizontal.positions(width, s)
        self._check_shapes((filters, channels // self.groups, r, s), (images, filters, p, q))

    @property
    def extents(self) -> tuple[int, int, int, int]:
        images, filters, p, q = self.out.shape
        return self.groups, images * p * q, filters // self.groups, prod(self.b.shape[1:])

    def __str__(self) -> str:
        images, filters = ("x".join(map(str, tensor.shape)) for tensor in (self.a, self.b))
        stride = f"{self.vertical.stride}x{self.horizontal.stride}"
        v, h = self.vertical, self.horizontal
        pads = (v.before, v.after, h.before, h.after)
        is_symmetric = pads[0::2] == pads[1::2]
        padding = f"{v.before}x{h.before}" if is_symmetric else "{}+{}x{}+{}".format(*pads)
        details = [f"stride {stride}"]
        if any(pads):
            details.append(f"padding {padding}")
        if (v.dilation, h.dilation) != (1, 1):
            details.append(f"dilation {v.dilation}x{h.dilation}")
        if self.groups != 1:
            details.append(f"{self.groups} groups")
        return f"conv {images} with {filters}, {', '.join(details)}, {self.types}"

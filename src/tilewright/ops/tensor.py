"""A tensor without its data."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.hardware.machine import Count, Record
from tilewright.layout import Layout
from tilewright.layout.core import ceil_div as ceil_div
from tilewright.layout.core import round_up as round_up
from tilewright.ops.coding import Coding
from tilewright.sizes import gcd

_ADDRESS_BITS = 58
MAX_ALIGNMENT = 16  # no kernel depends on more, so more would only split the caches


# An axis that several tensors share: its extent, and the stride of each.
Axis: TypeAlias = tuple[int, tuple[int, ...]]


class Tensor(Record, frozen=True, omit_defaults=True):
    """Strides count elements, and may be zero or negative. `alignment` divides the first element's address.

    Prepacked weights have a `panel`: that many rows are interleaved, and the strides hold within a panel.
    Quantised ones also have a `coding`, which alone says where they lie, matrix after matrix. They take the `dtype`
    of what they multiply.
    """

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: Count = MAX_ALIGNMENT
    panel: int = 0
    coding: Coding | None = None

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides) or any(extent < 0 for extent in self.shape):
            raise InputError(f"shape {self.shape} and strides {self.strides} describe no tensor")
        if sum((extent or 1) * (abs(stride) or 1) for extent, stride in self.axes) >= 1 << _ADDRESS_BITS:
            raise InputError(f"a tensor of shape {self.shape} spans over the limit of 2^{_ADDRESS_BITS} elements")

    @staticmethod
    def dense(dtype: DType, shape: Sequence[int], order: Sequence[int] = (), pitch_multiple: int = 1) -> Tensor:
        """Axes lie in `order`, slowest first, and the fastest is padded to `pitch_multiple` elements."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = stride
            stride = round_up(stride * max(shape[axis], 1), pitch_multiple)
        return Tensor(dtype, tuple(shape), tuple(strides))

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def distinct_bytes(self) -> int:
        """The bytes to read, counting a broadcast element once."""
        if self.coding:
            return self.coding.nbytes(*self.shape[-2:]) * prod(extent for extent, step in self.axes[:-2] if step)
        extents = (extent if stride else min(extent, 1) for extent, stride in self.axes)
        return prod(extents) * self.dtype.itemsize

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def ends(self) -> tuple[int, int]:
        """The bytes that the elements lie between, from the first element's address."""
        if not self.size:
            return 0, 0
        if self.coding:
            return 0, self.distinct_bytes
        reaches = [(extent - 1) * stride * self.dtype.itemsize for extent, stride in self.axes]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + self.dtype.itemsize

    @property
    def span(self) -> range:
        return range(*self.ends)

    @property
    def span_bytes(self) -> int:
        start, stop = self.ends
        return stop - start

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] <= 1

    def row_alignment(self, axis: int) -> int:
        """The bytes that divide the address of every row along `axis`."""
        axis %= len(self.shape)
        steps = (stride for other, (extent, stride) in enumerate(self.axes) if other != axis and extent > 1)
        return gcd(self.alignment, *(stride * self.dtype.itemsize for stride in steps))

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> Tensor:
        return replace(self, shape=tuple(axis[0] for axis in axes), strides=tuple(axis[1] for axis in axes))

    @property
    def unbroadcast(self) -> Tensor:
        """With one element along each axis that repeats."""
        return self.with_axes([(extent if stride else 1, stride) for extent, stride in self.axes])

    def permuted(self, *order: int) -> Tensor:
        return self.with_axes([self.axes[axis] for axis in order])

    def broadcast(self, shape: Sequence[int]) -> Tensor | None:
        """This tensor stretched to `shape` by NumPy's rules, or None if it does not stretch."""
        axes = [(1, 0)] * (len(shape) - len(self.shape)) + self.axes
        if len(axes) > len(shape) or any(own not in (1, full) for (own, _), full in zip(axes, shape, strict=True)):
            return None
        return self.with_axes([(full, stride * (own == full)) for (own, stride), full in zip(axes, shape, strict=True)])


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """The fewest axes that walk several tensors of one shape together."""
    merged: list[Axis] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if merged and merged[-1][1] == tuple(step * extent for step in steps):
            merged[-1] = (merged[-1][0] * extent, tuple(steps))
        elif extent != 1:
            merged.append((extent, tuple(steps)))
    return merged

"""Buffers, and strided views of them. Reshapes, transposes, slices and broadcasts are views, never nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import gcd, prod
from secrets import token_bytes
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.graph.checks import Check
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div, merge_axes
from tilewright.sizes import factor_of, is_always_equal, is_open

Sizes: TypeAlias = Sequence[int]  # an operator's extents, strides or axes


@dataclass(eq=False)
class Constant:
    """A buffer's elements, as `load` gives them. Equal keys mean equal elements."""

    key: bytes = field(default_factory=lambda: token_bytes(16))
    load: Callable[[], NDArray[Any]] | None = None


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. It is written in full before it is read, and never again.

    One that has a `fault` is written only if a check fails, with the value to blame. The runtime then raises.
    One that has `sizes` holds those few integers, such as a shape, some of which are known only when a call is made.
    """

    name: str
    dtype: DType
    size: int
    alignment: int = MAX_ALIGNMENT
    constant: Constant | None = None
    fault: Check | None = None
    sizes: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class View(NamedTuple):
    """Strides and the offset count elements. An axis of one element has stride 0, so equal views compare equal."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def allocate(name: str, tensor: Tensor, constant: Constant | None = None, offset: int = 0) -> View:
        """A new buffer that holds `tensor`, `offset` elements in."""
        itemsize, (start, stop) = tensor.dtype.itemsize, tensor.ends
        offset -= start // itemsize
        buffer = Buffer(
            name, tensor.dtype, offset + stop // itemsize, gcd(tensor.alignment, factor_of(start)), constant
        )
        return View(buffer, (), ()).with_axes(tensor.axes, offset)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def is_constant(self) -> bool:
        """Whether all is known of its values, save perhaps how often they repeat."""
        return self.buffer.constant is not None and not is_open(self.offset, [axis for axis in self.axes if axis[1]])

    @property
    def is_open(self) -> bool:
        """Whether its place depends on the sizes of a call."""
        return is_open(self[1:])

    @property
    def tensor(self) -> Tensor:
        alignment = gcd(self.buffer.alignment, factor_of(self.offset) * self.dtype.itemsize)
        return Tensor(self.dtype, self.shape, self.strides, alignment)

    @property
    def repeats(self) -> tuple[int, ...]:
        """The axes along which it is broadcast."""
        return tuple(axis for axis, (extent, stride) in enumerate(self.axes) if extent > 1 and not stride)

    @property
    def has_distinct_elements(self) -> bool:
        """By a quick test, which a flipped view fails."""
        reach = 1
        for extent, stride in sorted((axis for axis in self.axes if axis[0] > 1), key=lambda axis: axis[1]):
            if stride < reach:
                return False
            reach += (extent - 1) * stride
        return bool(self.size)

    def with_axes(self, axes: Sequence[tuple[int, int]], moved: int = 0) -> View:
        strides = tuple([stride if extent > 1 else 0 for extent, stride in axes])
        return View(self.buffer, tuple([extent for extent, _ in axes]), strides, self.offset + moved)

    def axis(self, axis: int, new_axes: int = 0) -> int:
        """A valid axis counted from the front, among this view's and some new ones."""
        rank = max(self.rank + new_axes, 1)
        if not -rank <= axis < rank:
            raise InputError(f"axis {axis} is out of range for shape {self.shape}")
        return axis % rank

    def permute(self, order: Sequence[int]) -> View:
        order, axes = [self.axis(axis) for axis in order], self.axes
        if sorted(order) != list(range(self.rank)):
            raise InputError(f"{order} is no order of the axes of shape {self.shape}")
        return self.with_axes([axes[axis] for axis in order])

    def swap(self, first: int = -2, second: int = -1) -> View:
        axes = self.axes
        if axes:
            axes[first], axes[second] = axes[second], axes[first]
        return self.with_axes(axes)

    def broadcast(self, shape: Sequence[int]) -> View:
        if self.rank == len(shape) and self.shape == shape:
            return self
        stretched = self.tensor.broadcast(shape)
        if stretched is None:
            raise InputError(f"shape {self.shape} does not broadcast to {tuple(shape)}")
        return self.with_axes(stretched.axes)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> View:
        """By Python's rules, so it never leaves the view."""
        axis, axes = self.axis(axis), self.axes
        extent, stride = axes[axis]
        if not (step := int(step)):
            raise InputError("the step of a slice must not be 0")
        lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)
        first, last = (
            default if index is None else max(index + extent, lowest) if index < 0 else min(index, highest)
            for index, default in zip((start, stop), (lowest, highest)[:: 1 if step > 0 else -1], strict=True)
        )
        count = max(ceil_div(last - first, step), 0)
        axes[axis] = (count, stride * step)
        return self.with_axes(axes, first * stride if count else 0)

    def flip(self, axis: int) -> View:
        return self.slice(axis, None, None, -1)

    def select(self, axis: int, index: int) -> View:
        axis = self.axis(axis)
        extent, stride = (axes := self.axes).pop(axis)
        if not -extent <= index < extent:
            raise InputError(f"index {index} is out of range for axis {axis} of shape {self.shape}")
        return self.with_axes(axes, (index + extent if index < 0 else index) * stride)

    def unsqueeze(self, *positions: int) -> View:
        axes = self.axes
        for position in sorted(self.axis(position, len(positions)) for position in positions):
            axes.insert(position, (1, 0))
        return self.with_axes(axes)

    def without(self, dropped: Sequence[int]) -> View:
        """At index 0 of the `dropped` axes."""
        return self.with_axes([pair for axis, pair in enumerate(self.axes) if axis not in dropped])

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if only a copy could take that shape."""
        if prod(shape) != self.size or any(extent < 0 for extent in shape):
            raise InputError(f"cannot reshape {self.shape} to {tuple(shape)}")
        runs, axes = merge_axes(self.shape, [self.strides]), []
        left, stride = 1, 0
        for extent in reversed(shape):
            if self.size and extent > 1:
                if left == 1:
                    left, (stride,) = runs.pop()
                if left % extent:
                    return None
                left //= extent
            axes.append((extent, stride))
            stride *= extent
        return self.with_axes(axes[::-1])

    def through(self, written: View, other: View) -> View | None:
        """Where `written` and `other` share their indices, the elements of `other` that match this view's.

        This view and `written` are of one buffer. Axes that only `other` has come last, unchanged. The answer is
        None if this view leaves `written`, or the matches do not lie on even strides.
        """
        if is_always_equal(self, written) and not self.repeats:
            return other
        moving = sorted(
            (axis for axis, stride in enumerate(written.strides) if stride), key=written.strides.__getitem__
        )
        pairs = [[view.strides[axis] for axis in reversed(moving)] for view in (written, other)]
        places = merge_axes([written.shape[axis] for axis in reversed(moving)], pairs)
        lowest, highest, steps = [0] * len(places), [0] * len(places), []
        # The offset is one more axis, taken at index 1 alone.
        for first, last, distance in [(1, 1, self.offset - written.offset), *((0, e - 1, s) for e, s in self.axes)]:
            sign, rest, step = (-1 if distance < 0 else 1), abs(distance), 0
            for place, (_, (stride, other_stride)) in enumerate(places):
                digit, rest = divmod(rest, stride)
                step += sign * digit * other_stride
                lowest[place] += min(sign * digit * first, sign * digit * last)
                highest[place] += max(sign * digit * first, sign * digit * last)
            if rest:
                return None
            steps.append(step)
        if min(lowest, default=0) < 0 or any(high >= extent for high, (extent, _) in zip(highest, places, strict=True)):
            return None
        return other.with_axes([*zip(self.shape, steps[1:], strict=True), *other.axes[written.rank :]], steps[0])

    def is_rearrangement_of(self, other: View) -> bool:
        """Whether both cover the same elements, this one each just once."""

        def runs(view: View) -> list[tuple[int, tuple[int, ...]]]:
            axes = sorted((pair for pair in view.axes if pair[1]), key=lambda pair: -pair[1])
            return merge_axes([extent for extent, _ in axes], [[stride for _, stride in axes]])

        return not self.repeats and self.offset == other.offset and runs(self) == runs(other)


def memory_order(strides: Sequence[int]) -> list[int]:
    """Axes from the slowest to the fastest. One that has no stride stays just outside the axis after it."""
    keys, key = [], 0
    for stride in reversed(strides):
        keys.append(key := abs(stride) or key)
    return sorted(range(len(strides)), key=lambda axis: -keys[~axis])

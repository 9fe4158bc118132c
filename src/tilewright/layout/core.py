"""The Layout value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

IntTuple: TypeAlias = "int | tuple[IntTuple, ...]"


def flatten(tree: IntTuple) -> Iterator[int]:
    if isinstance(tree, int):
        yield tree
    else:
        for branch in tree:
            yield from flatten(branch)


def _show(tree: IntTuple) -> str:
    return str(tree) if isinstance(tree, int) else f"({','.join(map(_show, tree))})"


@dataclass(frozen=True, slots=True)
class Layout:
    """A nested shape and its strides. An index runs through the leftmost mode fastest."""

    shape: IntTuple
    stride: IntTuple

    @property
    def modes(self) -> tuple[Layout, ...]:
        if isinstance(self.shape, int) or isinstance(self.stride, int):
            return (self,)
        return tuple(map(Layout, self.shape, self.stride))

    @property
    def leaves(self) -> list[tuple[int, int]]:
        """Each extent with its stride, fastest first."""
        return list(zip(flatten(self.shape), flatten(self.stride), strict=True))

    def __call__(self, *coordinate: int) -> int:
        """The offset of one index into the whole layout, or of one index for each mode."""
        if len(coordinate) > 1:
            return sum(mode(index) for mode, index in zip(self.modes, coordinate, strict=True))
        (index,), offset = coordinate, 0
        *inner, (_, last_stride) = self.leaves
        for extent, stride in inner:
            index, position = divmod(index, extent)
            offset += position * stride
        return offset + index * last_stride

    def __str__(self) -> str:
        return f"{_show(self.shape)}:{_show(self.stride)}"


def concatenate(*modes: Layout) -> Layout:
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def size(layout: Layout) -> int:
    return prod(flatten(layout.shape))


def cosize(layout: Layout) -> int:
    """The length of the memory that the layout spans."""
    return 1 + sum((extent - 1) * abs(stride) for extent, stride in layout.leaves)

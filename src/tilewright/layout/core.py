"""The Layout value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from math import prod
from operator import index as exact_int
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from tilewright.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

IntTuple: TypeAlias = "int | tuple[IntTuple, ...]"
Coordinate: TypeAlias = "int | tuple[Coordinate, ...] | None"
Leaf: TypeAlias = tuple[int, int]

MAX_DEPTH = 32


class LayoutWarning(UserWarning):
    """C++ accepts this, and so do we, but it is unlikely to be what was meant."""


# The parser and the pictures are built on layouts, so they register themselves here when the package is imported.
@singledispatch
def read(value: Any) -> Any:
    """The value that text stands for. Anything else is itself."""
    return value


@singledispatch
def read_all(value: Any) -> list[Any]:
    """The value of each statement in a text."""
    return [value]


def read_last(text: Any, *kinds: type) -> Any:
    """The last value in `text` that is of one of these kinds, or else its last value."""
    values = read_all(text)
    return next((value for value in reversed(values) if isinstance(value, kinds)), values[-1])


@singledispatch
def notebook_svg(value: Any) -> str | None:
    """None makes a notebook show the value's text."""
    return None


def integer(value: Any, role: str) -> int:
    try:
        return exact_int(value)
    except TypeError:
        raise InputError(f"{role} must be an integer, not {show(value)}") from None


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def quotient(dividend: int, divisor: int) -> int:
    """C++ rounds toward zero."""
    return dividend // divisor if (dividend < 0) == (divisor < 0) else ceil_div(dividend, divisor)


def int_tuple(tree: Any, role: str, depth: int = 0) -> IntTuple:
    """`tree` in plain tuples and integers."""
    if not isinstance(tree, tuple | list):
        return integer(tree, f"each entry of {role}")
    if depth == MAX_DEPTH:
        raise InputError(f"{role} is nested more than {MAX_DEPTH} deep")
    return tuple([branch if type(branch) is int else int_tuple(branch, role, depth + 1) for branch in tree])


def flatten(tree: IntTuple) -> list[int]:
    if isinstance(tree, int):
        return [tree]
    flat = []
    for branch in tree:
        if isinstance(branch, int):
            flat.append(branch)
        else:
            flat += flatten(branch)
    return flat


def branches(tree: IntTuple) -> tuple[IntTuple, ...]:
    return (tree,) if isinstance(tree, int) else tree


def show(tree: object) -> str:
    """CuTe's notation for a shape, a coordinate or a tiler."""
    if isinstance(tree, tuple | list):
        return f"({','.join(map(show, tree))})"
    return "_" if tree is None else repr(tree) if isinstance(tree, str) else str(tree)


def _congruent(shape: IntTuple, stride: IntTuple) -> bool:
    if isinstance(shape, int) or isinstance(stride, int):
        return isinstance(shape, int) and isinstance(stride, int)
    return len(shape) == len(stride) and all(map(_congruent, shape, stride))


def _column_major(shape: IntTuple, step: int = 1) -> IntTuple:
    if isinstance(shape, int):
        return 0 if shape == 1 else step
    strides = []
    for mode in shape:
        strides.append(_column_major(mode, step))
        step *= prod(flatten(mode))
    return tuple(strides)


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Layout:
    """A nested shape and its strides, column-major by default. An index runs through the leftmost mode fastest."""

    shape: IntTuple
    stride: IntTuple

    def __init__(self, shape: int | Sequence[Any], stride: int | Sequence[Any] | None = None) -> None:
        extents = int_tuple(shape, "a shape")
        strides = _column_major(extents) if stride is None else int_tuple(stride, "a stride")
        if not _congruent(extents, strides):
            raise InputError(
                f"shape {show(extents)} and stride {show(strides)} must nest alike, "
                f"as in {show(extents)}:{show(_column_major(extents))}"
            )
        if min(flatten(extents), default=0) < 0:
            raise InputError(f"shape {show(extents)} has a negative extent")
        _set(self, "shape", extents)
        _set(self, "stride", strides)

    @staticmethod
    def parse(text: str) -> Any:
        """A layout, perhaps swizzled, from `(2,4):(1,2)`, what CuTe prints, C++, or an expression in the algebra."""
        value = read.dispatch(str)(text)
        return value if hasattr(value, "swizzle") else as_layout(value)

    @staticmethod
    def from_offsets(offsets: Iterable[int]) -> Layout:
        """The layout with the fewest modes that sends 0, 1, 2, ... to `offsets`."""
        if not isinstance(offsets, Iterable):
            raise InputError(f"offsets={offsets!r} must be a list, such as [0, 1, 8, 9]")
        wanted = rest = [integer(offset, "an offset") for offset in offsets]
        if not wanted or wanted[0]:
            raise InputError(f"a layout's offsets start with 0, but these start with {wanted[:1]}")
        leaves = []
        while len(rest) > 1:
            run = next((i for i, offset in enumerate(rest) if offset != i * rest[1]), len(rest))
            if len(rest) % run:
                raise InputError(
                    f"no layout gives these offsets: a run of {run} with stride {rest[1]} does not divide {len(rest)}"
                )
            leaves.append((run, rest[1]))
            rest = rest[::run]
        found = from_leaves(leaves)
        for i, offset in enumerate(wanted):
            if offset_of(leaves, i) != offset:
                raise InputError(
                    f"no layout gives these offsets: only {found} could, and at index {i} it gives {found(i)}, "
                    f"not {offset}"
                )
        return found

    @property
    def modes(self) -> tuple[Layout, ...]:
        if isinstance(self.shape, int) or isinstance(self.stride, int):
            return (self,)
        return tuple(map(unchecked, self.shape, self.stride))

    @property
    def leaves(self) -> list[Leaf]:
        """Each extent with its stride, fastest first."""
        return list(zip(flatten(self.shape), flatten(self.stride), strict=True))

    @overload
    def __call__(self, *coordinate: IntTuple) -> int: ...
    @overload
    def __call__(self, *coordinate: Coordinate) -> int | Layout: ...
    def __call__(self, *coordinate: Coordinate) -> int | Layout:
        """The offset of an index or a coordinate. With `None` for CuTe's `_`, the layout of the modes so marked."""
        if len(coordinate) == 1 and type(coordinate[0]) is int:
            return offset_of(self.leaves, coordinate[0])
        kept, offset = self.slice(*coordinate)
        return offset if kept.shape == () else kept

    def slice(self, *coordinate: Coordinate) -> tuple[Layout, int]:
        """The layout of the modes marked `None`, and the offset at which the other entries put it."""
        if coordinate == (None,):
            return self, 0
        kept: list[Layout] = []
        offset = self._locate(coordinate[0] if len(coordinate) == 1 else coordinate, kept)
        return concatenate(*kept), offset

    def _locate(self, coordinate: Coordinate, kept: list[Layout]) -> int:
        if coordinate is None:
            kept.append(self)
            return 0
        if not isinstance(coordinate, tuple | list):
            return offset_of(self.leaves, integer(coordinate, "a coordinate"))
        if len(coordinate) != len(modes := self.modes):
            raise InputError(f"coordinate {show(coordinate)} must have one entry for each mode of {self}")
        return sum(mode._locate(entry, kept) for mode, entry in zip(modes, coordinate, strict=True))

    def __getitem__(self, mode: int) -> Layout:
        return self.modes[mode]

    def offsets(self) -> NDArray[np.int64]:
        """The offset of every index, in order."""
        import numpy as np

        if span(self) >= 2**63:
            raise InputError(f"the offsets of {self} do not fit in 64 bits")
        table = np.zeros(1, np.int64)
        for extent, stride in self.leaves:
            if extent != 1:
                table = np.add.outer(np.arange(extent) * stride, table).ravel()
        return table

    def __str__(self) -> str:
        return f"{show(self.shape)}:{show(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.stride})"

    def _repr_svg_(self) -> str | None:
        return notebook_svg(self)


_set = object.__setattr__


def unchecked(shape: IntTuple, stride: IntTuple) -> Layout:
    """A Layout from parts of other Layouts, which need no second check."""
    layout = object.__new__(Layout)
    _set(layout, "shape", shape)
    _set(layout, "stride", stride)
    return layout


def as_layout(value: Any) -> Layout:
    """A Layout, its text, or a shape to lay out column-major."""
    if isinstance(value, str):
        value = Layout.parse(value)
    if isinstance(value, Layout):
        return value
    if not (isinstance(value, tuple | list) or hasattr(value, "__index__")):
        raise InputError(f"expected a plain layout such as (4,2):(1,4), not {show(value)}")
    return Layout(value)


def from_leaves(leaves: Sequence[Leaf]) -> Layout:
    if len(leaves) > 1:
        return unchecked(*zip(*leaves, strict=True))
    return unchecked(*leaves[0]) if leaves else unchecked(1, 0)


def concatenate(*modes: Layout) -> Layout:
    return unchecked(tuple([mode.shape for mode in modes]), tuple([mode.stride for mode in modes]))


def rank(layout: Layout) -> int:
    return len(branches(layout.shape))


def padded(layout: Layout, count: int) -> Layout:
    """`layout` with modes of size 1 added, to make `count` of them."""
    if (missing := count - rank(layout)) <= 0:
        return layout
    return unchecked(branches(layout.shape) + (1,) * missing, branches(layout.stride) + (0,) * missing)


def offset_of(leaves: Sequence[Leaf], index: int) -> int:
    """As in C++, the last mode is unbounded and division rounds towards zero."""
    if index < 0:
        return -offset_of(leaves, -index)
    offset = 0
    for extent, stride in leaves[:-1]:
        if not extent:
            raise InputError(f"{from_leaves(leaves)} is empty, so it has no index {index}")
        index, position = divmod(index, extent)
        offset += position * stride
    return offset + index * leaves[-1][1] if leaves else 0


def span(layout: Layout) -> int:
    """The length of the memory between the lowest offset and the highest."""
    length = 1
    for extent, stride in layout.leaves:
        if not extent:
            return 0
        length += (extent - 1) * abs(stride)
    return length

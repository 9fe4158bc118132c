"""The part of a tensor that one block or one thread takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.errors import InputError
from tilewright.layout.algebra import Tiler, size
from tilewright.layout.core import Coordinate, Layout, as_layout, concatenate, integer, rank, read, show
from tilewright.layout.swizzle import SwizzledLayout
from tilewright.layout.tiling import zipped_divide


class Slice(NamedTuple):
    """A layout, and the offset at which it starts. A swizzled layout keeps its offset inside the swizzle."""

    layout: Layout | SwizzledLayout
    offset: int

    def __str__(self) -> str:
        return f"{self.offset} + {self.layout}"


TensorLike: TypeAlias = Slice | Layout | SwizzledLayout | str | Sequence[Any]


def as_slice(tensor: TensorLike) -> Slice:
    if isinstance(value := read(tensor), Slice):
        return value
    return Slice(value if isinstance(value, SwizzledLayout) else as_layout(value), 0)


def plain_layout(tensor: TensorLike) -> Layout:
    """Without its swizzle or offset."""
    layout = as_slice(tensor).layout
    return layout.layout if isinstance(layout, SwizzledLayout) else layout


def sliced(tensor: TensorLike, regrouped: Layout, *coordinate: Coordinate) -> Slice:
    """`coordinate` of `regrouped`, which is the plain layout of `tensor` under other coordinates."""
    (whole, start), (kept, offset) = as_slice(tensor), regrouped.slice(*coordinate)
    if isinstance(whole, SwizzledLayout):
        return Slice(SwizzledLayout(whole.swizzle, kept, whole.offset + offset), start)
    return Slice(kept, start + offset)


def every(mode: Layout) -> Coordinate:
    """Keeps each of a mode's own modes."""
    return None if rank(mode) == 1 else (None,) * rank(mode)


def _dice(projection: Sequence[int | None], entries: Any) -> tuple[Any, ...]:
    if not all(isinstance(each, tuple | list) for each in (projection, entries)) or len(projection) != len(entries):
        raise InputError(f"projection {show(projection)} must have an entry, 1 or None, for each of {show(entries)}")
    return tuple(entry for kept, entry in zip(projection, entries, strict=True) if kept is not None)


def local_tile(
    tensor: TensorLike, tiler: Tiler, coordinate: Coordinate, projection: Sequence[int | None] | None = None
) -> Slice:
    """Cuts `tensor` into tiles and takes the one at `coordinate`, where None keeps every tile along a mode.

    A None in `projection`, CuTe's `X`, drops that entry of both `tiler` and `coordinate`.
    """
    if projection is not None:
        tiler, coordinate = _dice(projection, tiler), _dice(projection, coordinate)
    divided = zipped_divide(plain_layout(tensor), tiler)
    tile, rest = divided.modes
    if isinstance(coordinate, tuple | list):
        coordinate = (*coordinate, *[None] * (rank(rest) - len(coordinate)))
    return sliced(tensor, divided, every(tile), coordinate)


def local_partition(
    tensor: TensorLike, threads: Layout | str, thread: int, projection: Sequence[int | None] | None = None
) -> Slice:
    """What `thread` takes when the layout `threads`, from a coordinate to a thread, is repeated over `tensor`."""
    threads, thread = as_layout(threads), integer(thread, "the thread")
    if not 0 <= thread < size(threads) or min(stride for _, stride in threads.leaves) < 0:
        raise InputError(f"thread {thread} is not among those of {threads}, which must be 0 to {size(threads) - 1}")
    if projection is not None:
        threads = concatenate(*_dice(projection, threads.modes))
    position = []
    for mode in threads.modes:
        digits = [thread // stride % extent if stride else 0 for extent, stride in mode.leaves]
        position.append(Layout([extent for extent, _ in mode.leaves])(tuple(digits)))
    divided = zipped_divide(plain_layout(tensor), [size(mode) for mode in threads.modes])
    return sliced(tensor, divided, tuple(position), every(divided[1]))

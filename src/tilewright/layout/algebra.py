"""Operations on layouts."""

from tilewright.errors import InputError
from tilewright.layout.core import Layout, concatenate


def _from_leaves(leaves: list[tuple[int, int]]) -> Layout:
    if len(leaves) > 1:
        return Layout(*zip(*leaves, strict=True))
    return Layout(*leaves[0]) if leaves else Layout(1, 0)


def coalesce(layout: Layout) -> Layout:
    """The same function of an index, with the fewest modes."""
    merged: list[tuple[int, int]] = []
    for extent, stride in layout.leaves:
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        elif extent != 1:
            merged.append((extent, stride))
    return _from_leaves(merged)


def composition(outer: Layout, inner: Layout) -> Layout:
    """The layout of `outer(inner(c))`, shaped like `inner`."""
    if not (isinstance(inner.shape, int) and isinstance(inner.stride, int)):
        return concatenate(*(composition(outer, mode) for mode in inner.modes))
    count, skip = inner.shape, inner.stride
    if skip == 0:
        return inner
    leaves = []
    *bounded, (_, last_stride) = outer.leaves
    for extent, stride in bounded:
        taken = min(count, max(1, extent // skip))
        if (extent % skip and skip % extent) or count % taken:
            raise InputError(f"{outer} cannot be composed with {inner}: extent {extent} splits it unevenly")
        if taken > 1:
            leaves.append((taken, skip * stride))
        count, skip = count // taken, max(1, skip // extent)
    if count > 1 or not leaves:
        leaves.append((count, skip * last_stride))
    return _from_leaves(leaves)

"""Divides, which cut a layout into tiles, and products, which repeat one."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any
from warnings import warn

from tilewright.errors import InputError
from tilewright.layout.algebra import (
    AnyLayout,
    Tiler,
    compose,
    composition,
    fill,
    merged,
    modes_for,
    size,
    under_swizzle,
)
from tilewright.layout.core import (
    IntTuple,
    Layout,
    LayoutWarning,
    as_layout,
    branches,
    concatenate,
    flatten,
    int_tuple,
    padded,
    rank,
    show,
    span,
    unchecked,
)


def _by_mode(layout: Layout, operation: Callable[[Layout, Layout], Layout], tiler: Tiler) -> Layout:
    if tiler is None:
        return layout
    if not isinstance(tiler, list | tuple):
        return operation(layout, as_layout(tiler))
    modes = modes_for(layout, tiler)
    tiled = [_by_mode(mode, operation, entry) for mode, entry in zip(modes, tiler, strict=False)]
    return concatenate(*tiled, *modes[len(tiler) :])


def _divide(layout: Layout, tile: Layout) -> Layout:
    extents = tuple([extent for extent, _ in merged(layout.leaves) if extent])
    result, flaw = compose(layout, concatenate(tile, fill(tile, extents)[0]))
    if flaw:
        composition(layout, tile)  # refuses if even the first tile is wrong
        warn(f"only the first tile of this divide is sure to be right: {flaw}", LayoutWarning, stacklevel=2)
    return result


def _unzip(divided: Layout, tiler: Tiler) -> tuple[Layout, ...]:
    """All the tile modes, then all the rest."""
    if tiler is None:
        raise InputError(f"to be zipped, mode {divided} needs a tile; {size(divided)} would take it whole")
    modes = divided.modes
    if not isinstance(tiler, list | tuple):
        return modes
    pairs = list(map(_unzip, modes, tiler))
    return concatenate(*[pair[0] for pair in pairs]), concatenate(*[pair[1] for pair in pairs], *modes[len(pairs) :])


def _zipped(layout: Layout, tiler: Tiler) -> Layout:
    return concatenate(*_unzip(_by_mode(layout, _divide, tiler), tiler))


def _tiled(layout: Layout, tiler: Tiler) -> Layout:
    tile, rest = _unzip(_by_mode(layout, _divide, tiler), tiler)
    return concatenate(tile, *modes) if len(modes := rest.modes) > 1 else concatenate(tile, rest)


def logical_divide(layout: AnyLayout, tiler: Tiler) -> AnyLayout:
    """Splits the layout, or each mode, into (tile, rest). The last tile overhangs if the tiler does not divide."""
    return under_swizzle(_by_mode, layout, _divide, tiler)


def zipped_divide(layout: AnyLayout, tiler: Tiler) -> AnyLayout:
    """`logical_divide`, arranged as ((tile M, tile N), (rest M, rest N, ...))."""
    return under_swizzle(_zipped, layout, tiler)


def tiled_divide(layout: AnyLayout, tiler: Tiler) -> AnyLayout:
    """`logical_divide`, arranged as ((tile M, tile N), rest M, rest N, ...)."""
    return under_swizzle(_tiled, layout, tiler)


def _product(block: Layout, tiler: Layout) -> Layout:
    copies, flaw = compose(fill(block, max(1, size(block) * span(tiler)))[0], tiler)
    if flaw:
        warn(f"the copies in this product are misplaced, and may overlap: {flaw}", LayoutWarning, stacklevel=2)
    return concatenate(block, copies)


def logical_product(block: AnyLayout, tiler: Tiler) -> AnyLayout:
    """(block, copies): a copy of `block` for each element of `tiler`, in the order of its offsets."""
    return under_swizzle(_by_mode, block, _product, tiler)


def _paired(first: IntTuple, second: IntTuple) -> IntTuple:
    return tuple(zip(branches(first), branches(second), strict=True))


def _interleave(block: Layout, tiler: Layout, raked: bool) -> Layout:
    count = max(rank(block), rank(tiler))
    first, second = _product(padded(block, count), padded(tiler, count)).modes[:: -1 if raked else 1]
    if isinstance(first.shape, int) or rank(first) != rank(second):  # one mode, kept whole
        return concatenate(concatenate(first, second))
    return unchecked(_paired(first.shape, second.shape), _paired(first.stride, second.stride))


def blocked_product(block: AnyLayout, tiler: Layout) -> AnyLayout:
    """Copies of `block` side by side: each mode is (block, copies)."""
    return under_swizzle(_interleave, block, as_layout(tiler), False)


def raked_product(block: AnyLayout, tiler: Layout) -> AnyLayout:
    """Copies of `block` dealt out element by element: each mode is (copies, block)."""
    return under_swizzle(_interleave, block, as_layout(tiler), True)


def _mode_sizes(shape: IntTuple) -> list[int]:
    return [prod(flatten(mode)) for mode in branches(shape)]


def ordered_layout(shape: IntTuple, order: IntTuple) -> Layout:
    """The compact layout whose modes run fastest first in `order`."""
    modes, ranks = as_layout(shape).modes, flatten(int_tuple(order, "the order"))
    if len(ranks) != len(modes):
        raise InputError(f"order {show(order)} must have one entry for each mode of {show(shape)}")
    placed, step = {}, 1
    for i in sorted(range(len(modes)), key=ranks.__getitem__):
        placed[i] = composition(Layout(1, step), Layout(modes[i].shape))
        step *= size(modes[i])
    return concatenate(*(placed[i] for i in range(len(modes))))


def _tile_to_shape(block: Layout, shape: Any, order: IntTuple | None) -> Layout:
    shape = as_layout(shape).shape if isinstance(shape, str) else int_tuple(shape, "the shape")
    extents = _mode_sizes(shape)
    if rank(block) > len(extents):
        raise InputError(f"{block} has {rank(block)} modes, so it cannot fill shape {show(shape)}")
    block = padded(block, len(extents))
    counts = []
    for extent, part in zip(extents, _mode_sizes(block.shape), strict=True):
        if not part or extent % part:
            raise InputError(f"{block} cannot fill {show(shape)}: {extent} must be a multiple of {part}")
        counts.append(extent // part)
    copies = Layout(counts) if order is None else ordered_layout(tuple(counts), order)
    return _interleave(block, copies, raked=False)


def tile_to_shape(block: AnyLayout, shape: IntTuple | str, order: IntTuple | None = None) -> AnyLayout:
    """Copies of `block` that fill `shape`: column-major, or with the modes running fastest first in `order`."""
    return under_swizzle(_tile_to_shape, block, shape, order)

"""The operations that the rest are made of. Each gives C++ CuTe's answer, mode for mode, unless that is wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Any, TypeAlias, TypeVar, overload

from tilewright.errors import InputError
from tilewright.layout import laws
from tilewright.layout.core import (
    IntTuple,
    Layout,
    Leaf,
    as_layout,
    ceil_div,
    concatenate,
    flatten,
    from_leaves,
    int_tuple,
    offset_of,
    show,
    span,
    unchecked,
)
from tilewright.layout.swizzle import Swizzle, SwizzledLayout

# One layout acts on the flat index. A list acts mode by mode, and None leaves a mode alone.
Tiler: TypeAlias = "Layout | int | str | Sequence[Tiler] | None"
AnyLayout = TypeVar("AnyLayout", Layout, SwizzledLayout)


def under_swizzle(operation: Callable[..., Layout], layout: AnyLayout, *arguments: Any) -> AnyLayout:
    """An operation that only renames coordinates leaves a swizzle where it is."""
    if isinstance(layout, SwizzledLayout):
        return replace(layout, layout=operation(layout.layout, *arguments))
    return operation(as_layout(layout), *arguments)


def modes_for(layout: Layout, tiler: Sequence[Tiler]) -> tuple[Layout, ...]:
    if len(tiler) > len(modes := layout.modes):
        raise InputError(f"tiler {show(tiler)} has {len(tiler)} modes, but {layout} has only {len(modes)}")
    return modes


def size(layout: Layout | SwizzledLayout) -> int:
    """The number of indices."""
    return prod(flatten(layout.shape if isinstance(layout, SwizzledLayout) else as_layout(layout).shape))


def cosize(layout: Layout | SwizzledLayout) -> int:
    """The length of the memory that the layout spans."""
    return layout.span() if isinstance(layout, SwizzledLayout) else span(as_layout(layout))


def merged(leaves: Sequence[Leaf]) -> list[Leaf]:
    fewest: list[Leaf] = []
    for extent, stride in leaves:
        if extent == 1:
            continue
        if fewest and fewest[-1][0] * fewest[-1][1] == stride:
            fewest[-1] = (fewest[-1][0] * extent, fewest[-1][1])
        else:
            fewest.append((extent, stride))
    return fewest


def _occupied(layout: Layout) -> list[Leaf]:
    if 0 in (extents := flatten(layout.shape)):
        raise InputError(f"{layout} is empty; this operation needs extents of 1 or more")
    return list(zip(extents, flatten(layout.stride), strict=True))


def coalesce(layout: AnyLayout) -> AnyLayout:
    """The same function of an index, with the fewest modes."""
    return under_swizzle(lambda plain: from_leaves(merged(plain.leaves)), layout)


def _compose_leaf(outer: Sequence[Leaf], count: int, skip: int) -> list[Leaf]:
    """Takes every `skip`th element of `outer`, `count` times."""
    if skip == 0:
        return [(count, 0)]
    leaves = []
    for extent, stride in outer[:-1]:
        if skip % extent and skip > extent:
            raise InputError(f"a stride of {skip} steps over extent {extent}, so must be a multiple of it")
        taken = min(count, ceil_div(extent, abs(skip)))
        if taken > 1:
            if count % taken:
                raise InputError(f"{count} elements cannot be taken in whole runs of {taken} from extent {extent}")
            leaves.append((taken, skip * stride))
            count //= taken
        skip = ceil_div(skip, extent) if skip > 0 else skip // extent
    if count != 1 or not leaves:
        leaves.append((count, skip * outer[-1][1]))
    return leaves


def _scaled(tree: IntTuple, factor: int) -> IntTuple:
    return tree * factor if isinstance(tree, int) else tuple([_scaled(branch, factor) for branch in tree])


def compose(outer: Layout, inner: Layout) -> tuple[Layout, str | None]:
    """C++'s answer and, if that is not `outer(inner(i))`, where it goes wrong."""
    # The last mode is unbounded, so its stride counts even at size 1.
    *bounded, (last_extent, last_stride) = _occupied(outer) or [(1, 0)]
    flat = merged([*bounded, (max(last_extent, 2), last_stride)])
    if len(flat) == 1:
        return unchecked(inner.shape, _scaled(inner.stride, flat[0][1])), None
    steps: list[Leaf] = []
    answer: list[Leaf] = []

    def walk(shape: Any, stride: Any) -> tuple[IntTuple, IntTuple]:
        if type(shape) is tuple:
            return tuple(zip(*map(walk, shape, stride), strict=True)) or ((), ())  # type: ignore[return-value]
        leaves = _compose_leaf(flat, shape, stride)
        answer.extend(leaves)
        for extent, _ in leaves:
            steps.append((extent, stride))
            stride *= extent
        return leaves[0] if len(leaves) == 1 else tuple(zip(*leaves, strict=True))  # type: ignore[return-value]

    try:
        result = unchecked(*walk(inner.shape, inner.stride))
    except InputError as reason:
        raise InputError(f"{outer} cannot be composed with {inner}: {reason}") from None
    if 0 in flatten(inner.shape) or (i := laws.composition_break(flat, steps, answer)) is None:
        return result, None
    return result, (
        f"C++ composes A = {outer} with B = {inner} into {result}, which gives {result(i)} at index {i}, "
        f"where A(B({i})) is {outer(inner(i))}"
    )


def _composition(outer: Layout, inner: Tiler) -> Layout:
    if inner is None:
        return outer
    if isinstance(inner, list | tuple):
        return concatenate(*map(_composition, modes_for(outer, inner), inner))
    result, flaw = compose(outer, Layout(inner, 1) if isinstance(inner, int) else as_layout(inner))
    if flaw:
        raise InputError(f"{flaw}; the strides of B must divide the extents of A that they cross, and never carry")
    return result


@overload
def composition(outer: Layout, inner: Tiler) -> Layout: ...
@overload
def composition(outer: Swizzle | SwizzledLayout, inner: Tiler) -> SwizzledLayout: ...
def composition(outer: Any, inner: Tiler) -> Any:
    """The layout of `outer(inner(c))`, shaped like `inner`. A short by-mode tiler drops `outer`'s other modes."""
    if isinstance(outer, Swizzle):
        return SwizzledLayout(outer, as_layout(inner))
    return under_swizzle(_composition, outer, inner)


def fill(layout: Layout, bound: IntTuple | None) -> tuple[Layout, int | None]:
    """C++'s complement, and the first offset below `bound` that it leaves uncovered."""
    leaves = merged([leaf for leaf in _occupied(layout) if leaf[1]])
    gaps, covered, hole = [], 1, None
    for extent, stride in sorted(leaves, key=lambda leaf: leaf[1]):
        if stride < covered:
            reason = "is negative" if stride < 0 else f"lands among the {covered} offsets that smaller strides span"
            raise InputError(f"{layout} has no complement: stride {stride} {reason}")
        if stride % covered and hole is None:
            hole = stride - stride % covered
        gaps.append((stride // covered, covered))
        covered = extent * stride
    extents = [span(layout)] if bound is None else flatten(bound)
    copies, left = 1, covered
    for extent in extents:  # a bound that is a shape is rounded up mode by mode
        copies, left = copies * ceil_div(extent, left), ceil_div(left, extent)
    return from_leaves(merged([*gaps, (copies, covered)])), hole if hole and hole < prod(extents) else None


def complement(layout: Layout, bound: IntTuple | None = None) -> Layout:
    """Where copies of `layout` start if they are to cover every offset below `bound`, its cosize by default."""
    if bound is not None and min(flatten(bound := int_tuple(bound, "the bound")), default=0) < 1:
        raise InputError(f"the bound of a complement must be 1 or more, not {show(bound)}")
    result, hole = fill(as_layout(layout), bound)
    if hole is not None:
        raise InputError(
            f"C++ gives {result} as the complement of {layout}, but those copies miss offset {hole}; "
            "each stride must be a multiple of the span of the smaller ones"
        )
    return result


def _by_stride(leaves: Sequence[Leaf]) -> list[tuple[int, int, int]]:
    """Each leaf's stride, its step in the index and its extent, smallest stride first."""
    found, step = [], 1
    for extent, stride in leaves:
        found.append((stride, step, extent))
        step *= extent
    # C++'s exchange sort is not stable, and the order that it leaves equal strides in shows in the answer.
    for i, j in combinations(range(len(found)), 2):
        if found[j][0] < found[i][0]:
            found[i], found[j] = found[j], found[i]
    return found


def right_inverse(layout: Layout) -> Layout:
    """The longest R with `layout(R(i)) == i`. It turns a scatter permutation into a gather, and back."""
    leaves, reached = [], 1
    for stride, step, extent in _by_stride(merged(_occupied(as_layout(layout)))):
        if stride == reached:
            leaves.append((extent, step))
            reached *= extent
    return from_leaves(merged(leaves))


def left_inverse(layout: Layout) -> Layout:
    """An L that sends each offset back to an index that has it: `L(layout(i)) == i` if no two indices share one."""
    leaves = merged(_occupied(as_layout(layout)))
    if not leaves:
        return from_leaves([])
    ordered = _by_stride(leaves)
    inverse, reached, last_step = [], 1, 0
    for stride, step, _ in ordered:
        if stride < 0 or stride % reached:
            raise InputError(f"{layout} has no left inverse: stride {stride} must be a positive multiple of {reached}")
        if stride:
            inverse.append((stride // reached, last_step))
            reached, last_step = stride, step
    result = from_leaves(inverse := merged([*inverse, (ordered[-1][2], last_step)]))
    if (i := laws.left_inverse_break(leaves, inverse)) is not None:
        offset = offset_of(leaves, i)
        raise InputError(
            f"C++ gives {result} as the left inverse of {layout}, but index {i} has offset {offset}, which that sends "
            f"to {result(offset)}, not an index with that offset; the modes must not overlap"
        )
    return result

"""Finds the index at which an answer breaks its law, by reasoning about carries and not by trying every index.

A layout is linear in its index except where one mode carries into the next. So an answer that was built a leaf at a
time is right if no sum of steps carries, and is nearly always wrong at the first sum that does.
"""

from collections.abc import Callable, Sequence
from math import prod

from tilewright.errors import InputError
from tilewright.layout.core import Leaf, from_leaves, offset_of

MAX_TRIED = 1 << 14


def _first_reaching(steps: Sequence[Leaf], bound: int) -> int | None:
    """The lowest index whose offset is at least `bound`."""
    reach = sum([(extent - 1) * step for extent, step in steps])
    if reach < bound:
        return None
    index = 0
    for extent, step in reversed(steps):
        reach -= (extent - 1) * step
        position = -((reach - bound) // step) if bound > reach else 0
        index, bound = index * extent + position, bound - position * step
    return index


def _confirm(suspects: list[int], steps: Sequence[Leaf], breaks: Callable[[int], bool]) -> int | None:
    """The first suspect that `breaks` the law. Carries can cancel, and then only trying every index settles it."""
    count = prod(extent for extent, _ in steps)
    for indices in (sorted(suspects), [count - 1], range(min(count, MAX_TRIED))):
        if (found := next(filter(breaks, indices), None)) is not None:
            return found
    if count > MAX_TRIED:
        raise InputError(
            f"the offsets of {from_leaves(steps)} carry from one mode into the next, and the answer cannot be "
            f"checked on more than {MAX_TRIED} indices; use strides that divide the extents they cross"
        )
    return None


def composition_break(outer: Sequence[Leaf], steps: Sequence[Leaf], result: Sequence[Leaf]) -> int | None:
    """An index at which `result(i) != outer(steps(i))`. `steps` is the inner layout, split into `result`'s extents."""
    suspects, unit = [], 1
    for (extent, step), (_, stride) in zip(steps, result, strict=True):
        if extent > 1 and offset_of(outer, step) != stride:
            suspects.append(unit)
        unit *= extent
    if len({step > 0 for extent, step in steps if step and extent > 1}) > 1:
        suspects.append(0)  # steps of both signs borrow, which the test below does not see
    period = 1
    for extent, _ in outer[:-1]:
        period *= extent
        if (carry := _first_reaching([(count, abs(step) % period) for count, step in steps], period)) is not None:
            suspects.append(carry)
    if not suspects:
        return None
    return _confirm(suspects, steps, lambda i: offset_of(result, i) != offset_of(outer, offset_of(steps, i)))


def left_inverse_break(leaves: Sequence[Leaf], inverse: Sequence[Leaf]) -> int | None:
    """An index whose offset `inverse` does not send back to an index with that offset."""
    suspects = []
    for extent, stride in leaves:
        # The inverse reads this mode's position from the offset, modulo the next stride up.
        above = min((other for _, other in leaves if other > stride), default=None)
        if stride and (above is None or above > extent * stride):
            lower = [(count, step if step <= stride else 0) for count, step in leaves]
            if (overflow := _first_reaching(lower, extent * stride)) is not None:
                suspects.append(overflow)
    count = prod(extent for extent, _ in leaves)

    def breaks(index: int) -> bool:
        back = offset_of(inverse, offset := offset_of(leaves, index))
        return back >= count or offset_of(leaves, back) != offset

    return _confirm(suspects, leaves, breaks) if suspects else None

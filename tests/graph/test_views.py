from math import prod

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.graph.constants import constant, value_of

SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


def numbered(shape):
    return constant(np.arange(prod(shape)).reshape(shape))


@st.composite
def factors(draw, size):
    shape = []
    while size > 1:
        shape.append(draw(st.sampled_from([d for d in range(2, size + 1) if size % d == 0])))
        size //= shape[-1]
    return shape or [1]


@st.composite
def rearranged(draw, view):
    view = view.permute(draw(st.permutations(range(view.rank))))
    bounds = st.none() | st.integers(-3, 3)
    sliced = view.slice(0, draw(bounds), draw(bounds), draw(st.sampled_from([1, 1, 2, -1])))
    return sliced if sliced.size else view


@given(st.data(), SHAPES)
def test_a_reshape_is_a_view_exactly_when_numpy_needs_no_copy(data, shape):
    view = data.draw(rearranged(numbered(shape)))
    array, new = value_of(view), data.draw(factors(view.size))
    reshaped = view.reshaped(new)
    assert (reshaped is not None) == np.shares_memory(array, array.reshape(new))
    assert reshaped is None or np.array_equal(value_of(reshaped), array.reshape(new))


@settings(max_examples=300)
@given(st.data(), SHAPES)
def test_through_finds_the_matching_elements(data, shape):
    written = numbered(shape)
    partial = [data.draw(st.sampled_from([1, extent])) for extent in shape]
    other = numbered(partial[::-1]).permute(range(len(shape))[::-1]).broadcast(tuple(shape))
    read = data.draw(rearranged(written.reshaped(data.draw(factors(written.size)))))
    if (matched := read.through(written, other)) is not None:
        assert np.array_equal(value_of(matched), value_of(other).ravel()[value_of(read)])
    assert read.through(written, written) == read

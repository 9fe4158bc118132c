"""Each operation against its definition, tried at every index."""

import re
import warnings
from math import prod

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.layout import (
    Layout,
    Swizzle,
    blocked_product,
    coalesce,
    complement,
    composition,
    cosize,
    left_inverse,
    logical_divide,
    logical_product,
    raked_product,
    right_inverse,
    size,
    tile_to_shape,
    tiled_divide,
    zipped_divide,
)
from tilewright.layout.algebra import compose
from tilewright.layout.core import LayoutWarning, concatenate, from_leaves


def layouts(strides=(0, 1, 2, 3, 4, 6, 8, 12, 16, 24)):
    leaf = st.builds(Layout, st.sampled_from([1, 2, 2, 3, 4, 4, 6]), st.sampled_from(strides))
    return st.recursive(
        leaf, lambda modes: st.lists(modes, min_size=1, max_size=3).map(lambda m: concatenate(*m)), max_leaves=4
    )


@st.composite
def bijections(draw):
    extents = draw(st.lists(st.sampled_from([2, 3, 4]), min_size=1, max_size=3))
    return from_leaves(draw(st.permutations([(extent, prod(extents[:i])) for i, extent in enumerate(extents)])))


def table(layout):
    return [layout(i) for i in range(size(layout))]


def accepted(operation, *arguments):
    try:
        return operation(*arguments)
    except tw.InputError:
        assume(False)


@given(layouts((-3, 0, 1, 2, 4, 8)))
def test_coalesce_and_from_offsets_keep_the_function(layout):
    assert table(coalesce(layout)) == table(layout) == layout.offsets().tolist()
    assert Layout.from_offsets(table(layout)) == coalesce(layout)
    assert cosize(layout) == 1 + max(table(layout)) - min(table(layout))


@settings(max_examples=600)
@given(layouts(), layouts() | layouts((-2, -1, 1, 2, 4)))
def test_composition_is_refused_exactly_when_cpp_is_wrong(outer, inner):
    result, flaw = accepted(compose, outer, inner)
    wrong = [i for i in range(size(inner)) if result(i) != outer(inner(i))]
    if wrong:
        assert int(re.search(r"at index (\d+)", flaw)[1]) in wrong
    else:
        assert composition(outer, inner) == result


def test_a_refusal_names_the_first_wrong_index_at_any_size():
    with pytest.raises(tw.InputError, match=r"gives 7 at index 5, where A\(B\(5\)\) is 8"):
        composition("(6,2):(1,7)", "(3,4):(2,3)")
    half = 2**39
    with pytest.raises(tw.InputError, match=f"at index {2 * half - 1},"):
        composition(Layout((half, 2), (2, 1)), Layout((half, 2), (1, 1)))


@given(layouts(), st.integers(1, 200))
def test_a_complement_covers_the_bound_once(layout, bound):
    offsets = [start + offset for start in table(accepted(complement, layout, bound)) for offset in set(table(layout))]
    assert len(offsets) == len(set(offsets))
    assert set(offsets) >= set(range(bound))


@settings(max_examples=300)
@given(layouts())
def test_inverses(layout):
    right = right_inverse(layout)
    assert [layout(i) for i in table(right)] == list(range(size(right)))
    left = accepted(left_inverse, layout)
    assert all(left(offset) < size(layout) and layout(left(offset)) == offset for offset in table(layout))


@given(bijections(), bijections(), st.integers(1, 3), st.integers(1, 3))
def test_divides_rearrange_every_element(down, across, rows, columns):
    matrix = Layout((size(down) * rows, size(across) * columns), (1000, 1))
    zipped = zipped_divide(matrix, [down, across])
    assert table(zipped[0]) == [matrix(m, n) for n in table(across) for m in table(down)]
    assert table(tiled_divide(matrix, [down, across])) == table(zipped)
    assert sorted(table(logical_divide(matrix, [down, across]))) == sorted(table(zipped)) == sorted(table(matrix))


@given(bijections(), bijections())
def test_products_of_bijections_are_bijections(block, tiler):
    assert table(logical_product(block, tiler)) == [a + size(block) * b for b in table(tiler) for a in table(block)]
    for product in (blocked_product, raked_product):
        assert sorted(table(product(block, tiler))) == list(range(size(block) * size(tiler)))
    shape = tuple(2 * size(mode) for mode in block.modes)
    assert tuple(map(size, tile_to_shape(block, shape).modes)) == shape


def test_a_divide_that_is_right_only_in_its_first_tile_warns():
    with pytest.warns(LayoutWarning, match="first tile"):
        logical_divide("(8,2):(1,5)", "2:3")
    with warnings.catch_warnings(action="error"):
        logical_divide("10:1", 4)


@given(st.integers(0, 2), st.integers(0, 3), st.sampled_from([-3, -2, 2, 3]), layouts())
def test_a_swizzle_undoes_itself_and_its_cosize_is_exact(bits, base, shift, layout):
    swizzle = Swizzle(bits, base, shift)
    swizzled = composition(swizzle, layout)
    assert list(map(swizzle, table(swizzled))) == table(layout)
    assert cosize(swizzled) == 1 + max(table(swizzled))


def test_slicing():
    layout = Layout((4, (2, 3)), (6, (3, 1)))
    assert layout(None, 1) == Layout((4,), (6,))
    assert layout.slice(2, (1, None)) == (Layout((3,), (1,)), 15)
    assert layout(2, (1, 2)) == layout(2, 5) == layout(22) == 17
    swizzled = composition(Swizzle(2, 0, 2), layout)
    assert table(swizzled(3, None)) == [swizzled(3, column) for column in range(6)]


@pytest.mark.parametrize("offsets", [[], [1, 2], [0, 1, 3], [0, 1, 4, 6], [0, 0.5]])
def test_offsets_that_no_layout_gives(offsets):
    with pytest.raises(tw.InputError):
        Layout.from_offsets(offsets)

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.layout import Layout, Swizzle, bank_conflicts, composition, find_padding, find_swizzle


@given(st.sampled_from([1, 2, 4, 8, 16]), st.integers(0, 40), st.integers(0, 70))
def test_conflicts_match_a_count_of_words(width, near, far):
    lanes, phase = Layout((4, 8), (near, far)), min(32, 128 // width)
    worst = 1
    for first in range(0, 32, phase):
        banks = defaultdict(set)
        for lane in range(first, first + phase):
            for byte in range(lanes(lane) * width, (lanes(lane) + 1) * width):
                banks[byte // 4 % 32].add(byte // 4)
        worst = max(worst, *map(len, banks.values()))
    assert bank_conflicts(lanes, width, Layout((32, 1))) == worst


@pytest.mark.parametrize(("swizzle", "ways"), [((0, 3, 3), 8), ((3, 3, 3), 2), ((3, 3, 4), 1)])
def test_ldmatrix_on_rows_of_128_halves(swizzle, ways):
    assert bank_conflicts(composition(Swizzle(*swizzle), Layout((16, 128), (128, 1))), 2, "ldmatrix") == ways


@pytest.mark.parametrize(("row", "swizzle"), [(8, (0, 3, 3)), (16, (1, 3, 3)), (32, (2, 3, 3)), (64, (3, 3, 3))])
def test_the_swizzles_found_are_the_usual_ones(row, swizzle):
    for tile in (Layout((64, row), (row, 1)), Layout((row, 64))):
        assert find_swizzle(tile, 2, "ldmatrix", "copy") == Swizzle(*swizzle)


def test_remedies_for_a_transpose():
    tile = Layout((32, 32), (32, 1))
    assert find_padding(tile, 4, "column") == Layout((32, 32), (33, 1))
    assert find_swizzle(tile, 4, "column") == Swizzle(5, 0, 5)


def test_a_vector_must_be_aligned():
    with pytest.raises(tw.InputError, match="adjacent and aligned"):
        bank_conflicts(Layout((8, 64), (65, 1)), 2, "ldmatrix")


def test_an_elements_size_may_be_a_numpy_integer():
    tile, size = Layout((128, 64), (64, 1)), np.int64(2)
    assert bank_conflicts(tile, size, "ldmatrix") == 8
    assert find_swizzle(tile, size, "ldmatrix") == Swizzle(3, 3, 3)
    assert find_padding(tile, size, "ldmatrix") == Layout((128, 64), (72, 1))

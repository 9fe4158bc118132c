"""Open sizes give what ints would, at every size that their guards admit."""

import math
import operator
import random

import pytest

from tilewright.sizes import Trace, admission, evaluator, gcd, maximum

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, maximum]
OPERATIONS += [lambda x, y: gcd(x, 16) * y, lambda x, y: x if x == y else abs(y), lambda x, y: x.bit_length() + y]


def arithmetic(seed, numbers):
    rng, values = random.Random(seed), [*numbers, 3, -4, 64]
    for _ in range(6):
        values.append(rng.choice(OPERATIONS)(rng.choice(values[-3:] + list(numbers)), rng.choice(values)))
    return values


def test_a_trace_holds_wherever_its_guards_do():
    checked = 0
    for seed in range(400):
        trace = Trace(random.Random(seed).choices(range(40), k=2))
        try:
            traced = evaluator(arithmetic(seed, [trace.symbol(0), trace.symbol(1)]))
        except ZeroDivisionError:
            continue
        admits = admission(trace.end())
        assert admits(trace.numbers)
        for numbers in filter(admits, ((a, b) for a in range(0, 70, 3) for b in range(0, 70, 5))):
            assert traced(numbers) == arithmetic(seed, numbers), (seed, numbers)
            checked += 1
    assert checked > 10_000


@pytest.mark.parametrize("needs_an_int", [range, float, math.sqrt, lambda x: x / 2, lambda x: [0] * x])
def test_code_that_needs_a_real_number_fixes_the_size(needs_an_int):
    trace = Trace([7])
    assert needs_an_int(trace.symbol(0)) == needs_an_int(7)
    admits = admission(trace.end())
    assert [size for size in range(20) if admits([size])] == [7]


@pytest.mark.parametrize(("first", "second"), [(2**63 - 1, 5), (5, 2**63 - 1), (-(2**62), -5), (2**63 - 1, 2**62)])
def test_a_huge_integer_is_told_from_others(first, second):
    trace = Trace([first])
    assert (trace.symbol(0) < 2**60) == (first < 2**60)
    assert not admission(trace.end())([second])

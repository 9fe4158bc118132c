"""What the two differential fuzzers share: values that break compilers, and the long run.

python tests/differential/test_against_eager.py FIRST_SEED COUNT [cpu or cuda]
"""

import sys
import traceback
import warnings
from collections import Counter
from enum import IntEnum

import numpy as np

REALS = [0.0, -0.0, 1.0, -1.0, 0.5, 0.1, -2.5, 3.0, 257.0, 2049.0, -1e4, 65504.0, 70000.0, 1e9, 1e-7, 1e-30, 3e38]
NOT_FINITE = [np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 3, -7, 77, 127, -128, 255, 1000, 1103515245, 2**24 + 1, 2**31 - 1, -(2**31), 10**10]
EXTREME_INTEGERS = [2**53 + 1, 2**63 - 1, -(2**63)]


class Accuracy(IntEnum):
    """How closely a value must agree, and so what may be computed from it without blurring the check."""

    EXACT = 0
    UNROUNDED = 1  # exact when stored, cast or compared, but 16-bit arithmetic on it may see f32's digits
    CLOSE = 2  # within a few roundings, as after a sum or an exponential


def draw(rng, shape, is_real):
    """Half of the arrays are tame, so that not every result drowns in NaN."""
    tame = rng.integers(-12, 13, shape) / 4 if is_real and rng.random() < 0.5 else rng.standard_normal(shape) * 3
    pool = REALS + NOT_FINITE if is_real else INTEGERS + EXTREME_INTEGERS
    wild = rng.random(shape) < rng.choice([0, 0.4])
    return np.where(wild, rng.choice(np.array(pool), shape), np.asarray(tame).astype(float if is_real else np.int64))


def pick(rng, options):
    return options[rng.integers(len(options))]


def main(check):
    """`check(seed, device)` raises on a disagreement, or returns the reason why a case proves nothing."""
    warnings.simplefilter("ignore")
    first, count, device = int(sys.argv[1]), int(sys.argv[2]), (*sys.argv, "cpu")[3]
    outcomes = Counter()
    for seed in range(first, first + count):
        try:
            outcomes[check(seed, device) or "agree"] += 1
        except Exception:
            outcomes["DISAGREE"] += 1
            print(f"seed {seed}:", traceback.format_exc(limit=-3), flush=True)
    print(f"seeds {first} to {first + count - 1} on {device}: {dict(outcomes)}")
    sys.exit("DISAGREE" in outcomes)

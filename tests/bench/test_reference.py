import numpy as np

import tilewright as tw
from tilewright.bench.reference import relative_error, tolerance


def test_a_result_that_rounds_to_zero_passes_and_a_wrong_one_does_not():
    a, b = np.full((1, 1, 1, 12), -1, np.float32), np.ones((1, 1, 1, 12), np.float32)
    problem = tw.plan(tw.matmul, (a, b.swapaxes(2, 3)), {"activation": "gelu"})._schedule.problem
    out = tw.matmul(a, b.swapaxes(2, 3), activation="gelu")
    assert relative_error(problem, [a, b, out]) <= tolerance(problem) < relative_error(problem, [a, b, out + 1e-4])

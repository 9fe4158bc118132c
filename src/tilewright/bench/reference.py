"""Checks a result against float64, at a sample of its elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import EPSILON, DType, accumulator
from tilewright.scalar.meaning import evaluate
from tilewright.tiling.problem import Problem

_SAMPLES = 128  # along each of the result's two sides


def _sample(extent: int, seed: int) -> NDArray[np.int64]:
    """Both ends, where mistakes gather, and a scattering between."""
    return np.unique([0, extent - 1, *np.random.default_rng(seed).integers(extent, size=_SAMPLES)])


def tolerance(problem: Problem) -> float:
    """One rounding of the result, and the drift of a long sum."""
    summed_in = DType.f16 if problem.precision == "tf32" else accumulator(problem.dtype)  # the same mantissa
    drift = 2 if problem.precision == "tf32" else 4 + problem.extents[3] ** 0.5
    return EPSILON.get(problem.out.dtype, 0.0) + drift * EPSILON.get(summed_in, 0.0)


def relative_error(problem: Problem, arrays: Sequence[NDArray[Any]]) -> float:
    """‖out − reference‖ / ‖reference‖ for arrays shaped as the problem's tensors; infinite if any is NaN."""
    a, b, out, *sides = arrays
    if (out != out).any():
        return float("inf")
    rows, columns = _sample(out.shape[2], 0), _sample(out.shape[3], 1)
    sums = a[-1, -1, rows].astype(float) @ b[-1, -1, columns].astype(float).T
    where: Any = (-1, -1, *np.ix_(rows, columns))
    expected = evaluate(problem.epilogue.expr, sums, [side[where].astype(float) for side in sides])
    return float(np.linalg.norm(out[where].astype(float) - expected) / (np.linalg.norm(expected) or 1))

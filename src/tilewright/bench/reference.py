"""Checks a result against float64, at a sample of its elements."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import EPSILON, DType, accumulator
from tilewright.ops.attention import Attention
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.scalar.meaning import evaluate

_SAMPLES = 128  # along each of the result's two sides


def _sample(extent: int, seed: int) -> NDArray[np.int64]:
    """Both ends, where mistakes gather, and a scattering between."""
    return np.unique([0, extent - 1, *np.random.default_rng(seed).integers(extent, size=_SAMPLES)])


def tolerance(problem: Contraction | Attention) -> float:
    """One rounding of the result, and the drift of a long sum."""
    if isinstance(problem, Attention):  # its weights are rounded too
        return 2 * EPSILON[problem.out.dtype] + (16 + float(np.sqrt(problem.keys))) * EPSILON[DType.f32]
    summed_in = DType.f16 if problem.precision == "tf32" else accumulator(problem.dtype)  # the same mantissa
    drift = 2 if problem.precision == "tf32" else 4 + problem.extents[3] ** 0.5
    return EPSILON.get(problem.out.dtype, 0.0) + drift * EPSILON.get(summed_in, 0.0)


def _matmul_sums(a: NDArray[Any], b: NDArray[Any]) -> tuple[Any, NDArray[Any]]:
    rows, columns = _sample(a.shape[2], 0), _sample(b.shape[2], 1)
    return (-1, -1, *np.ix_(rows, columns)), a[-1, -1, rows].astype(float) @ b[-1, -1, columns].astype(float).T


def _conv_sums(problem: Conv, images: NDArray[Any], filters: NDArray[Any]) -> tuple[Any, NDArray[Any]]:
    """Every filter, at a sample of the pixels."""
    groups, pixels, group_filters, _ = problem.extents
    n, p, q = np.unravel_index(_sample(pixels, 0), (problem.out.shape[0], *problem.out.shape[2:]))
    sums = np.zeros((len(n), groups, group_filters))
    for r, s in np.ndindex(filters.shape[2:]):
        h, w = problem.vertical.source(p, r), problem.horizontal.source(q, s)
        inside = (h >= 0) & (h < images.shape[2]) & (w >= 0) & (w < images.shape[3])
        values = images[n[inside], :, h[inside], w[inside]].astype(float).reshape(-1, groups, filters.shape[1])
        weights = filters[:, :, r, s].astype(float).reshape(groups, group_filters, -1)
        sums[inside] += np.einsum("pgc,gkc->pgk", values, weights)
    return (n, slice(None), p, q), sums.reshape(len(n), -1)


def _attended(problem: Attention, q: NDArray[Any], k: NDArray[Any], v: NDArray[Any]) -> tuple[Any, NDArray[Any]]:
    """A sample of the last head's rows."""
    seen, rows = problem.visibility, _sample(q.shape[2], 0)
    distance = np.arange(problem.keys) - (rows[:, None] + problem.keys - q.shape[2])
    left, right = (inf if reach is None else reach for reach in (seen.left, seen.right))
    is_seen = (-left <= distance) & (distance <= right)
    scores = q[-1, -1, rows].astype(float) @ k[-1, -1].astype(float).T * problem.scale
    weights = np.exp(scores - scores.max(1, keepdims=True)) * is_seen
    return (-1, -1, rows), weights @ v[-1, -1].astype(float) / np.maximum(weights.sum(1, keepdims=True), 1e-300)


def relative_error(problem: Contraction | Attention, arrays: Sequence[NDArray[Any]]) -> float:
    """‖out − reference‖ / ‖reference‖ for arrays shaped as the problem's tensors; infinite if any is NaN.

    Operands are of size 1, so a smaller reference counts as 1: a lone sum may cancel, or an activation flatten it.
    """
    out = arrays[problem.output_slots[0]]
    if (out != out).any():
        return float("inf")
    if isinstance(problem, Attention):
        where, expected = _attended(problem, *arrays[:3])
    else:
        a, b, _, *sides = arrays
        where, sums = _conv_sums(problem, a, b) if isinstance(problem, Conv) else _matmul_sums(a, b)
        expected = evaluate(problem.epilogue.expr, sums, [side[where].astype(float) for side in sides])
    return float(np.linalg.norm(out[where].astype(float) - expected) / np.maximum(np.linalg.norm(expected), 1))

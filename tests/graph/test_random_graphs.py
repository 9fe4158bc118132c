"""Random programs of views, maps, reduces and products, through every pass, against NumPy."""

from math import prod

import numpy as np
import pytest
from models import run_graph

from tilewright.dtypes import DType
from tilewright.graph import operators
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant
from tilewright.ops.tensor import Tensor
from tilewright.scalar.functions import FUNCTIONS


def extend(g, rng, pairs):
    """One more value, as a view and as an array."""
    view, array = pairs[-1] if rng.random() < 0.75 else pairs[rng.integers(len(pairs))]
    axis = int(rng.integers(array.ndim))
    others = [
        pair
        for pair in pairs
        if pair[1].ndim == array.ndim
        and all(np.isin(e, (1, own)) for e, own in zip(pair[1].shape, array.shape, strict=True))
    ]
    other, values = others[rng.integers(len(others))]
    match rng.integers(12):
        case 0:
            order = rng.permutation(array.ndim).tolist()
            return view.permute(order), array.transpose(order)
        case 1:
            shape = [prod(array.shape[:axis]), *((2, -1) if prod(array.shape[axis:]) % 2 == 0 else (-1,))]
            return g.reshape(view, shape), array.reshape(shape)
        case 2:
            start, step = int(rng.integers(array.shape[axis])), int(rng.choice([1, 1, 2, -1]))
            return view.slice(axis, start, None, step), array[(slice(None),) * axis + (slice(start, None, step),)]
        case 3:
            return g.map(FUNCTIONS["tanh"], view), np.tanh(array)
        case 4 | 5:
            return g.map(FUNCTIONS["sub"], view, other), array - values
        case 6:
            scale = rng.uniform(0.5, 1.5, array.shape[-1]).astype(np.float32)
            return g.map(FUNCTIONS["mul"], view, constant(scale)), array * scale
        case 7:
            return operators.mean(g, view, [axis]), array.mean(axis, keepdims=True)
        case 8:
            return g.map(FUNCTIONS["sub"], view, g.reduce("row_max", view, [axis])), array - array.max(
                axis, keepdims=True
            )
        case 9:
            return g.concat([view, other.broadcast(view.shape)], axis), np.concatenate(
                [array, np.broadcast_to(values, array.shape)], axis
            )
        case 10:
            index = rng.integers(array.shape[axis], size=3)
            return operators.take(g, view, axis, [constant(index)]), array.take(index, axis)
    weights = (rng.standard_normal((array.shape[-1], rng.choice([4, 6, 8]))) / array.shape[-1] ** 0.5).astype(
        np.float32
    )
    return g.matmul(view, constant(weights)), array @ weights


@pytest.mark.parametrize("seed", range(16))
def test_passes_keep_the_meaning(device, seed):
    """Odd seeds want many of the values, which then come several from a pass, or share a launch."""
    rng, g = np.random.default_rng(seed), Builder()
    x = rng.standard_normal((2, 6, 4, 8)).astype(np.float32)
    pairs = [(g.input("x", Tensor.dense(DType.f32, x.shape)), x.astype(np.float64))]
    for _ in range(14):
        pairs.append(extend(g, rng, pairs))
    wanted = [pairs[-1], *(pairs[at] for at in rng.integers(len(pairs), size=8 if seed % 2 else 1))]
    outputs = {str(i): g.output(view, Tensor.dense(DType.f32, view.shape)) for i, (view, _) in enumerate(wanted)}
    for actual, (_, expected) in zip(run_graph(g.graph(outputs), device, [x]).values(), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)

"""Random products of quantised weights, of 8-bit operands and among experts, against float64 on what they stand for."""

import fuzzing
import ml_dtypes
import numpy as np
import pytest
from fuzzing import pick
from support import ACTIVATIONS, STORAGES, Guarded, activate, assert_close

import tilewright as tw

TYPES = "f32", "bf16", "f16"


def size(rng, most):
    return int(np.exp(rng.uniform(0, np.log(most))))


def narrow(rng, dtype, shape):
    """Dense along either of its last axes, or along neither."""
    *batch, rows, columns = shape
    side = 2 * max(rows, columns)
    if dtype == "fp8":
        whole = rng.standard_normal((*batch, side, side), np.float32).astype(ml_dtypes.float8_e4m3fn)
    else:
        whole = rng.integers(0, 256, (*batch, side, side), np.uint8).view(dtype)
    return pick(rng, [whole, whole.swapaxes(-1, -2), whole[..., ::2, ::-2]])[..., :rows, :columns]


def scaled(rng, values, shapes):
    """A scale of one of the shapes, and what the values then stand for."""
    scales = spread = rng.uniform(0.5, 2, (*values.shape[:-2], *pick(rng, shapes))).astype(np.float32) / 16
    for axis in -2, -1:
        if scales.shape[axis] not in (1, values.shape[axis]):
            spread = spread.take(np.arange(values.shape[axis]) // 128, axis)
    return scales, values.astype(float) * spread


def with_scales(rng, experts, m, n, k):
    types, blocks = pick(rng, [("fp8", "fp8"), ("i1", "i1"), ("u1", "i1"), ("i1", "u1")]), -(-k // 128)
    a, b = narrow(rng, types[0], (m, k)), narrow(rng, types[1], (*experts, k, n))
    a_scale, left = scaled(rng, a, [(1, 1), (m, 1), (m, blocks)])
    b_scale, right = scaled(rng, b, [(1, 1), (1, n), (blocks, n), (blocks, -(-n // 128))])
    return (a, b), {"a_scale": a_scale, "b_scale": b_scale}, left, right


def with_codes(rng, experts, m, n, k):
    a, group = Guarded((m, k), pick(rng, TYPES), pick(rng, STORAGES), rng=rng), pick(rng, [None, 2, 16, 32, 50, 128])
    if rng.random() < 0.6:
        w = tw.quantize(rng.standard_normal((*experts, k, n)), pick(rng, ["int8", "int4", "fp8", "mxfp4"]), group=group)
        return (a.array, w), {}, a.values, w.dequantize().astype(float)
    bits, group = pick(rng, [4, 8]), group or k + k % 2
    values, groups = rng.integers(0, 2**bits, (*experts, k, n)), np.arange(k) // group
    scales = rng.standard_normal((*experts, groups[-1] + 1, n), np.float32) / 2**bits
    zeros = rng.integers(0, 2**bits, scales.shape) + pick(rng, [0, 0.25])
    w = tw.prepack(values, scales=scales, zeros=zeros, bits=bits, group=group)
    return (a.array, w), {}, a.values, (values - zeros[..., groups, :]) * scales[..., groups, :]


def with_floats(rng, experts, m, n, k):
    dtype = pick(rng, TYPES)
    a, b = (Guarded(shape, dtype, pick(rng, STORAGES), rng=rng) for shape in ((m, k), (*experts, k, n)))
    return (a.array, b.array), {}, a.values, b.values


def check(seed, device="cpu"):
    rng = np.random.default_rng(seed)
    experts, m, n, k = pick(rng, [(), (), (1,), (5,)]), size(rng, 300), size(rng, 700), size(rng, 700)
    kinds = [with_scales, with_codes, *[with_floats] * len(experts)]
    operands, options, a, b = pick(rng, kinds)(rng, experts, m, n, k)
    dtype, alpha, activation = pick(rng, TYPES), pick(rng, [1.0, 0.01]), pick(rng, list(ACTIVATIONS))
    sums, magnitude = alpha * (a @ b), alpha * (abs(a) @ abs(b))
    for name, shape in ("bias", (n,)), ("residual", (m, n)):
        if rng.random() < 0.5:
            side = Guarded(shape, dtype, rng=rng)
            options[name], sums, magnitude = side.array, sums + side.values, magnitude + abs(side.values)
    expected = activate(sums, activation)
    if experts:
        options["offsets"] = np.sort(rng.integers(0, m + 1, experts)).astype(pick(rng, ["i4", "i8"]))
        owners = np.searchsorted(options["offsets"], np.arange(m), "right")  # rows that are left over are zeros
        padded = (np.concatenate([each, 0 * each[:1]]) for each in (expected, magnitude))
        expected, magnitude = (each[owners, np.arange(m)] for each in padded)
    out = Guarded((m, n), dtype, pick(rng, STORAGES))
    tw.matmul(*operands, out=out.array, alpha=alpha, activation=activation, **options)
    assert_close(out.array, expected, dtype, magnitude)
    out.assert_guards_intact()


@pytest.mark.parametrize("seed", range(16))
def test_random_products(seed):
    check(seed)


if __name__ == "__main__":
    fuzzing.main(check)

import pickle
from copy import deepcopy

import ml_dtypes
import numpy as np
import pytest
import torch
from support import Guarded, activate, assert_close

import tilewright as tw

FORMATS = {"int8": 0.008, "int4": 0.11, "fp8": 0.03, "mxfp4": 0.13}  # with the error that normal weights may take
RNG = np.random.default_rng(0)


def check(w, a_shape, dtype="f32", storage="dense", overrides=None):
    a, weights = Guarded(a_shape, dtype, storage, rng=RNG), w.dequantize().astype(float)
    bias = Guarded(weights.shape[1:], dtype, rng=RNG)
    out = Guarded((*a_shape[:-1], weights.shape[1]), dtype, storage)
    options = {"bias": bias.array, "activation": "relu", "out": out.array}
    tw.matmul(a.array, w, **options, plan=overrides and tw.plan(tw.matmul, (a.array, w), options, overrides=overrides))
    expected = activate(a.values @ weights + bias.values, "relu")
    assert_close(out.array, expected, dtype, abs(a.values) @ abs(weights) + 4)
    out.assert_guards_intact()


@pytest.mark.parametrize(("format", "error"), FORMATS.items())
def test_one_packing_serves_both_kernels(format, error):
    weights = RNG.standard_normal((333, 150), np.float32)
    w = tw.quantize(weights, format)
    assert error / 2 < np.linalg.norm(w.dequantize() - weights) / np.linalg.norm(weights) < error
    check(w, (3, 333), overrides={"dot": True, "mr": 2, "nc": 64})
    check(w, (2, 19, 333), overrides={"dot": False, "kc": 100, "mr": 4, "nc": 64})


@pytest.mark.parametrize(("k", "n", "group"), [(1, 1, 128), (7, 65, 2), (600, 8, 300), (0, 5, 32), (5, 0, 32)])
def test_odd_sizes_types_and_strides(k, n, group):
    w = tw.quantize(RNG.standard_normal((n, k)).T, "int4", group=group)
    for dot in True, False:
        check(w, (2, k), "bf16", "strided", {"dot": dot, "mr": 1})


@pytest.mark.parametrize(
    ("values", "bits", "zeros"),
    [
        (np.arange(16, dtype=np.uint8), 4, 8),
        (np.arange(-8, 8), 4, 0.5),
        (np.arange(256, dtype=np.uint8), 8, 3),
        (np.arange(-128, 128, dtype=np.int8), 8, None),
        (np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(ml_dtypes.float8_e4m3fn).astype("f4"), 8, None),
        (np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype("f4"), 4, None),
    ],
)
def test_every_code_that_someone_else_made_is_read_exactly(values, bits, zeros):
    values, scales = np.stack([values, values[::-1]] * 2), RNG.standard_normal((2, len(values)), np.float32)
    w = tw.prepack(values, scales=scales, zeros=zeros, bits=bits)
    expected = (values.astype("f4") - (zeros or 0)) * scales.repeat(2, 0)
    assert np.array_equal(w.dequantize(), expected)
    for dot in True, False:
        plan = tw.plan(tw.matmul, (identity := np.eye(4, dtype="f4"), w), overrides={"dot": dot})
        assert np.array_equal(tw.matmul(identity, w, plan=tw.Plan.from_json(plan.to_json())), expected)


def test_square_blocks_of_scales_and_pytorch_tensors():
    values, scales = torch.randint(-9, 9, (10, 7), dtype=torch.int8), torch.rand(3, 2).bfloat16()
    w = tw.prepack(values, scales=scales, group=4)
    expected = values * scales.float().repeat_interleave(4, 0).repeat_interleave(4, 1)[:10, :7]
    assert torch.equal(w.dequantize(), expected)
    torch.testing.assert_close(tw.matmul(torch.ones(10), w), expected.sum(0))


ONES = np.ones((6, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.quantize(ONES, "int3"), "did you mean 'int"),
        (lambda: tw.quantize(ONES[0], "int8"), r"only \(K, N\) or"),
        (lambda: tw.quantize(ONES * np.nan, "fp8"), "must be finite"),
        (lambda: tw.quantize(ONES * np.inf, "int4"), "must be finite"),
        (lambda: tw.quantize(ONES, "int4", group=3), "4 would work"),
        (lambda: tw.prepack(ONES.astype(int) * 16, scales=1.0, bits=4), "-8 to 7, or 0 to 15"),
        (lambda: tw.prepack(ONES.astype(int) * 300, scales=1.0), "-128 to 127, or 0 to 255"),
        (lambda: tw.prepack(ONES * 0.3, scales=1.0), "float8_e4m3fn"),
        (lambda: tw.prepack(ONES, scales=ONES[:4]), "give group="),
        (lambda: tw.prepack(ONES, scales=ONES[:2, :3]), r"need \(2, 4\)"),
        (lambda: tw.prepack(ONES, bits=4), "give their scales"),
        (lambda: tw.matmul(np.ones(6), tw.quantize(ONES, "int8")), "not f64"),
        (
            lambda: tw.plan(tw.matmul, (ONES.T, tw.quantize(ONES, "int8")), machine="n150"),
            "not on Wormhole|not on n150",
        ),
        (lambda: tw.matmul(torch.ones(6, requires_grad=True), tw.quantize(ONES, "int8")), "needs gradients"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tw.Error, match=message):
        call()


def test_huge_and_infinite_activations():
    w, a = tw.quantize(RNG.standard_normal((200, 70)), "int4"), RNG.standard_normal((1, 200), np.float32)
    exact = w.dequantize().astype(float)
    assert_close(tw.matmul(a * np.float32(1e33), w), a * 1e33 @ exact, "f32", abs(a) * 1e33 @ abs(exact))
    a[0, 5] = np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(tw.matmul(a, w), a @ exact)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_quantised_weights_can_be_copied_and_pickled(array):
    w, x = tw.quantize(array(np.eye(64, dtype="f4")), "int4"), array(np.arange(64, dtype="f4")[None])
    for copy in deepcopy(w), pickle.loads(pickle.dumps(w)):
        assert (tw.matmul(x, copy) == tw.matmul(x, w)).all()
        assert type(copy.dequantize()) is type(x)

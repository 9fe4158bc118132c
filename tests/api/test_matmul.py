import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ACTIVATIONS, DTYPES, STORAGES, Guarded, activate, check_matmul, to_float64

import tilewright as tw

sizes = st.sampled_from([1, 2, 3, 7, 8, 17, 40, 64, 65, 130, 264])
storages = st.sampled_from(STORAGES)


def input_dtypes(device):
    return st.just(natural(device)[:2]) | st.just(("f16", "f16")) | st.tuples(*[st.sampled_from(list(DTYPES))] * 2)


def natural(device):
    return ("bf16",) * 3 if device == "cuda" else ("f32",) * 3


@pytest.mark.parametrize("activation", ACTIVATIONS)
@settings(max_examples=10)
@given(data=st.data())
def test_any_shape_stride_dtype_and_epilogue(device, activation, data):
    m, n, k = (data.draw(sizes) for _ in range(3))
    check_matmul(
        (m, k),
        (k, n),
        device=device,
        dtypes=(*data.draw(input_dtypes(device)), data.draw(st.sampled_from(list(DTYPES)))),
        storages=data.draw(st.tuples(storages, storages, storages)),
        bias=data.draw(st.sampled_from([None, (n,), (m, 1), ()])),
        residual=data.draw(st.none() | storages),
        activation=activation,
        alpha=data.draw(st.sampled_from([1.0, -0.75])),
        prepack=data.draw(st.booleans()),
    )


@pytest.mark.parametrize("storage", ["dense", "padded"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((24,), (24,)),
        ((24,), (24, 40)),
        ((40, 24), (24,)),
        ((24,), (3, 24, 40)),
        ((3, 40, 24), (24,)),
        ((3, 10, 24), (24, 40)),
        ((3, 1, 24), (24, 40)),
        ((10, 24), (3, 24, 40)),
        ((2, 1, 10, 24), (3, 24, 40)),
        ((2, 1, 3, 1, 10, 24), (2, 1, 2, 24, 9)),
        ((0, 24), (24, 40)),
        ((10, 24), (24, 0)),
        ((10, 0), (0, 40)),
        ((0, 10, 24), (24, 40)),
        ((0, 10, 24), (0, 24, 40)),
    ],
)
def test_numpy_rules_for_batches_vectors_and_empty_axes(device, a, b, storage):
    check_matmul(a, b, device=device, dtypes=natural(device), storages=(storage,) * 3, residual="dense")


def test_more_batch_axes_than_numpy_broadcasts():
    a, b = torch.arange(12.0).reshape(3, *[1] * 40, 2, 2), torch.arange(8.0).reshape(2, 2, 2)
    assert torch.equal(tw.matmul(a, b).reshape(3, 2, 2, 2), a.reshape(3, 1, 2, 2) @ b)


def test_a_deep_and_wide_product(device):
    check_matmul((310, 2100), (2100, 700), device=device, dtypes=natural(device), bias=(700,), activation="relu")


def test_broadcast_operands(device):
    dtype = torch.bfloat16
    a, b = torch.ones(1, 1, dtype=dtype, device=device).expand(9, 32), torch.arange(8, dtype=dtype, device=device)
    assert torch.equal(tw.matmul(a, b.expand(32, 8)), 32 * b.expand(9, 8))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_activations_are_accurate_over_the_whole_range(activation, dtype):
    tiny = np.geomspace(1e-30, 1, 200)
    x = np.concatenate([np.linspace(-12, 12, 2001), tiny, -tiny, [-1e30, -800, -90, 90, 800, 1e9, np.nan]])
    x = x.astype(DTYPES[dtype])
    result = tw.matmul(np.ones((1, 1), x.dtype), x[None], activation=activation)[0]
    epsilon = np.finfo(x.dtype).eps
    cancels = activation in ("gelu", "gelu_tanh")  # 1 + erf, as in PyTorch
    expected = activate(x.astype(float), activation)
    np.testing.assert_allclose(result, expected, rtol=8 * epsilon, atol=12 * epsilon if cancels else 1e-36)


def test_the_result_is_of_the_inputs_kind_and_promoted_type():
    assert tw.matmul(np.ones((2, 3), np.float16), np.ones((3, 2), np.float32)).dtype == np.float32
    result = tw.matmul(torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(3, 2, dtype=torch.bfloat16), out_dtype="half")
    assert torch.equal(result, torch.full((2, 2), 3, dtype=torch.float16))


def test_arrays_whose_bytes_are_not_their_values():
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert np.array_equal(tw.matmul(a.astype(">f4"), a.T), a @ a.T)
    assert np.array_equal(tw.matmul(torch._neg_view(torch.from_numpy(a)), torch.from_numpy(a.T)), -a @ a.T)


@pytest.mark.parametrize("role", ["a", "b", "residual", "transposed residual"])
def test_out_may_overlap_an_input(device, role):
    rng, dtype = np.random.default_rng(0), natural(device)[0]
    a, b, residual = (Guarded((200, 200), dtype, device=device, rng=rng).array for _ in range(3))
    expected = to_float64(tw.matmul(a, b, residual=residual))
    out = {"a": a, "b": b, "residual": residual, "transposed residual": residual.T}[role]
    np.testing.assert_allclose(to_float64(tw.matmul(a, b, residual=residual, out=out)), expected, rtol=0.01, atol=0.01)


def test_the_same_call_gives_the_same_bits(device):
    rng, dtype = np.random.default_rng(0), natural(device)[0]
    a, b = (Guarded(shape, dtype, device=device, rng=rng).array for shape in ((40, 4096), (4096, 512)))
    first, *others = (to_float64(tw.matmul(a, b, out_dtype="f32")) for _ in range(8))
    assert all(np.array_equal(first, other) for other in others)


A = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, np.ones((5, 4), np.float32), {}, r"4 columns, but b of shape \(5, 4\) has 5 rows; pass b.T"),
        (np.ones((2, 4, 4)), np.ones((3, 4, 4)), {}, "batch axes"),
        (np.float32(1), A, {}, "a: expected a NumPy"),
        (np.ma.masked_less(A, 2), A, {}, "mask would be ignored"),
        (np.broadcast_to(A[:1], (10**14, 4)), A, {}, "out of memory on cpu"),
        (A, None, {}, "b: expected a NumPy"),
        (A, torch.ones(4, 4, device="meta"), {}, "b is on meta"),
        (A.astype(np.complex64), A, {}, "unknown dtype of a 'complex64'.*f32"),
        (A.astype(np.int32), A.astype(np.int32), {}, "not i32"),
        (A, A, {"bias": np.ones(3, np.float32)}, r"bias has shape \(3,\)"),
        (A, A, {"activation": "gelo"}, "did you mean 'gelu'"),
        (A, A, {"activation": ["relu"]}, "no valid option"),
        (A, A, {"alpha": "2"}, "real number"),
        (A, A, {"alpha": 10**400}, "the largest float"),
        (A, A, {"out": np.broadcast_to(A, A.shape)}, "read-only"),
        (A, A, {"out": np.ones((4, 5), np.float32)}, "out has shape"),
        (A, A, {"out": torch.ones(4).expand(4, 4)}, "share memory"),
        (A, A, {"out": A.copy(), "out_dtype": "f64"}, "leave out_dtype out"),
        (A, A, {"machine": "h1000"}, "did you mean 'h100'"),
        (A, A, {"machine": "h100"}, "does not match operands on cpu"),
        (A, A, {"precision": "tf32"}, "leave it out"),
        (A, A, {"plan": "plan.json"}, "must be a Plan"),
    ],
)
def test_bad_input_is_refused_with_a_way_out(a, b, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.matmul(a, b, **options)


def test_prepacked_weights_are_a_copy_that_only_b_may_be():
    weights = A.copy()
    packed = tw.prepack(weights)
    weights[:] = 0
    assert np.array_equal(tw.matmul(A, packed), A @ A)
    with pytest.raises(tw.InputError, match="only b or w"):
        tw.matmul(packed, A)
    with pytest.raises(tw.InputError, match="prepacked for the CPU"):
        tw.matmul(A, packed, machine="n150")
    with pytest.raises(tw.InputError, match="the other of matmul and conv2d"):
        tw.matmul(A, tw.prepack(np.ones((4, 4, 4, 4), np.float32)))


@pytest.mark.parametrize("first", [0, 3])
def test_a_tensor_without_memory_is_refused(first):
    whole, freed = torch.ones(4, 4), torch.ones(8, 4)
    freed = freed[first:][:4]
    freed.untyped_storage().resize_(0)  # as FSDP does between layers
    for use in (lambda x: tw.matmul(whole, x), lambda x: tw.matmul(whole, whole, out=x), tw.prepack):
        with pytest.raises(tw.InputError, match="no memory of its own"):
            use(freed)


def test_an_out_that_autograd_follows_is_refused():
    a, out = torch.ones(4, 4), 2 * torch.ones(4, 4, requires_grad=True)
    with pytest.raises(tw.InputError, match="out requires a gradient"):
        tw.matmul(a, a, out=out)
    with torch.no_grad():
        assert (tw.matmul(a, a, out=out) == 4).all()


def test_a_vast_broadcast_batch_is_not_walked_if_empty_or_out_of_memory():
    a, b = np.broadcast_to(A, (10**6, 1, 10**6, 1, 4, 4)), np.broadcast_to(A, (1, 9, 1, 9, 4, 4))
    a = np.lib.stride_tricks.as_strided(a, strides=(4, 0, 4, 0, 16, 4))  # never read
    assert tw.matmul(a[..., :0, :], b).shape == (10**6, 9, 10**6, 9, 0, 4)
    with pytest.raises(tw.DeviceError, match="out of memory"):
        tw.matmul(a, b)

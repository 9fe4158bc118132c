import dataclasses

import numpy as np
import pytest
from support import check_conv2d, check_matmul, machine_like, run_python

import tilewright as tw
from tilewright.backends.cpu.prepack import panel_widths
from tilewright.dtypes import DType
from tilewright.hardware.host import host_cpu

FUSED = {"bias": True, "residual": True, "activation": "relu", "channels_last": [True] * 3}


@pytest.mark.parametrize(
    ("vector_bytes", "registers", "dtype"), [(16, 32, "f32"), (16, 32, "f64"), (32, 16, "f32"), (64, 32, "bf16")]
)
def test_every_vector_width_on_any_host(tmp_path, vector_bytes, registers, dtype):
    machine = machine_like(tmp_path, vector_bytes=vector_bytes, vector_registers=registers)
    common = {"dtypes": (dtype,) * 3, "machine": machine}
    check_matmul((50, 70), (70, 150), bias=(150,), prepack=dtype == "f64", **common)
    check_matmul((2, 70), (70, 150), overrides={"dot": True}, **common)
    check_conv2d((1, 20, 7, 9), (40, 20, 3, 3), overrides={"winograd": True}, **FUSED, **common)
    check_conv2d((1, 22, 7, 9), (22, 2, 3, 3), prepack=True, **FUSED, **common)


@pytest.mark.parametrize("storages", [("dense", "dense", "dense"), ("transposed", "transposed", "strided")])
@pytest.mark.parametrize(
    "flags",
    [{}, {"swap": True}, {"pack_a": True, "pack_b": False}, {"dot": True}, {"dot": True, "swap": True}],
    ids=str,
)
def test_many_blocks_along_every_axis(storages, flags):
    overrides = {"mr": 2, "mc": 13, "nc": 64, "kc": 24, "dot": False, "swap": False, **flags}
    check_matmul((2, 131, 100), (2, 100, 150), storages=storages, residual="dense", overrides=overrides)


@pytest.mark.parametrize("dot", [False, True])
@pytest.mark.parametrize("k", [99, 101])
def test_shares_of_the_depth_add_up(dot, k):
    check_matmul((5, k), (k, 37), bias=(37,), alpha=0.5, activation="relu", overrides={"split_k": 3, "dot": dot})


@pytest.mark.parametrize("n", [389, 509])
def test_few_rows_read_two_prepacked_panels_at_once(n):
    weights = tw.prepack(np.ones((300, n), np.float32))
    plan = tw.plan(tw.matmul, (np.ones((2, 300), np.float32), weights), overrides={"threads": 1})
    choices = plan._schedule.choices
    assert choices.nr == 2 * plan._schedule.problem.b.panel
    check_matmul(
        (5, 300), (300, n), bias=(n,), prepack=True, overrides={"mr": 2, "nr": choices.nr, "nc": 128, "kc": 128}
    )


@pytest.mark.parametrize("m", [3, 40])
def test_prepacked_panels_are_tasks_of_one_pass_or_of_several_blocks_of_rows(m):
    panel = panel_widths(host_cpu(), DType.f32)[0]
    overrides = {"mr": 3, "mc": min(m, 15), "nr": panel, "nc": panel, "kc": 128}
    check_matmul((m, 300), (300, 389), bias=(389,), prepack=True, overrides=overrides)


@pytest.mark.parametrize(("groups", "channels", "filters"), [(2, 1, 3), (11, 2, 4)])
def test_groups_with_more_filters_than_channels_take_an_implicit_gemms_microtile(groups, channels, filters):
    shapes = (2, groups * channels, 9, 11), (groups * filters, channels, 3, 3)
    check_conv2d(*shapes, padding=(1,) * 4, bias=True, prepack=True, overrides={"mr": 12, "nr": 16})


def test_a_large_b_is_read_in_streams_by_several_rows():
    overrides = {"dot": True, "swap": False, "split_k": 1, "mr": 2, "mc": 37, "nc": 5000, "threads": 1}
    check_matmul((39, 133), (133, 8303), bias=(8303,), residual="strided", overrides=overrides)


def test_a_broadcast_operand_adds_nothing_past_the_depth():
    a, b = np.broadcast_to(np.float32(2), (2, 21)), np.broadcast_to(np.float32(3), (21, 5))
    plan = tw.plan(tw.matmul, (a, b), overrides={"dot": True})
    assert np.array_equal(tw.matmul(a, b, plan=plan), a @ b)


@pytest.mark.parametrize("prepack", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("winograd", [False, True])
def test_convolution_in_many_blocks(winograd, channels_last, prepack):
    options = {**FUSED, "channels_last": [channels_last] * 3, "padding": (2, 1, 0, 3), "prepack": prepack}
    overrides = {"mr": 4, "mc": 9, "nc": 64, "kc": 18, "winograd": winograd}
    check_conv2d((2, 2 * 41, 8, 10), (2 * 70, 41, 3, 3), overrides=overrides, **options)


def test_depthwise_filters_too_wide_to_unroll():
    check_conv2d((1, 20, 5, 30), (20, 1, 2, 11), stride=(1, 2), padding=(1, 1, 5, 5), **FUSED)


@pytest.mark.parametrize("taps", [1, 3])
def test_filters_prepacked_for_other_groups_are_refused(taps):
    w = tw.prepack(np.ones((200, 20, taps, taps), np.float32), groups=2)
    with pytest.raises(tw.PlanError, match=r"prepack\(w, groups=1\)"):
        tw.conv2d(np.ones((1, 20, 5, 5), np.float32), w)


@pytest.mark.parametrize(
    "workload", ["4096x4096x4096", "2x8192x8192", "8x8x4000000", "conv:n=1,c=256,h=56,w=56,k=256,r=3,s=3,padding=1"]
)
def test_many_cores_all_get_work_and_tiny_products_wake_none(tmp_path, workload):
    machine = machine_like(tmp_path, cores=32, memory_bandwidth=1e12)
    launch = tw.plan(workload, machine=machine)._schedule.launches[0]
    assert launch.tasks >= launch.threads == 32
    assert tw.plan("16x16x16", machine=machine)._schedule.choices.threads == 1


def test_out_may_lie_just_after_prepacked_filters():
    packed = tw.prepack(np.ones((64, 16, 1, 1), np.float32))
    memory = np.zeros(2 * 4096, np.uint8)
    memory[:4096] = packed.storage[packed.offset :][:4096]
    moved, out = dataclasses.replace(packed, storage=memory, offset=0), memory[4096:].view("f4").reshape(1, 64, 4, 4)
    assert (tw.conv2d(np.ones((1, 16, 4, 4), np.float32), moved, out=out) == 16).all()


@pytest.mark.parametrize("key", ["mc", "nc"])
def test_a_block_that_overflows_a_word_is_refused(key):
    with pytest.raises(tw.PlanError, match=rf"under 2\^62.*{key}=\d+.* would work"):
        tw.plan("8x64x64", machine="cpu", overrides={key: 2**63, "dot": True})


@pytest.mark.parametrize("channels", [3, 16])
def test_filters_too_large_for_a_block(channels):
    check_conv2d((1, channels, 300, 299), (2, channels, 299, 299))


@pytest.mark.parametrize("prepack", [False, True])
def test_winograd_keeps_infinities_as_the_direct_sum_does(prepack):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((1, 40, 9, 8), (2 * 70, 20, 3, 3)))
    x[0, 3, 2, 2], x[0, 25, 0, 7], x[0, 26, 1, 6], x[0, 7, 8, 0] = np.inf, -np.inf, np.inf, np.nan
    args, options = (x, tw.prepack(w, groups=2) if prepack else w), {"padding": 1, "groups": 2}
    plans = [tw.plan(tw.conv2d, args, options, overrides={"winograd": flag, "kc": 16}) for flag in (True, False)]
    actual, expected = (tw.conv2d(*args, **options, plan=plan) for plan in plans)
    assert np.isinf(expected).any()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("x", "w"), [((2, 3, 9, 75), (11, 3, 2, 5)), ((1, 6, 7, 20), (12, 1, 3, 3))])
def test_vectors_along_the_rows_of_channels_first_images(x, w):
    options = {**FUSED, "channels_last": [False] * 3, "padding": (2, 1, 3, 4), "stride": (2, 1), "dilation": (1, 2)}
    check_conv2d(x, w, overrides={"pack_b": False, "winograd": False, "mr": 2, "nc": 32, "mc": 100}, **options)


def test_the_planar_kernel_is_not_priced_faster_than_the_peak():
    x, w = np.ones((1, 64, 64, 64), np.float32), np.ones((64, 64, 3, 3), np.float32)
    overrides = {"pack_b": False, "winograd": False, "mr": 2, "nc": 4 * host_cpu().vector_bytes // x.itemsize}
    schedule = tw.plan(tw.conv2d, (x, w), {"padding": 1}, overrides=overrides)._schedule
    assert schedule.launches[0].limits["FMA units"] >= schedule.problem.flops / schedule.peak_flops


@pytest.mark.skipif(not host_cpu().bf16_pairs, reason="this processor does not multiply bf16 in pairs")
@pytest.mark.parametrize("prepack", [False, True])
@pytest.mark.parametrize("mc", [4, 60])
def test_bf16_in_pairs_at_odd_depths(prepack, mc):
    overrides = {"mr": 2, "mc": mc, "kc": 23, "dot": False, "swap": False, "winograd": False}
    common = {"dtypes": ("bf16", "bf16", "f32"), "prepack": prepack, "overrides": overrides}
    check_matmul((70, 52), (52, 75), storages=("transposed", "dense", "dense"), **common)
    check_conv2d((1, 29, 9, 8), (70, 29, 3, 2), padding=(1, 1, 1, 0), channels_last=[not prepack] * 3, **common)


def test_kernels_load_into_a_fragmented_address_space():
    script = """
import ctypes, mmap, numpy as np, tilewright as tw
x, libc, word, gap = np.ones((50, 64), "f"), ctypes.CDLL(None), ctypes.c_long, 3 << 30
tw.matmul(x, x.T)
libc.mmap.restype = word
def reserve(nbytes):
    return libc.mmap(word(0), word(nbytes), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, word(0))
base = reserve(64 * gap)
while reserve(mmap.PAGESIZE) > base:
    pass
for hole in range(64):
    libc.munmap(word(base + hole * gap + 65536), word(2 * mmap.PAGESIZE * (1 + hole % 3)))
for activation in "gelu", "silu":
    assert tw.matmul(x, x.T, activation=activation)[0, 0] == 64
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr

import re

import pytest
import torch
from support import Guarded, check_conv2d, check_matmul

import tilewright as tw
from tilewright.backends.cuda.nvrtc import compile_cubin

PLAIN = {"group_m": 1, "group_n": 1, "split_k": 1, "pingpong": False, "swap": False, "stages": 3, "slots": 2}
PLAIN |= {"column_slots": 0, "stream_k": 0}


def variant(block_m, block_n, **changes):
    return {**PLAIN, "kernel": "wgmma", "block_m": block_m, "block_n": block_n, **changes}


VARIANTS = [
    variant(128, 256, group_m=2),
    variant(128, 192, pingpong=True, group_n=2),
    variant(256, 192, slots=1),
    variant(192, 176, group_m=2, group_n=2),
    variant(64, 96, pingpong=True, stages=2, block_k=32),
    variant(128, 128, slots=4, pingpong=True),
    variant(256, 88, slots=0, column_slots=2, swap=True, group_n=2),
    variant(128, 200, slots=0, column_slots=1, swap=True, group_m=4, stream_k=1),
    variant(128, 136, slots=0, column_slots=2, swap=True, group_m=2, pingpong=True),
    variant(128, 256, group_n=2, stream_k=1),
    variant(192, 64, group_n=4, slots=1, stream_k=3),
    variant(64, 24, slots=0, swap=True, block_k=16),
    variant(64, 16, slots=0, swap=True, split_k=8),
    variant(128, 112, slots=0, split_k=3),
]
EPILOGUES = {"plain": {}, "fused": {"bias": (1064,), "residual": "padded", "activation": "gelu", "alpha": 0.5}}


def name(value):
    return "-".join(f"{key}{item}" for key, item in value.items() if PLAIN.get(key) != item and key != "kernel")


@pytest.mark.parametrize("overrides", VARIANTS, ids=name)
@pytest.mark.parametrize("fused", [False, True])
def test_compiles_with_no_spill_and_no_serialised_wgmma(overrides, fused):
    a = Guarded((1024, 1024), "bf16").array
    options = {"bias": a[0], "residual": a, "activation": "gelu"} if fused else {}
    overrides = {key: value for key, value in overrides.items() if key not in ("slots", "stages")}
    if fused and overrides["block_m"] * overrides["block_n"] > 16384:
        del options["residual"]  # it leaves so large a tile too few stages to be chosen
    plan = tw.plan(tw.matmul, (a, a.T), options, machine="h100", overrides=overrides)
    _, report = compile_cubin(plan._sources()["1_contraction.cu"], 90)
    assert " 0 bytes stack frame, 0 bytes spill stores" in report, report
    assert not re.search(r"C75\d\d|warning", report), report


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", VARIANTS, ids=name)
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    ("dtypes", "storages"),
    [
        (("bf16", "bf16", "bf16"), ("dense", "transposed", "dense")),
        (("f16", "f16", "f32"), ("padded transposed", "dense", "padded")),
        (("f16", "f16", "f16"), ("offset", "offset", "offset")),
    ],
    ids=["linear", "mn-major", "unaligned"],
)
def test_every_variant_over_several_waves(overrides, epilogue, dtypes, storages):
    shapes = (2, 4100, 520), (2, 520, 1064)
    check_matmul(*shapes, device="cuda", dtypes=dtypes, storages=storages, overrides=overrides, **EPILOGUES[epilogue])


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", VARIANTS[:-2], ids=name)
def test_one_step_and_blocks_with_no_rows(overrides):
    check_matmul((5, 8), (8, 8), device="cuda", dtypes=("bf16",) * 3, overrides=overrides | {"block_k": 64})


@pytest.mark.gpu
@pytest.mark.parametrize("width", range(8, 257, 8))
def test_every_width(width):
    overrides = variant(128, width, slots=2 * (width % 16 == 0))
    storages = ("dense", "dense" if width % 32 else "transposed", "dense")
    check_matmul((200, 136), (136, 600), device="cuda", dtypes=("bf16",) * 3, storages=storages, overrides=overrides)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8, 24, 48, 64, 72, 120, 128, 184, 248, 256])
def test_column_slots_of_any_width(width):
    overrides = variant(128, width, slots=0, column_slots=2, swap=True, group_m=2)
    check_matmul((601, 136), (136, 328), device="cuda", dtypes=("bf16",) * 3, bias=(328,), overrides=overrides)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "parts"), [(100, 3), (600, 2), (1100, 1), (1400, 1), (2100, 1), (4224, 1)])
def test_stream_k_in_the_only_wave_and_after_others(m, parts):
    options = {"bias": (1536,), "residual": "dense", "overrides": variant(128, 128, stream_k=parts)}
    check_matmul((m, 2600), (2600, 1536), device="cuda", dtypes=("bf16",) * 3, **options)


@pytest.mark.gpu
def test_stream_k_repeats_its_bits_in_a_workspace_that_it_has_used():
    a, b = torch.randn(2, 2, 1100, 4096, device="cuda", dtype=torch.bfloat16)
    plan = tw.plan(tw.matmul, (a[0], b[0].T), overrides=variant(128, 128, stream_k=1, slots=0))
    results = [tw.matmul(a[turn % 2], b[0].T, plan=plan) for turn in range(40)]
    assert all(torch.equal(result, results[turn % 2]) for turn, result in enumerate(results))
    torch.testing.assert_close(results[-1].float(), a[1].float() @ b[0].float().T, atol=0.1, rtol=0.01)


@pytest.mark.gpu
def test_a_chain_of_dependent_launches_sees_each_result():
    x = torch.randint(-3, 4, (256, 256), device="cuda").bfloat16()
    shift = torch.eye(256, device="cuda", dtype=torch.bfloat16).roll(1, 1)
    buffers = [x.clone(), torch.empty_like(x)]
    tw.matmul(buffers[0], shift, out=buffers[1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for step in range(100):
            tw.matmul(buffers[step % 2], shift, out=buffers[1 - step % 2])
    graph.replay()
    assert torch.equal(buffers[0], x.roll(100, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [each for each in VARIANTS if not each["swap"]], ids=name)
def test_every_variant_gathers_a_convolution(overrides):
    geometry = {"stride": (2, 1), "padding": (1, 2, 0, 3), "dilation": (1, 2)}
    options = {"device": "cuda", "dtypes": ("bf16",) * 3, "bias": True, "residual": True, "overrides": overrides}
    check_conv2d((9, 72, 61, 75), (200, 72, 3, 2), **geometry, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("block_m", "pingpong"), [(64, True), (192, False)])
@pytest.mark.parametrize(
    ("x", "w", "geometry"),
    [
        ((9, 64, 60, 52), (64, 64, 3, 3), {"padding": (1, 1, 1, 1)}),
        ((3, 72, 61, 75), (40, 72, 3, 2), {"stride": (2, 1), "padding": (1, 2, 0, 3), "dilation": (1, 2)}),
        ((2, 16, 5, 90), (24, 16, 5, 5), {"padding": (2, 2, 2, 2)}),
        ((4, 3, 100, 90), (64, 3, 7, 7), {"stride": (2, 2), "padding": (3, 3, 3, 3)}),
    ],
)
def test_patches(x, w, geometry, block_m, pingpong):
    overrides = {"patches": True, "block_m": block_m, "pingpong": pingpong}
    options = {"device": "cuda", "dtypes": ("bf16",) * 3, "bias": True, "residual": True, "overrides": overrides}
    check_conv2d(x, w, **geometry, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [{"group_n": 1, "pingpong": True}, {"group_n": 2, "block_m": 256}], ids=str)
@pytest.mark.parametrize("b", ["transposed", "dense"])
@pytest.mark.parametrize(("n", "k"), [(136, 200), (8, 24)])
def test_a_resident_b_serves_every_tile(overrides, b, n, k):
    options = {"storages": ("dense", b, "dense"), "bias": (n,), "overrides": {"resident": True, **overrides}}
    check_matmul((40_001, k), (k, n), device="cuda", dtypes=("bf16",) * 3, residual="dense", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("slots", [1, 0])
@pytest.mark.parametrize(("x", "w"), [((5, 96, 14, 19), (96, 16, 3, 3)), ((2, 2240, 9, 7), (4480, 16, 2, 3))])
def test_patches_keep_to_their_group(x, w, slots):
    options = {"device": "cuda", "dtypes": ("bf16",) * 3, "bias": True}
    check_conv2d(x, w, padding=(1, 1, 1, 1), overrides={"patches": True, "slots": slots}, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("filters", "channels_last"), [(3, True), (40, False)])
def test_patches_store_any_output(filters, channels_last):
    options = {"device": "cuda", "dtypes": ("f16",) * 3, "bias": True, "residual": True, "overrides": {"patches": True}}
    check_conv2d((3, 72, 61, 75), (filters, 72, 3, 3), channels_last=(channels_last,) * 3, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["wgmma", "portable"])
@pytest.mark.parametrize("transposed", [False, True])
def test_tf32_rounds_its_operands_to_nearest(kernel, transposed):
    def rounded(x):
        return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32).double()

    a, b = (torch.randn(2, 520, 520, generator=torch.Generator().manual_seed(0)).view(torch.int32) | 1).view(
        torch.float32
    )
    a, b = (a.cuda().T, b.cuda()) if transposed else (a.cuda(), b.cuda().T)  # odd, so that none is a tie
    plan = tw.plan(tw.matmul, (a, b), {"precision": "tf32"}, overrides={"kernel": kernel})
    result = tw.matmul(a, b, precision="tf32", plan=plan)
    torch.testing.assert_close(result.double(), rounded(a) @ rounded(b), atol=5e-4, rtol=0)


def test_squares_that_overhang_past_32_bits_are_not_chosen():
    assert "define PATCHES" not in tw.plan("conv:n=1,c=16,h=4,w=300000000,k=16,r=1,s=15", machine="h100").source()

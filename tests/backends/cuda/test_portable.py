import numpy as np
import pytest
import torch
from support import check_conv2d, check_matmul

import tilewright as tw
from tilewright.backends.cuda.nvrtc import compile_cubin

CONV = "conv:n=8,c=64,h=28,w=28,k=128,r=3,s=3,padding=1"


@pytest.mark.parametrize(
    ("workload", "dtype", "machine", "capability"),
    [
        ("4096x4096x4096", "bf16", "a100", 80),
        ("2x4096x4096", "f16", "l4", 89),
        ("2048x2048x2048", "f32", "l4", 120),
        ("1024x1024x1024", "f64", "a100", 100),
        (CONV, "f16", "l4", 89),
        (CONV + ",groups=64", "f32", "a100", 80),
    ],
)
def test_compiles_for_other_gpus_with_no_spill(workload, dtype, machine, capability):
    source = tw.plan(workload, machine=machine, dtype=dtype)._sources()["1_contraction.cu"]
    assert " 0 bytes stack frame, 0 bytes spill stores" in compile_cubin(source, capability)[1]


def portable(block_m, block_n, **more):
    return {"kernel": "portable", "block_m": block_m, "block_n": block_n, **more}


VARIANTS = [
    ("bf16", portable(128, 256, block_k=64)),
    ("bf16", portable(256, 128, block_k=32, permute=False)),
    ("f16", portable(64, 64, stages=2)),
    ("f16", portable(16, 16, block_k=32)),
    ("bf16", portable(64, 16, block_k=64)),
    ("f32", portable(128, 128, block_k=16, widen=False)),
    ("f32", portable(64, 128, block_k=32, permute=False, widen=False)),
    ("f32", portable(16, 64, block_k=16, widen=False)),
    ("f32", portable(128, 128, block_k=32, widen=True)),
    ("f32", portable(32, 32, block_k=16, widen=True)),
    ("f64", portable(16, 64, block_k=8)),
    ("f64", portable(128, 128, block_k=16)),
    ("f64", portable(64, 64, block_k=8)),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "overrides"), VARIANTS)
def test_every_variant(dtype, overrides):
    options = {"device": "cuda", "dtypes": (dtype,) * 3, "activation": "silu", "overrides": overrides}
    check_matmul((2, 300, 333), (333, 520), storages=("padded", "padded transposed", "dense"), bias=(520,), **options)
    check_matmul((2, 301, 333), (333, 520), storages=("padded transposed", "padded", "transposed"), **options)
    geometry = {"stride": (2, 1), "padding": (1, 2, 0, 3), "dilation": (1, 2)}
    check_conv2d((3, 80, 21, 25), (144, 40, 3, 2), residual=True, **geometry, **options)


@pytest.mark.gpu
def test_fp32_stays_fp32_unless_tf32_is_asked_for():
    a = torch.randn(700, 500, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    exact = a.double() @ a.double().T
    errors = [float((tw.matmul(a, a.T, precision=p) - exact).norm() / exact.norm()) for p in (None, "tf32")]
    assert errors[0] < 10 * np.finfo(np.float32).eps < errors[1] < 5e-4

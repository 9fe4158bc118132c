import pytest
import torch
from support import check_conv2d, check_matmul

import tilewright as tw

pytestmark = pytest.mark.gpu
BF16 = {"device": "cuda", "dtypes": ("bf16",) * 3, "activation": "gelu"}


@pytest.mark.parametrize(("block_m", "block_n", "block_k"), [(8, 8, 128), (8, 32, 256), (16, 16, 512)])
@pytest.mark.parametrize("m", [1, 13, 37])
def test_gemv(m, block_m, block_n, block_k):
    overrides = {"kernel": "gemv", "block_m": block_m, "block_n": block_n, "block_k": block_k}
    check_matmul((2, m, 2600), (2, 2600, 77), bias=(77,), residual="dense", overrides=overrides, **BF16)


@pytest.mark.parametrize(("pixels", "filters"), [(2, 8), (4, 2), (1, 1)])
@pytest.mark.parametrize("w", [(48, 1, 3, 3), (96, 1, 2, 5), (48, 4, 3, 3), (48, 8, 3, 3)])
def test_direct(w, pixels, filters):
    overrides = {"kernel": "direct", "block_m": pixels, "block_n": filters}
    check_conv2d((3, 48, 30, 23), w, padding=(1, 1, 2, 0), bias=True, residual=True, overrides=overrides, **BF16)


@pytest.mark.parametrize(("block_m", "block_n"), [(128, 64), (48, 24), (16, 8)])
@pytest.mark.parametrize(
    ("w", "geometry"),
    [
        ((72, 1, 7, 7), {"padding": (3, 3, 3, 3)}),
        ((72, 2, 2, 5), {"stride": (1, 3), "dilation": (3, 2), "padding": (1, 0, 2, 4)}),
        ((72, 4, 3, 1), {"channels_last": (True, False, False), "storages": ("padded", "strided", "dense")}),
        ((72, 8, 3, 3), {"stride": (2, 2), "padding": (1, 1, 1, 1)}),
    ],
)
def test_diagonal(w, geometry, block_m, block_n):
    overrides = {"kernel": "diagonal", "block_m": block_m, "block_n": block_n}
    check_conv2d((24, 72, 45, 53), w, bias=True, residual=True, overrides=overrides, **geometry, **BF16)


@pytest.mark.parametrize("group", [1, 4, 8])
def test_diagonal_keeps_an_infinity_within_its_group_and_window(group):
    x = torch.ones(1, 16, 9, 9, dtype=torch.float16).contiguous(memory_format=torch.channels_last)
    x[0, 5, 4, 4], x[0, 14, 1, 7] = torch.inf, torch.nan
    w, options = torch.ones(16, group, 3, 3, dtype=torch.float16), {"groups": 16 // group, "padding": 1}
    expected = torch.nn.functional.conv2d(x.double().contiguous(), w.double(), **options).half()
    plan = tw.plan(tw.conv2d, (x.cuda(), w.cuda()), options, overrides={"kernel": "diagonal"})
    torch.testing.assert_close(tw.conv2d(x.cuda(), w.cuda(), plan=plan, **options).cpu(), expected, equal_nan=True)

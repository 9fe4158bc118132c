import pytest
from support import check_conv2d, check_matmul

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

import numpy as np
import pytest
from support import check_conv2d, check_matmul

import tilewright as tw

KERNELS = [
    ("bf16", {"kernel": "wgmma", "swap": False}),
    ("f16", {"kernel": "portable"}),
    ("f32", {"kernel": "portable"}),
    ("f64", {"kernel": "portable"}),
]


def test_a_deep_product_of_few_tiles_is_sharded_and_says_so():
    assert "shards of sums" in tw.plan("64x64x1000000", machine="h100").explain()
    assert "shards of sums" not in tw.plan("4096x4096x4096", machine="h100").explain()


def test_a_sharded_plan_holds_for_another_batch():
    x, w = np.zeros((2, 2048, 7, 7), np.float32), np.zeros((512, 2048, 1, 1), np.float32)
    assert "8 shards" in tw.plan(tw.conv2d, (x, w), machine="h100", overrides={"shards": 8}).explain()


def test_a_shard_with_no_steps_is_refused():
    with pytest.raises(tw.PlanError, match="shards=9 leaves one with none"):
        tw.plan("64x64x128", machine="h100", overrides={"kernel": "portable", "shards": 9})


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "overrides"), [*KERNELS, ("bf16", {"kernel": "wgmma", "swap": True})])
@pytest.mark.parametrize("storages", [("transposed", "dense", "dense"), ("offset", "transposed", "strided")])
def test_matmul(dtype, overrides, storages):
    options = {"bias": (136,), "residual": "transposed", "activation": "gelu", "alpha": 0.5, "storages": storages}
    overrides = {**overrides, "shards": 7}
    check_matmul((2, 72, 4100), (2, 4100, 136), device="cuda", dtypes=(dtype,) * 3, overrides=overrides, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "overrides"), KERNELS)
@pytest.mark.parametrize("channels_last", [True, False])
def test_convolution(dtype, overrides, channels_last):
    options = {"bias": True, "residual": True, "channels_last": (channels_last,) * 3, "padding": (1, 1, 1, 1)}
    overrides = {**overrides, "shards": 5}
    check_conv2d((2, 640, 7, 9), (50, 320, 3, 3), device="cuda", dtypes=(dtype,) * 3, overrides=overrides, **options)


def test_a_deep_product_can_be_pinned_to_no_cut_at_all():
    plan = tw.plan("64x512x65536", machine="h100", overrides={"kernel": "wgmma", "shards": 1, "slots": 2})
    assert "split_k=1 shards=1" in plan.explain()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "overrides"), KERNELS)
def test_a_batch_of_channels_first_images_under_one_tap(dtype, overrides):
    options = {"bias": True, "channels_last": (False,) * 3, "overrides": {**overrides, "shards": 4}}
    check_conv2d((3, 1024, 8, 9), (40, 1024, 1, 1), device="cuda", dtypes=(dtype,) * 3, **options)

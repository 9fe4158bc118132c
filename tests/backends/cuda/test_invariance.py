import pytest
import torch

import tilewright as tw

INVARIANT = {"batch_invariant": True}


@pytest.mark.parametrize(("machine", "kernel"), [("h100", "wgmma"), ("a100", "portable")])
@pytest.mark.parametrize("m", [1, 17, 777])
def test_one_kernel_takes_whole_sums_whatever_m(machine, kernel, m):
    settings = tw.plan(f"{m}x1024x16384", machine=machine, overrides=INVARIANT)._decision.settings
    assert (settings.kernel, settings.split_k, settings.shards, settings.stream_k) == (kernel, 1, 1, 0)


def test_a_split_is_refused():
    with pytest.raises(tw.PlanError, match="batch_invariant goes with neither split_k"):
        tw.plan("17x1024x16384", machine="h100", overrides=INVARIANT | {"split_k": 2, "kernel": "wgmma"})


def invariantly(function, *args, **options):
    return function(*args, **options, plan=tw.plan(function, args, options, overrides=INVARIANT))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.bfloat16, None), (torch.float32, "tf32"), (torch.float32, None)], ids=str
)
def test_a_row_keeps_its_bits(dtype, precision):
    a, w = torch.randn(2, 3000, 2056, device="cuda", dtype=dtype)
    options = {"bias": w[:, 0].contiguous(), "activation": "gelu", "alpha": 0.03, "precision": precision}
    whole = invariantly(tw.matmul, a, w.T, **options)
    for m in 1, 17, 128, 777:
        assert torch.equal(invariantly(tw.matmul, a[-m:], w.T, **options), whole[-m:])


@pytest.mark.gpu
def test_an_image_keeps_its_bits():
    x, w = (
        torch.randn(n, side, side, 128, device="cuda").half().permute(0, 3, 1, 2) for n, side in ((32, 14), (96, 3))
    )
    assert torch.equal(invariantly(tw.conv2d, x[5:6], w, padding=1), invariantly(tw.conv2d, x, w, padding=1)[5:6])

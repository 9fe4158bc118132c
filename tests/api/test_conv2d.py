import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORAGES, check_conv2d

import tilewright as tw
from tilewright.frontends.workload import parse_workload
from tilewright.hardware.host import host_cpu


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def natural(device):
    return ("bf16",) * 3 if device == "cuda" else ("f32",) * 3


@pytest.mark.parametrize(
    ("groups", "channels", "filters"),
    [(1, 3, 20), (1, 64, 72), (1, 77, 5), (1, 24, 32), (3, 5, 7), (4, 8, 8), (2, 32, 48), (19, 1, 1), (16, 1, 2)],
)
@settings(max_examples=6)
@given(data=st.data())
def test_any_geometry_stride_and_epilogue(device, groups, channels, filters, data):
    taps, dilation, padding = (
        data.draw(pairs(1, 5)),
        data.draw(pairs(1, 3)),
        data.draw(pairs(0, 6)) + data.draw(pairs(0, 6)),
    )
    reaches = [
        (count - 1) * gap + 1 - sum(padding[2 * axis :][:2])
        for axis, (count, gap) in enumerate(zip(taps, dilation, strict=True))
    ]
    image = [max(reach, 1) + more for reach, more in zip(reaches, data.draw(pairs(0, 14)), strict=True)]
    check_conv2d(
        (data.draw(st.integers(1, 3)), groups * channels, *image),
        (groups * filters, channels, *taps),
        stride=data.draw(pairs(1, 3)),
        padding=padding,
        dilation=dilation,
        device=device,
        dtypes=data.draw(st.sampled_from([natural(device), ("f16", "f16", "f32"), ("f32",) * 3, ("f64",) * 3])),
        storages=data.draw(st.tuples(*[st.sampled_from(STORAGES)] * 3)),
        channels_last=data.draw(st.tuples(*[st.booleans()] * 3)),
        bias=data.draw(st.booleans()),
        residual=data.draw(st.booleans()),
        activation=data.draw(st.sampled_from([None, "relu", "silu"])),
        prepack=data.draw(st.booleans()),
    )


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 64, 14, 14), (128, 64, 3, 3), {"padding": (1, 1, 1, 1)}),
        ((2, 64, 14, 14), (128, 64, 1, 1), {}),
        ((2, 64, 14, 14), (128, 64, 1, 1), {"stride": (2, 2)}),
        ((2, 3, 60, 60), (64, 3, 7, 7), {"stride": (2, 2), "padding": (3, 3, 3, 3)}),
        ((2, 3, 64, 64), (96, 3, 16, 16), {"stride": (16, 16)}),
        ((2, 48, 20, 20), (48, 1, 3, 3), {"padding": (1, 1, 1, 1)}),
        ((2, 64, 20, 20), (64, 8, 3, 3), {"padding": (1, 1, 1, 1)}),
        ((2, 16, 2, 2), (16, 16, 5, 5), {"padding": (2, 2, 2, 2)}),
        ((1, 16, 3, 3), (16, 16, 2, 2), {"padding": (200, 0, 0, 140), "dilation": (150, 1)}),
        ((3, 16, 1, 1), (8, 16, 1, 1), {}),
        ((3, 1, 6, 6), (8, 1, 3, 3), {}),
        ((0, 16, 6, 6), (8, 16, 3, 3), {}),
    ],
)
def test_common_layers_and_edge_cases(device, x, w, options, channels_last):
    fused = {"bias": True, "residual": True, "activation": "relu"}
    check_conv2d(x, w, device=device, dtypes=natural(device), channels_last=[channels_last] * 3, **options, **fused)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 8, 5, 5), (2, 1, 5, 5), (2, 8, 1, 1)])
def test_the_result_takes_the_inputs_memory_format(device, memory_format, shape):
    x = torch.empty(shape, dtype=torch.float16, device=device, memory_format=memory_format).fill_(1)
    w = torch.ones(4, shape[1], 2, 2, dtype=torch.float16, device=device)
    result = tw.conv2d(x, w, padding=1)
    assert result.is_contiguous(memory_format=memory_format)
    assert torch.equal(result, torch.nn.functional.conv2d(x, w, padding=1))


@pytest.mark.parametrize("padding", ["same", "valid", 2, [1, 2]])
def test_padding_is_spelt_as_in_pytorch_and_the_batch_axis_is_optional(padding):
    x, w = torch.randn(3, 9, 9), torch.randn(4, 3, 3, 4)
    torch.testing.assert_close(tw.conv2d(x, w, padding=padding), torch.nn.functional.conv2d(x, w, padding=padding))


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        ((4, 6, 9, 3), {}, "filter is 9 tall .* only 5 .* by 4 more"),
        ((4, 3, 3, 3), {}, "groups=2 would work"),
        ((4, 6, 3), {}, r"must be \(K, C, R, S\)"),
        ((4, 6, 3, 3), {"stride": 0}, "stride=0 must be an integer from 1"),
        ((4, 6, 3, 3), {"padding": (1, 2, 3)}, "2 or 4 of them"),
        ((4, 6, 3, 3), {"padding": "same", "stride": 2}, "needs stride=1"),
        ((4, 6, 3, 3), {"bias": np.ones(3)}, r"bias has shape \(3,\)"),
    ],
)
def test_an_impossible_geometry_gives_the_sizes(w, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.conv2d(np.ones((1, 6, 5, 5)), np.ones(w), **options)


def test_workload_strings():
    workload = parse_workload("conv:n=2, c=8,h=9,w=7,k=4,r=3,s=1,stride=2x1,padding=1,groups=2", host_cpu())
    assert workload.lower().results[0].shape == (2, 4, 5, 9)
    with pytest.raises(tw.InputError, match="lacks k, r, s"):
        parse_workload("conv:n=2,c=8,h=9,w=7", host_cpu())


def test_groups_may_be_a_numpy_integer():
    x, w, groups = np.ones((1, 4, 3, 3), np.float32), np.ones((4, 1, 3, 3), np.float32), np.int64(4)
    assert (tw.conv2d(x, tw.prepack(w, groups=groups), groups=groups) == 9).all()

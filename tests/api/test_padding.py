import csv
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.hardware.catalog import load_machine
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cache
from tilewright.layout import Layout
from tilewright.planning.padding import SetUse, row_starts


def test_a_tile_touches_the_sets_that_its_layout_says():
    cache = Cache(line_bytes=128, sets=4, ways=8)
    assert SetUse.of(Layout((16, 64), (256, 1)), 2, cache).lines == (16, 0, 0, 0)
    assert SetUse.of(Layout((16, 64), (320, 1)), 2, cache).lines == (4, 4, 4, 4)
    assert SetUse.of(Layout((16, 128), (256, 1)), 2, cache).serialisation == 2


@pytest.mark.parametrize(("k", "pad"), [(255, 0), (256, 128), (257, 126), (320, 0), (640, 0), (1000, 176), (5120, 128)])
def test_the_stride_rule_on_amd(k, pad):
    assert tw.advise_padding(f"2048x1280x{k}_f16xf16xf32", machine="mi300x").pad_bytes == {"a": pad, "b": pad}


def test_the_decisions_of_the_mi210_study():
    if not (folder := os.environ.get("TILEWRIGHT_REFERENCE_DATA")):
        pytest.skip("TILEWRIGHT_REFERENCE_DATA is not set")
    table = csv.DictReader((Path(folder) / "data/padding-measured.csv").read_text().splitlines())
    rows = [row for row in table if row["padding_applied"]]
    advice = [tw.advise_padding("{M}x{N}x{K}_f16xf16xf32".format(**row), machine="mi210") for row in rows]
    assert len(rows) == 22
    assert [each.pad_bytes["a"] for each in advice] == [128 * (row["padding_applied"] == "TRUE") for row in rows]


@given(k=st.integers(1, 9000) | st.integers(1, 64).map(lambda k: 256 * k), name=st.sampled_from(["mi210", "cpu"]))
def test_a_padded_pitch_is_whole_lines_and_leaves_the_crowded_set(k, name):
    cache = (host_cpu() if name == "cpu" else load_machine(name)).l1
    if pad := tw.advise_padding(f"512x512x{k}", machine=name, dtype="f32").pad_bytes["b"]:
        assert (4 * k + pad) % cache.line_bytes == 0
        assert row_starts(8, 4 * k + pad, cache).sets_used > 1


def test_nvidia_wants_alignment_and_nothing_more():
    pads = [tw.advise_padding(f"4096x4096x{k}", machine="h100").pad_bytes["a"] for k in (4096, 4095, 4100)]
    assert pads == [0, 2, 8]


def test_the_explanation_gives_reasons_and_the_swizzle_only_where_it_works():
    def explain(workload, machine):
        return tw.advise_padding(workload, machine=machine).explain()

    assert "skinny" in explain("2x1280x1280", "mi210")
    assert "stride 2560" in explain("2048x1280x1280", "mi300x")
    assert "does not work for 16,384" in explain("2048x1280x8192", "mi300x")
    assert "swizzle" not in explain("2048x1280x1280", "mi210")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_padded_rows_hold_the_same_values(dtype):
    array = np.arange(2 * 3 * 20).reshape(2, 3, 20).astype(dtype)
    padded = tw.pad_rows(array, 128)
    assert np.array_equal(padded, array)
    assert (padded.dtype, padded.strides[1]) == (array.dtype, array.strides[1] + 128)


def test_a_transposed_tensor_stays_transposed_and_multiplies(device):
    weights = torch.randint(-2, 3, (96, 256), device=device).half().T
    padded = tw.pad_rows(weights, machine="mi300x")
    assert (padded.stride(), padded.device) == ((1, 320), weights.device)
    assert torch.equal(tw.matmul(padded.T, padded), weights.T @ weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.pad_rows(np.ones((2, 2)), 12), "whole 8-byte elements"),
        (lambda: tw.pad_rows(np.ones((2, 2)), -8), "pad_bytes=-8"),
        (lambda: tw.pad_rows(np.ones(())), "no axes"),
        (lambda: tw.pad_rows([[1.0]]), "expected a NumPy"),
        (lambda: tw.advise_padding("conv:n=1,c=1,h=1,w=1,k=1,r=1,s=1"), "is for matmul"),
        (lambda: tw.plan("64x64x64", machine="mi210"), "padding advice only"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(tw.InputError, match=message):
        call()


def test_the_command_reads_a_table(tmp_path):
    (table := tmp_path / "2.csv").write_text("m,n,k\n2048,1280,1280\n2,1280,1280\n")
    rows = json.loads(CliRunner().invoke(app, ["pad", str(table), "--machine", "mi210", "--json"]).stdout)["rows"]
    assert [row["pad_bytes"]["b"] for row in rows] == [128, 0]
    assert "skinny" in CliRunner().invoke(app, ["pad", str(table), "--machine", "mi210"]).stdout


def test_the_command_measures(device):
    result = CliRunner().invoke(app, ["pad", "64x64x1020_f16xf16xf32", "--machine", device, "--measure", "--json"])
    assert min(json.loads(result.stdout)["measured"]["seconds"]["Tilewright"].values()) > 0


@pytest.mark.parametrize("array", [np.broadcast_to(np.ones(4), (2**26, 4)), torch.ones(4).expand(2**26, 4)])
def test_padding_that_no_memory_holds_is_refused(array):
    with pytest.raises(tw.InputError, match="under 2 GiB"):
        tw.pad_rows(array, 2**50)
    with pytest.raises(tw.DeviceError, match="out of memory on cpu"):
        tw.pad_rows(array, 2**30)


def test_a_large_matrix_vector_product_is_advised_by_the_cache_and_says_so():
    advice = tw.advise_padding("1x4096x4096", machine="mi300x")
    assert advice.pad_bytes == {"a": 0, "b": 128}
    assert "inferred from the cache" in advice.explain()


@pytest.mark.parametrize(
    ("types", "dtype", "pads"),
    [("_i8xi8xi32", None, [0, 0]), ("_f16xf8e4m3fnuzxf32", None, [128, 0]), ("", torch.float8_e4m3fn, [0, 0])],
)
def test_operands_of_one_byte(types, dtype, pads):
    assert list(tw.advise_padding(f"512x512x768{types}", machine="mi300x", dtype=dtype).pad_bytes.values()) == pads
    assert tw.advise_padding(f"512x512x1024{types}", machine="mi300x", dtype=dtype).pad_bytes == {"a": 128, "b": 128}


def test_half_a_line_of_padding_straddles_lines():
    record = json.loads(CliRunner().invoke(app, ["pad", "4864x4096x4096", "--machine", "mi300x", "--json"]).stdout)["b"]
    assert record["rule"] == "crowded"
    assert [list(trial.values()) for trial in record["trials"]] == [
        [64, [24, 24, 24, 24], True],
        [128, [16, 16, 16, 16], False],
        [256, [32, 0, 32, 0], False],
    ]


def test_a_modules_weights_move_in_place_and_stay_tied():
    module = torch.nn.Sequential(torch.nn.Embedding(128, 128), *(torch.nn.Linear(128, 128) for _ in range(5)))
    table, same, transposed, alone, whole, part = module
    same.weight, transposed.weight = table.weight, torch.nn.Parameter(table.weight.data.T)
    part.register_buffer("top", whole.weight.data[:4])
    ids, weight = torch.arange(8), alone.weight
    expected = module(ids)
    assert tw.pad_rows(module, machine="mi300x") is module
    assert [layer.weight.stride() for layer in module[:5]] == [(160, 1), (160, 1), (1, 160), (160, 1), (128, 1)]
    assert same.weight is table.weight and alone.weight is weight
    assert transposed.weight.data_ptr() == table.weight.data_ptr() and part.top.data_ptr() == whole.weight.data_ptr()
    torch.testing.assert_close(module(ids), expected)
    module(ids).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    address = weight.data_ptr()
    assert tw.pad_rows(module, machine="mi300x")[3].weight.data_ptr() == address

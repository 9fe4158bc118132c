"""Answers printed by a host program built on the C++ CuTe headers of nvidia-cutlass 4.2.0.0."""

import json
from pathlib import Path

import pytest

import tilewright as tw
from tilewright import layout as algebra
from tilewright.layout import Layout, TiledCopy, TiledMMA, coalesce, cpp, size
from tilewright.layout.parser import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.layout.core.LayoutWarning")


def recorded(name):
    return [json.loads(line) for line in (Path(__file__).parent / "recorded" / name).read_text().splitlines()]


def argument(value):
    if isinstance(value, list):
        return list(map(argument, value))
    return Layout.parse(value) if isinstance(value, str) and ":" in value else value


def answer(case):
    if case["op"] == "swizzle":
        swizzled = Layout.parse(" o ".join(case["args"]))
        return [swizzled(i) for i in range(size(swizzled))]
    result = getattr(algebra, case["op"])(*map(argument, case["args"]))
    return result if isinstance(result, int) else str(result)


@pytest.mark.parametrize("case", recorded("cute-algebra.jsonl"), ids=lambda case: case["op"])
def test_algebra(case):
    if "error" in case or "unsound" in case:
        with pytest.raises(tw.Error):
            answer(case)
    else:
        assert answer(case) == case["result"]


@pytest.mark.parametrize("case", recorded("cute-tiled-mma.jsonl"), ids=lambda case: case["atom"])
def test_tiled_mma(case):
    mma, thread = TiledMMA(case["atom"], case["atom_layout"], case["permutation"]), case["thread"]
    assert (list(mma.tile_size), mma.threads) == (case["tile_size"], case["threads"])
    m, n, k = case["tensor"]
    for operand, shape in {"A": (m, k), "B": (n, k), "C": (m, n)}.items():
        held = [tuple(at) for at in case[f"partition_{operand}"]]
        assert getattr(mma, f"partition_{operand}")(shape, thread) == held
        if mma.threads >= 32:
            layout = mma.thread_value_layout(operand, shape)
            assert [layout(thread, v) for v in range(size(layout[1]))] == [row + shape[0] * col for row, col in held]


def matches(part, expected):
    return part == (Layout.parse(expected[0]), expected[1])


@pytest.mark.parametrize("case", recorded("cute-tiled-copy.jsonl"), ids=lambda case: case["cpp"].partition("(")[0])
def test_tiled_copy(case):
    copy = TiledCopy.parse(case["cpp"])
    assert (copy.threads, copy.tiler) == (case["threads"], evaluate(case["tiler"]))
    assert list(map(coalesce, copy.layout_TV.modes)) == list(map(coalesce, Layout.parse(case["layout_TV"]).modes))
    assert (copy.layout_S, copy.layout_D) == (Layout.parse(case["layout_S"]), Layout.parse(case["layout_D"]))
    assert matches(copy.partition_S(case["tensor"], case["thread"]), case["partition_S"])
    assert matches(copy.partition_D(case["tensor"], case["thread"]), case["partition_D"])
    assert TiledCopy.parse(cpp.tiled_copy_call(copy)) == copy


@pytest.mark.parametrize("case", recorded("cute-local.jsonl"), ids=lambda case: case["cpp"].partition("(")[0])
def test_local_tile_and_partition(case):
    assert matches(evaluate(case["cpp"]), case["result"])

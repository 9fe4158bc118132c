"""Tilewright beside cuBLAS and cuDNN on what the suites leave out: other strides, batches, types and extremes.

python benchmarks/survey.py [FAMILY ...]
"""

import sys
from dataclasses import replace
from statistics import geometric_mean

from tilewright.api.planning import plan_lowered
from tilewright.bench.contest import OURS, contest
from tilewright.bench.markdown import heading, ratio, row
from tilewright.dtypes import parse_dtype
from tilewright.frontends.eager.matmul import MATMUL
from tilewright.frontends.workload import Workload, parse_workload
from tilewright.hardware.catalog import load_machine
from tilewright.ops.tensor import Tensor
from tilewright.runtime.machines import find_machine


def products(texts, dtype="bf16", **options):
    """Each text is [BATCH*]MxNxK, and may end in :tn and the like, where t is an operand stored transposed."""
    for text in texts.split():
        sizes, _, storage = text.partition(":")
        *batch, m, n, k = map(int, sizes.replace("*", "x").split("x"))
        operands = []
        for shape, letter in zip(((m, k), (k, n)), storage or "nt", strict=True):
            order = list(range(len(batch) + 2))
            order[-2:] = order[-2:][:: -1 if letter == "t" else 1]
            operands.append(Tensor.dense(parse_dtype(dtype), (*batch, *shape), order))
        yield Workload(text, MATMUL, tuple(operands), options)


def layers(rows, dtype="bf16", channels_last=True, **options):
    """Each row is images, channels, side, filters, taps, and then any of stride, groups and dilation."""
    for n, c, side, k, taps, *rest in rows:
        stride, groups, dilation = (*rest, 1, 1, 1)[:3]
        padding = taps // 2 * dilation * (stride < taps)
        text = f"conv:n={n},c={c},h={side},w={side},k={k},r={taps},s={taps},{stride=},{padding=},{dilation=},{groups=}"
        workload = parse_workload(text, load_machine("h100"), dtype)
        operands = workload.operands if channels_last else [Tensor.dense(t.dtype, t.shape) for t in workload.operands]
        name = f"{n}x{c}x{side}² → {k}, {taps}×{taps}" + "".join(
            f", {key} {value}"
            for key, value in {"stride": stride, "groups": groups, "dilation": dilation}.items()
            if value > 1
        )
        yield replace(workload, name=name, operands=tuple(operands), options={**workload.options, **options})


WIDE = """4096x4096x4096 4096x4096x4096:nn 1024x1024x1024:nn 256x256x256:nn 2048x768x3072 768x3072x2048:tn 128x4096x4096
    16x4096x4096 1x4096x4096 1x4096x4096:nn 96*512x512x64 256x256x32768:tn"""
COMMON = [
    (32, 3, 224, 64, 7, 2),
    (32, 64, 56, 64, 3),
    (32, 64, 56, 256, 1),
    (32, 256, 14, 256, 3),
    (32, 512, 7, 512, 3),
]
COMMON += [(1, 128, 28, 128, 3), (2, 320, 64, 320, 3), (32, 144, 56, 144, 3, 1, 144)]
FAMILIES = {
    "transposed": products(
        """4096x4096x4096:nn 4096x4096x4096:tn 4096x4096x4096:tt 2048x768x3072:nn 768x3072x4096:tn 512x512x512:nn
        16x4096x4096:nn 1x4096x4096:nn 4x1024x1024:nn 1000x1000x1000:nn"""
    ),
    "middling": products(
        """1x4096x4096 1x32000x4096 1x4096x11008 64x4096x4096 256x4096x4096 512x11008x4096 384x3072x768 3000x3000x3000
        200x1000x2048 1536x1536x1536 2304x2304x4096 4096x1x4096"""
    ),
    "deep": products("64x64x65536 256x256x32768:tn 128x512x100000 1024x1024x16384:tn 8x8x1000000 320x640x8192:tn"),
    "shallow": products("100000x32x32 65536x256x16 8192x8192x64 1000000x8x8 1000000x3x3:nn 16384x1000x100"),
    "batched": products(
        """96*512x512x64 96*512x64x512:nn 1024*64x64x64:nn 8192*16x16x16:nn 256*1x2048x128 256*1x128x2048:nn
        8*1024x1024x1024:nn 384*197x197x64 384*197x64x197:nn 32*2048x2048x128"""
    ),
    "fp32": products(WIDE, "f32"),
    "tf32": products(WIDE, "f32", precision="tf32"),
    "fp64": products("2048x2048x2048:nn 512x512x512:nn 16x4096x4096 1x4096x4096:nn 128x128x32768:tn", "f64"),
    "layers": layers(
        [
            *[(1, 64, 56, 64, 3), (1, 512, 7, 512, 3), (1, 3, 224, 64, 7, 2), (32, 256, 56, 512, 1, 2)],
            *[(32, 3, 224, 768, 16, 16), (32, 3, 224, 96, 4, 4), (32, 3, 224, 32, 3, 2), (1, 128, 512, 3, 3)],
            *[(1, 128, 512, 128, 3), (8, 256, 64, 256, 3, 1, 1, 4), (32, 96, 27, 256, 5), (8, 16, 256, 16, 3)],
            *[(32, 24, 56, 144, 1), (256, 1, 28, 32, 3), (16, 100, 40, 100, 3)],
        ]
    ),
    "grouped": layers(
        [
            *[(32, 96, 56, 96, 7, 1, 96), (32, 240, 28, 240, 5, 1, 240), (32, 96, 112, 96, 3, 2, 96)],
            *[(32, 960, 7, 960, 3, 1, 960), (1, 144, 56, 144, 3, 1, 144), (32, 128, 56, 128, 3, 1, 32)],
            *[(32, 256, 28, 256, 3, 1, 32), (32, 512, 14, 512, 3, 1, 32), (32, 1024, 7, 1024, 3, 1, 32)],
            *[(32, 256, 56, 256, 3, 2, 32), (32, 240, 28, 240, 1, 1, 3)],
        ]
    ),
    "nchw": layers(COMMON, channels_last=False),
    "nchw-fp32": layers(COMMON, "f32", channels_last=False),
    "layers-tf32": layers(COMMON, "f32", precision="tf32"),
}

DESCRIPTIONS = {
    "transposed": "bf16, operands transposed other ways",
    "middling": "bf16, middling sizes and single rows",
    "deep": "bf16, K up to 10⁶ with a small output",
    "shallow": "bf16, K up to 100",
    "batched": "bf16, batched",
    "layers": "bf16 convolution, other layers",
    "grouped": "bf16, depthwise and grouped",
    "nchw": "bf16, channels-first, copies included",
    "nchw-fp32": "fp32, channels-first",
    "layers-tf32": "TF32 convolution",
}


def ratios_of(family):
    ratios = {}
    for workload in FAMILIES[family]:
        outcome = contest(workload, plan_lowered(workload.lower(), find_machine("cuda"), None))
        ratios[workload.name] = outcome.ratio
        print(f"  {workload.name:48} {outcome.seconds[OURS] * 1e6:9.1f} µs {outcome.ratio:6.2f}×", file=sys.stderr)
    return ratios


if __name__ == "__main__":
    heading("Family", "", "Cases that we lose", "Cases", "Mean", words=3)
    everything = []
    for family in sys.argv[1:] or FAMILIES:
        ratios = ratios_of(family)
        everything += ratios.values()
        lost = "; ".join(f"`{name}` {ratio(each)}" for name, each in ratios.items() if round(each, 2) < 1)
        row(f"`{family}`", DESCRIPTIONS.get(family, ""), lost, len(ratios), ratio(geometric_mean(ratios.values())))
    row("All", "", sum(round(each, 2) < 1 for each in everything), len(everything), ratio(geometric_mean(everything)))

"""Predicted and simulated times on Ascend beside published ones, and how long planning and simulating take.

The published times are of PTO-ISA 9.1.0's hand-written kernels on an A3 with 24 cores, from the README files of
kernels/manual/a2a3/conv2d_forward and gemm_performance. Their tiles are pinned here, so like is set against like.
"""

from statistics import median
from time import perf_counter

import numpy as np

import tilewright as tw

MACHINE = "ascend-a2"
CONV_TILES = {"block_m": 128, "block_n": 256, "block_k": 48, "chunk": 16, "within_row": False}
GEMM_TILES = {"block_m": 128, "block_n": 256, "block_k": 64, "chunk": 256}
PUBLISHED_MS = {
    "conv:n=4,c=128,h=8,w=48,k=1536,r=3,s=3,padding=1": 0.0322,
    "conv:n=4,c=256,h=12,w=64,k=3072,r=3,s=3,padding=1": 0.1473,
    "conv:n=4,c=384,h=12,w=96,k=4608,r=3,s=3,padding=1": 0.4709,
    "conv:n=4,c=512,h=16,w=96,k=6144,r=3,s=3,padding=1": 1.0979,
    "conv:n=4,c=640,h=15,w=128,k=7680,r=3,s=3,padding=1": 2.1312,
    "1536x1536x1536_f16xf16xf32": 0.0388,
    "3072x3072x3072_f16xf16xf32": 0.2067,
    "6144x6144x6144_f16xf16xf32": 1.5060,
    "7680x7680x7680_f16xf16xf32": 3.1680,
}


def resnet_50_layers():
    """Channels, side, filters, taps and stride of each distinct convolution."""
    layers, channels, side = [(3, 224, 64, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        after = side // stride
        layers += [
            (channels, side, width, 1, 1),
            (width, side, width, 3, stride),
            (channels, side, 4 * width, 1, stride),
        ]
        layers += [(width, after, 4 * width, 1, 1), (4 * width, after, width, 1, 1), (width, after, width, 3, 1)]
        channels, side = 4 * width, after
    return list(dict.fromkeys(layers))


def timed(function, *arguments, **options):
    start = perf_counter()
    return function(*arguments, **options), perf_counter() - start


def main():
    errors, planning, simulating = {"their tiles": [], "our tiles": []}, [], []
    print(f"{'ms':<52}{'published':>10}{'predicted with their tiles':>28}{'with ours':>20}")
    for workload, published in PUBLISHED_MS.items():
        cells = []
        for kind, overrides in zip(errors, (CONV_TILES if "conv" in workload else GEMM_TILES, None), strict=True):
            plan, seconds = timed(tw.plan, workload, machine=MACHINE, dtype="f16", overrides=overrides)
            error = plan.predicted_seconds * 1e3 / published - 1
            cells.append(f"{plan.predicted_seconds * 1e3:.4f} ({error:+.0%})")
            errors[kind].append(abs(error))
            planning.append(seconds)
        print(f"{workload:<52}{published:>10.4f}{cells[0]:>28}{cells[1]:>20}")
    for kind, each in errors.items():
        print(f"with {kind}: median error {median(each):.1%}, worst {max(each):.1%}")

    for channels, side, filters, taps, stride in resnet_50_layers():
        operands = np.ones((1, channels, side, side), "f2"), np.ones((filters, channels, taps, taps), "f2")
        options = {"stride": stride, "padding": taps // 2}
        plan, seconds = timed(tw.plan, tw.conv2d, operands, options, machine=MACHINE)
        planning.append(seconds)
        simulating.append(timed(tw.conv2d, *operands, **options, plan=plan)[1])
    print(f"planning: at most {max(planning):.2f} s, over {len(planning)} plans")
    print(
        f"simulating with data: at most {max(simulating):.2f} s, over ResNet-50's {len(simulating)} layers at batch 1"
    )


if __name__ == "__main__":
    main()

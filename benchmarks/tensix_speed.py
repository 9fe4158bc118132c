"""How long planning and simulating for Tenstorrent take on this host: python benchmarks/tensix_speed.py"""

from time import perf_counter

import numpy as np
from ml_dtypes import bfloat16

import tilewright as tw
from tilewright.bench.simulation import rehearse

WORKLOADS = ("32x4096x4096", "1000x1100x1200", "2048x2048x2048", "4096x4096x4096", "16384x16384x16384")
GRID = {"mode": "cooperative_2d", "grid": "8x8"}


def seconds(function, *args, **kwargs):
    start = perf_counter()
    function(*args, **kwargs)
    return perf_counter() - start


def main():
    planning = {
        f"{workload} on {machine}": seconds(tw.plan, workload, machine=machine)
        for machine in ("p150", "n150", "e150")
        for workload in WORKLOADS
    }
    slowest = max(planning, key=planning.get)
    print(f"{planning[slowest]:6.2f} s  the slowest of {len(planning)} plans, {slowest}")
    a = np.random.default_rng(0).standard_normal((1024, 1024)).astype(bfloat16)
    plan = tw.plan("1024x1024x1024", machine="n150", overrides=GRID)
    print(f"{seconds(tw.matmul, a, a, plan=plan):6.2f} s  1024³ on 64 cores, with data")
    schedule = tw.plan("4096x4096x4096", machine="n150", overrides=GRID)._schedule
    print(f"{seconds(rehearse, schedule, with_data=False):6.2f} s  4096³ on 64 cores, timing only")


if __name__ == "__main__":
    main()

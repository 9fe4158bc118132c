"""Many products on the CPU, drawn at random, each beside one peer. It takes a twentieth of `tilewright bench`'s time.

    python benchmarks/cpu_products.py layers --dtype bf16 --seed 7    the suite 'drawn', against PyTorch
    python benchmarks/cpu_products.py small --seed 7                  1 to 100 MFLOP, b either way round, against NumPy

A library's threads spin for a while after its last call, so contenders take turns at several rows at once.
A shared host is noisy, so the rows are shuffled, and each contender's best round counts.
"""

import random
import sys
import time
from functools import partial
from statistics import median

import numpy as np
import typer

import tilewright as tw
from tilewright.bench.contest import PAUSE_SECONDS
from tilewright.bench.drawn import drawn_products
from tilewright.bench.markdown import heading, mean_and_lowest, row
from tilewright.dtypes import EPSILON, parse_dtype
from tilewright.ops.tensor import Tensor, round_up
from tilewright.runtime.samples import normal_memory

app = typer.Typer()
ROWS_IN_A_TURN, LEAST_SECONDS = 30, 0.004


def normal_values(dtype, count):
    return normal_memory(Tensor.dense(dtype, [count]), seed=0).view(dtype.numpy)


def median_seconds(call):
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < LEAST_SECONDS:
        call()
        marks.append(time.perf_counter())
    return median(np.diff(marks))


def race(title, rows, dtype, rounds):
    """`rows` has our call and the peer's, by name."""
    ratios, names, first_results = {}, list(rows), {}
    for first in range(0, len(names), ROWS_IN_A_TURN):
        times = {name: ([], []) for name in names[first : first + ROWS_IN_A_TURN]}
        for turn in range(2 * rounds):
            time.sleep(PAUSE_SECONDS)
            for name in random.sample(list(times), len(times)):
                call = rows[name][turn % 2]
                check(name, call(), dtype, first_results)
                times[name][turn % 2].append(median_seconds(call))
        for name, (ours, theirs) in times.items():
            ratios[name] = min(theirs) / min(ours)
            print(f"{name:24} {min(ours) * 1e6:10.1f} µs {ratios[name]:6.2f}×", file=sys.stderr)
    heading("Drawn at random", "Rows", "Mean", "Lowest")
    row(title, len(ratios), *mean_and_lowest(ratios.values()))


def check(name, result, dtype, first_results):
    """It calls no BLAS, whose threads would spin through the next rows."""
    sample = np.array(result[::61, ::17].tolist())
    expected = first_results.setdefault(name, sample)
    assert abs(sample - expected).max() <= EPSILON[dtype] ** 0.5 * abs(expected).max(), name


@app.command()
def layers(dtype: str = "f32", seed: int = 0, rows: int = 100, max_gflop: float = 150, rounds: int = 3):
    import torch

    sizes, element = [tuple(map(int, text.split("x"))) for text in drawn_products(seed, rows)], parse_dtype(dtype)
    sizes = [(m, n, k) for m, n, k in sizes if 2 * m * n * k <= max_gflop * 1e9]
    memory = normal_values(element, max((m + n) * k for m, n, k in sizes) + 64).view(np.uint8)
    values, calls = torch.from_numpy(memory).view(getattr(torch, element.long_name)), {}
    for m, n, k in sizes:
        w, a = values[: n * k].view(n, k), values[round_up(n * k, 64) :][: m * k].view(m, k)
        calls[f"{m}x{n}x{k}"] = partial(tw.matmul, a, w.T), partial(torch.nn.functional.linear, a, w)
    race(f"Layers of up to {max_gflop:g} GFLOP in {dtype}, over PyTorch", calls, element, rounds)


@app.command()
def small(seed: int = 0, rows: int = 60, rounds: int = 5):
    rng, calls, element = random.Random(seed), {}, parse_dtype("f32")
    while len(calls) < rows:
        m, n, k = int(2 ** rng.uniform(0, 9)), *(round_up(int(2 ** rng.uniform(4, 11)), 8) for _ in "nk")
        if 1e6 <= 2 * m * n * k <= 1e8:
            a, b, storage = normal_values(element, m * k), normal_values(element, n * k), rng.choice(["nn", "nt"])
            operands = a.reshape(m, k).copy(), (b.reshape(k, n).copy() if storage == "nn" else b.reshape(n, k).copy().T)
            calls[f"{m}x{n}x{k}:{storage}"] = partial(tw.matmul, *operands), partial(np.matmul, *operands)
    race("Products of 1 to 100 MFLOP, over NumPy", calls, element, rounds)


if __name__ == "__main__":
    app()

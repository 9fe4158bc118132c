"""Fits the price of tile programs on a GPU, and says how well it chooses.

    python benchmarks/kernels/calibration.py measure times.jsonl h200  on an H100 or H200; about a minute
    python benchmarks/kernels/calibration.py fit times.jsonl           rewrites hardware/calibrations/tiles.toml
    python benchmarks/kernels/calibration.py check times.jsonl         the cheapest of those measured against the best

Files from several machines may be joined. `fit` needs SciPy.
"""

import json
import os
import random
from collections import defaultdict
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import msgspec
import numpy as np
import torch
import typer
from attention import CAUSAL, DECODE, FULL
from language import example

from tilewright.backends.cuda import nvrtc
from tilewright.backends.cuda.tiles.cost import Demand
from tilewright.backends.cuda.tiles.planner import PLANNER
from tilewright.dtypes import DType
from tilewright.frontends.eager.attention import GRADIENTS, lower
from tilewright.hardware.calibration import TILES_FILE, TileCosts, tile_costs
from tilewright.kernels.attention_stages import Abilities, backward_stages, forward_stages
from tilewright.ops.tensor import Tensor
from tilewright.planning.search import default
from tilewright.runtime.cuda.testbed import Testbed
from tilewright.runtime.machines import find_machine
from tilewright.runtime.timing import interleaved_medians

app = typer.Typer()
NEAR_BEST = 1 / 3  # a candidate's weight falls by e for each such step in the logarithm of its time
TOSS_UP = 0.02  # predictions this close count as equally likely to be chosen
FORGIVEN = 0.6  # the share of a workload's common error that is ignored
REACH = 0.9  # in their logarithms: a constant that the timings hardly depend on must not wander off
INERTIA, CHOOSING = 0.15, 5  # the weights of staying near today's constants, and of the time lost by a choice
MORE_CAUSAL = [
    (2, 8, 4, 4096, 4096, 256),
    (4, 28, 4, 1500, 1500, 128),
    (3, 16, 4, 2900, 2900, 64),
    (12, 32, 32, 300, 300, 128),
    (2, 32, 32, 700, 700, 96),
]
TRAINED = [((2, 32, 8, 4096, 4096, 128), True), (CAUSAL[4], True), (FULL[1], False), (FULL[3], False)]


def _attention(row, causal, is_backward=False):
    batch, heads, shared, queries, keys, width = row
    q, k = (
        Tensor.dense(DType.bf16, (batch, *sizes, width), (0, 2, 1, 3)) for sizes in ((heads, queries), (shared, keys))
    )
    if not is_backward:
        return forward_stages(lower(q, k, k, causal=causal).problem, Abilities())
    saved = q, k, k, q, Tensor.dense(DType.f32, q.shape[:3]), q
    return backward_stages(GRADIENTS.lower(*saved, *[None] * 6, causal).problem, Abilities())


def _example(name, *arguments, module=""):
    return example(name, module)._lower(arguments, {}, "h100")[0].problem


@cache
def programs():
    half, single = partial(torch.empty, dtype=torch.bfloat16), torch.empty
    found = {}
    for rows, causal in (CAUSAL[:1] + CAUSAL[2:] + MORE_CAUSAL, True), (FULL + DECODE, False):
        found |= {f"attention {row} {causal}": _attention(row, causal)[-1] for row in rows}
    for row, causal in TRAINED:
        found |= {f"{each.name} {row} {causal}": each for each in _attention(row, causal, is_backward=True)[-2:]}
    for m, n, k in (
        (4096, 4096, 4096),
        (8192, 3072, 768),
        (1024, 6144, 4096),
        (2048, 1024, 1024),
        (256, 4096, 8192),
        (3000, 1280, 2560),
    ):
        found[f"matmul {m, n, k}"] = _example("matmul", half(m, k), half(n, k).T, half(m, n), module="matmul_epilogue")
    for m, n, k in (4096, 4096, 1024), (8192, 3072, 768):
        found[f"epilogue {m, n, k}"] = _example(
            "matmul_epilogue", half(m, k), half(k, n), single(n), single(n), half(m, n), half(m, n)
        )
    for m, n in (16384, 4096), (8192, 768), (512, 8192), (65536, 128), (4096, 6144):
        found[f"rms {m, n}"] = _example("rms_norm", half(m, n), half(n), half(m, n), 1e-6)
    found["mlp"] = _example("gated_mlp", half(2048, 2048), half(5632, 2048), half(5632, 2048), half(2048, 5632))
    found["loss"] = _example("cross_entropy", half(2048, 1024), half(32000, 1024), single(2048).long(), single(2048))
    return found


def compiled_choices(name, machine, cheapest):
    decision = default(PLANNER, programs()[name], machine)
    picked = [each.choices for each in (decision.schedule, *decision.runners_up)[:cheapest]]
    random.Random(name).shuffle(picked)  # a GPU's clock depends on what ran just before
    for choices in picked:
        for launch in PLANNER.schedule(programs()[name], machine, choices).launches():
            nvrtc.cubin(launch.source, machine.capability)
    return name, [msgspec.to_builtins(choices) for choices in picked]


def scheduled(name, machine, settings):
    program = programs()[name]
    kind = type(next(iter(PLANNER.candidates(program, machine))))
    return PLANNER.schedule(program, machine, msgspec.convert(settings, kind))


@app.command()
def measure(file: Path, machine: str, cheapest: int = 10):
    target, names = find_machine(machine), list(programs())
    with get_context("fork").Pool(os.cpu_count()) as pool, file.open("w") as lines:
        for name, picked in pool.imap_unordered(partial(compiled_choices, machine=target, cheapest=cheapest), names):
            bed, schedules = Testbed(programs()[name], device=0), [scheduled(name, target, each) for each in picked]
            stopwatches = [bed.stopwatch(bed.calls(each), each.price.seconds * 2) for each in schedules]
            for settings, seconds in zip(picked, interleaved_medians(stopwatches, rounds=5), strict=True):
                print(json.dumps([name, machine, settings, seconds]), file=lines, flush=True)


def read(file):
    """For each workload and machine, the demands of each measured schedule's launches, and its seconds."""
    timed = defaultdict(list)
    for name, machine, settings, seconds in map(json.loads, file.read_text().splitlines()):
        blocks = scheduled(name, find_machine(machine), settings).blocks
        timed[f"{name} on {machine}"].append(([Demand(block) for block in blocks], seconds))
    return timed


def predicted(demands, costs):
    return sum(demand.price(costs).seconds for demand in demands)


@app.command()
def fit(file: Path):
    """Least squares on the logarithms of the times, and on the time lost by the model's choice."""
    from scipy.optimize import least_squares

    timed, start = list(read(file).values()), np.log(msgspec.structs.astuple(tile_costs()))

    def residuals(logs, choosing):
        costs, found = TileCosts(*np.exp(logs)), [INERTIA * (logs - start)]
        for rows in timed:
            measured, prices = np.log([(seconds, predicted(demands, costs)) for demands, seconds in rows]).T
            lost, error = measured - measured.min(), prices - measured
            weights, chance = np.exp(-lost / NEAR_BEST), np.exp(-(prices - prices.min()) / TOSS_UP)
            found.append(np.sqrt(weights) * (error - FORGIVEN * np.average(error, weights=weights)))
            found.append([choosing * np.average(lost, weights=chance)])
        return np.concatenate(found)

    logs = start
    for choosing in 0, CHOOSING:
        options = {"loss": "soft_l1", "f_scale": 0.08, "max_nfev": 8, "bounds": (start - REACH, start + REACH)}
        logs = least_squares(residuals, logs, args=[choosing], **options).x
    lines = [
        f"{name} = {float(f'{value:.3g}')}\n"
        for name, value in zip(TileCosts.__struct_fields__, np.exp(logs), strict=True)
    ]
    title = f"# Fitted by benchmarks/kernels/calibration.py to {sum(map(len, timed)):,} timings on Hopper.\n"
    TILES_FILE.write_text(title + "".join(lines))


@app.command()
def check(file: Path):
    ratios = []
    for name, rows in read(file).items():
        demands, seconds = min(rows, key=lambda row: predicted(row[0], tile_costs()))
        ratios.append(seconds / min(row[1] for row in rows))
        if ratios[-1] > 1.04:
            print(f"{name}: {ratios[-1]:.2f}× the best of {len(rows)}, with {demands[0].block.choices}")
    print(f"cheapest over best, {len(ratios)} workloads: mean {geometric_mean(ratios):.3f}×, worst {max(ratios):.2f}×")


if __name__ == "__main__":
    app()

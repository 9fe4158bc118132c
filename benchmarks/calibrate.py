"""Calibrates the Hopper cost model, and says how well it predicts and chooses.

    python benchmarks/calibrate.py measure times.jsonl      on an H100 or H200; about two minutes
    python benchmarks/calibrate.py fit times.jsonl          rewrites hardware/calibrations/hopper.toml
    python benchmarks/calibrate.py measure --suites suites.jsonl
    python benchmarks/calibrate.py check suites.jsonl       the default plan against the best one measured

Only `measure` needs a GPU. `fit` needs SciPy.
"""

import json
import random
from collections import defaultdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median

import msgspec
import numpy as np
import typer

from tilewright.backends.cuda import backend, nvrtc
from tilewright.backends.cuda.hopper import cost
from tilewright.backends.cuda.testbed import Testbed
from tilewright.bench.tables import workloads_of
from tilewright.cli.options import Request
from tilewright.hardware.calibration import HOPPER_FILE, HopperCosts, hopper_costs
from tilewright.runtime.timing import interleaved_medians

app = typer.Typer()
GELU = {"bias": True, "act": "gelu"}
CHEAPEST, SAMPLED = 20, 10


def planned(text, options, machine):
    request = Request(machine, bias=options.get("bias", False), activation=options.get("act"))
    return request.plan(text)[1]._decision


def suite_rows():
    yield from ((text, {}) for suite in ("sdxl", "square", "llm", "ragged") for text in workloads_of(suite))
    yield from ((text, GELU) for suite in ("sdxl", "square", "llm") for text in workloads_of(suite))
    yield from ((f"{text}_f16xf16xf32", {}) for text in workloads_of("sdxl"))


def other_rows(count=100):
    yield from ((text, {}) for suite in ("resnet", "unet") for text in workloads_of(suite))
    rng = random.Random(6)
    while count:
        m, n, k = (int(2 ** rng.uniform(low, 14)) for low in (0, 6, 7))
        if m * n * k < 5e10 and m * n > 2000:
            count -= 1
            yield f"{m}x{n + -n % 64}x{k + -k % 64}", {}


@app.command()
def measure(file: Path, machine: str = "cuda", suites: bool = False, cheapest: int = CHEAPEST, sampled: int = SAMPLED):
    """Times the cheapest candidates of each workload, and a sample of the next ones."""
    jobs, rng = [], random.Random(0)
    for text, options in [*suite_rows(), *([] if suites else other_rows())]:
        decision = planned(text, options, machine)
        first, ranked = decision.schedule, [decision.schedule, *decision.runners_up]
        rest = ranked[cheapest : 4 * cheapest]
        picked = ranked[:cheapest] + rng.sample(rest, min(sampled, len(rest)))
        rng.shuffle(picked)  # a GPU's clock depends on what ran just before
        jobs.append((text, options, [backend.schedule(first.problem, first.machine, each.choices) for each in picked]))
    sources = {launch.source for *_, schedules in jobs for schedule in schedules for launch in schedule.launches()}
    with get_context("spawn").Pool() as pool:
        pool.map(partial(nvrtc.cubin, capability=90), sources, chunksize=1)
    with file.open("w") as lines:
        for text, options, schedules in jobs:
            bed = Testbed(schedules[0].problem, device=0)
            stopwatches = [bed.stopwatch(bed.calls(each), each.price.seconds * 4) for each in schedules]
            for schedule, seconds in zip(schedules, interleaved_medians(stopwatches, rounds=7), strict=True):
                print(json.dumps([text, options, msgspec.to_builtins(schedule.choices), seconds]), file=lines)


def read(file, machine):
    """Each workload's default schedule, and the measured seconds of its schedules."""
    rows = defaultdict(list)
    for text, options, choices, seconds in map(json.loads, file.read_text().splitlines()):
        rows[text, json.dumps(options)].append((msgspec.convert(choices, backend.CHOICES), seconds))
    for (text, options), timed in rows.items():
        default = planned(text, json.loads(options), machine).schedule
        yield text, default, {backend.schedule(default.problem, default.machine, c): seconds for c, seconds in timed}


@app.command()
def fit(file: Path, machine: str = "h200"):
    """Least squares on the logarithms of the times, and then on the time lost by the model's choice as well."""
    from scipy.optimize import least_squares

    rows = [
        (workload, cost.demand(each), (seconds - each.price.limits.get("copies", 0)) * each.machine.clock_hz)
        for workload, (_, _, timed) in enumerate(read(file, machine))
        for each, seconds in timed.items()
        if each.choices.kernel == "wgmma"
    ]
    group, demands, measured = (np.array(column, float) for column in zip(*rows, strict=True))
    group, demands, measured = group.astype(int), cost.Demand(*demands.T), np.log(measured)
    lost = measured - np.array([measured[group == each].min() for each in range(group.max() + 1)])[group]
    weights, start = np.exp(-3 * lost), np.log(msgspec.structs.astuple(hopper_costs()))

    def residuals(logs, choosing):
        error = np.log(cost.cycles(demands, HopperCosts(*np.exp(logs)))[0]) - measured
        # An error that a workload's candidates share does not mislead the search, so it counts for less.
        shared = (np.bincount(group, error * weights) / np.bincount(group, weights))[group]
        chance = np.exp(-(error - shared + lost) / 0.012)
        expected_loss = np.bincount(group, chance * lost) / np.bincount(group, chance)
        return np.concatenate(
            [np.sqrt(weights) * (error - 0.6 * shared), choosing * expected_loss, 0.03 * (logs - start)]
        )

    logs = start
    for choosing in 0, 6:
        logs = least_squares(residuals, logs, loss="soft_l1", f_scale=0.08, max_nfev=60, args=[choosing]).x
    values = zip(HopperCosts.__struct_fields__, np.exp(logs), strict=True)
    lines = [f"{name} = {float(f'{value:.3g}')}\n" for name, value in values]
    HOPPER_FILE.write_text(
        f"# Fitted by benchmarks/calibrate.py to {len(rows):,} timings on an {machine.upper()}.\n" + "".join(lines)
    )


@app.command()
def check(file: Path, machine: str = "h200"):
    ratios, errors = [], []
    for text, default, timed in read(file, machine):
        if default not in timed:
            print(f"{text}: the default plan is not among those measured: {default.choices}")
            continue
        ratios.append(timed[default] / min(timed.values()))
        errors.append(abs(default.price.seconds / timed[default] - 1))
        if ratios[-1] > 1.05:
            print(f"{text}: the default plan takes {ratios[-1]:.2f}× the best of {len(timed)}")
    print(f"default over best, {len(ratios)} workloads: mean {geometric_mean(ratios):.3f}×, worst {max(ratios):.2f}×")
    print(f"predicted against measured: median error {median(errors):.1%}")


if __name__ == "__main__":
    app()

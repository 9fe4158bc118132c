"""Calibrates the cost models of the wgmma and portable kernels, and says how well they predict and choose.

    python benchmarks/calibrate.py measure times.jsonl      on an H100 or H200; about two minutes
    python benchmarks/calibrate.py fit times.jsonl h200     rewrites their files in hardware/calibrations/
    python benchmarks/calibrate.py measure --suites suites.jsonl
    python benchmarks/calibrate.py check suites.jsonl h200  the default plan against the best one measured

Every second launch is timed after one of PyTorch's kernels, so that the plans suit both chains and mixed company.
Only `measure` needs a GPU, and PyTorch; the others take the name of the one that was measured.
`fit` needs SciPy.
"""

import itertools
import json
import random
import sys
from collections import defaultdict
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median

import msgspec
import numpy as np
import typer
from drawn_workloads import drawn_workloads, suite_workloads, survey_workloads

from tilewright.backends.cuda import backend, nvrtc
from tilewright.backends.cuda.contractions import PLANNER
from tilewright.backends.cuda.hopper import cost as hopper_cost
from tilewright.backends.cuda.portable import cost as portable_cost
from tilewright.bench.markdown import heading, row
from tilewright.bench.peers import installed_torch, small_kernel
from tilewright.hardware.calibration import HOPPER_FILE, PORTABLE_FILE, hopper_costs, portable_costs
from tilewright.planning.search import dictated, search
from tilewright.runtime.cuda.testbed import Testbed
from tilewright.runtime.machines import find_machine
from tilewright.runtime.timing import interleaved_medians

app = typer.Typer()
MODELS = {
    "wgmma": (hopper_cost, hopper_costs, HOPPER_FILE),
    "portable": (portable_cost, portable_costs, PORTABLE_FILE),
}
NEAR_BEST = 1 / 3  # a candidate's weight falls by e for each such step in the logarithm of its time
TOSS_UP = 0.012  # predictions this close count as equally likely to be chosen
MIXING_SECONDS = 0.6e-6  # what that costs any launch on average, and the models leave out
DOUBLED = ("public", "suite", "survey")  # real layers count twice
FORGIVEN = 0.6  # the share of a workload's common error that is ignored
INERTIA, CHOOSING = 0.03, 6  # the weights of staying near today's constants, and of the time lost by a choice


@cache
def problems():
    workloads = suite_workloads() | survey_workloads() | drawn_workloads()
    return {name: workload.lower().problem for name, workload in workloads.items()}


def spelt(schedule):
    return PLANNER.spelling.settings(schedule.problem, schedule.machine, schedule.choices)


def compiled_choices(name, machine, cheapest, sampled):
    """The cheapest candidates, a sample of the next ones, and the cheapest of each other method that comes close."""
    decision, rng = search(backend, problems()[name], machine), random.Random(name)
    ranked = [decision.schedule, *decision.runners_up]
    close = [each for each in reversed(ranked) if each.price.seconds < 2 * ranked[0].price.seconds]
    methods = {(c.kernel, c.shards > 1, c.widen, c.resident): each for each in close for c in [spelt(each)]}
    rest = ranked[cheapest : 4 * cheapest]
    others = [*rng.sample(rest, min(sampled, len(rest))), *methods.values()] if sampled else []
    picked = list(dict.fromkeys(each.choices for each in ranked[:cheapest] + others))
    rng.shuffle(picked)  # a GPU's clock depends on what ran just before
    for choices in picked:
        for launch in PLANNER.schedule(problems()[name], machine, choices).launches():
            nvrtc.cubin(launch.source, machine.capability)
    return name, picked


def half_mixed_seconds(bed, schedules):
    cuda = installed_torch().cuda
    with cuda.stream(cuda.ExternalStream(bed.stream.handle)):
        foreign, turns = small_kernel(), itertools.cycle([False, True])

        def between():
            return next(turns) and foreign()

        stopwatches = [bed.stopwatch(2 * bed.calls(each), each.price.seconds * 4, between) for each in schedules]
        alone, *times = interleaved_medians([bed.stopwatch([foreign], 1e-6), *stopwatches], rounds=5)
    return [seconds - alone / 2 for seconds in times]


@app.command()
def measure(file: Path, machine: str = "cuda", suites: bool = False, cheapest: int = 10, sampled: int = 3):
    """Times candidates of the suites' rows and, without --suites, of workloads that are drawn at random."""
    target = find_machine(machine)
    prepare = partial(compiled_choices, machine=target, cheapest=cheapest, sampled=sampled)
    with get_context("spawn").Pool() as pool, file.open("w") as lines:
        for name, picked in pool.imap_unordered(prepare, suite_workloads() if suites else problems()):
            schedules = [PLANNER.schedule(problems()[name], target, choices) for choices in picked]
            bed = Testbed(problems()[name], device=0)
            for each, seconds in zip(schedules, half_mixed_seconds(bed, schedules), strict=True):
                print(json.dumps([name, msgspec.to_builtins(spelt(each)), seconds]), file=lines, flush=True)


def read(file, machine):
    """The measured seconds of each workload's schedules."""
    timed, target = defaultdict(dict), find_machine(machine)
    for name, choices, seconds in map(json.loads, file.read_text().splitlines()):
        settings = msgspec.convert(choices, backend.CHOICES)
        timed[name][dictated(PLANNER, problems()[name], target, settings).schedule] = seconds
    return timed


def fitted(model, costs, rows):
    """Least squares on the logarithms of the times, and then on the time lost by the model's choice as well."""
    from scipy.optimize import least_squares

    rows = rows + [(f"{name} again", *rest) for name, *rest in rows if name.startswith(DOUBLED)]
    names, demands, others, measured = (np.array(column) for column in zip(*rows, strict=True))
    group, demands, measured = np.unique(names, return_inverse=True)[1], type(rows[0][1])(*demands.T), np.log(measured)
    lost = measured - np.array([measured[group == each].min() for each in range(group.max() + 1)])[group]
    weights, start = np.exp(-lost / NEAR_BEST), np.log(msgspec.structs.astuple(costs))

    def residuals(logs, choosing):
        error = np.log(model.cycles(demands, type(costs)(*np.exp(logs)))[0] + others) - measured
        # An error that a workload's candidates share does not mislead the search, so it counts for less.
        shared = (np.bincount(group, error * weights) / np.bincount(group, weights))[group]
        chance = np.exp(np.clip(-(error - shared + lost) / TOSS_UP, -300, 300))
        expected_loss = np.bincount(group, chance * lost) / np.bincount(group, chance)
        return np.concatenate(
            [np.sqrt(weights) * (error - FORGIVEN * shared), choosing * expected_loss, INERTIA * (logs - start)]
        )

    logs = start
    for choosing in 0, CHOOSING:
        logs = least_squares(residuals, logs, loss="soft_l1", f_scale=0.08, max_nfev=60, args=[choosing]).x
    return dict(zip(costs.__struct_fields__, np.exp(logs), strict=True))


@app.command()
def fit(file: Path, machine: str, kernels: str = "wgmma,portable"):
    timed, hertz = read(file, machine), find_machine(machine).clock_hz
    for kernel in kernels.split(","):
        model, costs, path = MODELS[kernel]
        rows = [
            (name, model.demand(each), (sum(each.other_launches.values()) + MIXING_SECONDS) * hertz, seconds * hertz)
            for name in timed
            for each, seconds in timed[name].items()
            if spelt(each).kernel == kernel
        ]
        lines = [f"{name} = {float(f'{value:.3g}')}\n" for name, value in fitted(model, costs(), rows).items()]
        title = f"# Fitted by benchmarks/calibrate.py to {len(rows):,} timings on an {machine.upper()}.\n"
        path.write_text(title + "".join(lines))


@app.command()
def check(file: Path, machine: str):
    ratios, errors = [], []
    for name, timed in read(file, machine).items():
        default = search(backend, problems()[name], find_machine(machine)).schedule
        if default not in timed:
            print(f"{name}: the default plan is not among those measured: {default.choices}", file=sys.stderr)
            continue
        ratios.append(timed[default] / min(timed.values()))
        errors.append(abs((default.price.seconds + MIXING_SECONDS) / timed[default] - 1))
        if ratios[-1] > 1.05:
            print(f"{name}: the default plan takes {ratios[-1]:.2f}× the best of {len(timed)}", file=sys.stderr)
    heading(f"Over {len(ratios)} workloads", "Measured")
    row(
        "The default plan over the fastest one timed",
        f"{geometric_mean(ratios):.3f}× mean; the worst {max(ratios):.2f}×",
    )
    row("Median error of the predicted time", f"{median(errors):.1%}")


if __name__ == "__main__":
    app()

"""The main job: one workload planned, run, checked and timed."""

import re
import sys
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Option

from tilewright.api.compile import is_model_path
from tilewright.api.plan import Plan
from tilewright.bench.contest import Outcome, contest
from tilewright.bench.peers import why_no_peer
from tilewright.bench.simulation import Rehearsal, refuse_early, rehearse
from tilewright.cli import mesh, models
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.planning.schedule import AnySchedule
from tilewright.report.units import duration, flop_rate
from tilewright.runtime.machines import device_of, find_machine
from tilewright.runtime.plans import pinned


def run(
    workload: o.WorkloadText,
    *,
    request: o.Request,
    prepack: o.Prepack = False,
    tune: Annotated[bool, Option("--tune", help="Time the cheapest few plans, and save the fastest.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the plan here.")] = None,
    pin: Annotated[Path | None, Option("--plan", metavar="FILE", help="Use a saved plan's choices.")] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Save a timeline for Perfetto.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each layer of a model.")] = False,
    timing_only: Annotated[bool, Option("--timing-only", help="Simulate without data, for large shapes.")] = False,
    inputs: Annotated[list[str] | None, Option("--input", metavar="NAME=FILE.npy", help="A model's input.")] = None,
    shapes: o.Shapes = None,
    overrides: o.Overrides,
    as_json: o.Json = False,
) -> None:
    """Plan, run, check against float64, and time beside the peers that are installed."""
    fixed = overrides.read()
    if is_model_path(workload):
        models.refuse(prepack=prepack, tune=tune, save=save, plan=pin, timing_only=timing_only)
        models.run(workload, request, fixed, inputs, shapes, as_json, profile, trace)
        return
    models.require_none(input=inputs, shape=shapes, profile=profile)
    if pin and (tune or fixed):
        raise InputError("--plan fixes every choice, so it goes with neither --tune nor overrides")
    if not (timing_only or fixed):
        refuse_early(request.workload(workload).lower().problem, find_machine(request.machine))
    with Console(stderr=True).status("Compiling, checking and timing"):
        parsed, plan = request.plan(workload, fixed, tune)
        if mesh.is_mapping(plan):
            models.refuse(prepack=prepack, save=save, trace=trace, timing_only=timing_only)
            mesh.run_product(plan, as_json)
            return
        if pin:
            own = plan._schedule
            plan = Plan(pinned(o.read_plan(pin)._pin(), own.problem, request.machine, device_of(own.machine)))
        outcome = rehearse(plan._schedule, with_data=not timing_only, traced=bool(trace)) or contest(
            parsed, plan, request.machine, pinned=bool(fixed or tune or pin), prepacked=prepack
        )
    _print_outcome(plan._schedule, outcome, as_json)
    if tune or save:
        save = save or Path(re.sub(r"\W+", "_", parsed.name) + ".plan.json")
        o.write_files({save: plan.to_json()})
        print(f"Saved the plan as {save}; --plan pins it.", file=sys.stderr)
    if trace and isinstance(outcome, Rehearsal) and outcome.timing.trace:
        o.write_files({trace: outcome.timing.trace.to_json()})


def _print_outcome(schedule: AnySchedule, outcome: Outcome | Rehearsal, as_json: bool) -> None:
    if as_json:
        o.print_json({"machine": schedule.machine.name, "choices": schedule.choices, **outcome.record()})
        return
    title, check = f"{schedule.problem} on {schedule.machine.name}", "none: timing only"
    if outcome.error is not None:
        check = f"passed, with a relative error of {outcome.error:.1e} against float64"
    if isinstance(outcome, Rehearsal):
        title, times = f"{title}, simulated", {"simulated": outcome.timing.seconds}
        verdict = {"busiest": ", ".join(f"{unit} {share:.0%}" for unit, share in outcome.timing.busy.items())}
    else:
        times, ratio = dict(outcome.seconds), outcome.ratio
        verdict = {"speed-up": f"{ratio:.2f}× the fastest peer" if ratio else f"unknown: {why_no_peer()}"}
    rates = {
        name: f"{duration(seconds):>10}  {flop_rate(schedule.problem.flops, seconds):>15}"
        for name, seconds in {"predicted": schedule.price.seconds, **times}.items()
    }
    print(title)
    for label, text in {"plan": schedule.choices, "check": check, **rates, **verdict}.items():
        print(label.ljust(max(12, *map(len, rates))), text, sep="  ")

"""The commands that run workloads beside their peers."""

import re
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import msgspec
from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Argument, Option

from tilewright.api.compile import is_model_path
from tilewright.api.machines import device_of
from tilewright.api.plan import Plan
from tilewright.bench.contest import Outcome, contest
from tilewright.bench.simulation import Rehearsal, rehearse
from tilewright.bench.tables import workloads_of
from tilewright.cli import mesh, models
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.report.units import duration, flop_rate
from tilewright.tiling.search import Decision

Prepack = Annotated[bool, Option("--prepack", help="Lay the weights out before timing.")]


def _record(outcome: Outcome) -> dict[str, object]:
    return {**msgspec.to_builtins(outcome), "ratio": outcome.ratio}


def run(
    workload: o.WorkloadText,
    machine: o.MachineName = None,
    dtype: o.Dtype = None,
    precision: o.Precision = None,
    bias: o.Bias = False,
    activation: o.Activation = None,
    prepack: Prepack = False,
    tune: Annotated[bool, Option("--tune", help="Time the cheapest few plans, and save the fastest.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the plan here.")] = None,
    pin: Annotated[Path | None, Option("--plan", metavar="FILE", help="Use a saved plan's choices.")] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Save a simulation's timeline for Perfetto.")] = None,
    timing_only: Annotated[bool, Option("--timing-only", help="Simulate without data, for large shapes.")] = False,
    inputs: Annotated[list[str] | None, Option("--input", metavar="NAME=FILE.npy", help="A model's input.")] = None,
    shapes: o.Shapes = None,
    settings: o.Settings = None,
    overrides: o.OverridesFile = None,
    as_json: o.Json = False,
) -> None:
    """Plan, run, check against float64, and time beside the peers that are installed."""
    request = o.Request(machine, dtype, precision, bias, activation, o.read_overrides(overrides, settings))
    if is_model_path(workload):
        models.refuse(prepack=prepack, tune=tune, save=save, plan=pin, trace=trace, timing_only=timing_only)
        models.run(workload, request, inputs, shapes, as_json)
        return
    models.require_none(input=inputs, shape=shapes)
    if pin and (tune or request.overrides):
        raise InputError("--plan fixes every choice, so it goes with neither --tune nor overrides")
    with Console(stderr=True).status("Compiling, checking and timing"):
        parsed, plan = request.plan(workload, tune)
        if mesh.is_mapping(plan):
            models.refuse(prepack=prepack, save=save, trace=trace, timing_only=timing_only)
            mesh.run_product(plan, as_json)
            return
        if pin:
            own = plan._schedule
            plan = Plan(Decision(o.read_plan(pin)._pinned(own.problem, machine, device_of(own.machine))))
        outcome = rehearse(plan._schedule, with_data=not timing_only, traced=bool(trace)) or contest(
            parsed, plan, machine, pinned=bool(request.overrides or tune or pin), prepacked=prepack
        )
    schedule = plan._schedule
    if tune or save:
        save = save or Path(re.sub(r"\W+", "_", parsed.name) + ".plan.json")
        o.write_files({save: plan.to_json()})
        print(f"Saved the plan as {save}; --plan pins it.", file=sys.stderr)
    if isinstance(outcome, Rehearsal):
        if trace and outcome.timing.trace:
            o.write_files({trace: outcome.timing.trace.to_json()})
        o.print_json(outcome.record()) if as_json else print(outcome)
        return
    if as_json:
        o.print_json({"machine": schedule.machine.name, "choices": schedule.choices, **_record(outcome)})
        return
    print(f"{schedule.problem} on {schedule.machine.name}\n{'plan':<12}{schedule.choices}")
    print(f"{'check':<12}passed, with a relative error of {outcome.error:.1e} against float64")
    for name, seconds in {"predicted": outcome.predicted_seconds, **outcome.seconds}.items():
        print(f"{name:<12}{duration(seconds):>10}  {flop_rate(outcome.flops, seconds):>15}")
    print(f"{'speed-up':<12}{outcome.ratio:.2f}× the fastest peer" if outcome.ratio else "Install PyTorch for a peer.")


def bench(
    sources: Annotated[
        list[str],
        Argument(metavar="SUITE or FILE...", help="sdxl, square, llm, ragged, resnet, unet, grouped, or a table."),
    ],
    machine: o.MachineName = None,
    dtype: o.Dtype = None,
    precision: o.Precision = None,
    bias: o.Bias = False,
    activation: o.Activation = None,
    prepack: Prepack = False,
    batch: Annotated[int | None, Option(min=1, help="Give every convolution this many images.")] = None,
    max_gflop: Annotated[float | None, Option(help="Leave out rows with more work than this.")] = None,
    settings: o.Settings = None,
    overrides: o.OverridesFile = None,
    as_json: o.Json = False,
) -> None:
    """Time a list of workloads beside the peers. A ratio is the fastest peer's time over ours."""
    request = o.Request(machine, dtype, precision, bias, activation, o.read_overrides(overrides, settings))
    planned = [request.plan(text) for source in sources for text in workloads_of(source, batch)]
    too_large = [
        w.name for w, plan in planned if max_gflop is not None and plan._schedule.problem.flops > max_gflop * 1e9
    ]
    planned = [(workload, plan) for workload, plan in planned if workload.name not in too_large]
    if not planned:
        raise InputError("there are no rows to run; give a table with rows, or a larger --max-gflop")
    outcomes = [
        contest(workload, plan, machine, pinned=bool(request.overrides), prepacked=prepack)
        for workload, plan in track(planned, "Timing", console=Console(stderr=True), transient=True)
    ]
    ratios = [outcome.ratio for outcome in outcomes if outcome.ratio]
    mean, name = geometric_mean(ratios) if ratios else None, planned[0][1]._schedule.machine.name
    if as_json:
        o.print_json(
            {
                "machine": name,
                "rows": list(map(_record, outcomes)),
                "geometric_mean": mean,
                "left_out": too_large,
            }
        )
        return
    _print_table(outcomes)
    if mean:
        print(f"On {name}: geometric mean {mean:.3f}×, lowest {min(ratios):.2f}×")
    if too_large:
        print(f"Left out, over {max_gflop:g} GFLOP: {', '.join(too_large)}")


def _print_table(outcomes: list[Outcome]) -> None:
    names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.seconds))
    table = Table("Workload", box=None)
    for heading in ("Predicted", *names, "Ratio"):
        table.add_column(heading, justify="right")
    for outcome in outcomes:
        times = [duration(outcome.seconds[name]) if name in outcome.seconds else "" for name in names]
        table.add_row(
            outcome.workload,
            duration(outcome.predicted_seconds),
            *times,
            f"{outcome.ratio:.2f}" if outcome.ratio else "",
        )
    Console(markup=False, width=200).print(table)

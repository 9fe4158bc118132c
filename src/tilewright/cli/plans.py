"""The commands that plan and run nothing."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli import options as o


def explain(
    workload: o.WorkloadText,
    machine: o.MachineName = None,
    dtype: o.Dtype = None,
    precision: o.Precision = None,
    bias: o.Bias = False,
    activation: o.Activation = None,
    settings: o.Settings = None,
    overrides: o.OverridesFile = None,
    as_json: o.Json = False,
) -> None:
    """Show the plan, its predicted time and bound, and why the runners-up lost."""
    request = o.Request(machine, dtype, precision, bias, activation, o.read_overrides(overrides, settings))
    _, plan = request.plan(workload)
    if as_json:
        price, steps = plan._schedule.price, plan._schedule.steps
        facts = {
            "predicted_seconds": price.seconds,
            "bound": price.bound,
            "limits": price.limits,
            "steps": steps,
        }
        o.print_json({**facts, "plan": json.loads(plan.to_json())})
    else:
        print(plan.explain())


def emit(
    workload: o.WorkloadText,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where the files go.")],
    machine: o.MachineName = None,
    dtype: o.Dtype = None,
    precision: o.Precision = None,
    bias: o.Bias = False,
    activation: o.Activation = None,
    settings: o.Settings = None,
    overrides: o.OverridesFile = None,
    as_json: o.Json = False,
) -> None:
    """Write the kernels' source and the plan."""
    request = o.Request(machine, dtype, precision, bias, activation, o.read_overrides(overrides, settings))
    _, plan = request.plan(workload)
    files = {folder / name: text for name, text in (plan._sources() | {"plan.json": plan.to_json()}).items()}
    o.write_files(files)
    if as_json:
        o.print_json({"files": list(map(str, files))})
    else:
        print(*files, sep="\n")

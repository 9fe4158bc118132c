"""The commands that plan and run nothing."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli import mesh, models
from tilewright.cli import options as o


def explain(
    workload: o.WorkloadText,
    machine: o.MachineName = None,
    dtype: o.Dtype = None,
    precision: o.Precision = None,
    bias: o.Bias = False,
    activation: o.Activation = None,
    shapes: o.Shapes = None,
    settings: o.Settings = None,
    overrides: o.OverridesFile = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also draw the plan, in one HTML file.")] = None,
    why: Annotated[str | None, Option(metavar="NAME", help="Explain one operator or tensor of a mesh.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show the plan, its predicted time and bound, and why the runners-up lost."""
    request = o.Request(machine, dtype, precision, bias, activation, o.read_overrides(overrides, settings))
    plan = models.plan(workload, request, shapes) or request.plan(workload)[1]
    if html:
        o.write_files({html: plan._page()})
    if why is not None:
        mesh.why(plan, why, as_json)
    elif as_json:
        o.print_json(plan._facts())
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
    shapes: o.Shapes = None,
    settings: o.Settings = None,
    overrides: o.OverridesFile = None,
    as_json: o.Json = False,
) -> None:
    """Write the kernels' source and the plan."""
    request = o.Request(machine, dtype, precision, bias, activation, o.read_overrides(overrides, settings))
    plan = models.plan(workload, request, shapes) or request.plan(workload)[1]
    files = {folder / name: text for name, text in plan._files().items()}
    o.write_files(files)
    if as_json:
        o.print_json({"files": list(map(str, files))})
    else:
        print(*files, sep="\n")

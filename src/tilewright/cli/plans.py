"""The commands that plan and run nothing."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.api.compile import is_model_path
from tilewright.api.plan import Plan
from tilewright.cli import mesh, models
from tilewright.cli import options as o


def _plan(workload: str, request: o.Request, shapes: list[str] | None, overrides: o.Overrides) -> Plan:
    if is_model_path(workload):
        return models.plan(workload, request, overrides.read(), shapes)
    models.require_none(shape=shapes)
    return request.plan(workload, overrides.read())[1]


def explain(
    workload: o.WorkloadText,
    *,
    request: o.Request,
    shapes: o.Shapes = None,
    overrides: o.Overrides,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also draw the plan, in one HTML file.")] = None,
    why: Annotated[str | None, Option(metavar="NAME", help="Explain one operator or tensor of a mesh.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show the plan, its predicted time and bound, and why the runners-up lost."""
    plan = _plan(workload, request, shapes, overrides)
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
    *,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where the files go.")],
    request: o.Request,
    shapes: o.Shapes = None,
    overrides: o.Overrides,
    as_json: o.Json = False,
) -> None:
    """Write the kernels' source and the plan."""
    plan = _plan(workload, request, shapes, overrides)
    files: dict[Path, str | bytes] = {folder / name: text for name, text in plan._files().items()}
    files |= {folder / name: content for name, content in plan._data().items()}
    o.write_files(files)
    if as_json:
        o.print_json({"files": list(map(str, files))})
    else:
        print(*files, sep="\n")

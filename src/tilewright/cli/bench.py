"""The command that times a list of workloads beside their peers."""

from math import inf
from statistics import geometric_mean
from typing import Annotated

from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Argument, Option

from tilewright.bench.contest import Outcome, contest
from tilewright.bench.tables import workloads_of
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.report.units import duration


def bench(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SUITE or FILE...", help="sdxl, square, llm, ragged, resnet, unet, grouped, a table or a workload."
        ),
    ],
    *,
    request: o.Request,
    prepack: o.Prepack = False,
    batch: Annotated[int | None, Option(min=1, help="Give every convolution this many images.")] = None,
    max_gflop: Annotated[float, Option(show_default=False, help="Leave out rows with more work than this.")] = inf,
    overrides: o.Overrides,
    as_json: o.Json = False,
) -> None:
    """Time a list of workloads beside the peers. A ratio is the fastest peer's time over ours."""
    fixed = overrides.read()
    planned = [request.plan(text, fixed) for source in sources for text in workloads_of(source, batch)]
    too_large = [workload.name for workload, plan in planned if plan._schedule.problem.flops > max_gflop * 1e9]
    planned = [(workload, plan) for workload, plan in planned if workload.name not in too_large]
    if not planned:
        raise InputError(f"every row is over --max-gflop {max_gflop:g}; give a larger one")
    outcomes = [
        contest(workload, plan, request.machine, pinned=bool(fixed), prepacked=prepack)
        for workload, plan in track(planned, "Timing", console=Console(stderr=True), transient=True)
    ]
    machine = planned[0][1]._schedule.machine.name
    ratios = [outcome.ratio for outcome in outcomes if outcome.ratio]
    mean = geometric_mean(ratios) if ratios else None
    if as_json:
        rows = [outcome.record() for outcome in outcomes]
        o.print_json({"machine": machine, "rows": rows, "geometric_mean": mean, "left_out": too_large})
        return
    _print_table(outcomes)
    if mean:
        print(f"On {machine}: geometric mean {mean:.3f}×, lowest {min(ratios):.2f}×")
    if too_large:
        print(f"Left out, over {max_gflop:g} GFLOP: {', '.join(too_large)}")


def _print_table(outcomes: list[Outcome]) -> None:
    names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.seconds))
    table = Table("Workload", box=None)
    for heading in ("Predicted", *names, "Ratio"):
        table.add_column(heading, justify="right")
    for outcome in outcomes:
        times = [duration(outcome.seconds[name]) if name in outcome.seconds else "" for name in names]
        ratio = f"{outcome.ratio:.2f}" if outcome.ratio else ""
        table.add_row(outcome.workload, duration(outcome.predicted_seconds), *times, ratio)
    Console(markup=False, width=200).print(table)

"""The command that times a list of workloads beside their peers."""

from math import inf
from statistics import geometric_mean
from typing import Annotated

from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Argument, Option

from tilewright.api.compile import is_model_path
from tilewright.bench.contest import Outcome, contest
from tilewright.bench.tables import workloads_of
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.report.units import duration

_LOSING = 0.98


def bench(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SUITE or FILE...",
            help="drawn, sdxl, square, llm, ragged, resnet, unet, grouped, prefill, decode, a table or a workload.",
        ),
    ],
    *,
    request: o.Request,
    prepack: o.Prepack = False,
    batch: Annotated[int | None, Option(min=1, help="Give every convolution this many images.")] = None,
    max_gflop: Annotated[float, Option(show_default=False, help="Leave out rows with more work than this.")] = inf,
    overrides: o.Overrides,
    as_json: o.Json = False,
    seed: Annotated[int, Option(min=0, help="Of the suite 'drawn'.")] = 0,
    rows: Annotated[int, Option(min=1, max=10_000, help="Of the suite 'drawn'.")] = 100,
) -> None:
    """Time a list of workloads beside the peers. A ratio is the fastest peer's time over ours."""
    for path in filter(is_model_path, sources):
        raise InputError(f"{path} is a model, which `tilewright run` times; bench takes suites, tables and workloads")
    fixed = overrides.read()
    planned = [request.plan(text, fixed) for source in sources for text in workloads_of(source, batch, seed, rows)]
    too_large = [workload.name for workload, plan in planned if plan._schedule.problem.flops > max_gflop * 1e9]
    planned = [(workload, plan) for workload, plan in planned if workload.name not in too_large]
    if not planned:
        raise InputError(f"every row is over --max-gflop {max_gflop:g}; give a larger one")
    outcomes = [
        contest(workload, plan, request.machine, pinned=bool(fixed), prepacked=prepack, mixed=True)
        for workload, plan in track(planned, "Timing", console=Console(stderr=True), transient=True)
    ]
    machine = planned[0][1]._schedule.machine.name
    ratios = [outcome.ratio for outcome in outcomes if outcome.ratio]
    mixed = [outcome.mixed_ratio for outcome in outcomes if outcome.mixed_ratio]
    if as_json:
        means = {"geometric_mean": _mean(ratios), "mixed_geometric_mean": _mean(mixed)}
        o.print_json({"machine": machine, "rows": [each.record() for each in outcomes], **means, "left_out": too_large})
        return
    _print_table(outcomes)
    if ratios:
        print(f"On {machine}: {_summary(ratios)}")
    if mixed:
        print(f"Mixed, with one of PyTorch's kernels between the calls: {_summary(mixed)}")
    if too_large:
        print(f"Left out, over {max_gflop:g} GFLOP: {', '.join(too_large)}")


def _mean(ratios: list[float]) -> float | None:
    return geometric_mean(ratios) if ratios else None


def _summary(ratios: list[float]) -> str:
    lost = sum(ratio < _LOSING for ratio in ratios)
    return f"geometric mean {_mean(ratios):.3f}×, lowest {min(ratios):.2f}×, {lost} of {len(ratios)} under {_LOSING}×"


def _print_table(outcomes: list[Outcome]) -> None:
    names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.seconds))
    table = Table("Workload", box=None)
    ratios = ["Ratio", "Mixed"] if any(outcome.mixed_ratio for outcome in outcomes) else ["Ratio"]
    for heading in ("Predicted", *names, *ratios):
        table.add_column(heading, justify="right")
    for outcome in outcomes:
        times = [duration(outcome.seconds[name]) if name in outcome.seconds else "" for name in names]
        shown = [f"{ratio:.2f}" if ratio else "" for ratio in (outcome.ratio, outcome.mixed_ratio)][: len(ratios)]
        table.add_row(outcome.workload, duration(outcome.predicted_seconds), *times, *shown)
    Console(markup=False, width=200).print(table)

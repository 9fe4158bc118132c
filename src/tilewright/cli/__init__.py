"""The command line. Exit codes: 0; 1 for a failed check or device; 2 for bad input."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from tilewright.cli import bench, copies, layouts, machines, models, padding, plans, run
from tilewright.cli.options import with_groups_spread
from tilewright.errors import Error, InputError, PlanError

app = typer.Typer(
    help="Plan, explain and run matmul, convolution and the models made of them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    plans.explain,
    plans.emit,
    models.compile,
    bench.bench,
    padding.pad,
    layouts.layout,
    layouts.mma,
    copies.copy,
    machines.machines,
):
    app.command()(with_groups_spread(command))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tilewright", version("tilewright"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has × and µ
    try:
        app(prog_name="tilewright")
    except (Error, MemoryError) as error:
        print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | PlanError) else 1)

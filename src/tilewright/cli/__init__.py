"""The command line. Exit codes: 0; 1 for a failed check or device; 2 for bad input."""

import sys

import typer

from tilewright.cli import layouts, machines, padding, plans, runs
from tilewright.errors import Error, InputError, PlanError

app = typer.Typer(
    help="Plan, explain and run matmul, convolution and the models made of them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    runs.run,
    plans.explain,
    plans.emit,
    runs.bench,
    padding.pad,
    layouts.layout,
    layouts.mma,
    machines.machines,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tilewright")
    except (Error, MemoryError) as error:
        print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | PlanError) else 1)

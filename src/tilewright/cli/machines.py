"""The command that describes machines."""

from typing import Annotated

from typer import Argument

from tilewright.cli import options as o
from tilewright.hardware.catalog import machine_file, machine_names
from tilewright.runtime.machines import best_device, find_machine


def machines(
    name: Annotated[str | None, Argument(help="Print this machine as a file to start from.")] = None,
    as_json: o.Json = False,
) -> None:
    """List the machines, or describe one."""
    names = [name] if name else dict.fromkeys(["cpu", best_device().kind, *machine_names()])
    found = {each: find_machine(each) for each in names}
    if as_json:
        o.print_json(found[name] if name else found)
    elif name:
        print(machine_file(found[name]), end="")
    else:
        for each, machine in found.items():
            print(f"{each:<12}{machine.kind:<8}{machine.name if machine.name != each else ''}".rstrip())

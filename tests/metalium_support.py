"""Emitted folders, run by their own script on Metalium's simulator.

WITH_METALIUM names a command that takes `wormhole` or `blackhole`, and then a command to run with ttnn on that chip.
"""

import os
import subprocess

import numpy as np
import pytest

from tilewright.backends.tensix import package

RUNNER = os.environ.get("WITH_METALIUM")
needs_metalium = pytest.mark.skipif(not RUNNER, reason="WITH_METALIUM does not name a way to run ttnn")


def run_script(folder, architecture, *arguments):
    command = [RUNNER, architecture, "python", str(folder / "run.py"), "--repeats", "0", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, (done.stdout[-6000:], done.stderr[-6000:])
    return done.stdout


def on_metalium(folder, schedule, arrays, scalars=()):
    """The arrays of one tile program after it has run, as that takes them."""
    stored, machine = schedule.operator.homes.tensors, schedule.machine
    constants = {f"{slot}.bin": package.place_of(each.stores[0]) for slot, each in enumerate(stored)}
    for slot, (each, array) in enumerate(zip(stored, schedule.matrices(arrays), strict=True)):
        each.encode("", array)[0].tofile(folder / f"{slot}.bin")
    programs, ports = (
        [package.describe_program(schedule.program(scalars), [""])],
        dict(enumerate(map(package.describe_port, stored))),
    )
    arenas = package.describe_arenas(schedule._dram().arenas.pages)
    files = package.script_files(
        machine, programs, arenas, constants, ({}, ports), microbatch=1, predicted_seconds=0, tolerance=0
    )
    for name, text in (files | schedule.sources()).items():
        (folder / name).write_text(text, encoding="utf-8")
    run_script(folder, machine.architecture)
    return [array[0] for array in np.load(folder / "outputs.npz").values()]

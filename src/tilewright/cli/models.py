"""What the commands do when the workload is a model file."""

from typing import Any

import numpy as np
from rich.console import Console

from tilewright.api.compile import compile
from tilewright.api.plan import Plan
from tilewright.cli import mesh
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.report.units import duration


def _refuse(reason: str, flags: dict[str, object]) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]:
        raise InputError(f"{' and '.join(given)} {reason}; leave that out")


def refuse(**flags: object) -> None:
    _refuse("cannot be used with a whole model", flags)


def require_none(**flags: object) -> None:
    _refuse("can be used only with an .onnx model", flags)


def _compile(path: str, request: o.Request, overrides: dict[str, Any], shapes: dict[str, Any]) -> Any:
    refuse(precision=request.precision, bias=request.bias, activation=request.activation)
    return compile(path, machine=request.machine, dtype=request.dtype, shapes=shapes, overrides=overrides)


def _extents(shapes: list[str] | None) -> dict[str, Any]:
    return o.pairs("--shape", shapes, "input_ids=8x128")


def plan(path: str, request: o.Request, overrides: dict[str, Any], shapes: list[str] | None) -> Plan:
    planned: Plan = _compile(path, request, overrides, _extents(shapes)).plan
    return planned


def _read_array(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as an array saved by numpy.save: {error}") from None


def run(
    path: str,
    request: o.Request,
    overrides: dict[str, Any],
    inputs: list[str] | None,
    shapes: list[str] | None,
    as_json: bool,
) -> None:
    arrays = {name: _read_array(file) for name, file in o.pairs("--input", inputs, "input_ids=ids.npy").items()}
    extents = _extents(shapes) | {name: array.shape for name, array in arrays.items()}
    with Console(stderr=True).status("Compiling, checking and timing"):
        model = _compile(path, request, overrides, extents)
        from tilewright.bench.models import contest, random_inputs

        if model._machine.kind == "tensix":
            mesh.run_model(model, random_inputs(model, extents) | arrays, as_json)
            return
        outcome = contest(model, random_inputs(model, extents) | arrays)
    if as_json:
        o.print_json({**vars(outcome), "ratio": outcome.ratio})
        return
    print(model.plan.explain().splitlines()[0])
    for name, shape in outcome.outputs.items():
        print(f"{'output':<14}{name} {shape}")
    if outcome.error is not None:
        print(f"{'check':<14}passed, with a relative error of {outcome.error:.1e} against ONNX Runtime")
    for name, seconds in {"predicted": outcome.predicted_seconds, **outcome.seconds}.items():
        print(f"{name:<14}{duration(seconds):>10}")
    print(f"{'speed-up':<14}{outcome.ratio:.2f}×" if outcome.ratio else outcome.note)

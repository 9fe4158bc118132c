"""What the commands do when the workload is a model file."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.console import Console
from typer import Argument, Option

from tilewright.api import compile as api
from tilewright.api.plan import Plan
from tilewright.cli import mesh
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.hardware.machine import AmdGpu
from tilewright.report.text import section
from tilewright.report.units import duration
from tilewright.runtime.machines import find_machine


def _refuse(reason: str, flags: dict[str, object]) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]:
        raise InputError(f"{' and '.join(given)} {reason}; leave that out")


def refuse(**flags: object) -> None:
    _refuse("cannot be used with a whole model", flags)


def require_none(**flags: object) -> None:
    _refuse("can be used only with a model", flags)


def _compile(path: str, request: o.Request, overrides: dict[str, Any], shapes: dict[str, Any]) -> Any:
    if request.precision and find_machine(request.machine).kind == "tensix":
        raise InputError(f"for a whole model, the precision is an override: --set precision={request.precision}")
    refuse(precision=request.precision, bias=request.bias, activation=request.activation)
    return api.compile(path, machine=request.machine, dtype=request.dtype, shapes=shapes, overrides=overrides)


def _extents(shapes: list[str] | None) -> dict[str, Any]:
    return o.pairs("--shape", shapes, "input_ids=8x128")


def plan(path: str, request: o.Request, overrides: dict[str, Any], shapes: list[str] | None) -> Plan:
    planned: Plan = _compile(path, request, overrides, _extents(shapes)).plan
    return planned


def compile(
    model: Annotated[str, Argument(help="An .onnx or .pt2 file, or a saved model.")],
    *,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write, such as model.tw.")],
    machine: o.MachineName = None,
    dtype: o.Dtype = None,
    shapes: o.Shapes = None,
    overrides: o.Overrides,
) -> None:
    """Plan and build a model, and save it with its weights for `run`, `explain` and tilewright.load."""
    if output.exists() and (not output.is_file() or (Path(model).exists() and output.samefile(model))):
        raise InputError(f"-o {output} must be a file other than the model itself, such as model.tw")
    compiled = api.compile(model, machine=machine, dtype=dtype, shapes=_extents(shapes), overrides=overrides.read())
    compiled.save(output)
    print(f"wrote {output}: {output.stat().st_size:,} bytes, for {compiled._machine.name}")
    if not compiled._declared:
        print("It holds no kernels, as the model has open sizes; give --shape NAME=1..64x1..512 to build them now.")


def _read_array(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as an array saved by numpy.save: {error}") from None


def _run_on_ascend(model: Any, inputs: dict[str, Any], as_json: bool) -> None:
    from tilewright.bench.mesh import checked_run

    reference, error = checked_run(model, inputs)
    times = {"predicted_seconds": model.plan.predicted_seconds, "simulated_seconds": model.plan._simulated_seconds}
    if as_json:
        o.print_json({"reference": reference, "error": error, **times})
        return
    print(model.plan.explain().splitlines()[0])
    print(
        reference if error is None else f"{'check':<12}passed, with a relative error of {error:.1e} against {reference}"
    )
    for name, seconds in times.items():
        print(f"{name.removesuffix('_seconds'):<12}{duration(seconds)}")


def run(
    path: str,
    request: o.Request,
    overrides: dict[str, Any],
    inputs: list[str] | None,
    shapes: list[str] | None,
    as_json: bool,
    profiles: bool,
    trace: Path | None,
) -> None:
    arrays = {name: _read_array(file) for name, file in o.pairs("--input", inputs, "input_ids=ids.npy").items()}
    extents = _extents(shapes) | {name: array.shape for name, array in arrays.items()}
    model = _compile(path, request, overrides, extents)
    with Console(stderr=True).status("Compiling, checking and timing"):
        from tilewright.bench.models import contest, is_quantized, random_inputs

        feeds = random_inputs(model, extents) | arrays
        profile = model.profile(**feeds) if profiles or trace else None
        if model._machine.kind == "tensix":
            mesh.run_model(model, feeds, as_json)
            return
        if model._machine.kind == "ascend":
            _run_on_ascend(model, feeds, as_json)
            return
        outcome = contest(model, feeds)
    if profile and trace:
        o.write_files({trace: profile.to_json()})
    if as_json:
        layers = {"layers": [layer._asdict() for layer in profile.layers]} if profile else {}
        o.print_json({**vars(outcome), "ratio": outcome.ratio, **layers})
        return
    if profiles:
        print(profile, end="\n\n")
    print(model.plan.explain().splitlines()[0])
    for name, shape in outcome.outputs.items():
        print(f"{'output':<14}{name} {shape}")
    if outcome.error is not None:
        verdict = "quantised" if is_quantized(model) else "passed"
        print(f"{'check':<14}{verdict}, with a relative error of {outcome.error:.1e} against ONNX Runtime")
    for name, seconds in {"predicted": outcome.predicted_seconds, **outcome.seconds}.items():
        print(f"{name:<14}{duration(seconds):>10}")
    print(f"{'speed-up':<14}{outcome.ratio:.2f}×" if outcome.ratio else outcome.note)


def _sizes(name: str, text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,17}(\s*[x×,]\s*[1-9]\d{0,17})*", text):
        raise InputError(f"--shape {name}={text} must give positive extents, such as {name}=8x128")
    return list(map(int, re.findall(r"\d+", text)))


def pad(path: str, machine: str | None, shapes: list[str] | None, output: Path | None, as_json: bool) -> None:
    if not isinstance(target := find_machine(machine), AmdGpu):
        raise InputError(f"padding a model's K is priced for AMD GPUs, not {target.name!r}; use --machine mi300x")
    api.require_onnx()
    from tilewright.frontends.onnx.editing import EditableModel
    from tilewright.frontends.onnx.padding import pad_products

    model = EditableModel(Path(path), {name: _sizes(name, text) for name, text in _extents(shapes).items()})
    if output and output.exists() and (output.samefile(path) or not output.is_file()):
        raise InputError(f"-o {output} must be a file other than the model itself, such as padded.onnx")
    verdicts = pad_products(model, target)
    if output:
        model.save(output)
    if as_json:
        products = [verdict._asdict() for verdict in verdicts]
        o.print_json({"machine": target.name, "output": output and str(output), "products": products})
        return
    padded = [
        f"{each.node}: K {each.k} → {each.padded_k}, predicted time {each.predicted_change:+.1%} "
        f"(producers widened: {len(each.producers)}, copies: {each.copies})"
        for each in verdicts
        if each.padded_k != each.k
    ]
    left = Counter(f"K = {each.k}: {each.reason}" for each in verdicts if each.padded_k == each.k)
    lines = [
        f"{len(padded)} of {len(verdicts)} products with constant weights gain from padding K on {target.name}",
        *section("Padded", padded),
        *section("Left as they are", (f"{count} × {reason}" for reason, count in left.items())),
    ]
    print(*lines, "", f"wrote {output}" if output else "nothing was written; add -o FILE", sep="\n")

"""The options that commands share, and the plan that they add up to."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from tilewright.api.machines import find_machine
from tilewright.api.plan import Plan
from tilewright.api.planning import plan_lowered
from tilewright.api.workload import Workload, parse_workload
from tilewright.errors import InputError
from tilewright.hardware.catalog import read_toml
from tilewright.runtime.files import write_atomically
from tilewright.tiling.tensor import Tensor

WorkloadText = Annotated[
    str,
    Argument(
        metavar="WORKLOAD", help="MxNxK for A (M, K) times B (N, K) transposed, conv:n=1,c=64,..., or a .onnx file."
    ),
]
MachineName = Annotated[
    str | None, Option("--machine", help="A name or a .toml file. The best device present by default.")
]
Dtype = Annotated[str | None, Option("--dtype", help="A model's own by default; else f32 on a CPU and bf16 elsewhere.")]
Precision = Annotated[str | None, Option("--precision", help="tf32 on NVIDIA GPUs; LoFi to HiFi4 on Tenstorrent.")]
Bias = Annotated[bool, Option("--bias", help="Fuse a bias.")]
Activation = Annotated[str | None, Option("--activation", help="Fuse an activation, such as relu or gelu.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Fix one of the plan's choices.")]
OverridesFile = Annotated[Path | None, Option("--overrides", metavar="FILE.toml", help="Fix the choices in a file.")]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="NAME=8x128", help="Fix the shape of a model's input.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def pairs(flag: str, texts: list[str] | None, example: str) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"{flag} {text!r} must be KEY=VALUE, such as {example}")
    return {key.strip(): value.strip() for key, value in (text.split("=", 1) for text in texts or ())}


def read_overrides(path: Path | None, settings: list[str] | None) -> dict[str, Any]:
    overrides = read_toml(path) if path else {}
    if (version := overrides.pop("version", 1)) != 1:
        raise InputError(f"{path} has version = {version!r}; this release reads version 1")
    return overrides | pairs("--set", settings, "block_n=128")


@dataclass(frozen=True)
class Request:
    machine: str | None
    dtype: str | None
    precision: str | None
    bias: bool
    activation: str | None
    overrides: dict[str, Any]

    def plan(self, text: str, tune: bool = False) -> tuple[Workload, Plan]:
        machine = find_machine(self.machine)
        workload = parse_workload(text, machine, self.dtype)
        options = {
            key: value for key, value in (("activation", self.activation), ("precision", self.precision)) if value
        }
        result = workload.lower().result
        bias = Tensor.dense(result.dtype, [result.shape[1]]) if self.bias else None
        workload = replace(workload, options={**workload.options, **options}, bias=bias)
        return workload, plan_lowered(workload.lower(), machine, self.overrides, tune)


def read_plan(path: Path) -> Plan:
    try:
        return Plan.from_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as UTF-8 JSON: {error}") from None


def write_files(files: dict[Path, str]) -> None:
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text.encode())
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}; choose a writable folder") from None


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))

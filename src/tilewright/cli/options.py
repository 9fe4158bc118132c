"""What the commands share: their options, and the files and JSON that those ask for."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from tilewright.api.plan import Plan
from tilewright.api.planning import plan_lowered
from tilewright.errors import InputError
from tilewright.frontends.eager.attention import ATTENTION
from tilewright.frontends.workload import Workload, parse_workload
from tilewright.hardware.catalog import read_toml
from tilewright.ops.tensor import Tensor
from tilewright.runtime.files import write_atomically
from tilewright.runtime.machines import find_machine

WorkloadText = Annotated[
    str,
    Argument(
        metavar="WORKLOAD",
        help="MxNxK for A (M, K) times B (N, K) transposed, conv:..., attention:..., or a model's file.",
    ),
]
MachineName = Annotated[
    str | None, Option("--machine", help="A name or a .toml file. The best device present by default.")
]
Dtype = Annotated[str | None, Option("--dtype", help="A model's own by default; else f32 on a CPU and bf16 elsewhere.")]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="NAME=8x128", help="The shape of a model's input. 1..64 is a range.")
]
Prepack = Annotated[bool, Option("--prepack", help="Lay the weights out before timing.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Request:
    """The options that say what to compute, and where."""

    machine: MachineName = None
    dtype: Dtype = None
    precision: Annotated[str | None, Option(help="tf32 on NVIDIA GPUs; LoFi to HiFi4 on Tenstorrent.")] = None
    bias: Annotated[bool, Option("--bias", help="Fuse a bias.")] = False
    activation: Annotated[str | None, Option(help="Fuse an activation, such as relu or gelu.")] = None

    def workload(self, text: str) -> Workload:
        workload = parse_workload(text, find_machine(self.machine), self.dtype)
        names = {"activation": self.activation, "precision": self.precision}
        options = {key: name.lower() for key, name in names.items() if name}
        if workload.call is ATTENTION and (options or self.bias):
            raise InputError("--bias, --activation and --precision do not apply to attention; leave them out")
        result = workload.lower().results[0]
        bias = Tensor.dense(result.dtype, [result.shape[1]]) if self.bias else None
        return replace(workload, options={**workload.options, **options}, bias=bias)

    def plan(self, text: str, overrides: dict[str, Any] | None = None, tune: bool = False) -> tuple[Workload, Plan]:
        workload = self.workload(text)
        return workload, plan_lowered(workload.lower(), find_machine(self.machine), overrides, tune)


@dataclass(frozen=True)
class Overrides:
    """The options that fix some of a plan's choices."""

    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Fix one of the plan's choices.")
    ] = None
    file: Annotated[Path | None, Option("--overrides", metavar="FILE.toml", help="Fix the choices in a file.")] = None

    def read(self) -> dict[str, Any]:
        return read_overrides(self.file, self.settings)


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so it is shown the fields of each parameter that is a dataclass."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            shown += inspect.signature(groups[name]).parameters.values()
        else:
            shown.append(parameter)

    @wraps(command)
    def gathered(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in group.__dataclass_fields__})
        command(**given)

    gathered.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in shown])  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in shown}
    return gathered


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


def read_plan(path: Path) -> Plan:
    try:
        return Plan.from_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, InputError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def write_files(files: Mapping[Path, str | bytes]) -> None:
    for path, text in files.items():
        content = text.encode() if isinstance(text, str) else text
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink() or (path.exists() and not path.is_file()):
                path.write_bytes(content)  # a rename would replace the link, pipe or device itself
            else:
                write_atomically(path, content)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}; choose a writable folder") from None


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))

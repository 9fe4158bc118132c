"""Machine files: the built-in ones by name, and users' own by path."""

import json
import os
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from tilewright.errors import InputError, unknown
from tilewright.hardware.ascend import Ascend
from tilewright.hardware.machine import AmdGpu, Cpu, Gpu, Machine
from tilewright.hardware.tensix import Tensix

AnyMachine: TypeAlias = Cpu | Gpu | AmdGpu | Tensix | Ascend
_FOLDER = Path(__file__).parent / "machines"


def machine_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as UTF-8 TOML: {error}") from None


def _read_machine(path: Path) -> Machine:
    try:
        machine: Machine = msgspec.convert(read_toml(path), AnyMachine)
    except msgspec.ValidationError as error:
        raise InputError(f"machine file {path}: {error}; `tilewright machines NAME` prints a model") from None
    return machine


@cache
def _built_in(name: str) -> Machine:
    if name not in machine_names():
        raise unknown("machine", name, ["cpu", "cuda", *machine_names(), "the path of a .toml file"])
    return _read_machine(_FOLDER / f"{name}.toml")


def load_machine(name: str | os.PathLike[str]) -> Machine:
    if isinstance(name, os.PathLike) or name.lower().endswith(".toml"):
        return _read_machine(Path(name))
    return _built_in(name.strip().lower())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list | tuple) else json.dumps(value)


def machine_file(machine: Machine) -> str:
    return "".join(f"{key} = {_toml(value)}\n" for key, value in msgspec.to_builtins(machine).items())

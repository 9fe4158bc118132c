"""Machine files: the built-in ones by name, and users' own by path."""

import json
import os
import tomllib
from functools import cache, lru_cache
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


def is_machine_file(name: object) -> bool:
    return isinstance(name, os.PathLike) or (isinstance(name, str) and name.lower().endswith(".toml"))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {error}") from None


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as TOML: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    return _parse(_read(path), path)


@lru_cache(16)
def _machine_in(text: str, path: Path) -> Machine:
    """Remembered by the text, so that an edited file is parsed again."""
    try:
        machine: Machine = msgspec.convert(_parse(text, path), AnyMachine)
    except msgspec.ValidationError as error:
        raise InputError(f"machine file {path}: {error}; `tilewright machines NAME` prints a model") from None
    return machine


@cache
def _built_in(name: str) -> Machine:
    if name not in machine_names():
        raise unknown("machine", name, ["cpu", "cuda", *machine_names(), "the path of a .toml file"])
    return load_machine(_FOLDER / f"{name}.toml")


def load_machine(name: str | os.PathLike[str]) -> Machine:
    if is_machine_file(name):
        return _machine_in(_read(Path(name)), Path(name))
    return _built_in(str(name).strip().lower())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list | tuple) else json.dumps(value)


def machine_file(machine: Machine) -> str:
    return "".join(f"{key} = {_toml(value)}\n" for key, value in msgspec.to_builtins(machine).items())

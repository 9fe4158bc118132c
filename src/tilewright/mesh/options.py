"""What the user may fix about a mapping."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from math import gcd
from typing import Any

from tilewright.backends.tensix.formats import FORMATS, Format, parse_fidelity
from tilewright.errors import InputError, unknown
from tilewright.mesh.operators import Dataflow

BUDA_POLICIES = ("nlp", "cnn", "ribbon")
RIVALS = ("window", *BUDA_POLICIES)
POLICIES = ("optimal", *RIVALS)
ALLOCATORS = ("balanced", "round_robin", "flip_flop", "greatest_capacity", "closest")
_OF_OPERATORS = ("grid", "position", "transpose", "epoch_break")
_OF_MATMULS = ("weight_format", "precision", "u_kt")  # the first two may also hold for the whole model
_OF_TENSORS = ("bank", "interleave")
_KEYS = ("policy", "dram", "microbatch", "target_cycles", *_OF_OPERATORS, *_OF_MATMULS, *_OF_TENSORS)
_WEIGHT_FORMATS = ("bf16", "bfp8_b", "bfp4_b")
_MOST_MICROBATCH, _MOST_CYCLES = 1024, 10**15


@dataclass
class Options:
    """The mappings go by the name of an operator or, for `bank` and `interleave`, of a tensor."""

    policy: str = POLICIES[0]
    dram: str = ALLOCATORS[0]
    microbatch: int = 1
    target_cycles: int | None = None
    grid: dict[str, tuple[int, int]] = field(default_factory=dict)
    position: dict[str, tuple[int, int]] = field(default_factory=dict)
    transpose: dict[str, bool] = field(default_factory=dict)
    epoch_break: dict[str, bool] = field(default_factory=dict)
    weight_format: dict[str, Format] = field(default_factory=dict)
    precision: dict[str, int] = field(default_factory=dict)  # in phases
    u_kt: dict[str, int] = field(default_factory=dict)
    bank: dict[str, int] = field(default_factory=dict)
    interleave: dict[str, bool] = field(default_factory=dict)

    def names(self, name: str) -> bool:
        return any(name in own for own in vars(self).values() if isinstance(own, dict))

    def pins(self, name: str) -> bool:
        return name in self.position or name in self.transpose


def find_name(kind: str, text: str, names: Collection[str]) -> str:
    """A whole name, or a part that only one name has."""
    matches = [text] if text in names else [name for name in names if text in name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{text!r} is part of {len(matches)} names, such as {some_of(matches)}; give more of one")
    raise InputError(f"no {kind} is named {text!r}; there are {some_of(get_close_matches(text, names) or names)}")


def some_of(names: Iterable[str]) -> str:
    return ", ".join(map(repr, list(names)[:5])) or "none"


def _flattened(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _parsed(key: str, value: Any, banks: int) -> Any:
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip().lower()
    if key in ("grid", "position"):
        if not (match := re.fullmatch(r"(\d{1,6})\s*[x×,]\s*(\d{1,6})", text)):
            raise InputError(f"{key}={value!r} must be rows and columns, such as {'2x4' if key == 'grid' else '0,4'}")
        return int(match[1]), int(match[2])
    if key == "weight_format":
        if text not in _WEIGHT_FORMATS:
            raise unknown(key, value, _WEIGHT_FORMATS)
        return FORMATS[text]
    if key == "precision":
        return parse_fidelity(text)
    bounds = {
        "u_kt": (1, _MOST_CYCLES),
        "microbatch": (1, _MOST_MICROBATCH),
        "target_cycles": (1, _MOST_CYCLES),
        "bank": (0, banks - 1),
    }
    if key in bounds:
        least, most = bounds[key]
        if not re.fullmatch(r"\d{1,18}", text) or not least <= int(text) <= most:
            raise InputError(f"{key}={value!r} must be a whole number from {least} to {most:,}")
        return int(text)
    names = {"policy": POLICIES, "dram": ALLOCATORS}.get(key, ("true", "false"))
    if text not in names:
        raise unknown(key, value, names)
    return {"true": True, "false": False}.get(text, text)


def _set_of_matmuls(settings: dict[str, Any], key: str, owner: str, value: Any, flow: Dataflow) -> None:
    """One that names its operator wins over one for the whole model."""
    matmuls = {op.name: op for op in flow.operators if op.kind == "matmul"}
    if not owner and key != "u_kt":
        settings |= {name: settings.get(name, value) for name in matmuls}
        return
    if not owner and len(matmuls) != 1:
        raise InputError(f"{key} belongs to one matmul; write NAME.{key}, with a name that explain shows")
    op = matmuls[find_name("matmul", owner, matmuls)]
    if key == "weight_format" and not any(read.is_weights for read in op.reads):
        raise InputError(f"{op.name} multiplies two activations, so it has no weights to give a format")
    if key == "u_kt" and op.depth % value:
        raise InputError(
            f"u_kt={value} must divide the {op.depth} tiles of K in {op.name}, as {gcd(value, op.depth)} does"
        )
    settings[op.name] = value


def parse_options(overrides: Mapping[str, Any], flow: Dataflow, banks: int) -> Options:
    """{"NAME.grid": "2x4"} and {"NAME": {"grid": (2, 4)}} are the same. A lone operator needs no name."""
    options = Options()
    for path, given in _flattened(overrides):
        owner, _, key = path.rpartition(".")
        if key not in _KEYS:
            raise unknown("mesh override", key, _KEYS)
        value = _parsed(key, given, banks)
        if key in _OF_MATMULS:
            _set_of_matmuls(getattr(options, key), key, owner, value, flow)
        elif key in (*_OF_OPERATORS, *_OF_TENSORS):
            kind, named = ("tensor", flow.tensors) if key in _OF_TENSORS else ("operator", flow.operators)
            if not owner and len(named) != 1:
                raise InputError(f"{key} belongs to one {kind}; write NAME.{key}, with a name that explain shows")
            getattr(options, key)[find_name(kind, owner, [each.name for each in named])] = value
        elif owner:
            raise InputError(f"{key} holds for the whole model; write it without {owner!r}")
        else:
            setattr(options, key, value)
    if options.target_cycles and options.policy == "cnn":
        raise InputError("policy 'cnn' has no target; leave target_cycles out, or use another policy")
    for name in options.bank:
        if options.interleave.get(name):
            raise InputError(f"{name} cannot be both in one bank and interleaved over all; leave one of the two out")
    return options

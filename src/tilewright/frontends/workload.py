"""Workload strings, such as 4096x4096x4096, as calls on operands that have no data yet."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from tilewright.dtypes import WIDE_FLOATS, DType, parse_dtype
from tilewright.errors import InputError, unknown
from tilewright.frontends.eager.attention import ATTENTION
from tilewright.frontends.eager.call import EagerCall
from tilewright.frontends.eager.conv2d import CONV2D
from tilewright.frontends.eager.lowering import Lowered
from tilewright.frontends.eager.matmul import MATMUL
from tilewright.hardware.machine import Machine
from tilewright.ops.coding import Format
from tilewright.ops.conv import CHANNELS_LAST
from tilewright.ops.quantized import checked_format, coded_tensor, coding_for
from tilewright.ops.tensor import Tensor

_SIZE, _BY = r"(\d{1,18})", r"\s*[x×]\s*"
_PRODUCT = re.compile(rf"(?:mmt_)?{_SIZE}{_BY}{_SIZE}{_BY}{_SIZE}(?:_([a-z0-9]+?)x(mxfp4|[a-z0-9]+?)x([a-z0-9]+))?")
_CONV_EXAMPLE = "conv:n=32,c=64,h=56,w=56,k=64,r=3,s=3,stride=1,padding=1"
_ATTENTION_EXAMPLE = "attention:b=4,h=32,hk=8,q=4096,k=4096,d=128,causal=1"
_ATTENTION_SIZES, _ATTENTION_OPTIONS = ("b", "h", "q", "k", "d"), ("hk", "causal", "window")
CONV_SIZES, CONV_OPTIONS = ("n", "c", "h", "w", "k", "r", "s"), ("stride", "padding", "dilation", "groups")


@dataclass(frozen=True)
class Workload:
    """`call(*operands, bias=bias, **options)`."""

    name: str
    call: EagerCall
    operands: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    bias: Tensor | None = None

    def lower(self) -> Lowered:
        return self.call.lower(*self.operands, **({"bias": self.bias} if self.bias else {}), **self.options)


def product_parts(text: str) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """The M, N and K of a product, and the names of its three types if it gives them."""
    if not (match := _PRODUCT.fullmatch(text.strip().lower())):
        return None
    return tuple(map(int, match.groups()[:3])), match.groups()[3:] if match[4] else ()


def parse_workload(text: str, machine: Machine, dtype: object = None) -> Workload:
    """Types in the text win over `dtype`, and the machine's usual type stands in for both."""
    usual = DType.f32 if machine.kind == "cpu" else DType.bf16
    element = usual if dtype is None else parse_dtype(dtype)
    name = text.strip().lower()
    if name.startswith("conv:"):
        return _convolution(name, element)
    if name.startswith("attention:"):
        return _attention(name, element)
    if not (parts := product_parts(name)):
        raise InputError(
            f"workload {text!r} is not understood; write MxNxK, such as 4096x4096x4096 or 64x64x64_f16xf16xf32, "
            f"or {_CONV_EXAMPLE}, or {_ATTENTION_EXAMPLE}"
        )
    (m, n, k), types = parts
    a, out = map(parse_dtype, types[::2]) if types else (element, None)
    if types and a in WIDE_FLOATS and types[1] in get_args(Format):
        b = coded_tensor(coding_for(checked_format(types[1]), k), n, k, a).permuted(1, 0)
    else:
        b = Tensor.dense(parse_dtype(types[1]) if types else element, (k, n), order=(1, 0))
    return Workload(name, MATMUL, (Tensor.dense(a, (m, k)), b), {"out_dtype": out} if out else {})


def _entries(name: str, kind: str, sizes: Sequence[str], options: Sequence[str], example: str) -> dict[str, str]:
    """What follows the colon, by key."""
    given: dict[str, str] = {}
    for entry in name.partition(":")[2].rstrip(", ").split(","):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key not in (*sizes, *options):
            raise unknown(f"{kind} key", key, (*sizes, *options))
        if key in given:
            raise InputError(f"workload {name!r} gives {key} twice; keep one")
        given[key] = value
    if missing := [key for key in sizes if key not in given]:
        raise InputError(f"workload {name!r} lacks {', '.join(missing)}; write it like {example}")
    return given


def _attention(name: str, dtype: DType) -> Workload:
    """The heads of a token lie together. `window` is how many keys before its own a query sees."""
    given = _entries(name, "attention", _ATTENTION_SIZES, _ATTENTION_OPTIONS, _ATTENTION_EXAMPLE)
    for key, value in given.items():
        if not re.fullmatch("[01]" if key == "causal" else _SIZE, value):
            rule = "0 or 1" if key == "causal" else "a whole number"
            raise InputError(f"{key}={value!r} must be {rule}, as in {_ATTENTION_EXAMPLE}")
    b, h, q, k, d, shared = (int(given.get(key, given["h"])) for key in (*_ATTENTION_SIZES, "hk"))
    queries, keys = (Tensor.dense(dtype, shape, (0, 2, 1, 3)) for shape in ((b, h, q, d), (b, shared, k, d)))
    options: dict[str, Any] = {"causal": True} if given.get("causal") == "1" else {}
    if "window" in given:
        options["window"] = int(given["window"]), None
    return Workload(name, ATTENTION, (queries, keys, keys), options)


def _convolution(name: str, dtype: DType) -> Workload:
    """Images and filters are channels-last. An option may be a pair, as in stride=2x1."""
    given: dict[str, Any] = {}
    for key, value in _entries(name, "convolution", CONV_SIZES, CONV_OPTIONS, _CONV_EXAMPLE).items():
        if re.fullmatch(_SIZE, value):
            given[key] = int(value)
        elif key in CONV_OPTIONS[:3] and re.fullmatch(rf"{_SIZE}({_BY}{_SIZE})+", value):
            given[key] = tuple(map(int, re.split(_BY, value)))
        elif key == "padding":
            given[key] = value
        else:
            raise InputError(f"{key}={value!r} must be a whole number, as in {_CONV_EXAMPLE}")
    n, c, h, w, k, r, s = map(given.pop, CONV_SIZES)
    shapes = (n, c, h, w), (k, c // (given.get("groups") or 1), r, s)
    images, filters = (Tensor.dense(dtype, shape, CHANNELS_LAST) for shape in shapes)
    return Workload(name, CONV2D, (images, filters), given)

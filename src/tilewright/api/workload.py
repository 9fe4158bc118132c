"""Workload strings, such as 4096x4096x4096, as calls on operands that have no data yet."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.api.call import Operation
from tilewright.api.lowering import Lowered
from tilewright.api.matmul import MATMUL, matmul
from tilewright.dtypes import DType, parse_dtype
from tilewright.errors import InputError
from tilewright.hardware.machine import Machine
from tilewright.tiling.tensor import Tensor

OPERATIONS: dict[Callable[..., Any], Operation] = {matmul: MATMUL}

_SIZE, _BY = r"(\d{1,18})", r"\s*[x×]\s*"
_PRODUCT = re.compile(rf"(?:mmt_)?{_SIZE}{_BY}{_SIZE}{_BY}{_SIZE}(?:_([a-z0-9]+?)x([a-z0-9]+?)x([a-z0-9]+))?")


@dataclass(frozen=True)
class Workload:
    """`function(*operands, bias=bias, **options)`."""

    name: str
    function: Callable[..., Any]
    operands: tuple[Tensor, Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    bias: Tensor | None = None

    def lower(self) -> Lowered:
        return OPERATIONS[self.function].lower(*self.operands, bias=self.bias, **self.options)


def parse_workload(text: str, machine: Machine, dtype: object = None) -> Workload:
    """Types in the text win over `dtype`, and the machine's usual type stands in for both."""
    usual = DType.f32 if machine.kind == "cpu" else DType.bf16
    element = usual if dtype is None else parse_dtype(dtype)
    name = text.strip().lower()
    match = _PRODUCT.fullmatch(name)
    if not match:
        raise InputError(
            f"workload {text!r} is not understood; write MxNxK, such as 4096x4096x4096 or 64x64x64_f16xf16xf32"
        )
    m, n, k = map(int, match.groups()[:3])
    a, b, out = map(parse_dtype, match.groups()[3:]) if match[4] else (element, element, None)
    operands = Tensor.dense(a, (m, k)), Tensor.dense(b, (k, n), order=(1, 0))
    return Workload(name, matmul, operands, {"out_dtype": out} if out else {})

"""Element types, and the many names that they go by."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

import numpy as np

from tilewright.errors import unknown


class DType(StrEnum):
    bf16 = "bf16"
    f16 = "f16"
    f32 = "f32"
    f64 = "f64"
    e4m3 = "e4m3"
    i8 = "i8"
    u8 = "u8"
    i32 = "i32"
    i64 = "i64"
    bool = "bool"

    @property
    def itemsize(self) -> int:
        return _FACTS[self][0]

    @property
    def long_name(self) -> str:
        """The name in NumPy, PyTorch and CuPy."""
        return _FACTS[self][1]

    @property
    def numpy(self) -> np.dtype[Any]:
        if self in (DType.bf16, DType.e4m3):
            import ml_dtypes  # some releases take over a second to import

            narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.long_name))
            return narrow
        return np.dtype(self.long_name)


_FACTS: dict[DType, tuple[int, str, *tuple[str, ...]]] = {
    DType.bf16: (2, "bfloat16"),
    DType.f16: (2, "float16", "fp16", "half"),
    DType.f32: (4, "float32", "fp32", "float", "single"),
    DType.f64: (8, "float64", "fp64", "double"),
    DType.e4m3: (1, "float8_e4m3fn", "fp8"),
    DType.i8: (1, "int8"),
    DType.u8: (1, "uint8"),
    DType.i32: (4, "int32"),
    DType.i64: (8, "int64"),
    DType.bool: (1, "bool"),
}
_BY_NAME = {name: dtype for dtype, facts in _FACTS.items() for name in (dtype.value, *facts[1:])}

# The gap between 1 and the next number.
EPSILON = {DType.bf16: 2.0**-7, DType.f16: 2.0**-10, DType.f32: 2.0**-23, DType.f64: 2.0**-52}
WIDE_FLOATS = tuple(EPSILON)  # e4m3 is only for operands of a matmul, and for what makes those
FLOATS = *WIDE_FLOATS, DType.e4m3
BYTES = DType.i8, DType.u8


def parse_dtype(value: object, argument: str = "dtype") -> DType:
    """The type that a name, or a NumPy or PyTorch dtype, stands for."""
    name = getattr(value, "__name__", None) or str(value)
    try:
        return _BY_NAME[name.strip().lower().removeprefix("torch.")]
    except KeyError:
        raise unknown(argument, name, [dtype.value for dtype in WIDE_FLOATS]) from None


def promote(first: DType, second: DType) -> DType:
    """The narrowest float type that holds both. Bytes of either signedness are multiplied as they are."""
    if first == second or (first in BYTES and second in BYTES):
        return first
    return DType.f64 if DType.f64 in (first, second) else DType.f32


def accumulator(dtype: DType) -> DType:
    """The type in which products of `dtype` are summed."""
    return promote(dtype, DType.f32) if dtype in FLOATS else DType.i32

"""Random operands for timing and checking."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError
from tilewright.hardware import system
from tilewright.ops.coding import PANEL
from tilewright.ops.op import Op
from tilewright.ops.quantized import packed_in_turn, quantized
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import aligned_bytes

POISON = 0xFF  # fills an output before a run: a NaN in every float type
_POOL = 1_000_003  # a prime, so that no two rows of a matrix repeat each other


@cache
def _pool(dtype: DType, seed: int) -> NDArray[Any]:
    values = np.random.default_rng(seed).standard_normal(_POOL)
    return (values if dtype in FLOATS else 8 * values).astype(dtype.numpy)


def check_has_work(problem: Op) -> None:
    if not all(tensor.size for tensor in problem.tensors):
        raise InputError(f"{problem} is empty, so there is nothing to time; every size must be at least 1")


def check_fits_in_memory(problem: Op) -> None:
    needed = sum(len(tensor.span) for tensor in problem.tensors)
    if needed > system.memory_bytes() // 2:
        raise InputError(f"{problem} takes {needed:,} bytes, over half of the memory here; explain can still plan it")


def normal_memory(tensor: Tensor, seed: int) -> NDArray[np.uint8]:
    """The bytes of the tensor's span, holding normal values. Power draw, and so speed, depends on the values."""
    memory = aligned_bytes(len(tensor.span))
    if tensor.size and (coding := tensor.coding):  # one panel repeats, as quantising is slow
        panel = normal_memory(Tensor.dense(DType.f32, [PANEL * tensor.shape[-1]]), seed).view("f4").reshape(-1, PANEL)
        codes = packed_in_turn([replace(quantized(panel, coding.format, coding.group), coding=coding)])
        memory.reshape(-1, codes.size)[...] = codes
        return memory
    values, pool = memory.view(tensor.dtype.numpy), _pool(tensor.dtype, seed)
    for start in range(0, values.size, _POOL):
        values[start : start + _POOL] = pool[: values.size - start]
    return memory

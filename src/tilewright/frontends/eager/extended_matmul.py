"""matmul's scales and offsets. A scale for a whole tensor, row or column is only a part of the epilogue."""

from collections.abc import Sequence
from itertools import compress
from math import prod
from numbers import Real
from typing import Any

from tilewright.dtypes import BYTES, FLOATS, DType
from tilewright.errors import InputError
from tilewright.frontends.eager.call import EagerCall
from tilewright.frontends.eager.lowering import Lowered, addend, result_tensor
from tilewright.frontends.eager.matmul import (
    B_SLOT,
    MATMUL,
    common_batch,
    lower_matmul,
    multiplier_of,
    scalars_of,
    with_two_batch_axes,
)
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.contraction import Epilogue
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Axis, Tensor, ceil_div

ARRAYS = *MATMUL.arrays, "a_scale", "b_scale", "offsets"


def with_numbers_as_alpha(arrays: Sequence[Any], alpha: object) -> tuple[tuple[Any, ...], tuple[float, ...], bool]:
    """The call's arrays and its scalars, and whether it has scales. One that is a plain number joins alpha."""
    are_scales = [name.endswith("_scale") and x is not None for name, x in zip(ARRAYS, arrays, strict=True)]
    are_numbers = [is_scale and isinstance(x, Real) for x, is_scale in zip(arrays, are_scales, strict=True)]
    factors = [*scalars_of(alpha), *(prod(scalars_of(number)) for number in compress(arrays, are_numbers))]
    rest = tuple(None if is_number else x for x, is_number in zip(arrays, are_numbers, strict=True))
    return rest, (float(prod(factors)),) if factors else (), any(are_scales)


def _check_offsets(a: Tensor, b: Tensor, offsets: Tensor) -> None:
    if len(a.shape) != 2 or len(b.shape) != 3 or not b.shape[0]:
        shapes = f"a has shape {a.shape} and b {b.shape}"
        raise InputError(f"{shapes}; with offsets they must be (M, K) and (experts, K, N), with at least one expert")
    if offsets.dtype not in (DType.i32, DType.i64) or offsets.shape != b.shape[:1]:
        raise InputError(
            f"offsets is {offsets.dtype} of shape {offsets.shape}, but must be int32 or int64, "
            f"with the end of the rows of each of the {b.shape[0]} experts"
        )


def _scale(name: str, scale: Tensor, operand: Tensor, batch: tuple[int, ...]) -> Tensor:
    """As (*batch, rows, blocks of depth), where b's rows are its columns. An axis that is shared has one element."""
    is_b = name == "b_scale"
    if operand.dtype.itemsize > 1 or operand.coding:
        kind = "has scales of its own" if operand.coding else f"is {operand.dtype}"
        raise InputError(f"{name} is for fp8 or int8 operands, but {name[0]} {kind}; leave it out, or use alpha")
    if scale.dtype not in FLOATS or scale.dtype is DType.f64:
        raise InputError(f"{name} is {scale.dtype}; convert it to f32")
    (rows, k), axes = operand.shape[-2:][:: -1 if is_b else 1], scale.axes
    *own, down, across = [*axes, (1, 0), (1, 0)][:2] if len(axes) < 2 else axes
    down, across = (across, down) if is_b and len(axes) > 1 else (down, across)
    blocks, heights = ceil_div(k, SCALE_BLOCK), (1, rows, ceil_div(rows, SCALE_BLOCK) if is_b else rows)
    stretched = scale.with_axes([*own, down, across]).broadcast((*batch, down[0], across[0]))
    if stretched is None or down[0] not in heights or across[0] not in (1, blocks):
        shapes = [(1, rows), (blocks, rows), (blocks, heights[2])] if is_b else [(rows, 1), (rows, blocks)]
        raise InputError(
            f"{name} has shape {scale.shape}; for {name[0]} of shape {operand.shape} it must be one value, "
            f"or {' or '.join(map(str, shapes))}, where a block is {SCALE_BLOCK} long"
        )
    return stretched


def lower_extended(
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    offsets: Tensor | None = None,
    activation: str | None = None,
    out_dtype: Any = None,
    precision: str | None = None,
    scaled: bool = False,
    has_scales: bool = False,
) -> Lowered:
    if has_scales and a.dtype in BYTES and out is None and out_dtype is None:
        out_dtype = DType.f32
    if not (a_scale or b_scale or offsets):
        return lower_matmul(a, b, out, bias, residual, activation, out_dtype, precision, scaled)
    if offsets:
        _check_offsets(a, b, offsets)
    if min(len(a.shape), len(b.shape)) < 2:
        raise InputError(f"a has shape {a.shape} and b {b.shape}; with scales, each needs at least two axes")
    if b.coding and not offsets and len(b.shape) > 2:
        raise InputError(f"b holds the quantised weights of {b.shape[0]} experts; pass offsets")
    b = multiplier_of(a, b)
    batch, (m, k), n = common_batch(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    given = [("a_scale", a_scale, a), ("b_scale", b_scale, b)]
    scales = {name: _scale(name, scale, operand, batch) for name, scale, operand in given if scale}
    result = result_tensor(a, b, out, out_dtype, (m, n) if offsets else (*batch, m, n))

    shape, b_rows = (*batch, m, n), b.with_axes([*b.axes[:-2], *b.axes[:-3:-1]])
    addends = [addend(name, side, shape) for name, side in (("bias", bias), ("residual", residual)) if side]
    tensors = [addend("a", a, (*batch, m, k)), addend("b", b_rows, (*batch, n, k)), addend("out", result, shape)]
    in_blocks = any(scale.shape[-1] > 1 for scale in scales.values())
    in_blocks |= "b_scale" in scales and scales["b_scale"].shape[-2] not in (1, n)
    if in_blocks and b.panel:
        raise InputError("scales for blocks need b as an array; or give prepack the scales, and pass a as floats")
    factors = []
    for name, scale in scales.items():
        if in_blocks:
            rows = m if name == "a_scale" else n if scale.shape[-2] == 1 else scale.shape[-2]
            factors.append(addend(name, scale, (*batch, rows, ceil_div(k, SCALE_BLOCK))))
        else:
            along = scale if name == "a_scale" else scale.with_axes([*scale.axes[:-2], *scale.axes[:-3:-1]])
            factors.append(addend(name, along, shape))
    tensors += [*addends, *factors]
    repeats: tuple[Axis, ...] = ()
    if offsets:
        tensors = [tensor.with_axes([(1, 0), *tensor.axes]) for tensor in tensors]
    else:
        along_n = (B_SLOT, len(tensors) - 1) if in_blocks and b_scale else (B_SLOT,)
        repeats, tensors = with_two_batch_axes(tensors, along_n)
    a, b, out, *sides = tensors
    blocks = {name: sides.pop() for name in reversed(scales) if in_blocks}
    epilogue = Epilogue.standard(tuple(sides), activation, scaled, factors=0 if in_blocks else len(factors))
    matmul = Matmul(a, b, out, epilogue, precision)
    op = ExtendedMatmul(matmul, **blocks, offsets=offsets) if blocks or offsets else matmul
    return Lowered(op, (result,), repeats)


EXTENDED_MATMUL = EagerCall("matmul", ARRAYS, lower_extended)

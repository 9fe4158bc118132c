"""From matmul's arguments, by NumPy's rules, to the op."""

import sys
from collections.abc import Sequence
from itertools import zip_longest
from math import gcd
from numbers import Real

from msgspec.structs import replace

from tilewright.dtypes import FLOATS
from tilewright.errors import InputError
from tilewright.frontends.eager.call import EagerCall
from tilewright.frontends.eager.lowering import Lowered, addend, result_tensor
from tilewright.ops.contraction import OUT_SLOT, Epilogue
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Axis, Tensor, merge_axes

B_SLOT = 1  # among a matmul's tensors


def scalars_of(alpha: object) -> tuple[float, ...]:
    """What a kernel takes at run time: nothing, if it need not scale."""
    if not isinstance(alpha, (float, Real)):  # PyTorch 2.8 cannot trace a union of types
        raise InputError(f"alpha={alpha!r} must be a real number, such as 1.0")
    try:
        return () if alpha == 1 else (float(alpha),)
    except OverflowError:
        raise InputError(f"alpha is over {sys.float_info.max:.1e}, the largest float; use a smaller one") from None


def common_batch(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise InputError(f"the batch axes {a} of a and {b} of b must be equal or 1")
    return tuple(right if left == 1 else left for left, right in reversed(pairs))


def multiplier_of(a: Tensor, b: Tensor) -> Tensor:
    """b, checked. Quantised weights take the type of what they multiply."""
    depth, (b_depth, columns) = a.shape[-1], (*b.shape[-2:], 1)[:2]
    if depth != b_depth:
        fix = "pass b.T" if depth == columns else f"b needs {depth} rows"
        raise InputError(
            f"a of shape {a.shape} has {depth} columns, but b of shape {b.shape} has {b_depth} rows; {fix}"
        )
    return replace(b, dtype=a.dtype) if b.coding and a.dtype in FLOATS else b


def lower_matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    precision: str | None = None,
    scaled: bool = False,
) -> Lowered:
    if not (a.shape and b.shape):
        raise InputError(f"a has shape {a.shape} and b {b.shape}; each needs at least one axis")
    if b.coding and len(b.shape) > 2:
        raise InputError(f"b holds the quantised weights of {b.shape[0]} experts; pass offsets")
    b = multiplier_of(a, b)
    # A vector is a matrix of one row or column, which the result then lacks.
    *a_batch, rows, depth = a.axes if len(a.shape) > 1 else [(1, a.shape[0]), *a.axes]
    *b_batch, b_depth, columns = b.axes if len(b.shape) > 1 else [*b.axes, (1, b.shape[0])]
    batch = common_batch(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    result = result_tensor(a, b, out, out_dtype, shape)

    def as_matrices(tensor: Tensor) -> Tensor:
        axes = tensor.axes
        if len(b.shape) == 1:
            axes.append((1, 0))
        if len(a.shape) == 1:
            axes.insert(-1, (1, 0))
        return tensor.with_axes(axes)

    addends = [addend(name, side, shape) for name, side in (("bias", bias), ("residual", residual)) if side]
    tensors = [
        addend("a", a.with_axes([*a_batch, rows, depth]), (*batch, rows[0], depth[0])),
        addend("b", b.with_axes([*b_batch, columns, b_depth]), (*batch, columns[0], depth[0])),
        *map(as_matrices, [result, *addends]),
    ]
    repeats, (a, b, out, *addends) = with_two_batch_axes(tensors)
    return Lowered(
        Matmul(a, b, out, Epilogue.standard(tuple(addends), activation, scaled), precision), (result,), repeats
    )


def with_two_batch_axes(
    tensors: list[Tensor], along_n: Sequence[int] = (B_SLOT,)
) -> tuple[tuple[Axis, ...], list[Tensor]]:
    """Merges batch axes with each other, and with m where `b` is shared. Returns those left over too.

    The rows of the slots `along_n` are the product's columns.
    """
    *batch, m, _ = tensors[OUT_SLOT].shape
    axes = merge_axes(batch, [tensor.strides[:-2] for tensor in tensors])
    row_strides = tuple(0 if slot in along_n else tensor.strides[-2] for slot, tensor in enumerate(tensors))
    rows: Axis = m, row_strides
    if axes:
        count, batch_strides = axes[-1]
        joined = merge_axes([count, m], list(zip(batch_strides, row_strides, strict=True)))
        if not any(batch_strides[slot] for slot in along_n) and len(joined) == 1:
            axes, rows = axes[:-1], joined[0]
    unit: Axis = 1, (0,) * len(tensors)
    *repeats, outer, inner = [unit] * (2 - len(axes)) + axes

    def reshaped(slot: int, tensor: Tensor) -> Tensor:
        kept = [(extent, strides[slot]) for extent, strides in (outer, inner, rows)]
        if slot in along_n:
            kept[-1] = tensor.axes[-2]
        alignment = gcd(tensor.alignment, *(strides[slot] * tensor.dtype.itemsize for _, strides in repeats))
        return replace(tensor.with_axes([*kept, tensor.axes[-1]]), alignment=alignment)

    return tuple(repeats), [reshaped(slot, tensor) for slot, tensor in enumerate(tensors)]


MATMUL = EagerCall("matmul", ("a", "b", "out", "bias", "residual"), lower_matmul)

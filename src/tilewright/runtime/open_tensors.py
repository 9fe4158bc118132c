"""A caller's array as a tensor of open sizes."""

from collections.abc import Sequence

from tilewright.ops.tensor import Tensor
from tilewright.sizes import Trace


def open_tensor(trace: Trace, given: Tensor, shape: Sequence[int], first_stride: int) -> Tensor:
    """The call's numbers hold the strides, from `first_stride` on. Dense ones become products of the extents."""
    if not all(shape):
        return Tensor.dense(given.dtype, shape)
    strides, run = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(given.strides[axis])):
        if shape[axis] > 1:
            position = first_stride + axis
            strides[axis] = run if trace.number(position) == run else trace.symbol(position)
            run = abs(strides[axis]) * shape[axis] or run
    return Tensor(given.dtype, tuple(shape), tuple(strides), given.alignment)

"""A caller's array as a tensor of open sizes."""

from collections.abc import Sequence

from tilewright.ops.tensor import Tensor
from tilewright.sizes import Trace, is_open


def open_tensor(
    trace: Trace, given: Tensor, shape: Sequence[int], first_stride: int, expected: Sequence[int | None] = ()
) -> Tensor:
    """The call's numbers hold the strides, from `first_stride` on. Dense ones become products of the extents.

    Any other is the one `expected` if it can be. Else it is open, or with a fixed shape, fixed too.
    """
    if not all(shape):
        return Tensor.dense(given.dtype, shape)
    strides, run = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(given.strides[axis])):
        if shape[axis] > 1:
            position = first_stride + axis
            guesses = (each for each in (run, *expected[axis : axis + 1]) if each is not None)
            if (stride := next((each for each in guesses if trace.number(position) == each), None)) is None:
                stride = trace.symbol(position) if is_open(shape) else trace.constant(position)
            strides[axis] = stride
            run = abs(strides[axis]) * shape[axis] or run
    return Tensor(given.dtype, tuple(shape), tuple(strides), given.alignment)

"""What calls share in turning their arguments into an op."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul

from tilewright.dtypes import BYTES, FLOATS, DType, parse_dtype, promote
from tilewright.errors import InputError
from tilewright.ops.op import Op
from tilewright.ops.tensor import Axis, Tensor


@dataclass(frozen=True)
class Lowered:
    """`results` are the outputs as the user sees them.

    Batch axes that the problem has no room for are `repeats`.
    """

    problem: Op
    results: tuple[Tensor, ...]
    repeats: tuple[Axis, ...] = ()

    def offsets(self) -> list[list[int]]:
        """For each run of the kernel, the bytes to add to each tensor's address."""
        if self.repeats and not any(result.size for result in self.results):
            return []
        sizes = [tensor.dtype.itemsize for tensor in self.problem.tensors]
        offsets = [[0] * len(sizes)]
        for extent, strides in self.repeats:
            steps = list(map(mul, strides, sizes))
            offsets = [
                [start + index * step for start, step in zip(starts, steps, strict=True)]
                for starts in offsets
                for index in range(extent)
            ]
        return offsets


def result_tensor(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    out_dtype: object,
    shape: tuple[int, ...],
    order: Sequence[int] = (),
) -> Tensor:
    """`out`, checked, or else a new tensor whose axes lie in `order`."""
    if a.dtype != b.dtype and not any(a.dtype in kind and b.dtype in kind for kind in (FLOATS, BYTES)):
        raise InputError(f"operands of {a.dtype} and {b.dtype} do not mix; convert both to a float type")
    dtype = None if out_dtype is None else parse_dtype(out_dtype, "out_dtype")
    if DType.e4m3 in (dtype, out and out.dtype):
        raise InputError("a result cannot be fp8; ask for bf16, f16 or f32, and convert that")
    if out is None:
        natural = promote(a.dtype, b.dtype) if a.dtype in FLOATS else DType.i32
        natural = DType.f32 if natural is DType.e4m3 else natural
        return Tensor.dense(dtype or natural, shape, order)
    if out.shape != shape:
        raise InputError(f"out has shape {out.shape}, but the result has shape {shape}")
    if dtype not in (None, out.dtype):
        raise InputError(f"out is {out.dtype} but out_dtype is {dtype}; leave out_dtype out")
    return writable("out", out)


def writable(name: str, tensor: Tensor) -> Tensor:
    if _overlaps_itself(tensor):
        raise InputError(f"{name} has strides {tensor.strides}, so its elements may share memory; pass a dense array")
    return tensor


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, extent in sorted((abs(stride), extent) for extent, stride in tensor.axes if extent > 1):
        if stride <= reach:
            return tensor.size > 0
        reach += (extent - 1) * stride
    return False


def addend(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    stretched = tensor.broadcast(shape)
    if stretched is None:
        raise InputError(f"{name} has shape {tensor.shape}, which does not broadcast to the result's {shape}")
    return stretched

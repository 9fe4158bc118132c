"""Which way each operand reaches a kernel that reads 16 bytes at a time: in place, or through a copy."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from tilewright.backends.cuda.copy import Copy
from tilewright.backends.cuda.launch import Launch
from tilewright.backends.cuda.params import WORKSPACE, Address
from tilewright.dtypes import DType
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, round_up

LINE_BYTES = 128  # copies start each row on a line of L2
ROWS, DEPTH = 2, 3


@dataclass(frozen=True)
class GemmOperand:
    """An operand as the kernel sees it: (outer, inner, rows, depth), dense along one of the last two."""

    tensor: Tensor
    address: Address
    k_major: bool = True
    copy: Copy | None = None
    original: Address | None = None

    @staticmethod
    def copied(copy: Copy, original: Address, seen_as: Tensor, k_major: bool = True) -> GemmOperand:
        return GemmOperand(seen_as, Address(WORKSPACE), k_major, copy, original)

    def after(self, other: GemmOperand) -> GemmOperand:
        """This operand with its copy, if it has one, behind the other's in the workspace."""
        return dataclasses.replace(self, address=Address(WORKSPACE, other.workspace_end)) if self.copy else self

    def launches(self, dependent: bool) -> list[Launch]:
        return [self.copy.launch(self.original, self.address, dependent)] if self.copy and self.original else []

    @property
    def workspace_end(self) -> int:
        return round_up(self.address.offset + self.copy.nbytes, LINE_BYTES) if self.copy else 0


def why_unaddressable(tensor: Tensor, axis: int, distinct_from: int = ROWS) -> str | None:
    """Why the tensor cannot be read in 16-byte pieces along `axis`, if it cannot. Only batch axes may broadcast."""
    if not tensor.is_contiguous_along(axis):
        return "it is dense along neither axis"
    if (alignment := tensor.row_alignment(axis)) < MAX_ALIGNMENT:
        return f"its rows are aligned to {alignment} bytes, not {MAX_ALIGNMENT}"
    if any(stride < 0 for extent, stride in tensor.axes if extent > 1):
        return "it has a negative stride"
    if any(stride == 0 for extent, stride in tensor.axes[distinct_from:] if extent > 1):
        return "it is broadcast"
    return None if tensor.size else "it is empty"


def aligned_copy(name: str, reason: str, tensor: Tensor, dtype: DType, k_major: bool) -> Copy:
    """Broadcast batch axes stay broadcast. An empty depth becomes one zero."""
    batch = [extent if stride else 1 for extent, stride in tensor.axes[:ROWS]]
    shape = (*batch, tensor.shape[ROWS], max(tensor.shape[DEPTH], 1))
    inner, outer = (DEPTH, ROWS) if k_major else (ROWS, DEPTH)
    is_long = shape[inner] * dtype.itemsize >= 4 * LINE_BYTES
    dense = Tensor.dense(
        dtype, shape, (0, 1, outer, inner), (LINE_BYTES if is_long else MAX_ALIGNMENT) // dtype.itemsize
    )
    target = dense.broadcast((*tensor.shape[:ROWS], *shape[ROWS:]))
    assert target is not None
    return Copy(name, reason, tensor, replace(target, strides=(*target.strides[:ROWS], *dense.strides[ROWS:])), inner)


def matrix_operand(name: str, address: Address, tensor: Tensor, dtype: DType, needs_k_major: bool) -> GemmOperand:
    rows_only = tensor.is_contiguous_along(ROWS) and not tensor.is_contiguous_along(DEPTH)
    k_major = needs_k_major or not rows_only
    reason = why_unaddressable(tensor, DEPTH if k_major else ROWS)
    if rows_only and k_major:
        reason = "this kernel needs it dense along k"
    if tensor.dtype != dtype:
        reason = f"it is promoted to {dtype}"
    if reason is None:
        return GemmOperand(tensor, address, k_major)
    copy = aligned_copy(name, reason, tensor, dtype, k_major)
    return GemmOperand.copied(copy, address, copy.target, k_major)

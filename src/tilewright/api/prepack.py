"""Weights laid out once, ahead of the calls that use them."""

from numbers import Integral
from typing import Any

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.eager.packed import Packed, Packing, for_each_expert, host_matrices, packed_codes
from tilewright.ops.quantized import adopted
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import library_of
from tilewright.runtime.machines import MachineName, backend_of, check_runs_on, find_machine

_LINE_BYTES = 64  # a vector load that straddles two cache lines costs twice


def prepack(
    w: Any,
    *,
    groups: int = 1,
    machine: MachineName = None,
    scales: Any = None,
    zeros: Any = None,
    bits: int = 8,
    group: int | None = None,
) -> Packed:
    """Copies constant weights into the layout that the kernels read fastest.

    `w` is a (K, N) matrix, as `matmul` takes for `b`, or the filters of `conv2d` with their `groups`.
    The result stands in for `w` in those calls, and does not see later changes to it.

    With `scales`, the matrix was quantised elsewhere to 8 or 4 `bits`, and means (w − zeros) · scales. Those have a
    row for each `group` steps of K. Give `group` if the last one is short. All three may have an axis of experts in
    front.
    """
    if scales is not None:
        values, named = host_matrices("w", w), {"scales": scales, "zeros": 0 if zeros is None else zeros}
        parts = zip(values, *(for_each_expert(*each, len(values)) for each in named.items()), strict=True)
        return packed_codes(w, [adopted(own, factors, centres, bits, group) for own, factors, centres in parts])
    if zeros is not None or bits != 8 or group is not None:
        raise InputError("zeros, bits and group describe quantised values; give their scales too, or call quantize")
    library = library_of(type(w))
    w, address, signature = library.inspect(w)
    weights, device = library.describe(signature, "w")
    rank = len(weights.shape)
    if rank not in (2, 4):
        raise InputError(f"w has shape {weights.shape}; prepack takes a (K, N) matrix or (K, C, R, S) filters")
    if not isinstance(groups, Integral) or groups < 1 or (weights.shape[0] if rank == 4 else 1) % groups:
        raise InputError(f"groups={groups!r} must divide the filters of w, of shape {weights.shape}; 1 would work")
    target = find_machine(machine, device)
    check_runs_on(target, device)
    order = (1, 0) if rank == 2 else (0, 1, 2, 3)  # back ends see a matrix as (n, k)
    packed, nbytes, copy = backend_of(target).prepack(weights.permuted(*order), int(groups), target, device.number)
    storage = library.allocator(Tensor.dense(DType.u8, [nbytes + _LINE_BYTES]), device)()
    start = library.address(storage)
    offset = -start % _LINE_BYTES
    copy((address, start + offset), (), library.stream_getter(device)())
    return Packed(Packing(packed.permuted(*order), device), storage, offset)

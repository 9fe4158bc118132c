"""Buckets of sizes. All the sizes in one share the choices that are best for a typical member."""

from msgspec.structs import replace

from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op, outputs_of
from tilewright.ops.tensor import Tensor
from tilewright.sizes import is_open

_FEW_ROWS = 4
_BATCHES = (2, 4, 16, 64)  # where each bucket starts
_ELEMENTS = tuple(1 << bits for bits in range(10, 21, 2))


def _power_of_two(extent: int) -> int:
    return 1 << (extent - 1).bit_length() if is_open(extent) else extent


def _rows(extent: int) -> int:
    """Midway between two powers of two, which the usual heights of tiles divide."""
    if not is_open(extent):
        return extent
    return _FEW_ROWS if extent <= _FEW_ROWS else _power_of_two(extent) // 4 * 3


def _batch(extent: int) -> int:
    """The least of its bucket, so that no choice counts on more matrices than there are."""
    return max((start for start in _BATCHES if start <= extent), default=1) if is_open(extent) else extent


def typical_of(op: Op, given: Op) -> Op:
    """`given` is `op` at the sizes of one call. Guards are left that keep `op` within the bucket."""
    if not isinstance(op, Matmul) or not isinstance(given, Matmul):
        elements = outputs_of(op)[0].size
        _ = _power_of_two(elements) if op.flops else sum(elements >= start for start in _ELEMENTS)
        return given
    *batch, m, n = op.out.shape
    outer, inner, m, n, k = *map(_batch, batch), _rows(m), _power_of_two(n), _power_of_two(op.a.shape[3])

    def sized(tensor: Tensor, rows: int, columns: int) -> Tensor:
        return replace(tensor, shape=(outer, inner, rows, columns))

    out, *sides = (sized(tensor, m, n) for tensor in given.tensors[2:])
    epilogue = replace(given.epilogue, tensors=tuple(sides))
    return replace(given, a=sized(given.a, m, k), b=sized(given.b, n, k), out=out, epilogue=epilogue)

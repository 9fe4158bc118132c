"""Copies of operands in the forms that tile registers load. Depth is filled up to whole steps with zeros."""

from collections.abc import Iterator

from tilewright.backends.cpu.amx.tiles import DEPTH, SIDE
from tilewright.backends.cpu.ir import I16, I32, Number, Value, vector
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.packing import transposed
from tilewright.dtypes import DType


def _steps(depth: Value) -> Iterator[tuple[Value, Value | None]]:
    """Emits its caller's loop body for the whole steps, and then for a last one, whose count it gives."""
    f, whole = depth.function, depth - depth % DEPTH
    with f.loop(0, whole, DEPTH) as k:
        yield k, None
    with f.when(whole < depth):
        yield whole, depth - whole


def _load(source: Pointer, lanes: int, count: Value | None, stride: Number) -> Value:
    """A stride that is 0 when compiling would fill the lanes past the count too."""
    return source.load(DType.bf16, lanes, count, stride if stride == 1 else source.address.function.constant(stride))


def copy_row(source: Pointer, stride: Number, depth: Value, target: Pointer) -> None:
    for k, count in _steps(depth):
        (target + k).store(_load(source + k * stride, DEPTH, count, stride))


def pack_pairs(source: Pointer, strides: tuple[Number, Number], shape: tuple[Value, Value], target: Pointer) -> None:
    """Up to SIDE columns by some depth, as a row of SIDE pairs for each two steps. Spare columns hold anything."""
    pack = _transpose_pairs if strides[1] == 1 else _interleave_pairs
    pack(source, strides, shape, target)


def _transpose_pairs(
    source: Pointer, strides: tuple[Number, Number], shape: tuple[Value, Value], target: Pointer
) -> None:
    """The pairs lie side by side already, so they move as 32-bit words."""
    f, (columns, depth) = source.address.function, shape
    starts = [source + (columns - 1).at_most(column) * strides[0] for column in range(SIDE)]
    for k, count in _steps(depth):
        words = [f.emit("bitcast", _load(start + k, DEPTH, count, 1), vector(I32, SIDE)) for start in starts]
        for row, pairs in enumerate(transposed(words)):
            (target + k * SIDE + row * DEPTH).store(f.emit("bitcast", pairs, vector(I16, DEPTH)))


def _interleave_pairs(
    source: Pointer, strides: tuple[Number, Number], shape: tuple[Value, Value], target: Pointer
) -> None:
    f, (across, down), (columns, depth) = source.address.function, strides, shape

    def interleave(k: Value, counts: list[Value]) -> None:
        even, odd = (_load(source + (k + step) * down, SIDE, counts[step], across) for step in (0, 1))
        (target + k * SIDE).store(even.shuffle(odd, [step * SIDE + lane for lane in range(SIDE) for step in (0, 1)]))

    whole = depth - depth % 2
    with f.loop(0, whole, 2) as k:
        interleave(k, [columns, columns])
    with f.loop(whole, depth.blocks_of(DEPTH) * DEPTH, 2) as k:
        interleave(k, [(k < depth).select(columns, 0), k.like(0)])

"""How each tile travels between global memory and a block: by TMA, in vectors, or element by element."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilewright.backends.cuda.hopper.tiles import WIDEST_ROW_BYTES, operand_tile
from tilewright.backends.cuda.operands import why_unaddressable
from tilewright.dtypes import DType
from tilewright.layout import Layout
from tilewright.layout.core import concatenate
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor
from tilewright.sizes import gcd
from tilewright.tile.parts import Tile
from tilewright.tile.passes.ranges import IntegerRange
from tilewright.tile.program import SCALAR, UNIT, TileNode, TileProgram

_TMA_RANK, LONGEST_BOX, _SWIZZLED_ROWS = 4, 256, 8
PAGE_ROWS = 16


@cache
def shared_tile(name: str, dtype: DType, slow: int, dense: int) -> Tile:
    """In swizzled columns as wide as TMA's boxes. An odd shape is plain."""
    if dense * dtype.itemsize % 32 or slow % _SWIZZLED_ROWS:
        return Tile(name, "shared memory", dtype, Layout((slow, dense), (dense, 1)))
    tile = operand_tile(name, dtype, dense, slow, False, 1).tile
    return replace(tile, layout=concatenate(*tile.layout.modes[::-1]))


def _box_columns(tile: Tile) -> int:
    return gcd(tile.shape[1], WIDEST_ROW_BYTES // tile.dtype.itemsize)


def box(tile: Tile, rows: int) -> tuple[int, int]:
    """What one load by TMA takes of so many of a tile's rows, dense axis first."""
    if not tile.swizzle:
        return tile.shape[1], rows
    heights = range(_SWIZZLED_ROWS, LONGEST_BOX + 1, _SWIZZLED_ROWS)
    return _box_columns(tile), max(height for height in heights if not rows % height)


def descriptor(tile: Tile, k_major: bool) -> int:
    slow, dense = tile.shape
    shape = (slow, _box_columns(tile)) if k_major else (dense, slow)
    return operand_tile(tile.name, tile.dtype, *shape, k_major, 1).descriptor


def aligned_run(program: TileProgram, ranges: Sequence[IntegerRange], access: TileNode, side: int) -> int:
    """How many elements along `side` lie adjacent and aligned in memory, up to 16 bytes."""
    tensor = program.tensors[access.number]
    if side not in access.along or any(program[index].axes[side] != UNIT for index in access.indices):
        return 1
    axis, in_a_byte = access.along.index(side), 2 if access.text else 1
    if tensor.strides[axis] != 1 or (access.text and axis != len(tensor.shape) - 1):
        return 1
    aligned = max(tensor.row_alignment(axis) // tensor.dtype.itemsize, 1) * in_a_byte
    return gcd(aligned, ranges[access.args[axis]].divisor)


def _follows(program: TileProgram, ranges: Sequence[IntegerRange], index: int, side: int) -> int | None:
    """How an index steps within each aligned run of PAGE_ROWS along `side`: by 0, by 1, or in no known way."""
    node = program[index]
    if node.axes[side] == UNIT or node.op == "iota":
        return int(node.axes[side] != UNIT)
    steps = [_follows(program, ranges, arg, side) for arg in node.args]
    if all(step == 0 for step in steps) and side not in node.along:
        return 0
    if steps == [1, 0] and ranges[node.args[1]].divisor % PAGE_ROWS == 0:
        is_positive = ranges[node.args[1]].low > 0
        return 1 if node.op == "add" else {"floor_divide": 0, "modulo": 1}.get(node.op) if is_positive else None
    return None


class TmaView(NamedTuple):
    """A tensor with its dense axis first, then the tile's other one. `axes` says where each came from."""

    tensor: Tensor
    axes: Sequence[int]
    is_paged: bool  # its rows are gathered, in runs of PAGE_ROWS


def tma_view(program: TileProgram, ranges: Sequence[IntegerRange], access: TileNode, dense: int) -> TmaView | None:
    tensor, slow = program.tensors[access.number], 1 - dense
    if (
        len(tensor.shape) > _TMA_RANK
        or aligned_run(program, ranges, access, dense) * tensor.dtype.itemsize < MAX_ALIGNMENT
    ):
        return None
    own = (_follows(program, ranges, index, slow) for index in access.indices)
    steps = [step if step is None else step + (side == slow) for step, side in zip(own, access.along, strict=True)]
    running = [access.along.index(dense), *(axis for axis, step in enumerate(steps) if step)]
    is_regular = set(steps) <= {0, 1} and len(running) == 1 + (access.axes[slow] != UNIT)
    is_small = all(extent < 2**30 for extent in tensor.shape) and tensor.span_bytes < 2**40
    if not (is_regular and is_small and all(tensor.strides[axis] for axis in running)):
        return None
    if why_unaddressable(tensor, running[0], distinct_from=len(tensor.shape)):
        return None
    axes = [*running, *(axis for axis in reversed(range(len(steps))) if axis not in running)]
    padded = tensor.with_axes([*tensor.permuted(*axes).axes, *[(1, 0)] * (_TMA_RANK - len(axes))])
    return TmaView(padded, axes, any(program[index].axes != SCALAR for index in access.indices))

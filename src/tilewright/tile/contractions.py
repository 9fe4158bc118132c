"""Matmul and convolution as tile programs, with any epilogue.

Each tensor is a stack of matrices: some axes of a batch, then one or more that its rows run over, then its columns.
"""

from collections.abc import Callable, Sequence
from math import prod

from tilewright.dtypes import DType
from tilewright.ops.conv import Window
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import ACC, Expr, substitute, tensor
from tilewright.scalar.kinds import settle
from tilewright.tile.program import NOWHERE, UNIT, TileNode, TileProgram
from tilewright.tile.sweeps import ExprWriter


class _Matrices(ExprWriter):
    """Its tensors are two factors, the output, and those of the epilogue."""

    def begin(self, batch: Sequence[int], rows: int, columns: int) -> None:
        self.batch = [self.loop("parallel", extent, f"batch{axis}", False) for axis, extent in enumerate(batch)]
        self.rows = self.loop("parallel", rows, "rows", True)
        self.columns = self.loop("parallel", columns, "columns", True)

    def row_digits(self, axis: int, extents: Sequence[int]) -> list[int]:
        """A tile's rows, as indices along several axes."""
        return self.digits(self.new.apply("add", self.new.add(TileNode("iota", axes=(axis, UNIT))), axis), extents)

    def matrix(self, op: str, slot: int, outer: Sequence[int], rows: int, columns: int, *value: int) -> int:
        """Only an operand of the epilogue is broadcast, where it has no stride."""
        own, zero = self.new.old.tensors[slot], self.new.integer(0)
        extents, strides = own.shape[len(outer) : -1], own.strides[len(outer) :]
        has_rows, has_columns = slot < 3 or any(strides[:-1]), slot < 3 or strides[-1]
        if not has_rows or len(extents) > 1:
            down = self.row_digits(rows, extents) if has_rows else [zero] * len(extents)
            along = [NOWHERE] * len(extents)
        else:
            down, along = [rows], [0]
        args = (*outer, *down, columns if has_columns else zero, *value)
        along = [*[NOWHERE] * len(outer), *along, 1 if has_columns else NOWHERE]
        return self.access(op, slot, args, along, (rows if has_rows else UNIT, columns if has_columns else UNIT))

    def read(self, index: int, lookups: Sequence[int]) -> int:
        return self.matrix("load", 3 + index, self.batch, self.rows, self.columns)

    def pixels(self, sliding: Sequence[Window], positions: Sequence[int], taps: Sequence[int]) -> list[int]:
        """The group, image, row and column that lie under one tap, for a tile of output pixels."""
        new, (image, *pixel) = self.new, self.row_digits(self.rows, positions)
        for axis, (window, tap) in enumerate(zip(sliding, taps, strict=True)):
            first = new.apply("sub", new.apply("mul", tap, new.integer(window.dilation)), new.integer(window.before))
            pixel[axis] = new.apply("add", new.apply("mul", pixel[axis], new.integer(window.stride)), first)
        return [self.batch[0], image, *pixel]

    def finish(
        self,
        loops: Sequence[tuple[int, str, bool]],
        factors: Callable[..., tuple[int, int]],
        dtype: DType,
        epilogue: Expr,
    ) -> TileProgram:
        """`factors` takes the variables of the `loops`, which are nested."""
        new, axes, opened = self.new, (self.rows, self.columns), []
        sums = new.add(TileNode("broadcast", (self._literal(0.0, DType.f32),), DType.f32, axes))
        for each in loops:
            loop = self.loop("loop", *each)
            sums = new.add(TileNode("carry", (sums,), DType.f32, axes))
            opened.append((loop, sums))
        sums = new.add(TileNode("dot", (*factors(*(loop for loop, _ in opened)), sums), DType.f32, axes, text=dtype))
        for loop, carry in reversed(opened):
            following = sums if new[sums].op == "dot" else new.apply("broadcast", sums, dtype=DType.f32)
            new.add(TileNode("end", (loop, following)))
            sums = carry
        _, _, out, *sides = new.old.tensors
        self.reduced[leaf := tensor(len(sides))] = sums
        result = settle(substitute(epilogue, {ACC: leaf}), (*(side.dtype for side in sides), DType.f32), out.dtype)
        self.matrix("store", 2, self.batch, self.rows, self.columns, self.value(result))
        return new.finish()


def _writer(name: str, tensors: Sequence[Tensor], batch_rank: int, scalars: int) -> _Matrices:
    names = ("a", "b", "out", *(f"side{index}" for index in range(len(tensors) - 3)))
    writer, shape = _Matrices(name, tensors, names, scalars), tensors[2].shape
    writer.begin(shape[:batch_rank], prod(shape[batch_rank:-1]), shape[-1])
    return writer


def matmul_program(tensors: Sequence[Tensor], batch_rank: int, dtype: DType, epilogue: Expr) -> TileProgram:
    """The rows of `b` run along k."""
    writer = _writer("matmul", tensors, batch_rank, 0)

    def factors(depth: int) -> tuple[int, int]:
        batch, rows, columns = writer.batch, writer.rows, writer.columns
        return writer.matrix("load", 0, batch, rows, depth), writer.matrix("load", 1, batch, depth, columns)

    return writer.finish([(prod(tensors[1].shape[batch_rank:-1]), "depth", True)], factors, dtype, epilogue)


def conv_program(
    tensors: Sequence[Tensor],
    sliding: Sequence[Window],
    positions: Sequence[int],
    dtype: DType,
    epilogue: Expr,
    scalars: int,
) -> TileProgram:
    """An implicit GEMM of images (group, N, H, W, channel) and filters (group, R, S, channel, filter).

    `positions` are N, P and Q.
    """
    writer, (_, r, s, channels, _) = _writer("conv2d", tensors, 1, scalars), tensors[1].shape

    def factors(down: int, across: int, depth: int) -> tuple[int, int]:
        indices = *writer.pixels(sliding, positions, (down, across)), depth
        pixels = writer.access("load", 0, indices, (*[NOWHERE] * 4, 1), (writer.rows, depth))
        return pixels, writer.matrix("load", 1, (*writer.batch, down, across), depth, writer.columns)

    return writer.finish([(r, "r", False), (s, "s", False), (channels, "depth", True)], factors, dtype, epilogue)


def windows_program(
    images: Tensor,
    out: Tensor,
    sliding: Sequence[Window],
    positions: Sequence[int],
    taps: Sequence[int],
    is_tapwise: bool,
) -> TileProgram:
    """im2col, into (group, pixel, tap and channel). If it `is_tapwise`, no block may straddle two taps."""
    writer = _Matrices("windows", (images, out), ("x", "out"), 0)
    writer.begin(out.shape[:1], *out.shape[1:])
    new, axes = writer.new, (writer.rows, writer.columns)
    column = axes[1] if is_tapwise else new.apply("add", new.add(TileNode("iota", axes=(UNIT, axes[1]))), axes[1])
    *tap, channel = writer.digits(column, (*taps, images.shape[-1]))
    along = *[NOWHERE] * 4, 1 if is_tapwise else NOWHERE
    pixels = writer.access("load", 0, (*writer.pixels(sliding, positions, tap), channel), along, axes)
    writer.matrix("store", 1, writer.batch, *axes, pixels)
    return new.finish()


def copy_program(matrices: Tensor) -> TileProgram:
    writer = _Matrices("copy", (matrices, matrices), ("x", "out"), 0)
    writer.begin(matrices.shape[:1], *matrices.shape[1:])
    place = writer.batch, writer.rows, writer.columns
    writer.matrix("store", 1, *place, writer.matrix("load", 0, *place))
    return writer.new.finish()

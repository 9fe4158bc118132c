"""Products of 8-bit operands, of quantised weights and among experts, as tile programs: for what has no faster kernel.

Narrow operands are widened to 16-bit floats, which hold them exactly. Sums of one block of depth start from zero, and
are then scaled and added to the totals. That is also what keeps the sums of bytes exact.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright.dtypes import BYTES, DType
from tilewright.ops.coding import LEAST_SCALE, PANEL, SCALE_BLOCK, Coding
from tilewright.ops.quantized import LARGEST_ACTIVATIONS
from tilewright.scalar.expr import NARROWINGS, Expr, interpret
from tilewright.tile.lang import functions as tl
from tilewright.tile.lang.values import TensorRef, TileRange, TileValue, elementwise, literal
from tilewright.tile.meaning import ELEMENTWISE

_OPERATIONS: dict[str, Any] = {op: partial(elementwise, op) for op in ELEMENTWISE}
_OPERATIONS |= {op: partial(TileValue.astype, dtype=dtype) for op, dtype in NARROWINGS.items()}


@dataclass(frozen=True)
class Form:
    """What shapes the programs, beyond their tensors."""

    factors: DType
    epilogue: Expr
    coding: Coding | None
    columns_in_a_block: int


@dataclass(frozen=True)
class _Tile:
    """One tile of the output. `others` are the scales, and the epilogue's tensors and scalars."""

    form: Form
    a: TensorRef
    b: TensorRef
    others: dict[str, Any] = field(repr=False)
    batch: tuple[TileValue, TileValue]
    rows: TileRange
    columns: TileRange

    def _a(self, depth: TileRange) -> TileValue:
        return self.a[*self.batch, self.rows, depth].astype(self.form.factors)

    def _product(self, depth: TileRange) -> TileValue:
        return self._a(depth) @ self.b[*self.batch, self.columns, depth].T.astype(self.form.factors)

    def _plain(self) -> TileValue:
        total = tl.zeros((self.rows, self.columns))
        for depth in tl.tiles(self.a.shape[3]):
            total += self._product(depth)
        return total

    def _exact(self) -> TileValue:
        """A block's sums stay under 2²³."""
        total = tl.zeros((self.rows, self.columns), DType.i64)
        for depth in tl.tiles(self.a.shape[3], size=SCALE_BLOCK):
            total += self._product(depth).astype(DType.i64)
        return total

    def _in_blocks(self) -> TileValue:
        total, shared = tl.zeros((self.rows, self.columns)), self.form.columns_in_a_block
        scale_rows = self.columns if shared == 1 else self.columns.index // shared
        for depth in tl.tiles(self.a.shape[3], size=SCALE_BLOCK):
            sums, block = self._product(depth), depth.start // SCALE_BLOCK
            if a_scale := self.others.get("a_scale"):
                sums *= a_scale[*self.batch, self.rows, block][:, None]
            if b_scale := self.others.get("b_scale"):
                sums *= b_scale[*self.batch, scale_rows, block]
            total += sums
        return total

    def _decoded(self, coding: Coding) -> TileValue:
        """b is (experts, panels, groups, rows of bytes, columns), and its scales and zero points lack the rows."""
        panel = self.batch[1] if self.b.shape[0] > 1 else 0, self.columns.start // PANEL
        columns, total = TileRange(self.columns.axis, literal(0)), tl.zeros((self.rows, self.columns))
        for group in tl.range(self.b.shape[2]):
            sums, a_sums = tl.zeros((self.rows, self.columns)), tl.zeros((self.rows, 1))
            for depth in tl.tiles(coding.group):
                if coding.steps_in_byte == 1:
                    codes = self.b[*panel, group, depth, columns]
                else:
                    both = self.b[*panel, group, depth.index // 2, columns]
                    halves = tl.where(depth.index[:, None] % 2 == 0, both % 16, both // 16)
                    codes = halves - coding.usual_zero if coding.format == "int4" else _e2m1(halves)
                a = self._a(depth + group * coding.group)
                sums += a @ codes.astype(self.form.factors)
                if coding.has_zeros:  # which may be any float, so they cannot come off the codes exactly
                    a_sums += a.sum(1, keepdims=True)
            if coding.has_zeros:
                sums -= a_sums * (self.others["zeros"][*panel, group, columns] - coding.usual_zero)
            total += sums * self.others["scales"][*panel, group, columns]
        return total

    def result(self) -> TileValue:
        if self.form.coding:
            sums = self._decoded(self.form.coding)
        elif self.others.keys() & {"a_scale", "b_scale"}:
            sums = self._in_blocks()
        else:  # a result that is quantised needs no exact sums
            sums = self._exact() if self.a.dtype in BYTES and "out_scale" not in self.others else self._plain()

        def leaf(node: Expr) -> Any:
            if node.op == "tensor":
                return self.others[f"side{node.index}"][*self.batch, self.rows, self.columns]
            return (
                self.others[f"scalar{node.index}"] if node.op == "scalar" else sums if node.op == "acc" else node.value
            )

        result: TileValue = interpret(self.form.epilogue, _OPERATIONS, leaf)
        return result


def _e2m1(codes: TileValue) -> TileValue:
    """Its sizes are 0, ½, 1, 1½, 2, 3, 4 and 6."""
    size = codes % 8
    halves = tl.where(size < 5, size, tl.where(size < 7, 2 * size - 4, 12))
    return tl.where(codes < 8, halves, -halves) * 0.5


def _columns(out: TensorRef, form: Form) -> Any:
    return tl.tiles(out.shape[3], size=PANEL if form.coding else None)


def quantized_rows(values: TileValue, dtype: DType) -> tuple[TileValue, TileValue]:
    """What a store as `dtype` makes their codes, and the scale of each row."""
    scale = tl.maximum(abs(values).max(1, keepdims=True) / LARGEST_ACTIVATIONS[dtype], LEAST_SCALE)
    steps = values * (1 / scale)
    # A conversion truncates, which rounds down once all are positive.
    return (steps + 128.5).astype("i64") - 128 if dtype is DType.i8 else steps, scale.sum(1)


def product(a: TensorRef, b: TensorRef, out: TensorRef, form: Form, **others: Any) -> None:
    out_scale = others.get("out_scale")
    across = tl.tiles(out.shape[3], size=SCALE_BLOCK) if out_scale else _columns(out, form)
    for outer, inner, rows, columns in tl.parallel(*out.shape[:2], tl.tiles(out.shape[2]), across):
        result = _Tile(form, a, b, others, (outer, inner), rows, columns).result()
        if out_scale:
            result, out_scale[outer, inner, rows, columns.start // SCALE_BLOCK] = quantized_rows(result, out.dtype)
        out[outer, inner, rows, columns] = result


def experts(a: TensorRef, b: TensorRef, out: TensorRef, offsets: TensorRef, form: Form, **others: Any) -> None:
    """One expert more than there are takes the rows that are left, and writes zeros."""
    _, count, m, _ = out.shape
    for expert, columns in tl.parallel(count + 1, _columns(out, form)):
        is_real = expert < count
        start = literal(0)
        for before in tl.range(expert):  # offsets may fall, and no two experts may write one row
            start = tl.maximum(start, offsets[before])
        start = tl.minimum(start, m)
        stop = tl.where(is_real, tl.minimum(tl.maximum(offsets[expert], 0), m), m)
        for rows in tl.tiles(start, stop):
            result = _Tile(form, a, b, others, (literal(0), expert), rows, columns).result()
            out[0, 0, rows, columns] = tl.where(is_real, result, 0)

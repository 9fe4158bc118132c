"""A sweep as a tile program, for machines that have no kernel of their own for one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.dtypes import FLOATS, DType
from tilewright.ops.sweep import Sweep
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import NARROWINGS, READS, REDUCTIONS, Expr, fold, nodes
from tilewright.scalar.kinds import is_real, settle
from tilewright.tile.meaning import identity
from tilewright.tile.passes.expand import COMPARISONS
from tilewright.tile.passes.rewrite import Rewriter
from tilewright.tile.program import NOWHERE, UNIT, TileNode, TileProgram

LONGEST_WHOLE_ROW = 1024  # a longer one is read in pieces, once for each reduction


def _tiled_axes(sweep: Sweep) -> tuple[int | None, int | None]:
    """Those of the sweep that a tile's rows and columns run along. Stores need columns that are adjacent."""
    out, rank, kept = sweep.out, len(sweep.shape), sweep.kept_rank
    largest = max(sweep.tensors, key=lambda tensor: tensor.distinct_bytes)
    guide = out if sweep.varies_in_row(out) or kept == rank else largest
    multiplies = any(node.op == "row_product" for node in nodes(sweep.expr))
    dense = [axis for axis in range(kept if multiplies else rank) if guide.strides[axis] == 1 < sweep.shape[axis]]
    columns = dense[-1] if dense else None
    others = [axis for axis in range(kept) if axis != columns and sweep.shape[axis] > 1]

    def merit(axis: int) -> tuple[bool, int]:
        return any(tensor.strides[axis] == 1 and tensor.dtype in FLOATS for tensor in sweep.tensors), sweep.shape[axis]

    return max(others, key=merit, default=None), columns


class ExprWriter(ABC):
    """Writes settled expressions into a program. Those in `reduced` are there already."""

    def __init__(self, name: str, tensors: Sequence[Tensor], names: Sequence[str], scalars: int) -> None:
        self.new = Rewriter(TileProgram(name, "", (), tuple(tensors), tuple(names), scalars))
        self.reduced: dict[Expr, int] = {}

    @abstractmethod
    def read(self, index: int, lookups: Sequence[int]) -> int: ...

    def loop(self, op: str, extent: int, name: str, is_tiled: bool) -> int:
        bounds = self.new.integer(0), self.new.integer(extent)
        return self.new.add(TileNode(op, bounds, number=int(not is_tiled), text=name))

    def access(self, op: str, slot: int, args: Sequence[int], along: Sequence[int], axes: Sequence[int]) -> int:
        dtype = self.new.old.tensors[slot].dtype
        held = dtype if dtype in (*FLOATS, DType.bool) else DType.i64
        return self.new.add(TileNode(op, tuple(args), held, (axes[0], axes[1]), slot, along=tuple(along)))

    def digits(self, index: int, extents: Sequence[int]) -> list[int]:
        """An index that counts through several axes, as one along each."""
        new, found = self.new, []
        for extent in reversed(extents[1:]):
            found.append(new.apply("modulo", index, new.integer(extent)))
            index = new.apply("floor_divide", index, new.integer(extent))
        return [index, *reversed(found)]

    def _literal(self, value: float, dtype: DType) -> int:
        return (
            self.new.add(TileNode("real", dtype=DType.f32, text=repr(value)))
            if dtype in FLOATS
            else self.new.integer(int(value))
        )

    def _visit(self, node: Expr, args: list[int]) -> int:
        new, op = self.new, node.op
        if op in READS:
            return self.read(node.index, args)
        if op in ("const", "int"):
            return self._literal(*((node.value, DType.f32) if op == "const" else (node.index, DType.i64)))
        if op == "scalar":
            return new.add(TileNode("scalar", dtype=DType.f32, number=node.index))
        if NARROWINGS.get(op) in FLOATS:
            return new.apply("cast", *args, dtype=NARROWINGS[op])
        operands = [new[arg] for arg in args[op == "select" :]]
        are_truths = all(each.dtype is DType.bool or (each.op == "int" and each.number in (0, 1)) for each in operands)
        is_real = op == "to_real" or (op != "to_int" and any(each.dtype in FLOATS for each in operands))
        is_truth = op in COMPARISONS or (op in ("and", "or", "xor") and are_truths)
        return new.apply(op, *args, dtype=DType.bool if is_truth else DType.f32 if is_real else DType.i64)

    def value(self, expr: Expr) -> int:
        return fold(expr, self._visit, dict(self.reduced))


class _Builder(ExprWriter):
    def __init__(self, sweep: Sweep, name: str) -> None:
        names = (*(f"in{index}" for index in range(len(sweep.inputs))), "out")
        self.sweep, self.tiled = sweep, _tiled_axes(sweep)
        super().__init__(name, sweep.tensors, names, sweep.scalars)
        self.starts: dict[int, int] = {}  # the node that gives the present index along each axis of the sweep
        self.axes = [UNIT, UNIT]
        for axis in range(sweep.kept_rank):
            self._open("parallel", axis)
        row = list(range(sweep.kept_rank, len(sweep.shape)))
        if (columns := self.tiled[1]) in row and sweep.shape[columns] <= LONGEST_WHOLE_ROW:
            self.starts[columns], self.axes[1] = self.new.integer(0), -sweep.shape[columns]
            row.remove(columns)
        self.looped = row

    def _open(self, op: str, axis: int) -> int:
        side = self.tiled.index(axis) if axis in self.tiled else None
        name = f"axis{axis}" if side is None else ("rows", "columns")[side]
        self.starts[axis] = loop = self.loop(op, self.sweep.shape[axis], name, side is not None)
        if side is not None:
            self.axes[side] = loop
        return loop

    def _access(self, op: str, slot: int, lookups: Sequence[int], *value: int) -> int:
        new, tensor, rank = self.new, self.sweep.tensors[slot], len(self.sweep.shape)
        indices, along, axes = [], [], [UNIT, UNIT]
        for axis, stride in enumerate(tensor.strides[:rank]):
            indices.append(self.starts[axis] if stride else new.integer(0))
            along.append(self.tiled.index(axis) if stride and axis in self.tiled else NOWHERE)
        for lookup, extent in zip(lookups, tensor.shape[rank:], strict=True):
            indices.append(new.apply("min", new.apply("max", lookup, new.integer(0)), new.integer(extent - 1)))
            along.append(NOWHERE)
        for side in 0, 1:
            if side in along or any(new[lookup].axes[side] != UNIT for lookup in lookups):
                axes[side] = self.axes[side]
        return self.access(op, slot, (*indices, *value), along, axes)

    def read(self, index: int, lookups: Sequence[int]) -> int:
        return self._access("load", index, lookups)

    def _reduction(self, node: Expr, dtype: DType, axes: Sequence[int]) -> int:
        """Over what remains of the row: a loop for each of `axes`, and then the tile's columns if they are of it."""
        new, combine = self.new, REDUCTIONS[node.op]
        is_across = self.tiled[1] is not None and self.tiled[1] >= self.sweep.kept_rank
        kept = self.axes[0], UNIT if is_across else self.axes[1]
        if not axes:
            terms = self.value(node.args[0])
            if not is_across:
                return terms
            if new[terms].axes[1] == UNIT:
                terms = new.add(TileNode("broadcast", (terms,), dtype, (new[terms].axes[0], self.axes[1])))
            return new.add(TileNode("reduce", (terms,), dtype, (new[terms].axes[0], UNIT), 1, combine))
        neutral = self._literal(1 if combine == "mul" else identity(combine, dtype), dtype)
        initial = new.add(TileNode("broadcast", (neutral,), dtype, kept))
        loop = self._open("loop", axes[0])
        carry = new.add(TileNode("carry", (initial,), dtype, kept))
        new.add(TileNode("end", (loop, new.apply(combine, carry, self._reduction(node, dtype, axes[1:]), dtype=dtype))))
        return carry

    @contextmanager
    def _loops(self, axes: Sequence[int]) -> Iterator[None]:
        loops = [self._open("loop", axis) for axis in axes]
        yield
        for loop in reversed(loops):
            self.new.add(TileNode("end", (loop,)))

    def program(self) -> TileProgram:
        sweep = self.sweep
        expr = settle(sweep.expr, tuple(tensor.dtype for tensor in sweep.inputs), sweep.out.dtype)
        for node in nodes(expr):
            if node.op in REDUCTIONS:
                dtype = DType.f32 if is_real(node, sweep.inputs) else DType.i64
                self.reduced[node] = self._reduction(node, dtype, self.looped)
        with self._loops(self.looped if sweep.varies_in_row(sweep.out) else ()):
            self._access("store", len(sweep.inputs), (), self.value(expr))
        return self.new.finish()


def as_tile_program(sweep: Sweep, name: str = "sweep") -> TileProgram:
    return _Builder(sweep, name).program()

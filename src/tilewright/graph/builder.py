"""Builds a graph from the few primitives that both front ends reduce their operators to.

Layouts are chosen on the way: a convolution writes channels-last, and a map writes in the order of its input.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, zip_longest
from math import isqrt, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.dtypes import BYTES, FLOATS, WIDE_FLOATS, DType, accumulator
from tilewright.errors import InputError
from tilewright.graph.checks import Check
from tilewright.graph.constants import constant, folded, value_of
from tilewright.graph.nodes import ContractionNode, Foreign, Graph, Map, Node, ScatterNode
from tilewright.graph.rounding import narrowed
from tilewright.graph.size_values import computed_sizes, of_sizes, sizes_in
from tilewright.graph.views import Buffer, Constant, View, memory_order
from tilewright.ops.conv import CHANNELS_LAST, Window
from tilewright.ops.tensor import Tensor, merge_axes
from tilewright.scalar.expr import ACC, Expr, apply, const, integer, nodes, size, tensor
from tilewright.scalar.kinds import settle
from tilewright.sizes import example, is_open

Operand: TypeAlias = View | float
FEW_CHANNELS = 4  # back ends have their own way with a photograph's channels, whatever its layout
_EMPTY_ROW = {"row_sum": 0, "row_product": 1, "row_max": -np.inf, "row_min": np.inf}
# One worker takes a row, or many at once if they lie side by side. So few long rows are reduced in two rounds.
_LONG_ROW, _FEW_ROWS = 1 << 16, 32
_LONG_COLUMN, _FEW_COLUMNS = 1 << 12, 1 << 12
_MANY = 1 << 20  # elements, which are worth two rounds even in shorter columns
_OPEN_PARTS = 256
_MOST_INSPECTED = 1 << 16


class Precisions(NamedTuple):
    """How f32 operands are multiplied."""

    matmul: str | None = None
    conv: str | None = None


class ZeroPadded(NamedTuple):
    source: View
    axis: int
    before: int
    after: int


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        if first < 0 or any(other != first for other in others):
            raise InputError(f"shapes {', '.join(map(str, shapes))} do not broadcast together")
        result.append(first)
    return tuple(reversed(result))


def full(shape: Sequence[int], value: Any, dtype: DType) -> View:
    if is_open(value):
        return of_sizes([value], (), dtype).broadcast(tuple(shape))
    if dtype not in FLOATS and abs(value) == np.inf:
        value = value > 0 if dtype is DType.bool else getattr(np.iinfo(dtype.numpy), "max" if value > 0 else "min")
    with np.errstate(all="ignore"):
        return constant(np.asarray(value).astype(dtype.numpy)).broadcast(tuple(shape))


def has_few_long_rows(x: View, row_axes: Sequence[int]) -> bool:
    kept = [axis for axis in range(x.rank) if axis not in row_axes]
    lie_side_by_side, rows = any(x.strides[axis] == 1 for axis in kept), prod(x.shape[axis] for axis in kept)
    if not lie_side_by_side:
        return x.size >= _LONG_ROW * rows and rows < _FEW_ROWS
    long = _LONG_COLUMN // 4 if example(x.size) >= _MANY else _LONG_COLUMN
    return x.size >= long * rows and rows < _FEW_COLUMNS


def _rows_last(x: View, row_axes: Sequence[int]) -> View:
    order = [axis for axis in memory_order(x.strides) if axis in row_axes]
    return x.permute([axis for axis in range(x.rank) if axis not in row_axes] + order)


def in_parts(x: View, row_axes: Sequence[int]) -> View | None:
    """The other axes, and then each row cut into equal parts along its slowest axes, if it can be."""
    length, rows = prod(x.shape[axis] for axis in row_axes), _rows_last(x, row_axes)
    if is_open(length):
        return None
    parts = next(count for count in range(min(isqrt(length), 512), 0, -1) if length % count == 0)
    return rows.reshaped([*rows.shape[: -len(row_axes)], parts, length // parts]) if parts > 1 else None


def _held(value: int, dtype: DType) -> Expr:
    """What a tensor of that type holds of a size."""
    if dtype is DType.bool:
        return integer(int(value != 0))
    return narrowed(apply("to_real", size(value)) if dtype in FLOATS else size(value), dtype)


def _is_known(writer: Map) -> bool:
    is_fixed = not writer.out.is_open and not is_open(writer.out.buffer.size, *(n.index for n in nodes(writer.expr)))
    return is_fixed and all(view.buffer.constant and not view.is_open for view in writer.operands)


def _is_uniform_mask(known: View) -> bool:
    """Masks are built from such terms, which would hide the axes along which they do not vary."""
    if known.dtype is not DType.bool or is_open(known.buffer.size) or known.buffer.size > _MOST_INSPECTED:
        return False
    values = value_of(known.without(known.repeats))
    return bool(values.all() or not values.any())


def _literal(operand: Operand) -> Expr | None:
    """A number, or a constant of one value, as part of an expression."""
    if not isinstance(operand, View):
        return const(operand) if isinstance(operand, float) else size(operand if is_open(operand) else int(operand))
    if operand.buffer.sizes and not any(operand.strides) and operand.size:
        return _held(operand.buffer.sizes[operand.offset], operand.dtype)
    if not operand.is_constant or not operand.size or (any(operand.strides) and not _is_uniform_mask(operand)):
        return None
    value = value_of(operand.with_axes([]))
    return const(float(value)) if operand.dtype in FLOATS else integer(int(value))


def _is_identity(node: Map) -> bool:
    x = tensor(0)
    is_neutral = node.expr in (x * 1, x / 1, x + integer(0), integer(0) + x)
    return is_neutral and node.operands[0].dtype is node.out.dtype


class Builder:
    def __init__(self, precisions: Precisions = Precisions()) -> None:  # noqa: B008  # a tuple
        self.nodes: list[Node] = []
        self.inputs: dict[str, View] = {}
        self.name = ""  # of the operator being imported; new nodes and buffers take it
        self.precisions = precisions
        self.zero_padded: dict[View, ZeroPadded] = {}
        self.widened: set[Buffer] = set()  # casts of 16-bit floats
        self._owners: dict[Buffer, object] = {}
        self._checked: set[tuple[View, Check]] = set()

    def input(self, name: str, layout: Tensor, known: Constant | None = None) -> View:
        self.inputs[name] = view = View.allocate(name, layout, known)
        self._reserve(view)
        return view

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        for view in node.writes if isinstance(node, Foreign) else ():
            self._reserve(view)

    @contextmanager
    def strict(self) -> Iterator[None]:
        """Meanwhile, f32 operands are multiplied in f32, whatever the model's precisions."""
        usual, self.precisions = self.precisions, Precisions()
        yield
        self.precisions = usual

    def _reserve(self, view: View) -> None:
        """Keeps the outputs out of a buffer that is not ours to give away."""
        self._owners[view.buffer] = self

    def output(self, x: View, layout: Tensor, storage: object = None, offset: int = 0) -> View:
        """`x` as the caller wants it laid out. It is a whole buffer, unless it names a `storage` to be a part of."""
        wanted, owner = View.allocate(self.name, layout, offset=offset), storage or object()
        fits = x.dtype is wanted.dtype and x[1:] == wanted[1:] and (storage or x.buffer.size == wanted.buffer.size)
        if fits and not (x.buffer.constant or x.buffer.sizes) and self._owners.setdefault(x.buffer, owner) == owner:
            return x
        self._owners[wanted.buffer] = owner
        return self.copy_into(wanted, x, fold=False)

    def graph(self, outputs: Mapping[str, View]) -> Graph:
        read = dict.fromkeys(view.buffer for node in self.nodes for view in node.reads if view.buffer.sizes)
        writers = [
            self._map(View(buffer, (), (), position), _held(value, buffer.dtype), [])
            for buffer in read
            for position, value in enumerate(buffer.sizes or ())
        ]
        return Graph(self.inputs, outputs, [*writers, *self.nodes])

    def new(self, dtype: DType, shape: Sequence[int], order: Sequence[int] = ()) -> View:
        dense = Tensor.dense(dtype, shape, order)
        return View(Buffer(self.name, dtype, dense.size), (), ()).with_axes(dense.axes)

    def _add(self, *writers: Map, fold: bool = True) -> None:
        """All the writers of one buffer. If they read only constants, so is the buffer, and likewise with sizes."""
        out, work = writers[0].out, [writer for writer in writers if writer.out.size]
        if fold and all(map(_is_known, work)):
            out.buffer.constant = folded(work)
        elif fold and (values := computed_sizes(work)):
            known = of_sizes(values, [len(values)], out.dtype).buffer
            out.buffer.constant, out.buffer.sizes = known.constant, known.sizes
        else:
            self.nodes += work

    def _map(self, out: View, expr: Expr, operands: Sequence[View], row_axes: tuple[int, ...] = ()) -> Map:
        expr = settle(expr, tuple(view.dtype for view in operands), out.dtype)
        return Map(self.name, out, expr, (), row_axes).computing(expr, operands)

    def compute(self, out: View, expr: Expr, operands: Sequence[View]) -> View:
        """Fills a new buffer from an expression over operands that have its shape already."""
        self._add(self._map(out, expr, operands))
        return out

    def map(self, function: Callable[..., Expr], *operands: Operand, dtype: DType | None = None) -> View:
        """An elementwise function of broadcast operands. The result has the first view's dtype by default."""
        given = [operand for operand in operands if isinstance(operand, View)]
        shape = broadcast_shapes(*(view.shape for view in given))
        views: list[View] = []
        terms, dtype = [], dtype or given[0].dtype
        literals = [_literal(operand) for operand in operands]
        types = [x.dtype for x, literal in zip(operands, literals, strict=True) if isinstance(x, View) and not literal]
        for operand, literal in zip(operands, literals, strict=True):
            if isinstance(operand, View) and operand.dtype is DType.f64 and DType.f64 not in (dtype, *types):
                literal = None  # only a tensor makes a kernel compute in f64
            terms.append(literal or tensor(len(views)))
            if isinstance(operand, View) and terms[-1].op == "tensor":
                views.append(operand.broadcast(shape))
        # Along an axis where nothing varies, the result is computed once.
        needed = [e if not e or any(view.strides[axis] for view in views) else 1 for axis, e in enumerate(shape)]
        views = [view.with_axes(list(zip(needed, view.strides, strict=True))) for view in views]
        guides = sorted((view for view in views if not view.repeats), key=lambda view: view.is_constant)
        out = self.new(dtype, needed, memory_order(guides[0].strides) if guides else ())
        node = self._map(out, function(*terms), views)
        if _is_identity(node):
            return node.operands[0].broadcast(shape)
        self._add(node)
        return out.broadcast(shape)

    def cast(self, x: View, dtype: DType) -> View:
        if dtype in FLOATS and x.dtype not in FLOATS and not x.is_open and x.size == 1 and (sizes := sizes_in(x)):
            return of_sizes(sizes, x.shape, dtype)
        if x.dtype is dtype:
            return x
        result = self.map(lambda value: value, x, dtype=dtype)
        if x.dtype.itemsize == 2 and dtype is DType.f32:
            self.widened.add(result.buffer)
        return result

    def copy_into(self, out: View, x: View, fold: bool = True) -> View:
        """Fills a new buffer. Unless it may `fold`, even a constant is copied on every run."""
        target, source = (view.without(out.repeats) for view in (out, x))
        self._add(self._map(target, tensor(0), [source]), fold=fold)
        return out

    def copy(self, x: View, order: Sequence[int] = ()) -> View:
        return self.copy_into(self.new(x.dtype, x.shape, order), x)

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        """One extent may be −1."""
        known = -prod(shape)
        shape = [x.size // known if extent < 0 and extent == -1 and known > 0 else extent for extent in shape]
        return x.reshaped(shape) or self.reshape(self.copy(x), shape)

    def reduce(self, op: str, x: View, axes: Sequence[int], dtype: DType | None = None) -> View:
        """The reduced axes remain, with one element."""
        axes, dtype = sorted({x.axis(axis) for axis in axes if x.rank}), dtype or x.dtype
        shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
        row_axes = tuple(axis for axis in axes if x.shape[axis] > 1)
        if not x.size:
            return full(shape, _EMPTY_ROW[op], dtype)
        if not row_axes:
            return self.cast(x, dtype)
        if has_few_long_rows(x, row_axes) and (parts := self._reduce_parts(op, x, row_axes)):
            return self.reshape(self.reduce(op, parts, range(-1, 0), dtype), shape)
        out = self.new(dtype, shape, memory_order(x.strides))
        self._add(self._map(out.broadcast(x.shape), apply(op, tensor(0)), [x], row_axes))
        return out

    def _reduce_parts(self, op: str, x: View, row_axes: tuple[int, ...]) -> View | None:
        """Each row reduced to one value for each of its parts, on a last axis."""
        length, rows = prod(x.shape[axis] for axis in row_axes), _rows_last(x, row_axes)
        kept = rows.shape[: -len(row_axes)]
        wide = accumulator(x.dtype) if x.dtype in FLOATS else DType.i64
        if is_open(length) and (flat := rows.reshaped([*kept, length])):  # what is left over joins the parts' results
            whole = length - length % _OPEN_PARTS
            head = self.reshape(flat.slice(-1, 0, whole), [*kept, _OPEN_PARTS, length // _OPEN_PARTS])
            return self.concat([self.reduce(op, head, [-1], wide).select(-1, 0), flat.slice(-1, whole, None)], -1, wide)
        cut = in_parts(x, row_axes)
        return cut and self.reduce(op, cut, [-1], wide).select(-1, 0)

    def scatter(self, base: View, axis: int, index: View, source: View) -> View:
        """See `ScatterNode`. An index that is out of range writes nothing."""
        out = self.new(base.dtype, base.shape, memory_order(base.strides))
        self.nodes.append(ScatterNode(self.name, base, source, index.broadcast(source.shape), out, axis))
        return out

    def lookup(self, table: View, indices: Sequence[View], order: Sequence[int] = ()) -> View:
        """table[..., indices[0][...], indices[1][...]], where every index is clamped into range."""
        out = self.new(table.dtype, table.shape[: table.rank - len(indices)], order)
        if out.size and not table.size:
            raise InputError("cannot gather from an empty axis")
        gather = Expr("gather", tuple(tensor(slot + 1) for slot in range(len(indices))), index=0)
        self._add(self._map(out, gather, [table, *(index.broadcast(out.shape) for index in indices)]))
        return out

    def check(self, x: View, check: Check) -> None:
        """Integers that are known now are checked now, and the others on every run."""
        x = x.without(x.repeats)
        if not x.size or (x, check) in self._checked:
            return
        self._checked.add((x, check))
        if (x.is_constant or x.buffer.sizes) and (blame := self.map(check.blame, x, dtype=DType.i64)).is_constant:
            if (blamed := value_of(blame)).any():
                raise check.error(blamed[blamed != 0][0])
            return
        word = View(Buffer(self.name, DType.i64, 1, DType.i64.itemsize, fault=check), (), ())
        self.nodes.append(self._map(word.broadcast(x.shape), apply("fault", check.blame(tensor(0))), [x]))

    def concat(self, parts: Sequence[View], axis: int, dtype: DType | None = None) -> View:
        axis, largest = parts[0].axis(axis), max(parts, key=lambda part: (not part.repeats, example(part.size)))
        if any(
            (part.rank, part.without([axis]).shape) != (largest.rank, largest.without([axis]).shape) for part in parts
        ):
            raise InputError(f"shapes {[part.shape for part in parts]} do not join along axis {axis}")
        shape = [*largest.shape[:axis], sum(part.shape[axis] for part in parts), *largest.shape[axis + 1 :]]
        if shape[axis] == largest.shape[axis] and largest.size:
            return self.cast(largest, dtype or largest.dtype)
        out = self.new(dtype or largest.dtype, shape, memory_order(largest.strides))
        stops = list(accumulate(part.shape[axis] for part in parts))
        places = (out.slice(axis, stop - part.shape[axis], stop) for part, stop in zip(parts, stops, strict=True))
        self.assemble(zip(places, parts, strict=True))
        return out

    def assemble(self, pieces: Iterable[tuple[View, View]]) -> None:
        """Fills a new buffer. Each piece is a part of it, and what goes there."""
        self._add(*(self._map(place, tensor(0), [part]) for place, part in pieces))

    def matmul(self, a: View, b: View, dtype: DType | None = None) -> View:
        """By NumPy's rules."""
        if not (a.rank and b.rank) or a.shape[-1] != b.shape[-min(b.rank, 2)]:
            raise InputError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
        if a.rank == 1:
            return self.matmul(a.unsqueeze(0), b, dtype).select(-min(b.rank, 2), 0)
        if b.rank == 1:
            return self.matmul(a, b.unsqueeze(1), dtype).select(-1, 0)
        batch, (m, k), n = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
        a, b, dtype = a.broadcast((*batch, m, k)), b.swap().broadcast((*batch, n, k)), dtype or a.dtype
        is_bytes = a.dtype in BYTES and b.dtype in BYTES and dtype is DType.i32
        is_outer = a.dtype in WIDE_FLOATS and not is_open(k) and k == 1
        if not (a.dtype in FLOATS or is_bytes) or not (a.size and b.size) or is_outer:
            products = self.map(Expr.__mul__, a.unsqueeze(-2), b.unsqueeze(-3), dtype=dtype)
            return self.reduce("row_sum", products, [-1]).select(-1, 0)
        if not any(b.strides[:-2]):  # one matrix for all, so the batch is only more rows
            a, b = self.reshape(a, (1, 1, -1, k)), b.without(range(len(batch))).unsqueeze(0, 1)
        else:
            runs = [extent for extent, _ in merge_axes(batch, [a.strides[:-2], b.strides[:-2]])]
            pair = batch if len(batch) == 2 else (prod(runs[:-1]), runs[-1])
            a, b = self.reshape(a, (*pair, m, k)), self.reshape(b, (*pair, n, k))
        out = self.new(dtype, (*a.shape[:3], n))
        precision = self.precisions.matmul if a.dtype is DType.f32 else None
        self.nodes.append(ContractionNode(self.name, out, ACC, (), a, b, precision=precision))
        return self.reshape(out, (*batch, m, n))

    def conv(self, x: View, w: View, windows: Sequence[Window], groups: int = 1) -> View:
        """Over one or two axes."""
        ranks_fit = x.rank == w.rank == len(windows) + 2
        if not ranks_fit or groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
            raise InputError(f"images of shape {x.shape} do not fit filters of shape {w.shape} in {groups} groups")
        while (padded := self.zero_padded.get(x)) and padded.axis >= 2:  # the kernel pads for free
            (x, axis, before, after), windows = padded, list(windows)
            own = windows[axis - 2]
            windows[axis - 2] = Window(own.stride, own.dilation, own.before + before, own.after + after)
        if x.rank == 3:
            return self.conv(x.unsqueeze(2), w.unsqueeze(2), [Window(), *windows], groups).select(2, 0)
        vertical, horizontal = windows
        positions = vertical.positions(x.shape[2], w.shape[2]), horizontal.positions(x.shape[3], w.shape[3])
        if any(count < 1 for count in positions):  # `min` would leave a guard on which side is the longer
            raise InputError(f"filters of shape {w.shape} are larger than the padded images, of shape {x.shape}")
        if not (x.size and w.size):
            return full((x.shape[0], w.shape[0], *positions), 0, x.dtype)
        if x.shape[1] > FEW_CHANNELS and not x.tensor.is_contiguous_along(1):
            x = self.copy(x, CHANNELS_LAST)
        out = self.new(x.dtype, (x.shape[0], w.shape[0], *positions), CHANNELS_LAST)
        precision = self.precisions.conv if x.dtype is DType.f32 else None
        self.nodes.append(ContractionNode(self.name, out, ACC, (), x, w, (vertical, horizontal), groups, precision))
        return out

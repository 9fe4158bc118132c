"""The code of a map or a reduce. Extents and most strides are run-time values, so a kernel serves many shapes.

The work is a list of units, and a task takes a run of them. A unit is one row, if vectors lie along rows,
and otherwise a piece of the last axis that is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from math import inf

from tilewright.backends.cpu.arguments import Form, StridedPointer, new_task, sizeless, unpack
from tilewright.backends.cpu.ir import F64, I64, Function, Number, Value, Variable
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.backends.cpu.vector_math import OPERATIONS, operate
from tilewright.dtypes import FLOATS, DType
from tilewright.ops.sweep import LONGEST_F32_SUM, Sweep
from tilewright.scalar.expr import READS, REDUCTIONS, Expr
from tilewright.scalar.kinds import is_real
from tilewright.sizes import factor_of

_IDENTITIES = {"add": (0, 0), "mul": (1, 1), "max": (-inf, -(2**63)), "min": (inf, 2**63 - 1)}  # real, integer


@dataclass(frozen=True)
class _Place:
    """A vector's indices. With a `count`, only so many of its lanes are inside the tensor."""

    indices: tuple[Value, ...]
    count: Value | None = None

    def moved(self, axis: int, index: Value) -> "_Place":
        return replace(self, indices=(*self.indices[:axis], index, *self.indices[axis + 1 :]))


def across_lanes(combine: Callable[..., Value], x: Value) -> Value:
    while (half := x.lanes // 2) > 1:
        x = combine(*(x.shuffle(x, range(first, first + half)) for first in (0, half)))
    return combine(*(x.function.emit("extract_element", x, I64(lane)) for lane in (0, 1)))


def _in_segments(combine: Callable[..., Value], x: Value, segment: int) -> Value:
    """Every lane gets the total of its segment."""
    members = ([lane - lane % segment + member for lane in range(x.lanes)] for member in range(segment))
    return reduce(combine, (x.shuffle(x, lanes) for lanes in members))


class _Emitter:
    """A value that is the same in all lanes stays a scalar until it meets a vector."""

    def __init__(self, f: Function, sweep: Sweep, lanes: int, segment: int, is_ragged: bool, is_long: bool) -> None:
        self.f, self.sweep, self.lanes, self.segment = f, sweep, lanes, segment
        self.is_ragged, self.is_long = is_ragged, is_long
        forms = [Form(t.dtype, tuple(s if s in (0, 1) else None for s in t.strides)) for t in sweep.tensors]
        self.views, _, words = unpack(f.arguments[0], forms, 0, len(sizes(sweep, 0, 0, 0)))
        rest = iter(words)
        self.units, self.units_per_task, self.piece = next(rest), next(rest), next(rest)
        self.arguments = [next(rest) for _ in sweep.arguments]
        self.extents = [next(rest) for _ in sweep.shape]
        self.limits = [[next(rest) for _ in tensor.shape[len(sweep.shape) :]] for tensor in sweep.tensors]

    def _locate(self, view: StridedPointer, place: _Place) -> tuple[StridedPointer, Number]:
        """A view from the first lane's element on, and the stride between lanes."""
        rank = len(place.indices)
        first = StridedPointer(view.base, view.strides[:rank]).at(*place.indices)
        return StridedPointer(first, view.strides[rank:]), view.strides[self.sweep.vector_axis]

    def _read(self, place: _Place, slot: int, lookups: list[Value]) -> Value:
        table, stride = self._locate(self.views[slot], place)
        dtype = self.sweep.real if table.base.dtype in FLOATS else DType.i64
        offset = self.f.constant(0)
        for index, limit, step in zip(lookups, self.limits[slot], table.strides, strict=True):
            offset += index.at_most(limit - 1).at_least(0) * step
        if offset.lanes == 1:
            return (table.base + offset).load(dtype, self.lanes if stride != 0 else 1, place.count, stride)
        lane = self.f.lane_numbers(self.lanes)
        return table.base.gather(
            dtype, offset + (lane if place.count is None else lane.at_most(place.count - 1)) * stride
        )

    def _scatter(self, place: _Place, slot: int, value: Value, index: Value) -> None:
        (table, stride), (limit,) = self._locate(self.views[slot], place), self.limits[slot]
        is_inside, offset = index.compare("==", index.at_most(limit - 1).at_least(0)), index * table.strides[0]
        if index.lanes == 1:
            with self.f.when(is_inside):
                self._store(place, table.base + offset, stride, value)
            return
        lane = self.f.lane_numbers(self.lanes)
        live = is_inside if place.count is None else is_inside & (lane < place.count)
        table.base.scatter(value.splat(self.lanes), offset + lane * stride, live)

    def _store(self, place: _Place, first: Pointer, stride: Number, value: Value) -> None:
        if stride == 0:
            first.store(value)
        else:
            first.store(value.splat(self.lanes), place.count, stride)

    def _emit(self, place: _Place, node: Expr, args: list[Value]) -> Value:
        if node.op in READS:
            return self._read(place, node.index, args)
        if node.op == "scatter":
            self._scatter(place, node.index, *args)
            return args[0]
        if node.op in ("store", "fault"):
            out, stride = self._locate(self.views[node.index], place)
            if node.op == "fault":
                self._report(place, out, args[0])
            else:
                self._store(place, out.base, stride, args[0])
            return args[0]
        if node.op == "int":
            return self.f.constant(node.index)
        if node.op == "argument":
            return self.arguments[node.index]
        if node.op == "const":
            return self.f.constant(node.value, STORAGE[self.sweep.real])
        lanes = max(arg.lanes for arg in args)
        return operate(node, [arg.splat(lanes) for arg in args], STORAGE[self.sweep.real])

    def _vectors(self, place: _Place, start: Number, stop: Value) -> Iterator[_Place]:
        """Emits its caller's loop body for the whole vectors, and again for a last, partial one."""
        axis = self.sweep.vector_axis
        whole = stop - stop % self.lanes if self.is_ragged else stop
        with self.f.loop(start, whole, self.lanes) as index:
            yield place.moved(axis, index)
        if self.is_ragged:
            with self.f.when(whole < stop):
                yield replace(place.moved(axis, whole), count=stop - whole)

    def _row(self, place: _Place, axis: int) -> Iterator[_Place]:
        if axis == len(self.extents):
            yield place
        elif axis == self.sweep.vector_axis:
            yield from self._vectors(place, 0, self.extents[axis])
        else:
            with self.f.loop(0, self.extents[axis]) as index:
                yield from self._row(place.moved(axis, index), axis + 1)

    def _identity(self, reduction: Expr) -> Value:
        op = REDUCTIONS[reduction.op]
        real, integer = _IDENTITIES[op]
        if not is_real(reduction, self.sweep.inputs):
            return self.f.constant(integer, I64, self.lanes)
        return self.f.constant(real, F64 if self.is_long and op == "add" else STORAGE[self.sweep.real], self.lanes)

    def _walk(self, start: _Place, reductions: Sequence[Expr], body: Callable[[_Place], list[Value]]) -> list[Value]:
        f, is_along_row = self.f, self.sweep.vector_axis >= self.sweep.kept_rank
        combines = [OPERATIONS[REDUCTIONS[node.op]] for node in reductions]
        identities = [self._identity(node) for node in reductions]
        totals = [Variable(identity) for identity in identities]
        for place in self._row(start, self.sweep.kept_rank):
            for combine, identity, total, value in zip(combines, identities, totals, body(place), strict=False):
                value = value.splat(self.lanes)
                if value.element != identity.element:
                    value = value.convert("fpext", identity.element)
                if is_along_row and place.count is not None:
                    value = (f.lane_numbers(self.lanes) < place.count).select(value, identity)
                total.set(combine(total.get(), value))
        wholes = (
            across_lanes(combine, total.get()) if is_along_row else _in_segments(combine, total.get(), self.segment)
            for combine, total in zip(combines, totals, strict=True)
        )
        return [whole.convert("fptrunc", STORAGE[self.sweep.real]) if whole.is_float else whole for whole in wholes]

    def _report(self, place: _Place, out: StridedPointer, value: Value) -> None:
        value = value.splat(self.lanes)
        if place.count is not None:
            value = (self.f.lane_numbers(self.lanes) < place.count).select(value, 0)
        with self.f.when(value.compare("!=", 0).any()):
            out.base.store(across_lanes(lambda x, y: x.compare("!=", 0).select(x, y), value))

    def _evaluate(self, start: _Place) -> None:
        self.sweep.trace(start, self._emit, partial(self._walk, start))

    def task(self, number: Value) -> None:
        f, sweep, first = self.f, self.sweep, number * self.units_per_task
        with f.loop(first, (first + self.units_per_task).at_most(self.units)) as unit:
            start = _Place((f.constant(0),) * len(self.extents))
            for axis in reversed(range(sweep.kept_rank)):
                count = self.extents[axis].blocks_of(self.piece) if axis == sweep.vector_axis else self.extents[axis]
                start, unit = start.moved(axis, unit % count if axis else unit), unit // count
            if sweep.vector_axis >= sweep.kept_rank:
                self._evaluate(start)
            else:
                left = start.indices[sweep.vector_axis] * self.piece
                for place in self._vectors(start, left, (left + self.piece).at_most(self.extents[sweep.vector_axis])):
                    self._evaluate(place)


def sizes(sweep: Sweep, units: int, units_per_task: int, piece: int) -> list[int]:
    limits = (extent for tensor in sweep.tensors for extent in tensor.shape[len(sweep.shape) :])
    return [units, units_per_task, piece, *sweep.arguments, *sweep.shape, *limits]


@cache
def _pattern_source(pattern: Sweep, lanes: int, segment: int, is_ragged: bool, is_long: bool) -> str:
    with new_task("sweep") as f:
        _Emitter(f, pattern, lanes, segment, is_ragged, is_long).task(f.arguments[1])
    return f.source


def source(sweep: Sweep, lanes: int, segment: int) -> str:
    """Where vectors lie across rows, each `segment` of neighbouring lanes belongs to one row."""
    inputs, outputs = (tuple(map(sizeless, tensors)) for tensors in (sweep.inputs, sweep.outputs))
    shape, arguments = (2,) * len(sweep.shape), (0,) * len(sweep.arguments)
    pattern = replace(sweep, shape=shape, outputs=outputs, inputs=inputs, arguments=arguments)
    terms = sweep.row_length // (lanes if sweep.vector_axis >= sweep.kept_rank else 1)
    extent = sweep.shape[sweep.vector_axis]
    return _pattern_source(pattern, lanes, segment, factor_of(extent) % lanes > 0, terms > LONGEST_F32_SUM)

"""A product in a task. All of `b` waits in L2, while strips of `a` pass through L1 and the matmul's microkernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple

from tilewright.backends.cpu.blocked.microkernel import Code, Microtile, Panel, prefetch_rows
from tilewright.backends.cpu.ir import BIT, F32, Number, Value, Variable
from tilewright.backends.cpu.memory import Pointer, as_stored
from tilewright.backends.cpu.packing import pack, transposed
from tilewright.backends.cpu.tiles.vectors import Place, Vectors
from tilewright.dtypes import DType
from tilewright.scalar import expr
from tilewright.tile.program import NOWHERE


class Slice(NamedTuple):
    """An operand where it lies in its tensor, and whether all of it is inside."""

    first: Pointer
    down: Number
    across: Number
    is_inside: Value


class Product:
    def __init__(self, task: Vectors, position: int) -> None:
        self.task, self.f, self.homes, self.position = task, task.f, task.homes, position
        self.dot, self.b = task.program[position], task.program[task.program[position].args[1]]
        self.mr, self.nr = self.homes.microshapes[position]
        self.rows, self.depth, self.columns = map(task.count, (self.dot.axes[0], *self.b.axes))
        self.result = self.homes.accumulators.get(position, position)

    def slice(self, side: int) -> Slice | None:
        """None unless the operand is loaded for this product alone, and needs no rounding."""
        task, operand, is_inside = self.task, self.dot.args[side], self.f.constant(1, BIT)
        load = task.program[operand]
        is_plain = load.op == "load" and not load.text and {0, 1} <= set(load.along)
        if not is_plain or operand not in self.homes.inlined or self.dot.text not in (DType.f32, load.dtype):
            return None
        starts, tensor = [task.value(index, task.scalar_place()) for index in load.args], task.tensors[load.number]
        for first, along, extent in zip(starts, load.along, task.extents_of(load), strict=True):
            last = first + (0 if along == NOWHERE else task.count(load.axes[along]) - 1)
            is_inside &= first.within(extent) & last.within(extent)
        down, across = (tensor.strides[load.along.index(along)] for along in (0, 1))
        return Slice(tensor.at(*starts), down, across, is_inside)

    def next_strip(self, a: Slice, top: Value) -> Pointer:
        """After the last, a loop over depth would come back to the top."""
        following = a.first + (top + self.mr) * a.down
        return following.unless(top + self.mr >= self.rows, a.first + self.depth)

    def place_addend(self, top: Value, height: Value) -> None:
        task, dot = self.task, self.dot
        if dot.args[2:] not in ((), (self.result,)):
            with self.f.loop(top, top + height) as row:
                for place in task.vectors(dot.axes, row):
                    task.home(self.result, place).store(task.value(dot.args[2], place).splat(place.lanes))

    def prefetcher(self, a: Slice | None, top: Value) -> Callable[[Value], None]:
        if a is None or a.across != 1:
            return lambda k: None
        return partial(prefetch_rows, self.next_strip(a, top), a.down, self.mr)

    def microtile(self) -> Microtile:
        return Microtile(self.f, Code((), DType.f32, self.homes.lanes, self.mr, self.nr, expr.tensor(0), 0))

    def _add(self, row: Value, column: Value, sums: Value) -> None:
        cell = self.task.row_of(self.result, row) + column
        cell.store(sums + cell.load(DType.f32, sums.lanes) if self.dot.args[2:] else sums)

    def add_microtile(self, top: Value, left: Value, microtile: Microtile) -> None:
        for i, sums in enumerate(microtile.sums):
            for column, total in zip(microtile.columns, sums, strict=True):
                self._add(top + i, left + column, total.get())


class FmaProduct(Product):
    def _factor(self, side: int, place: Place) -> Value:
        operand, rounding = self.dot.args[side], DType(self.dot.text)
        values = self.task.value(operand, place).splat(place.lanes)
        return values if self.task.program[operand].dtype is rounding else as_stored(values, rounding, DType.f32)

    def _panel(self, column: Value) -> Panel:
        return Panel(self.task.start_of((self.position, 1)) + column * self.homes.extents(self.b.axes)[0], self.nr)

    def _strips(self) -> Iterator[tuple[Value, Sequence[Pointer]]]:
        """Emits its caller's loop body for each mr rows, once `a` and any addend are in place there."""
        f, task, dot, in_place = self.f, self.task, self.dot, self.homes.is_read_in_place(self.position, 0)
        with f.loop(0, self.rows, self.mr) as top:
            height = (self.rows - top).at_most(self.mr)
            with f.loop(0, height) as row:
                for place in () if in_place else task.vectors(task.program[dot.args[0]].axes, top + row):
                    (task.row_of((self.position, 0), row) + place.at[1]).store(self._factor(0, place))
            self.place_addend(top, height)
            home, first = (dot.args[0], top) if in_place else ((self.position, 0), task.zero)
            yield top, [task.row_of(home, first + i) for i in range(self.mr)]

    def _multiply(self, panel_at: Callable[[Value], Panel]) -> None:
        a = self.slice(0)
        for top, strip in self._strips():
            prefetch = self.prefetcher(a, top)
            with self.f.loop(0, self.columns, self.nr) as left:
                microtile = self.microtile()
                microtile.multiply(strip, panel_at(left), self.depth, prefetch)
                self.add_microtile(top, left, microtile)

    def _multiply_along_k(self, first: Pointer, pitch: Number) -> None:
        """A vector of sums for each of a few columns, which are then added across."""
        f, lanes = self.f, self.homes.lanes
        for top, strip in self._strips():
            with f.loop(0, self.columns, lanes) as left:
                columns = [first + (left + lane).at_most(self.columns - 1) * pitch for lane in range(lanes)]
                for i, row in enumerate(strip):
                    sums = [Variable(f.constant(0, F32, lanes)) for _ in columns]
                    with f.loop(0, self.depth, lanes) as k:
                        values = (row + k).load(DType.f32, lanes)
                        for column, total in zip(columns, sums, strict=True):
                            total.set(values.fma((column + k).load(DType.f32, lanes), total.get()))
                    self._add(top + i, left, reduce(add, transposed([total.get() for total in sums])))

    def _pack_b(self) -> None:
        with self.f.loop(0, self.depth) as k, self.f.loop(0, self.columns, self.nr) as column:
            (self._panel(column).start + k * self.nr).store(self._factor(1, Place((k, column), 1, self.nr)))

    def emit(self) -> None:
        """A slice that lies inside its tensor is turned square by square, or, for one strip, is not copied at all."""
        f, b, lanes = self.f, self.slice(1), self.homes.lanes
        if b is not None and 1 in (b.down, b.across) and self.homes.extents(self.dot.axes)[0] <= self.mr:
            rest = self.columns % self.nr if b.across == 1 else self.depth % lanes
            for is_direct in f.either(b.is_inside & rest.compare("==", 0)):
                if not is_direct:
                    self._pack_b()
                    self._multiply(self._panel)
                elif b.across == 1:
                    self._multiply(lambda left: Panel(b.first + left, b.down))
                else:
                    self._multiply_along_k(b.first, b.across)
            return
        if b is not None and b.down == 1 != b.across:
            for turns in f.either(b.is_inside):
                if not turns:
                    self._pack_b()
                    continue
                with f.loop(0, self.columns, self.nr) as column:
                    shape = self.depth, (self.columns - column).at_most(self.nr)
                    pack(b.first + column * b.across, (1, b.across), shape, self._panel(column).start, self.nr, lanes)
        else:
            self._pack_b()
        self._multiply(self._panel)

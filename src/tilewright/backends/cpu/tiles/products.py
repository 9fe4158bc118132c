"""A product in a task. All of `b` waits in L2, while strips of `a` pass through L1 and the matmul's microkernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

from tilewright.backends.cpu.blocked.microkernel import Code, Microtile, Panel
from tilewright.backends.cpu.ir import BIT, F32, Value, Variable
from tilewright.backends.cpu.memory import Pointer, as_stored
from tilewright.backends.cpu.packing import pack, transposed
from tilewright.backends.cpu.tiles.vectors import Place, Vectors
from tilewright.dtypes import DType
from tilewright.scalar import expr
from tilewright.tile.pipeline.placement import dense_side
from tilewright.tile.program import NOWHERE


class Product:
    def __init__(self, task: Vectors, position: int) -> None:
        self.task, self.f, self.homes, self.position = task, task.f, task.homes, position
        self.dot, self.b = task.program[position], task.program[task.program[position].args[1]]
        self.mr, self.nr = self.homes.microshapes[position]
        self.rows, self.depth, self.columns = map(task.count, (self.dot.axes[0], *self.b.axes))
        self.result = self.homes.accumulators.get(position, position)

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
            with f.loop(top, (top + self.mr).at_most(self.rows)) as row:
                for place in () if in_place else task.vectors(task.program[dot.args[0]].axes, row):
                    (task.row_of((self.position, 0), row - top) + place.at[1]).store(self._factor(0, place))
                for place in task.vectors(dot.axes, row) if dot.args[2:] not in ((), (self.result,)) else ():
                    task.home(self.result, place).store(task.value(dot.args[2], place).splat(place.lanes))
            home, first = (dot.args[0], top) if in_place else ((self.position, 0), task.zero)
            yield top, [task.row_of(home, first + i) for i in range(self.mr)]

    def _add(self, row: Value, column: Value, sums: Value) -> None:
        cell = self.task.row_of(self.result, row) + column
        cell.store(sums + cell.load(DType.f32, sums.lanes) if self.dot.args[2:] else sums)

    def _multiply(self, panel_at: Callable[[Value], Panel]) -> None:
        code = Code((), DType.f32, self.homes.lanes, self.mr, self.nr, expr.tensor(0), 0)
        for top, strip in self._strips():
            with self.f.loop(0, self.columns, self.nr) as left:
                microtile = Microtile(self.f, code)
                microtile.multiply(strip, panel_at(left), self.depth)
                for i, sums in enumerate(microtile.sums):
                    for column, total in zip(microtile.columns, sums, strict=True):
                        self._add(top + i, left + column, total.get())

    def _multiply_along_k(self, first: Pointer, pitch: Value) -> None:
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

    def _slice(self) -> tuple[Pointer, tuple[Value, Value], Value]:
        """Where `b` starts in its tensor, its strides, and whether all of it lies inside."""
        task, b, is_inside = self.task, self.b, self.f.constant(1, BIT)
        starts, tensor = [task.value(index, task.scalar_place()) for index in b.args], task.tensors[b.number]
        for first, side, extent in zip(starts, b.along, task.extents_of(b), strict=True):
            last = first + (0 if side == NOWHERE else task.count(b.axes[side]) - 1)
            is_inside &= first.within(extent) & last.within(extent)
        down, across = (self.f.constant(tensor.strides[b.along.index(side)]) for side in (0, 1))
        return tensor.at(*starts), (down, across), is_inside

    def emit(self) -> None:
        """A slice that lies inside its tensor is turned square by square, or, for one strip, is not copied at all."""
        f, b, homes, program = self.f, self.b, self.homes, self.task.program
        is_slice = b.op == "load" and not b.text and {0, 1} <= set(b.along) and self.dot.args[1] in homes.inlined
        dense = dense_side(program, b) if is_slice and self.dot.text in (DType.f32, b.dtype) else None
        is_one_strip = homes.extents(self.dot.axes)[0] <= self.mr
        if dense is not None and is_one_strip and program.tensors[b.number].strides[b.along.index(dense)] == 1:
            first, (down, across), is_inside = self._slice()
            rest = self.columns % self.nr if dense else self.depth % homes.lanes
            for is_direct in f.either(is_inside & rest.compare("==", 0)):
                if not is_direct:
                    self._pack_b()
                    self._multiply(self._panel)
                elif dense:
                    self._multiply(lambda left: Panel(first + left, down))
                else:
                    self._multiply_along_k(first, across)
            return
        if dense == 0:
            first, (_, across), is_inside = self._slice()
            for turns in f.either(is_inside):
                if not turns:
                    self._pack_b()
                    continue
                with f.loop(0, self.columns, self.nr) as column:
                    shape = self.depth, (self.columns - column).at_most(self.nr)
                    pack(first + column * across, (1, across), shape, self._panel(column).start, self.nr, homes.lanes)
        else:
            self._pack_b()
        self._multiply(self._panel)

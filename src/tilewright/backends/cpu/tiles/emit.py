"""A tile program as one task's LLVM IR. Loops run to their true counts, so nothing past an edge needs a mask."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.blocked.microkernel import Code, Microtile, Panel
from tilewright.backends.cpu.ir import BIT, F32, I32, I64, Function, Value, Variable
from tilewright.backends.cpu.memory import STORAGE, Pointer, as_stored
from tilewright.backends.cpu.packing import pack
from tilewright.backends.cpu.sweep_code import across_lanes
from tilewright.backends.cpu.tiles.accesses import VectorAccess
from tilewright.backends.cpu.tiles.homes import Homes, held_type, vector_side
from tilewright.backends.cpu.vector_math import OPERATIONS
from tilewright.dtypes import DType
from tilewright.scalar import expr, functions
from tilewright.tile.meaning import identity
from tilewright.tile.pipeline.placement import dense_side
from tilewright.tile.program import NOWHERE, SCALAR, UNIT, Axes, TileNode, TileProgram

_COMPOSITE = {"floor_divide": functions.floor_quotient, "modulo": functions.modulo}


@dataclass(frozen=True)
class _Place:
    """A vector's first element in its tile, and the values that have been computed there."""

    at: tuple[Value, Value]
    side: int
    lanes: int
    known: dict[int, Value] = field(default_factory=dict)


def sizes(program: TileProgram) -> list[int]:
    extents = (extent for tensor in program.tensors for extent in tensor.shape)
    return [*(program[position].word for position in program.find("size", "parameter")), *extents]


class _Emitter:
    """A value that is the same in all lanes stays a scalar until it meets a vector."""

    def __init__(self, f: Function, homes: Homes) -> None:
        self.f, self.homes, self.program = f, homes, (program := homes.program)
        forms = [Form(t.dtype, tuple(s if s in (0, 1) else None for s in t.strides)) for t in program.tensors]
        self.tensors, self.arguments, words = unpack(f.arguments[0], forms, program.scalars, len(sizes(program)))
        rest = iter(words)
        self.scalars = {position: next(rest) for position in program.find("size", "parameter")}
        self.extents = [[next(rest) for _ in tensor.shape] for tensor in program.tensors]
        self.carries: dict[int, Variable] = {}
        self.counts: dict[int, Value] = {}
        self.zero = f.constant(0)

    def count(self, axis: int) -> Value:
        return self.f.constant(-axis) if axis < 0 else self.counts[axis]

    def start_of(self, key: object) -> Pointer:
        scratch = Pointer(self.f.arguments[2], DType.u8) + self.homes.regions[key].address
        return scratch.to(self.homes.tiles[key].dtype)

    def row_of(self, key: object, row: Value) -> Pointer:
        return self.start_of(key) + row * self.homes.tiles[key].shape[1]

    def home(self, position: int, place: _Place) -> Pointer:
        axes, (row, column) = self.program[position].axes, place.at
        if UNIT in axes:
            return self.start_of(position) + (column if vector_side(axes) else row)
        return self.row_of(position, row) + column

    def value(self, position: int, place: _Place) -> Value:
        node = self.program[position]
        if position in self.homes.inlined:
            if position not in place.known:
                place.known[position] = self.evaluate(position, place)
            return place.known[position]
        if node.axes == SCALAR:
            return self.carries[position].get() if node.op == "carry" else self.scalars[position]
        return self.home(position, place).load(
            held_type(node.dtype), 1 if node.axes[place.side] == UNIT else place.lanes
        )

    def extents_of(self, access: TileNode) -> list[Value]:
        extents = self.extents[access.number]
        return [*extents[:-1], extents[-1] * 2] if access.text else extents

    def access(self, node: TileNode, place: _Place) -> VectorAccess:
        starts = (self.value(index, place) for index in node.indices)
        indices = [at if side == NOWHERE else at + place.at[side] for at, side in zip(starts, node.along, strict=True)]
        running = node.along.index(place.side) if place.side in node.along else None
        lanes = 1 if node.axes[place.side] == UNIT else place.lanes
        return VectorAccess(self.tensors[node.number], self.extents_of(node), indices, running, lanes, node.text)

    def evaluate(self, position: int, place: _Place) -> Value:
        f, node = self.f, self.program[position]
        match node.op:
            case "int":
                return f.constant(node.number)
            case "real":
                return f.constant(float(node.text), F32)
            case "size":
                return self.scalars[position]
            case "parameter":
                return self.scalars[position].convert("trunc", I32).convert("bitcast", F32)
            case "scalar":
                is_real = node.dtype is DType.f32
                return self.arguments[node.number].convert(*(("fptrunc", F32) if is_real else ("fptosi", I64)))
            case "iota":
                side = vector_side(node.axes)
                return f.lane_numbers(place.lanes) + place.at[side] if side == place.side else place.at[side]
            case "load":
                return self.access(node, place).load(held_type(node.dtype))
        args = [self.value(arg, place) for arg in node.args]
        args = [arg.splat(max(other.lanes for other in args)) for arg in args]
        match node.op:
            case "broadcast":
                return args[0]
            case "cast":
                return as_stored(args[0], node.dtype, DType.f32)
            case "to_real":
                return args[0].convert("sitofp", F32)
            case op if op in _COMPOSITE:
                definition = _COMPOSITE[op](expr.tensor(0), expr.tensor(1))
                result: Value = expr.interpret(
                    definition, OPERATIONS, lambda leaf: args[leaf.index] if leaf.op == "tensor" else args[0].like(0)
                )
                return result
        return OPERATIONS[node.op](*args)

    def lanes_along(self, axis: int) -> int:
        """Two registers at a time hide the latency of a reduction."""
        return self.homes.lanes * (2 if self.homes.extents((UNIT, axis))[1] > self.homes.lanes else 1)

    def vectors(self, axes: Axes, row: Value) -> Iterator[_Place]:
        """Emits its caller's loop body for each vector of a row, or of a tile that is one column."""
        side = vector_side(axes)
        lanes = 1 if axes == SCALAR else self.lanes_along(axes[side])
        with self.f.loop(0, self.count(axes[side]), lanes) as index:
            yield _Place((row, index) if side else (index, self.zero), side, lanes)

    def rows(self, axes: Axes) -> Iterator[Value]:
        with self.f.loop(0, self.count(axes[0]) if vector_side(axes) else 1) as row:
            yield row

    def sweep(self, axes: Axes) -> Iterator[_Place]:
        for row in self.rows(axes):
            yield from self.vectors(axes, row)

    def scalar_place(self) -> _Place:
        return _Place((self.zero, self.zero), 0, 1)

    def assign(self, target: int, source: int) -> None:
        """`target` is a carry, or `source` itself."""
        compute = self.evaluate if target == source else self.value
        if self.program[target].axes != SCALAR:
            for place in self.sweep(self.program[target].axes):
                self.home(target, place).store(compute(source, place).splat(place.lanes))
        elif target == source:
            self.scalars[target] = self.evaluate(source, self.scalar_place())
        else:
            value = self.value(source, self.scalar_place())
            self.carries.setdefault(target, Variable(value)).set(value)

    def store(self, node: TileNode) -> None:
        for place in self.sweep(node.axes):
            left = self.count(node.axes[place.side]) - place.at[place.side]
            self.access(node, place).store(self.value(node.args[-1], place), left)

    def transpose(self, position: int) -> None:
        (source,) = self.program[position].args
        for place in self.sweep(axes := self.program[source].axes):
            values = self.value(source, place).splat(place.lanes)
            target = self.home(position, _Place(place.at[::-1], 0, 1))
            if UNIT in axes:
                target.store(values)
            else:
                target.store(values, self.count(axes[1]) - place.at[1], self.homes.tiles[position].shape[1])

    def reduce(self, position: int) -> None:
        f, node = self.f, self.program[position]
        axes, combine = self.program[node.args[0]].axes, OPERATIONS[node.text]
        lanes = self.lanes_along(axes[vector_side(axes)])
        start = f.constant(identity(node.text, node.dtype), STORAGE[node.dtype], lanes)
        if node.number != vector_side(axes):
            for place in self.vectors(axes, self.zero):
                total = Variable(start)
                for row in self.rows(axes):
                    total.set(
                        combine(
                            total.get(), self.value(node.args[0], _Place((row, place.at[1]), 1, lanes)).splat(lanes)
                        )
                    )
                self.home(position, place).store(total.get())
            return
        result = Variable(f.constant(0, start.element))
        for row in self.rows(axes):
            total = Variable(start)
            for place in self.vectors(axes, row):
                values, left = (
                    self.value(node.args[0], place).splat(lanes),
                    self.count(axes[place.side]) - place.at[place.side],
                )
                for is_whole in f.either(left >= lanes):
                    live = values if is_whole else (f.lane_numbers(lanes) < left).select(values, start)
                    total.set(combine(total.get(), live))
            result.set(across_lanes(combine, total.get()))
            if node.axes != SCALAR:
                (self.start_of(position) + row).store(result.get())
        self.scalars[position] = result.get()

    def factor(self, dot: TileNode, side: int, place: _Place) -> Value:
        values = self.value(dot.args[side], place).splat(place.lanes)
        return (
            values if self.program[dot.args[side]].dtype == dot.text else as_stored(values, DType(dot.text), DType.f32)
        )

    def pack_b(self, position: int) -> None:
        """A transposed slice that lies inside its tensor is turned square by square."""
        f, dot, lanes = self.f, self.program[position], self.homes.lanes
        b, nr, start = self.program[dot.args[1]], self.homes.microshapes[position].nr, self.start_of((position, 1))
        (depth, columns), panel_pitch = map(self.count, b.axes), self.homes.extents(b.axes)[0]
        is_slice = b.op == "load" and not b.text and {0, 1} <= set(b.along) and dot.args[1] in self.homes.inlined
        may_turn, is_inside = (
            is_slice and dense_side(self.program, b) == 0 and dot.text in (DType.f32, b.dtype),
            f.constant(1, BIT),
        )
        if may_turn:
            starts, tensor = [self.value(index, self.scalar_place()) for index in b.args], self.tensors[b.number]
            for first, side, extent in zip(starts, b.along, self.extents_of(b), strict=True):
                is_inside &= first.within(extent) & (
                    first + (0 if side == NOWHERE else self.count(b.axes[side]) - 1)
                ).within(extent)
        for turns in f.either(is_inside) if may_turn else [False]:
            if turns:
                strides = tensor.strides[b.along.index(0)], tensor.strides[b.along.index(1)]
                with f.loop(0, columns, nr) as column:
                    source, shape = tensor.at(*starts) + column * strides[1], (depth, (columns - column).at_most(nr))
                    pack(source, strides, shape, start + column * panel_pitch, nr, lanes)
                continue
            with f.loop(0, depth) as k, f.loop(0, columns, nr) as column:
                (start + column * panel_pitch + k * nr).store(self.factor(dot, 1, _Place((k, column), 1, nr)))

    def multiply(self, position: int) -> None:
        """All of `b` waits in L2, while strips of `a` pass through L1."""
        f, dot, homes = self.f, self.program[position], self.homes
        (mr, nr), result = homes.microshapes[position], homes.accumulators.get(position, position)
        a_axes, in_place = self.program[dot.args[0]].axes, homes.is_read_in_place(position, 0)
        (rows, depth), code = map(self.count, a_axes), Code((), DType.f32, homes.lanes, mr, nr, expr.tensor(0), 0)
        self.pack_b(position)
        with f.loop(0, rows, mr) as top:
            with f.loop(top, (top + mr).at_most(rows)) as row:
                for place in () if in_place else self.vectors(a_axes, row):
                    (self.row_of((position, 0), row - top) + place.at[1]).store(self.factor(dot, 0, place))
                for place in self.vectors(dot.axes, row) if dot.args[2:] not in ((), (result,)) else ():
                    self.home(result, place).store(self.value(dot.args[2], place).splat(place.lanes))
            strip = [
                self.row_of(dot.args[0], top + i) if in_place else self.row_of((position, 0), f.constant(i))
                for i in range(mr)
            ]
            with f.loop(0, self.count(dot.axes[1]), nr) as left:
                microtile = Microtile(f, code)
                panel = Panel(self.start_of((position, 1)) + left * homes.extents(a_axes)[1], nr)
                microtile.multiply(strip, panel, depth)
                for i, sums in enumerate(microtile.sums):
                    for column, total in zip(microtile.columns, sums, strict=True):
                        cell = self.row_of(result, top + i) + left + column
                        cell.store(total.get() + cell.load(DType.f32, homes.lanes) if dot.args[2:] else total.get())

    def step_to(self, loop: int, start: Value) -> None:
        node = self.program[loop]
        stop = self.value(node.args[1], self.scalar_place())
        self.scalars[loop], self.counts[loop] = start, (stop - start).at_most(node.number)

    def loop(self, loop: int) -> None:
        node, carried = self.program[loop], self.program.carried[loop]
        for carry in carried:
            self.assign(carry, self.program[carry].args[0])
        start, stop = (self.value(bound, self.scalar_place()) for bound in node.args)
        with self.f.loop(start, stop, node.number) as index:
            self.step_to(loop, index)
            self.body(loop)
            for carry, following in carried.items():
                if following not in self.homes.accumulators:
                    self.assign(carry, following)

    def body(self, scope: int) -> None:
        statements = {"loop": self.loop, "dot": self.multiply, "reduce": self.reduce, "transpose": self.transpose}
        for position in self.program.body(scope):
            node = self.program[position]
            if node.op == "store":
                self.store(node)
            elif node.op in statements:
                statements[node.op](position)
            elif node.op != "parallel" and position not in self.homes.inlined:
                self.assign(position, position)

    def task(self, number: Value) -> None:
        """The last axis goes fastest, and each goes backwards, since a causal loop is longest at the end."""
        for axis in reversed(self.program.find("parallel")):
            node = self.program[axis]
            self.assign(node.args[1], node.args[1])
            count = self.scalars[node.args[1]].blocks_of(node.number)
            self.step_to(axis, (count - 1 - number % count) * node.number)
            number //= count
        self.body(NOWHERE)


def source(homes: Homes) -> str:
    with new_task("tiles") as f:
        _Emitter(f, homes).task(f.arguments[1])
    return f.source

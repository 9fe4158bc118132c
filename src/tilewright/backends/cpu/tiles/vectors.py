"""One vector of a tile, as LLVM IR, and the loops over a tile's vectors."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.backends.cpu.arguments import Form, unpack
from tilewright.backends.cpu.ir import F32, I32, I64, Function, Value, Variable
from tilewright.backends.cpu.memory import Pointer, as_stored
from tilewright.backends.cpu.tiles.accesses import VectorAccess
from tilewright.backends.cpu.tiles.homes import Homes, held_type, vector_side
from tilewright.backends.cpu.vector_math import OPERATIONS
from tilewright.dtypes import DType
from tilewright.scalar import expr, functions
from tilewright.tile.program import NOWHERE, SCALAR, UNIT, Axes, TileNode, TileProgram

_COMPOSITE = {"floor_divide": functions.floor_quotient, "modulo": functions.modulo}


@dataclass(frozen=True)
class Place:
    """A vector's first element in its tile, and the values that have been computed there."""

    at: tuple[Value, Value]
    side: int
    lanes: int
    known: dict[int, Value] = field(default_factory=dict)


def sizes(program: TileProgram) -> list[int]:
    extents = (extent for tensor in program.tensors for extent in tensor.shape)
    return [*(program[position].word for position in program.find("size", "parameter")), *extents]


class Vectors:
    """A value that is the same in all lanes stays a scalar until it meets a vector.

    The comparisons that are `narrow` have integers that fit in 32 bits.
    """

    def __init__(self, f: Function, homes: Homes, narrow: frozenset[int]) -> None:
        self.f, self.homes, self.program = f, homes, (program := homes.program)
        forms = [Form(t.dtype, tuple(s if s in (0, 1) else None for s in t.strides)) for t in program.tensors]
        self.tensors, self.arguments, words = unpack(f.arguments[0], forms, program.scalars, len(sizes(program)))
        rest = iter(words)
        self.scalars = {position: next(rest) for position in program.find("size", "parameter")}
        self.extents = [[next(rest) for _ in tensor.shape] for tensor in program.tensors]
        self.carries: dict[int, Variable] = {}
        self.counts: dict[int, Value] = {}
        self.zero, self.narrow = f.constant(0), narrow

    def count(self, axis: int) -> Value:
        return self.f.constant(-axis) if axis < 0 else self.counts[axis]

    def start_of(self, key: object) -> Pointer:
        scratch = Pointer(self.f.arguments[2], DType.u8) + self.homes.regions[key].address
        return scratch.to(self.homes.tiles[key].dtype)

    def row_of(self, key: object, row: Value) -> Pointer:
        return self.start_of(key) + row * self.homes.tiles[key].shape[1]

    def home(self, position: int, place: Place) -> Pointer:
        axes, (row, column) = self.program[position].axes, place.at
        if UNIT in axes:
            return self.start_of(position) + (column if vector_side(axes) else row)
        return self.row_of(position, row) + column

    def value(self, position: int, place: Place) -> Value:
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

    def access(self, node: TileNode, place: Place) -> VectorAccess:
        starts = (self.value(index, place) for index in node.indices)
        indices = [at if side == NOWHERE else at + place.at[side] for at, side in zip(starts, node.along, strict=True)]
        running = node.along.index(place.side) if place.side in node.along else None
        lanes = 1 if node.axes[place.side] == UNIT else place.lanes
        return VectorAccess(self.tensors[node.number], self.extents_of(node), indices, running, lanes, node.text)

    def evaluate(self, position: int, place: Place) -> Value:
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
            case _ if position in self.narrow:
                args = [arg.convert("trunc", I32) for arg in args]  # twice the lanes to a register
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

    def vectors(self, axes: Axes, row: Value) -> Iterator[Place]:
        """Emits its caller's loop body for each vector of a row, or of a tile that is one column."""
        side = vector_side(axes)
        lanes = 1 if axes == SCALAR else self.lanes_along(axes[side])
        with self.f.loop(0, self.count(axes[side]), lanes) as index:
            yield Place((row, index) if side else (index, self.zero), side, lanes)

    def rows(self, axes: Axes) -> Iterator[Value]:
        with self.f.loop(0, self.count(axes[0]) if vector_side(axes) else 1) as row:
            yield row

    def sweep(self, axes: Axes) -> Iterator[Place]:
        for row in self.rows(axes):
            yield from self.vectors(axes, row)

    def scalar_place(self) -> Place:
        return Place((self.zero, self.zero), 0, 1)

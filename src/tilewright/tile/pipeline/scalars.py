"""A tile program's scalars as a routine's values, for machines with a scalar processor beside their tile units.

Loop bounds and addresses are computed there. So are a gather's indices, a row or an element at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from itertools import count
from math import isinf, isnan
from typing import Any, Literal, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.dtypes import FLOATS
from tilewright.errors import PlanError
from tilewright.ops.tensor import ceil_div
from tilewright.tile.passes.ranges import integer_ranges
from tilewright.tile.passes.scalar_unit import ON_INTEGERS, ON_REALS, SYMBOLS, choose, computable, on_scalar_unit
from tilewright.tile.pipeline.order import TileOrder
from tilewright.tile.program import LOOPS, NOWHERE, UNIT, TileNode, TileProgram
from tilewright.tile.values import Call, Instruction, Int, IntValue, apply, maximum, minimum


def real(value: float) -> Call:
    """A float, as C++ spells it."""
    with np.errstate(over="ignore"):
        held = np.float32(value)
    text = '__builtin_nanf("")' if isnan(held) else f"{held!s}f"
    text = f"{'-' if held < 0 else ''}__builtin_inff()" if isinf(held) else text
    return Instruction(lambda: text, lambda _: held)()


def all_of(*conditions: Int) -> Int:
    if not all(each for each in conditions if not isinstance(each, IntValue)):
        return 0
    unknown: list[Int] = [each for each in conditions if isinstance(each, IntValue)]
    return reduce(lambda first, second: apply("&&", first, second), unknown) if unknown else 1


class Cell:
    """An integer variable that is assigned again. Each processor that runs the routine has its own."""

    def __init__(self, name: str) -> None:
        self.name, self._held = name, WeakKeyDictionary[Any, int]()
        self.value = Instruction(name, self._held.__getitem__)()

    def declare(self, value: Int) -> Call:
        return Instruction(f"int64_t {self.name} = {{}}", self._held.__setitem__)(value)

    def assign(self, value: Int) -> Call:
        return Instruction(f"{self.name} = {{}}", self._held.__setitem__)(value)


class Code(Protocol):
    def do(self, *calls: Call) -> None: ...
    def let(self, name: str, value: Int) -> Int: ...
    def loop(self, name: str, stop: Int, *, start: Int = 0, step: int = 1) -> AbstractContextManager[Any]: ...
    def when(self, condition: Int) -> AbstractContextManager[None]: ...


class Element(NamedTuple):
    """Its index along each axis of a tensor, and whether those lie inside it."""

    indices: Sequence[Int]
    is_inside: Int


class Box(NamedTuple):
    """The first element of a slice, and how many of its rows and columns lie inside its loops and its tensor."""

    indices: Sequence[Int]
    rows: Int
    columns: Int


class Scalars:
    """`given` is a call's scalar, by its position. `fetch` reads one integer of a tensor, or zero outside it."""

    def __init__(
        self, program: TileProgram, code: Code, given: Callable[[int], Int], fetch: Callable[[TileNode, Element], Int]
    ) -> None:
        self.program, self.code, self._given, self._fetch = program, code, given, fetch
        self.computable, self.uniform = computable(program), on_scalar_unit(program)
        self.ranges = integer_ranges(program)
        self.values: dict[int, Int] = {}
        self._cells = count()
        for node in program.nodes:
            needed = node.args if node.op in LOOPS else node.indices
            if not self.computable.issuperset(needed):
                raise PlanError(
                    f"an index or a bound at line {node.line} comes from a product, a reduction or "
                    "a float's function, which the scalar processor cannot follow; compute it in a kernel of its own"
                )

    def __getitem__(self, position: int) -> Int:
        """A uniform one. It is named where it is first needed, for the rest of that block."""
        if position not in self.values and self.program[position].op == "carry":
            with self.sequential(self.program.scopes[position]):
                pass  # a loop that has only scalars to compute
        if position not in self.values:
            node, value = self.program[position], self._computed(position, self.__getitem__, (0, 0))
            self.values[position] = value if node.dtype in FLOATS else self.code.let(f"t{position}", value)
        return self.values[position]

    @contextmanager
    def scope(self, opened: AbstractContextManager[Any]) -> Iterator[Any]:
        """What is named in a block is forgotten after it."""
        before = dict(self.values)
        with opened as variable:
            yield variable
        self.values = before

    def when(self, condition: Int) -> AbstractContextManager[None]:
        return self.scope(
            self.code.when(condition) if isinstance(condition, IntValue) or not condition else nullcontext()
        )

    def _computed(self, position: int, value: Callable[[int], Int], place: tuple[Int, Int]) -> Int:
        node = self.program[position]
        if node.op == "load":
            return self.loaded(node, self._element(node, value, place))
        args = [value(arg) for arg in node.args]
        on_reals = any(self.program[arg].dtype in FLOATS for arg in node.args)
        match node.op:
            case "int" | "size":
                return node.number
            case "real" | "parameter":
                return real(float(node.text))
            case "scalar":
                return self._given(node.number)
            case "iota":
                return place[node.axes[0] == UNIT]
            case "broadcast":
                return args[0]
            case "select":
                return choose(*args)
            case "floor_divide" | "modulo" if self.ranges[node.args[0]].low >= 0 < self.ranges[node.args[1]].low:
                return apply("/" if node.op == "floor_divide" else "%", *args)
            case op if on_reals and op in ON_REALS:
                return ON_REALS[op](*args)
            case op if op in SYMBOLS:
                return apply(SYMBOLS[op], *args)
        return ON_INTEGERS[node.op](*args)

    def _element(self, access: TileNode, value: Callable[[int], Int], place: tuple[Int, Int]) -> Element:
        indices, conditions = [], []
        for arg, side, extent in zip(access.indices, access.along, self.program.extents(access), strict=True):
            indices.append(index := value(arg) + (0 if side == NOWHERE else place[side]))
            conditions += [index >= 0] if self.ranges[arg].low < 0 else []
            conditions += [index < extent] if side != NOWHERE or self.ranges[arg].high >= extent else []
        return Element(indices, all_of(*conditions))

    def _at(self, place: tuple[Int, Int]) -> Callable[[int], Int]:
        known: dict[int, Int] = {}

        def value(position: int) -> Int:
            node = self.program[position]
            if position not in known and position not in self.uniform:
                own = [0 if axis == UNIT else index for axis, index in zip(node.axes, place, strict=True)]
                found = self._computed(position, value, (own[0], own[1]))
                known[position] = found if node.dtype in FLOATS else self.code.let(f"t{position}", found)
            return self[position] if position in self.uniform else known[position]

        return value

    def element(self, access: TileNode, row: Int, column: Int) -> Element:
        """What a load or a store reaches at one place of its tile. Past the edge of a loop, nothing is inside."""
        indices, is_inside = self._element(access, self._at((row, column)), (row, column))
        rows, columns = map(self.count, access.axes)
        return Element(indices, all_of(is_inside, row < rows, column < columns))

    def loaded(self, load: TileNode, element: Element) -> Int:
        if not load.text:
            return self._fetch(load, element)
        *outer, last = element.indices
        byte = self.code.let("byte", self._fetch(load, Element([*outer, last // 2], element.is_inside)) + 256)
        nibble = choose(last % 2, byte // 16, byte) % 16
        return (nibble + 8) % 16 - 8 if load.text == "int4" else nibble

    def count(self, axis: int) -> Int:
        """Of the present tile's indices, those that its loop covers."""
        if axis < 0:
            return -axis
        loop = self.program[axis]
        start, stop = (self.ranges[arg] for arg in loop.args)
        if start.divisor % loop.number == stop.divisor % loop.number == 0:
            return loop.number
        return minimum(self[loop.args[1]] - self[axis], loop.number)

    def box(self, access: TileNode, row: Int = 0, rows: int | None = None) -> Box:
        """From `row` on, and at most so many `rows`. No index that counts along the tile may start below zero."""
        value, counts = self._at((row, 0)), [self.count(access.axes[0]) - row, self.count(access.axes[1])]
        counts[0] = counts[0] if rows is None else minimum(counts[0], rows)
        indices, conditions = [], []
        for arg, side, extent in zip(access.indices, access.along, self.program.extents(access), strict=True):
            indices.append(index := value(arg) + (row if side == 0 else 0))
            if side == NOWHERE or (side == 0 and rows == 1):
                conditions += [index >= 0] if self.ranges[arg].low < 0 else []
                conditions += [index < extent] if side == 0 or self.ranges[arg].high >= extent else []
            elif not self.ends_within(access, arg, side, extent):
                counts[side] = minimum(counts[side], extent - index)
        is_inside = all_of(*conditions)
        counts[0] = choose(is_inside, counts[0], 0) if isinstance(is_inside, IntValue) else counts[0] * is_inside
        return Box(indices, self.code.let("rows", counts[0]), self.code.let("columns", counts[1]))

    def ends_within(self, access: TileNode, start: int, side: int, extent: int) -> bool:
        axis = access.axes[side]
        if axis < 0:
            return self.ranges[start].high - axis <= extent
        return start == axis and self.ranges[self.program[axis].args[1]].high <= extent

    def starts_inside(self, access: TileNode, side: int) -> bool:
        return all(
            self.ranges[arg].low >= 0 for arg, along in zip(access.indices, access.along, strict=True) if along == side
        )

    @contextmanager
    def sequential(self, loop: int, extra: int = 0) -> Iterator[Int]:
        """With `extra` more iterations after its stop."""
        node = self.program[loop]
        start, stop = (self[arg] for arg in node.args)
        stop = maximum(stop, start) + extra * node.number if extra else stop
        carried = {carry: value for carry, value in self.program.carried[loop].items() if carry in self.uniform}
        cells = {carry: Cell(f"carried{carry}_{next(self._cells)}") for carry in carried}
        for carry, cell in cells.items():
            self.code.do(cell.declare(self[self.program[carry].args[0]]))
            self.values[carry] = cell.value
        with self.scope(self.code.loop(node.text, stop, start=start, step=node.number)) as variable:
            self.values[loop] = variable
            yield variable
            following = [self.code.let("following", self[value]) for value in carried.values()]
            self.code.do(*map(Cell.assign, cells.values(), following))

    @contextmanager
    def parallel(self, order: TileOrder, worker: Int, workers: int) -> Iterator[Int]:
        """A worker's tiles, as `TileOrder.taken_by` and `TileOrder.coordinates` give them. Yields the round."""
        with self.scope(self.code.loop("round", ceil_div(order.tiles, workers))) as turn:
            tile = self.tile_in_round(order, worker, workers, turn)
            with self.when(tile < order.tiles if order.tiles % workers else 1):
                self.enter(order, tile)
                yield turn

    def tile_in_round(self, order: TileOrder, worker: Int, workers: int, turn: Int) -> Int:
        seat = choose(turn % 2, workers - 1 - worker, worker) if order.tiles > workers else worker
        return self.code.let("tile", turn * workers + seat)

    def enter(self, order: TileOrder, tile: Int) -> None:
        """Gives the parallel loops their values for that tile."""
        for axis, index in zip(self.program.find("parallel"), _coordinates(order, tile), strict=True):
            self.values[axis] = self.code.let(self.program[axis].text, index * self.program[axis].number)


def _coordinates(order: TileOrder, tile: Int) -> list[Int]:
    if not order.counts:
        return []
    length = order.counts[order.minor]
    band, within = tile // (order.band * length), tile % (order.band * length)
    height = order.band if order.majors % order.band == 0 else minimum(order.band, order.majors - band * order.band)
    major = band * order.band + within % height
    found = {order.minor: length - 1 - within // height if order.backwards else within // height}
    for axis in reversed(range(len(order.counts))):
        if axis != order.minor:
            major, found[axis] = major // order.counts[axis], major % order.counts[axis]
    return [found[axis] for axis in range(len(order.counts))]


def manner_of(scalars: Scalars, access: TileNode) -> Literal["box", "rows", "elements"]:
    """The largest pieces in which its elements lie on even strides, from a start that is inside the tensor."""
    in_rows = all(scalars.program[arg].axes[1] == UNIT for arg in access.indices) and not access.text
    if not (in_rows and scalars.starts_inside(access, 1)):
        return "elements"
    return "box" if scalars.uniform.issuperset(access.indices) and scalars.starts_inside(access, 0) else "rows"

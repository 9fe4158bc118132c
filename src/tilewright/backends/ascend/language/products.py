"""The cube core's program: operands come into L1, go step by step through L0A and L0B, and are summed in L0C."""

from collections.abc import Collection, Mapping

from tilewright.backends.ascend import cube, fifos
from tilewright.backends.ascend.language.division import Factor, factors_of
from tilewright.backends.ascend.language.side import Side
from tilewright.backends.ascend.operands import Stage
from tilewright.backends.ascend.rules import GENERATIONS
from tilewright.dtypes import DType
from tilewright.layout.formats import FRACTAL_ROWS
from tilewright.ops.tensor import ceil_div
from tilewright.tile.passes.scalar_unit import choose
from tilewright.tile.passes.transfers import steps_along
from tilewright.tile.passes.work import mean_trips
from tilewright.tile.pipeline.order import TileOrder
from tilewright.tile.pipeline.scalars import Cell
from tilewright.tile.program import NOWHERE
from tilewright.tile.values import Int, equal, minimum

_NO_TILE = -1


class CubeSide(Side):
    """`links` has the FIFO of each factor that is sent here, and of each dot whose sums are sent back."""

    def write(self, order: TileOrder, links: Mapping[object, fifos.Fifo], stages: int) -> None:
        self._links, self._stages = links, stages
        self._staged: dict[Factor, Stage] = {}
        self._sums: dict[int, Stage] = {}
        # With slots in memory, and a longer way round, the products run further ahead.
        self._lag = 1 if GENERATIONS[self.machine.generation].hands_over_on_chip else 2
        if (loop := self.division.spanning_loop) is not None:
            self._spanning(order, loop)
            return
        with self.scalars.parallel(order, self.p.core, self.p._cores) as self.turn:
            self._body(NOWHERE)

    def _spanning(self, order: TileOrder, loop: int) -> None:
        """One pipeline through all of a core's tiles. It remembers the tile and the place of each tail that is owed.

        A round with no tile, of which there is always one at the end, only runs those tails.
        """
        p, scalars, node, tail = self.p, self.scalars, self.program[loop], self.division.skews[loop].tail
        owed = [[Cell(p._names.claim(f"owed_{name}")) for name in ("tile", node.text)] for _ in range(self._lag)]
        self.do(*(cell.declare(_NO_TILE) for cells in owed for cell in cells))
        with scalars.scope(p.loop("round", ceil_div(order.tiles, p._cores) + 1)) as self.turn:
            tile = scalars.tile_in_round(order, p.core, p._cores, self.turn)
            has_tile = p.let("has_tile", tile < order.tiles)
            scalars.enter(order, p.let("nearest", minimum(tile, order.tiles - 1)))
            self._load_for(NOWHERE, self.division.dots)
            start, stop = (scalars[arg] for arg in node.args)
            stop = p.let("stop", choose(has_tile, stop, start + self._lag * node.number))
            with (
                self.repeated(mean_trips(self.program, loop)),
                scalars.scope(p.loop(node.text, stop, start=start, step=node.number)) as place,
            ):
                self.turn, scalars.values[loop] = (place - start) // node.number, place
                with scalars.when(has_tile):
                    self._body(loop, set(self.program.body(loop)) - tail)
                earlier_tile, earlier_place = (cell.value for cell in owed[0])
                with scalars.when(earlier_tile > _NO_TILE):
                    scalars.values = {loop: earlier_place}
                    scalars.enter(order, earlier_tile)
                    self._body(loop, tail)
                following = [
                    *([cell.value for cell in cells] for cells in owed[1:]),
                    [choose(has_tile, tile, _NO_TILE), place],
                ]
                for cells, values in zip(owed, following, strict=True):
                    self.do(*map(Cell.assign, cells, values))

    def _shape(self, position: int) -> tuple[int, int]:
        rows, columns = map(self.division.extent, self.program[position].axes)
        return rows, columns

    def _body(self, scope: int, only: Collection[int] | None = None) -> None:
        """Loads come first, since a wait for the vector cores may hold up all that follows it."""
        program, division = self.program, self.division
        dots = [dot for dot in division.dots if only is None or dot in only]
        used = {factor for dot in dots for factor in factors_of(program[dot])}
        self._load_for(scope, dots)
        # Each factor that is sent is held from the first statement here that needs it to the last.
        statements = [at for at in program.body(scope) if any(at in (dot, *program.enclosing(dot)) for dot in dots)]
        needs = {
            factor: [
                at
                for at in statements
                if any(at in (dot, *program.enclosing(dot)) for dot in dots if factor in factors_of(program[dot]))
            ]
            for factor in division.sent
            if factor in used and division.home(factor) == scope
        }
        for statement in statements:
            for factor in (each for each, users in needs.items() if users[:1] == [statement]):
                self.do(fifos.tpop(self._links[factor]))
                self._staged[factor] = self._links[factor].landing
            if program[statement].op == "dot":
                self._product(statement)
            else:
                self._loop(statement)
            self.do(*(fifos.tfree(self._links[factor]) for factor, users in needs.items() if users[-1:] == [statement]))
            for dot in dots:
                if statement == (program.scopes[dot] if dot in division.resident else dot):
                    self.do(fifos.tpush(self._links[dot], self._sums[dot]))

    def _loop(self, loop: int) -> None:
        for dot in self.division.resident:
            if self.program.scopes[dot] == loop:
                self._sums[dot] = self._accumulator(dot)
        skew = self.division.skews.get(loop)
        with self.loop(loop, self._lag if skew else 0):
            if skew:
                with self.head(loop):
                    self._body(loop, set(self.program.body(loop)) - skew.tail)
                with self.tail(loop, self._lag):
                    self._body(loop, skew.tail)
            else:
                self._body(loop)

    def _load_for(self, scope: int, dots: Collection[int]) -> None:
        used = {factor for dot in dots for factor in factors_of(self.program[dot])}
        for factor in self.division.loaded:
            if self.program.scopes[factor.value] == scope and factor in used:
                self._load(factor)

    def _load(self, factor: Factor) -> None:
        load, shape = self.program[factor.value], self._shape(factor.value)
        layout = "NZ" if steps_along(self.program, load)[1] == 1 else "ZN"
        is_innermost = all(self.program[at].op != "loop" for at in self.program.body(self.program.scopes[factor.value]))
        name = f"{self.program.names[load.number]}_l1"
        stages = self._stages if is_innermost or self.division.spanning_loop is not None else 1
        self._staged[factor] = stage = self.tile("Mat", factor.dtype, shape, name, layout, stages)
        self.load_box(stage, load, self.scalars.box(load), shape)

    def _accumulator(self, dot: int) -> Stage:
        total = sum(4 * rows * columns for rows, columns in map(self._shape, self.division.dots))
        return self.tile(
            "Acc", DType.f32, self._shape(dot), "acc", stages=2 if 2 * total <= self.machine.buffers.l0c else 1
        )

    def _product(self, dot: int) -> None:
        node, machine, buffers = self.program[dot], self.machine, self.machine.buffers
        a, b = (self._staged[factor] for factor in factors_of(node))
        (m, depth), n, dtype = a.tile.dims, b.tile.dims[1], a.tile.dtype
        room = min(buffers.l0a // m, buffers.l0b // n) // (dtype.itemsize * len(self.division.dots))
        stages = 2 if room >= 2 * FRACTAL_ROWS else 1
        k = max(
            k
            for k in range(FRACTAL_ROWS, depth + 1, FRACTAL_ROWS)
            if depth % k == 0 and k <= max(room // stages, FRACTAL_ROWS)
        )
        if dot not in self.division.resident:
            self._sums[dot] = self._accumulator(dot)
        acc, earlier, outer = self._sums[dot], self.turn if dot in self.division.resident else 0, self.turn
        with self.counting("step", depth // k) as step:
            self.turn = self.p.let("l0_turn", outer * (depth // k) + step)
            left, right = (
                self.tile(place, dtype, shape, place.lower(), stages=stages)
                for place, shape in (("Left", (m, k)), ("Right", (k, n)))
            )
            self.do(cube.textract(machine, left, a, 0, step * k), cube.textract(machine, right, b, step * k, 0))
            self._multiply(equal(earlier + step, 0), acc, left, right)
        self.turn = outer

    def _multiply(self, is_first: Int, *tiles: Stage) -> None:
        if isinstance(is_first, int):
            self.do(cube.tmatmul(self.machine, *tiles))
            return
        with self.p.when(is_first), self.repeated(0):
            self.do(cube.tmatmul(self.machine, *tiles))
        with self.p.otherwise():
            self.do(cube.tmatmul(self.machine, *tiles, accumulates=True))

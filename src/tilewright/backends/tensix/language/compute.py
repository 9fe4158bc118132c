"""The compute kernel. A statement goes over its result tile by tile, and keeps what is inlined in it in DEST."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

from tilewright.backends.tensix.device import buffers, matrix
from tilewright.backends.tensix.formats import BF16, FP32, TILE
from tilewright.backends.tensix.language import units
from tilewright.backends.tensix.language.homes import COPIES, FENCE, POSITIONS, WORDS, Homes
from tilewright.backends.tensix.language.kernel import Kernel
from tilewright.backends.tensix.language.seating import Seating
from tilewright.dtypes import FLOATS, DType
from tilewright.planning.schedule import require
from tilewright.tile.meaning import identity
from tilewright.tile.pipeline.frequency import MASKED_SHARE
from tilewright.tile.pipeline.scalars import Element, real
from tilewright.tile.program import NOWHERE, SCALAR, UNIT, Axes, TileNode
from tilewright.tile.values import Instruction, Int, equal

_MAY_GROW = ("add", "sub", "mul", "broadcast")  # the ways to an integer that f32 cannot hold


class Home(NamedTuple):
    """Tiles of a buffer, row by row from `first`."""

    buffer: int
    first: Int
    tiles: tuple[int, int]
    axes: Axes

    def is_same(self, other: "Home") -> bool:
        return self[:3] == other[:3]

    def tile(self, row: Int, column: Int) -> Int:
        """A vector repeats."""
        return self.first + (row * self.tiles[1] if self.tiles[0] > 1 else 0) + (column if self.tiles[1] > 1 else 0)


class ComputeKernel(Kernel):
    def __init__(self, homes: Homes, seating: Seating, phases: int) -> None:
        super().__init__("compute", homes, seating)
        self.arithmetic = matrix.Arithmetic(self.machine.matrix, phases, FP32)
        self.scratch_pages: Counter[int] = Counter()
        # What it takes, by the axes of the blocks that it grows with: blocks of scratch, and cycles in each loop.
        self.scratch_blocks: Counter[tuple[int, Axes]] = Counter()
        self.tally: dict[tuple[Axes, int], float] = defaultdict(float)
        self._axes: Axes | None = SCALAR
        self._scope, self.has_ublocks = NOWHERE, False
        self._free: dict[tuple[int, Axes], list[Int]] = defaultdict(list)
        self._homes: dict[int, Home] = {}
        self._shortcuts: Mapping[int, int] = {}
        self._resident = {ring for load, ring in homes.rings.items() if self.holding(load) == "resident"}

    def fetch(self, load: TileNode, element: Element) -> Int:
        raise AssertionError("the reader sends every integer that this kernel needs")

    @contextmanager
    def around_all(self) -> Iterator[None]:
        has_positions = any(self.program[at].op == "iota" for at in self.homes.needed)
        self.code.do(matrix.start_up(units.NARROW_FACTORS, units.NARROW_FACTORS, units.VALUES))
        kept = {POSITIONS: 2} if has_positions else {}
        for load, ring in self.homes.rings.items():
            if self.holding(load) == "resident":
                kept[ring] = self.held_blocks(load) * self.pages(load)
        self.code.do(*(buffers.wait_front(*each) for each in kept.items()))
        yield
        self.code.do(*(buffers.pop_front(*each) for each in kept.items()))

    def charge(self, cycles: float, steps: float = 1) -> None:
        super().charge(cycles, steps)
        if self._axes:
            self.tally[self._axes, self._scope] += self.frequency * cycles

    # Scratch

    def _take(self, axes: Axes, buffer: int = units.VALUES) -> Home:
        tiles = self.homes.tiles(axes)
        if not (free := self._free[buffer, axes]):
            free.append(self.scratch_pages[buffer])
            self.scratch_pages[buffer] += prod(tiles)
            self.scratch_blocks[buffer, axes] += 1
        return Home(buffer, free.pop(), tiles, axes)

    def _give(self, home: Home) -> None:
        if home.buffer in units.SCRATCH:
            self._free[home.buffer, home.axes].append(home.first)
        elif home.buffer not in self._resident:
            self.code.do(buffers.pop_front(home.buffer, prod(home.tiles)))

    # One tile

    def _do(self, instruction: Instruction, *operands: Any) -> None:
        is_unpack = instruction in (units.load, units.load_transposed)
        self.charge(self.arithmetic.unpack_cycles(FP32, 1) if is_unpack else self.machine.matrix.function_cycles)
        self.code.do(instruction(*operands))

    def _number(self, position: int) -> Int:
        return self.scalars[position if position in self.homes.uniform else self.program[position].args[0]]

    def _operand(self, position: int, row: Int, column: Int, register: int) -> None:
        """Into `register`, with those after it to spare."""
        if self.homes.is_scalar(position):
            self._do(units.fill, self._number(position), register)
        elif position in self.homes.inlined:
            self._evaluate(position, row, column, register)
        else:
            home = self._homes[position]
            self._do(units.load, home.buffer, home.tile(row, column), register)

    def _evaluate(self, position: int, row: Int, column: Int, register: int) -> None:
        node, homes = self.program[position], self.homes
        numbers = [arg for arg in node.args if homes.is_scalar(arg)]
        if node.op == "iota":
            side = int(node.axes[0] == UNIT)
            self._do(units.load, POSITIONS, side, register)
            if homes.tiles(node.axes)[side] > 1:
                self._do(units.WITH_NUMBER["add"], TILE * (row, column)[side], register)
        elif node.op in COPIES or position in self._shortcuts:
            self._operand(self._shortcuts.get(position, node.args[0]), row, column, register)
        elif node.op in units.WITH_NUMBER and numbers:
            self._operand(node.args[node.args[0] == numbers[0]], row, column, register)
            self._do(units.WITH_NUMBER[node.op], self._number(numbers[0]), register)
        else:
            needs = [homes.registers(arg, homes.inlined) if arg in homes.inlined else 1 for arg in node.args]
            order = sorted(range(len(needs)), key=lambda side: -needs[side])
            for rank, side in enumerate(order):
                self._operand(node.args[side], row, column, register + rank)
            sources = [register + order.index(side) for side in range(len(needs))]
            if node.op in units.UNARY:
                self._do(units.UNARY[node.op], register)
            else:
                self._do(units.select if node.op == "select" else units.BINARY[node.op], *sources, register)
        if node.dtype is DType.i64 and node.op in _MAY_GROW:
            self.code.do(units.check_exact(register))

    def _fill(self, target: Home, tile: Callable[[Int, Int], None]) -> None:
        """`tile` computes one, into the first register."""
        self.code.do(matrix.pack_into(target.buffer))
        self._axes = target.axes
        with self.counting("i", target.tiles[0]) as row, self.counting("j", target.tiles[1]) as column:
            self.code.do(matrix.acquire())
            tile(row, column)
            self.code.do(
                matrix.hand_to_packer(), units.pack(0, target.buffer, target.tile(row, column)), matrix.release()
            )
            self.charge(0, 3)
        self._axes = SCALAR
        if target.buffer in units.SCRATCH:
            self.code.do(units.fence(FENCE))
            self.charge(self.arithmetic.pack_cycles(FP32, 1))

    def _copy(self, target: Home, source: int) -> None:
        if source not in self._homes or not self._homes[source].is_same(target):
            self._fill(target, lambda row, column: self._operand(source, row, column, 0))

    # Statements

    def _leaves(self, position: int) -> set[int]:
        """The values with homes that a statement reads, and the selects that it has inlined."""
        found = set()
        for arg in self.homes.reads(position):
            found |= {arg, *self._leaves(arg)} if arg in self.homes.inlined else {arg}
        return found

    def _read_within(self, statement: int) -> set[int]:
        program = self.program
        if program[statement].op != "loop":
            return self._leaves(statement)
        inner = [at for at in self.homes.needed if statement in program.enclosing(at)]
        return {arg for at in inner for arg in self._leaves(at)} | set(program.carried[statement])

    def body(self, scope: int) -> None:
        program, homes = self.program, self.homes
        wanted = {*(homes.needed - homes.inlined), *homes.words}
        statements = [
            at for at in program.body(scope) if at in wanted or any(at in program.enclosing(each) for each in wanted)
        ]
        carried = {carry: value for carry, value in program.carried.get(scope, {}).items() if carry in homes.needed}
        last = {arg: at for at in statements if at not in homes.words for arg in self._read_within(at)}
        made = {*statements, *(carry for at in statements for carry in program.carried.get(at, ()))}
        for statement in statements:
            node, self._scope = program[statement], scope
            if statement in homes.words:
                self.code.do(buffers.wait_front(WORDS, 1))
                self.scalars.values[statement] = self.code.let("word", units.read_word(WORDS))
                self.code.do(buffers.pop_front(WORDS, 1))
            elif node.op == "loop":
                for carry in (each for each in program.carried[statement] if each in homes.needed):
                    self._homes[carry] = self._take(program[carry].axes)
                    if not homes.starts_at_zero(carry):
                        self._copy(self._homes[carry], program[carry].args[0])
                with self.loop(statement):
                    self.body(statement)
            else:
                # A carry's next value is made in its place, if nothing reads the old one afterwards.
                heirs = [c for c, value in carried.items() if value == statement and last.get(c, 0) <= statement]
                is_in_place = heirs and (node.is_elementwise or node.op == "dot")
                self._statement(statement, self._homes[heirs[0]] if is_in_place else None)
            for arg, last_reader in last.items():
                if last_reader == statement and arg in made and arg in self._homes and arg not in carried.values():
                    self._give(self._homes.pop(arg))
        for carry, value in carried.items():
            self._copy(self._homes[carry], value)
        for value in dict.fromkeys(carried.values()):
            home = self._homes.get(value)
            if value in made and home and not any(home.is_same(self._homes[carry]) for carry in carried):
                self._give(self._homes.pop(value))

    def _statement(self, position: int, heir: Home | None) -> None:
        node, ring, pages = self.program[position], self.homes.rings.get(position, 0), self.pages(position)
        if node.op == "load":
            if ring in self._resident:
                first = self.code.let("held", self.held_index(position) * pages)
            else:
                self.code.do(buffers.wait_front(ring, pages))
                first = 0
            self._homes[position] = self._repeated(node, Home(ring, first, self.homes.tiles(node.axes), node.axes))
            return
        if node.op == "store":
            self.code.do(buffers.reserve_back(ring, pages))
            target = Home(ring, 0, self.homes.tiles(node.axes), node.axes)
        else:
            target = self._homes[position] = heir or self._take(node.axes)
        interior = self.homes.interiors.get(self.program.scopes[position])
        if interior and not interior.shortcuts.keys().isdisjoint({position, *self._leaves(position)}):
            with self.scalars.when(self.scalars[interior.condition]):
                self._shortcuts = interior.shortcuts
                self._compute(position, target)
                self._shortcuts = {}
            with self.scalars.when(equal(self.scalars[interior.condition], 0)), self.repeated(MASKED_SHARE):
                self._compute(position, target)
        else:
            self._compute(position, target)
        if node.op == "store":
            self.code.do(buffers.push_back(ring, pages))

    def _repeated(self, load: TileNode, landed: Home) -> Home:
        """A vector arrives in the first row or column of its tiles, among zeros."""
        sides = [side for side in (0, 1) if load.axes[side] == UNIT]
        if not sides or (sides == [0] and self.homes.tensors[load.number].is_repeated):
            return landed

        def tile(row: Int, column: Int) -> None:
            self._do(units.load, landed.buffer, landed.tile(row, column), 0)
            for side in sides:
                self._do(units.FOLD["add", side], 0)

        self._fill(target := self._take(load.axes), tile)
        self._give(landed)
        return target

    def _compute(self, position: int, target: Home) -> None:
        node = self.program[position]

        def stored(row: Int, column: Int) -> None:
            self._operand(node.args[-1], row, column, 0)
            if node.dtype not in FLOATS:
                self.code.do(units.check_exact(0))

        def transposed(row: Int, column: Int) -> None:
            source = self._homes[node.args[0]]
            self._do(units.load_transposed, source.buffer, source.tile(column, row), 0)

        if node.op == "dot":
            self._product(position, target)
        elif node.op == "reduce" and self.program[node.args[0]].axes[node.number] != UNIT:
            self._fill(target, lambda row, column: self._reduce(node, row, column))
        elif node.op == "transpose" and node.args[0] in self._homes:
            self._fill(target, transposed)
        elif node.op == "transpose":  # of an iota or a number
            self._fill(target, lambda row, column: self._operand(node.args[0], column, row, 0))
        elif node.op in ("store", "reduce"):
            self._fill(target, stored)
        else:
            self._fill(target, lambda row, column: self._evaluate(position, row, column, 0))

    def _reduce(self, node: TileNode, row: Int, column: Int) -> None:
        """First from tile to tile, and then within the one that is left."""
        side, source = node.number, node.args[0]
        self._do(units.fill, real(identity(node.text, DType.f32)), 0)
        with self.counting("k", self.homes.tiles(self.program[source].axes)[side]) as k:
            self._operand(source, *((row, k) if side else (k, column)), 1)
            self._do(units.BINARY[node.text], 0, 1, 0)
        require((node.text, side) in units.FOLD, f"a Tensix core cannot reduce along a tile by `{node.text}`")
        self._do(units.FOLD[node.text, side], 0)
        if node.dtype is DType.i64 and node.text == "add":
            self.code.do(units.check_exact(0))

    def _product(self, position: int, target: Home) -> None:
        node, factors, spares = self.program[position], [], []
        for side, arg in enumerate(node.args[:2]):
            if (load := self.homes.ringed_factor(position, side)) is not None and load in self._homes:
                factors.append((self._homes[load], load != arg))
            else:
                buffer = units.NARROW_FACTORS if node.text == DType.bf16 else units.WIDE_FACTORS
                spares.append(self._take(self.program[arg].axes, buffer))
                self._copy(spares[-1], arg)
                factors.append((spares[-1], False))
        (left, _), (right, transposes) = factors
        self.has_ublocks = not spares and not transposes
        self._multiply(node, target, (left, right), transposes, self.seating.ublock if self.has_ublocks else (1, 1))
        for spare in spares:
            self._give(spare)

    def _multiply(
        self, dot: TileNode, target: Home, factors: tuple[Home, Home], transposes: bool, ublock: tuple[int, int]
    ) -> None:
        """Ublock by ublock. It is left out of the tally, as its cost is not linear in the block."""
        (left, right), (a, b), code, depth = factors, ublock, self.code, factors[0].tiles[1]
        code.do(matrix.pack_into(target.buffer))
        self._axes = None
        with self.counting("i", target.tiles[0] // a) as i, self.counting("j", target.tiles[1] // b) as j:
            places = list(enumerate((i * a + row, j * b + column) for row in range(a) for column in range(b)))
            code.do(matrix.acquire())
            for addend in dot.args[2:]:
                is_first = self.program[addend].op == "carry" and self.homes.starts_at_zero(addend)
                with self.scalars.when(self.scalars[self.program.scopes[addend]] > 0 if is_first else 1):
                    for register, place in places:
                        self._operand(addend, *place, register)
            if ublock == (1, 1):
                first, step = (right.tile(j, 0), 1) if transposes else (right.tile(0, j), right.tiles[1])
                code.do(units.prepare_products(left.buffer, right.buffer, int(transposes)))
                code.do(units.multiply(left.buffer, right.buffer, left.tile(i, 0), first, step, depth, 0))
            else:
                starts = left.first // depth + i * a, right.first + j * b
                code.do(units.unpack_factors(left.buffer, right.buffer))
                code.do(matrix.prepare_multiply(left.buffer, right.buffer, a, b, depth))
                code.do(matrix.multiply(left.buffer, right.buffer, *starts, a, b, depth, right.tiles[1]))
            code.do(matrix.hand_to_packer())
            code.do(*(units.pack(register, target.buffer, target.tile(*place)) for register, place in places))
            code.do(matrix.release())
            self.charge(self.arithmetic.multiply_cycles(BF16, BF16, a, b, depth), 4 + depth + a * b)
        code.do(units.fence(FENCE))
        self.charge(self.arithmetic.pack_cycles(FP32, a * b))
        self._axes = SCALAR

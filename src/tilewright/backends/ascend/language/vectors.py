"""The vector cores' program: every value but the products, each in a tile from its statement to its last reader."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from tilewright.backends.ascend import fifos
from tilewright.backends.ascend.language import slices
from tilewright.backends.ascend.language.arithmetic import Arithmetic, Operand, Vec
from tilewright.backends.ascend.language.division import BINARY, UNARY, Factor, factors_of
from tilewright.backends.ascend.operands import Stage
from tilewright.dtypes import FLOATS, DType
from tilewright.tile.passes.expand import COMPARISONS
from tilewright.tile.passes.transfers import steps_along
from tilewright.tile.pipeline.frequency import MASKED_SHARE
from tilewright.tile.pipeline.order import TileOrder
from tilewright.tile.pipeline.scalars import Box, manner_of
from tilewright.tile.program import NOWHERE, UNIT, TileNode, reachable
from tilewright.tile.values import Int, equal

_COPIES = ("broadcast", "to_real")
_MAY_GROW = ("load", "add", "sub", "mul", "reduce", "broadcast")  # the ways to an integer that f32 cannot hold


class VectorSide(Arithmetic):
    def write(self, order: TileOrder, links: Mapping[object, fifos.Fifo], in_place: bool) -> None:
        """With `in_place`, sums are worked on where they land, which saves a tile but holds up the next ones."""
        self.start_pool()
        self._links, self._in_place = links, in_place
        self._values: dict[int, Operand] = {}
        self._landed: dict[Stage, fifos.Fifo] = {}
        self._shortcuts = {
            select: (each.condition, value)
            for each in self.division.interiors.values()
            for select, value in each.shortcuts.items()
        }
        self._needed = reachable([*self.program.find("store"), *self.division.dots], self._reads)
        with self.scalars.parallel(order, self.p.core, self.p._cores) as self.turn:
            self._body(NOWHERE, self.program.body(NOWHERE))

    # What each statement reads

    def _is_scalar(self, position: int) -> bool:
        node = self.program[position]
        return position in self.scalars.uniform or (node.op == "broadcast" and node.args[0] in self.scalars.uniform)

    def _comparison(self, select: TileNode) -> int | None:
        """It goes straight into the select's mask."""
        condition = select.args[0]
        return condition if self.program[condition].op in COMPARISONS and not self._is_scalar(condition) else None

    def _reads(self, position: int) -> list[int]:
        program, node, division = self.program, self.program[position], self.division
        args = list(node.args[len(node.along) :])
        if node.op == "dot":
            args = [factor.value for factor in factors_of(node) if factor in division.sent]
        elif position in division.resident.values():
            args = [dot for dot, carry in division.resident.items() if carry == position]
        elif node.op == "carry":
            args.append(program.carried[program.scopes[position]][position])
        elif node.op == "select" and (comparison := self._comparison(node)) is not None:
            args[:1] = program[comparison].args
        return [arg for arg in args if not self._is_scalar(arg)]

    def _read_within(self, statement: int) -> set[int]:
        program = self.program
        if program[statement].op != "loop":
            return set(self._reads(statement))
        inner = [at for at in self._needed if statement in program.enclosing(at)]
        return {arg for at in inner for arg in self._reads(at)} | set(program.carried[statement])

    def _is_masks_only(self, position: int) -> bool:
        """Whether only the conditions of its loop's shortcut selects need it."""
        scope, readers = self.program.scopes[position], [at for at in self._needed if position in self._reads(at)]
        return self.program[position].op not in ("dot", "carry", "store") and all(
            self.program.scopes[at] == scope
            and (position not in self.program[at].args[1:] if at in self._shortcuts else self._is_masks_only(at))
            for at in readers
        )

    def _off_the_interior(self, scope: int) -> AbstractContextManager[None]:
        return self.scalars.when(equal(self.scalars[self.division.interiors[scope].condition], 0))

    # Statements

    def _value(self, position: int) -> Operand:
        if not self._is_scalar(position):
            return self._values[position]
        return self.scalars[position if position in self.scalars.uniform else self.program[position].args[0]]

    def _body(
        self,
        scope: int,
        body: Sequence[int],
        kept: Collection[int] = (),
        carried: Mapping[int, int] = {},
        sends: bool = True,
    ) -> None:
        """Values in `kept` outlive it. It ends by giving each of the `carried` its next value."""
        program, division = self.program, self.division
        statements = [
            at
            for at in body
            if at in self._needed
            or (program[at].op == "loop" and any(at in program.enclosing(each) for each in self._needed))
        ]
        last = {arg: at for at in statements for arg in self._read_within(at)}
        made = {*statements, *(carry for at in statements for carry in program.carried.get(at, ()))}
        unsent = [factor for factor in division.sent if sends and division.home(factor) == scope]
        for statement in statements:
            dying = [
                arg
                for arg, at in last.items()
                if at == statement and arg in made and arg not in (*kept, *carried.values())
            ]
            for factor in [each for each in unsent if self._multiplies(statement, each)]:
                unsent.remove(factor)
                self._send(factor)
            if program[statement].op == "loop":
                self._loop(statement)
            else:
                # A carry's next value is made in its place, if nothing reads the old one afterwards.
                heirs = [
                    c
                    for c, value in carried.items()
                    if value == statement and last.get(c, 0) <= statement and c not in kept
                ]
                is_guarded = scope in division.interiors and self._is_masks_only(statement)
                with (
                    self._off_the_interior(scope) if is_guarded else nullcontext(),
                    self.repeated(MASKED_SHARE if is_guarded else 1),
                ):
                    self._statement(statement, dying, self._values[heirs[0]] if heirs else None)
            for arg in dying:
                self._release(arg)
        for carry, value in carried.items():
            self._save(carry, value)
        for value in dict.fromkeys(carried.values()):
            if value in made and value not in kept and all(self._values.get(value) != self._values[c] for c in carried):
                self._release(value)

    def _save(self, target: int, source: int) -> None:
        place = self._values[target]
        assert isinstance(place, Vec)
        self.copy(place, self._value(source))

    def _release(self, position: int) -> None:
        """One whose tile another value has taken over is no longer listed."""
        value = self._values.pop(position, None)
        if isinstance(value, Vec) and value.stage in self._landed:
            self.do(fifos.tfree(self._landed[value.stage]))
        elif isinstance(value, Vec):
            self.give(value.stage)

    def _multiplies(self, statement: int, factor: Factor) -> bool:
        dots = (dot for dot in self.division.dots if factor in factors_of(self.program[dot]))
        return any(statement in (dot, *self.program.enclosing(dot)) for dot in dots)

    def _loop(self, loop: int) -> None:
        program, resident = self.program, {carry: dot for dot, carry in self.division.resident.items()}
        carried = {c: value for c, value in program.carried[loop].items() if c in self._needed and c not in resident}
        for carry in carried:
            self._values[carry] = self.new(program[carry].axes)
            self._save(carry, program[carry].args[0])
        body = program.body(loop)
        if loop in self.division.skews:
            self._skewed(loop, body, carried)
        elif carried or any(
            (at in self._needed and (at not in resident.values() or self._reads(at))) or program[at].op == "loop"
            for at in body
        ):
            with self.loop(loop):
                self._body(loop, body, carried=carried)
        for carry in program.carried[loop]:
            if carry in resident:
                self._values[carry] = self._receive(resident[carry])

    def _skewed(self, loop: int, body: Sequence[int], carried: Mapping[int, int]) -> None:
        tail, saved = self.division.skews[loop]
        saved = tuple(position for position in saved if not self._is_scalar(position))
        copies = {position: self.new(self.program[position].axes) for position in saved}
        late = [position for position in body if position in tail]
        sent = [f for f in self.division.sent if self.division.home(f) == loop]
        with self.loop(loop, 1):
            with self.head(loop):
                early = {carry: value for carry, value in carried.items() if carry not in tail}
                kept = {*saved, *early.values(), *(factor.value for factor in sent)}
                self._body(loop, [position for position in body if position not in tail], kept, sends=False)
                for factor in sent:
                    self._send(factor)
            present = {position: self._values[position] for position in saved}
            with self.tail(loop, 1):
                self._values |= copies
                self._body(loop, late, carried={c: value for c, value in carried.items() if c in tail}, sends=False)
            with self.head(loop):
                self._values |= present
                for position, copy in copies.items():
                    self.copy(copy, present[position])
                for carry, value in early.items():
                    self._save(carry, value)
                for position in sorted(kept.intersection(body)):
                    self._release(position)
        for copy in copies.values():
            self.give(copy.stage)

    def _send(self, factor: Factor) -> None:
        fifo, axes = self._links[factor], self.program[factor.value].axes
        shape = self.division.vector_shape(axes)
        with self.spread(self._value(factor.value), axes) as source:
            sent = self.own_tile(factor.dtype, shape, "factor", "NZ" if fifo.is_on_chip else "ND")
            if fifo.is_on_chip and factor.dtype is not DType.f32:
                with self.borrowed(shape, factor.dtype) as narrow:
                    self.convert(narrow, source, shape)
                    self.convert(sent, narrow, shape)
            else:
                self.convert(sent, source, shape)
        self.do(fifos.tpush(fifo, sent))

    def _receive(self, dot: int) -> Vec:
        fifo = self._links[dot]
        self.do(fifos.tpop(fifo))
        self._landed[fifo.landing] = fifo
        return Vec(fifo.landing, self.program[dot].axes)

    def _target(self, position: int, dying: Sequence[int], heir: Operand | None) -> Vec:
        """An elementwise result takes over the tile of an operand that is read for the last time."""
        node = self.program[position]
        if node.is_elementwise and isinstance(heir, Vec):
            return heir
        kept = self._shortcuts.get(position, (0, None))[1]
        for arg in sorted(dying, key=lambda arg: arg != kept) if node.is_elementwise else ():
            value = self._values[arg]
            is_free = isinstance(value, Vec) and (self.is_pooled(value.stage) or self._in_place or arg == kept)
            if isinstance(value, Vec) and is_free and value.axes == node.axes:
                del self._values[arg]
                return value
        return self.new(node.axes)

    def _statement(self, position: int, dying: Sequence[int], heir: Operand | None) -> None:
        program, node = self.program, self.program[position]
        if node.op == "dot":
            if position not in self.division.resident:
                self._values[position] = self._receive(position)
            return
        if node.op == "store":
            self._store(node)
            return
        comparison = self._comparison(node) if node.op == "select" else None
        inputs = node.args[len(node.along) :] if comparison is None else (*program[comparison].args, *node.args[1:])
        args = [self._value(arg) for arg in inputs]
        self._values[position] = target = self._target(position, dying, heir)
        if node.op in BINARY:
            self.binary(node.op, target, *args)
        elif node.op == "exp_difference":
            with self.spread(args[0], node.axes) as tile, self.spread(args[1], (node.axes[0], UNIT)) as column:
                self.apply("TROWEXPANDEXPDIF", target.stage, tile, column)
        elif node.op in ("select", *COMPARISONS):
            self._select(position, target, node if comparison is None else program[comparison], args)
        elif node.op in _COPIES or (node.op, node.dtype) == ("cast", DType.f32):
            self.copy(target, args[0])
        elif node.op in ("load", "iota"):
            self._load(node, target)
        else:
            with self.spread(args[0], program[node.args[0]].axes) as source:
                self._unary(node, target, Vec(source, program[node.args[0]].axes))
        is_only_converted = all(program[user].op == "to_real" for user in program.users[position])
        if node.dtype is DType.i64 and node.op in _MAY_GROW and not is_only_converted:
            self.do(slices.check_exact(target.stage))

    def _unary(self, node: TileNode, target: Vec, source: Vec) -> None:
        if node.op == "reduce":
            self.reduce(node.text, node.number, target, source)
        elif node.op == "transpose":
            self.transpose(target, source)
        elif node.op == "cast":
            with self.borrowed(shape := self.division.vector_shape(node.axes), node.dtype) as narrow:
                self.convert(narrow, source.stage, shape)
                self.convert(target.stage, narrow, shape)
        else:
            self.apply(UNARY[node.op], target.stage, source.stage)

    def _select(self, position: int, target: Vec, test: TileNode, args: list[Operand]) -> None:
        """`test` is a comparison, or a select whose condition is a value."""
        op, compared = (test.op, args[:2]) if test.op != "select" else ("differs", [args[0], 0])
        if_true, if_false = args[-2:] if self.program[position].op == "select" else (1, 0)
        are_integers = all(self.program[arg].dtype not in FLOATS for arg in test.args[:2])
        shortcut = self._shortcuts.get(position)
        with (
            self._off_the_interior(self.program.scopes[position]) if shortcut else nullcontext(),
            self.repeated(MASKED_SHARE if shortcut else 1),
            self.mask(op, compared[0], compared[1], target.axes, are_integers) as bits,
        ):
            self.select(target, bits, if_true, if_false)
        if shortcut and (kept := if_true if shortcut[1] == self.program[position].args[1] else if_false) != target:
            with self.p.otherwise():
                self.copy(target, kept)

    # Global memory

    def _first_row(self, access: TileNode) -> Int:
        is_halved = self.division.is_split and access.axes[0] != UNIT
        return self.p.half * self.division.vector_shape(access.axes)[0] if is_halved else 0

    def _manner(self, access: TileNode) -> str:
        """Whether it moves as one "box", as "rows", or as "elements"."""
        manner, (down, across) = manner_of(self.scalars, access), steps_along(self.program, access)
        if manner == "elements" or (access.axes[1] != UNIT and across != 1):
            return "elements"
        width = 1 if access.axes[1] == UNIT else self.program.extents(access)[access.along.index(1)]
        return manner if access.axes[0] == UNIT or down >= min(width, self.division.extent(access.axes[1])) else "rows"

    def _stored_as(self, access: TileNode) -> DType:
        if access.op == "iota":
            return DType.i32
        return DType.i8 if access.text else self.arguments[access.number].tensor.dtype

    def _load(self, node: TileNode, target: Vec) -> None:
        rows, columns = self.division.vector_shape(node.axes)
        first, dtype = self._first_row(node), self._stored_as(node)
        is_column = node.axes[1] == UNIT
        if node.op == "iota" and not is_column:
            with self.borrowed((rows, columns), dtype) as staged:
                self.apply("TCI", staged, 0)
                self.convert(target.stage, staged, (rows, columns))
            return
        manner = "elements" if node.op == "iota" else self._manner(node)
        if manner != "elements" and dtype.itemsize == 8:  # which the vector unit cannot fill with zeros
            manner = "elements"
        staged = self.own_tile(
            dtype, (rows, columns), "position" if node.op == "iota" else f"{self.program.names[node.number]}_in"
        )
        if manner == "box":
            self.load_box(staged, node, self.scalars.box(node, first, rows), (rows, columns))
        elif manner == "rows":
            self.do(slices.clear(self.machine, staged))
            with self.counting("row", rows) as row:
                self.move(staged, node, self.scalars.box(node, first + row, 1), row)
        else:
            with self.counting("row", rows) as row, self.counting("column", columns) as column:
                place = first + row, 0 if is_column else column
                value = place[0] if node.op == "iota" else self.scalars.loaded(node, self.scalars.element(node, *place))
                self.do(slices.set_element(self.machine, staged, row, column, value))
        if is_column and manner != "elements":
            with self.borrowed((rows, columns)) as wide:
                self.convert(wide, staged, (rows, columns))
                self.apply("TROWEXPAND", target.stage, wide)
        else:
            self.convert(target.stage, staged, (rows, columns))

    def _store(self, node: TileNode) -> None:
        rows, columns = self.division.vector_shape(node.axes)
        first, dtype = self._first_row(node), self._stored_as(node)
        name, manner, p = self.program.names[node.number], self._manner(node), self.p
        staged = self.own_tile(dtype, (rows, columns), f"{name}_out")
        with self.spread(self._value(node.args[-1]), node.axes) as source:
            if dtype not in FLOATS:
                self.do(slices.check_exact(source))
            self.convert(staged, source, (rows, columns))
        # On A2 an idle vector core still runs the program, for its flags.
        with self.scalars.when(equal(p.half, 0) if self.division.dots and not self.division.is_split else 1):
            if manner == "box":
                self.move(staged, node, self.scalars.box(node, first, rows))
            elif manner == "rows":
                with self.counting("row", rows) as row:
                    self.move(staged, node, self.scalars.box(node, first + row, 1), row)
            else:
                alone = self.own_tile(dtype, (1, 32 // dtype.itemsize), "element")
                with (
                    self.counting("row", rows) as row,
                    self.counting("column", self.division.extent(node.axes[1])) as column,
                ):
                    indices, is_inside = self.scalars.element(node, first + row, column)
                    self.do(slices.pick_element(self.machine, alone, staged, row, column))
                    self.move(alone, node, Box(indices, is_inside, 1))

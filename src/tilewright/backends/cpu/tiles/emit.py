"""A tile program as one task's LLVM IR. Loops run to their true counts, so nothing past an edge needs a mask."""

from contextlib import nullcontext
from functools import lru_cache

from msgspec.structs import replace

from tilewright.backends.cpu.amx.tiles import Tiles
from tilewright.backends.cpu.arguments import new_task, sizeless
from tilewright.backends.cpu.ir import Value, Variable
from tilewright.backends.cpu.memory import STORAGE
from tilewright.backends.cpu.sweep_code import across_lanes
from tilewright.backends.cpu.tiles.homes import Homes, vector_side
from tilewright.backends.cpu.tiles.paired_products import AmxProduct, Avx512Product
from tilewright.backends.cpu.tiles.products import FmaProduct
from tilewright.backends.cpu.tiles.vectors import Place, Vectors
from tilewright.backends.cpu.vector_math import OPERATIONS
from tilewright.hardware.machine import Cpu
from tilewright.tile.meaning import identity
from tilewright.tile.passes.ranges import integer_ranges
from tilewright.tile.program import NOWHERE, SCALAR, UNIT, TileNode, TileProgram


class _Task(Vectors):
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
            target = self.home(position, Place(place.at[::-1], 0, 1))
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
                        combine(total.get(), self.value(node.args[0], Place((row, place.at[1]), 1, lanes)).splat(lanes))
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

    def dot(self, position: int) -> None:
        if position in self.homes.paired:
            (AmxProduct if self.homes.on_amx else Avx512Product)(self, position, self.tiles).emit()
        else:
            FmaProduct(self, position).emit()

    def body(self, scope: int) -> None:
        statements = {"loop": self.loop, "dot": self.dot, "reduce": self.reduce, "transpose": self.transpose}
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
        self.tiles = Tiles(self.f)
        with self.tiles.configured() if self.homes.on_amx else nullcontext():
            self.body(NOWHERE)


@lru_cache(64)
def _pattern_source(pattern: TileProgram, machine: Cpu, narrow: frozenset[int]) -> str:
    with new_task("tiles") as f:
        _Task(f, Homes(pattern, machine), narrow).task(f.arguments[1])
    return f.source


def source(program: TileProgram, machine: Cpu) -> str:
    """Sizes and most strides are run-time values, so it is written once for all of them."""
    ranges, comparisons = integer_ranges(program), program.find("less", "at_most", "equal")
    narrow = frozenset(at for at in comparisons if all(ranges[arg].fits(32) for arg in program[at].args))
    nodes = tuple(replace(node, number=0) if node.op == "size" else node for node in program.nodes)
    pattern = replace(program, nodes=nodes, tensors=tuple(map(sizeless, program.tensors)), flops=0)
    return _pattern_source(pattern, machine, narrow)

"""What a tile program's three kernels must agree on: its statements, and the circular buffers between them."""

from collections.abc import Sequence
from functools import cached_property

from tilewright.backends.tensix.formats import FP32, TILE
from tilewright.backends.tensix.language import units
from tilewright.backends.tensix.language.stores import Stored
from tilewright.dtypes import FLOATS, DType
from tilewright.planning.schedule import require
from tilewright.tile.passes.edges import masked, with_interiors
from tilewright.tile.passes.expand import expanded
from tilewright.tile.passes.padding import known_extents
from tilewright.tile.passes.ranges import integer_ranges
from tilewright.tile.passes.scalar_unit import on_scalar_unit
from tilewright.tile.passes.transfers import by_rows
from tilewright.tile.passes.work import mean_trips
from tilewright.tile.program import LOOPS, UNIT, TileProgram, reachable

COPIES = ("broadcast", "to_real")
REGISTERS = 4  # the f32 tiles in half of DEST
FENCE, WORDS, POSITIONS, READER_BOUNCE, WRITER_BOUNCE, _FIRST_RING = range(len(units.SCRATCH), len(units.SCRATCH) + 6)
_MOST_BUFFERS = 32
_PRIMITIVES = {*units.BINARY, *units.UNARY, *COPIES, "select"}


class Homes:
    """Of a program whose tile sizes are fixed. A vector is held repeated across its tiles, so it broadcasts freely."""

    def __init__(self, program: TileProgram, tensors: Sequence[Stored]) -> None:
        program = expanded(program, _PRIMITIVES)
        self.tensors, self.extents = tensors, known_extents(program, lambda _: TILE)
        self.program, self.interiors = with_interiors(
            by_rows(masked(program, self.extents), spares_factors=False), self.extents
        )
        self.uniform = on_scalar_unit(self.program)
        self.needed = reachable(self.program.find("store"), self.reads)
        accesses = sorted(at for at in self.needed if self.program[at].op in ("load", "store"))
        most = _MOST_BUFFERS - _FIRST_RING
        require(len(accesses) <= most, f"it has {len(accesses)} loads and stores, and a core has buffers for {most}")
        self.rings = {position: number for number, position in enumerate(accesses, _FIRST_RING)}

    def tiles(self, axes: tuple[int, int]) -> tuple[int, int]:
        rows, columns = (max(self.extents.of(self.program, axis) // TILE, 1) for axis in axes)
        return rows, columns

    def trips(self, loop: int) -> int:
        """Of a sequential loop, on average."""
        return round(mean_trips(self.program, loop))

    def is_scalar(self, position: int) -> bool:
        node = self.program[position]
        return position in self.uniform or (node.op == "broadcast" and node.args[0] in self.uniform)

    def reads(self, position: int) -> list[int]:
        """The tiles that it is computed from."""
        args = self.program.inputs(position)[len(self.program[position].indices) :]
        return [arg for arg in args if not self.is_scalar(arg)]

    def ringed_factor(self, dot: int, side: int) -> int | None:
        """The load that the matrix unit can take straight from its buffer. It can transpose the right one."""
        program, position = self.program, self.program[dot].args[side]
        if side and program[position].op == "transpose":
            position = program[position].args[0]
        load = program[position]
        if load.op != "load" or UNIT in load.axes or position in self.uniform or program[dot].text == DType.f16:
            return None
        return None if self.tensors[load.number].format is FP32 else position

    def starts_at_zero(self, carry: int) -> bool:
        """Whether it is the sum of a product's steps, of which the first need not read it."""
        program, loop = self.program, self.program.scopes[carry]
        initial, (start, stop) = program[program[carry].args[0]], (program[arg] for arg in program[loop].args)
        value = program.carried[loop][carry]
        inner = [user for user in program.users[carry] if loop in program.enclosing(user)]
        return (
            initial.op == "broadcast"
            and (program[initial.args[0]].op, program[initial.args[0]].text) == ("real", "0.0")
            and start.op == stop.op == "int"
            and start.number == 0 < stop.number
            and inner == [value]
            and (program[value].op, program.scopes[value]) == ("dot", loop)
            and carry not in program[value].args[:2]
        )

    @cached_property
    def inlined(self) -> set[int]:
        """The values that never leave DEST: each is computed inside the one statement that reads it."""
        program, readers = self.program, dict[int, list[int]]()
        for position in self.needed:
            for arg in self.reads(position):
                readers.setdefault(arg, []).append(position)
        found = {at for at in self.needed if program[at].op == "iota"}
        for position in sorted(self.needed):
            node = program[position]
            for side, arg in enumerate(node.args) if node.op not in ("carry", "transpose", "load") else ():
                own = program[arg]
                if readers.get(arg) != [position] or program.scopes[arg] != program.scopes[position]:
                    continue
                if (
                    node.op == "dot"
                    and side < 2
                    and own.op == "transpose"
                    and self.ringed_factor(position, side) is not None
                ):
                    found.add(arg)
                elif (
                    own.is_elementwise
                    and (own.axes == node.axes or node.op in ("dot", "reduce"))
                    and (node.op, side) != ("dot", 2)
                ):
                    found.add(arg)
                    if self.registers(position, found) > REGISTERS:
                        found.remove(arg)
        return found

    def registers(self, position: int, inlined: set[int]) -> int:
        """That its statement needs, when the operand that needs the most is computed first."""
        node = self.program[position]
        args = node.args[len(node.along) :] if node.op != "iota" else ()
        needs = sorted((self.registers(arg, inlined) if arg in inlined else 1 for arg in args), reverse=True)
        if node.op in ("dot", "reduce"):
            return needs[0] + (node.op == "reduce")
        return max((need + held for held, need in enumerate(needs)), default=1)

    @cached_property
    def words(self) -> list[int]:
        """The integers that the reader fetches for the compute kernel, which cannot."""
        program = self.program
        roots = [arg for at in self.needed for arg in program[at].args[len(program[at].along) :] if self.is_scalar(arg)]
        roots += [*program.find(*LOOPS), *(each.condition for each in self.interiors.values())]
        found = reachable(roots, lambda at: () if program[at].op == "load" else program.inputs(at))
        return sorted(position for position in found if program[position].op == "load")

    @property
    def integer(self) -> str:
        """The narrowest type that surely holds its scalars."""
        pairs = zip(self.program.nodes, integer_ranges(self.program), strict=True)
        fits = all(
            known.fits(31)
            for at, (node, known) in enumerate(pairs)
            if node.dtype not in FLOATS and at not in self.needed and node.op != "end"
        )
        return "int32_t" if fits else "int64_t"

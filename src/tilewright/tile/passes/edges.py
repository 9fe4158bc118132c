"""Edges, for machines whose tiles are always whole: what lies past one must reach no sum, maximum or store.

Masks become ordinary selects. Each loop then gets a condition under which its selects, the user's causal mask
among them, need not be evaluated at all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from tilewright.dtypes import FLOATS, DType
from tilewright.tile.meaning import identity
from tilewright.tile.passes.ranges import IntegerRange
from tilewright.tile.passes.rewrite import Rewriter
from tilewright.tile.program import NOWHERE, SCALAR, UNIT, TileNode, TileProgram


@dataclass(frozen=True)
class TileExtents:
    """The extent that the machine gives a tile along each axis: loops go by name, and fixed axes by extent."""

    extents: Mapping[str | int, int]
    divided: frozenset[str] = frozenset()  # the loops whose last tile is known to be full too

    def __hash__(self) -> int:
        return hash((frozenset(self.extents.items()), self.divided))

    def of(self, program: TileProgram | Rewriter, axis: int) -> int:
        return 1 if axis == UNIT else self.extents[-axis if axis < 0 else program[axis].text]

    def is_exact(self, program: TileProgram | Rewriter, axis: int) -> bool:
        """Whether only a loop's last tile can be part full."""
        return self.of(program, axis) == (-axis if axis < 0 else program[axis].number)

    def is_whole(self, program: TileProgram | Rewriter, axis: int) -> bool:
        return (axis < 0 or program[axis].text in self.divided) and self.is_exact(program, axis)


def divided_loops(program: TileProgram, ranges: Sequence[IntegerRange]) -> frozenset[str]:
    loops = (program[loop] for loop in program.find("loop"))
    return frozenset(
        loop.text
        for loop in loops
        if loop.overruns or not any(ranges[bound].divisor % loop.number for bound in loop.args)
    )


class Interior(NamedTuple):
    """While `condition` holds, each of the selects in `shortcuts` equals the node that it maps to."""

    condition: int
    shortcuts: dict[int, int]


def ends_with_tensor(program: TileProgram, padding: TileExtents, access: TileNode, side: int) -> bool:
    """Whether all that lies past the tile's edge lies past the tensor's too, where loads give zero."""
    axis = access.axes[side]
    if padding.is_whole(program, axis):
        return True
    if side not in access.along:
        return False
    index = access.along.index(side)
    start, extent = program[access.args[index]], program.extents(access)[index]
    if axis < 0:
        return start.op in ("int", "size") and start.number - axis >= extent
    stop = program[program[axis].args[1]]
    is_unmoved = access.args[index] == axis and padding.is_exact(program, axis)
    return is_unmoved and stop.op in ("int", "size") and stop.number >= extent


def is_bulk_operand(program: TileProgram, position: int) -> bool:
    """Whether a product's operand is a load that a producer can fetch into a ring, knowing no consumer's tiles."""
    node = program[position]
    return node.op == "load" and not node.text and position in program.indexing


def _inside(new: Rewriter, axis: int, side: int) -> int:
    positions = new.add(TileNode("iota", axes=(UNIT, axis) if side else (axis, UNIT)))
    if axis < 0:
        return new.apply("less", positions, new.integer(-axis), dtype=DType.bool)
    count = new.apply("min", new.apply("sub", new[axis].args[1], axis), new.integer(new[axis].number))
    return new.apply("less", positions, count, dtype=DType.bool)


def _masked(new: Rewriter, padding: TileExtents, value: int, side: int, operation: str) -> int:
    node = new[value]
    if padding.is_whole(new, node.axes[side]):
        return value
    fill = identity(operation, node.dtype)
    filler = (
        TileNode("real", dtype=DType.f32, text=repr(fill)) if node.dtype in FLOATS else TileNode("int", number=fill)
    )
    dtype = DType.i64 if node.dtype is DType.bool else node.dtype
    return new.apply("select", _inside(new, node.axes[side], side), value, new.add(filler), dtype=dtype)


def masked(program: TileProgram, padding: TileExtents) -> TileProgram:
    """Operands in rings are left alone: they are zeroed there, if the tensor's own edge does not do it."""
    new = Rewriter(program)
    for position, node in enumerate(program.nodes):
        args = list(new.translated(position).args)
        if node.op == "reduce":
            args[0] = _masked(new, padding, args[0], node.number, node.text)
        elif node.op == "dot":
            for operand, side in (0, 1), (1, 0):
                if not is_bulk_operand(program, node.args[operand]):
                    args[operand] = _masked(new, padding, args[operand], side, "add")
        new.copy(position, args=tuple(args))
    return new.finish()


class _Prover:
    """Builds scalar conditions under which a tile of truth values is the same throughout."""

    def __init__(self, new: Rewriter, padding: TileExtents) -> None:
        self.new, self.old, self.padding = new, new.old, padding

    def bounds(self, position: int) -> tuple[int, int] | None:
        new, node = self.new, self.old[position]
        if node.axes == SCALAR:
            is_known = position in self.old.uniform and position in new.moved and node.dtype is DType.i64
            return (new.moved[position],) * 2 if is_known else None
        if node.op == "iota":
            return new.integer(0), new.integer(max(self.padding.of(self.old, axis) for axis in node.axes) - 1)
        if node.op in ("add", "sub") and (x := self.bounds(node.args[0])) and (y := self.bounds(node.args[1])):
            y = y if node.op == "add" else y[::-1]
            return new.apply(node.op, x[0], y[0]), new.apply(node.op, x[1], y[1])
        return None

    def always(self, position: int, truth: bool) -> int | None:
        new, node = self.new, self.old[position]
        if node.op in ("less", "at_most") and (x := self.bounds(node.args[0])) and (y := self.bounds(node.args[1])):
            opposite = "at_most" if node.op == "less" else "less"
            return new.apply(*((node.op, x[1], y[0]) if truth else (opposite, y[1], x[0])), dtype=DType.bool)
        if node.op in ("and", "or"):
            first, second = (self.always(arg, truth) for arg in node.args)
            if (node.op == "and") != truth:
                return second if first is None else first
            return None if first is None or second is None else new.apply("and", first, second, dtype=DType.bool)
        return None


def with_interiors(program: TileProgram, padding: TileExtents) -> tuple[TileProgram, dict[int, Interior]]:
    """Adds, after the scalars of each innermost loop, the condition under which its masks hide nothing."""
    new, interiors = Rewriter(program), {}
    prover, outer = _Prover(new, padding), {program.scopes[loop] for loop in program.find("loop")}
    proved = {NOWHERE, *outer}
    for position, node in enumerate(program.nodes):
        loop = program.scopes[position]
        if loop not in proved and position not in program.uniform and node.op != "carry":
            proved.add(loop)
            conditions, shortcuts = [], {}
            for select in (each for each in program.body(loop) if program[each].op == "select"):
                condition, if_true, if_false = program[select].args
                truth = program[if_false].axes == SCALAR  # a mask's filler is the scalar
                if loop in program.sources([condition]) and (proof := prover.always(condition, truth)) is not None:
                    conditions.append(proof)
                    shortcuts[select] = if_true if truth else if_false
            for proof in conditions[1:]:
                conditions[0] = new.apply("and", conditions[0], proof, dtype=DType.bool)
            if shortcuts:
                interiors[loop] = Interior(conditions[0], shortcuts)
        new.copy(position)
    moved = new.moved
    return replace(program, nodes=tuple(new.nodes)), {
        moved[loop]: Interior(condition, {moved[select]: moved[value] for select, value in shortcuts.items()})
        for loop, (condition, shortcuts) in interiors.items()
    }

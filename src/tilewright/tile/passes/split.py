"""Splitting a reduction: one program leaves each part's values in a workspace, and another merges them in order."""

from typing import NamedTuple

from msgspec.structs import replace

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import PlanError
from tilewright.ops.tensor import Tensor, round_up
from tilewright.tile.passes.rewrite import Rewriter, pruned
from tilewright.tile.passes.work import stop_of
from tilewright.tile.program import NOWHERE, UNIT, TileNode, TileProgram

_ALIGNMENT = 128
_ONE_STEP = 1 << 28  # a tile size that covers any loop, and still adds up within 32 bits


class Split(NamedTuple):
    """Both programs take the whole one's tensors, and then those that lie at `offsets` in the workspace."""

    parts: TileProgram
    merging: TileProgram
    offsets: list[int]
    workspace_bytes: int


def _stretched(node: TileNode) -> TileNode:
    return replace(node, number=_ONE_STEP) if node.stretches else node


def whole(program: TileProgram) -> TileProgram:
    """With its loop left in one piece."""
    nodes = tuple(TileNode("int") if node.op == "merge" else _stretched(node) for node in program.nodes)
    return pruned(replace(program, nodes=nodes)) if nodes != program.nodes else program


def split_loop(program: TileProgram) -> int | None:
    """The loop that may be split. Each of its values must be merged, and have a place of its own in the workspace."""
    for merge in program.find("merge"):
        carries = program[merge].args[: len(program[merge].args) // 2]
        loop = program.scopes[carries[0]]
        tiled = {axis for axis in program.find("parallel") if program[axis].number != 1}
        has_places = all(tiled <= set(axes := program[c].axes) and (axes[0] != axes[1] or axes[0] < 0) for c in carries)
        if set(carries) == set(program.carried[loop]) and has_places and program.scopes[loop] == NOWHERE:
            return loop
    return None


def _partial_tensor(program: TileProgram, carry: TileNode, parts: int) -> Tensor:
    others = [stop_of(program, axis) for axis in program.find("parallel") if axis not in carry.axes]
    own = [stop_of(program, axis) if axis >= 0 else -axis for axis in carry.axes if axis != UNIT]
    return Tensor.dense(DType.f32 if carry.dtype in FLOATS else carry.dtype, [parts, *others, *own])


def _access(new: Rewriter, op: str, carry: int, slot: int, part: int, *value: int) -> int:
    old, node = new.old, new.translated(carry)
    others = [new.moved[axis] for axis in old.find("parallel") if axis not in old[carry].axes]
    sides = [side for side in (0, 1) if node.axes[side] != UNIT]
    starts = [node.axes[side] if node.axes[side] >= 0 else new.integer(0) for side in sides]
    along = (NOWHERE,) * (1 + len(others)) + tuple(sides)
    dtype = DType.f32 if op == "store" and node.dtype in FLOATS else node.dtype
    return new.add(TileNode(op, (part, *others, *starts, *value), dtype, node.axes, slot, along=along))


def _parts(program: TileProgram, loop: int, count: int, slots: dict[int, int]) -> Rewriter:
    new = Rewriter(program)
    parts = new.add(TileNode("size", number=count))
    for position, node in enumerate(program.nodes):
        if position == loop:
            part = new.add(TileNode("parallel", (new.integer(0), parts), number=1, text="part"))
            start, stop = new.translated(loop).args
            block = new.integer(node.number)
            round_of_parts = new.apply("mul", block, parts)
            padded = new.apply("add", new.apply("sub", stop, start), new.apply("sub", round_of_parts, new.integer(1)))
            steps = new.apply("max", new.apply("floor_divide", padded, round_of_parts), new.integer(0))
            first = new.apply("add", start, new.apply("mul", part, length := new.apply("mul", steps, block)))
            last = new.apply("min", stop, new.apply("add", first, length))
            new.copy(loop, args=(first, last), number=_stretched(node).number)
        elif node.op == "block" and node.args == (loop,) and program[loop].stretches:
            rest = new.apply("sub", last, new.moved[loop])
            new.moved[position] = new.apply("min", rest, new.integer(_ONE_STEP))
        elif node.op != "store" or loop in program.enclosing(position):
            new.copy(position)
        if node.op == "end" and node.args[0] == loop:
            break
    for carry, slot in slots.items():
        _access(new, "store", carry, slot, part, new.moved[carry])
    return new


def _merging(program: TileProgram, loop: int, count: int, slots: dict[int, int]) -> Rewriter:
    new, (merge,) = Rewriter(program), program.find("merge")
    end = next(end for end in program.find("end") if program[end].args[0] == loop)
    merged = dict(zip(program[merge].args, program[merge].args[len(slots) :], strict=False))
    for position in range(loop):
        new.copy(position)
    part = new.add(TileNode("loop", (new.integer(0), new.integer(count)), number=1, text="part"))
    for carry in slots:
        new.copy(carry)
    for position in sorted(program.sources(merged.values())):
        if program[position].op == "other":
            carry = program[position].args[0]
            new.moved[position] = _access(new, "load", carry, slots[carry], part)
        elif position > end:
            if program[position].op in ("loop", "carry"):
                raise PlanError("a merge cannot contain a loop, nor read the values of a later one")
            new.copy(position)
    new.add(TileNode("end", (part, *(new.moved[merged[carry]] for carry in slots))))
    for position in range(end + 1, len(program.nodes)):
        if position != merge:
            new.copy(position)
    return new


def split(program: TileProgram, block: int, count: int) -> Split:
    """`block` is the size of the split loop's tiles. The other loops keep theirs open."""
    if (loop := split_loop(program)) is None:
        raise PlanError(
            "splits need a tl.merge of all the values that a loop carries, each along every tiled parallel axis"
        )
    slots = {carry: len(program.tensors) + number for number, carry in enumerate(program.carried[loop])}
    partials = [_partial_tensor(program, program[carry], count) for carry in slots]
    offsets = [0]
    for tensor in partials:
        offsets.append(offsets[-1] + round_up(tensor.span_bytes, _ALIGNMENT))
    names = (*program.names, *(f"partial{number}" for number in range(len(slots))))
    common = {"tensors": (*program.tensors, *partials), "names": names}
    nodes = (*program.nodes[:loop], replace(program[loop], number=block), *program.nodes[loop + 1 :])
    parts = _parts(replace(program, nodes=nodes), loop, count, slots).finish(**common)
    merging = _merging(program, loop, count, slots).finish(name=f"{program.name}_merge", flops=0, **common)
    return Split(parts, merging, offsets[:-1], offsets[-1])

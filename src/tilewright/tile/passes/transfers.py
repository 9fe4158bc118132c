"""Loads and stores on machines that move a tensor's rows."""

from msgspec.structs import replace

from tilewright.tile.passes.rewrite import Rewriter
from tilewright.tile.program import UNIT, TileNode, TileProgram


def steps_along(program: TileProgram, access: TileNode) -> tuple[int, int]:
    """The elements of its tensor between the tile's rows, and between its columns."""
    pairs = list(zip(access.along, program.tensors[access.number].strides, strict=True))
    rows, columns = (sum(stride for along, stride in pairs if along == side) for side in (0, 1))
    return rows, columns


def by_rows(program: TileProgram, spares_factors: bool) -> TileProgram:
    """A slice whose tensor is dense down its columns is moved as its transpose, unless it is a spared factor."""
    new = Rewriter(program)
    for position, old in enumerate(program.nodes):
        node, users = new.translated(position), [program[user] for user in program.users[position]]
        down, across = steps_along(program, old) if old.along else (0, 0)
        is_box = not old.text and program.uniform.issuperset(old.indices)
        is_factor = users and all(user.op == "dot" and position not in user.args[2:] for user in users)
        if not (is_box and down == 1 < across and UNIT not in node.axes) or (is_factor and spares_factors):
            new.copy(position)
            continue
        turned = replace(node, axes=node.axes[::-1], along=node.transposed_along)
        if node.op == "load":
            new.moved[position] = new.add(TileNode("transpose", (new.add(turned),), node.dtype, node.axes))
        else:
            value = new[node.args[-1]]
            flipped = new.add(TileNode("transpose", (node.args[-1],), value.dtype, value.axes[::-1]))
            new.add(replace(turned, args=(*node.indices, flipped)))
    return new.finish()

"""Building one program from another."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.tile.program import LOOPS, NOWHERE, SCALAR, UNIT, TileNode, TileProgram

# Never merged by common subexpression elimination. Sizes that happen to be equal must not shape the code.
_DISTINCT = (*LOOPS, "carry", "end", "store", "size", "parameter")


class Rewriter:
    """`moved` says where each node of the old program went. Equal nodes are made once."""

    def __init__(self, old: TileProgram) -> None:
        self.old, self.nodes = old, list[TileNode]()
        self.moved: dict[int, int] = {}
        self._visible: list[dict[TileNode, int]] = [{}]  # for each loop that is open

    def __getitem__(self, position: int) -> TileNode:
        return self.nodes[position]

    def add(self, node: TileNode) -> int:
        if node.op not in _DISTINCT:
            key = replace(node, line=0)
            for known in self._visible:
                if key in known:
                    return known[key]
            self._visible[-1][key] = len(self.nodes)
        elif node.op == "loop":
            self._visible.append({})
        elif node.op == "end":  # values computed from its carries are stale now
            self._visible.pop()
        self.nodes.append(node)
        return len(self.nodes) - 1

    def translated(self, position: int) -> TileNode:
        node = self.old[position]
        moved, (rows, columns) = self.moved, node.axes
        axes = rows if rows < 0 else moved[rows], columns if columns < 0 else moved[columns]
        return replace(node, args=tuple([moved[arg] for arg in node.args]), axes=axes)

    def copy(self, position: int, **changes: Any) -> int:
        self.moved[position] = self.add(replace(self.translated(position), **changes))
        return self.moved[position]

    def integer(self, number: int) -> int:
        return self.add(TileNode("int", number=number))

    def apply(self, op: str, *args: int, dtype: DType = DType.i64) -> int:
        rows, columns = (
            next((self[a].axes[side] for a in args if self[a].axes[side] != UNIT), UNIT) for side in (0, 1)
        )
        return self.add(TileNode(op, args, dtype, (rows, columns)))

    def finish(self, **changes: Any) -> TileProgram:
        return pruned(replace(self.old, nodes=tuple(self.nodes), **changes))


def pruned(program: TileProgram, also: Iterable[int] = ()) -> TileProgram:
    """Without what no store needs. In each loop, scalars come as early as they can, for every worker reads them."""
    roots = [*program.find("store", "merge", "parallel"), *also]
    live = program.sources([*roots, *(loop for root in roots for loop in program.enclosing(root))])
    rewriter = Rewriter(program)

    def copy_body(scope: int) -> None:
        body = [position for position in program.body(scope) if position in live]
        for position in body:
            node = program[position]
            if position in program.uniform and node.op != "loop" and all(arg in rewriter.moved for arg in node.args):
                rewriter.copy(position)
        for position in body:
            if position not in rewriter.moved:
                rewriter.copy(position)
                if program[position].op == "loop":
                    carried = {carry: value for carry, value in program.carried[position].items() if carry in live}
                    for carry in carried:
                        rewriter.copy(carry)
                    copy_body(position)
                    rewriter.add(TileNode("end", tuple(rewriter.moved[each] for each in (position, *carried.values()))))

    copy_body(NOWHERE)
    return replace(program, nodes=tuple(rewriter.nodes))


def sized(program: TileProgram, blocks: Mapping[str, int]) -> TileProgram:
    """With the size of every loop's tiles, by the loop's name."""
    loops = {node.text: node for node in program.nodes if node.op in LOOPS}

    def fixed(node: TileNode) -> TileNode:
        if node.op == "block":
            loop = program[node.args[0]] if node.args else loops[node.text]
            return TileNode("int", axes=SCALAR, number=fixed(loop).number)
        return replace(node, number=blocks[node.text]) if node.op in LOOPS and not node.number else node

    return replace(program, nodes=tuple(map(fixed, program.nodes)))


def free_loops(program: TileProgram) -> list[int]:
    """Those whose tile size is the planner's to pick."""
    return [loop for loop in program.find(*LOOPS) if not program[loop].number]

"""Statements in which threads exchange values: reductions, transposes, and operands that consumers compute."""

from tilewright.backends.cuda import codegen
from tilewright.backends.cuda.tiles.elements import Elements, unrolled
from tilewright.dtypes import FLOATS
from tilewright.tile.meaning import identity
from tilewright.tile.program import SCALAR, UNIT, Axes, TileNode

_CHAINS = 2  # of a thread's own additions or comparisons, side by side


class Exchanges:
    def __init__(self, elements: Elements) -> None:
        self.elements, self.shared, self.out = elements, elements.shared, elements.out
        self.block, self.plan, self.program = elements.block, elements.plan, elements.program

    def _within(self, axes: Axes, sides: tuple[int, ...] = (0, 1)) -> list[str]:
        """A thread may hold positions past a tile's extent, and all that differ along an axis of 1 are replicas."""
        extents = {side: self.plan.extent(axes[side]) for side in sides}
        overhanging = (side for side, extent in extents.items() if extent % self.block.sides[side].period)
        return [f"{self.elements.place.positions[side]} < {extents[side]}" for side in overhanging]

    def _when(self, conditions: list[str], statement: str) -> None:
        self.out(f"if ({' & '.join(conditions)}) {statement}" if conditions else statement)

    @staticmethod
    def _combined(node: TileNode, total: str, value: str) -> str:
        spelling = "exact::add({}, {})" if node.text == "add" else codegen.SPELLINGS[node.text]
        return f"{total} = {spelling.format(total, value)};"

    def _reduce_in_warp(self, position: int) -> None:
        """Into `totals`, which has the result's shape."""
        node, elements = self.program[position], self.elements
        axes, c_type, side = self.program[node.args[0]].axes, elements.c_type(position), node.number
        index, kept = ("i", "j") if side == 0 else ("j", "i")
        count, start = self.block.values(axes)[1 - side], identity(node.text, node.dtype)
        start = codegen.literal(start, c_type) if node.dtype in FLOATS else f"i64({start % 2**64}ull)"
        chains = min(_CHAINS, self.block.values(axes)[side])
        self.out(f"{c_type} totals[{count}][{chains}];")
        with elements.sweep(axes):
            value, total = elements.typed(node.args[0], c_type), f"totals[{kept}][{index} % {chains}]"
            for condition in self._within(axes, (side,)):
                value = f"({condition} ? {value} : {start})"
            self.out(f"if ({index} < {chains}) {total} = {value};", f"else {self._combined(node, total, value)}")
        with self.out.block(unrolled(kept, count)):
            total = f"totals[{kept}][0]"
            self.out(*(self._combined(node, total, f"totals[{kept}][{chain}]") for chain in range(1, chains)))
            self.out(
                *(
                    self._combined(node, total, f"__shfl_xor_sync(~0u, {total}, {bit})")
                    for bit in self.block.sides[side].shuffles
                )
            )

    def stage(self, reader: int) -> None:
        node, elements = self.program[reader], self.elements
        if node.op == "reduce":
            side, spacing = node.number, self.block.sides[node.number].warp_starts[1]
            with self.out.block():
                self._reduce_in_warp(reader)
                with elements.sweep(node.axes):
                    along, kept = (elements.place.positions[each] for each in (side, 1 - side))
                    conditions = [f"{along} % {spacing} == 0", *self._within(node.axes, (1 - side,))]
                    partial = self.shared.element(reader, 0, f"{along} / {spacing}", kept)
                    self._when(conditions, f"{partial} = totals[{'ji'[side]}][0];")
            return
        for (each, side), operand in self.plan.shared.items():
            if each == reader and operand.ring is None:
                with elements.sweep(axes := self.program[node.args[side]].axes):
                    value = f"convert<{operand.tile.dtype}>({elements.value(node.args[side])})"
                    self._when(
                        self._within(axes), f"{self.shared.element(reader, side, *elements.place.positions)} = {value};"
                    )
        if node.op == "dot" and self.block.uses_wgmma(reader):
            self.out("tma::fence();")

    def _clamped(self, axes: Axes, side: int) -> str:
        at, is_past = self.elements.place.positions[side], self._within(axes, (side,))
        return "0" if axes[side] == UNIT else f"min({at}, {self.plan.extent(axes[side]) - 1})" if is_past else at

    def transpose(self, position: int) -> None:
        self.out(self.elements.declaration(position))
        with self.elements.sweep(axes := self.program[position].axes):
            source = self.shared.element(position, 0, self._clamped(axes, 1), self._clamped(axes, 0))
            self.out(f"{self.elements.home(position)} = {source};")

    def reduce(self, position: int) -> None:
        node, elements = self.program[position], self.elements
        self.out(elements.declaration(position))
        if (position, 0) in self.plan.shared:
            with elements.sweep(node.axes):
                kept, total = self._clamped(node.axes, 1 - node.number), elements.home(position)
                self.out(f"{total} = {self.shared.element(position, 0, '0', kept)};")
                self.out(f"UNROLL for (int part = 1; part < {len(self.block.sides[node.number].warp_starts)}; ++part)")
                self.out(f"  {self._combined(node, total, self.shared.element(position, 0, 'part', kept))}")
            return
        with self.out.block():
            self._reduce_in_warp(position)
            with elements.sweep(node.axes):
                self.out(f"{elements.home(position)} = totals[{'0' if node.axes == SCALAR else 'ji'[node.number]}][0];")

"""A kernel as ordinary Python on NumPy. This run is its definition. A tile at an edge is simply smaller."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from tilewright.tile import meaning
from tilewright.tile.lang.session import Session, refuse
from tilewright.tile.meaning import Array
from tilewright.tile.program import Axes, TileNode


class PythonRun(Session):
    def __init__(self, tensors: Sequence[Array], scalars: Sequence[float], tile_size: int) -> None:
        super().__init__()
        self.tensors, self.scalars, self.tile_size = tensors, scalars, tile_size
        self.values: dict[int, Array] = {}
        self.counts: dict[int, int] = {}
        self.writes: dict[int, Array] = {}

    def shape(self, axes: Axes) -> tuple[int, int]:
        rows, columns = (-axis if axis < 0 else self.counts[axis] for axis in axes)
        return rows, columns

    def value(self, position: int) -> Array:
        return self.values[position]

    def emit(self, node: TileNode) -> int:
        position, shape = self.add(node), self.shape(node.axes)
        args = [self.values[arg] for arg in node.args]
        if node.op == "store":
            tensor = self.tensors[node.number]
            if node.number not in self.writes:
                self.writes[node.number] = np.zeros(tensor.shape, np.int32)
            if not meaning.store(node, args, shape, tensor, self.writes[node.number]):
                raise refuse("this writes an element for the second time; on a device, the writes would race")
        elif node.op == "load":
            self.values[position] = meaning.load(node, args, shape, self.tensors[node.number])
        elif node.op == "scalar":
            self.values[position] = meaning.held([[self.scalars[node.number]]], node.dtype)
        elif node.op == "block":
            size = self._step(self.nodes[node.args[0]]) if node.args else self.tile_size
            self.values[position] = meaning.held([[size]], node.dtype)
        else:
            self.values[position] = meaning.evaluate(node, args, shape)
        return position

    def _step(self, loop: TileNode) -> int:
        return loop.number or self.tile_size

    def iterate(self, loops: Sequence[TileNode], wrap: Callable[[list[int]], Any]) -> Iterator[Any]:
        bounds = [[self.values[arg].item() for arg in loop.args] for loop in loops]
        ranges = [range(start, stop, self._step(loop)) for loop, (start, stop) in zip(loops, bounds, strict=True)]
        for starts in product(*ranges):
            positions, first = [self.add(loop) for loop in loops], len(self.nodes)
            for position, start, whole in zip(positions, starts, ranges, strict=True):
                self.values[position], self.counts[position] = np.array([[start]]), min(whole.step, whole.stop - start)
            yield wrap(positions)
            if loops[0].op == "parallel":  # nothing outlives its iteration
                for position in range(first, len(self.nodes)):
                    self.values.pop(position, None)
                del self.nodes[first:]

    def merge(self, carries: Sequence[int], combine: Callable[[list[int]], Sequence[int]]) -> None:
        """This run takes the loop whole."""

"""The L1 of one operator's cores, as bytes that tiles pass through.

Every buffer but a weight's is a ring. While one input's tiles go through some of them, those of the inputs before
and after it go through the others, so buffers that overlap spoil each other.
"""

from collections.abc import Iterator, Mapping
from heapq import merge
from typing import NamedTuple

import numpy as np

from tilewright.errors import SimulationError
from tilewright.mesh.epoch import PlacedOp
from tilewright.mesh.l1 import L1Buffer
from tilewright.mesh.simulator.tiles import Tiles
from tilewright.ops.tensor import ceil_div

_OTHER_INPUT = 0xFF  # as bf16, not a number


class _Step(NamedTuple):
    """When an input is `progress` done, a `run` of each core's tiles is written to a ring, or read, at `slot`."""

    progress: float
    is_write: bool
    buffer: L1Buffer
    slot: int
    run: slice


def _room(buffer: L1Buffer) -> int:
    return buffer.nbytes // buffer.tensor.tile_bytes


class Cores:
    """Of the cores that get the same tiles, by a multicast, one stands for all."""

    def __init__(self, op: PlacedOp) -> None:
        self._op, self._l1 = op, np.zeros((len(op.cores), op.machine.l1_bytes), np.uint8)
        for buffer in op.buffers:
            if not 0 <= buffer.address <= op.machine.l1_bytes - buffer.nbytes:
                raise SimulationError(f"the {buffer.purpose} buffer of {op.name} runs off the end of L1")

    def window(self, buffer: L1Buffer, cores: int, count: int, first: int = 0) -> Tiles:
        """Some of a buffer's tiles, in place."""
        if first + count > _room(buffer):
            raise SimulationError(f"the {buffer.purpose} buffer of {self._op.name} is too small for its tiles")
        size = buffer.tensor.tile_bytes
        start = buffer.address + first * size
        return self._l1[:cores, start : start + count * size].reshape(cores, count, size)

    def _steps(self, buffer: L1Buffer, count: int) -> Iterator[_Step]:
        """A ring is kept full. The output's moves an mblock at a time, and any other half of itself."""
        size = self._op.model.mblock_tiles if buffer.purpose == "output" else max(1, _room(buffer) // 2)
        slots, runs = max(1, _room(buffer) // size), ceil_div(count, size)
        for turn in range(-slots, runs):
            for number, is_write in ((turn, False), (turn + slots, True)):
                if 0 <= number < runs:
                    run = slice(number * size, min(count, (number + 1) * size))
                    yield _Step(max(0, turn + 1) / runs, is_write, buffer, number % slots * size, run)

    def stream(self, given: Mapping[L1Buffer, Tiles]) -> dict[L1Buffer, Tiles]:
        """What comes out of some rings if `given` goes in, while the others are filled for other inputs."""
        taken = {buffer: np.empty_like(tiles) for buffer, tiles in given.items()}
        counts = {buffer: tiles.shape[1] for buffer, tiles in given.items()}
        counts |= {each: _room(each) for each in self._op.buffers if each.purpose != "weights" and each not in given}
        steps = merge(*(self._steps(*each) for each in counts.items()), key=lambda step: (step.progress, step.is_write))
        for _, is_write, buffer, slot, run in steps:
            tiles = given.get(buffer)
            window = self.window(buffer, len(self._l1 if tiles is None else tiles), run.stop - run.start, slot)
            if is_write:
                window[...] = _OTHER_INPUT if tiles is None else tiles[:, run]
            elif tiles is not None:
                taken[buffer][:, run] = window
        return taken

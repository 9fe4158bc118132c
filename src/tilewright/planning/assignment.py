"""Which worker takes each tile of a contraction's output, and when."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Assignment(NamedTuple):
    """Of the first matrix of a batch. `tops` and `lefts` are where its tiles start.

    `taker` gives, for the tile so far down and across, its worker and how many tiles that worker takes before it.
    `shared` says how an operand reaches the workers that need it together.
    """

    worker: str
    extents: tuple[int, int]
    tops: Sequence[int]
    lefts: Sequence[int]
    taker: Callable[[int, int], tuple[int, int]]
    shared: str
    square: int = 0  # a convolution's rows are in squares of pixels of this side, and not in the order of the image

    @staticmethod
    def even(
        worker: str,
        extents: tuple[int, int],
        tile: tuple[int, int],
        taker: Callable[[int, int], tuple[int, int]],
        shared: str,
    ) -> "Assignment":
        return Assignment(worker, extents, range(0, extents[0], tile[0]), range(0, extents[1], tile[1]), taker, shared)

    def transposed(self) -> "Assignment":
        return self._replace(
            extents=self.extents[::-1], tops=self.lefts, lefts=self.tops, taker=lambda i, j: self.taker(j, i)
        )


def in_turns(tile: int, workers: int) -> tuple[int, int]:
    """Tiles are dealt one at a time, as cards are."""
    return tile % workers, tile // workers


def in_runs(tile: int, tiles: int, workers: int) -> tuple[int, int]:
    """Each worker has one run of tiles, and the first runs are longer by one."""
    each, longer = divmod(tiles, workers)
    if tile < longer * (each + 1):
        return divmod(tile, each + 1)
    return divmod(tile - longer, each)

"""Rasterisation: the order in which blocks take tiles, as kernels/rasterisation.cuh reads it."""

from math import sqrt
from typing import NamedTuple

from tilewright.backends.cuda import params
from tilewright.ops.tensor import ceil_div
from tilewright.planning.assignment import Assignment, in_turns
from tilewright.planning.schedule import require


class TileGrid(NamedTuple):
    """Tiles of `rows` × `columns` over a batch of matrices."""

    batch: int
    down: int
    across: int
    rows: int
    columns: int

    @staticmethod
    def over(extents: tuple[int, int, int], rows: int, columns: int) -> "TileGrid":
        batch, m, n = extents
        return TileGrid(batch, ceil_div(m, rows), ceil_div(n, columns), rows, columns)

    def check(self) -> None:
        require(self.tiles < 2**27, f"{self.tiles:,} tiles are over the limit of 2²⁷")
        require(
            self.down * self.rows < 2**31, f"{self.down:,} tiles of {self.rows} rows are over the limit of 2³¹ rows"
        )

    @property
    def tiles(self) -> int:
        return self.batch * self.down * self.across

    def band_height(self, in_flight: int) -> int:
        """Bands are as tall as makes the tiles in flight cover a square of the output, which reads the least."""
        return ceil_div(self.down, max(1, round(self.down / sqrt(in_flight * self.columns / self.rows))))

    def assignment(self, worker: str, extents: tuple[int, int], in_flight: int, workers: int) -> Assignment:
        def taker(down: int, across: int) -> tuple[int, int]:
            """The inverse of `origin_of`."""
            band, row = divmod(down, height := self.band_height(in_flight))
            forward = self.across - 1 - across if band % 2 else across
            return in_turns(
                band * height * self.across + forward * min(height, self.down - band * height) + row, workers
            )

        return Assignment.even(worker, extents, (self.rows, self.columns), taker, "through L2")

    def fields(self, in_flight: int) -> dict[str, params.Field]:
        height = self.band_height(in_flight)
        last_band = ceil_div(self.down, height) - 1
        return {
            "tiles": params.int32(self.tiles),
            "tiles_in_matrix": params.divisor(self.down * self.across),
            "tiles_in_band": params.divisor(height * self.across),
            "tiles_across": params.int32(self.across),
            "band_height": params.divisor(height),
            "last_band": params.int32(last_band),
            "last_band_height": params.divisor(self.down - last_band * height),
        }

"""Rectangles on the grid of working cores. Harvested rows and columns are not in it, but hops across them count."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator, Pair
from tilewright.mesh.options import Options


class Spot(NamedTuple):
    """The top left corner's row and column. `mask` has a bit for each core."""

    corner: Pair
    is_transposed: bool
    mask: int


class Seat(NamedTuple):
    model: OpModel
    spot: Spot

    def cores(self, machine: Tensix) -> list[Coordinate]:
        """In the order of the operator's own grid."""
        (top, left), (rows, columns) = self.spot.corner, self.model.grid
        steps = ((c, r) if self.spot.is_transposed else (r, c) for r in range(rows) for c in range(columns))
        return [(machine.worker_columns[left + across], machine.worker_rows[top + down]) for down, across in steps]


Seats = dict[Operator, Seat]
Pick = tuple[Operator, OpModel]


def taken_by(seats: Seats) -> int:
    return sum(seat.spot.mask for seat in seats.values())


def hops(machine: Tensix, source: Coordinate, target: Coordinate) -> int:
    """On the nearer of the two NoCs, which go opposite ways round the torus."""
    dx, dy, noc = target[0] - source[0], target[1] - source[1], machine.noc
    return min(dx % noc.width + dy % noc.height, -dx % noc.width + -dy % noc.height)


@cache
def _spots(chip: Pair, grid: Pair) -> list[Spot]:
    """Row by row, and at each corner upright first."""
    spots = []
    for is_transposed, (rows, columns) in [(False, grid), (True, grid[::-1])]:
        block = sum(((1 << columns) - 1) << row * chip[1] for row in range(rows))
        corners = ((top, left) for top in range(chip[0] - rows + 1) for left in range(chip[1] - columns + 1))
        spots += [Spot(corner, is_transposed, block << corner[0] * chip[1] + corner[1]) for corner in corners]
    return sorted(spots)


@lru_cache(1 << 16)
def _first_free(chip: Pair, grid: Pair, taken: int) -> Spot | None:
    return next((spot for spot in _spots(chip, grid) if not spot.mask & taken), None)


class Placer:
    def __init__(self, machine: Tensix, options: Options) -> None:
        self.machine, self._options = machine, options

    def spots(self, op: Operator, model: OpModel) -> Sequence[Spot]:
        """Those that the overrides allow."""
        spots = _spots(self.machine.grid, model.grid)
        if not self._options.pins(op.name):
            return spots
        corner, turned = self._options.position.get(op.name), self._options.transpose.get(op.name)
        return [spot for spot in spots if corner in (None, spot.corner) and turned in (None, spot.is_transposed)]

    def _first_fit(self, op: Operator, model: OpModel, taken: int, upright_first: bool = False) -> Seat | None:
        if upright_first or self._options.pins(op.name):
            free = (spot for spot in self.spots(op, model) if not spot.mask & taken)
            spot = min(free, key=lambda spot: upright_first and spot.is_transposed, default=None)
        else:
            spot = _first_free(self.machine.grid, model.grid, taken)
        return spot and Seat(model, spot)

    def side_by_side(self, left: Pick, right: Pick, taken: int) -> Seats:
        """Two operators of one height, upright, as one rectangle in the first free place. Empty if there is none."""
        if left[1].grid[0] != right[1].grid[0]:
            return {}
        lefts, rights = (
            {spot.corner: spot for spot in self.spots(*pick) if not spot.is_transposed and not spot.mask & taken}
            for pick in (left, right)
        )
        for (row, column), spot in lefts.items():
            if beside := rights.get((row, column + left[1].grid[1])):
                return {left[0]: Seat(left[1], spot), right[0]: Seat(right[1], beside)}
        return {}

    def in_order(self, picks: Iterable[Pick], taken: int = 0) -> Seats:
        """As many as fit, each in the first free place, and transposed only if it has none otherwise."""
        seats = Seats()
        for op, model in picks:
            if not (seat := self._first_fit(op, model, taken, upright_first=True)):
                break
            seats[op], taken = seat, taken | seat.spot.mask
        return seats

    def pack(self, choices: Mapping[Operator, Sequence[OpModel]]) -> Seats | None:
        """All of them, largest first. Each takes the first of its models that fits and leaves the rest enough."""
        spare = self.machine.grid[0] * self.machine.grid[1] - sum(models[0].cores for models in choices.values())
        seats, taken = Seats(), 0
        for op in sorted(choices, key=lambda op: (not self._options.pins(op.name), -choices[op][0].cores)):
            least = choices[op][0].cores
            fits = (self._first_fit(op, model, taken) for model in choices[op] if model.cores - least <= spare)
            if not (seat := next(filter(None, fits), None)):
                return None
            seats[op], taken, spare = seat, taken | seat.spot.mask, spare - seat.model.cores + least
        return {op: seats[op] for op in choices}

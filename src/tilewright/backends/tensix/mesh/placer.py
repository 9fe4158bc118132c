"""Rectangles on the grid of working cores. Harvested rows and columns are not in it, but hops across them count."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

from tilewright.backends.tensix.mesh.legaliser import OpModel, Pair
from tilewright.backends.tensix.mesh.operators import Operator
from tilewright.backends.tensix.mesh.options import Options
from tilewright.hardware.tensix import Coordinate, Tensix


class Spot(NamedTuple):
    """The top left corner's row and column. `mask` has a bit for each core."""

    corner: Pair
    is_transposed: bool
    mask: int


class Seat(NamedTuple):
    model: OpModel
    spot: Spot

    @property
    def cells(self) -> list[Pair]:
        """The row and column of each core, in the order of the operator's own grid."""
        (top, left), (rows, columns) = self.spot.corner, self.model.grid
        steps = ((c, r) if self.spot.is_transposed else (r, c) for r in range(rows) for c in range(columns))
        return [(top + down, left + across) for down, across in steps]

    def cores(self, machine: Tensix) -> list[Coordinate]:
        return [(machine.worker_columns[column], machine.worker_rows[row]) for row, column in self.cells]


Seats = dict[Operator, Seat]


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


class Placer:
    def __init__(self, machine: Tensix, options: Options) -> None:
        self.machine, self._options = machine, options

    def is_pinned(self, op: Operator) -> bool:
        return op.name in self._options.position or op.name in self._options.transpose

    def spots(self, op: Operator, model: OpModel) -> Sequence[Spot]:
        """Those that the overrides allow."""
        spots = _spots(self.machine.grid, model.grid)
        if not self.is_pinned(op):
            return spots
        corner, turned = self._options.position.get(op.name), self._options.transpose.get(op.name)
        return [spot for spot in spots if corner in (None, spot.corner) and turned in (None, spot.is_transposed)]

    def first_fit(self, op: Operator, model: OpModel, taken: int, upright_first: bool = False) -> Seat | None:
        free = (spot for spot in self.spots(op, model) if not spot.mask & taken)
        spot = min(free, key=lambda spot: spot.is_transposed, default=None) if upright_first else next(free, None)
        return spot and Seat(model, spot)

    def in_order(self, choices: Iterator[tuple[Operator, OpModel]]) -> Seats:
        """As many as fit, each in the first free place, and transposed only if it has none otherwise."""
        seats, taken = Seats(), 0
        for op, model in choices:
            if not (seat := self.first_fit(op, model, taken, upright_first=True)):
                break
            seats[op], taken = seat, taken | seat.spot.mask
        return seats

    def pack(self, choices: Mapping[Operator, Sequence[OpModel]]) -> Seats | None:
        """All of them, largest first. Each takes the first of its models that fits and leaves the rest enough."""
        spare = self.machine.grid[0] * self.machine.grid[1] - sum(models[0].cores for models in choices.values())
        seats, taken = Seats(), 0
        for op in sorted(choices, key=lambda op: (not self.is_pinned(op), -choices[op][0].cores)):
            least = choices[op][0].cores
            fits = (self.first_fit(op, model, taken) for model in choices[op] if model.cores - least <= spare)
            if not (seat := next(filter(None, fits), None)):
                return None
            seats[op], taken, spare = seat, taken | seat.spot.mask, spare - seat.model.cores + least
        return {op: seats[op] for op in choices}

    def drawn_together(self, seats: Seats) -> Seats:
        """Moves, turns and swaps operators for as long as that shortens the ways from their producers."""
        seats = dict(seats)
        edges = [(read.tensor.producer, op, read.nbytes) for op in seats for read in op.reads]
        inner = [(source, target, nbytes) for source, target, nbytes in edges if source and source in seats]

        @cache
        def ends(seat: Seat) -> tuple[Coordinate, ...]:
            cores = seat.cores(self.machine)
            return cores[0], cores[-1]

        @cache
        def distance(source: Seat, target: Seat) -> int:
            return sum(hops(self.machine, a, b) for a in ends(source) for b in ends(target))

        def byte_hops(trial: Seats) -> int:
            return sum(nbytes * distance(trial[source], trial[target]) for source, target, nbytes in inner)

        def moves() -> Iterator[Seats]:
            for op, (model, own) in seats.items():
                taken = sum(seat.spot.mask for seat in seats.values()) - own.mask
                yield from ({op: Seat(model, spot)} for spot in self.spots(op, model) if not spot.mask & taken)
            for pair in combinations(seats, 2):
                if seats[pair[0]].model.cores == seats[pair[1]].model.cores:
                    swap = {
                        op: Seat(seats[op].model, spot)
                        for op, other in (pair, pair[::-1])
                        for spot in self.spots(op, seats[op].model)
                        if spot.mask == seats[other].spot.mask
                    }
                    yield swap if len(swap) == 2 else {}

        for _ in range(len(seats)):
            best = min((seats | move for move in moves()), key=byte_hops)
            if byte_hops(best) >= byte_hops(seats):
                break
            seats = best
        return seats

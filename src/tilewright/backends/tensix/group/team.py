"""Who takes part in a product, and who sends to whom."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from tilewright.backends.tensix.device.noc import READER_NOC, WRITER_NOC, Rectangle
from tilewright.errors import InputError, unknown
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.planning.schedule import require
from tilewright.tile.parts import Group

Mode: TypeAlias = Literal["independent", "split", "cooperative", "cooperative_rows", "cooperative_2d"]
Side: TypeAlias = Literal["activation", "weight", "output", "addend0", "addend1"]
INPUTS: tuple[Side, Side] = ("activation", "weight")
SIDES: tuple[Side, ...] = (*INPUTS, "output")
ADDENDS: tuple[Side, ...] = ("addend0", "addend1")  # a bias and a residual, or either alone


class MulticastLine(NamedTuple):
    """Members that need the same blocks. The leader, one of them, reads each and multicasts it to the rest."""

    leader: Coordinate
    cores: tuple[Coordinate, ...]

    @property
    def rectangle(self) -> Rectangle:
        return Rectangle.around(self.cores)


def coordinate(value: Any, argument: str) -> Coordinate:
    pair = tuple(value) if isinstance(value, Iterable) else ()
    if len(pair) != 2 or not all(isinstance(part, Integral) for part in pair):
        raise InputError(f"{argument} {value!r} must be a NoC coordinate (x, y), such as (1, 2)")
    return int(pair[0]), int(pair[1])


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` runs that cover `total`. A remainder goes one each to the first."""
    each, extra = divmod(total, parts)
    first = index * each + min(index, extra)
    return range(first, first + each + (index < extra))


@dataclass(frozen=True)
class Team:
    machine: Tensix
    cores: tuple[Coordinate, ...]
    mode: Mode
    leader: int = 0

    def __post_init__(self) -> None:
        count, workers, name = len(self.cores), set(self.machine.workers), self.machine.name
        if self.mode not in get_args(Mode):
            raise unknown("mode", self.mode, get_args(Mode))
        require(count, f"a group needs at least one member, such as [{min(workers)}]")
        require(count <= len(workers), f"{count} members are more than the {len(workers)} workers of {name}")
        require(0 <= self.leader < count, f"leader={self.leader} is outside the group; use 0 to {count - 1}")
        for index, core in enumerate(self.cores):
            require(
                core in workers,
                f"member {core} is not a worker of {name}, whose columns are {list(self.machine.worker_columns)} "
                f"and rows {list(self.machine.worker_rows)}",
            )
            require(core not in self.cores[:index], f"member {core} is listed twice")
        if self.cooperates:
            require(count > 1, "a single member has nobody to multicast to; use mode='split'")
            missing = [core for core in Rectangle.around(self.cores).workers(self.machine) if core not in self.cores]
            require(
                not missing,
                f"the members do not fill a rectangle of workers, so a multicast would also reach {missing[:4]}; "
                "add those, or use mode='split'",
            )

    @property
    def cooperates(self) -> bool:
        return self.mode.startswith("cooperative")

    @cached_property
    def seats(self) -> tuple[tuple[int, int], ...]:
        """Each member's place along m and along n."""
        if self.mode == "cooperative_2d":
            xs, ys = (sorted(set(axis)) for axis in zip(*self.cores, strict=True))
            return tuple((ys.index(y), xs.index(x)) for x, y in self.cores)
        places = range(len(self.cores))
        if self.mode == "independent":
            return tuple((0, 0) for _ in places)
        return tuple((place, 0) if self.mode == "cooperative_rows" else (0, place) for place in places)

    @cached_property
    def group(self) -> Group:
        m, n = (max(axis) + 1 for axis in zip(*self.seats, strict=True))
        return Group(f"{len(self.cores)} cores", m, n, multicast=self.cooperates)

    def shares(self, side: Side) -> bool:
        return {"activation": self.group.sharing_a, "weight": self.group.sharing_b}.get(side, 1) > 1

    def noc(self, side: Side) -> int:
        """Multicast trees on one NoC must not cross, so in two dimensions the writer takes the activations."""
        on_writer = side == "output" or (side == "activation" and all(map(self.shares, INPUTS)))
        return WRITER_NOC if on_writer else READER_NOC

    def line(self, member: int, side: Side) -> MulticastLine | None:
        if not self.shares(side):
            return None
        axis = INPUTS.index(side)
        mates = [index for index, seat in enumerate(self.seats) if seat[axis] == self.seats[member][axis]]
        [leader] = (index for index in mates if self.seats[index][1 - axis] == self.seats[self.leader][1 - axis])
        return MulticastLine(self.cores[leader], tuple(self.cores[index] for index in mates))

    def movers(self, side: Side) -> list[int]:
        """The members that read or write this operand themselves."""
        if not self.shares(side):
            return list(range(len(self.cores)))
        across = 1 - INPUTS.index(side)
        return [index for index, seat in enumerate(self.seats) if seat[across] == self.seats[self.leader][across]]

"""What a user says about memory: each operand's format and place, and the map of L1."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from tilewright.backends.tensix.formats import parse_format
from tilewright.backends.tensix.group.team import coordinate
from tilewright.errors import InputError, PlanError, unknown
from tilewright.hardware.tensix import Coordinate
from tilewright.planning.schedule import require

Place = Literal["bank", "striped", "sharded", "interleaved", "coordinate", "l1"]


def whole(value: Any, argument: str, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise InputError(f"{argument}={value!r} must be a whole number, such as {max(least, 1)}")
    if int(value) < least:
        raise PlanError(f"{argument}={value} must be at least {least}")
    require(int(value) < 2**63, f"{argument} must be under 2⁶³")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class Operand:
    """A matrix of tiles in memory. Make one with the method that names its place.

    Each takes these options. `format` is bf16, fp32, bfp8_b or bfp4_b. `address` is within the bank, and is chosen
    if left out. `major` is the slower axis of the weights' tiles, "k" or "n". `tile_bytes` is the distance
    between tiles, where they are padded.
    """

    place: Place
    banks: tuple[int, ...] = ()
    port: Coordinate | None = None
    format: str = "bf16"
    address: int | None = None
    addresses: tuple[int, ...] = ()
    major: str = "k"
    tile_bytes: int | None = None

    def __post_init__(self) -> None:
        least = parse_format(self.format).tile_bytes
        if self.major not in ("k", "n"):
            raise unknown("major", self.major, ("k", "n"))
        if self.tile_bytes is not None:
            object.__setattr__(self, "tile_bytes", whole(self.tile_bytes, "the tile size tile_bytes", least))
        if self.address is not None:
            object.__setattr__(self, "address", whole(self.address, "address"))

    @staticmethod
    def bank(bank: int, *, port: Coordinate | None = None, **options: Any) -> Operand:
        """In one bank, through one of its ports: by default the one that the firmware uses."""
        port = None if port is None else coordinate(port, "port")
        return Operand(place="bank", banks=(whole(bank, "bank"),), port=port, **options)

    @staticmethod
    def striped(bank: int, **options: Any) -> Operand:
        """In one bank, whose ports the members take in turn."""
        return Operand(place="striped", banks=(whole(bank, "bank"),), **options)

    @staticmethod
    def sharded(banks: Iterable[int | None], addresses: Iterable[int] = (), **options: Any) -> Operand:
        """A bank for each member: for its own panel of the weights or output, or a whole copy of the activation."""
        if not (isinstance(banks, Iterable) and isinstance(addresses, Iterable)):
            raise InputError("banks and addresses must be lists with an entry for each member, such as [0, 1]")
        banks = list(banks)
        if None in banks:
            raise PlanError(f"member {banks.index(None)} has no shard; give one to every member or to none")
        return Operand(
            place="sharded",
            banks=tuple(whole(bank, "bank") for bank in banks),
            addresses=tuple(whole(address, "address") for address in addresses),
            **options,
        )

    @staticmethod
    def interleaved(**options: Any) -> Operand:
        """Tile by tile over all the banks, as ttnn keeps a tensor."""
        return Operand(place="interleaved", **options)

    @staticmethod
    def at(port: Coordinate, **options: Any) -> Operand:
        """Behind a bare NoC coordinate, with `address` as that port sees it."""
        return Operand(place="coordinate", port=coordinate(port, "port"), **options)

    @staticmethod
    def block_sharded(**options: Any) -> Operand:
        """The activation or output of a 2-D group, one block in each member's L1."""
        return Operand(place="l1", **options)

    @property
    def page_bytes(self) -> int:
        return self.tile_bytes or parse_format(self.format).tile_bytes


@dataclass(frozen=True, kw_only=True)
class L1Map:
    """Addresses in every member's L1. Those left out follow TT-Metalium.

    Firmware and kernel text end at `text_end`, and the circular buffers grow up from `buffers`. The control
    region starts at `control`, by default just under `size`; shards in L1 grow down from there.
    """

    text_end: int | None = None
    buffers: int | None = None
    control: int | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, whole(value, name))

"""Memories that know their size and which of their bytes have been written, and maps of what lies where."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import SimulationError

Bytes: TypeAlias = NDArray[np.uint8]
Key = TypeVar("Key")


class Region(NamedTuple):
    name: str
    address: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.address + self.nbytes

    def overlaps(self, other: "Region") -> bool:
        return max(self.address, other.address) < min(self.end, other.end)

    def __str__(self) -> str:
        return f"{self.name} at {self.address:#x}..{self.end:#x}"


def first_fit(regions: Mapping[Key, Region], lives: Mapping[Key, range]) -> dict[Key, Region]:
    """Moves each region in turn to the lowest address that is free for all of its life."""
    placed: dict[Key, Region] = {}
    for key, region in regions.items():
        life = lives[key]
        rivals = (
            placed[each] for each in placed if max(life.start, lives[each].start) < min(life.stop, lives[each].stop)
        )
        for rival in sorted(rivals, key=lambda each: each.address):
            if region.overlaps(rival):
                region = region._replace(address=rival.end)
        placed[key] = region
    return placed


def misplacement(regions: Iterable[Region], memory: str, capacity: int) -> str | None:
    """Why the regions cannot all lie in a memory at once, if they cannot."""
    ordered = sorted((region for region in regions if region.nbytes), key=lambda region: region.address)
    for region in reversed(ordered):
        if region.address < 0 or region.end > capacity:
            return f"{region} overflows {memory}, which ends at {capacity:#x}, by {region.end - capacity:,} bytes"
    return next((f"{low} overlaps {high} in {memory}" for low, high in pairwise(ordered) if low.overlaps(high)), None)


class CheckedMemory:
    """Host memory is taken only as far as the highest address in use, so a bank of gigabytes costs little."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self._bytes, self._written = np.zeros(0, np.uint8), np.zeros(0, bool)

    def check(self, address: int, nbytes: int) -> None:
        """The bounds alone, for simulations that move no data."""
        if address < 0 or address + nbytes > self.capacity:
            raise SimulationError(
                f"overrun: {nbytes:,} bytes at {address:#x} do not lie in {self.name}, which ends at {self.capacity:#x}"
            )

    def read(self, address: int, nbytes: int) -> Bytes:
        """A view, which later writes change."""
        where = self._reach(address, nbytes)
        if not self._written[where].all():
            raise self._unwritten(address + int(self._written[where].argmin()))
        return self._bytes[where]

    def write(self, address: int, values: NDArray[Any]) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        where = self._reach(address, data.size)
        self._bytes[where], self._written[where] = data, True

    def gather(self, address: int, offsets: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The elements that lie `offsets` elements after `address`, in the shape of `offsets`."""
        values, written = self._elements(address, offsets, dtype.itemsize)
        whole = written[offsets] == _all_written(dtype.itemsize)
        if not whole.all():
            raise self._unwritten(address + int(offsets[~whole][0]) * dtype.itemsize)
        return np.asarray(values[offsets]).view(dtype)

    def scatter(self, address: int, offsets: NDArray[Any], values: NDArray[Any]) -> None:
        elements, written = self._elements(address, offsets, values.itemsize)
        elements[offsets], written[offsets] = values.view(elements.dtype), _all_written(values.itemsize)

    def forget(self, address: int, nbytes: int) -> None:
        """Makes stale bytes count as unwritten."""
        where = self._reach(address, nbytes)
        self._written[where] = False

    def _elements(self, address: int, offsets: NDArray[Any], itemsize: int) -> tuple[NDArray[Any], NDArray[Any]]:
        if (lowest := int(offsets.min(initial=0))) < 0:
            raise SimulationError(f"overrun: element {lowest} lies before its start at {address:#x} in {self.name}")
        where = self._reach(address, (int(offsets.max(initial=-1)) + 1) * itemsize)
        return self._bytes[where].view(f"u{itemsize}"), self._written[where].view(f"u{itemsize}")

    def _reach(self, address: int, nbytes: int) -> slice:
        self.check(address, nbytes)
        if address + nbytes > (held := self._bytes.size):
            size = min(2 * (address + nbytes), self.capacity)
            old = self._bytes, self._written
            self._bytes, self._written = np.zeros(size, np.uint8), np.zeros(size, bool)
            self._bytes[:held], self._written[:held] = old
        return slice(address, address + nbytes)

    def _unwritten(self, address: int) -> SimulationError:
        return SimulationError(f"read of unwritten data at {address:#x} in {self.name}")


def _all_written(itemsize: int) -> int:
    return int.from_bytes(b"\1" * itemsize)

"""One simulated core: its pipes, the flags between them, and what lies in its buffers.

Instructions take effect in program order, while each pipe keeps its own time. A pipe also knows how far every other
had come at the last flag between them. Touching bytes that another pipe used later than that is a race, whether or
not these timings would have lost it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.operands import Argument, Slot
from tilewright.backends.ascend.rules import BUFFERS, EVENTS, PIPES
from tilewright.backends.ascend.tiles import DYNAMIC, Dims, layout_of
from tilewright.errors import SimulationError
from tilewright.hardware.ascend import Ascend
from tilewright.layout import Layout, size
from tilewright.ops.conv import Window
from tilewright.tile.engine import Actor, Engine
from tilewright.tile.memory import CheckedMemory, Region


@lru_cache(128)
def offsets_of(layout: Layout) -> NDArray[np.int64]:
    """With an axis for each mode."""
    return np.ascontiguousarray(layout.offsets().reshape([size(mode) for mode in layout.modes], order="F"))


class Pipe(Actor):
    """`seen` counts, for each pipe, its instructions that are sure to have ended before this one's next.

    A pipe overlaps its own instructions too. Those up to `settled` are sure to have ended.
    """

    def __init__(self, engine: Engine, place: str, unit: str) -> None:
        super().__init__(engine, place, unit)
        self.seen, self.settled, self.busy = dict.fromkeys(PIPES, 0), 0, 0.0

    def follow(self, seen: Mapping[str, int], time: float, activity: str) -> None:
        self.seen = {name: max(count, seen[name]) for name, count in self.seen.items()}
        self.settled = max(self.settled, seen[self.unit])
        self.idle_until(time, activity)


@dataclass(eq=False)
class Site:
    """A tile at one address, and the last instruction of each pipe to write or read it there."""

    region: Region
    overlapping: list[Site] = field(default_factory=list)
    writes: dict[str, int] = field(default_factory=dict)
    reads: dict[str, int] = field(default_factory=dict)
    is_unread: bool = False
    spoiled_by: Site | None = None


class Sliding(NamedTuple):
    """What TIMG2COL has been told about a tile, when that had the extents `dims`."""

    dims: Dims
    taps: Dims
    windows: tuple[Window, Window]
    pad_value: float


class Held:
    """The state of one tile in a core."""

    def __init__(self, core: AiCore, slot: Slot) -> None:
        self.core, self.name, self.tile = core, slot.name, slot.tile
        self.memory, self.dims = core.memories[slot.tile.location], slot.tile.dims
        self.sliding: Sliding | None = None
        self._sites: dict[int, Site] = {}
        self._offsets: dict[Dims, NDArray[np.int64]] = {}
        self._site: Site | None = None

    @property
    def site(self) -> Site:
        if self._site is None:
            raise SimulationError(f"{self.name} has no address; call tassign first, or use placement='auto'")
        if DYNAMIC in self.dims:
            raise SimulationError(f"{self.name} still has the dynamic shape {self.dims}; call bind first")
        return self._site

    def assign(self, address: int) -> None:
        if address not in self._sites:
            site = self._sites[address] = Site(Region(self.name, address, self.tile.nbytes))
            others = self.core.sites[self.tile.location]
            site.overlapping = [other for other in others if other.region.overlaps(site.region)]
            for other in site.overlapping:
                other.overlapping.append(site)
            others.append(site)
        self._site = self._sites[address]

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Of the elements in use."""
        if self.dims not in self._offsets:
            layout = layout_of(self.tile, self.core.machine, self.dims)
            self._offsets[self.dims] = offsets_of(layout)[tuple(map(slice, self.dims))]
        return self._offsets[self.dims]

    def read(self, offsets: NDArray[np.int64] | None = None) -> NDArray[Any]:
        where = self.offsets if offsets is None else offsets
        return self.memory.gather(self.site.region.address, where, self.tile.dtype.numpy)

    def write(self, values: NDArray[Any]) -> None:
        """The rest of the tile's capacity counts as unwritten afterwards."""
        _, address, nbytes = self.site.region
        self.memory.forget(address, nbytes)
        self.update(values)

    def update(self, values: NDArray[Any], row: int = 0, column: int = 0) -> None:
        """Writes a box within it, and leaves the rest."""
        offsets = self.offsets
        if values.ndim == 2:
            offsets = offsets[row : row + values.shape[0], column : column + values.shape[1]]
        self.memory.scatter(self.site.region.address, offsets, values.astype(self.tile.dtype.numpy, copy=False))

    def check_intact(self) -> None:
        if other := self.site.spoiled_by:
            raise self.overlap(other, self.site, "which is read afterwards")

    def overlap(self, writer: Site, victim: Site, why: str) -> SimulationError:
        where = self.memory.name
        return SimulationError(f"overlapping live tiles in {where}: {writer.region} overwrites {victim.region}, {why}")


class AiCore:
    """`arrays` and `scalars` are the kernel's arguments. Without arrays it checks and keeps time, but moves no data."""

    def __init__(
        self,
        machine: Ascend,
        engine: Engine,
        name: str,
        arrays: Mapping[Argument, NDArray[Any]] | None,
        scalars: Mapping[str, Any],
    ) -> None:
        self.machine, self.name, self.scalars = machine, name, scalars
        self.half = 0  # which of a cube core's vector cores it is
        self.queues: Mapping[Any, Any] = {}  # the FIFOs that it shares with them
        self.with_data, self.arrays = arrays is not None, arrays or {}
        self.pipes = {name: Pipe(engine, self.name, name) for name in PIPES}
        self.memories = {
            where: CheckedMemory(buffer.name, buffer.capacity(machine)) for where, buffer in BUFFERS.items()
        }
        self.sites: dict[str, list[Site]] = {where: [] for where in BUFFERS}
        self._held: dict[Slot, Held] = {}
        self._flags: dict[tuple[str, str, int], tuple[dict[str, int], float]] = {}

    @property
    def now(self) -> float:
        return max(pipe.now for pipe in self.pipes.values())

    def held(self, slot: Slot) -> Held:
        if slot not in self._held:
            self._held[slot] = Held(self, slot)
        return self._held[slot]

    def access(self, pipe: Pipe, read: Sequence[Held], written: Sequence[Held]) -> None:
        """Checks and records the next instruction of `pipe`."""
        pipe.seen[pipe.unit] += 1
        count = pipe.seen[pipe.unit]
        for held in read:
            held.check_intact()
            sites = (held.site, *held.site.overlapping)  # a tile that is never written is a view of those under it
            if not any(site.writes for site in sites):
                raise SimulationError(f"read of unwritten data: nothing has filled {held.name}")
            for site in sites:
                if other := _unordered(site.writes, pipe):
                    raise SimulationError(f"missing flag: {_race(site, other, 'writing', pipe)}")
                site.is_unread = False
            held.site.reads[pipe.unit] = count
        for held in written:
            own = held.site
            for site in (own, *own.overlapping):
                for uses, doing in ((site.reads, "reading"), (site.writes, "writing")):
                    if other := _unordered(uses, pipe):
                        race = f"missing flag: {_race(site, other, doing, pipe)}"
                        raise SimulationError(race) if site is own else held.overlap(own, site, f"or a {race}")
            for site in own.overlapping:
                if site.is_unread:
                    raise held.overlap(own, site, "which nothing has read yet")
                if site.writes:
                    site.spoiled_by = own
            own.writes[pipe.unit], own.is_unread, own.spoiled_by = count, True, None

    def check_settled(self, pipe: Pipe, read: Sequence[Held], written: Sequence[Held]) -> None:
        """For a next instruction of `pipe` that may start before its earlier ones have ended."""
        for held in (*read, *written):
            for site in (held.site, *held.site.overlapping):
                last = max(site.writes.get(pipe.unit, 0), site.reads.get(pipe.unit, 0) if held in written else 0)
                if last > pipe.settled:
                    raise SimulationError(
                        f"missing barrier: {pipe.unit} may still be using {site.region.name}; "
                        f"put pipe_barrier({pipe.unit!r}) between"
                    )

    def drain(self, name: str) -> None:
        pipe = self.pipes[name]
        if pipe.settled < pipe.seen[name]:
            pipe.settled = pipe.seen[name]
            pipe.spend(
                self.machine.cube.start_cycles if name == "M" else self.machine.vector.drain_cycles, "wait to drain"
            )

    def set_flag(self, source: str, target: str, event: int) -> None:
        if not 0 <= event < EVENTS:
            raise SimulationError(f"event {event} from {source} to {target} must lie in 0..{EVENTS - 1}")
        if (source, target, event) in self._flags:
            raise _unpaired((source, target, event), "is set twice with no wait between")
        self._flags[source, target, event] = dict(self.pipes[source].seen), self.pipes[source].now

    def wait_flag(self, source: str, target: str, event: int) -> None:
        if (source, target, event) not in self._flags:
            raise _unpaired((source, target, event), f"is awaited but has not been set, so {target} would hang")
        self.pipes[target].follow(*self._flags.pop((source, target, event)), f"wait for {source}")

    def barrier(self) -> None:
        seen, time = {name: pipe.seen[name] for name, pipe in self.pipes.items()}, self.now
        for pipe in self.pipes.values():
            pipe.follow(seen, time, "wait for all")

    def finish(self) -> None:
        if self._flags:
            raise _unpaired(next(iter(self._flags)), "is set but never awaited, so the next kernel would find it set")


def _unordered(uses: Mapping[str, int], pipe: Pipe) -> str | None:
    for other, count in uses.items():
        if count > pipe.seen[other]:
            return other
    return None


def _race(site: Site, other: str, doing: str, pipe: Pipe) -> str:
    pair = f"{other!r}, {pipe.unit!r}"
    return f"{other} may still be {doing} {site.region.name}; put set_flag({pair}) and wait_flag({pair}) between"


def _unpaired(flag: tuple[str, str, int], why: str) -> SimulationError:
    source, target, event = flag
    return SimulationError(f"unpaired flag: event {event} from {source} to {target} {why}")

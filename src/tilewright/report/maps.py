"""The buffer map and the timeline, as rows of spans that the page and the terminal both draw."""

from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache

from tilewright.planning.schedule import AnySchedule
from tilewright.report.drawing import Rows, Span
from tilewright.report.units import duration
from tilewright.runtime.simulated import SimulatedSchedule
from tilewright.tile.parts import Ring, Tile
from tilewright.tile.trace import Trace

_MOST_IN_TRACK, _MOST_IN_ALL = 200, 40_000
FREE = "free"


def buffer_rows(schedule: AnySchedule) -> Rows:
    in_rings = [tile for part in schedule.parts if isinstance(part, Ring) for tile in part.tiles]
    tiles: list[Tile] = []
    for part in schedule.parts:
        if isinstance(part, Ring):
            tiles += part.tiles * part.stages
        elif isinstance(part, Tile) and part not in in_rings:
            tiles.append(part)
    colours = {name: index for index, name in enumerate(dict.fromkeys(tile.name for tile in tiles))}
    memories: dict[str, list[Span]] = defaultdict(list)
    used: Counter[str] = Counter()
    for tile in tiles:
        memories[tile.memory].append(Span(used[tile.memory], tile.nbytes, tile.name, str(tile), colours[tile.name]))
        used[tile.memory] += tile.nbytes
    capacities = schedule.capacities if isinstance(schedule, SimulatedSchedule) else {}
    for name, spans in memories.items():
        if (free := capacities.get(name, 0) - used[name]) > 0:
            spans.append(Span(used[name], free, FREE, f"{free:,} of {capacities[name]:,} bytes are free"))
    return [(name, spans, f"{used[name]:,} bytes") for name, spans in memories.items()]


class _Full(Exception):
    pass


class _Glimpse(Trace):
    """Ends the simulation once there is enough to draw, so that no problem is too large for a timeline."""

    def __init__(self, clock_hz: float) -> None:
        super().__init__(clock_hz)
        self._added = 0

    def add(self, place: str, unit: str, activity: str, start: float, end: float) -> None:
        super().add(place, unit, activity, start, end)
        self._added += 1
        if self._added > _MOST_IN_ALL or len(self.tracks[place, unit]) > _MOST_IN_TRACK:
            raise _Full


@lru_cache(8)
def timeline_rows(schedule: AnySchedule) -> tuple[Rows, float, str]:
    """What each unit of the first core does, the seconds that this covers, and a caption. Empty on a real machine."""
    if not (isinstance(schedule, SimulatedSchedule) and schedule.problem.flops):
        return [], 0.0, ""
    trace = _Glimpse(clock := schedule.machine.clock_hz)
    with suppress(_Full):
        schedule.simulate(None, trace=trace)
    first, _ = next(iter(trace.tracks))
    tracks = {unit: spans for (place, unit), spans in trace.tracks.items() if place == first}
    end = max(spans[-1].end for spans in tracks.values()) / clock
    colours: dict[str, int] = {}
    rows = []
    for unit, track in tracks.items():
        spans = []
        for activity, start, stop in track:
            if not activity.startswith("wait"):
                begin, length = start / clock, (stop - start) / clock
                detail = f"{activity} for {duration(length)}, from {duration(begin)}"
                spans.append(Span(begin, length, activity, detail, colours.setdefault(activity, len(colours))))
        rows.append((unit, spans, f"{sum(span.length for span in spans) / end:.0%} busy"))
    return rows, end, f"The first {duration(end)} after the launch on {first}, simulated"

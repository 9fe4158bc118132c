"""A timeline of a simulation, in the Trace Event format that ui.perfetto.dev opens."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

MOST_SPANS = 1_000_000  # about 90 MB of JSON


class Interval(NamedTuple):
    activity: str
    start: float
    end: float


class Trace:
    """One track for each unit of each place. Times are cycles."""

    def __init__(self, clock_hz: float) -> None:
        self.clock_hz = clock_hz
        self.tracks: dict[tuple[str, str], list[Interval]] = defaultdict(list)
        self.dropped = 0
        self._room = MOST_SPANS

    def add(self, place: str, unit: str, activity: str, start: float, end: float) -> None:
        """A span that continues the one before it is joined to it."""
        spans = self.tracks[place, unit]
        if spans and spans[-1].activity == activity and spans[-1].end >= start:
            spans[-1] = Interval(activity, spans[-1].start, max(end, spans[-1].end))
        elif self._room:
            self._room -= 1
            spans.append(Interval(activity, start, end))
        else:
            self.dropped += 1

    def to_json(self) -> str:
        def microseconds(cycles: float) -> float:
            return round(cycles / self.clock_hz * 1e6, 3)

        places = {place: pid for pid, place in enumerate(dict.fromkeys(place for place, _ in self.tracks), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{place} (simulated)"}}
            for place, pid in places.items()
        ]
        for tid, ((place, unit), spans) in enumerate(self.tracks.items(), len(places) + 1):
            track = {"pid": places[place], "tid": tid}
            events.append({"ph": "M", "name": "thread_name", **track, "args": {"name": unit}})
            for activity, start, end in spans:
                begin = microseconds(start)
                events.append(
                    {"ph": "X", "name": activity, **track, "ts": begin, "dur": round(microseconds(end) - begin, 3)}
                )
        notes = {"simulated": True, "dropped_spans": self.dropped}
        return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ns", "otherData": notes}).decode()

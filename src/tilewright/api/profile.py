"""Where a model's time went."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import msgspec

from tilewright.report.units import duration
from tilewright.runtime.profile import Timeline

ROUNDS = 5


class Layer(NamedTuple):
    """One step of the plan, under the model's own name for it. What the host runs has no prediction."""

    name: str
    description: str
    measured_seconds: float
    predicted_seconds: float | None


class Profile:
    """What `Model.profile` returns. Each time is the median of a few runs."""

    def __init__(
        self, machine: str, steps: Sequence[tuple[str, str, float | None]], timelines: Sequence[Timeline]
    ) -> None:
        self._machine = machine
        # Where sizes hang on random draws, runs may differ in their steps.
        alike = [each.seconds for each in timelines if len(each.seconds) == len(steps)]
        measured = map(median, zip(*alike, strict=True))
        self.layers = [Layer(name, text, own, due) for (name, text, due), own in zip(steps, measured, strict=True)]

    def __str__(self) -> str:
        total = sum(layer.measured_seconds for layer in self.layers)
        predicted = sum(layer.predicted_seconds or 0 for layer in self.layers)
        lines = [f"{len(self.layers)} steps on {self._machine}", f"{'measured':>10}{'predicted':>11}{'share':>7}"]
        for name, description, seconds, due in self.layers:
            times = f"{duration(seconds):>10}{'' if due is None else duration(due):>11}{seconds / (total or 1):>7.1%}"
            lines.append(f"{times}  {name}: {description}")
        return "\n".join([*lines, f"{duration(total):>10}{duration(predicted):>11}{'':7}  in all"])

    __repr__ = __str__

    def to_json(self) -> str:
        """A trace that ui.perfetto.dev opens, with the steps end to end as measured and as predicted."""
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self._machine}}
        ]
        for track, kind in enumerate(("measured", "predicted"), 2):
            events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": kind}})
            start = 0  # in nanoseconds, so that no rounding makes neighbours overlap
            for layer in self.layers:
                length = round((getattr(layer, f"{kind}_seconds") or 0) * 1e9)
                span = {"ts": start / 1e3, "dur": length / 1e3, "args": {"step": layer.description}}
                events.append({"ph": "X", "name": layer.name, "pid": 1, "tid": track, **span})
                start += length
        return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ns"}).decode()

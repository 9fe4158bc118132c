"""Pictures as data. The page's template draws them, and escapes every text in them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

WIDTH = 900
_CHARACTER_WIDTH = 7.0


class Box(NamedTuple):
    """`colour` counts through the palette; None is grey. A click shows `detail`."""

    x: float
    y: float
    width: float
    height: float
    colour: int | None = None
    label: str = ""
    detail: str = ""

    @property
    def fitted_label(self) -> str:
        """Names in a model differ at their ends."""
        room = int((self.width - 4) / _CHARACTER_WIDTH) if self.height >= 12 else 0
        return self.label if len(self.label) <= room else f"…{self.label[1 - room :]}" if room > 5 else ""


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    width: float = 1
    colour: int | None = None
    detail: str = ""


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "start"  # or "middle" or "end"


@dataclass
class Figure:
    title: str
    height: float
    caption: str = ""
    boxes: list[Box] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


class Span(NamedTuple):
    start: float
    length: float
    label: str
    detail: str = ""
    colour: int | None = None


Rows: TypeAlias = Sequence[tuple[str, Sequence[Span], str]]


def lanes(title: str, rows: Rows, end: float | None = None, caption: str = "") -> Figure:
    """Rows of (name, spans, note), on one scale up to `end`, or each on its own if there is none."""
    longest = max((len(name) for name, _, _ in rows), default=0)
    left = min(max(170, 8 + longest * _CHARACTER_WIDTH), WIDTH / 2)
    length, pitch = WIDTH - left - 160, 28
    figure = Figure(title, pitch * len(rows), caption)
    for row, (name, spans, note) in enumerate(rows):
        y, scale = row * pitch, length / (end or max((span.start + span.length for span in spans), default=0) or 1)
        figure.labels += [Label(left - 8, y + 16, name, "end"), Label(left + length + 8, y + 16, note)]
        for span in spans:
            x, width = left + span.start * scale, max(span.length * scale, 1)
            figure.boxes.append(Box(x, y, width, pitch - 5, span.colour, span.label, span.detail))
    return figure

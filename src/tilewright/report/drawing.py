"""Pictures as data. The page's template draws them, and escapes every text in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import floor, log10
from typing import NamedTuple, TypeAlias

WIDTH = 900
CHARACTER_WIDTH = 7.0
COLOURS = 8
BLUE, ORANGE, GREEN, RED, PURPLE = range(5)


class Box(NamedTuple):
    """`colour` counts through the palette; None is grey.

    Pointing at it shows `detail`, and outlines the figure's other boxes of its `family`.
    """

    x: float
    y: float
    width: float
    height: float
    colour: int | None = None
    label: str = ""
    detail: str = ""
    family: str = ""
    is_outline: bool = False

    @property
    def centre(self) -> tuple[float, float]:
        return self.x + self.width / 2, self.y + self.height / 2

    @property
    def fitted_label(self) -> str:
        """Names in a model differ at their ends."""
        room = int((self.width - 4) / CHARACTER_WIDTH) if self.height >= 12 else 0
        return self.label if len(self.label) <= room else f"…{self.label[1 - room :]}" if room > 5 else ""


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    width: float = 1
    colour: int | None = None
    detail: str = ""
    has_arrow: bool = False

    @property
    def arrowhead(self) -> list[tuple[float, float]]:
        start, end = (complex(*point) for point in self.points[-2:])
        back = (start - end) / (abs(start - end) or 1) * (5 + self.width)
        return [(corner.real, corner.imag) for corner in (end + back * (1 + 0.6j), end, end + back * (1 - 0.6j))]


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
    overlay: list[Line] = field(default_factory=list)  # drawn over the boxes
    legend: Mapping[str, int | None] = field(default_factory=dict)


class Span(NamedTuple):
    start: float
    length: float
    label: str
    detail: str = ""
    colour: int | None = None


Rows: TypeAlias = Sequence[tuple[str, Sequence[Span], str]]


def _ticks(end: float) -> list[float]:
    """Three to seven round numbers from zero."""
    unit = 10.0 ** floor(log10(end / 3))
    step = next(unit * factor for factor in (1, 2, 5, 10) if end / (unit * factor) < 7)
    return [step * index for index in range(int(end / step) + 1)]


def lanes(
    title: str, rows: Rows, end: float | None = None, caption: str = "", axis: Callable[[float], str] | None = None
) -> Figure:
    """Rows of (name, spans, note), on one scale up to `end`, or each on its own. `axis` words the scale's ticks."""
    longest = max((len(name) for name, _, _ in rows), default=0)
    left = min(max(170, 8 + longest * CHARACTER_WIDTH), WIDTH / 2)
    length, pitch = WIDTH - left - 160, 28
    figure = Figure(title, pitch * len(rows), caption)
    if axis and end:
        for tick in _ticks(end):
            x = left + tick * length / end
            figure.lines.append(Line([(x, 0), (x, figure.height + 2)]))
            figure.labels.append(Label(x, figure.height + 16, axis(tick) if tick else "0", "middle"))
        figure.height += 20
    for row, (name, spans, note) in enumerate(rows):
        y, scale = row * pitch, length / (end or max((span.start + span.length for span in spans), default=0) or 1)
        figure.labels += [Label(left - 8, y + 16, name, "end"), Label(left + length + 8, y + 16, note)]
        for span in spans:
            x, width = left + span.start * scale, max(span.length * scale, 1)
            figure.boxes.append(Box(x, y, width, pitch - 5, span.colour, span.label, span.detail))
    return figure


def legend_of(rows: Rows) -> dict[str, int | None]:
    return {span.label: span.colour for _, spans, _ in rows for span in spans}

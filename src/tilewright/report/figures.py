"""The pictures of one decision: its tiling, its buffers, its limits and its rivals."""

from collections.abc import Sequence
from math import floor, log10
from typing import NamedTuple

from tilewright.backends.tensix.schedule import TensixSchedule
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.planning.assignment import Assignment
from tilewright.planning.schedule import AnySchedule
from tilewright.planning.search import Decision
from tilewright.report.drawing import (
    BLUE,
    CHARACTER_WIDTH,
    ORANGE,
    WIDTH,
    Box,
    Figure,
    Label,
    Line,
    Span,
    lanes,
    legend_of,
)
from tilewright.report.maps import buffer_rows, timeline_rows
from tilewright.report.tensix import group_chip
from tilewright.report.text import differences
from tilewright.report.tiling import halo, tiling, unassigned_tiling
from tilewright.report.units import duration, flop_rate, time_tick

MOST_CANDIDATES = 12
_NEGLIGIBLE = 0.001  # of the predicted time
_LABEL_HEIGHT, _LONGEST_LABEL = 13, 36


class Work(NamedTuple):
    """A point on a roofline."""

    name: str
    flops: int
    nbytes: float
    seconds: float
    bound: str


def buffers(schedule: AnySchedule) -> Figure:
    rows = buffer_rows(schedule)
    figure = lanes("Buffers", rows, caption="What one worker keeps in each memory, stage by stage.")
    figure.legend = legend_of(rows)
    return figure


def timeline(schedule: AnySchedule) -> Figure:
    rows, end, caption = timeline_rows(schedule)
    figure = lanes("Timeline", rows, end, f"{caption}. Gaps are waits.", time_tick)
    figure.legend = legend_of(rows)
    return figure


def limits(schedule: AnySchedule) -> Figure:
    price = schedule.price
    rows = [
        (name, [Span(0, seconds, "", colour=1 if name == price.bound else 0)], duration(seconds))
        for name, seconds in price.limits.items()
        if seconds > _NEGLIGIBLE * price.seconds
    ]
    rows.append(("predicted", [Span(0, price.seconds, "")], duration(price.seconds)))
    end = max(price.seconds, *price.limits.values())
    return lanes("Limits", rows, end, "The time that each would take alone.", time_tick)


def _name_points(figure: Figure, names: Sequence[str]) -> None:
    """Each beside its box, a few lines away if that is taken, and not at all where points crowd."""
    taken: list[tuple[float, float, float]] = []
    for name, box in dict(zip(names, figure.boxes, strict=True)).items():
        text, (x, y) = name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…", box.centre
        width = len(text) * CHARACTER_WIDTH
        left = x + 10 if x + 10 + width < WIDTH else x - 10 - width
        for top in (y + line * _LABEL_HEIGHT for line in (1, 2, 3, 4)):
            if not any(
                abs(top - t) < _LABEL_HEIGHT and left < stop and start < left + width for start, stop, t in taken
            ):
                taken.append((left, left + width, top))
                figure.labels.append(Label(left, top + 4, text))
                figure.lines.append(Line([(x, y), (left if left > x else left + width, top)], colour=ORANGE))
                break


def roofline_of(works: Sequence[Work], peak: float, bandwidth: float, caption: str) -> Figure:
    working = [each for each in works if each.flops and each.nbytes]
    figure = Figure("Roofline", 285, caption)
    if not (working and peak):
        return figure
    points = [(each.flops / each.nbytes, each.flops / each.seconds) for each in working]
    ridge = peak / bandwidth
    intensities = [intensity for intensity, _ in points]
    first, last = floor(log10(min(ridge / 10, *intensities))), floor(log10(max(ridge, *intensities))) + 1
    lowest, highest = floor(log10(min(10**first * bandwidth, *(y for _, y in points)))), log10(peak) + 0.3

    def place(intensity: float, rate: float) -> tuple[float, float]:
        x = 130 + (log10(intensity) - first) / (last - first) * (WIDTH - 170)
        return x, 240 * (highest - log10(rate)) / (highest - lowest)

    for power in range(first, last + 1):
        x, y = place(10.0**power, 10.0**lowest)
        figure.lines.append(Line([(x, 0), (x, y)]))
        figure.labels.append(Label(x, y + 18, f"{10.0**power:g}", "middle"))
    for power in range(lowest, floor(highest) + 1):
        x, y = place(10.0**first, 10.0**power)
        figure.lines.append(Line([(x, y), (WIDTH - 40, y)]))
        figure.labels.append(Label(x - 8, y + 4, flop_rate(10**power, 1), "end"))
    roof = [place(10.0**first, 10**first * bandwidth), place(ridge, peak), place(10.0**last, peak)]
    figure.lines.append(
        Line(roof, 3, 0, f"memory gives {bandwidth / 1e9:,.0f} GB/s, and the peak is {flop_rate(int(peak), 1)}")
    )
    for each, point in zip(working, points, strict=True):
        x, y = place(*point)
        detail = f"{each.name}: {flop_rate(each.flops, each.seconds)}, bound by {each.bound}"
        figure.boxes.append(Box(x - 5, y - 5, 10, 10, ORANGE, "", detail))
    _name_points(figure, [each.name.partition(",")[0] for each in working])
    figure.labels.append(Label(WIDTH / 2 + 45, 278, "FLOP per byte", "middle"))
    figure.legend = {f"the roof: {bandwidth / 1e9:,.0f} GB/s, and {flop_rate(int(peak), 1)}": BLUE}
    return figure


def roofline(schedules: Sequence[AnySchedule]) -> Figure:
    """Of schedules for one machine."""
    works = [
        Work(str(each.problem), each.problem.flops, each.problem.least_bytes, each.price.seconds, each.price.bound)
        for each in schedules
    ]
    peak = max((each.peak_flops for each in schedules if each.problem.flops), default=0)
    bandwidth = max((each.machine.memory_bandwidth for each in schedules), default=0)
    return roofline_of(works, peak, bandwidth, "Predicted rates against FLOP for each byte that must move.")


def rivals(decision: Decision) -> Figure:
    chosen, shown = decision.schedule, decision.runners_up[: MOST_CANDIDATES - 1]

    def row(name: str, each: AnySchedule) -> tuple[str, list[Span], str]:
        span = Span(
            0, each.price.seconds, differences(each.choices, chosen.choices), str(each.choices), int(each is chosen)
        )
        return name, [span], duration(each.price.seconds)

    rows = [row("chosen", chosen), *(row(f"bound by {each.price.bound}", each) for each in shown)]
    caption = f"The cheapest of {1 + len(decision.runners_up):,} legal plans, each with what it does differently."
    return lanes("Candidates", rows, max(each.price.seconds for each in (chosen, *shown)), caption, time_tick)


def _cutting(schedule: AnySchedule) -> list[Figure]:
    op, assignment, tile = schedule.problem, schedule.assignment, schedule.output_tile
    if not (tile and isinstance(op, Contraction)):
        return []
    m, n = op.extents[1:3]
    figures = [tiling(assignment) if assignment else unassigned_tiling(m, n, tile)]
    if isinstance(op, Conv):
        figures.append(halo(op, assignment or Assignment.even("", (m, n), tile, lambda *_: (0, 0), "")))
    return figures


def decision_figures(decision: Decision) -> list[Figure]:
    schedule = decision.schedule
    return [
        *([group_chip(schedule.program.storage)] if isinstance(schedule, TensixSchedule) else []),
        *_cutting(schedule),
        buffers(schedule),
        timeline(schedule),
        roofline([schedule]),
        limits(schedule),
        rivals(decision),
    ]

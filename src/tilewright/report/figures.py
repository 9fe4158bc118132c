"""The pictures of one decision: its tiling, its buffers, its limits and its rivals."""

from collections.abc import Sequence
from math import floor, log10
from typing import NamedTuple

from tilewright.ops.contraction import Contraction
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import AnySchedule
from tilewright.planning.search import Decision
from tilewright.report.drawing import WIDTH, Box, Figure, Label, Line, Span, lanes
from tilewright.report.maps import buffer_rows, timeline_rows
from tilewright.report.text import differences
from tilewright.report.units import duration, flop_rate

_MOST_TILES_DOWN, _MOST_TILES_ACROSS = 40, 60
MOST_CANDIDATES = 12


class Work(NamedTuple):
    """A point on a roofline."""

    name: str
    flops: int
    nbytes: float
    seconds: float
    bound: str


def tiling_of(m: int, n: int, tile: tuple[int, int]) -> Figure:
    rows, columns = tile
    down, across = ceil_div(m, rows), ceil_div(n, columns)
    shown_m, shown_n = min(m, rows * _MOST_TILES_DOWN) or 1, min(n, columns * _MOST_TILES_ACROSS) or 1
    # To scale, unless that would make one side too thin to see.
    scale = min(WIDTH / shown_n, 300 / shown_m)
    x_scale, y_scale = max(scale, 60 / shown_n), max(scale, 24 / shown_m)
    caption = f"The {m:,} × {n:,} output in {down:,} × {across:,} tiles of {rows} × {columns}."
    if (shown_m, shown_n) != (m, n):
        caption += " Only the top left corner is drawn."
    if shown_m % rows or shown_n % columns:
        caption += " Grey ones are part full."
    figure = Figure("Tiling", shown_m * y_scale, caption)
    for top in range(0, shown_m, rows):
        for left in range(0, shown_n, columns):
            height, width = min(rows, m - top), min(columns, n - left)
            colour = (top // rows + left // columns) % 2 if (height, width) == (rows, columns) else None
            detail = f"rows {top} to {top + height - 1}, columns {left} to {left + width - 1}"
            figure.boxes.append(
                Box(left * x_scale, top * y_scale, width * x_scale, height * y_scale, colour, "", detail)
            )
    return figure


def buffers(schedule: AnySchedule) -> Figure:
    return lanes("Buffers", buffer_rows(schedule), caption="What one worker keeps in each memory, stage by stage.")


def timeline(schedule: AnySchedule) -> Figure:
    rows, end, caption = timeline_rows(schedule)
    return lanes("Timeline", rows, end, f"{caption}. Gaps are waits.")


def limits(schedule: AnySchedule) -> Figure:
    price = schedule.price
    rows = [
        (name, [Span(0, seconds, "", colour=1 if name == price.bound else 0)], duration(seconds))
        for name, seconds in price.limits.items()
    ]
    rows.append(("predicted", [Span(0, price.seconds, "")], duration(price.seconds)))
    return lanes("Limits", rows, max(price.seconds, *price.limits.values()), "The time that each would take alone.")


def roofline_of(works: Sequence[Work], peak: float, bandwidth: float, caption: str) -> Figure:
    working = [each for each in works if each.flops and each.nbytes]
    figure = Figure("Roofline", 270, caption)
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
        figure.boxes.append(Box(x - 5, y - 5, 10, 10, 1, "", detail))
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
    return lanes("Candidates", rows, max(each.price.seconds for each in (chosen, *shown)), "The cheapest legal plans.")


def decision_figures(decision: Decision) -> list[Figure]:
    schedule, op = decision.schedule, decision.schedule.problem
    tile = schedule.output_tile
    return [
        *([tiling_of(*op.extents[1:3], tile)] if tile and isinstance(op, Contraction) else []),
        buffers(schedule),
        timeline(schedule),
        roofline([schedule]),
        limits(schedule),
        rivals(decision),
    ]

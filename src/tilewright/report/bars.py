"""The buffer map and the timeline as bars of characters."""

from collections import Counter
from collections.abc import Iterator
from math import ceil

from tilewright.report.drawing import Rows
from tilewright.report.maps import FREE

_COLUMNS, _SHADES = 64, " ░▒▓█"


def buffer_lines(rows: Rows) -> Iterator[str]:
    """Each memory on its own scale."""
    width = max((len(name) for name, _, _ in rows), default=0)
    for name, spans, note in rows:
        scale, bar = _COLUMNS / (spans[-1].start + spans[-1].length), ""
        for span in spans:
            room = max(round((span.start + span.length) * scale) - len(bar), 0)
            label, filler = ("", "·") if span.label == FREE else (span.label, "=")
            bar += f"|{label}".ljust(room, filler)[:room]
        counts = Counter(span.label for span in spans if span.label != FREE)
        contents = ", ".join(f"{count} × " * (count > 1) + label for label, count in counts.items())
        yield f"{name:<{width}} {bar}| {note}: {contents}"


def timeline_lines(rows: Rows, end: float) -> Iterator[str]:
    """A column is darker the more of its time the unit works."""
    width = max((len(name) for name, _, _ in rows), default=0)
    for name, spans, note in rows:
        shares = [0.0] * _COLUMNS
        for span in spans:
            start, stop = (time / end * _COLUMNS for time in (span.start, span.start + span.length))
            for column in range(int(start), min(ceil(stop), _COLUMNS)):
                shares[column] += min(stop, column + 1) - max(start, column)
        bar = "".join(_SHADES[max(share > 0, round(min(share, 1) * (len(_SHADES) - 1)))] for share in shares)
        yield f"{name:<{width}} |{bar}| {note}: {', '.join(dict.fromkeys(span.label for span in spans))}".rstrip(": ")

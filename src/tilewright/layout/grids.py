"""Grids of labelled, coloured cells, drawn as text, SVG and LaTeX."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from colorsys import hls_to_rgb
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

GREY = "E4E4E4"
PALETTE = [
    "".join(f"{round(255 * part):02X}" for part in hls_to_rgb((0.6 + 0.375 * i) % 1, 0.8, 0.8)) for i in range(8)
]


class Cell(NamedTuple):
    lines: tuple[str, ...]
    colour: str


@dataclass(frozen=True)
class Grid:
    title: str
    rows: list[list[Cell]]

    @property
    def width(self) -> int:
        return len(self.rows[0])


@dataclass(frozen=True)
class Diagram:
    """Each grid with the row and column of its first cell."""

    title: str
    grids: list[tuple[int, int, Grid]]


def _text_grid(grid: Grid, coloured: bool, width: int) -> Iterator[str]:
    """A grid wider than the terminal is continued below."""
    step = 1 + max(len(str(grid.width - 1)), *(len("".join(cell.lines)) for row in grid.rows for cell in row))
    margin = len(str(len(grid.rows) - 1))
    fit = max(1, (width - margin - 2) // step)
    fit = grid.width if fit >= grid.width else 1 << fit.bit_length() - 1

    def paint(cell: Cell) -> str:
        label = f"{''.join(cell.lines):>{step}}"
        red, green, blue = bytes.fromhex(cell.colour)
        return f"\x1b[30;48;2;{red};{green};{blue}m{label}\x1b[0m" if coloured else label

    if grid.title:
        yield grid.title
    for start in range(0, grid.width, fit):
        yield " " * (margin + 2) + "".join(f"{column:>{step}}" for column in range(start, min(start + fit, grid.width)))
        for number, row in enumerate(grid.rows):
            yield f"{number:>{margin}} |" + "".join(map(paint, row[start : start + fit]))


def to_text(figures: Sequence[Diagram], coloured: bool, width: int) -> str:
    blocks = []
    for figure in figures:
        blocks += [figure.title] if len(figures) > 1 else []
        blocks += ["\n".join(_text_grid(grid, coloured, width)) for _, _, grid in figure.grids]
    return "\n\n".join(blocks)


class Mark(NamedTuple):
    """A cell, an axis number or a title, at a position counted in cells."""

    x: int
    y: int
    lines: tuple[str, ...]
    colour: str | None = None
    is_title: bool = False


def _marks(figures: Sequence[Diagram]) -> list[Mark]:
    """The figures, one under another."""
    marks: list[Mark] = []
    for figure in figures:
        origin = max((mark.y + 2 for mark in marks), default=0)
        marks.append(Mark(0, origin, (figure.title,), is_title=True))
        for top, left, grid in figure.grids:
            x, y = left + 1, origin + top + (3 if grid.title else 2)
            if grid.title:
                marks.append(Mark(x, y - 2, (grid.title,), is_title=True))
            marks += [Mark(x + column, y - 1, (str(column),)) for column in range(grid.width)]
            for number, row in enumerate(grid.rows):
                marks.append(Mark(x - 1, y + number, (str(number),)))
                marks += [Mark(x + column, y + number, *cell) for column, cell in enumerate(row)]
    return marks


def _longest_label(marks: Sequence[Mark]) -> int:
    return max(len(line) for mark in marks if not mark.is_title for line in mark.lines)


def to_svg(figures: Sequence[Diagram]) -> str:
    marks = _marks(figures)
    wide, high = max(30, 7 * _longest_label(marks) + 6), 30
    width = 8 + max(mark.x * wide + (8 * len(mark.lines[0]) if mark.is_title else wide) for mark in marks)
    height = 8 + high * (1 + max(mark.y for mark in marks))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="monospace" font-size="11" text-anchor="middle">',
        f'<title>{escape(figures[0].title)}</title><rect width="100%" height="100%" fill="white"/>',
    ]
    for mark in marks:
        x, y = mark.x * wide, mark.y * high
        if mark.is_title:
            style = 'text-anchor="start" font-size="13" font-weight="bold"'
            parts.append(f'<text x="{x + 4}" y="{y + high - 4}" {style}>{escape(mark.lines[0])}</text>')
            continue
        if mark.colour:
            parts.append(f'<rect x="{x}" y="{y}" width="{wide}" height="{high}" fill="#{mark.colour}" stroke="#555"/>')
        for number, line in enumerate(mark.lines):
            baseline = y + 25 + 12 * number - 6 * len(mark.lines)
            parts.append(
                f'<text x="{x + wide // 2}" y="{baseline}" fill="{"#000" if mark.colour else "#666"}">{line}</text>'
            )
    return "\n".join([*parts, "</svg>\n"])


def to_latex(figures: Sequence[Diagram]) -> str:
    """A whole document, in TikZ."""
    marks = _marks(figures)
    # TeX refuses any length over 575 cm.
    wide, high = max(0.8, 0.16 * _longest_label(marks) + 0.15), 0.8
    scale = min(1, 500 / max(max(mark.x * wide, mark.y * high) for mark in marks))
    parts = [r"\documentclass[tikz,border=4pt]{standalone}"]
    parts += [rf"\definecolor{{c{colour}}}{{HTML}}{{{colour}}}" for colour in (*PALETTE, GREY)]
    parts += [
        r"\begin{document}",
        rf"\begin{{tikzpicture}}[x={wide * scale:.2f}cm, y=-{high * scale:.2f}cm, font=\ttfamily\scriptsize,",
        rf"  cell/.style={{draw, align=center, inner sep=0, minimum width={wide:.2f}cm, minimum height={high}cm, "
        rf"scale={scale:.2f}}}]",
    ]
    for mark in marks:
        style = "anchor=west" if mark.is_title else f"cell, fill=c{mark.colour}" if mark.colour else "gray"
        label = r"\\".join(line.replace("_", r"\_") for line in mark.lines)
        parts.append(rf"\node[{style}] at ({mark.x},{mark.y}) {{{label}}};")
    return "\n".join([*parts, r"\end{tikzpicture}", r"\end{document}", ""])

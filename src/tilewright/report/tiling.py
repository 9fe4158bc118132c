"""Pictures of how an output is cut: who takes each tile, and what a convolution's tile reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise, product

import numpy as np
from numpy.typing import NDArray

from tilewright.ops.conv import Conv
from tilewright.ops.tensor import ceil_div
from tilewright.planning.assignment import Assignment
from tilewright.report.drawing import BLUE, COLOURS, GREEN, ORANGE, WIDTH, Box, Figure, Label, Line

_MOST_TILES = 32, 36  # down and across
_MOST_HEIGHT, _TALLEST_TILE, _LEAST_TILE = 420, 36, (13, 32)
_MOST_PIXELS, _MOST_PIXEL_SIDE, _HEADING = 128, 16, 20


def _cuts(starts: Sequence[int], extent: int, most: int) -> list[range]:
    edges = [*islice((start for start in starts if start < extent), most + 1), extent]
    return [range(*pair) for pair in pairwise(edges)][:most]


def _sharing(first_wave: Sequence[tuple[int, int]], shared: str) -> str:
    if len(first_wave) < 2:
        return ""
    rows, columns = (len(set(side)) for side in zip(*first_wave, strict=True))
    return (
        f" The {len(first_wave)} tiles drawn of the first wave need only {rows} × {columns} panels of a and b,"
        f" which are shared {shared}."
    )


def tiling(assignment: Assignment) -> Figure:
    worker, (m, n) = assignment.worker, assignment.extents
    rows, columns = map(_cuts, (assignment.tops, assignment.lefts), (m, n), _MOST_TILES)
    if not (rows and columns):
        return Figure("Tiling", 0)
    # To scale, unless a tile would then have no room for its number.
    scale = min(WIDTH / columns[-1].stop, min(_MOST_HEIGHT, _TALLEST_TILE * len(rows)) / rows[-1].stop)
    y_scale = max(scale, _LEAST_TILE[0] / len(rows[0]))
    x_scale = min(max(scale, _LEAST_TILE[1] / len(columns[0])), WIDTH / columns[-1].stop)
    figure = Figure("Tiling", rows[-1].stop * y_scale)
    waves = defaultdict(list)
    routes: dict[int, dict[int, tuple[float, float]]] = defaultdict(dict)
    for (i, down), (j, across) in product(enumerate(rows), enumerate(columns)):
        taker, wave = assignment.taker(i, j)
        detail = (
            f"{worker} {taker}, in wave {wave + 1}: rows {down[0]} to {down[-1]}, columns {across[0]} to {across[-1]}"
        )
        x, y, width, height = across.start * x_scale, down.start * y_scale, len(across) * x_scale, len(down) * y_scale
        figure.boxes.append(box := Box(x, y, width, height, wave, str(taker), detail, str(taker)))
        waves[wave].append((i, j))
        routes[taker][wave] = box.x + box.width / 5, box.y + box.height / 5
    route = [point for _, point in sorted(routes[0].items())]
    figure.overlay = [Line(pair, has_arrow=True) for pair in islice(pairwise(route), COLOURS - 1)]
    more = ", {} and so on" if max(waves) >= COLOURS else ""
    figure.legend = {
        f"wave {wave + 1}{more.format(wave + 1 + COLOURS)}": wave for wave in sorted(waves) if wave < COLOURS
    }
    figure.caption = (
        f"The {m:,} × {n:,} output in tiles of {len(rows[0])} × {len(columns[0])}"
        f"{', of which a corner is drawn' if (rows[-1].stop, columns[-1].stop) != (m, n) else ''}. "
        f"Each shows the {worker} that takes it{f', and arrows follow {worker} 0' if figure.overlay else ''}."
        + _sharing(waves[0], assignment.shared)
    )
    return figure


def unassigned_tiling(m: int, n: int, tile: tuple[int, int]) -> Figure:
    """For a kernel whose workers take tiles in no order that the plan states."""
    figure = tiling(Assignment.even("", (m, n), tile, lambda *_: (0, 0), ""))
    boxes = [box._replace(label="", family="", detail=box.detail.partition(": ")[2]) for box in figure.boxes]
    return Figure(figure.title, figure.height, figure.caption.partition(" Each")[0], boxes)


def _pixels_of_a_tile(assignment: Assignment, height: int, width: int) -> tuple[NDArray[np.int64], ...]:
    """The rows and columns of the tile that is nearest the middle of what is drawn of the first image."""
    side, tops = assignment.square or 1, assignment.tops
    across = ceil_div(width, side)
    middle = (
        min(height, _MOST_PIXELS // 2) // side // 2 * across + min(across, _MOST_PIXELS // 2 // side) // 2
    ) * side**2
    index = max(int(np.searchsorted(tops[: middle + 1], middle, "right")) - 1, 0)
    stop = tops[index + 1] if index + 1 < len(tops) else assignment.extents[0]
    square, within = divmod(np.arange(tops[index], min(stop, tops[index] + _MOST_PIXELS**2)), side**2)
    rows, columns = square // across * side + within // side, square % across * side + within % side
    inside = (rows < height) & (columns < width)
    return rows[inside], columns[inside]


def _image(kinds: NDArray[np.int64], left: float, side: float, legend: dict[str, int | None]) -> Iterator[Box]:
    """A box for each run of like pixels."""
    names = list(legend)
    for row, line in enumerate(kinds[:_MOST_PIXELS, :_MOST_PIXELS].tolist()):
        for kind, run in groupby(enumerate(line), lambda pixel: pixel[1]):
            first, *rest = (column for column, _ in run)
            x, y = left + first * side, _HEADING + row * side
            yield Box(x, y, (1 + len(rest)) * side, side, legend[names[kind]], "", f"row {row}: {names[kind]}")


def halo(conv: Conv, assignment: Assignment) -> Figure:
    (*_, height, width), (*_, r, s), (*_, p, q) = conv.a.shape, conv.b.shape, conv.out.shape
    down, across = conv.vertical, conv.horizontal
    padded = height + down.before + down.after, width + across.before + across.after
    if not conv.flops or max(*padded, r * s) > 16 * _MOST_PIXELS:
        return Figure("Halo", 0)
    legend = {"other pixels": None, "padding": GREEN, "halo": ORANGE, "the tile's own": BLUE}
    rows, columns = _pixels_of_a_tile(assignment, p, q)
    output = np.zeros((p, q), np.int64)  # each pixel's place in the legend
    margins = (down.before, down.after), (across.before, across.after)
    read = np.pad(np.zeros((height, width), np.int64), margins, constant_values=1)
    output[rows, columns] = 3
    # A pixel is the tile's own if it is among the stride's worth around the filter's centre.
    own = [range(max(taps - w.stride, 0) // 2, taps)[: w.stride] for taps, w in ((r, down), (s, across))]
    for kind, taps in (2, product(range(r), range(s))), (3, product(*own)):
        for i, j in taps:
            read[down.source(rows, i) + down.before, across.source(columns, j) + across.before] = kind
    shown = [min(extent, _MOST_PIXELS) for extent in padded]
    side = min(_MOST_PIXEL_SIDE, (WIDTH / 2 - 20) / shown[1], _MOST_HEIGHT / shown[0])
    total, extra = int((read >= 2).sum()), int((read == 2).sum())
    caption = (
        f"One tile's {len(rows):,} output pixels in this image read {total:,} of the input under a {r} × {s} filter. "
        f"The halo, which neighbouring tiles read too or which is padding, is {extra / total:.0%} of them."
    )
    boxes = [*_image(output, 0, side, legend), *_image(read, WIDTH / 2, side, legend)]
    labels = [Label(0, 12, f"output, {p} × {q}"), Label(WIDTH / 2, 12, f"input, {height} × {width}")]
    return Figure("Halo", _HEADING + shown[0] * side, caption, boxes, labels=labels, legend=legend)

"""How the operands of a matmul or a convolution lie in global memory, and how they reach L1 and then L0A."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.choices import AscendChoices
from tilewright.backends.ascend.operands import GlobalTensor, Part, Stage
from tilewright.backends.ascend.program import Program
from tilewright.backends.ascend.rules import IMG2COL_RANGES, MOST_GAP, MOST_SIDE, check_img2col
from tilewright.backends.ascend.tiles import DYNAMIC, BufferTile, ConvTile, ConvTileShape, MatrixTile
from tilewright.layout.formats import FRACTAL_ROWS, c0_of, to_format
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv, Window
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.tile.values import Int, maximum, minimum


def clipped(extent: Int, block: int, first: Int) -> Int:
    """The length of the block that starts at `first`, which is a constant unless the last is short."""
    if isinstance(extent, int) and (extent <= block or extent % block == 0):
        return min(extent, block)
    return minimum(block, extent - first)


class OutputBlock(NamedTuple):
    """One tile of the output, as the running kernel sees it. Rows are counted within a batch."""

    batch: Int
    row: Int
    rows: Int
    column: Int
    columns: Int


class Arrangement(NamedTuple):
    """How a model's tensors lie, where that is not as a call's do: strides by name, and two other layouts."""

    strides: tuple[tuple[str, tuple[int, ...]], ...] = ()
    b_by_rows: bool = False  # n innermost
    out_in_blocks: bool = False  # NC1HWC0


class Feed(ABC):
    """`batches` products of m × k and k × n, where k is `depth` channels for each of a filter's `taps`.

    Rows come in `lines` of `line` each, and no tile straddles two. An empty side is padded to one.
    """

    batches: int
    lines: int
    line: int
    n: int
    depth: int
    taps: int
    groups: int

    def __init__(self, problem: Contraction, choices: AscendChoices) -> None:
        self.dtype, self.choices, self.c0 = problem.dtype, choices, c0_of(problem.dtype)

    @property
    @abstractmethod
    def l1_tiles(self) -> tuple[BufferTile, BufferTile]: ...

    @property
    @abstractmethod
    def tensors(self) -> dict[str, GlobalTensor]:
        """The two operands. Their DYNAMIC extents are the batches, and then a matmul's rows."""

    @property
    @abstractmethod
    def loaded_per_channel(self) -> float:
        """The elements of the left operand that an average tile brings to L1."""

    @abstractmethod
    def host_steps(self) -> Iterator[str]: ...

    @abstractmethod
    def operands(self, a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The problem's arrays, as the kernel takes them."""

    @abstractmethod
    def result(self, stored: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        """The kernel's output, as the problem's."""

    @abstractmethod
    def load(
        self, p: Program, tiles: Sequence[Stage], sources: Sequence[Part], block: OutputBlock, chunk: Int, count: Int
    ) -> None:
        """Brings a chunk of both operands, with `count` channels, to L1."""

    @abstractmethod
    def fill_left(self, p: Program, left: Stage, source: Stage, block: OutputBlock, k: Int) -> None: ...


class MatmulFeed(Feed):
    def __init__(self, problem: Matmul, choices: AscendChoices, b_by_rows: bool) -> None:
        super().__init__(problem, choices)
        self.b_by_rows = b_by_rows
        self.problem, self.lines, self.taps, self.groups = problem, 1, 1, 1
        self.batches, self.line, self.n, self.depth = (max(extent, 1) for extent in problem.extents)
        require(self.depth <= MOST_GAP, f"k is {self.depth:,}, and TLOAD steps over at most {MOST_GAP:,}; split k")

    @property
    def l1_tiles(self) -> tuple[BufferTile, BufferTile]:
        depth = round_up(self.choices.chunk, self.choices.block_k)
        return (
            MatrixTile("Mat", self.dtype, (self.choices.block_m, depth), "NZ", name="a_l1"),
            MatrixTile("Mat", self.dtype, (depth, self.choices.block_n), "NZ" if self.b_by_rows else "ZN", name="b_l1"),
        )

    @property
    def tensors(self) -> dict[str, GlobalTensor]:
        return {
            "a": GlobalTensor(self.dtype, (DYNAMIC, DYNAMIC, self.depth)),
            "b": GlobalTensor(self.dtype, (DYNAMIC, self.depth, self.n), layout="ND" if self.b_by_rows else "DN"),
        }

    @property
    def loaded_per_channel(self) -> float:
        return self.line / ceil_div(self.line, self.choices.block_m)

    def host_steps(self) -> Iterator[str]:
        for name, tensor in zip(("a", "b", "out"), self.problem.tensors, strict=False):
            dense = Tensor.dense(tensor.dtype, tensor.shape)
            moved = any(own != other for own, other in zip(tensor.axes, dense.axes, strict=True) if own[0] > 1)
            if moved or (name != "out" and tensor.dtype != self.dtype):
                yield "copy out from dense rows" if name == "out" else f"copy {name} to dense {self.dtype} along k"

    def operands(self, a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        a, b = (np.pad(each, [(0, 0)] * 3 + [(0, self.depth - each.shape[3])]) for each in (a, b))
        return a.reshape(self.batches, -1, self.depth), b.reshape(self.batches, -1, self.depth).swapaxes(1, 2)

    def result(self, stored: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        return stored.reshape(shape)

    def load(
        self, p: Program, tiles: Sequence[Stage], sources: Sequence[Part], block: OutputBlock, chunk: Int, count: Int
    ) -> None:
        first = chunk * self.choices.chunk
        boxes = ((block.row, first), (block.rows, count)), ((first, block.column), (count, block.columns))
        for tile, source, (start, shape) in zip(tiles, sources, boxes, strict=True):
            fit(p, tile, *shape)
            p.tload(tile, source.part((block.batch, *start), (1, *shape)))

    def fill_left(self, p: Program, left: Stage, source: Stage, block: OutputBlock, k: Int) -> None:
        p.textract(left, source, 0, k)


def fit(p: Program, stage: Stage, rows: Int, columns: Int) -> None:
    """Binds a matrix tile, unless it is always full."""
    if (rows, columns) != stage.tile.dims:
        p.bind(stage, rows, columns)


@dataclass(frozen=True)
class ImageAxis:
    """The height or the width of a convolution.

    TIMG2COL pads by itself, but needs a real pixel in every window, and counts its padding in a byte. What padding
    would break that is `written` into the image by the host; `window` and `extent` are of the image after that.
    """

    window: Window
    extent: int
    taps: int
    written: tuple[int, int]

    @staticmethod
    def of(window: Window, extent: int, taps: int) -> "ImageAxis":
        most = min((taps - 1) * window.dilation, IMG2COL_RANGES["padding"][1]) if extent else 0
        before, after = min(window.before, most), min(window.after, most)
        written = window.before - before, window.after - after
        return ImageAxis(Window(window.stride, window.dilation, before, after), extent + sum(written), taps, written)

    @property
    def positions(self) -> int:
        return self.window.positions(self.extent, self.taps)

    def pixels_under(self, positions: float) -> float:
        return min(self.extent, self.window.reach(positions, self.taps))

    def halo(self, p: Program, name: str, first: Int, last: Int) -> tuple[Int, Int, Int, Int]:
        """Under the positions from `first` to `last`: the first pixel, their count, and the padding on each side."""
        if (first, last) == (0, self.positions - 1):
            return 0, self.extent, self.window.before, self.window.after
        low = p.let(f"{name}_low", self.window.source(first, 0))
        high = p.let(f"{name}_high", last * self.window.stride + (self.window.source(0, self.taps - 1) + 1))
        before = p.let(f"{name}_before", maximum(0 - low, 0)) if self.window.before else 0
        after = p.let(f"{name}_after", maximum(high - self.extent, 0)) if self.window.after else 0
        start = p.let(f"{name}_first", low + before)
        return start, p.let(f"{name}_count", high - after - start), before, after


def image_axes(problem: Contraction) -> tuple[ImageAxis, ImageAxis]:
    assert isinstance(problem, Conv)
    (*_, height, width), (*_, r, s) = problem.a.shape, problem.b.shape
    return ImageAxis.of(problem.vertical, height, r), ImageAxis.of(problem.horizontal, width, s)


class ConvFeed(Feed):
    """A batch is one group of one image. A tile's pixels run on over whole rows, or lie within one."""

    def __init__(self, problem: Conv, choices: AscendChoices) -> None:
        super().__init__(problem, choices)
        images, (filters, channels, r, s) = problem.a.shape[0], problem.b.shape
        self.axes = down, across = image_axes(problem)
        self.groups, self.taps, self.within_row = problem.groups, r * s, choices.within_row
        self.batches, self.n = max(images, 1) * self.groups, max(filters // self.groups, 1)
        self.depth = round_up(max(channels, 1), self.c0)
        p, q = down.positions, across.positions
        self.lines, self.line = (p, q) if self.within_row else (1, p * q)
        self.held = self._most_pixels()
        self._check_fields()

    def _most_pixels(self) -> tuple[int, int]:
        """The height and width of the part of the image under any one tile."""
        (down, across), block_m = self.axes, self.choices.block_m
        p, q = down.positions, across.positions
        if self.within_row:
            rows, width = 1, across.pixels_under(block_m) if block_m < q else across.extent
        else:  # a tile starts at most q - gcd(q, block_m) pixels into a row
            rows, width = ceil_div(q - gcd(q, block_m) + block_m, q), across.extent
        is_whole = p == 1 or (not self.within_row and block_m >= p * q)
        return down.extent if is_whole else int(down.pixels_under(rows)), int(width)

    def _check_fields(self) -> None:
        """That every size fits the field of TIMG2COL or TLOAD that carries it."""
        (down, across), choices = self.axes, self.choices
        windows = [axis.window for axis in self.axes]
        check_img2col(
            filter=(down.taps, across.taps),
            stride=tuple(window.stride for window in windows),
            dilation=tuple(window.dilation for window in windows),
            height=self.held[:1],
            width=self.held[1:],
            channels=(choices.chunk,),
            m=(0 if self.within_row else across.positions - 1,),
            k=(choices.chunk * self.taps - self.c0,),
        )
        is_cut = self.held[1] < across.extent and self.held[0] > 1
        require(
            not is_cut or (across.extent <= MOST_GAP and self.held[0] <= MOST_SIDE),
            f"TLOAD cuts at most {MOST_SIDE:,} rows from an image at most {MOST_GAP:,} wide",
        )
        require(self.n <= MOST_GAP, f"TLOAD steps over at most {MOST_GAP:,} filters, not {self.n:,}; split them")
        require(choices.chunk // self.c0 * self.taps <= MOST_SIDE, f"TLOAD moves at most {MOST_SIDE:,} rows of filters")

    @property
    def l1_tiles(self) -> tuple[BufferTile, BufferTile]:
        chunk, (height, width) = self.choices.chunk, self.held
        pixels = ConvTileShape(1, DYNAMIC, DYNAMIC, DYNAMIC, self.c0)
        filters = ConvTileShape(DYNAMIC, DYNAMIC, FRACTAL_ROWS, self.c0)
        block_n = self.choices.block_n
        return (
            ConvTile("Mat", self.dtype, chunk * height * width, "NC1HWC0", pixels, name="pixels"),
            ConvTile("Mat", self.dtype, chunk * self.taps * block_n, "FRACTAL_Z", filters, name="filters"),
        )

    @property
    def tensors(self) -> dict[str, GlobalTensor]:
        blocks, (down, across) = self.depth // self.c0, self.axes
        filters = (self.groups, blocks * self.taps, ceil_div(self.n, FRACTAL_ROWS), FRACTAL_ROWS, self.c0)
        return {
            "x": GlobalTensor(self.dtype, (DYNAMIC, blocks, down.extent, across.extent, self.c0), None, "NC1HWC0"),
            "w": GlobalTensor(self.dtype, filters, None, "FRACTAL_Z"),
        }

    @property
    def loaded_per_channel(self) -> float:
        (down, across), block_m = self.axes, self.choices.block_m
        rows, q = self.line / ceil_div(self.line, block_m), across.positions
        if self.within_row:
            return down.pixels_under(1) * across.pixels_under(rows)
        return down.pixels_under(min(down.positions, (rows + q - gcd(q, block_m)) / q)) * across.extent

    def host_steps(self) -> Iterator[str]:
        zeros = ", with some of its padding as zeros" * any(any(axis.written) for axis in self.axes)
        yield f"convert x to NC1HWC0{zeros}, and w to FRACTAL_Z; take out from NHWC"

    def operands(self, a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        channels = b.shape[1]
        more = (0, self.depth - channels)
        images = np.pad(
            a.reshape(self.batches, channels, *a.shape[2:]), [(0, 0), more, *(x.written for x in self.axes)]
        )
        return to_format(images, "NC1HWC0"), self.filters(b)

    def filters(self, b: NDArray[Any]) -> NDArray[Any]:
        groups = np.split(np.pad(b, [(0, 0), (0, self.depth - b.shape[1]), (0, 0), (0, 0)]), self.groups)
        return np.stack([to_format(each, "FRACTAL_Z") for each in groups])

    def result(self, stored: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        return stored.swapaxes(1, 2).reshape(shape)

    def load(
        self, p: Program, tiles: Sequence[Stage], sources: Sequence[Part], block: OutputBlock, chunk: Int, count: Int
    ) -> None:
        (pixels, filters), (x, w), (down, across) = tiles, sources, self.axes
        q, last = across.positions, block.row + block.rows - 1
        rows = (0, 0) if down.positions == 1 else (block.row // q, last // q)
        is_cut = self.within_row and self.choices.block_m < q
        top, height, *above_and_below = down.halo(p, "h", *rows)
        left, width, *beside = across.halo(p, "w", *((block.row % q, last % q) if is_cut else (0, q - 1)))
        c1, blocks = p.let("c1", chunk * (self.choices.chunk // self.c0)), p.let("blocks", count // self.c0)
        fractals = p.let("fractals", (block.columns + (FRACTAL_ROWS - 1)) // FRACTAL_ROWS)
        p.bind(pixels, blocks, height, width)
        p.set_window(
            pixels,
            (down.taps, across.taps),
            stride=(down.window.stride, across.window.stride),
            dilation=(down.window.dilation, across.window.dilation),
            padding=(*above_and_below, *beside),
        )
        p.tload(pixels, x.part((block.batch, c1, top, left, 0), (1, blocks, height, width, self.c0)))
        p.bind(filters, blocks * self.taps, fractals)
        start = (block.batch % self.groups, c1 * self.taps, block.column // FRACTAL_ROWS, 0, 0)
        p.tload(filters, w.part(start, (1, blocks * self.taps, fractals, FRACTAL_ROWS, self.c0)))

    def fill_left(self, p: Program, left: Stage, source: Stage, block: OutputBlock, k: Int) -> None:
        p.timg2col(left, source, 0 if self.within_row else block.row % self.axes[1].positions, k)


def feed_of(problem: Contraction, choices: AscendChoices, arrangement: Arrangement) -> Feed:
    if isinstance(problem, Conv):
        return ConvFeed(problem, choices)
    return MatmulFeed(cast(Matmul, problem), choices, arrangement.b_by_rows)

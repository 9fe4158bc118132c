"""The kernel of matmul and convolution: tiles of the output dealt to cores, over chunks in L1 and steps in L0."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd
from typing import NamedTuple, cast

from tilewright.backends.ascend.feeds import Arrangement, Feed, MatmulFeed, OutputBlock, clipped, fit
from tilewright.backends.ascend.operands import GlobalTensor, Stage, TileRing, with_strides
from tilewright.backends.ascend.program import Program
from tilewright.backends.ascend.rules import BUFFERS
from tilewright.backends.ascend.tiles import DYNAMIC, MatrixTile, PtoTile
from tilewright.dtypes import DType, accumulator
from tilewright.hardware.ascend import Ascend
from tilewright.layout.formats import FRACTAL_ROWS
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.parts import Group, Ring
from tilewright.tile.values import Int


class Rings(NamedTuple):
    """From pipe to pipe: MTE2 fills `l1`, MTE1 `left` and `right`, and the cube `acc`, which FIX drains."""

    l1: Ring
    left: Ring
    right: Ring
    acc: Ring


@lru_cache(1024)
def _l0_ring(machine: Ascend, location: str, dtype: DType, shape: tuple[int, int]) -> Ring:
    """It has two stages if they fit."""
    tile = PtoTile.of(MatrixTile(location, dtype, shape, name=location.lower()), machine)
    return Ring(f"{tile.memory} ring", (tile,), 2 if 2 * tile.nbytes <= BUFFERS[location].capacity(machine) else 1)


@dataclass(frozen=True)
class CubeBlocking:
    """The kernel's counts, and the Tiles, Rings and Group from which it is written, checked and priced."""

    machine: Ascend
    feed: Feed
    out_dtype: DType
    has_bias: bool
    relu: bool
    arrangement: Arrangement

    @property
    def tiles_in_line(self) -> int:
        return ceil_div(self.feed.line, self.feed.choices.block_m)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.feed.n, self.feed.choices.block_n)

    @property
    def tiles(self) -> int:
        return self.feed.batches * self.feed.lines * self.tiles_in_line * self.tiles_across

    @cached_property
    def group(self) -> Group:
        """Tiles are dealt in turn, so cores a whole row of the group apart take the same columns."""
        cores = min(self.feed.choices.cores, self.tiles)
        across = gcd(cores, self.tiles_across)
        return Group("cube cores", cores // across, across)

    @property
    def chunks(self) -> int:
        return ceil_div(self.feed.depth, self.feed.choices.chunk)

    def steps_in(self, channels: int) -> int:
        return ceil_div(channels * self.feed.taps, self.feed.choices.block_k)

    @property
    def steps(self) -> int:
        """Of one tile."""
        whole, rest = divmod(self.feed.depth, self.feed.choices.chunk)
        return whole * self.steps_in(self.feed.choices.chunk) + self.steps_in(rest)

    @cached_property
    def rings(self) -> Rings:
        choices, dtype, machine = self.feed.choices, self.feed.dtype, self.machine
        m, n, k = choices.block_m, choices.block_n, choices.block_k
        return Rings(
            Ring("L1 ring", tuple(PtoTile.of(tile, machine) for tile in self.feed.l1_tiles), choices.stages),
            _l0_ring(machine, "Left", dtype, (m, k)),
            _l0_ring(machine, "Right", dtype, (k, n)),
            _l0_ring(machine, "Acc", accumulator(dtype), (m, n)),
        )

    @cached_property
    def bias_tiles(self) -> tuple[PtoTile, ...]:
        """A row of the bias in L1, and then in the cube's table."""
        sums, shape = accumulator(self.feed.dtype), (1, self.feed.choices.block_n)
        places = (("Mat", "bias_l1"), ("Bias", "bias_row")) if self.has_bias else ()
        return tuple(
            PtoTile.of(MatrixTile(place, sums, shape, "ND", name=name), self.machine) for place, name in places
        )

    def nbytes(self, memory: str) -> int:
        staged = sum(ring.nbytes for ring in self.rings if ring.tiles[0].memory == memory)
        return staged + sum(tile.nbytes for tile in self.bias_tiles if tile.memory == memory)

    @property
    def sizes(self) -> dict[str, int]:
        """The kernel's scalars, for this problem. It serves any others."""
        batch = {"batch": self.feed.batches // self.feed.groups}
        return {**batch, "m": self.feed.line} if isinstance(self.feed, MatmulFeed) else batch

    @property
    def bias_shape(self) -> tuple[int, int]:
        return self.feed.groups, round_up(self.feed.n, FRACTAL_ROWS)


@contextmanager
def _repeat(p: Program, name: str, count: Int) -> Iterator[Int]:
    """A loop, unless it would run once."""
    if count == 1:
        yield 0
    else:
        with p.loop(name, count) as index:
            yield index


def _declare(p: Program, ring: Ring) -> list[TileRing]:
    return [p.ring(cast(PtoTile, tile).declared, ring.stages) for tile in ring.tiles]


def _stages(p: Program, name: str, turn: Int, *rings: TileRing) -> list[Stage]:
    """The stage of each ring, under a name in the C++."""
    counts = dict.fromkeys(ring.declaration.stages for ring in rings)
    named = {count: p.let(f"{name}_stage", turn % count) for count in counts}
    return [Stage(ring.declaration, named[ring.declaration.stages]) for ring in rings]


def _block(p: Program, blocking: CubeBlocking, tile: Int, line_length: Int, tiles_in_line: Int) -> OutputBlock:
    feed, choices, places = blocking.feed, blocking.feed.choices, []
    for count in (blocking.tiles_across, tiles_in_line, feed.lines):
        places.append(tile % count)
        tile //= count
    (across, along, line), batch = places, tile
    column, in_line = p.let("column", across * choices.block_n), along * choices.block_m
    row = p.let("row", line * line_length + in_line)
    rows = p.let("rows", clipped(line_length, choices.block_m, in_line if feed.lines > 1 else row))
    return OutputBlock(
        p.let("index", batch), row, rows, column, p.let("columns", clipped(feed.n, choices.block_n, column))
    )


def write_kernel(blocking: CubeBlocking, name: str) -> Program:
    feed, choices, groups = blocking.feed, blocking.feed.choices, blocking.feed.groups
    p = Program(blocking.machine, "auto", flags="auto", cores=blocking.group.size, name=name)
    sizes = {key: p.scalar(key) for key in blocking.sizes}
    batches, line = sizes["batch"] * groups, sizes.get("m", feed.line)
    strides, in_blocks = dict(blocking.arrangement.strides), blocking.arrangement.out_in_blocks

    def arranged(key: str, tensor: GlobalTensor) -> GlobalTensor:
        return with_strides(tensor, strides[key]) if key in strides else tensor

    sources = [
        p.input(key, arranged(key, tensor), (batches, line)[: tensor.shape.count(DYNAMIC)])
        for key, tensor in feed.tensors.items()
    ]
    bias = p.input("bias", GlobalTensor(accumulator(feed.dtype), blocking.bias_shape)) if blocking.has_bias else None
    shape = (DYNAMIC, DYNAMIC if "m" in sizes else feed.lines * feed.line, groups * feed.n)
    result = GlobalTensor(blocking.out_dtype, shape)
    if in_blocks:  # an image's pixels are one row of it
        result = GlobalTensor(
            blocking.out_dtype, (DYNAMIC, feed.n // FRACTAL_ROWS, 1, shape[1], FRACTAL_ROWS), None, "NC1HWC0"
        )
    out = p.output("out", arranged("out", result), list(sizes.values()))
    l1, l0a, l0b, l0c = (_declare(p, ring) for ring in blocking.rings)
    bias_tiles = [p.ring(tile.declared, stages=1)[0] for tile in blocking.bias_tiles]

    tiles_in_line = p.let("tiles_down", (line + (choices.block_m - 1)) // choices.block_m)
    tiles = p.let("tiles", batches * tiles_in_line * (feed.lines * blocking.tiles_across))
    with p.loop("tile", tiles, start=p.core, step=blocking.group.size) as tile:
        block = _block(p, blocking, tile, line, tiles_in_line)
        tile_turn = p.let("tile_turn", tile // blocking.group.size)
        (acc,) = _stages(p, "l0c", tile_turn, *l0c)
        fit(p, acc, block.rows, block.columns)
        with _repeat(p, "chunk", blocking.chunks) as chunk:
            a, b = _stages(p, "l1", tile_turn * blocking.chunks + chunk, *l1)
            channels = p.let("channels", clipped(feed.depth, choices.chunk, chunk * choices.chunk))
            feed.load(p, (a, b), sources, block, chunk, channels)
            depth = channels * feed.taps
            with _repeat(p, "step", (depth + (choices.block_k - 1)) // choices.block_k) as step:
                done = p.let("done", chunk * blocking.steps_in(choices.chunk) + step)
                left, right = _stages(p, "l0", tile_turn * blocking.steps + done, *l0a, *l0b)
                k = p.let("k", step * choices.block_k)
                rest = p.let("depth", clipped(depth, choices.block_k, k))
                fit(p, left, block.rows, rest)
                fit(p, right, rest, block.columns)
                feed.fill_left(p, left, a, block, k)
                p.textract(right, b, k, 0)
                with p.when(p.equal(done, 0)):
                    if bias is None:
                        p.tmatmul(acc, left, right)
                    else:
                        staged, row = bias_tiles
                        width = clipped(blocking.bias_shape[1], choices.block_n, block.column)
                        fit(p, staged, 1, width)
                        fit(p, row, 1, width)
                        p.tload(staged, bias.part((block.batch % groups, block.column), (1, width)))
                        p.tmov(row, staged)
                        p.tmatmul_bias(acc, left, right, row)
                if blocking.steps > 1:
                    with p.otherwise():
                        p.tmatmul_acc(acc, left, right)
        corner = (block.batch // groups, block.row, block.batch % groups * feed.n + block.column)
        if in_blocks:
            start = (block.batch, block.column // FRACTAL_ROWS, 0, block.row, 0)
            target = out.part(start, (1, block.columns // FRACTAL_ROWS, 1, block.rows, FRACTAL_ROWS))
        else:
            target = out.part(corner, (1, block.rows, block.columns))
        p.tstore(target, acc, relu=blocking.relu)
    return p

"""The blocked kernel's loops, around a microtile of one or two tile registers each way.

For each kc of depth, a task's block of b is packed into L2 in pairs. A strip of mr rows of a then meets each of its
panels. AMX takes operands far quicker than memory gives them, so the next strip is fetched while this one multiplies.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tilewright.backends.cpu.amx.microkernel import Prefetch, Rows, multiply, packed_pairs, strip_prefetcher
from tilewright.backends.cpu.amx.packing import copy_row, pack_pairs
from tilewright.backends.cpu.amx.tiles import DEPTH, SIDE, Tiles
from tilewright.backends.cpu.arguments import StridedPointer
from tilewright.backends.cpu.blocked.conv import ConvTask
from tilewright.backends.cpu.blocked.loops import Task
from tilewright.backends.cpu.blocked.matmul import MatmulTask
from tilewright.backends.cpu.blocked.microkernel import finish_spilled
from tilewright.backends.cpu.ir import F32, Number, Value, vector
from tilewright.backends.cpu.memory import Pointer, PointerTable
from tilewright.backends.cpu.packing import transposed
from tilewright.dtypes import DType

_SUM_LINES = 4  # of the next microtile's waiting sums, asked for at each step

RowAt = Callable[[Value], list[Pointer]]


class Strip(NamedTuple):
    """mr rows of a, each holding every tap's whole steps."""

    start: Pointer
    pitch: Number
    prefetch: Prefetch = lambda j, step: None


class AmxTask(Task):
    """Rows and columns past the block's edge hold anything, which reaches only sums that are never stored."""

    @abstractmethod
    def columns(self, j: Value, k: Value, tap: Value) -> tuple[Pointer, tuple[Number, Number]]:
        """Where b has an element, unless it is prepacked, and its strides across and along k."""

    @abstractmethod
    def strip(self, i: Value, count: Value, k: Value, depth: Value) -> Strip: ...

    @abstractmethod
    def output_at(self, i: Value, count: Value) -> RowAt:
        """Where each row of the strip starts in the output and in the epilogue's tensors."""

    @property
    def packed_strip(self) -> Strip:
        """Its rows are an odd number of lines apart, so that they spread over the sets of L1."""
        return Strip(self.scratch.to(DType.bf16), (self.size.kc.blocks_of(DEPTH) * self.size.taps | 1) * DEPTH)

    def emit(self) -> None:
        f, size, code = self.f, self.size, self.code
        self.tiles, block = Tiles(f), (self.scratch + size.b_offset).to(DType.bf16)
        with self.tiles.configured(), f.loop(0, size.k.at_least(1), size.kc) as k:
            depth = (size.k - k).at_most(size.kc)
            padded = depth.blocks_of(DEPTH) * DEPTH
            with f.loop(0, self.width, SIDE) as j, f.loop(0, size.taps) as tap:
                strides: tuple[Number, Number]
                if code.forms[1].panel:
                    panel = self.prepacked_panel(j, k).at_tap(tap)
                    source, strides = panel.start, (1, panel.pitch)
                else:
                    source, strides = self.columns(j, k, tap)
                target = block + (j * size.taps + tap * SIDE) * padded
                pack_pairs(source, strides, ((self.width - j).at_most(SIDE), depth), target)
            with f.loop(0, self.height, code.mr) as i:
                count = (self.height - i).at_most(code.mr)
                strip, row_at = self.strip(i, count, k, depth), self.output_at(i, count)
                with f.loop(0, self.width, code.nr) as j:
                    sums = self.scratch + size.sums_offset + (size.k > size.kc).select(i * size.nc + j * code.mr, 0)
                    width, is_last = (self.width - j).at_most(code.nr), k + depth >= size.k
                    with f.when(is_last):
                        self.prefetch_output(row_at, j, count, width)
                    self._multiply(strip, block, j, size.taps * padded, sums, k > 0)
                    with f.when(is_last):
                        self.finish(sums, row_at, j, count, width)

    def _multiply(self, strip: Strip, block: Pointer, j: Value, length: Value, sums: Pointer, resumes: Value) -> None:
        f, code = self.f, self.code

        def prefetch(k: Value) -> None:
            strip.prefetch(j, k)
            ahead = k // DEPTH * _SUM_LINES * SIDE
            with f.when(resumes & (ahead < code.mr * code.nr)):
                for line in range(_SUM_LINES):
                    (sums + code.mr * code.nr + ahead + line * SIDE).prefetch(level=2)

        a, b = Rows(strip.start, strip.pitch), packed_pairs(block + j * length, length)
        multiply(self.tiles, (code.mr, code.nr), a, b, length, Rows(sums, code.nr), resumes, prefetch)

    def prefetch_output(self, row_at: RowAt, j: Value, height: Value, width: Value) -> None:
        if self.output.views[0].strides[-1] == 1:
            with self.f.loop(0, height) as row:
                (row_at(row)[0] + j).prefetch(level=2)

    def finish(self, sums: Pointer, row_at: RowAt, j: Value, height: Value, width: Value) -> None:
        finish_spilled(self.code, sums, height, width, self.output, lambda row: self.output.moved(row_at(row), j))


class AmxMatmulTask(AmxTask, MatmulTask):
    def columns(self, j: Value, k: Value, tap: Value) -> tuple[Pointer, tuple[Number, Number]]:
        return self.b.at(*self.batch, self.left + j, k), (self.b.strides[2], self.b.strides[3])

    def strip(self, i: Value, count: Value, k: Value, depth: Value) -> Strip:
        """It is read where it lies only if it is whole, as a tile's load takes no mask."""
        f, a, code, packed = self.f, self.a, self.code, self.packed_strip
        first = a.at(*self.batch, self.top + i, k)
        is_packed = (count < code.mr) | (depth % DEPTH > 0) | code.pack_a
        with f.when(is_packed), f.loop(0, count) as row:
            copy_row(first + row * a.strides[2], a.strides[3], depth, packed.start + row * packed.pitch)
        pitch = is_packed.select(f.constant(packed.pitch), a.strides[2])
        return Strip(first.unless(is_packed, packed.start), pitch, self._prefetcher(i, k, depth))

    def _prefetcher(self, i: Value, k: Value, depth: Value) -> Prefetch:
        a, code, is_last = self.a, self.code, i + self.code.mr >= self.height
        top, left = is_last.select(self.top, self.top + i + code.mr), is_last.select(k + depth, k)
        upcoming = Rows(a.at(*self.batch, top, left), a.strides[2])
        prefetch = strip_prefetcher(upcoming, left < self.size.k, (code.mr, code.nr), self.width)
        return prefetch if a.strides[3] == 1 else lambda j, step: None

    def output_at(self, i: Value, count: Value) -> RowAt:
        return lambda row: self.output.row(*self.batch, self.top + i + row, self.left)

    @property
    def _is_dense_down_columns(self) -> bool:
        """As under `swap`."""
        return self.code.forms[2].strides[-2] == 1

    def prefetch_output(self, row_at: RowAt, j: Value, height: Value, width: Value) -> None:
        if not self._is_dense_down_columns:
            return super().prefetch_output(row_at, j, height, width)
        with self.f.loop(j, j + width) as column:
            self.output.moved(row_at(j.like(0)), column)[0].prefetch(level=2)
        return None

    def finish(self, sums: Pointer, row_at: RowAt, j: Value, height: Value, width: Value) -> None:
        if not self._is_dense_down_columns:
            return super().finish(sums, row_at, j, height, width)
        f, code, output = self.f, self.code, self.output
        turned = Pointer(f.stack(vector(F32, SIDE), code.mr * code.nr // SIDE), DType.f32)
        with f.loop(0, height, SIDE) as top, f.loop(0, width, SIDE) as left:
            square = [(sums + (top + row) * code.nr + left).load(DType.f32, SIDE) for row in range(SIDE)]
            for column, values in enumerate(transposed(square)):
                (turned + (left + column) * code.mr + top).store(values)
        views = [StridedPointer(view.base, (*view.strides[:2], *view.strides[:1:-1])) for view in output.views]
        first, across = row_at(j.like(0)), replace(code, mr=code.nr, nr=code.mr)
        finish_spilled(
            across, turned, width, height, replace(output, views=views), lambda column: output.moved(first, j + column)
        )
        return None


class AmxConvTask(AmxTask, ConvTask):
    """A strip is gathered from the pixels under each tap."""

    def columns(self, j: Value, k: Value, tap: Value) -> tuple[Pointer, tuple[Number, Number]]:
        taps, filters = self.horizontal.taps, self.b
        start = filters.at(tap // taps, tap % taps, self.group * self.size.n + self.left + j, k)
        return start, (filters.strides[2], filters.strides[3])

    def strip(self, i: Value, count: Value, k: Value, depth: Value) -> Strip:
        f, vertical, horizontal, packed = self.f, self.vertical, self.horizontal, self.packed_strip
        padded = depth.blocks_of(DEPTH) * DEPTH
        with f.loop(0, count) as row:
            image, p, q = next(self.pixels(i + row, count))
            with f.loop(0, vertical.taps) as r, f.loop(0, horizontal.taps) as s:
                y = p * vertical.stride + r * vertical.dilation - vertical.before
                x = q * horizontal.stride + s * horizontal.dilation - horizontal.before
                target = packed.start + row * packed.pitch + (r * horizontal.taps + s) * padded
                for is_inside in f.either(self.is_inside(y, x)):
                    if is_inside:
                        copy_row(self.a.at(image, y, x, self.group * self.size.k + k), 1, depth, target)
                    else:
                        with f.loop(0, padded, DEPTH) as step:
                            (target + step).store(f.constant(0, F32, DEPTH))
        return packed

    def output_at(self, i: Value, count: Value) -> RowAt:
        tables = [PointerTable(each) for each in zip(*self.output_rows(i, count), strict=True)]
        return lambda row: [table[row] for table in tables]

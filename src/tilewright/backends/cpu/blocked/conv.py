"""Where a convolution's rows and panels come from.

A row is an output pixel. For each tap of the filter, the microkernel is pointed at the channels of the input pixel
under it, or at a row of zeros where that is padding. Nothing of the image is copied.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from operator import or_

from tilewright.backends.cpu.arguments import StridedPointer
from tilewright.backends.cpu.blocked.loops import Multiply, Task
from tilewright.backends.cpu.blocked.microkernel import Microtile
from tilewright.backends.cpu.ir import I64, Value
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.backends.cpu.prepack import pack_filters
from tilewright.backends.cpu.windows import AXIS_WORDS, WindowAxis


class ConvTask(Task):
    EXTRA_SIZES = 2 * AXIS_WORDS + 1

    def begin(self, matrix: Value, extra_sizes: Sequence[Value]) -> None:
        self.vertical, self.horizontal = WindowAxis(*extra_sizes[:AXIS_WORDS]), WindowAxis(*extra_sizes[AXIS_WORDS:-1])
        self.group, self.joined_columns, self.zeros = matrix, extra_sizes[-1], self.scratch.to(self.code.factors)
        with self.f.loop(0, self.size.kc.at_most(self.size.k), self.code.lanes) as offset:
            (self.zeros + offset).store(self.f.constant(0, STORAGE[self.code.dtype], self.code.lanes))

    def prepacked(self) -> Pointer:
        size, panel = self.size, self.code.forms[1].panel
        return self.b.base + self.group * size.n.blocks_of(panel) * panel * size.k * size.taps

    def pack_b(self, j: Value, k: Value, depth: Value, target: Pointer) -> None:
        zero, nr, joined = k.like(0), self.code.nr, self.joined_columns
        filters = StridedPointer(self.b.at(zero, zero, self.group * self.size.n + self.left + j, k), self.b.strides)
        extents = (self.vertical.taps, self.horizontal.taps * joined, (self.width - j).at_most(nr), depth // joined)
        pack_filters(filters, extents, self.code.dense_taps, target, nr, self.code.lanes)

    def is_inside(self, y: Value, x: Value) -> Value:
        return y.within(self.vertical.extent) & x.within(self.horizontal.extent)

    def pixels(self, i: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """The image, row and column of mr outputs. Only the first is divided for: that takes as long as a short sum."""
        index, height, width = self.top + i, self.vertical.positions, self.horizontal.positions
        image, p, q, zero = index // width // height, index // width % height, index % width, i.like(0)
        for row in range(self.code.mr):
            yield image, p, q
            q += (count > row + 1).convert("zext", I64)
            p, q = p + (q >= width).convert("zext", I64), (q >= width).select(zero, q)
            image, p = image + (p >= height).convert("zext", I64), (p >= height).select(zero, p)

    def rows(self, i: Value, count: Value, k: Value, depth: Value) -> Multiply:
        f, vertical, horizontal = self.f, self.vertical, self.horizontal
        corners = []
        for image, p, q in self.pixels(i, count):
            y, x = p * vertical.stride - vertical.before, q * horizontal.stride - horizontal.before
            corners.append((self.a.at(image, y, x, self.group * self.size.k + k), y, x))

        def multiply(tile: Microtile, j: Value) -> None:
            panel = self.panel(j, k, depth)
            with f.loop(0, vertical.taps) as r, f.loop(0, horizontal.taps) as s:
                down, across, tap = r * vertical.dilation, s * horizontal.dilation, r * horizontal.taps + s
                offset = down * self.a.strides[1] + across * self.a.strides[2]
                pixels = [(self.is_inside(y + down, x + across), corner + offset) for corner, y, x in corners]
                is_any_inside = reduce(or_, (is_inside for is_inside, _ in pixels))
                with f.when(is_any_inside) if self.code.skips_padding else nullcontext():
                    tile.multiply([self.zeros.unless(*pixel) for pixel in pixels], panel.at_tap(tap), depth)

        return multiply

    def output_rows(self, i: Value, count: Value) -> list[list[Pointer]]:
        return [self.output.row(*pixel, self.group * self.size.n + self.left) for pixel in self.pixels(i, count)]

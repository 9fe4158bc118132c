"""3×3 convolution with 16 multiplications for each 2×2 tile of outputs, in place of 36.

This is Winograd's F(2×2, 3×3). Its transforms only add, subtract and halve, so it is about as accurate as the direct
sum. A row of the microkernel is a tile. Filters are transformed block by block into L2, and mr tiles of the image at
a time; 16 microtiles then multiply them, one for each point of the 4×4 transform.
"""

from collections.abc import Callable, Sequence
from itertools import product

from tilewright.backends.cpu.blocked.conv import ConvTask
from tilewright.backends.cpu.blocked.microkernel import Microtile, Panel, row_pieces
from tilewright.backends.cpu.ir import Value, Variable
from tilewright.backends.cpu.memory import STORAGE, Pointer

TAPS, POINTS, OUTPUTS = 9, 16, 4


def _of_filter(g0: Value, g1: Value, g2: Value) -> list[Value]:
    ends = (g0 + g2) * 0.5
    return [g0, g1.fma(0.5, ends), g1.fma(-0.5, ends), g2]


def _of_image(d0: Value, d1: Value, d2: Value, d3: Value) -> list[Value]:
    return [d0 - d2, d1 + d2, d2 - d1, d1 - d3]


def _of_products(m0: Value, m1: Value, m2: Value, m3: Value) -> list[Value]:
    return [m0 + m1 + m2, m1 - m2 - m3]


def _both_ways(transform: Callable[..., list[Value]], square: Sequence[Value]) -> list[Value]:
    """Transforms the columns and then the rows of a square, which is given and returned row by row."""
    side = round(len(square) ** 0.5)
    columns = [transform(*square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


class WinogradTask(ConvTask):
    """Each buffer has a slab for each point, an odd number of lines from the last so that they share no set."""

    EXTRA_SIZES = ConvTask.EXTRA_SIZES + 6

    def begin(self, matrix: Value, extra_sizes: Sequence[Value]) -> None:
        super().begin(matrix, extra_sizes[:-6])
        tiles, filters, products, self.tile_pitch, self.tile_slab, self.filter_slab = extra_sizes[-6:]
        self.tiles, self.filters, self.products = (self.scratch + offset for offset in (tiles, filters, products))

    def _corner(self, i: Value) -> tuple[Value, Value, Value]:
        """The image, and the first output pixel, of a tile."""
        index, down, across = self.top + i, self.vertical.positions.blocks_of(2), self.horizontal.positions.blocks_of(2)
        return index // across // down, index // across % down * 2, index % across * 2

    def emit(self) -> None:
        f, size, code = self.f, self.size, self.code
        with f.loop(0, size.k.at_least(1), size.kc) as k:
            depth = (size.k - k).at_most(size.kc)
            self.prepare_b(k, depth)
            with f.loop(0, self.width, code.nr) as j:
                self._transform_filters(self.panel(j, k, depth), depth, self.filters + j * depth)
            with f.loop(0, self.height, code.mr) as i:
                count = (self.height - i).at_most(code.mr)
                with f.loop(0, count) as row:
                    self._transform_tile(i + row, k, depth, self.tiles + row * self.tile_pitch)
                with f.loop(0, self.width, code.nr) as j:
                    self._multiply(j, count, depth)
                    with f.loop(0, count) as row:
                        self._transform_products(i, row, j, k, depth)

    def _transform_filters(self, panel: Panel, depth: Value, target: Pointer) -> None:
        f, code = self.f, self.code
        with f.loop(0, depth) as k, f.loop(0, code.nr, code.lanes) as j:
            first = panel.start + k * panel.pitch + j
            taps = [(first + k.like(tap) * panel.tap_pitch).load(code.dtype, code.lanes) for tap in range(TAPS)]
            for point, value in enumerate(_both_ways(_of_filter, taps)):
                (target + self.filter_slab * point + k * code.nr + j).store(value)

    def _transform_tile(self, i: Value, k: Value, depth: Value, target: Pointer) -> None:
        f, code, vertical, horizontal = self.f, self.code, self.vertical, self.horizontal
        image, p, q = self._corner(i)
        ys, xs = ([start - axis.before + step for step in range(4)] for start, axis in ((p, vertical), (q, horizontal)))
        pixels = [
            self.zeros.unless(
                self.is_inside(y, x),
                self.a.at(image, y, x, self.group * self.size.k + k),
            )
            for y, x in product(ys, xs)
        ]
        with f.loop(0, depth, code.lanes) as channel:
            for whole in f.either(depth - channel >= code.lanes):
                count = None if whole else depth - channel
                square = [(pixel + channel).load(code.dtype, code.lanes, count) for pixel in pixels]
                for point, value in enumerate(_both_ways(_of_image, square)):
                    (target + self.tile_slab * point + channel).store(value)

    def _multiply(self, j: Value, count: Value, depth: Value) -> None:
        code = self.code
        with self.f.loop(0, POINTS) as point:
            tile, slab = Microtile(self.f, code), self.tiles + point * self.tile_slab
            rows = [slab + (count - 1).at_most(row) * self.tile_pitch for row in range(code.mr)]
            panel = Panel(self.filters + point * self.filter_slab + j * depth, code.nr)
            tile.multiply(rows, panel, depth)
            tile.spill(self.products + point * (code.mr * code.nr + code.lanes))

    def _transform_products(self, i: Value, row: Value, j: Value, k: Value, depth: Value) -> None:
        """The transform is linear, so what waits for the next depth is the four outputs."""
        f, size, code, output = self.f, self.size, self.code, self.output
        place = (size.k > size.kc).select(i * size.nc + j * code.mr, 0) + row * code.nr
        waiting, width = self.scratch + size.sums_offset + place * OUTPUTS, (self.width - j).at_most(code.nr)
        probe = Variable(f.constant(0, STORAGE[code.dtype], code.lanes))  # turns NaN if an output is not finite
        with f.loop(0, width, code.lanes) as column:
            first, slab = self.products + row * code.nr + column, code.mr * code.nr + code.lanes
            products = [(first + point * slab).load(code.dtype, code.lanes) for point in range(POINTS)]
            for pixel, value in enumerate(_both_ways(_of_products, products)):
                cell = waiting + pixel * code.nr + column
                total = (k > 0).select(value + cell.load(code.dtype, code.lanes), value)
                cell.store(total)
                probe.set(total.fma(0, probe.get()))

        image, top, left = self._corner(i + row)
        with f.when(k + depth >= size.k), f.loop(0, OUTPUTS) as index:
            p, q = top + index // 2, left + index % 2
            with f.when((p < self.vertical.positions) & (q < self.horizontal.positions)):
                start, sums = output.row(image, p, q, self.group * size.n + self.left + j), waiting + index * code.nr
                with f.when(f.emit("fcmp_unordered", "uno", probe.get(), probe.get()).any()):
                    self._sum_directly(image, p, q, j, width, sums)
                for column, lanes, count in row_pieces(code, width):
                    output.store((sums + column).load(code.dtype, lanes), output.moved(start, column), count)

    def _sum_directly(self, image: Value, p: Value, q: Value, j: Value, width: Value, target: Pointer) -> None:
        """The transforms subtract an infinite input from itself, where the direct sum may stay infinite."""
        f, size, code, zero = self.f, self.size, self.code, j.like(0)
        with f.loop(0, width, code.lanes) as column:
            total = Variable(f.constant(0, STORAGE[code.dtype], code.lanes))
            with f.loop(0, TAPS) as tap:
                y, x = p + tap // 3 - self.vertical.before, q + tap % 3 - self.horizontal.before
                pixel = self.a.at(image, y, x, self.group * size.k)
                if code.pack_b:
                    first = self.b.at(tap // 3, tap % 3, self.group * size.n + self.left + j + column, zero)
                    across, down = self.b.strides[2:]
                else:
                    panel = self.panel(j, zero, size.k)
                    first, across, down = panel.at_tap(tap).start + column, 1, panel.pitch
                with f.when(self.is_inside(y, x)), f.loop(0, size.k) as k:
                    weights = (first + k * down).load(code.dtype, code.lanes, width - column, across)
                    total.set(weights.fma((pixel + k).load(code.dtype), total.get()))
            (target + column).store(total.get())

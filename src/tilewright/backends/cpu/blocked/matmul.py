"""Where a matmul's rows and panels come from."""

from collections.abc import Sequence

from tilewright.backends.cpu.blocked.loops import Multiply, Task
from tilewright.backends.cpu.blocked.microkernel import UNROLL, Microtile, Panel, prefetch_rows
from tilewright.backends.cpu.ir import Value
from tilewright.backends.cpu.launch import LINE_BYTES
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.packing import carrier, pack

_ROWS_AT_ONCE = 8
_STREAMS = 4  # a lone pass waits for memory, which gives a core more in several streams than in one


class MatmulTask(Task):
    EXTRA_SIZES = 3

    def begin(self, matrix: Value, extra_sizes: Sequence[Value]) -> None:
        inner_batch, self.a_rows, self.a_pitch = extra_sizes
        self.batch = (matrix // inner_batch, matrix % inner_batch)
        self.b_in_place = not (self.code.pack_b or self.code.forms[1].panel)
        self.edge = (self.scratch + self.size.b_offset).to(self.b.base.dtype)

    def pack_a(self, i: Value, k: Value, shape: tuple[Value, Value], target: Pointer) -> None:
        a = self.a
        pack(
            a.at(*self.batch, self.top + i, k),
            (a.strides[2], a.strides[3]),
            shape,
            target,
            self.a_pitch,
            self.code.lanes,
        )

    def pack_b(self, j: Value, k: Value, depth: Value, target: Pointer) -> None:
        b, nr = self.b, self.code.nr
        shape = (depth, (self.width - j).at_most(nr))
        pack(b.at(*self.batch, self.left + j, k), (b.strides[3], b.strides[2]), shape, target, nr, self.code.lanes)

    def _pack_along_rows(self, k: Value, depth: Value) -> None:
        """Reads a few whole rows of the block at a time: down one panel, each row would be a miss of its own."""
        f, b, nr, lanes = self.f, self.b, self.code.nr, self.code.lanes
        whole = self.width - self.width % nr
        with (
            f.loop(0, depth, _ROWS_AT_ONCE) as first,
            f.loop(0, whole, nr) as j,
            f.loop(first, depth.at_most(first + _ROWS_AT_ONCE)) as row,
        ):
            source, target = b.at(*self.batch, self.left + j, k + row), self.panel(j, k, depth).start + row * nr
            for column in range(0, nr, lanes):
                (source + row.like(_ROWS_AT_ONCE) * b.strides[3] + column).prefetch(level=2)
                (target + column).store((source + column).load(carrier(source, target), lanes))
        with f.when(whole < self.width):
            self.pack_b(whole, k, depth, self.panel(whole, k, depth).start)

    def prepare_b(self, k: Value, depth: Value) -> None:
        if self.code.pack_b and self.b.strides[2] == 1:
            self._pack_along_rows(k, depth)
        else:
            super().prepare_b(k, depth)
        if self.b_in_place:  # but for a last, partial panel, whose whole vectors would reach past the end
            rest = self.width % self.code.nr
            with self.f.when(rest > 0):
                self.pack_b(self.width - rest, k, depth, self.edge)

    def panel(self, j: Value, k: Value, depth: Value) -> Panel:
        if not self.b_in_place:
            return super().panel(j, k, depth)
        is_partial = self.width - j < self.code.nr
        start = self.b.at(*self.batch, self.left + j, k).unless(is_partial, self.edge)
        return Panel(start, is_partial.select(k.like(self.code.nr), self.b.strides[3]))

    def _prefetch_next_block(self, i: Value, j: Value, k: Value, depth: Value, step: Value) -> None:
        """Each pass of rows asks for its share of a panel: of the next depth, or else of the next task's first."""
        code, panel, is_last = self.code, self.code.forms[1].panel, k + depth >= self.size.k
        start = self.prepacked_panel(is_last.select(j + self.size.nc, j), is_last.select(k.like(0), k + depth)).start
        pace = k.like(panel).blocks_of(self.height.blocks_of(code.mr))
        line_elements = LINE_BYTES // start.dtype.itemsize
        is_lone_pass = code.streams_b * line_elements == UNROLL * panel
        streams = min(code.streams_b, _STREAMS) if is_lone_pass else 1
        first, apart = start + (i // code.mr * depth + step) * pace // streams, depth * (panel // streams)
        for line in range(code.streams_b):
            (first + apart * (line % streams) + line // streams * line_elements).prefetch(level=2)

    def rows(self, i: Value, count: Value, k: Value, depth: Value) -> Multiply:
        a, code = self.a, self.code
        first, pitch = a.at(*self.batch, self.top + i, k), a.strides[2]
        upcoming = first + i.like(code.mr) * pitch
        if code.pack_a:
            block = self.scratch.to(code.factors)
            with self.f.when(i % self.a_rows < 1):
                self.pack_a(i, k, ((self.height - i).at_most(self.a_rows), depth), block)
            first, pitch = block + i % self.a_rows * self.a_pitch, self.a_pitch
        rows = [first + (count - 1).at_most(row) * pitch for row in range(code.mr)]

        def multiply(tile: Microtile, j: Value) -> None:
            def prefetch(step: Value) -> None:
                if code.streams_b:
                    self._prefetch_next_block(i, j, k, depth, step)
                elif a.strides[3] == 1:
                    prefetch_rows(upcoming, a.strides[2], code.mr, step)
                if code.prefetch_b:  # each pass of rows asks for one vector of every row of the next depth
                    column = self.left + j + i // code.mr % (code.nr // code.lanes) * code.lanes
                    for row in range(UNROLL):
                        self.b.at(*self.batch, column, k + depth + step + row).prefetch(level=2)

            tile.multiply(rows, self.panel(j, k, depth), depth, prefetch)

        return multiply

    def output_rows(self, i: Value, count: Value) -> list[list[Pointer]]:
        rows = (self.top + i + (count - 1).at_most(row) for row in range(self.code.mr))
        return [self.output.row(*self.batch, row, self.left) for row in rows]

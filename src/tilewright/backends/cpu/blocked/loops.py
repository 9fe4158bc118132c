"""The loops around the microkernel.

A task owns an mc × nc block of the output. For each kc of depth, that block of b is brought into L2, as panels.
Then mr rows of a at a time, held in L1, meet each panel. Sums wait in scratch memory between depths, and pass
through the epilogue after the last. Matmul and convolution differ only in where rows and panels come from.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import ClassVar, Generic, NamedTuple, TypeVar

from tilewright.backends.cpu.arguments import new_task, unpack
from tilewright.backends.cpu.blocked.microkernel import Code, Microtile, Panel, finish_spilled
from tilewright.backends.cpu.epilogue import OutputWriter
from tilewright.backends.cpu.ir import Function, Value
from tilewright.backends.cpu.launch import LINE_BYTES
from tilewright.backends.cpu.memory import Pointer, PointerTable

T = TypeVar("T")

# Adds the products of a microtile's rows and the panel at column j to its sums.
Multiply = Callable[[Microtile, Value], None]


class TaskSizes(NamedTuple, Generic[T]):
    """The run-time arguments. `k` is the depth of one tap. Offsets into scratch memory count accumulator elements."""

    m: T
    n: T
    k: T
    taps: T
    mc: T
    nc: T
    kc: T
    b_offset: T
    sums_offset: T


class Task(ABC):
    """Emits the code of one task. Rows `i` and columns `j` count from the corner of its block."""

    EXTRA_SIZES: ClassVar[int]

    def __init__(self, f: Function, code: Code) -> None:
        block, index, scratch = f.arguments
        shared, count, scales = len(TaskSizes._fields), len(code.forms), dict(code.scales)
        views, scalars, words = unpack(block, [*code.forms, *scales.values()], code.scalars, shared + self.EXTRA_SIZES)
        (self.a, self.b, *outputs), self.scales = views[:count], dict(zip(scales, views[count:], strict=True))
        self.f, self.code, self.scratch = f, code, Pointer(scratch, code.dtype)
        self.output = OutputWriter(code.epilogue, code.dtype, outputs, scalars)
        self.size = size = TaskSizes(*words[:shared])
        across, down = size.n.blocks_of(size.nc), size.m.blocks_of(size.mc)
        self.left, self.top = index % across * size.nc, index // across % down * size.mc
        self.height, self.width = (size.m - self.top).at_most(size.mc), (size.n - self.left).at_most(size.nc)
        self.begin(index // across // down, words[shared:])

    @abstractmethod
    def begin(self, matrix: Value, extra_sizes: Sequence[Value]) -> None:
        """`matrix` counts through the batch, or through a convolution's groups."""

    @abstractmethod
    def pack_b(self, j: Value, k: Value, depth: Value, target: Pointer) -> None:
        """Copies one panel."""

    @abstractmethod
    def rows(self, i: Value, count: Value, k: Value, depth: Value) -> Multiply:
        """Readies `count` rows of a. The rest of the mr repeat the last one, and are never stored."""

    @abstractmethod
    def output_rows(self, i: Value, count: Value) -> list[list[Pointer]]:
        """For each of the same mr rows, where it starts in the output and in the epilogue's tensors."""

    def prepacked(self) -> Pointer:
        return self.b.base

    def prepare_b(self, k: Value, depth: Value) -> None:
        if self.code.pack_b:
            with self.f.loop(0, self.width, self.code.nr) as j:
                self.pack_b(j, k, depth, self.panel(j, k, depth).start)

    def panel(self, j: Value, k: Value, depth: Value) -> Panel:
        """Where the microkernel reads it."""
        size, code = self.size, self.code
        if not (code.pack_b or code.interleaves):
            return self.prepacked_panel(j, k)
        block = (self.scratch + size.b_offset).to(code.factors)
        return Panel(block + j * depth * size.taps, code.nr, depth * code.nr)

    def _interleave(self, k: Value, depth: Value) -> None:
        """In place if b was packed. The last step of an odd depth stays as it is."""
        f, code, columns = self.f, self.code, range(0, self.code.nr, self.code.lanes)
        with f.loop(0, self.width, code.nr) as j, f.loop(0, self.size.taps) as tap:
            target = self.panel(j, k, depth).at_tap(tap)
            source = target if code.pack_b else self.prepacked_panel(j, k).at_tap(tap)
            with f.loop(0, depth - 1, 2) as step:
                for column, pairs in [(column, source.interleaved(step, column, code.lanes)) for column in columns]:
                    (target.start + step * code.nr + 2 * column).store(pairs)
            with f.when(depth % 2 > 0):
                last = (source.start + (depth - 1) * source.pitch).load(code.factors, code.nr)
                (target.start + (depth - 1) * code.nr).store(last)

    def prepacked_panel(self, j: Value, k: Value) -> Panel:
        size, pitch = self.size, self.code.forms[1].panel
        column = self.left + j
        start = self.prepacked() + (column - column % pitch) * size.k * size.taps + k * pitch + column % pitch
        if self.code.nr <= pitch:
            return Panel(start, pitch, size.k * pitch)
        has_second = self.width - j > pitch  # or else the first is read twice
        return Panel(start, pitch, seam=pitch, apart=has_second.select(size.k * pitch, 0))

    def emit(self) -> None:
        f, size, code = self.f, self.size, self.code
        with f.loop(0, size.k.at_least(1), size.kc) as k:
            depth = (size.k - k).at_most(size.kc)
            self.prepare_b(k, depth)
            if code.interleaves:
                self._interleave(k, depth)
            with f.loop(0, self.height, code.mr) as i:
                count = (self.height - i).at_most(code.mr)
                multiply = self.rows(i, count, k, depth)
                starts = [PointerTable(each) for each in zip(*self.output_rows(i, count), strict=True)]
                with f.loop(0, self.width, code.nr) as j:
                    self._microtile(multiply, starts, i, j, count, k, depth)

    def _microtile(
        self,
        multiply: Multiply,
        starts: Sequence[PointerTable],
        i: Value,
        j: Value,
        count: Value,
        k: Value,
        depth: Value,
    ) -> None:
        f, size, code, output = self.f, self.size, self.code, self.output
        waiting = self.scratch + size.sums_offset + (size.k > size.kc).select(i * size.nc + j * code.mr, 0)
        tile, is_last = Microtile(f, code), k + depth >= size.k

        def row_at(row: Value) -> list[Pointer]:
            return output.moved([table[row] for table in starts], j)

        def rows() -> list[list[Pointer]]:
            return [row_at(f.constant(row)) for row in range(code.mr)]

        line = LINE_BYTES // code.dtype.itemsize
        with f.when(size.k > size.kc):
            for offset in range(0, code.mr * code.nr, line):
                (waiting + offset).prefetch()
        with f.when(is_last):
            for row in rows():
                for pointer, view in zip(row, output.views, strict=True):
                    for column in range(0, code.nr * (view.strides[-1] == 1), line):
                        (pointer + column).prefetch()

        width = (self.width - j).at_most(code.nr)
        for is_whole in f.either(width > code.nr // 2) if code.halves_last_panel else [True]:
            multiply(tile if is_whole else tile.left_half(), j)
        with f.when(k > 0):
            tile.add(waiting)

        ways = f.either(is_last & (width >= code.nr)) if code.finishes_in_registers else [False]
        for in_registers in ways:
            if in_registers:
                tile.finish(output, rows(), count)
            else:
                tile.spill(waiting)
                with f.when(is_last):
                    finish_spilled(code, waiting, count, width, output, row_at)


@cache
def source(kind: type[Task], code: Code) -> str:
    with new_task(kind.__name__) as f:
        kind(f, code).emit()
    return f.source

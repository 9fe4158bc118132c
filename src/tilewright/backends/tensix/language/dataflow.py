"""The reader and the writer. They also keep an operator in step with its producers and its consumers."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from tilewright.backends.tensix.device import buffers, dataflow
from tilewright.backends.tensix.formats import FACE, TILE
from tilewright.backends.tensix.language import movers
from tilewright.backends.tensix.language.homes import POSITIONS, READER_BOUNCE, WORDS, WRITER_BOUNCE, Homes
from tilewright.backends.tensix.language.kernel import Kernel, Seating
from tilewright.backends.tensix.language.stores import Cores
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.passes.transfers import steps_along
from tilewright.tile.pipeline.scalars import Box, Cell, Element, all_of, manner_of
from tilewright.tile.program import NOWHERE, UNIT, TileNode
from tilewright.tile.values import Call, Int, equal

_ROUND_TRIP_CYCLES = 350  # of a read from a typical distance


@dataclass(frozen=True)
class Control:
    """The words at the start of each core's block of L1, by their offsets. Each that the NoC sets has 16 bytes."""

    inputs: int
    store_bytes: int = 0
    stop, reader, writer, waiting, arrived, sent = range(0, 96, 16)

    def ready(self, input: Int) -> Int:
        """Counts the producers' cores that have written that input."""
        return 96 + 32 * input

    def freed(self, input: Int) -> Int:
        """Counts the consumers' cores that have read it."""
        return 112 + 32 * input

    @property
    def store(self) -> int:
        return round_up(96 + 32 * self.inputs, 64)

    @property
    def nbytes(self) -> int:
        return self.store + self.store_bytes


class Neighbours(NamedTuple):
    """Within one launch. `lenders` are the producers whose L1 it reads, and `borrowers` the consumers that read its."""

    producers: Sequence[Cores] = ()
    consumers: Sequence[Cores] = ()
    lenders: Sequence[Cores] = ()
    borrowers: Sequence[Cores] = ()


class _Mover(Kernel):
    def __init__(self, name: str, homes: Homes, seating: Seating, control: Control, neighbours: Neighbours) -> None:
        super().__init__(name, homes, seating)
        self.name, self.control, self.neighbours, self.base = name, control, neighbours, self.code.parameter("control")
        self.bounce: Int = 0
        self.dram_bytes = 0.0

    @contextmanager
    def around_all(self) -> Iterator[None]:
        code, bounce = self.code, READER_BOUNCE if self.name == "reader" else WRITER_BOUNCE
        code.do(
            dataflow.guard_waits(self.base + getattr(Control, self.name), self.base + Control.stop, dataflow.SPIN_LIMIT)
        )
        code.do(buffers.reserve_back(bounce, 1))
        self.bounce = code.let("bounce", (buffers.write_pointer(bounce) + 63) // 64 * 64)
        yield
        code.do(dataflow.finish_writes())

    def wait_for(self, word: Int, rectangles: Sequence[Cores]) -> None:
        if rectangles:
            self.code.do(dataflow.wait_for_count(self.base + word, sum(cores.size for cores in rectangles)))

    def signal(self, word: Int, rectangles: Sequence[Cores]) -> None:
        for cores in rectangles:
            with self.repeated(0), self.counting("core", cores.size) as core:
                x, y = cores.x + core % cores.across, cores.y + core // cores.across
                self.code.do(dataflow.signal(movers.worker_address(x, y, self.base + word)))

    def _located(self, access: TileNode, indices: Sequence[Int]) -> tuple[Call, Int]:
        store, tensor, start = self.homes.tensors[access.number]
        base = self.base + self.control.store if store.cores else self.code.parameter(f"arena_{store.format.name}")
        offset: Int = start
        for index, stride in zip(indices, tensor.strides, strict=True):
            offset += index * stride
        return movers.located(store, base, store.first_page + self.input % store.slots * store.pages), offset

    def fetch(self, load: TileNode, element: Element) -> Int:
        self.charge(_ROUND_TRIP_CYCLES)
        store, offset = self._located(load, element.indices)
        return movers.fetch(store, element.is_inside, offset, self.bounce)

    def _move(self, access: TileNode, box: Box, block: Int, row: Int = 0, column: Int = 0) -> None:
        store, offset = self._located(access, box.indices)
        fields = (*steps_along(self.program, access), box.rows, box.columns, block, self.homes.tiles(access.axes)[1])
        self.code.do(movers.move_slice(access.op == "store", store, offset, *fields, row, column, self.bounce))

    def _filled(self, axis: int) -> tuple[int, float]:
        """The most rows or columns of a block along the axis, and the share of a core's blocks that end short."""
        size = self.homes.extents.of(self.program, axis)
        if axis < 0:
            return -axis, float(axis != UNIT and -axis % TILE > 0)
        span, loop = max(int(self.scalars.ranges[self.program[axis].args[1]].high), 1), self.program[axis]
        blocks = ceil_div(span, size)
        if loop.op == "parallel":  # the slowest core is one that has the last
            blocks = min(blocks, ceil_div(self.seating.order(self.homes).tiles, self.seating.groups))
        return min(span, size), bool(span % size) / max(blocks, 1)

    def _charge_for(self, access: TileNode, manner: str) -> None:
        """By whether its tiles look likely to be whole pages, whole rows of faces, or neither."""
        (store, tensor, offset), (down, across) = self.homes.tensors[access.number], steps_along(self.program, access)
        (rows, short_down), (columns, short_across) = map(self._filled, access.axes)
        tiles, noc, nbytes = (ceil_div(rows, TILE), ceil_div(columns, TILE)), self.machine.noc, store.format.tile_bytes
        outer = zip(access.along, tensor.axes, strict=True)
        steps = [offset, *(stride for side, (extent, stride) in outer if side == NOWHERE and extent > 1)]
        in_rows = manner != "elements" and (across == 1 or columns == 1)
        is_aligned = in_rows and all(step % store.width % FACE == 0 for step in (*steps, down * (rows > 1)))
        is_even = manner == "box" and (rows == 1 or down == store.width)
        if is_aligned and is_even and all(step // store.width % TILE == 0 for step in steps):
            moves, each = prod(tiles), max(noc.issue_cycles, nbytes / noc.bytes_per_cycle)
            edges = tiles[1] * (short_down or rows == 1) + tiles[0] * (short_across or columns == 1)
            trimming = min(edges, moves) * (dataflow.CLEAR_CYCLES + _ROUND_TRIP_CYCLES)
        else:
            moves, trimming = rows * (ceil_div(columns, FACE) if in_rows else columns), 0
            each = noc.issue_cycles if is_aligned else _ROUND_TRIP_CYCLES
        self.charge(moves * each, moves)
        if access.op == "load":
            short = min(short_down + short_across + (manner != "box" or min(rows, columns) < TILE), 1)
            self.charge(_ROUND_TRIP_CYCLES + trimming + short * prod(self.homes.tiles(access.axes)) * nbytes / 4, 0)
        self.dram_bytes += 0 if store.cores else self._times * rows * columns * nbytes / TILE**2

    def transfer(self, access: TileNode, block: Int) -> None:
        """A load leaves zeros wherever it reads nothing."""
        scalars, manner, extents = self.scalars, manner_of(self.scalars, access), self.homes.extents
        rows, columns = (extents.of(self.program, axis) for axis in access.axes)
        (down, across), nbytes = (
            self.homes.tiles(access.axes),
            self.homes.tensors[access.number].store.format.tile_bytes,
        )
        box = scalars.box(access) if manner == "box" else None
        is_whole = all_of(equal(box.rows, TILE * down), equal(box.columns, TILE * across)) if box else 0
        if access.op == "load" and is_whole != 1:
            with scalars.when(equal(is_whole, 0)):
                self.code.do(movers.clear(block, down * across * nbytes))
        self._charge_for(access, manner)
        if box:
            self._move(access, box, block)
            return
        with self.counting("row", rows) as row:
            if manner == "rows":
                self._move(access, scalars.box(access, row, 1), block, row)
                return
            with self.counting("column", columns) as column:
                element = scalars.element(access, row, column)
                if access.text:
                    self.code.do(movers.put(block, across, row, column, scalars.loaded(access, element)))
                else:
                    self._move(access, Box(element.indices, element.is_inside, 1), block, row, column)

    def _has_work(self, loop: int) -> bool:
        return any(loop in self.program.enclosing(position) for position in self.work)

    @property
    @abstractmethod
    def work(self) -> Sequence[int]:
        """The nodes that it does something for."""

    @abstractmethod
    def statement(self, position: int) -> None: ...

    def body(self, scope: int) -> None:
        for position in self.program.body(scope):
            if position in self.work:
                self.statement(position)
            elif self.program[position].op == "loop" and self._has_work(position):
                with self.loop(position):
                    self.body(position)


class Reader(_Mover):
    @property
    def work(self) -> Sequence[int]:
        return [*(at for at in self.homes.rings if self.program[at].op == "load"), *self.homes.words]

    def is_shared(self, load: int) -> bool:
        shared = self.seating.shared
        return shared is not None and self.program.find("parallel")[shared] not in self.program.sources([load])

    @contextmanager
    def around_all(self) -> Iterator[None]:
        with super().around_all():
            if any(self.program[at].op == "iota" for at in self.homes.needed):
                positions = movers.write_positions(buffers.write_pointer(POSITIONS))
                self.code.do(buffers.reserve_back(POSITIONS, 2), positions, buffers.push_back(POSITIONS, 2))
            self._multicasts = Cell("multicasts")
            if self.seating.shared is not None:
                self.code.do(self._multicasts.declare(0))
            yield

    @contextmanager
    def around_input(self) -> Iterator[None]:
        self.wait_for(self.control.ready(self.input), self.neighbours.producers)
        yield
        self.signal(self.control.freed(self.input), self.neighbours.lenders)

    def statement(self, position: int) -> None:
        code = self.code
        if position in self.homes.words:
            word = self.scalars[position]
            code.do(
                buffers.reserve_back(WORDS, 1),
                movers.put_word(buffers.write_pointer(WORDS), word),
                buffers.push_back(WORDS, 1),
            )
            return
        load, ring, pages = self.program[position], self.homes.rings[position], self.pages(position)
        code.do(buffers.reserve_back(ring, pages))
        block = code.let("block", buffers.write_pointer(ring))
        if self.is_shared(position):
            self._share(load, block, pages * self.homes.tensors[load.number].store.format.tile_bytes)
        else:
            self.transfer(load, block)
            code.do(dataflow.read_barrier())
        code.do(buffers.push_back(ring, pages))

    def _share(self, load: TileNode, block: Int, nbytes: int) -> None:
        """The first of the row reads the block and, once all the others have room, multicasts it."""
        code, cores, count, base = self.code, self.seating.cores, self._multicasts.value, self.base
        y, others, before = cores.y + self.worker // cores.across, cores.across - 1, self.dram_bytes
        code.do(self._multicasts.assign(count + 1))
        with self.scalars.when(equal(self.member, 0)):
            self.transfer(load, block)
            code.do(dataflow.read_barrier(), dataflow.wait_for_count(base + Control.waiting, count * others))
            data, flag = (movers.row_address(cores.x, y, cores.across, at) for at in (block, base + Control.arrived))
            code.do(
                dataflow.multicast(block, data, nbytes, others),
                dataflow.multicast_count(base + Control.sent, flag, count, others),
            )
        with code.otherwise():
            code.do(dataflow.signal(movers.worker_address(cores.x, y, base + Control.waiting)))
        code.do(dataflow.wait_for_count(base + Control.arrived, count))
        self.charge(nbytes / self.machine.noc.bytes_per_cycle + _ROUND_TRIP_CYCLES)
        self.dram_bytes = before + (self.dram_bytes - before) / cores.across


class Writer(_Mover):
    @property
    def work(self) -> Sequence[int]:
        return self.program.find("store")

    @contextmanager
    def around_input(self) -> Iterator[None]:
        """It too waits for the producers, as an index of its own may come from them."""
        self.wait_for(self.control.ready(self.input), self.neighbours.producers)
        if self.neighbours.borrowers:
            slots = min(self.homes.tensors[slot].store.slots for slot in self.program.output_slots)
            with self.scalars.when(self.input >= slots):
                self.wait_for(self.control.freed(self.input - slots), self.neighbours.borrowers)
        yield
        if self.neighbours.consumers:
            self.code.do(dataflow.finish_writes())
            self.signal(self.control.ready(self.input), self.neighbours.consumers)

    def statement(self, position: int) -> None:
        code, ring, pages = self.code, self.homes.rings[position], self.pages(position)
        code.do(buffers.wait_front(ring, pages))
        self.transfer(self.program[position], code.let("block", buffers.read_pointer(ring)))
        code.do(dataflow.flush(), buffers.pop_front(ring, pages))

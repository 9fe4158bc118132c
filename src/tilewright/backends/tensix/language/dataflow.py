"""The reader and the writer. They also keep an operator in step with its producers and its consumers."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import NamedTuple

from tilewright.backends.tensix.device import buffers, dataflow
from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.language import addresses, movers
from tilewright.backends.tensix.language.homes import POSITIONS, READER_BOUNCE, WORDS, WRITER_BOUNCE, Homes
from tilewright.backends.tensix.language.kernel import Kernel
from tilewright.backends.tensix.language.movement import Access, Movement, movement, multicast_cycles, round_trip
from tilewright.backends.tensix.language.pages import Blocks, Cores, Pair, SliceRing, pick
from tilewright.backends.tensix.language.seating import Blocked, Line, Seating
from tilewright.backends.tensix.language.stores import Stored, arena_of
from tilewright.dtypes import FLOATS
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.passes.transfers import steps_along
from tilewright.tile.passes.work import reach
from tilewright.tile.pipeline.scalars import Box, Cell, Element, manner_of
from tilewright.tile.program import UNIT, TileNode
from tilewright.tile.values import Call, Int, equal, maximum, minimum

_BOUNCES = {"reader": READER_BOUNCE, "writer": WRITER_BOUNCE}
BOUNCE_PAGES = 2


@dataclass(frozen=True)
class Control:
    """The words at the start of each core's block of L1, by their offsets. Each that the NoC sets has 16 bytes.

    `grid` is the rows and columns of cores that tell each other of their progress.
    """

    grid: Pair = (0, 0)
    stop, reader, writer, sent, loaded = range(0, 80, 16)
    waiting, arrived = (80, 96), (112, 128)  # for multicasts along a row, and down a column

    def progress(self, x: Int, y: Int) -> Int:
        """Counts the slices that a core has finished."""
        return 144 + 16 * (y * self.grid[1] + x)

    @property
    def nbytes(self) -> int:
        return round_up(144 + 16 * prod(self.grid), 64)


class Peer(NamedTuple):
    """An operator at the other end of an edge. The consumer strays from the producer's order by `halo` inputs."""

    cores: Cores
    blocks: Blocks
    halo: float

    def slices_for(self, own: Blocks, input: Int, bands: Int) -> Int:
        """The slices that it must have finished, to have covered so many of another's bands of rows in an input."""
        ours, theirs = own.row_slices, self.blocks.row_slices
        covered = (bands * theirs + ceil(self.halo * ours * theirs - 1e-6) + ours - 1) // ours
        return (input * theirs + minimum(covered, theirs)) * self.blocks.t[1]


class Neighbours(NamedTuple):
    """Within one launch. `lenders` are the producers whose ring it reads, and `borrowers` those that read its own."""

    producers: Sequence[Peer] = ()
    consumers: Sequence[Peer] = ()
    lenders: Sequence[Peer] = ()
    borrowers: Sequence[Peer] = ()


class Transfer(NamedTuple):
    """What a load or a store costs, and the cycles that its indices take to fetch for one block."""

    access: Access
    movement: Movement
    fetching: float


class _Mover(Kernel):
    def __init__(self, name: str, homes: Homes, seating: Seating, control: Control, neighbours: Neighbours) -> None:
        super().__init__(name, homes, seating)
        self.name, self.control, self.neighbours, self.base = name, control, neighbours, self.code.parameter("control")
        self.dram_bytes = 0.0
        self.transfers: dict[int, Transfer] = {}
        self.located: list[Stored] = []

    @contextmanager
    def around_all(self) -> Iterator[None]:
        code, bounce = self.code, _BOUNCES[self.name]
        code.do(
            dataflow.guard_waits(self.base + getattr(Control, self.name), self.base + Control.stop, dataflow.SPIN_LIMIT)
        )
        code.do(buffers.reserve_back(bounce, BOUNCE_PAGES), movers.bounce_at(buffers.write_pointer(bounce)))
        yield
        code.do(dataflow.finish_writes())

    def wait_for(self, peer: Peer, slices: Int) -> None:
        slices = self.code.let("slices", slices)
        with self.counting("core", peer.cores.size) as core:
            self.code.do(dataflow.wait_for_count(self.base + self.control.progress(*peer.cores.at(core)), slices))

    def address_on(self, worker: Int, address: Int) -> Call:
        return addresses.worker_address(*self.seating.cores.at(worker), address)

    def _offset(self, access: TileNode, indices: Sequence[Int]) -> Int:
        stored = self.homes.tensors[access.number]
        offset: Int = stored.offset
        for index, stride in zip(indices, stored.tensor.strides, strict=True):
            offset += index * stride
        return offset

    def _located(self, stored: Stored) -> Call:
        self.located.append(stored)
        memories = dict.fromkeys(store.pages.memory for store in stored.stores if store.pages)
        names = {memory: arena_of(stored.format) if memory == "arena" else memory for memory in memories}
        return addresses.located(stored, self.input, {key: self.code.parameter(name) for key, name in names.items()})

    def fetch(self, load: TileNode, element: Element) -> Int:
        stored, offset = self.homes.tensors[load.number], self._offset(load, element.indices)
        if stored.values:
            return pick(minimum(maximum(offset, 0), len(stored.values) - 1), stored.values) * element.is_inside
        self.charge(round_trip(self.machine, stored.is_clean) + self.machine.noc.issue_cycles)
        return movers.fetch(self._located(stored), element.is_inside, offset)

    def _trims(self, access: TileNode) -> int:
        """A bit for each side along which the padding of a page could be seen."""
        program, stored = self.program, self.homes.tensors[access.number]
        if access.op == "store" or stored.is_clean:
            return 0
        summed = {program[program[dot].args[side]].axes[1 - side] for dot in program.find("dot") for side in (0, 1)}
        is_strict = manner_of(self.scalars, access) != "box" or any(node.op == "to_int" for node in program.nodes)
        return sum(
            1 << side
            for side, axis in enumerate(access.axes)
            if is_strict or access.dtype not in FLOATS or axis in (UNIT, *summed) or self._ends_early(access, side)
        )

    def _ends_early(self, access: TileNode, side: int) -> bool:
        """Whether the tensor may end before the loop does."""
        indices = zip(access.indices, access.along, self.program.extents(access), strict=True)
        return any(
            along == side and not self.scalars.ends_within(access, arg, side, extent) for arg, along, extent in indices
        )

    def _span(self, axis: int) -> int:
        """All that a tile's loop covers."""
        if axis < 0:
            return -axis
        high = self.scalars.ranges[self.program[axis].args[1]].high
        return max(int(min(high, reach(self.program, axis))), 1)

    def _move(self, access: TileNode, box: Box, block: Int, own: tuple[Int, Int] | None = None) -> None:
        """A whole block, or the part of one that starts at its row and column `own`."""
        stored, (down, across) = self.homes.tensors[access.number], self.homes.tiles(access.axes)
        slice_ = self._offset(access, box.indices), *steps_along(self.program, access), box.rows, box.columns
        place = (block, 0, across, *own) if own else (block, down, across, 0, 0)
        writes = access.op == "store"
        for each in [stored._replace(stores=(store,)) for store in stored.stores] if writes else [stored]:
            self.code.do(movers.move_slice(writes, self._located(each), *slice_, *place, self._trims(access)))

    def _charge_for(self, position: int, manner: str, fetching: float) -> None:
        node, program = self.program[position], self.program
        stored, (rows, columns) = self.homes.tensors[node.number], map(self._span, node.axes)
        unplaced = stored._replace(stores=tuple(replace(store, pages=None) for store in stored.stores))
        steps, trims = steps_along(program, node), self._trims(node)
        access = Access(unplaced, node.op == "store", manner, node.along, steps, (rows, columns), trims)
        self.transfers[position] = Transfer(access, cost := movement(self.machine, access), fetching)
        spans, sizes = (ceil_div(rows, TILE), ceil_div(columns, TILE)), self.homes.tiles(node.axes)
        tiles, turns = list(map(min, spans, sizes)), ceil_div(self.seating.iterations(program), self.seating.cores.size)
        # The slowest core is one that has the last block.
        last = [
            1 / max(min(ceil_div(span, size), turns if axis >= 0 and program[axis].op == "parallel" else span), 1)
            for span, size, axis in zip(spans, sizes, node.axes, strict=True)
        ]
        self.charge(cost.latency + cost.cycles(*tiles, *last), prod(tiles) * cost.tile.moves)
        self.dram_bytes += self.frequency * prod(tiles) * cost.tile.nbytes

    def transfer(self, position: int, block: Int) -> None:
        """A load leaves zeros wherever it reads nothing and that could be seen."""
        access, scalars, before = self.program[position], self.scalars, self.cycles
        manner, (down, across) = manner_of(scalars, access), self.homes.tiles(access.axes)
        if manner == "box":
            self._move(access, scalars.box(access), block)
        else:
            if access.op == "load":
                nbytes = down * across * self.homes.tensors[access.number].format.tile_bytes
                self.code.do(movers.clear(block, nbytes), dataflow.read_barrier())
            self._in_pieces(access, block, manner)
        self._charge_for(position, manner, (self.cycles - before) / (self.frequency or 1))

    def _in_pieces(self, access: TileNode, block: Int, manner: str) -> None:
        scalars, across = self.scalars, self.homes.tiles(access.axes)[1]
        rows, columns = (min(self.homes.extents.of(self.program, axis), self._most(axis)) for axis in access.axes)
        with self.counting("row", rows) as row:
            if manner == "rows":
                self._move(access, scalars.box(access, row, 1), block, (row, 0))
                return
            with self.counting("column", columns) as column:
                element = scalars.element(access, row, column)
                if access.text:
                    self.code.do(movers.put(block, across, row, column, scalars.loaded(access, element)))
                else:
                    self._move(access, Box(element.indices, element.is_inside, 1), block, (row, column))

    def _most(self, axis: int) -> int:
        """A bound on the indices that one tile has along an axis."""
        if axis < 0:
            return -axis
        start, stop = (self.scalars.ranges[arg] for arg in self.program[axis].args)
        return max(int(min(stop.high - start.low, self.program[axis].number)), 1)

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

    def line(self, load: int) -> Line | None:
        return self.seating.line(self.program, load, self.worker)

    def _bytes(self, load: int) -> int:
        return self.pages(load) * self.homes.tensors[self.program[load].number].format.tile_bytes

    @contextmanager
    def around_all(self) -> Iterator[None]:
        loads = [at for at in self.work if at in self.homes.rings]
        with super().around_all():
            if any(self.program[at].op == "iota" for at in self.homes.needed):
                positions = movers.write_positions(buffers.write_pointer(POSITIONS))
                self.code.do(buffers.reserve_back(POSITIONS, 2), positions, buffers.push_back(POSITIONS, 2))
            ways = sorted({line.way for load in loads if (line := self.line(load))})
            self._multicasts = {way: Cell(("along_row", "down_column")[way]) for way in ways}
            self.code.do(*(cell.declare(0) for cell in self._multicasts.values()))
            for load in filter(self.holding, loads):
                self._preload(load)
            yield

    @contextmanager
    def around_slice(self, band: Int, column: Int) -> Iterator[None]:
        assert isinstance(self.seating, Blocked)
        for peer in self.neighbours.producers:
            self.wait_for(peer, peer.slices_for(self.seating.blocks, self.input, band + 1))
        yield

    @contextmanager
    def _distinct_blocks(self, load: int) -> Iterator[Int]:
        sources = self.program.sources([load])
        with ExitStack() as nest:
            nest.enter_context(self.seating.walk(self, sources))
            for loop in reversed([loop for loop in self.program.enclosing(load) if loop in sources]):
                nest.enter_context(self.loop(loop))
            yield self.code.let("held", self.held_index(load))

    def _shared_place(self, load: int, line: Line, index: Int) -> Int:
        assert isinstance(self.seating, Blocked)
        return self.code.parameter("heap") + self.seating.shared_address + index // line.size * self._bytes(load)

    def _preload(self, load: int) -> None:
        code, ring, line, blocks = self.code, self.homes.rings[load], self.line(load), self.held_blocks(load)
        if line and self.holding(load) == "shared":
            with self._distinct_blocks(load) as index, self.scalars.when(equal(index % line.size, line.member)):
                self.transfer(load, self._shared_place(load, line, index))
            code.do(movers.finish_reads(), dataflow.signal(self.address_on(line.leader, self.base + Control.loaded)))
            with self.scalars.when(equal(line.member, 0)):
                code.do(dataflow.wait_for_count(self.base + Control.loaded, line.size))
            return
        code.do(buffers.reserve_back(ring, blocks * self.pages(load)))
        start = code.let("resident", buffers.write_pointer(ring))
        with self._together(line, start, blocks * self._bytes(load)), self._distinct_blocks(load) as index:
            self.transfer(load, start + index * self._bytes(load))
        code.do(buffers.push_back(ring, blocks * self.pages(load)))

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
        if self.holding(position) == "resident":
            return
        ring, pages, line = self.homes.rings[position], self.pages(position), self.line(position)
        code.do(buffers.reserve_back(ring, pages))
        block = code.let("block", buffers.write_pointer(ring))
        with self._together(line, block, self._bytes(position)):
            if line and self.holding(position):
                index = code.let("held", self.held_index(position))
                holder = line.leader + index % line.size * line.stride
                far = self.address_on(holder, self._shared_place(position, line, index))
                code.do(dataflow.read(far, block, self._bytes(position)))
            else:
                self.transfer(position, block)
        code.do(buffers.push_back(ring, pages))

    @contextmanager
    def _together(self, line: Line | None, block: Int, nbytes: int) -> Iterator[None]:
        """Around the reads of a block. A line's leader alone makes them and, once the others have room, multicasts it.

        A core asks for one block at a time, so the trees of its row and of its column are never set up at once.
        """
        code, base, before = self.code, self.base, self.dram_bytes
        if not line:
            yield
            code.do(movers.finish_reads())
            return
        cell, others, cores = self._multicasts[line.way], line.size - 1, self.seating.cores
        waiting, arrived = base + Control.waiting[line.way], base + Control.arrived[line.way]
        corners = *cores.at(line.leader), *cores.at(line.leader + others * line.stride)
        code.do(cell.assign(cell.value + 1))
        with self.scalars.when(equal(line.member, 0)):
            yield
            code.do(
                movers.finish_reads(),
                dataflow.wait_for_count(waiting, cell.value * others),
                dataflow.multicast(block, addresses.group_address(*corners, block), nbytes, others),
                dataflow.multicast_count(
                    base + Control.sent, addresses.group_address(*corners, arrived), cell.value, others
                ),
            )
        with code.otherwise():
            code.do(dataflow.signal(self.address_on(line.leader, waiting)))
        code.do(dataflow.wait_for_count(arrived, cell.value))
        self.charge(multicast_cycles(self.machine, nbytes, line.size), 4)
        self.dram_bytes = before + (self.dram_bytes - before) / line.size


class Writer(_Mover):
    @property
    def work(self) -> Sequence[int]:
        return self.program.find("store")

    @contextmanager
    def around_slice(self, band: Int, column: Int) -> Iterator[None]:
        """A slice takes its slot in the ring once the one before it there has been read."""
        assert isinstance(self.seating, Blocked)
        blocks, neighbours, code = self.seating.blocks, self.neighbours, self.code
        stores = (store for slot in self.program.output_slots for store in self.homes.tensors[slot].stores)
        for ring in (store.pages for store in stores if isinstance(store.pages, SliceRing)):
            former = code.let("former", (self.input * blocks.row_slices + band) * blocks.t[1] + column - ring.slots)
            with self.scalars.when(former >= 0):
                input, bands = former // blocks.t[1] // blocks.row_slices, former // blocks.t[1] % blocks.row_slices + 1
                for peer in neighbours.borrowers:
                    self.wait_for(peer, peer.slices_for(blocks, input, bands))
        yield
        if neighbours.consumers:
            code.do(dataflow.finish_writes())
        own = self.base + self.control.progress(*self.seating.cores.at(self.worker))
        for cores in dict.fromkeys(peer.cores for peer in (*neighbours.consumers, *neighbours.lenders)):
            with self.counting("core", cores.size) as core:
                code.do(dataflow.signal(addresses.worker_address(*cores.at(core), own)))

    def statement(self, position: int) -> None:
        code, ring, pages = self.code, self.homes.rings[position], self.pages(position)
        code.do(buffers.wait_front(ring, pages))
        with self.scalars.when(self.is_inside):
            self.transfer(position, code.let("block", buffers.read_pointer(ring)))
        code.do(dataflow.flush(), buffers.pop_front(ring, pages))

"""The reader, compute and writer kernels of a group. Every member runs the same three, with its own arguments.

A shared block moves in a rendezvous. Each receiver reserves its pages and adds one to the leader's ready semaphore.
The leader reads the block, waits for all of them, multicasts it, and then multicasts the number of blocks so far
to every arrival semaphore, its own too. Both counts only rise, so nothing is ever reset.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.backends.tensix.device import buffers, dataflow, matrix, vector
from tilewright.backends.tensix.device.metalium import INTEGER
from tilewright.backends.tensix.device.noc import NOCS
from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.group.blocking import BUFFER_NUMBERS, CONTROL, STAGES, GroupBlocking
from tilewright.backends.tensix.group.team import INPUTS, Side
from tilewright.tile.routine import Routine, Writer
from tilewright.tile.values import Call, Instruction, Int, IntVariable, NamedConstant, equal, minimum

PREFIXES: dict[Side, str] = {"activation": "a", "weight": "b", "output": "out", "addend0": "c", "addend1": "d"}


class _Span(NamedTuple):
    first: Int
    size: Int


class _Block(NamedTuple):
    number: Int
    rows: _Span
    columns: _Span


class _Kernel:
    """The walk over blocks and sub-blocks that the three kernels must agree on."""

    def __init__(self, name: str, blocking: GroupBlocking) -> None:
        self.name, self.code, self.blocking = name, Writer(name, INTEGER), blocking
        self.block = NamedConstant("BLOCK_M", blocking.block_m), NamedConstant("BLOCK_N", blocking.block_n)
        self.subblock = NamedConstant("SUB_M", blocking.subblock[0]), NamedConstant("SUB_N", blocking.subblock[1])
        self.depth = NamedConstant("DEPTH", blocking.depth)
        self.m_blocks, self.n_blocks, self.steps = (self.code.parameter(f"{axis}_blocks") for axis in "mnk")
        self.whole_subblocks = [
            blocking.is_even(axis) and self.block[axis].value % self.subblock[axis].value == 0 for axis in (0, 1)
        ]

    def buffer(self, side: Side) -> NamedConstant:
        return NamedConstant(f"CB_{PREFIXES[side].upper()}", BUFFER_NUMBERS[side])

    def pages(self, side: Side) -> Int:
        if side in INPUTS:
            return self.block[INPUTS.index(side)] * self.depth
        return self.block[1] if self.blocking.is_row(side) else self.block[0] * self.block[1]

    @contextmanager
    def blocks(self) -> Iterator[_Block]:
        code = self.code
        with code.loop("m", self.m_blocks) as m, code.loop("n", self.n_blocks) as n:
            yield _Block(m * self.n_blocks + n, self._span(0, m), self._span(1, n))

    def _span(self, axis: int, index: Int) -> _Span:
        """A narrow member's last block may be short, or empty."""
        name, size = ("row", "column")[axis], self.block[axis]
        if self.blocking.is_even(axis):
            return _Span(index * size, size)
        total = self.code.parameter(f"{name}_count")
        return _Span(index * size, self.code.let(f"{name}s", minimum(total - minimum(total, index * size), size)))

    @contextmanager
    def subblocks(self, block: _Block) -> Iterator[tuple[_Span, _Span]]:
        code, (tall, wide) = self.code, self.subblock
        with code.loop("row", block.rows.size, step=tall) as row:
            rows = tall if self.whole_subblocks[0] else code.let("tall", minimum(block.rows.size - row, tall))
            with code.loop("column", block.columns.size, step=wide) as column:
                rest = block.columns.size - column
                columns = wide if self.whole_subblocks[1] else code.let("wide", minimum(rest, wide))
                yield _Span(row, rows), _Span(column, columns)


class _Mover(_Kernel):
    """The reader or the writer. Each moves the operands that travel on its NoC."""

    def routine(self) -> Routine:
        code, team, name = self.code, self.blocking.team, self.name
        inputs = [side for side in INPUTS if team.noc(side) == NOCS[name]]
        code.do(dataflow.guard_waits(self.word(f"{name} status"), self.word("stop flag"), code.parameter("spin_limit")))
        self.bases = {
            side: code.let(f"{PREFIXES[side]}_base", buffers.write_pointer(self.buffer(side)))
            for side in filter(team.shares, inputs)
        }
        with self.blocks() as block:
            if inputs:
                with code.loop("k", self.steps) as k:
                    self.fetch(inputs, block, k)
            for side in self.blocking.added:
                if team.noc(side) == NOCS[name]:
                    self.fetch_addend(side, block)
            if team.noc("output") == NOCS[name]:
                self.store(block)
        code.do(dataflow.finish_writes())
        return code.routine()

    def word(self, name: str) -> Int:
        return self.code.parameter("control") + NamedConstant(name.upper().replace(" ", "_"), CONTROL[name])

    def argument(self, side: Side, name: str) -> IntVariable:
        return self.code.parameter(f"{PREFIXES[side]}_{name}")

    def tile_bytes(self, side: Side) -> NamedConstant:
        return NamedConstant(f"{PREFIXES[side].upper()}_TILE_BYTES", self.blocking.format(side).tile_bytes)

    def address(self, side: Side, row: Int, column: Int) -> Call:
        """Of a tile, by its place in the member's part of the operand."""
        operand, base = self.blocking.operand(side), self.argument(side, "address")
        pitch = NamedConstant(f"{PREFIXES[side].upper()}_PAGE_BYTES", operand.page_bytes)
        if side == "activation" and operand.place == "l1":
            held = NamedConstant("SHARD_DEPTH", self.blocking.shard_depth)
            column = self.code.let("depth", column)
            owner = self.code.parameter("a_owners_x")[column // held]
            return dataflow.noc_address(owner, self.argument(side, "y"), base + (row * held + column % held) * pitch)
        steps = row * self.argument(side, "row_step") + column * self.argument(side, "column_step")
        page = self.code.let("page", self.argument(side, "first_page") + steps)
        if operand.place == "interleaved":
            return dataflow.interleaved_page(base, page, pitch)
        return dataflow.noc_address(self.argument(side, "x"), self.argument(side, "y"), base + page * pitch)

    def fetch(self, sides: list[Side], block: _Block, k: Int) -> None:
        """One step's blocks, of which at most one is shared."""
        code, depth = self.code, _Span(k * self.depth, self.depth)
        spans = {"activation": (block.rows, depth), "weight": (depth, block.columns)}
        slots = {}
        for side in sides:
            code.do(buffers.reserve_back(self.buffer(side), self.pages(side)))
            slots[side] = code.let(f"{PREFIXES[side]}_slot", buffers.write_pointer(self.buffer(side)))
            if side not in self.bases:
                self.read(side, slots[side], *spans[side])
                continue
            with code.when(self.argument(side, "leads")):
                self.read(side, slots[side], *spans[side])
            with code.otherwise():
                leader = self.argument(side, "leader_x"), self.argument(side, "leader_y")
                code.do(dataflow.signal(dataflow.noc_address(*leader, self.word(f"{side} ready"))))
        code.do(dataflow.read_barrier())
        for side in sides if self.blocking.k_tail else ():
            is_last = equal(k + 1, self.steps)
            with code.when(self.argument(side, "leads") & is_last if side in self.bases else is_last):
                self.clear_tail(side, slots[side], *spans[side])
        for side in self.bases:
            step, (rows, columns) = code.let("step", block.number * self.steps + k), spans[side]
            with code.when(self.argument(side, "leads")):
                self.lead(side, slots[side], rows.size * columns.size, step)
            code.do(dataflow.wait_for_count(self.word(f"{side} arrival"), step + 1))
        code.do(*(buffers.push_back(self.buffer(side), self.pages(side)) for side in sides))

    def fetch_addend(self, side: Side, block: _Block) -> None:
        code, buffer = self.code, self.buffer(side)
        code.do(buffers.reserve_back(buffer, self.pages(side)))
        slot = code.let(f"{PREFIXES[side]}_slot", buffers.write_pointer(buffer))
        self.read(side, slot, _Span(0, 1) if self.blocking.is_row(side) else block.rows, block.columns)
        if self.blocking.is_row(side):
            self.repeat_rows(side, slot, block.columns.size)
        code.do(dataflow.read_barrier(), buffers.push_back(buffer, self.pages(side)))

    def repeat_rows(self, side: Side, slot: Int, tiles: Int) -> None:
        """Not left to `unary_bcast`, which on Wolfpine misplaces bf16 rows among fp32 sums."""
        code = self.code
        code.comment("Each tile's first row is doubled until it fills the two upper faces, and then the lower ones.")
        for starts, nbytes in self.blocking.format(side).row_doublings:
            code.do(dataflow.read_barrier())
            with code.loop("j", tiles) as j:
                tile = code.let("tile", slot + j * self.tile_bytes(side))
                for start in starts:
                    code.do(dataflow.read(dataflow.own_address(tile + start), tile + (start + nbytes), nbytes))

    def read(self, side: Side, slot: Int, rows: _Span, columns: _Span) -> None:
        code, nbytes = self.code, self.tile_bytes(side)
        with code.loop("i", rows.size) as i, code.loop("j", columns.size) as j:
            source = self.address(side, rows.first + i, columns.first + j)
            code.do(dataflow.read(source, slot + (i * columns.size + j) * nbytes, nbytes))

    def clear_tail(self, side: Side, slot: Int, rows: _Span, columns: _Span) -> None:
        """The activation's last column of tiles, or the weights' last row."""
        format, tail, last = self.blocking.format(side), NamedConstant("K_TAIL", self.blocking.k_tail), self.depth - 1
        with self.code.loop("i", rows.size if side == "activation" else columns.size) as i:
            tile = i * self.depth + last if side == "activation" else last * columns.size + i
            kept = (TILE, tail) if side == "activation" else (tail, TILE)
            address = slot + tile * self.tile_bytes(side)
            self.code.do(dataflow.clear_padding(address, *kept, format.exponent_bytes, format.value_bits))

    def lead(self, side: Side, slot: Int, tiles: Int, step: Int) -> None:
        code, nbytes, count = self.code, self.tile_bytes(side), self.argument(side, "destinations")
        corners = [self.argument(side, f"{corner}_{axis}") for corner in ("start", "end") for axis in "xy"]
        arrival = dataflow.multicast_address(*corners, self.word(f"{side} arrival"))
        code.comment("The receivers' pages are at this address too, as long as it follows from the step.")
        code.do(
            dataflow.check_pointer(slot, self.bases[side] + step % STAGES * self.pages(side) * nbytes),
            dataflow.wait_for_count(self.word(f"{side} ready"), (step + 1) * self.argument(side, "receivers")),
            dataflow.multicast(slot, dataflow.multicast_address(*corners, slot), tiles * nbytes, count),
            dataflow.flush(),  # Blackhole could otherwise let the count overtake the data
            dataflow.multicast_count(self.word(f"{side} valid"), arrival, step + 1, count),
        )

    def store(self, block: _Block) -> None:
        code, buffer = self.code, self.buffer("output")
        with (
            self.subblocks(block) as (rows, columns),
            code.loop("i", rows.size) as i,
            code.loop("j", columns.size) as j,
        ):
            target = self.address("output", block.rows.first + rows.first + i, block.columns.first + columns.first + j)
            code.do(
                buffers.wait_front(buffer, 1),
                dataflow.write(buffers.read_pointer(buffer), target, self.tile_bytes("output")),
                dataflow.flush(),
                buffers.pop_front(buffer, 1),
            )


class _Compute(_Kernel):
    """All steps but the last leave partial sums in L1. The last starts from them, and hands its results to the writer.

    Sums that every step reloads pass through their buffer as a queue of sub-blocks. Those that the packer adds to
    must stay where they are, so then the buffer is taken and given back whole.
    """

    def __init__(self, blocking: GroupBlocking) -> None:
        super().__init__("compute", blocking)
        self.inputs, self.out = [self.buffer(side) for side in INPUTS], self.buffer("output")
        self.partials = NamedConstant("CB_PARTIALS", BUFFER_NUMBERS["partial sums"])
        self.spills = blocking.depth < blocking.kt
        self.in_place = self.spills and blocking.arithmetic.packer_adds
        whole = NamedConstant("PARTIAL_PAGES", blocking.buffers[-1].pages)
        self.held = self.partials, whole if self.in_place else self.subblock[0] * self.subblock[1]

    def routine(self) -> Routine:
        code = self.code
        code.do(matrix.start_up(*self.inputs, self.out))
        with self.blocks() as block:
            if self.in_place:
                code.do(buffers.reserve_back(*self.held))
            if self.spills:
                code.comment("All steps but the last leave their sums in L1.")
                code.do(matrix.pack_into(self.partials))
                with code.loop("k", self.steps - 1) as k, self.step(), self.subblocks(block) as (rows, columns):
                    self.multiply(block, rows, columns, resumes=False if self.in_place else k > 0)
                    self.spill(rows, columns, k)
                code.do(matrix.pack_into(self.out))
            if self.in_place:
                code.do(buffers.push_back(*self.held), buffers.wait_front(*self.held))
            with self.step(*self.blocking.added), self.subblocks(block) as (rows, columns):
                self.multiply(block, rows, columns, resumes=self.spills)
                self.finish(block, rows, columns)
            if self.in_place:
                code.do(buffers.pop_front(*self.held))
        return code.routine()

    @contextmanager
    def step(self, *addends: Side) -> Iterator[None]:
        blocks = [(self.buffer(side), self.pages(side)) for side in (*INPUTS, *addends)]
        self.code.do(*(buffers.wait_front(*each) for each in blocks))
        yield
        self.code.do(*(buffers.pop_front(*each) for each in blocks))

    def sums(self, rows: _Span, columns: _Span) -> tuple[Int, Int, Int]:
        """The buffer, first tile and number of tiles of a sub-block's partial sums."""
        first = rows.first * self.block[1] + columns.first * rows.size if self.in_place else 0
        return self.partials, first, rows.size * columns.size

    def multiply(self, block: _Block, rows: _Span, columns: _Span, resumes: Int) -> None:
        code, shape = self.code, (rows.size, columns.size, self.depth)
        code.do(matrix.acquire())
        if resumes is not False:
            with code.when(resumes):
                reload = matrix.reload(*self.sums(rows, columns), self.buffer("weight"))
                code.do(*self.queued(buffers.wait_front, reload, buffers.pop_front))
        code.do(
            matrix.prepare_multiply(*self.inputs, *shape),
            matrix.multiply(*self.inputs, rows.first, columns.first, *shape, block.columns.size),
        )

    def spill(self, rows: _Span, columns: _Span, k: Int) -> None:
        spill = matrix.spill(*self.sums(rows, columns), k > 0 if self.in_place else False)
        packing = self.queued(buffers.reserve_back, spill, buffers.push_back)
        self.code.do(matrix.hand_to_packer(), *packing, matrix.release())

    def queued(self, take: Instruction, use: Call, give: Instruction) -> list[Call]:
        return [use] if self.in_place else [take(*self.held), use, give(*self.held)]

    def finish(self, block: _Block, rows: _Span, columns: _Span) -> None:
        code, out, tiles = self.code, self.out, rows.size * columns.size
        if self.blocking.is_scaled:
            code.do(vector.scale(tiles, code.parameter("alpha")))
        for side in self.blocking.added:
            pitch = 0 if self.blocking.is_row(side) else block.columns.size
            first = rows.first * pitch + columns.first
            code.do(vector.add_block(self.buffer(side), first, pitch, rows.size, columns.size, self.buffer("weight")))
        if self.blocking.function:
            code.do(vector.FUNCTIONS[self.blocking.function](tiles))
        code.do(matrix.hand_to_packer())
        with code.loop("tile", tiles) as tile:
            code.do(buffers.reserve_back(out, 1), matrix.pack_tile(tile, out), buffers.push_back(out, 1))
        code.do(matrix.release())


def routines(blocking: GroupBlocking) -> dict[str, Routine]:
    return {
        "reader": _Mover("reader", blocking).routine(),
        "compute": _Compute(blocking).routine(),
        "writer": _Mover("writer", blocking).routine(),
    }

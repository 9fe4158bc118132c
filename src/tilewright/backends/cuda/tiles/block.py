"""One block of a tile program's kernel: its threads, registers and shared memory, and its scheduled program."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from math import lcm

from tilewright.backends.cuda.hopper.tiles import SWIZZLE_ALIGNMENT, WARP_ROWS, WIDEST_ROW_BYTES
from tilewright.backends.cuda.launch import REGISTERS_PER_LANE, shared_bytes_each
from tilewright.backends.cuda.tiles import transfers
from tilewright.backends.cuda.tiles.choices import GpuTileChoices
from tilewright.backends.cuda.tiles.threads import ATOM_ROWS, WARP, WARPGROUP, accumulator_sides, coalesced_sides
from tilewright.dtypes import FLOATS, DType
from tilewright.hardware.machine import Gpu
from tilewright.ops.tensor import MAX_ALIGNMENT, round_up
from tilewright.planning.schedule import require
from tilewright.sizes import maximum
from tilewright.tile.passes.edges import TileExtents, divided_loops, ends_with_tensor
from tilewright.tile.passes.ranges import IntegerRange, integer_ranges
from tilewright.tile.passes.work import elements
from tilewright.tile.pipeline.form import FilledRing, SharedOperand
from tilewright.tile.pipeline.order import tile_order
from tilewright.tile.pipeline.placement import Workers
from tilewright.tile.pipeline.synchronise import scheduled
from tilewright.tile.program import SCALAR, UNIT, Axes, TileProgram

SLOT_PITCH = WARP_ROWS * WIDEST_ROW_BYTES
_BARRIER_BYTES = 1024
_WIDEST_PRODUCT = 256
_MOST_VALUES = 512  # of one tile, in a thread
_LONGEST_RUN = 8
_BESIDE_WGMMA = 32  # registers
_TMA_REGISTERS, _GATHERING_REGISTERS, _COPYING_REGISTERS = 24, 40, 56  # that a producer keeps

_ranges = lru_cache(64)(integer_ranges)


def dot_axes(program: TileProgram, dot: int) -> tuple[int, int, int]:
    """m, n and k."""
    return *program[dot].axes, program[program[dot].args[0]].axes[1]


def longest_run(program: TileProgram) -> int:
    """Without products, the adjacent elements that a thread holds: 16 bytes of the narrowest wide tensor."""
    accesses = (program[position] for position in program.find("load", "store"))
    sizes = [program.tensors[access.number].dtype.itemsize for access in accesses if access.axes[1] != UNIT]
    return min(MAX_ALIGNMENT // min(sizes, default=MAX_ALIGNMENT), _LONGEST_RUN)


def _padded_extents(program: TileProgram, consumers: int) -> TileExtents:
    """Tensor cores take whole atoms. Beyond one line of shared memory, a multiple of 32 keeps TMA's boxes wide."""
    multiples = {axis: 1 for node in program.nodes for axis in node.axes if axis != UNIT}
    for dot in program.find("dot"):
        m, *others = dot_axes(program, dot)
        multiples[m] = lcm(multiples[m], ATOM_ROWS * consumers)
        for axis in others:
            multiples[axis] = lcm(multiples[axis], 32 if axis < -64 else 16)
    return TileExtents(
        {
            -axis if axis < 0 else program[axis].text: round_up(elements(program, axis), multiple)
            for axis, multiple in multiples.items()
        },
        divided_loops(program, _ranges(program)),
    )


class TileBlock:
    """Illegal choices raise PlanError."""

    def __init__(self, program: TileProgram, machine: Gpu, choices: GpuTileChoices) -> None:
        self.machine, self.choices, self.has_products = machine, choices, bool(program.find("dot"))
        self.is_hopper, self.consumer_threads = choices.kernel == "wgmma", WARPGROUP * choices.consumers
        self._check_choices()
        if self.has_products:
            self.sides = accumulator_sides(choices.consumers)
        else:
            self.sides = coalesced_sides(self.consumer_threads, choices.across, longest_run(program))
        self.extents = _padded_extents(program, choices.consumers)
        self._check_tiles(program)
        self.room = shared_bytes_each(machine, choices.blocks_per_sm) - _BARRIER_BYTES
        has_slots = any(self._bulk_stores(program))
        self._slot_bytes = self.consumer_threads // WARP * SLOT_PITCH * has_slots
        paired = self._paired_axis(program) if choices.pair else None
        workers = Workers(
            choices.consumers,
            SWIZZLE_ALIGNMENT,
            transfers.shared_tile,
            (len(self.sides[0].warp_starts), len(self.sides[1].warp_starts)),
            self.room - self._slot_bytes,
            choices.stages,
            choices.rotate,
            choices.turns,
            paired,
            self._may_multicast,
            self._may_prefetch,
        )
        self.workers = machine.resident_clusters[1] if choices.pair else machine.sms
        self.workers *= choices.blocks_per_sm
        order = tile_order(program, self.workers, machine.l2_bytes, paired)
        require(order.tiles < 2**30, f"{order.tiles:,} tiles are over the limit of 2^30; make them larger")
        self.plan = scheduled(program, self.extents, workers, order)
        self.program, self.ranges = self.plan.program, _ranges(self.plan.program)
        self.workers = -maximum(-self.workers, -order.tiles) if self.has_products else order.tiles
        self._check_registers()
        self.slots = 2 if self.plan.shared_bytes + 2 * self._slot_bytes <= self.room else 1
        needed = self.barriers_offset
        require(
            needed <= self.room,
            f"the tiles take {needed:,} bytes of shared memory, of {self.room:,}; cut long axes with tl.tiles",
        )
        stages = sum(each.ring.stages for each in self.plan.rings)
        require(16 * stages <= _BARRIER_BYTES, f"{stages} stages are over the limit of {_BARRIER_BYTES // 16}")

    def _check_choices(self) -> None:
        c, capability = self.choices, self.machine.capability
        require(capability == 90 or not self.is_hopper, f"wgmma needs compute capability 9.0, not {capability / 10}")
        require(self.is_hopper or not c.pair, "pair needs kernel=wgmma")
        require(c.rotate or not c.turns, "turns needs rotate=true")
        most = 3 if self.has_products else 8
        require(c.consumers <= most, f"consumers={c.consumers} is over the limit of {most}")
        require(
            c.blocks_per_sm * (c.consumers + 1) <= 4 or c.blocks_per_sm == 1, "two blocks to an SM need consumers=1"
        )
        is_even = c.across & c.across - 1 == 0 and self.consumer_threads % c.across == 0
        require(is_even, f"across={c.across} must be a power of two that divides the {self.consumer_threads} threads")

    def _check_tiles(self, program: TileProgram) -> None:
        for node in program.nodes:
            rows, columns = (self.extents.of(program, axis) for axis in node.axes)
            held = self.sides[0].values(rows) * self.sides[1].values(columns)
            where, fix = f"the {rows} × {columns} tile at line {node.line}", "cut its long axes with tl.tiles"
            require(held <= _MOST_VALUES or (node.op == "load" and self.has_products), f"{where} is too large; {fix}")
            require(node.op != "dot" or columns <= _WIDEST_PRODUCT, f"{where} is over {_WIDEST_PRODUCT} wide; {fix}")

    def _check_registers(self) -> None:
        """The assembler wants each wgmma to fit in the registers that a thread has at its launch."""
        for dot in filter(self.uses_wgmma, self.program.find("dot")):
            needed, even = self.plan.extent(self.program[dot].axes[1]) // 2 + _BESIDE_WGMMA, self._launch_registers
            require(needed <= even, f"a wgmma needs {needed} registers, but each of {self.threads} threads has {even}")

    @staticmethod
    def _paired_axis(program: TileProgram) -> int:
        rows = {program[dot].axes[0] for dot in program.find("dot")}
        found = [number for number, axis in enumerate(program.find("parallel")) if axis in rows]
        require(found, "pair needs a parallel axis along the rows of a product")
        return found[0]

    def tma_load(self, program: TileProgram, load: int, operand: SharedOperand) -> transfers.TmaView | None:
        if not self.is_hopper or program.tensors[program[load].number].dtype != operand.tile.dtype:
            return None
        view = transfers.tma_view(program, _ranges(program), program[load], operand.dense_side)
        return None if view and view.is_paged and operand.tile.shape[0] % transfers.PAGE_ROWS else view

    @cached_property
    def fetching_warps(self) -> int:
        """Of the producer, each with one thread that uses TMA. Pages take more requests than one could keep up with."""
        fills = (fill for ring in self.plan.rings for fill in ring.loads)
        views = (self.tma_load(self.program, fill.load, fill.operand) for fill in fills)
        return WARPGROUP // 32 if any(view and view.is_paged for view in views) and not self.has_copies else 1

    def _may_multicast(self, program: TileProgram, load: int, operand: SharedOperand) -> bool:
        view = self.tma_load(program, load, operand)
        return view is not None and not view.is_paged and operand.tile.shape[0] % 16 == 0

    def _may_prefetch(self, program: TileProgram, load: int, operand: SharedOperand) -> bool:
        """A tile that TMA can swizzle, or a row that is one box."""
        columns, is_packed = operand.tile.shape[1], bool(program[load].text)
        is_row = program[load].axes[0] == UNIT and columns <= transfers.LONGEST_BOX and operand.tile.nbytes % 16 == 0
        is_slice = all(program[index].axes == SCALAR for index in program[load].args)
        is_wanted = self.choices.prefetch and self.has_products and is_slice and not is_packed
        return is_wanted and bool(is_row or operand.tile.swizzle) and self.tma_load(program, load, operand) is not None

    def _bulk_stores(self, program: TileProgram) -> Iterator[tuple[int, transfers.TmaView]]:
        """TMA swizzles 32 bytes or more, clips only to the tensor and to 16 bytes, and takes no negative coordinate."""
        ranges: list[IntegerRange] = _ranges(program)
        for position in program.find("store") if self.is_hopper and self.has_products else ():
            store = program[position]
            if (
                store.dtype in (*FLOATS, DType.i8)
                and (view := transfers.tma_view(program, ranges, store, 1))
                and not view.is_paged
                and UNIT not in store.axes
            ):
                rows, columns = (self.extents.of(program, axis) for axis in store.axes)
                is_whole = rows % self.sides[0].period == columns % max(16, 32 // store.dtype.itemsize) == 0
                is_clipped = all(ends_with_tensor(program, self.extents, store, side) for side in (0, 1))
                ends_aligned = view.tensor.shape[0] * store.dtype.itemsize % MAX_ALIGNMENT == 0
                if is_whole and is_clipped and ends_aligned and all(ranges[at].low >= 0 for at in store.indices):
                    yield position, view

    @cached_property
    def bulk_stores(self) -> dict[int, transfers.TmaView]:
        return dict(self._bulk_stores(self.program))

    def is_copied(self, ring: FilledRing) -> bool:
        """Whether any of its tiles needs all of the producer's threads."""
        return any(self.tma_load(self.program, load, operand) is None for load, operand, _ in ring.loads)

    @cached_property
    def has_copies(self) -> bool:
        return any(map(self.is_copied, self.plan.rings))

    def values(self, axes: Axes) -> tuple[int, int]:
        """How many of a tile's rows and columns each thread holds."""
        sides = zip(self.sides, axes, strict=True)
        rows, columns = (1 if axis == UNIT else side.values(self.plan.extent(axis)) for side, axis in sides)
        return rows, columns

    def uses_wgmma(self, dot: int) -> bool:
        return self.is_hopper and self.program[dot].text != DType.f32

    @property
    def threads(self) -> int:
        return self.consumer_threads + WARPGROUP * bool(self.plan.rings)

    @property
    def _launch_registers(self) -> int:
        return REGISTERS_PER_LANE // (self.threads // WARPGROUP * self.choices.blocks_per_sm) // 8 * 8

    @cached_property
    def registers(self) -> tuple[int, int]:
        """Of a producer's thread and a consumer's. Where they differ, the one hands some to the other."""
        groups, consumers, even = self.threads // WARPGROUP, self.choices.consumers, self._launch_registers
        if even > 248 or not (self.is_hopper and self.plan.rings):
            return min(even, 255), min(even, 255)
        has_gathers = any(
            self.program[at].op == "load" and self.program[at].dtype not in FLOATS
            for at in self.plan.produced & self.plan.inlined
        )
        kept = _COPYING_REGISTERS if self.has_copies else _GATHERING_REGISTERS if has_gathers else _TMA_REGISTERS
        claimed = min((even * groups - kept) // consumers // 8 * 8, 240)
        return even * groups - claimed * consumers, claimed

    @property
    def barriers_offset(self) -> int:
        return self.plan.shared_bytes + self.slots * self._slot_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + _BARRIER_BYTES * bool(self.plan.rings)

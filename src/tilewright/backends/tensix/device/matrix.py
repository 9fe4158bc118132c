"""The instructions of a compute kernel, which unpacks tiles from L1, multiplies them into DEST and packs them back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.backends.tensix.device.chip import CircularBuffer, Processor, TensixCore
from tilewright.backends.tensix.formats import (
    BF16,
    FIDELITIES,
    FP32,
    TILE,
    TILE_VALUES,
    Floats,
    Format,
    tilize,
    untilize,
)
from tilewright.dtypes import DType
from tilewright.errors import SimulationError
from tilewright.hardware.tensix import MatrixUnit
from tilewright.tile.engine import Actor
from tilewright.tile.routine import Routine
from tilewright.tile.values import instruction

# The mantissa bits in an operand's high part, and in its high and low parts together.
LEFT_BITS, RIGHT_BITS = (6, 10), (4, 9)


@dataclass(frozen=True)
class Arithmetic:
    """How a compute kernel is built: its fidelity's phases, and the format of the sums in DEST.

    Between steps along k the sums wait in L1. Each step reloads them, unless the packer adds to them there.
    """

    unit: MatrixUnit
    phases: int
    sums: Format
    packer_adds: bool = False

    @property
    def fidelity(self) -> str:
        return FIDELITIES[self.phases - 1]

    @property
    def dest_tiles(self) -> int:
        return self.unit.dest_tiles // (2 if self.sums is FP32 else 1)

    def multiply_cycles(self, left: Format, right: Format, rows: int, columns: int, depth: int) -> float:
        """One operand's tile is held while the other's stream past it, so unpacking can be the limit."""
        held, streamed = (left, right) if columns >= rows else (right, left)
        unpacked = min(rows, columns) * held.tile_bytes + rows * columns * streamed.tile_bytes
        math = rows * columns * self.phases * self.unit.phase_cycles
        return depth * max(math, unpacked / self.unit.unpack_bytes_per_cycle) + self.unit.subblock_cycles

    def unpack_cycles(self, source: Format, tiles: int) -> float:
        return tiles * source.tile_bytes / self.unit.unpack_bytes_per_cycle

    def add_cycles(self, source: Format, tiles: int) -> float:
        return self.unpack_cycles(source, tiles) + tiles * self.unit.function_cycles

    def pack_cycles(self, target: Format, tiles: int) -> float:
        return tiles * target.tile_bytes / self.unit.pack_bytes_per_cycle

    def product(self, left: Floats, right: Floats) -> Floats:
        """Each phase adds one product of high and low parts."""
        (left_high, left_all), (right_high, right_all) = (
            [_truncated(values, bits) for bits in kept] for values, kept in ((left, LEFT_BITS), (right, RIGHT_BITS))
        )
        sums: Floats = (left_all if self.phases == 4 else left_high) @ (right_all if self.phases > 1 else right_high)
        if self.phases == 3:
            sums += (left_all - left_high) @ right_high
        return sums

    def rounded(self, sums: Floats) -> Floats:
        return sums.astype(DType.bf16.numpy).astype(np.float32) if self.sums is BF16 else sums


def _truncated(values: Floats, mantissa_bits: int) -> Floats:
    return (values.view(np.int32) & -(1 << 23 - mantissa_bits)).view(np.float32)


class Compute(Processor):
    """Its own clock is that of unpacking and math. The packer has another, and they swap the halves of DEST."""

    def __init__(self, core: TensixCore, arithmetic: Arithmetic) -> None:
        super().__init__(core, "compute")
        self.arithmetic, self.producer = arithmetic, Actor(self.engine, core.name, "packer")
        self.dest = np.zeros((arithmetic.dest_tiles, TILE_VALUES), np.float32)
        self.released_at, self.math_cycles = (0.0, 0.0), 0.0
        self.shape: tuple[int, ...] = ()
        self.packing: int | None = None

    def start(self, routine: Routine, arguments: Mapping[str, Any]) -> None:
        super().start(routine, arguments)
        self.engine.start(self.producer, self.producer.catch_up())

    @property
    def busy(self) -> Mapping[str, float]:
        return {"matrix unit": self.math_cycles}

    def work(self, cycles: float, activity: str) -> None:
        self.math_cycles += cycles
        self.spend(cycles, activity)

    def unpack(self, ring: CircularBuffer, address: int, count: int) -> Floats:
        return ring.format.decode(self.core.l1.read(address, count * ring.page_bytes).reshape(count, -1))

    def pack(self, buffer: int, first: int, tiles: slice, accumulate: bool = False) -> None:
        ring, count, packer = self.core.buffers[buffer], tiles.stop - tiles.start, self.producer
        if self.packing != buffer:
            raise SimulationError(f"the packer is not set up for the format of {ring.buffer}")
        address = ring.back + first * ring.page_bytes
        packer.spend(self.arithmetic.pack_cycles(ring.format, count), "pack")
        ring.fill(address, count * ring.page_bytes, packer.now, packer.now)
        if self.chip.with_data:
            values = self.dest[tiles] + self.unpack(ring, address, count) if accumulate else self.dest[tiles]
            self.core.l1.write(address, ring.format.encode(values, by_packer=True))


@instruction("compute_kernel_hw_startup<SrcOrder::Reverse>({0}, {1}, {2})")
def start_up(compute: Compute, left: int, right: int, target: int) -> None:
    compute.packing = target


@instruction("pack_reconfig_data_format({0});\npack_reconfig_l1_acc(0)")
def pack_into(compute: Compute, buffer: int) -> None:
    compute.packing = buffer


@instruction("matmul_block_init({0}, {1}, false, {3}, {2}, {4})")
def prepare_multiply(compute: Compute, left: int, right: int, rows: int, columns: int, depth: int) -> None:
    if not 0 < rows * columns <= len(compute.dest):
        raise SimulationError(f"a sub-block of {rows} × {columns} tiles does not fit the {len(compute.dest)} of DEST")
    compute.shape = left, right, rows, columns, depth


@instruction("tile_regs_acquire()")
def acquire(compute: Compute) -> None:
    compute.idle_until(compute.released_at[0], "wait for the packer")
    if compute.chip.with_data:
        compute.dest[:] = 0


@instruction("tile_regs_commit();\ntile_regs_wait()")
def hand_to_packer(compute: Compute) -> None:
    compute.producer.now = max(compute.producer.now, compute.now)


@instruction("tile_regs_release()")
def release(compute: Compute) -> None:
    compute.released_at = compute.released_at[1], compute.producer.now


@instruction(
    "multiply({0}, {1}, {2}, {3}, {4}, {5}, {6}, {7})",
    """
    // DEST += a sub-block's product. The left block's rows hold `depth` tiles, and the right block's `pitch`.
    inline void multiply(uint32_t left, uint32_t right, uint32_t row, uint32_t column,
                         uint32_t rows, uint32_t columns, uint32_t depth, uint32_t pitch) {
        for (uint32_t k = 0; k < depth; ++k) {
            matmul_block(left, right, row * depth + k, k * pitch + column, 0, false, columns, rows, depth);
        }
    }
    """,
)
def multiply(
    compute: Compute, left: int, right: int, row: int, column: int, rows: int, columns: int, depth: int, pitch: int
) -> None:
    if compute.shape != (left, right, rows, columns, depth):
        raise SimulationError(f"the matrix unit is not set up for sub-blocks of {rows} × {columns} × {depth} tiles")
    a, b, arithmetic = compute.core.buffers[left], compute.core.buffers[right], compute.arithmetic
    a_address, b_address = a.tiles(row * depth, rows * depth), b.tiles(column, (depth - 1) * pitch + columns)
    compute.work(arithmetic.multiply_cycles(a.format, b.format, rows, columns, depth), "multiply")
    if not compute.chip.with_data:
        return
    lefts = untilize(compute.unpack(a, a_address, rows * depth).reshape(rows, depth, -1))
    strips = [compute.core.l1.read(b_address + k * pitch * b.page_bytes, columns * b.page_bytes) for k in range(depth)]
    rights = untilize(b.format.decode(np.stack(strips).reshape(depth, columns, -1)))
    sums = untilize(compute.dest[: rows * columns].reshape(rows, columns, -1))
    run = TILE * (depth if arithmetic.sums is FP32 else 1)  # narrow sums are rounded after every tile
    for k in range(0, depth * TILE, run):
        sums = arithmetic.rounded(sums + arithmetic.product(lefts[:, k : k + run], rights[k : k + run]))
    compute.dest[: rows * columns] = tilize(sums).reshape(rows * columns, -1)


@instruction(
    "spill({0}, {1}, {2}, {3})",
    """
    // The packer writes DEST to L1, or adds it to what is there.
    inline void spill(uint32_t buffer, uint32_t first, uint32_t tiles, bool add) {
        pack_reconfig_l1_acc(add);
        for (uint32_t tile = 0; tile < tiles; ++tile) pack_tile<true>(tile, buffer, first + tile);
    }
    """,
)
def spill(compute: Compute, buffer: int, first: int, tiles: int, add: bool) -> None:
    compute.pack(buffer, first, slice(0, tiles), add)


@instruction(
    "reload({0}, {1}, {2}, {3})",
    """
    // Brings spilled sums back into DEST. It borrows the unpacker of the right operand.
    inline void reload(uint32_t buffer, uint32_t first, uint32_t tiles, uint32_t right) {
        reconfig_data_format_srca(right, buffer);
        copy_init(buffer);
        for (uint32_t tile = 0; tile < tiles; ++tile) copy_tile(buffer, first + tile, tile);
        reconfig_data_format_srca(buffer, right);
    }
    """,
)
def reload(compute: Compute, buffer: int, first: int, tiles: int, right: int) -> None:
    ring, compute.shape = compute.core.buffers[buffer], ()
    address = ring.tiles(first, tiles)
    compute.work(compute.arithmetic.unpack_cycles(ring.format, tiles), "reload")
    if compute.chip.with_data:
        compute.dest[:tiles] = compute.unpack(ring, address, tiles)


@instruction("pack_tile({0}, {1})")
def pack_tile(compute: Compute, tile: int, buffer: int) -> None:
    compute.pack(buffer, 0, slice(tile, tile + 1))

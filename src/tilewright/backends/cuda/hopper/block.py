"""One thread block of the wgmma kernel: its warps, registers and shared memory."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from tilewright.backends.cuda.choices import WgmmaChoices
from tilewright.backends.cuda.hopper.patches import Patches
from tilewright.backends.cuda.hopper.tiles import (
    SWIZZLE_ALIGNMENT,
    WIDEST_ROW_BYTES,
    OperandTile,
    column_slot,
    depths,
    inbox,
    operand_tile,
    output_slot,
)
from tilewright.backends.cuda.hopper.variant import PLAIN, Variant, code_tile
from tilewright.backends.cuda.launch import REGISTERS_PER_LANE
from tilewright.dtypes import BYTES, DType
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.schedule import require
from tilewright.tile.parts import Group, Ring, Tile

ATOM_ROWS = 64
MAX_STAGES = 32
_OTHER_REGISTERS = 40  # what a consumer needs beside its accumulators


def _register_cap(warps: int) -> int:
    return min(255, REGISTERS_PER_LANE // ceil_div(warps, 4) // 8 * 8)


class Warps(NamedTuple):
    """`registers` are the producer's and a consumer's after they trade, or zeros if they need not."""

    consumers: int
    atoms: int
    accumulators: int
    registers: tuple[int, int]
    producers: int = 1  # warps
    spare: int = 0  # registers, for promotion

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if any(self.registers) else 32 * self.producers)  # warpgroups trade whole

    @property
    def fit_twice(self) -> bool:
        return self.accumulators + self.spare + _OTHER_REGISTERS <= _register_cap(2 * self.threads // 32)


@cache
def warps(block_m: int, block_n: int, pingpong: bool, variant: Variant = PLAIN) -> Warps:
    require(block_m in (64, 128, 192, 256), f"block_m={block_m} must be 64, 128, 192 or 256")
    require(block_n % 8 == 0 and block_n <= 256, f"block_n={block_n} must be a multiple of 8, up to 256")
    all_atoms = block_m // ATOM_ROWS
    consumers = 2 if pingpong or all_atoms == 4 else all_atoms
    atoms = all_atoms if pingpong else all_atoms // consumers
    accumulators, cap = variant.products * atoms * block_n // 2, _register_cap(4 * consumers + 1)
    width, spare = variant.instruction_width(block_n), variant.spare_registers(block_n)
    producers = 2 if variant.is_scaled else 1
    require(width <= 256, f"block_n={block_n} is over the 128 that leave room for a gate")
    # The assembler holds each single instruction to the registers that a thread starts with.
    require(width // 2 + 32 <= cap, f"block_n={block_n} is over the {2 * cap - 64} that {consumers} consumers allow")
    margin = 16 if consumers > 1 else 0  # a lone consumer starts with all that a thread can have
    if accumulators + spare + _OTHER_REGISTERS + margin <= cap:
        return Warps(consumers, atoms, accumulators, (0, 0), producers, spare)
    producer = 40 if consumers == 2 else 32
    consumer = (cap * (consumers + 1) - producer) // consumers // 8 * 8
    room = min(consumer, 255) - _OTHER_REGISTERS - spare
    require(
        accumulators <= room,
        f"a {block_m}×{block_n} tile needs {accumulators} registers a thread for its accumulators, of {room}",
    )
    return Warps(consumers, atoms, accumulators, (producer, consumer), producers, spare)


@dataclass(frozen=True)
class ThreadBlock:
    """Shared memory holds the output's staging, any resident weights, the ring, the barriers and any routing."""

    warps: Warps
    group: Group
    a: OperandTile
    b: OperandTile
    ring: Ring
    slot: Tile
    staging: Ring | Tile
    weights: Tile | None
    scales: tuple[Tile, ...] = ()  # the last of a stage's tiles
    experts: int = 0

    @property
    def weights_offset(self) -> int:
        return round_up(self.staging.nbytes, SWIZZLE_ALIGNMENT)

    @property
    def ring_offset(self) -> int:
        return self.weights_offset + round_up(self.weights.nbytes if self.weights else 0, SWIZZLE_ALIGNMENT)

    @cached_property
    def stage_pitch(self) -> int:
        return round_up(self.ring.stage_bytes, SWIZZLE_ALIGNMENT)

    @property
    def barriers_offset(self) -> int:
        return self.ring_offset + self.ring.stages * self.stage_pitch

    @property
    def barriers(self) -> int:
        return 2 * self.ring.stages + 2 + 4 * self.warps.consumers

    @property
    def scales_offset(self) -> int:
        return self.ring.stage_bytes - sum(tile.nbytes for tile in self.scales)

    @property
    def routing_offset(self) -> int:
        return self.barriers_offset + 8 * self.barriers

    @cached_property
    def shared_bytes(self) -> int:
        return self.routing_offset + (8 * (self.experts + 1) if self.experts else 0)

    @property
    def chunks(self) -> int:
        """The slots that one warp's part of a tile fills."""
        return self.warps.atoms * ceil_div(self.b.tile.shape[0], self.slot.shape[1])


def _check_variant(c: WgmmaChoices, dtype: DType, variant: Variant) -> None:
    if variant.coding or variant.is_scaled:
        require(c.block_k == SCALE_BLOCK, f"block_k={c.block_k} must be {SCALE_BLOCK}, as there are scales")
    else:
        require(c.block_k in depths(dtype), f"block_k={c.block_k} must be one of {depths(dtype)} for {dtype}")
    width = variant.instruction_width(c.block_n)
    has_instruction = dtype not in BYTES or width % 16 == 0 or width < 32
    require(has_instruction, f"block_n={c.block_n} must be a multiple of 16 for integers, or under 32")
    if variant != PLAIN or dtype in BYTES:
        require(c.shards == 1 and not c.resident, "shards and resident are for plain products of 16 or 32 bits")
    require(not (variant.is_promoted and c.pingpong), "pingpong would leave the tensor cores idle during promotion")
    require(not variant.coding or (c.swap and c.group_n == 1), "quantised weights need swap, and group_n=1")
    if variant.quantizes:
        has_blocks = c.block_n % SCALE_BLOCK == 0 and c.split_k == 1 and not (c.swap or c.slots or c.column_slots)
        require(has_blocks, f"to quantise its result, a warp needs whole blocks of {SCALE_BLOCK} columns")
    require(not variant.experts or (c.split_k == 1 and not c.stream_k), "experts take neither split_k nor stream_k")


@lru_cache(8192)
def block(
    c: WgmmaChoices,
    dtype: DType,
    out_dtype: DType,
    a_k_major: bool,
    b_k_major: bool,
    patches: Patches | None,
    kept_steps: int,
    variant: Variant = PLAIN,
) -> ThreadBlock:
    """`kept_steps` are those of a resident b."""
    team = warps(c.block_m, c.block_n, c.pingpong, variant)
    group = Group("blocks of a cluster", c.group_m, c.group_n, c.split_k, multicast=c.group_m * c.group_n > 1)
    _check_variant(c, dtype, variant)
    require(2 <= c.stages <= MAX_STAGES, f"stages={c.stages} must be from 2 to {MAX_STAGES}")
    require(c.group_m * c.group_n in (1, 2, 4), "group_m × group_n must be 1, 2 or 4")
    # TMA writes to shared memory from a whole line on, which a narrower row need not be.
    is_lined_up = c.block_n % (8 * c.group_m) == 0 or c.block_k * dtype.itemsize >= WIDEST_ROW_BYTES
    require(is_lined_up, f"block_n={c.block_n} does not cut into {c.group_m} multiples of 8")
    require(c.slots == 0 or c.block_n % 16 == 0, f"slots need block_n={c.block_n} to be a multiple of 16")
    require(c.slots == 0 or out_dtype.itemsize <= 4, f"slots do not hold {out_dtype}")
    require(c.split_k <= 8, f"split_k={c.split_k} is over the 8 blocks of a cluster")
    alone = not (group.multicast or c.pingpong or c.slots or c.column_slots)
    require(c.split_k == 1 or alone, "split_k goes with neither multicast, pingpong nor slots")
    require(c.shards == 1 or not (c.pingpong or c.split_k > 1), "shards go with neither pingpong nor split_k")
    require(not (c.slots and c.column_slots), "an output goes through either slots or column_slots")
    is_shared_already = c.pingpong or c.split_k * c.shards > 1 or c.resident or c.patches
    require(not (c.stream_k and is_shared_already), "stream_k goes with no other split, pingpong, resident or patches")

    depth = min(c.block_k, depths(dtype)[0])  # of a box
    a = operand_tile("a", dtype, c.block_m, depth, a_k_major, group.sharing_a)
    a = code_tile(variant.coding, c.block_m) if variant.coding else a
    b = operand_tile("b", dtype, c.block_n, depth, b_k_major, group.sharing_b)
    slot, consumer_warps = output_slot(out_dtype, c.block_n), 4 * team.consumers
    staging: Ring | Tile = Ring(f"staging, for {consumer_warps} warps", (slot,), consumer_warps * c.slots)
    if c.column_slots:
        slot = column_slot(out_dtype, c.block_n)
        staging = Ring(f"staging, for {team.consumers} warpgroups", (slot,), team.consumers * c.column_slots)
    if c.split_k > 1:
        quads = round_up(team.atoms * c.block_n // 8, c.split_k)
        staging = inbox(32 * consumer_warps, variant.products * quads, c.split_k)
    if patches:
        require(group.size * c.shards == 1, "patches go with neither multicast, split_k nor shards")
        a = patches.tile(c.block_m // ATOM_ROWS)
        return ThreadBlock(
            team, group, a, b, Ring("ring", (a.tile,), c.stages), slot, staging, b.repeated(*patches.filter_tiles)
        )
    if c.resident:
        is_plain = c.group_m * c.split_k * c.shards == 1 and not c.swap
        require(is_plain, "resident goes with neither group_m, split_k, shards nor swap")
        return ThreadBlock(team, group, a, b, Ring("ring", (a.tile,), c.stages), slot, staging, b.repeated(kept_steps))
    counts, scales = (variant.halves[0], variant.halves[1] * c.block_k // depth), variant.scales(c.block_m, c.block_n)
    operands = (each.repeated(count) if count > 1 else each.tile for each, count in zip((a, b), counts, strict=True))
    ring = Ring("ring", (*operands, *scales), c.stages)
    return ThreadBlock(team, group, a, b, ring, slot, staging, None, scales, variant.experts)

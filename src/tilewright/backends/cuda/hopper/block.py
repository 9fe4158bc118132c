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
from tilewright.backends.cuda.launch import REGISTERS_PER_LANE
from tilewright.dtypes import DType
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

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if any(self.registers) else 32)  # only whole warpgroups can trade

    @property
    def fit_twice(self) -> bool:
        return self.accumulators + _OTHER_REGISTERS <= _register_cap(2 * self.threads // 32)


@cache
def warps(block_m: int, block_n: int, pingpong: bool) -> Warps:
    require(block_m in (64, 128, 192, 256), f"block_m={block_m} must be 64, 128, 192 or 256")
    require(block_n % 8 == 0 and block_n <= 256, f"block_n={block_n} must be a multiple of 8, up to 256")
    all_atoms = block_m // ATOM_ROWS
    consumers = 2 if pingpong or all_atoms == 4 else all_atoms
    atoms = all_atoms if pingpong else all_atoms // consumers
    accumulators, cap = atoms * block_n // 2, _register_cap(4 * consumers + 1)
    # The assembler holds each single instruction to the registers that a thread starts with.
    require(block_n // 2 + 32 <= cap, f"block_n={block_n} is over the {2 * cap - 64} that {consumers} consumers allow")
    if accumulators + _OTHER_REGISTERS + 16 <= cap:
        return Warps(consumers, atoms, accumulators, (0, 0))
    producer = 40 if consumers == 2 else 32
    consumer = (cap * (consumers + 1) - producer) // consumers // 8 * 8
    room = consumer - _OTHER_REGISTERS
    require(
        accumulators <= room,
        f"a {block_m}×{block_n} tile needs {accumulators} registers a thread for its accumulators, of {room}",
    )
    return Warps(consumers, atoms, accumulators, (producer, consumer))


@dataclass(frozen=True)
class ThreadBlock:
    """Shared memory holds the output's staging, any resident weights, the ring, and the barriers."""

    warps: Warps
    group: Group
    a: OperandTile
    b: OperandTile
    ring: Ring
    slot: Tile
    staging: Ring | Tile
    weights: Tile | None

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

    @cached_property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 8 * self.barriers

    @property
    def chunks(self) -> int:
        """The slots that one warp's part of a tile fills."""
        return self.warps.atoms * ceil_div(self.b.tile.shape[0], self.slot.shape[1])


@lru_cache(8192)
def block(
    c: WgmmaChoices,
    dtype: DType,
    out_dtype: DType,
    a_k_major: bool,
    b_k_major: bool,
    patches: Patches | None,
    kept_steps: int,
) -> ThreadBlock:
    """`kept_steps` are those of a resident b."""
    team = warps(c.block_m, c.block_n, c.pingpong)
    group = Group("blocks of a cluster", c.group_m, c.group_n, c.split_k, multicast=c.group_m * c.group_n > 1)
    require(c.block_k in depths(dtype), f"block_k={c.block_k} must be one of {depths(dtype)} for {dtype}")
    require(2 <= c.stages <= MAX_STAGES, f"stages={c.stages} must be from 2 to {MAX_STAGES}")
    require(c.group_m * c.group_n in (1, 2, 4), "group_m × group_n must be 1, 2 or 4")
    # TMA writes to shared memory from a whole line on, which a narrower row need not be.
    is_lined_up = c.block_n % (8 * c.group_m) == 0 or c.block_k * dtype.itemsize == WIDEST_ROW_BYTES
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

    a = operand_tile("a", dtype, c.block_m, c.block_k, a_k_major, group.sharing_a)
    b = operand_tile("b", dtype, c.block_n, c.block_k, b_k_major, group.sharing_b)
    slot, consumer_warps = output_slot(out_dtype, c.block_n), 4 * team.consumers
    staging: Ring | Tile = Ring(f"staging, for {consumer_warps} warps", (slot,), consumer_warps * c.slots)
    if c.column_slots:
        slot = column_slot(out_dtype, c.block_n)
        staging = Ring(f"staging, for {team.consumers} warpgroups", (slot,), team.consumers * c.column_slots)
    if c.split_k > 1:
        staging = inbox(32 * consumer_warps, team.accumulators // 4, c.split_k)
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
    return ThreadBlock(team, group, a, b, Ring("ring", (a.tile, b.tile), c.stages), slot, staging, None)

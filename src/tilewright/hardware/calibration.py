"""Costs that no datasheet gives, from measurements. benchmarks/calibrate.py fits the first two sets."""

from functools import cache
from pathlib import Path

import msgspec

from tilewright.hardware.catalog import read_toml
from tilewright.hardware.machine import Record

HOPPER_FILE = Path(__file__).parent / "calibrations" / "hopper.toml"
TILES_FILE = HOPPER_FILE.with_name("tiles.toml")
PORTABLE_FILE = HOPPER_FILE.with_name("portable.toml")


class HopperCosts(Record, frozen=True):
    """In cycles of one SM, unless a comment says otherwise. The file's values are the fitted ones."""

    # Once in a launch
    launch: float
    cluster_setup: float
    late_setup: float  # more, when a block has to wait for the previous kernel's shared memory
    resident_per_kib: float
    stage_setup: float
    sharding: float  # more than the second launch's own price
    # One step along k
    tensor_scale: float  # a ratio to the peak rate's time
    shared_scale: float  # a ratio to the time at 128 bytes a cycle
    step: float
    instruction: float
    box_row: float  # for TMA to issue it
    narrow_row: float  # more, for one that is not a whole line of L2
    gathered_row: float
    patch_row: float
    straddling_row: float  # more, for one that lies across two lines of L2
    l2_latency: float
    memory_latency: float
    multicast_latency: float
    wide_latency: float  # more, in a cluster of four
    latency_per_kib: float
    # Promotion, in one warpgroup's step. benchmarks/calibrate.py times nothing that has it, and so leaves these alone
    promotion: float  # for the tensor cores to drain
    promoted_value: float
    column_scale: float
    expansion: float
    expanding_setup: float  # once in a launch, for the first stage to land, which nothing hides
    in_series: float  # a ratio to its own share of the tensor cores' time
    scheduling: float  # the share of its other work that holds up the other warpgroups
    promotion_overlap: float
    # Traffic, as ratios to the time at the machine's bandwidths
    l2_a: float
    l2_b: float
    l2_multicast_a: float
    l2_multicast_b: float
    l2_gathered: float  # more, for im2col
    l2_straddling: float
    l2_repeated: float  # lines that are asked for again while they are still on their way
    l2_split: float  # more, when the blocks of a cluster read nothing in common
    l2_stream_k: float  # the same, when helpers read at other depths than owners
    l2_write: float
    straddling_write: float
    hot_per_kib: float  # for L2 to serve an operand that lies in one slice
    hot_kib: float  # the size from which it spreads over more
    memory_read: float
    repeated_read: float
    read_beside_l2: float  # a ratio to L2's time, by which its other traffic slows the reading of memory
    idle_sms: float  # for the share of the SMs that ask for nothing
    memory_write: float
    sm_per_kib: float  # for one SM to draw from memory
    # One tile's epilogue
    tile: float
    producer_tile: float  # for the producer to find the next
    slot: float
    column_slot: float  # more, as its warps wait for each other
    staged_per_kib: float
    copied_per_kib: float
    direct_per_kib: float
    column_per_kib: float
    operation: float  # for each operation on a thread's value
    reduction: float
    reduction_per_kib: float
    pingpong_leak: float  # the share of the hidden work that still shows
    crowding: float  # the slowdown when two blocks of one launch land on one SM
    # Stream-K: once, for each donation to a tile, for their size, and as a ratio to L2's time for all of them
    stream_k: float
    donation: float
    donated_per_kib: float
    l2_donated: float
    # Under the power limit, as ratios to the times of the tensor cores, shared memory, L2 and memory
    power: float
    power_shared: float
    power_l2: float
    power_memory: float
    # How fully limits overlap: the p of a p-norm
    step_overlap: float
    kernel_overlap: float


class PortableCosts(Record, frozen=True):
    """Likewise, for the portable kernel. An instruction is one warp's."""

    launch: float
    # One step of one block: ratios to the times at the peak rates, and then the costs of instructions
    tensor_scale: float
    fma_scale: float
    shared_scale: float
    conversion: float
    fetch: float
    copy: float
    gathered_copy: float
    # What a block waits for, when no other fills the gaps
    barrier: float
    lone_block: float  # a ratio to its step's time
    lone_warp: float  # the same, with one warp for each scheduler
    l2_latency: float
    memory_latency: float
    # Once in a block
    block: float
    fill: float
    sector: float
    operation: float  # on 1,024 values
    # Traffic, as ratios to the time at the machine's bandwidths
    l2: float
    hot_per_kib: float  # for L2 to serve an operand that lies in one slice
    hot_kib: float  # the size from which it spreads over more
    memory_read: float
    memory_write: float
    step_overlap: float
    kernel_overlap: float


class TileCosts(Record, frozen=True):
    """Likewise, for the kernels of tile programs. benchmarks/kernels/calibration.py fits them."""

    launch: float
    pairing: float  # more in each tile, as paired blocks wait for each other
    tile: float
    # Ratios to the times at the peak rates
    tensor_scale: float
    issue_scale: float
    special_scale: float
    mask_scale: float
    shared_scale: float
    # One warpgroup's waits in a step
    step: float
    drain: float
    shuffle: float
    meeting: float
    direct_load: float
    special_stall: float  # the share of the special functions' time in which it issues nothing else
    # Memory
    copy: float  # the instructions of a piece that the producer copies
    direct_store: float  # for each of a warp's stores from the accumulators' layout
    latency: float  # of a stage
    held: float  # the share of a step for which consumers hold a stage
    mainloop_held: float  # the same, beyond the one stage that is in flight
    l2_bytes: float  # that one SM draws in a cycle
    straddling: float  # more traffic, for rows that start inside a line of L2
    multicast: float  # the share of its traffic that a multicast tile still costs
    memory_scale: float
    memory_bytes: float  # that one SM draws from memory in a cycle
    spare_registers: float  # beyond those of the tiles
    spill: float  # the slowdown for each register too many
    # How fully limits overlap: the p of a p-norm
    plain_overlap: float
    rotated_overlap: float
    turns_overlap: float
    own_overlap: float
    memory_overlap: float
    kernel_overlap: float


class SmallKernelCosts(Record, frozen=True):
    """For the kernels whose models are too simple to be worth fitting."""

    launch: float  # cycles for one with no work
    gemv_launch: float  # a ratio to that
    gemv_round: float  # seconds for a round of loads, or for a later block to start
    gemv_head_start: float  # the seconds of the first round that the launch hides
    gemv_bytes_per_cycle: float  # that one SM loads into registers
    diagonal_round: float  # seconds for a block to take one tile
    diagonal_passes: float  # over shared memory, for each tile
    diagonal_request_bytes: float  # what a pixel's request costs L2, beside its data
    direct_line: float  # seconds for a thread to load one line of the image
    direct_issue: float  # cycles for each instruction
    decode_launch: float  # a ratio to an empty one
    decode_latency: float  # seconds for a step to arrive from memory
    decode_bandwidth: float  # a ratio to the machine's, as it only reads
    decode_scatter: float  # the share of that lost when all of shared memory is in flight
    decode_straggling: float  # and when the last wave is nearly empty
    decode_start: float  # seconds for a block to set up
    decode_part: float  # seconds to merge one partial result
    decode_overlap: float  # of its limits, as a power
    decode_bytes_per_cycle: float  # that one SM loads
    adding_launch: float  # the launch that adds shards, as a ratio to a contraction's


@cache
def small_kernel_costs() -> SmallKernelCosts:
    return msgspec.convert(read_toml(HOPPER_FILE.with_name("small_kernels.toml")), SmallKernelCosts)


@cache
def portable_costs() -> PortableCosts:
    return msgspec.convert(read_toml(PORTABLE_FILE), PortableCosts)


@cache
def hopper_costs() -> HopperCosts:
    return msgspec.convert(read_toml(HOPPER_FILE), HopperCosts)


@cache
def tile_costs() -> TileCosts:
    return msgspec.convert(read_toml(TILES_FILE), TileCosts)

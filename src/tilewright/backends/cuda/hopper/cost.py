"""Predicts the time of the wgmma kernel.

`demand` counts what a schedule asks of the machine, and `cycles` prices that. The latter is plain arithmetic,
so that calibration can run it over arrays of demands.
"""

from math import prod
from typing import Any, NamedTuple

from tilewright.backends.cuda.hopper.stream_k import LastWave
from tilewright.backends.cuda.hopper.tiling import HopperTiling
from tilewright.backends.cuda.hopper.variant import groups_in_stage
from tilewright.backends.cuda.instructions import STEP_BYTES
from tilewright.backends.cuda.operands import LINE_BYTES
from tilewright.backends.cuda.pricing import (
    GATHER_OPERATIONS,
    KIB,
    SHARED_BYTES_PER_CYCLE,
    hot_spot,
    longest,
    operations,
    straddling,
    straddling_rows,
    traffic,
)
from tilewright.dtypes import BYTES
from tilewright.hardware.calibration import HopperCosts, hopper_costs
from tilewright.ops.coding import PANEL, SCALE_BLOCK
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import Price

_EXPANSION_WORK = {"int4": 1.0, "int8": 1.0, "fp8": 1.6, "mxfp4": 2.2}  # by their counts of instructions


class HopperDemand(NamedTuple):
    """Traffic is given as the cycles that it would take at the machine's bandwidths."""

    waves: int
    last_share: float  # of its steps that the owner of a tile in the last wave keeps
    steps: int  # of one tile
    stages: int
    occupancy: float  # the share of the SMs' waves that have a tile
    clustered: bool
    multicast: bool
    wide_cluster: bool  # of four that multicast
    co_resident: bool
    pingpong: bool
    sharded: bool
    # One step
    tensor: float
    shared: float
    instructions: int
    box_rows: float
    narrow_rows: float  # those that are not a whole line of L2
    gathered_rows: int
    patch_rows: int
    straddling_rows: float  # those that lie across two lines of L2
    stage_kib: float
    consumers: int
    promotions: int  # by one warpgroup
    promoted_values: int  # by one thread, and twice if they are integers
    column_scales: float  # that it fetches for those
    expansions: float  # of its fragments of quantised weights, in the work of int4
    # The whole launch
    resident_kib: float
    l2_a: float
    l2_b: float
    l2_multicast_a: float
    l2_multicast_b: float
    l2_gathered: float
    l2_straddling: float
    l2_write: float
    straddling_write: float
    memory_read: float
    memory_write: float
    repeated_read: float  # the reading of lines that other clusters ask for too
    b_kib: float
    b_readings: float
    cold: float  # the share of the loads that go to memory
    # One tile's epilogue
    slots: int
    staged_kib: float
    copied_kib: float
    direct_kib: float
    operations: float
    reduced_kib: float
    column_kib: float
    # Stream-K
    donations: int  # to one tile
    donated_kib: float
    l2_donated: float


def _coded_share(schedule: HopperTiling) -> float:
    """The bytes of the kernel's a, over those that it would have in the type that is multiplied."""
    coding = schedule.variant.coding
    if not coding:
        return 1
    header_bytes = groups_in_stage(coding) * coding.header_bytes / PANEL
    return (SCALE_BLOCK / coding.steps_in_byte + header_bytes) / (SCALE_BLOCK * schedule.problem.dtype.itemsize)


def demand(schedule: HopperTiling) -> HopperDemand:
    c, machine, block, patches = schedule.choices, schedule.machine, schedule.block, schedule.patches
    output = schedule.product.output
    (_, m, n), grid, group = output.extents, schedule.grid, block.group
    waves, steps = schedule.waves, ceil_div(schedule.steps_in_shard, c.split_k)
    taps, atoms = block.a.tile.shape[2] if patches else 1, c.block_m // 64
    itemsize = schedule.problem.dtype.itemsize
    row_bytes = c.block_k * itemsize
    instructions = taps * row_bytes // STEP_BYTES
    variant = schedule.variant
    (a_halves, b_halves), width = variant.halves, variant.instruction_width(c.block_n)
    instructions *= variant.products * c.block_n // width
    a_share = _coded_share(schedule)
    multiplied_bytes = instructions * atoms * (64 * a_share + width) * STEP_BYTES
    a_rows, b_rows = a_halves * c.block_m // group.sharing_a, b_halves * c.block_n // group.sharing_b
    if block.weights:
        b_rows = 0
    if patches:
        a_rows, m = atoms * prod(patches.box[1:]), grid.down * grid.rows

    # Rows past an edge are not loaded.
    loads = schedule.tiles * group.size * steps * row_bytes
    a_bytes = loads * a_share * a_rows * m / (grid.down * grid.rows or 1)
    b_bytes = loads * b_rows * n / (grid.across * grid.columns or 1)
    per_l2_byte, per_memory_byte = machine.clock_hz / machine.l2_bandwidth, machine.clock_hz / machine.memory_bandwidth
    (read, written), depth_bytes = traffic(output.problem), schedule.k_steps * row_bytes
    read += (variant.products - 1) * schedule.problem.b.distinct_bytes
    written *= c.shards
    a_straddles, b_straddles = map(straddling_rows, schedule.operands)
    a_lines, b_lines = block.a.lines(min(a_rows, a_halves * m)), block.b.lines(min(b_rows, b_halves * n))
    if variant.coding:
        a_straddles, a_lines, b_lines = 0, a_rows * row_bytes * a_share / LINE_BYTES, b_lines * row_bytes / LINE_BYTES
    repeated = sum(
        min(read, rows * depth_bytes) * (1 - 1 / (askers or 1))
        for rows, askers in ((m * a_halves * a_share, grid.across), (n * b_halves, grid.down))
    )
    stored_kib = min(c.block_m, m) * min(c.block_n, n) * output.out.dtype.itemsize / c.split_k / KIB
    work = operations(output.problem.epilogue.expr) + GATHER_OPERATIONS * schedule.accesses.count("gathered")
    is_gathered = bool(schedule.product.gather) and not patches
    last = schedule.last_wave or LastWave(0, 0, 0, 0, 0)
    last_share, sums_bytes = (
        1 - last.parts * last.piece_steps / (steps or 1),
        4 * variant.products * c.block_m * c.block_n,
    )
    groups = groups_in_stage(variant.coding) if variant.coding else variant.is_promoted
    promotions = groups * variant.products * block.warps.atoms
    by_columns = schedule.column_slots > 0
    return HopperDemand(
        waves=waves,
        last_share=last_share,
        steps=steps,
        stages=c.stages,
        occupancy=schedule.tiles * group.size / (machine.sms * (waves - 1 + last_share)),
        clustered=group.size > 1,
        multicast=group.multicast,
        wide_cluster=group.m * group.n > 2,
        co_resident=schedule.blocks_per_sm > 1,
        pingpong=c.pingpong,
        sharded=c.shards > 1,
        tensor=2 * variant.products * c.block_m * c.block_n * c.block_k * taps / schedule.flops_per_cycle,
        shared=(multiplied_bytes + block.ring.stage_bytes / 2) / SHARED_BYTES_PER_CYCLE,
        instructions=instructions * block.warps.atoms,
        box_rows=b_lines + a_lines * (not schedule.product.gather),
        narrow_rows=sum(
            lines for lines, tile in ((a_lines, block.a), (b_lines, block.b)) if tile.box[0] * itemsize < LINE_BYTES
        )
        * (not (patches or variant.coding)),
        gathered_rows=min(a_rows, m) * is_gathered,
        patch_rows=a_rows * bool(patches),
        straddling_rows=a_lines * a_straddles + b_lines * b_straddles,
        stage_kib=(a_bytes + b_bytes) / (schedule.tiles * group.size * steps or 1) / KIB,
        consumers=block.warps.consumers,
        promotions=promotions,
        promoted_values=promotions * c.block_n // 2 * (2 if schedule.problem.dtype in BYTES else 1),
        column_scales=promotions * c.block_n / max(variant.runs(c.block_m, c.block_n)[1], 4) * (variant.grains[1] > 0),
        expansions=instructions * block.warps.atoms * _EXPANSION_WORK[variant.coding.format] if variant.coding else 0,
        resident_kib=block.weights.nbytes / KIB if block.weights else 0,
        l2_a=a_bytes * per_l2_byte * (group.sharing_a == 1),
        l2_b=b_bytes * per_l2_byte * (group.sharing_b == 1),
        l2_multicast_a=a_bytes * per_l2_byte * (group.sharing_a > 1),
        l2_multicast_b=b_bytes * per_l2_byte * (group.sharing_b > 1),
        l2_gathered=a_bytes * per_l2_byte * is_gathered,
        l2_straddling=(a_bytes * a_straddles + b_bytes * b_straddles) * per_l2_byte,
        l2_write=written * per_l2_byte,
        straddling_write=written * straddling(output.out.strides[-2] * output.out.dtype.itemsize) * per_l2_byte,
        memory_read=read * per_memory_byte,
        memory_write=written * min(1, written / machine.l2_bytes) * per_memory_byte,  # a small output stays in L2
        repeated_read=repeated * per_memory_byte,
        b_kib=schedule.problem.b.distinct_bytes / KIB,
        b_readings=0 if c.swap else b_bytes / (schedule.problem.b.distinct_bytes or 1),
        cold=min(1, read / (a_bytes + b_bytes or 1)),
        slots=block.chunks * (c.slots > 0 or by_columns),
        staged_kib=stored_kib * (schedule.tma_store and not by_columns),
        copied_kib=stored_kib * (c.slots > 0 and not schedule.tma_store),
        direct_kib=stored_kib * (c.slots == 0 and not by_columns),
        operations=work * c.block_m * c.block_n / 128 / c.split_k,
        reduced_kib=sums_bytes / KIB * (c.split_k > 1),
        column_kib=stored_kib * by_columns,
        donations=last.parts,
        donated_kib=last.parts * sums_bytes / KIB,
        l2_donated=last.donations * group.size * sums_bytes * per_l2_byte,
    )


def cycles(d: HopperDemand, k: HopperCosts) -> tuple[Any, dict[str, Any]]:
    """The total, and each limit alone."""
    tensor = longest(k.step_overlap, k.tensor_scale * d.tensor, k.shared_scale * d.shared)
    # A warpgroup that promotes multiplies nothing meanwhile, and all of them share the schedulers.
    beside = k.promoted_value * d.promoted_values + k.column_scale * d.column_scales + k.expansion * d.expansions
    in_series = k.in_series * tensor / d.consumers + k.promotion * d.promotions + beside
    promoting = longest(k.promotion_overlap, tensor, in_series, k.scheduling * d.consumers * beside)
    tensor += (d.promotions > 0) * (promoting - tensor)
    issue = k.step + k.instruction * d.instructions
    tma = k.box_row * d.box_rows + k.gathered_row * d.gathered_rows + k.patch_row * d.patch_rows
    tma += k.straddling_row * d.straddling_rows + k.narrow_row * d.narrow_rows
    waits = k.memory_latency * d.cold + k.multicast_latency * d.multicast + k.latency_per_kib * d.stage_kib
    waits += k.wide_latency * d.wide_cluster
    latency = (k.l2_latency + waits) / (d.stages - 1)
    feeding = longest(k.step_overlap, issue, tma, latency, k.sm_per_kib * d.stage_kib * d.cold)
    expands = d.expansions > 0
    crowding = 1 + k.crowding * d.co_resident * d.occupancy**3 * (1 - expands)
    mainloop = d.steps * longest(k.step_overlap, tensor, feeding) * crowding

    stores = k.staged_per_kib * d.staged_kib + k.copied_per_kib * d.copied_kib + k.direct_per_kib * d.direct_kib
    stores += k.column_per_kib * d.column_kib + k.column_slot * d.slots * (d.column_kib > 0)
    reduction = k.reduction * (d.reduced_kib > 0) + k.reduction_per_kib * d.reduced_kib
    epilogue = k.tile + k.slot * d.slots + stores + k.operation * d.operations + reduction
    in_turns = longest(k.step_overlap, mainloop + k.pingpong_leak * epilogue, (mainloop + epilogue) / 2)
    consuming = d.pingpong * in_turns + (1 - d.pingpong) * (mainloop + epilogue)
    later_tiles = (d.waves - 1) * longest(k.step_overlap, consuming, k.producer_tile + d.steps * issue)

    l2 = k.l2_a * d.l2_a + k.l2_b * d.l2_b + k.l2_multicast_a * d.l2_multicast_a + k.l2_multicast_b * d.l2_multicast_b
    l2 += k.l2_gathered * d.l2_gathered + k.l2_straddling * d.l2_straddling + k.l2_repeated * d.repeated_read
    l2 *= 1 + k.l2_split * (d.reduced_kib > 0) + k.l2_stream_k * (d.donations > 0)
    reading = d.memory_read * (k.memory_read + k.idle_sms * (1 - d.occupancy) * (1 - d.co_resident))
    reading += k.repeated_read * d.repeated_read + k.read_beside_l2 * l2
    energy = (d.waves - 1 + d.last_share) * d.steps * d.occupancy * (k.power * d.tensor + k.power_shared * d.shared)
    energy += k.power_l2 * (d.l2_a + d.l2_b + d.l2_multicast_a + d.l2_multicast_b) + k.power_memory * d.memory_read
    overlapping = {
        "SMs": d.last_share * mainloop + later_tiles,
        "L2": l2 + k.l2_write * d.l2_write + k.straddling_write * d.straddling_write,
        "one part of L2": hot_spot(d, k),
        "memory": reading + k.memory_write * d.memory_write,
        "power": energy,
    }
    setup = k.launch + k.cluster_setup * d.clustered + k.late_setup * (1 - d.co_resident)
    setup += k.expanding_setup * expands
    setup += k.resident_per_kib * d.resident_kib + k.sharding * d.sharded + k.stage_setup * d.stages
    gathering = k.stream_k * (d.donations > 0) + k.donation * d.donations + k.donated_per_kib * d.donated_kib
    ends = {"launch": setup, "the last epilogue": epilogue + gathering + k.l2_donated * d.l2_donated}
    return longest(k.kernel_overlap, *overlapping.values()) + sum(ends.values()), overlapping | ends


def price(schedule: HopperTiling) -> Price:
    return schedule.from_cycles(*cycles(demand(schedule), hopper_costs()))

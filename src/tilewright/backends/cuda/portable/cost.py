"""Predicts the time of the portable kernel, in the same two parts as for wgmma: a demand, and its cycles."""

from typing import Any, NamedTuple

from tilewright.backends.cuda.portable.tiling import PortableTiling
from tilewright.backends.cuda.pricing import (
    GATHER_OPERATIONS,
    KIB,
    SHARED_BYTES_PER_CYCLE,
    hot_spot,
    longest,
    operations,
    traffic,
)
from tilewright.hardware.calibration import PortableCosts, portable_costs
from tilewright.ops.tensor import MAX_ALIGNMENT, ceil_div
from tilewright.planning.schedule import Price

_SECTOR_BYTES, _SCHEDULERS = 32, 4


class PortableDemand(NamedTuple):
    """Arithmetic and traffic are given as the cycles that they would take at the machine's rates."""

    blocks: int  # of the busiest SM
    rounds: int  # in which it takes them
    warps: int  # of one block
    steps: int
    stages: int
    # One step of one block
    tensor: float
    fma: float
    shared: float
    fetches: float
    conversions: float
    copies: float
    gathered_copies: float
    # The whole launch
    l2: float
    memory_read: float
    memory_write: float
    b_kib: float
    b_readings: float
    cold: float  # the share of the loads that go to memory
    # One block's epilogue
    sectors: float
    operations: float


def _sectors(schedule: PortableTiling, rows: int, columns: int) -> float:
    """Those that a block's stores touch, each time that they do. A warp stores eight rows and four runs at once."""
    output = schedule.product.output
    size, held = output.out.dtype.itemsize, max(2, schedule.widest_run)
    if not output.out.is_contiguous_along(-1):
        return rows * columns * max(size, 4 if schedule.instruction.tensor_core else 16) / _SECTOR_BYTES
    return rows * columns / (32 * min(held, output.run)) * 8 * ceil_div(4 * held * size, _SECTOR_BYTES)


def demand(schedule: PortableTiling) -> PortableDemand:
    c, machine, product, instruction = schedule.choices, schedule.machine, schedule.product, schedule.instruction
    (_, m, n), grid, size = product.output.extents, schedule.grid, schedule.problem.dtype.itemsize
    blocks, warps = ceil_div(grid.tiles, machine.sms) or 1, schedule.threads // 32
    steps, (read, written) = product.steps_in_shard(c.block_k), traffic(product.output.problem)
    arithmetic = 2 * c.block_m * c.block_n * c.block_k / schedule.flops_per_cycle
    fetched = [warps * rows * c.block_k for rows in schedule.fragment_rows]
    per_fetch = [
        32 * instruction.register_elements * instruction.fetch_registers(operand.k_major)
        for operand in schedule.operands
    ]
    row_copies = c.block_k * size / MAX_ALIGNMENT / 32
    loaded = grid.batch * steps * c.block_k * size * (m * grid.across + n * grid.down)
    rows, columns = min(c.block_m, m), min(c.block_n, n)
    side_loads = sum(1 if how == "gathered" else 0.25 for how in product.output.accesses)
    work = operations(product.output.problem.epilogue.expr) + GATHER_OPERATIONS * side_loads
    return PortableDemand(
        blocks=blocks,
        rounds=ceil_div(blocks, schedule.blocks_per_sm),
        warps=warps,
        steps=steps,
        stages=c.stages,
        tensor=arithmetic * instruction.tensor_core,
        fma=arithmetic * (not instruction.tensor_core),
        shared=(sum(fetched) * size + schedule.stage_bytes) / SHARED_BYTES_PER_CYCLE,
        fetches=sum(count / each for count, each in zip(fetched, per_fetch, strict=True)),
        conversions=sum(fetched) / 32 * c.widen,
        copies=(c.block_m + c.block_n) * row_copies,
        gathered_copies=c.block_m * row_copies * bool(product.gather),
        l2=loaded * machine.clock_hz / machine.l2_bandwidth,
        memory_read=read * machine.clock_hz / machine.memory_bandwidth,
        memory_write=written * c.shards * machine.clock_hz / machine.memory_bandwidth,
        b_kib=schedule.problem.b.distinct_bytes / KIB,
        b_readings=grid.down,
        cold=min(1, read / (loaded or 1)),
        sectors=_sectors(schedule, rows, columns),
        operations=(work + 2) * c.block_m * c.block_n / KIB,
    )


def cycles(d: PortableDemand, k: PortableCosts) -> tuple[Any, dict[str, Any]]:
    """The total, and each limit alone. Blocks that share an SM hide each other's waits, but not each other's work."""
    arithmetic = k.tensor_scale * d.tensor + k.fma_scale * d.fma
    issue = k.fetch * d.fetches + k.copy * d.copies + k.gathered_copy * d.gathered_copies
    step = longest(k.step_overlap, arithmetic, k.shared_scale * d.shared, k.conversion * d.conversions) + issue
    epilogue = k.sector * d.sectors + k.operation * d.operations
    alone = k.barrier + step * longest(4, k.lone_block, k.lone_warp * _SCHEDULERS / d.warps)
    latency = k.l2_latency + k.memory_latency * d.cold
    overlapping = {
        "SMs": d.blocks * (d.steps * step + epilogue + k.block),
        "latency": d.rounds * (k.fill + d.steps * longest(k.step_overlap, alone, latency / (d.stages - 1)) + epilogue),
        "L2": k.l2 * d.l2,
        "one part of L2": hot_spot(d, k),
        "memory": k.memory_read * d.memory_read + k.memory_write * d.memory_write,
    }
    return longest(k.kernel_overlap, *overlapping.values()) + k.launch, overlapping | {"launch": k.launch}


def price(schedule: PortableTiling) -> Price:
    return schedule.from_cycles(*cycles(demand(schedule), portable_costs()))

"""Predicts the time of the wgmma kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.tiling.schedule import Price
from tilewright.tiling.tensor import ceil_div

if TYPE_CHECKING:
    from tilewright.backends.cuda.hopper.schedule import HopperSchedule


def price(schedule: HopperSchedule) -> Price:
    c, machine, block = schedule.choices, schedule.machine, schedule.block
    waves, steps = ceil_div(schedule.tiles, schedule.resident), ceil_div(schedule.k_steps, c.split_k)
    tensor = 2 * c.block_m * c.block_n * c.block_k / machine.tensor_flops_per_cycle
    shared = (block.a.tile.nbytes + c.block_m // 64 * block.b.tile.nbytes + block.ring.stage_bytes / 2) / 128
    if c.patches:
        tensor, shared = tensor * block.a.tile.shape[2], 1.5 * tensor * block.a.tile.shape[2] * 64 / c.block_n
    main_loop = steps * max(tensor, shared, block.ring.stage_bytes / 64, 120) * (1.08 if c.stages < 4 else 1)
    epilogue = 300 + c.block_m * c.block_n / (24 if schedule.tma_store else 8) + 500 * (c.split_k > 1)
    epilogue += c.block_m * c.block_n / 4 * schedule.accesses.count("gathered")
    cycles = waves * max(main_loop, epilogue) + epilogue if c.pingpong else waves * (main_loop + epilogue)
    loaded = block.a.tile.nbytes / block.a.sharers + block.b.tile.nbytes / block.b.sharers
    loaded = block.ring.stage_bytes if c.patches else loaded
    limits = {
        "tensor cores": cycles / machine.clock_hz,
        "L2": schedule.tiles * block.group.size * steps * loaded / machine.l2_bandwidth / 1.4,
        "memory": schedule.problem.least_bytes / machine.memory_bandwidth,
    }
    return schedule.priced(limits, overlap=4, exposed=0.5e-6 + 0.5e-6 * (schedule.blocks_per_sm == 1))

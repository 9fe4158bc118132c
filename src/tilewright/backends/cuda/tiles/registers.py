"""How many registers a consumer's tiles need, and so how many blocks share an SM."""

from math import prod

import numpy as np

from tilewright.backends.cuda.launch import resident_blocks
from tilewright.backends.cuda.tiles.block import TileBlock
from tilewright.dtypes import DType
from tilewright.tile.pipeline.form import flattened
from tilewright.tile.program import SCALAR

_BESIDE_TILES = 32  # for addresses, and for loads that are under way


def live_registers(block: TileBlock) -> int:
    """The most that a consumer's tiles take at once. A statement's result may take the place of what it last reads."""
    program, plan = block.program, block.plan
    statements = [action.target for action in flattened(plan.consumer) if action.kind in ("compute", "hold")]
    homes = {
        at for at in (*statements, *program.find("carry")) if program[at].axes != SCALAR and program[at].op != "store"
    }
    # A carry of nested loops has one home.
    homes -= {
        at for at in homes if program[at].op in ("carry", "broadcast") and program[program[at].args[0]].op == "carry"
    }
    ends = {program[end].args[0]: end for end in program.find("end")}

    def last_read(position: int) -> int:
        readers = [last_read(user) if user in plan.inlined else user for user in program.users[position]]
        loops = {loop for reader in readers for loop in program.enclosing(reader)} - set(program.enclosing(position))
        own = [ends[program.scopes[position]]] if program[position].op == "carry" else []
        return max([position, *readers, *own, *(ends[loop] for loop in loops)])

    live = np.zeros(len(program.nodes) + 1)
    for position in homes - set(plan.accumulators):
        wide = 2 if program[position].dtype is DType.i64 and not block.ranges[position].fits(32) else 1
        live[position : last_read(position)] += prod(block.values(program[position].axes)) * wide
    for dot in (each for each in program.find("dot") if (each, 0) not in plan.shared):
        first = program.scopes[dot] if block.choices.rotate and dot in plan.accumulators else dot
        live[first : dot + 1] += prod(block.values(program[program[dot].args[0]].axes)) / 2
    return int(live.max())


def resident(block: TileBlock) -> int:
    """Without products, as many as their tiles leave registers for."""
    if block.has_products:
        return block.choices.blocks_per_sm
    return resident_blocks(
        block.machine, block.threads, min(live_registers(block) + _BESIDE_TILES, 255), block.shared_bytes
    )

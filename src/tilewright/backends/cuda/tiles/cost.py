"""The price of a tile program's kernel: the cycles of each loop's body, and how the tiles fall to the blocks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

import numpy as np

from tilewright.backends.cuda.pricing import SHARED_BYTES_PER_CYCLE, longest, straddling
from tilewright.backends.cuda.tiles.block import TileBlock, dot_axes
from tilewright.backends.cuda.tiles.registers import live_registers, resident
from tilewright.backends.cuda.tiles.threads import ATOM_ROWS, WARP, WARPGROUP
from tilewright.backends.cuda.tiles.transfers import aligned_run
from tilewright.dtypes import FLOATS, DType
from tilewright.hardware.calibration import TileCosts, tile_costs
from tilewright.ops.tensor import MAX_ALIGNMENT, ceil_div
from tilewright.planning.schedule import Price
from tilewright.tile.passes.fusion import swept_axes
from tilewright.tile.passes.work import grid, instructions, mean_elements, visits
from tilewright.tile.pipeline.form import Actions, PipelinedLoop, RingLoad, Versions
from tilewright.tile.program import NOWHERE, SCALAR, TileNode

_SPECIAL = {"exp": 1, "exp2": 1, "sigmoid": 2, "tanh": 2, "erf": 1}  # uses of the special function unit
_QUICK = {"exp": 2, "exp2": 1, "sigmoid": 4, "tanh": 7, "erf": 10, "div": 2}  # instructions
_SPECIAL_CYCLES = 8  # of one warp's instruction


@dataclass
class Pass:
    """What one pass through a scope asks of an SM. Cycles are at the peak rates, for the whole block."""

    tensor: float = 0
    shared: float = 0
    issue: float = 0
    special: float = 0
    masks: float = 0  # issue that only the steps at a boundary need
    drains: int = 0
    shuffles: int = 0
    meetings: int = 0
    has_direct_loads: bool = False
    copies: float = 0
    direct_stores: float = 0
    nbytes: float = 0
    straddling_bytes: float = 0
    multicast_bytes: float = 0
    stages: int = 0
    is_overlapped: bool = False
    boundary_steps: float = 0


def _loops(actions: Actions) -> Iterator[PipelinedLoop]:
    for action in actions:
        if isinstance(action, PipelinedLoop):
            yield from (action, *_loops(action.steady))


class Demand:
    """All that a block's price depends on, other than the calibration."""

    def __init__(self, block: TileBlock) -> None:
        self.block, program, plan = block, block.program, block.plan
        self.passes: dict[int, Pass] = defaultdict(Pass)
        self.visits, self.registers, self.resident = visits(program), live_registers(block), resident(block)
        self._masks: set[int] = set()
        for loop in _loops(plan.consumer):
            self.passes[loop.loop].is_overlapped = loop.first is not None
            if isinstance(versions := loop.steady[-1], Versions):
                self._masks.update(versions.interior.shortcuts)
                self.passes[loop.loop].boundary_steps = self._boundary_steps(loop.loop, versions.interior.condition)
        for ring in plan.rings:
            work = self.passes[program.scopes[ring.loads[0].load]]
            work.stages = min(work.stages or ring.ring.stages, ring.ring.stages)
        fills = {fill.load: fill for ring in plan.rings for fill in ring.loads}
        for position, node in enumerate(program.nodes):
            work = self.passes[program.scopes[position]]
            if position in plan.produced and position not in fills:
                continue  # a scalar, or the producer's own index
            if node.op in ("load", "store") and node.axes != SCALAR:
                self._add_access(work, position, fills.get(position))
            if node.op == "dot":
                self._add_product(work, position)
            elif node.axes != SCALAR or node.op == "reduce":
                self._add_arithmetic(work, position, is_read=position not in fills or position in plan.prefetched)
        for (reader, _), operand in plan.shared.items():
            if operand.ring is None:
                self.passes[program.scopes[reader]].meetings += 2
                self.passes[program.scopes[reader]].issue += operand.tile.nbytes / 64

    def _boundary_steps(self, loop: int, condition: int) -> float:
        """A diagonal takes as many as cover a tile's rows, and an edge one."""
        program = self.block.program
        diagonals = [program[axis].number for axis in program.find("parallel") if axis in program.sources([condition])]
        stop, size = program[program[loop].args[1]], program[loop].number
        return max(
            [
                stop.op != "size" or stop.number % size > 0,
                *(rows / size + (rows % size > 0) for rows in diagonals if rows > 1),
            ]
        )

    def _add_access(self, work: Pass, position: int, fill: RingLoad | None) -> None:
        block, program = self.block, self.block.program
        node: TileNode = program[position]
        tensor, dense = program.tensors[node.number], fill.operand.dense_side if fill else 1
        nbytes = prod(mean_elements(program, axis) for axis in node.axes) * tensor.dtype.itemsize
        work.nbytes += nbytes
        if dense in node.along:
            others = (
                stride for axis, (extent, stride) in enumerate(tensor.axes) if extent > 1 and node.along[axis] != dense
            )
            work.straddling_bytes += nbytes * straddling(gcd(*others) * tensor.dtype.itemsize)
        run = aligned_run(program, block.ranges, node, dense)
        if fill and block.tma_load(program, position, fill.operand):
            work.multicast_bytes += nbytes * fill.is_multicast
        elif fill:
            work.copies += (
                prod(fill.operand.tile.shape) / (run if run * tensor.dtype.itemsize == MAX_ALIGNMENT else 1) / WARPGROUP
            )
        elif node.op == "load":
            work.has_direct_loads = True
        if block.has_products and not fill and position not in block.bulk_stores:
            work.direct_stores += prod(block.values(node.axes)) * block.consumer_threads / WARP / min(run, 2)

    def _add_product(self, work: Pass, dot: int) -> None:
        block, machine, plan = self.block, self.block.machine, self.block.plan
        (m, n, k), holds_a = map(plan.extent, dot_axes(block.program, dot)), (dot, 0) not in plan.shared
        work.drains += 1
        work.issue += prod(block.values(block.program[block.program[dot].args[0]].axes)) * plan.consumers * holds_a
        if block.program[dot].text == DType.f32:
            work.tensor += 2 * m * n * k / machine.f32_flops_per_cycle
            work.shared += k * sum(block.values(block.program[dot].axes)) * block.consumer_threads / WARP
        else:
            rate = machine.tensor_flops_per_cycle if block.is_hopper else machine.mma_sync_flops_per_cycle
            readings = m // ATOM_ROWS if block.is_hopper else block.consumer_threads // WARP
            work.tensor += 2 * m * n * k / rate
            work.shared += 2 * k * (n * readings + m * (not holds_a)) / SHARED_BYTES_PER_CYCLE

    def _add_arithmetic(self, work: Pass, position: int, is_read: bool) -> None:
        block, node = self.block, self.block.program[position]
        held = prod(block.values(swept_axes(block.program, position))) * block.plan.consumers
        if position in self._masks:
            work.masks += held
        elif is_read and (node.dtype in FLOATS or node.op in ("load", "store")):
            work.issue += held * _QUICK.get(node.op, instructions(node))
        work.special += held * _SPECIAL.get(node.op, 0) * _SPECIAL_CYCLES
        if node.op == "reduce":
            work.shuffles += (shuffles := len(block.sides[node.number].shuffles))
            work.issue += 2 * block.plan.consumers * prod(block.values(node.axes)) * shuffles

    def _step(self, scope: int, together: int, costs: TileCosts) -> float:
        """One pass by each of the blocks on an SM. A warpgroup's own actions follow each other, unless they overlap."""
        work, consumers, choices = self.passes[scope], self.block.plan.consumers, self.block.choices
        tensor = longest(6, work.tensor * costs.tensor_scale, work.shared * costs.shared_scale)
        issue, special = work.issue * costs.issue_scale, work.special * costs.special_scale
        waits = (
            work.shuffles * costs.shuffle + work.meetings * costs.meeting + work.has_direct_loads * costs.direct_load
        )
        own = (issue + special * costs.special_stall) / consumers + waits + work.drains * costs.drain + costs.step
        if work.is_overlapped and not work.issue:
            busy, held = tensor * together + costs.step / consumers, 1 + costs.mainloop_held
        else:
            serial = (
                longest(costs.own_overlap, tensor / consumers, own) if work.is_overlapped else tensor / consumers + own
            )
            overlap = (
                costs.plain_overlap
                if not work.is_overlapped
                else costs.turns_overlap
                if choices.turns
                else costs.rotated_overlap
            )
            busy, held = longest(overlap, tensor * together, issue * together, special * together, serial), costs.held
        nbytes = (work.nbytes + work.straddling_bytes * costs.straddling) * (
            1 - work.multicast_bytes / (work.nbytes or 1) * (1 - costs.multicast)
        )
        transfer, fetching = nbytes * together / costs.l2_bytes, 0.0
        if work.stages and scope != NOWHERE:
            fetching = (costs.latency + transfer + held * busy) / work.stages
        memory = longest(costs.memory_overlap, transfer, fetching, work.copies * costs.copy)
        return float(longest(costs.memory_overlap, busy, memory)) + work.direct_stores * costs.direct_store

    def _total(self, field: str) -> float:
        means = (float(self.visits[scope].mean()) * getattr(work, field) for scope, work in self.passes.items())
        return float(sum(means) * prod(grid(self.block.program)))

    def price(self, costs: TileCosts) -> Price:
        block, machine, plan = self.block, self.block.machine, self.block.plan
        workers = max(block.workers if block.has_products else self.resident * machine.sms, 1)
        blocks = max(plan.order.tiles * plan.group.size, 1)
        together = min(self.resident, ceil_div(blocks, machine.sms))
        tile: Any = costs.tile + costs.pairing * block.choices.pair
        for scope, work in self.passes.items():
            masking = np.minimum(self.visits[scope], work.boundary_steps) * work.masks * costs.mask_scale
            tile = tile + self.visits[scope] * self._step(scope, together, costs) + masking
        spilling = 1 + max(self.registers + costs.spare_registers - block.registers[1], 0) * costs.spill
        cycles = plan.order.makespan(np.asarray(tile * spilling), workers)
        traffic = self._total("nbytes")
        bandwidth = min(machine.memory_bandwidth / costs.memory_scale, blocks * costs.memory_bytes * machine.clock_hz)
        per_second = machine.sms * machine.clock_hz
        limits = {
            "tensor cores": self._total("tensor") / per_second,
            "instruction issue": self._total("issue") / per_second,
            "special functions": self._total("special") / per_second,
            "L2": traffic / costs.l2_bytes / per_second,
            "memory": min(block.program.least_bytes, traffic) / bandwidth,
            "launch": costs.launch / machine.clock_hz,
        }
        return Price(
            limits["launch"] + longest(costs.kernel_overlap, cycles / machine.clock_hz, limits["memory"]), limits
        )


def price(block: TileBlock) -> Price:
    return Demand(block).price(tile_costs())

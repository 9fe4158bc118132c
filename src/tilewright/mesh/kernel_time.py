"""The time of an operator's reader, compute kernel and writer, for one blocking."""

from collections.abc import Collection
from functools import cache
from math import prod
from typing import NamedTuple

from tilewright.backends.tensix.device.matrix import Arithmetic
from tilewright.backends.tensix.formats import BF16, FP32, Format
from tilewright.backends.tensix.language.movement import multicast_cycles, round_trip
from tilewright.backends.tensix.language.pages import Pair
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.profile import COLUMNS, DEPTH, ROWS, Block, Flow, Profile, tiles_of
from tilewright.ops.tensor import ceil_div

_SIGNALS = 8  # the cores that a writer tells of each slice, before its neighbours are known


class Loops(NamedTuple):
    """How one core goes through one matrix: in `counts` of blocks along each axis, of which `blocks` make a slice.

    A factor is multicast to a line of so many cores, by its slot in `lines`. Of what it loads, the share `coverage` is
    not a convolution's padding.
    """

    block: Block
    counts: Block
    blocks: int
    lines: Pair
    coverage: float

    def line(self, flow: Flow) -> int:
        return self.lines[flow.slot] if flow.slot < 2 else 1

    def nbytes(self, flow: Flow) -> int:
        """Of one block."""
        return prod(tiles_of(flow.sides, self.block)) * flow.format.tile_bytes

    def distinct(self, flow: Flow) -> int:
        """The blocks that a core must hold, to hold all that it takes of a constant."""
        return flow.distinct * prod(self.counts[axis] for axis in flow.follows)

    def repeats(self, flow: Flow) -> int:
        """For each block of the result."""
        return flow.times * (self.counts[DEPTH] if DEPTH in flow.sides else 1)

    def filled(self, flow: Flow) -> list[int]:
        return list(map(min, tiles_of(flow.sides, self.block), flow.spans))

    def moving(self, flow: Flow, scale: float = 1) -> float:
        """The cycles of one block on the busiest core, which has the last unless that is the quickest."""
        sizes, last_shares = self.filled(flow), [0.0, 0.0]
        fetched_rows: float = sizes[0]
        for axis, side in enumerate(flow.sides):
            count = max(self.counts[side] if isinstance(side, str) else ceil_div(flow.spans[axis], sizes[axis]), 1)
            reaches_end = count * sizes[axis] >= flow.spans[axis]
            if reaches_end or flow.movement.edges[axis] > 0:
                last_shares[axis] = 1 / count
            if reaches_end and axis == 0:
                fetched_rows -= flow.short / count
        return scale * flow.movement.cycles(*sizes, *last_shares) + flow.fetching * fetched_rows


class KernelTime(NamedTuple):
    """Slices follow each other every `period` cycles, and each reaches its consumers a `delay` after its turn.

    The first waits for the `preload` of the constants.
    """

    period: float
    delay: float
    preload: float


@cache
def _ublock_step(
    machine: Tensix, phases: int, left: Format, right: Format, ublock: Pair, u_kt: int
) -> tuple[float, ...]:
    """The cycles to multiply, to reload the sums, and to pack them."""
    arithmetic, tiles = Arithmetic(machine.matrix, phases, FP32), prod(ublock)
    factors = (BF16 if format is FP32 else format for format in (left, right))
    multiply = arithmetic.multiply_cycles(next(factors), next(factors), *ublock, u_kt)
    return multiply, arithmetic.unpack_cycles(FP32, tiles), arithmetic.pack_cycles(FP32, tiles)


def kernel_time(
    profile: Profile,
    machine: Tensix,
    loops: Loops,
    ublock: Pair,
    phases: int,
    constants: Collection[int],
    held: Collection[int],
    shared: Collection[int],
) -> KernelTime:
    """The last three are slots: those that are constant, those of them that stay in L1, and those that are shared."""
    noc, block, steps = machine.noc, loops.block, loops.counts[DEPTH]
    from_bank, near = max(noc.bytes_per_cycle / machine.bank_bytes_per_cycle, 1), round_trip(machine, False)
    reading, preload, trips = [0.0, 0.0], 0.0, 1  # for a block, and for a step
    for flow in profile.loads:
        nbytes, line, latency = loops.nbytes(flow), loops.line(flow), flow.movement.latency
        is_paced_by_bank = flow.slot in constants and flow.movement.tile.moves <= 1  # short runs wait for their issue
        moving = loops.moving(flow, from_bank if is_paced_by_bank else loops.coverage)
        if flow.slot in shared:
            preload += ceil_div(loops.distinct(flow), line) * moving + latency
            moving, latency = nbytes / noc.bytes_per_cycle, near
        elif flow.slot in held:
            count = loops.distinct(flow)
            preload += count * moving + latency + (line > 1) * multicast_cycles(machine, count * nbytes, line)
            continue
        sending = (line > 1) * multicast_cycles(machine, nbytes, line)
        reading[DEPTH in flow.sides] += flow.times * (latency + moving + sending)
        trips = max(trips, flow.times)
    computing = [0.0, 0.0]
    for axes, is_step, cycles in profile.cycles:
        computing[is_step] += cycles * prod(block[axis] for axis in axes)
    if factors := [flow.format for flow in profile.loads if DEPTH in flow.sides]:
        multiply, reload, pack = _ublock_step(machine, phases, factors[0], factors[-1], ublock, block[DEPTH])
        ublocks = block[ROWS] * block[COLUMNS] // prod(ublock)
        computing[1] += ublocks * max(multiply + reload * (steps - 1) / max(steps, 1), pack) + pack
    (load, step_load), (finish, step) = reading, computing
    reader, compute = load + steps * step_load, finish + steps * step
    write = loops.moving(profile.store) + noc.issue_cycles
    signalling = near + _SIGNALS * noc.issue_cycles
    # The reader runs at most two steps ahead, so it may idle while the last step and the epilogue are computed.
    stalled = (steps - 2) * step_load + 2 * step + finish if steps > 2 else 0
    period = max(loops.blocks * max(reader, compute, stalled), loops.blocks * profile.store.times * write + signalling)
    if factors:
        alone = max(steps * step_load + step, step_load + steps * step, reader) + finish
    else:
        alone = loops.blocks * max(reader, compute) + min(reader, compute) / trips
    return KernelTime(period, max(alone + write + signalling - period, 0), preload)

"""One way for an operator to run, with the buffers and the time that it takes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import gcd, inf, prod
from typing import Literal, NamedTuple, TypeAlias

from tilewright.hardware.tensix import Tensix
from tilewright.mesh.kernel_time import Loops, kernel_time
from tilewright.mesh.l1 import Need, usable_l1
from tilewright.mesh.operators import Operator, Pair, Read
from tilewright.mesh.profile import COLUMNS, DEPTH, ROWS, Profile, profile
from tilewright.ops.tensor import ceil_div

Weights: TypeAlias = Literal["resident", "shared", "streamed"]


class WeightStorage(NamedTuple):
    """Weights are `resident` if each core holds all that it needs, `shared` if the cores of a column hold them
    between them, and otherwise `streamed` from DRAM, but for constants of up to `held_bytes`."""

    weights: Weights
    held_bytes: float

    def preloads(self, read: Read) -> bool:
        return read.can_preload and read.nbytes <= self.held_bytes

    def shares(self, read: Read) -> bool:
        return self.weights == "shared" and read.is_weights


IN_L1 = (WeightStorage("resident", inf), WeightStorage("shared", inf))
IN_DRAM = (WeightStorage("streamed", 0),)


class Streaming(NamedTuple):
    """Each matrix is made in `t` slices, down and across; if `is_z_major`, a slice of every matrix before the next.

    The output's buffer holds twice the slices that a consumer `stacks`.
    """

    t: Pair
    is_z_major: bool = False
    stacks: int = 1


class Intake(NamedTuple):
    """For one input, an operand reaches the cores `passes` times, which is `core_bytes` on each."""

    passes: float
    core_bytes: float


@dataclass(frozen=True, eq=False)
class OpModel:
    """For each slice, a core makes one mblock, of ublocks of tiles. A matmul takes `u_kt` tiles of K at a time.

    `shape` is the matrices, rows and columns of the result.
    `split` counts the bands of rows and of columns; it is the `grid`, unless rows must stay whole.
    `limits` are cycles for one input, `needs` one core's buffers, and `intakes` go by the operator's reads.
    A slice reaches its consumers a `delay` after its turn, and the first waits for the `preload` of the constants.
    """

    shape: tuple[int, int, int]
    grid: Pair
    split: Pair
    streaming: Streaming
    mblock: Pair
    ublock: Pair
    u_kt: int
    storage: WeightStorage
    limits: Mapping[str, float]
    needs: Sequence[Need]
    intakes: Sequence[Intake]
    delay: float
    preload: float

    @property
    def store_stages(self) -> int:
        return _store_stages(self.u_kt)

    @property
    def t(self) -> Pair:
        return self.streaming.t

    @cached_property
    def cores(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def cycles(self) -> float:
        return max(self.limits.values())

    @cached_property
    def l1_bytes(self) -> int:
        return sum(need.nbytes for need in self.needs)

    @property
    def kernel_cycles(self) -> float:
        return self.limits["kernel"]

    @property
    def bound(self) -> str:
        return max(self.limits, key=self.limits.__getitem__)

    @property
    def block_tiles(self) -> Pair:
        return self.mblock[0] * self.ublock[0], self.mblock[1] * self.ublock[1]

    @cached_property
    def mblock_tiles(self) -> int:
        return prod(self.block_tiles)

    @cached_property
    def row_slices(self) -> int:
        """The steps in which it makes one input. Slices of columns pass to a consumer together."""
        return self.shape[0] * self.t[0]

    def preloads_weights(self, op: Operator) -> bool:
        """True also of an operator that has none."""
        return all(self.storage.preloads(read) for read in op.reads if read.is_weights)


@cache
def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def bands(read: Read, split: Pair) -> Pair:
    """Into how many bands of rows and of columns the cores divide an operand."""
    _, rows, columns = read.tensor.tiles
    is_whole = read.role == "right" or (rows == 1 and read.role == "side")
    return 1 if is_whole else split[0], 1 if read.role == "left" else min(split[1], columns)


@cache
def _ublock(rows: int, columns: int, most: int) -> Pair:
    shapes = ((a, b) for a in divisors(rows) for b in divisors(columns) if a * b <= most)
    return max(shapes, key=lambda shape: (shape[0] * shape[1], shape[1]))


def fp32_dest_tiles(machine: Tensix) -> int:
    return machine.matrix.dest_tiles // 2


def _store_stages(u_kt: int) -> int:
    """The blocks between the packer and the writer. A matmul's is written while the next is summed."""
    return 1 if u_kt else 2


def profile_of(op: Operator, machine: Tensix) -> Profile:
    least_output = 2 * (op.out.tiles[2] if op.needs_whole_rows else 1) * op.out.tile_bytes
    return profile(op.job.programs, op.tensors, machine, usable_l1(machine) - least_output)


def _needs(op: Operator, kernels: Profile, loops: Loops, storage: WeightStorage, u_kt: int) -> list[Need]:
    """All but the output's. The parts of one operand share the first one's buffers, and input buffers are double."""
    first = {read.slot: index for index, read in reversed(list(enumerate(op.reads)))}
    inputs, weights = Counter[int](), Counter[int]()
    between = kernels.scratch_bytes(loops.block) + _store_stages(u_kt) * loops.nbytes(kernels.store)
    for flow in kernels.loads:
        if flow.slot not in first:  # it is empty
            continue
        index, nbytes = first[flow.slot], loops.nbytes(flow)
        is_held, is_shared = storage.preloads(op.reads[index]), storage.shares(op.reads[index])
        if is_held:
            weights[index] += ceil_div(loops.distinct(flow), loops.line(flow) if is_shared else 1) * nbytes
        if is_shared or not is_held:
            inputs[index] += 2 * nbytes
    return [
        *(Need("input", *each) for each in inputs.items()),
        *(Need("weights", *each) for each in weights.items()),
        Need("intermediate", None, between),
    ]


def _intakes(op: Operator, kernels: Profile, loops: Loops, split: Pair, blocks: int) -> list[Intake]:
    """A core makes so many `blocks` for each input. What is multicast counts once for its line."""
    arriving, sizes = Counter[int](), Counter[int]()
    for flow in kernels.loads:
        arriving[flow.slot] += int(blocks * loops.repeats(flow) * prod(loops.filled(flow)) * flow.movement.tile.nbytes)
    for read in op.reads:
        sizes[read.slot] += read.nbytes
    lines = {"left": split[0], "right": split[1]}
    return [
        Intake(share * lines.get(read.role, prod(split)), share * read.nbytes)
        for read in op.reads
        for share in [arriving[read.slot] / sizes[read.slot]]
    ]


def _transfer_limits(
    op: Operator, machine: Tensix, cores: int, storage: WeightStorage, intakes: Sequence[Intake]
) -> dict[str, float]:
    """A core is counted on to use one NoC each way, and no more banks than there are cores."""
    arriving = streamed = 0.0
    for read, intake in zip(op.reads, intakes, strict=True):
        is_preloaded = storage.preloads(read)
        if not is_preloaded or storage.shares(read):
            arriving += intake.core_bytes
        if read.tensor.is_constant and not is_preloaded:
            streamed += read.nbytes * intake.passes
    return {
        "NoC": max(arriving, op.out.nbytes / cores) / machine.noc.bytes_per_cycle,
        "DRAM": streamed / min(cores, len(machine.dram.banks)) / machine.bank_bytes_per_cycle,
    }


def _waiting_bytes(op: Operator, cores: int, slices: int) -> float:
    """Of the slices on their way in to one core."""
    made = (read for read in op.reads if not read.tensor.is_constant)
    return sum(read.nbytes / cores * min(1, 1 / slices + read.halo) for read in made)


def _depths(op: Operator) -> list[int]:
    """The values of u_kt to try, the deepest first. Only a matmul has one."""
    if op.kind != "matmul":
        return [0]
    return [op.u_kt] if op.u_kt else divisors(op.depth)[::-1]


def models_that_fit(
    op: Operator,
    machine: Tensix,
    grid: Pair,
    split: Pair,
    streaming: Streaming,
    storage: WeightStorage,
    dest_tiles: int,
) -> Iterator[OpModel]:
    """A model for each u_kt that fits in L1, the deepest first. A block is a matmul's mblock, or else a ublock."""
    shared = {read.slot for read in op.reads if storage.shares(read)}
    if storage.weights == "shared" and (not shared or split[0] == 1):
        return
    held = {read.slot for read in op.reads if storage.preloads(read)}
    constants = {read.slot for read in op.reads if read.tensor.is_constant}
    (matrices, rows, columns), cores, t, kernels = op.out.tiles, prod(grid), streaming.t, profile_of(op, machine)
    height, width = ceil_div(rows, split[0]) // t[0], ceil_div(columns, split[1] * t[1])
    if op.kind == "matmul":
        ublock, block = _ublock(height, width, dest_tiles if kernels.has_ublocks else 1), (height, width)
    else:
        ublock = block = _ublock(1, gcd(width, op.job.grain), dest_tiles)
    mblock, slices = (height // ublock[0], width // ublock[1]), matrices * t[0]
    down, across = height // block[0], width // block[1] if COLUMNS in kernels.store.sides else 1
    output = Need("output", None, 2 * streaming.stacks * height * width * op.out.tile_bytes)
    waiting, coverage = _waiting_bytes(op, cores, slices), op.job.busiest_coverage(width * t[1])
    if output.nbytes > (l1_bytes := usable_l1(machine)):
        return
    for u_kt in _depths(op):
        counts = {ROWS: t[0] * down, COLUMNS: t[1] * across, DEPTH: op.depth // u_kt if u_kt else 0}
        lines = (split[1], split[0]) if u_kt else (1, 1)
        loops = Loops({ROWS: block[0], COLUMNS: block[1], DEPTH: u_kt}, counts, down * across, lines, coverage)
        needs = [*_needs(op, kernels, loops, storage, u_kt), output]
        inputs = sum(need.nbytes for need in needs if need.purpose == "input")
        room = l1_bytes - sum(need.nbytes for need in needs) + inputs
        if inputs > room - min(waiting, max(0, room) / 2):  # up to half is left for the edges
            continue
        time = kernel_time(kernels, machine, loops, ublock, op.phases, constants, held, shared)
        intakes = _intakes(op, kernels, loops, split, slices * t[1] * loops.blocks)
        limits = {"kernel": slices * t[1] * time.period, **_transfer_limits(op, machine, cores, storage, intakes)}
        blocking = grid, split, streaming, mblock, ublock, u_kt
        yield OpModel(op.out.shape, *blocking, storage, limits, needs, intakes, time.delay, time.preload)

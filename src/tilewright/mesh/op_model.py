"""One way for an operator to run, with the buffers and the time that it takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf, prod
from typing import Literal, NamedTuple, TypeAlias

from tilewright.hardware.operator_cycles import cycles, elementwise_terms, matmul_terms, operator_weights
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.l1 import Need, usable_l1
from tilewright.mesh.operators import BF16_TILE, Operator, Pair, Read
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

    `split` counts the bands of rows and of columns; it is the `grid`, unless rows must stay whole.
    `limits` are cycles for one input, `needs` one core's buffers, and `intakes` go by the operator's reads.
    """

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

    def row_slices(self, op: Operator) -> int:
        """The steps in which it makes one input. Slices of columns pass to a consumer together."""
        return op.out.tiles[0] * self.t[0]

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


def _band_bytes(read: Read, split: Pair, sharers: int = 1) -> int:
    """Of an operand, on the core that has the most of it."""
    (_, rows, columns), (down, across) = read.tensor.tiles, bands(read, split)
    share = read.nbytes * ceil_div(rows, down) * ceil_div(columns, across) / (rows * columns)
    return read.tensor.in_whole_tiles(max(1, share / sharers))


def _intake(op: Operator, read: Read, split: Pair, t: Pair, is_repeated: bool) -> Intake:
    """A slice of rows needs all of the right operand, and a slice of columns all of the left.

    A broadcast operand that `is_repeated` comes again for every tile of the output.
    """
    if is_repeated:
        nbytes = max(read.nbytes, prod(op.out.tiles) * read.tensor.tile_bytes)
        return Intake(nbytes / read.nbytes, nbytes / prod(split))
    passes: float = t[1] if read.role == "left" else 1
    if read.role == "right":
        (matrices, _, columns), (own_matrices, _, own_columns) = op.out.shape, read.tensor.shape
        passes = t[0] * (matrices * columns / (own_matrices * own_columns) if read.tensor.is_constant else 1)
    return Intake(passes, read.nbytes / prod(bands(read, split)) * passes)


def _own_needs(op: Operator, mblock_tiles: int, ublock_tiles: int, stacks: int) -> Iterator[Need]:
    if op.kind == "matmul" and op.out.tile_bytes != BF16_TILE:  # otherwise partial sums wait in the output's buffer
        yield Need("intermediate", None, mblock_tiles * BF16_TILE)
    elif len(op.work) + (op.kind == "matmul") > 1:  # fused kernels hand ublocks on
        yield Need("intermediate", None, 2 * ublock_tiles * BF16_TILE)
    yield Need("output", None, 2 * stacks * mblock_tiles * op.out.tile_bytes)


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


def _kernel_cycles(op: Operator, machine: Tensix, ublocks: int, ublock: Pair, u_kt: int) -> float:
    """For one mblock. Fused kernels cost only their second term, which is for each tile."""
    fits = operator_weights(machine.architecture)
    fused = sum(count * fits[name][1] for name, count in op.work.items()) * ublocks * prod(ublock)
    if u_kt:
        return fused + cycles(fits["matmul"], matmul_terms(ublocks, *ublock, op.depth // u_kt, u_kt, op.phases))
    return fused + cycles(fits["nop"], elementwise_terms(ublocks, *ublock))


class _Operands(NamedTuple):
    """One core's bytes for an operator's reads, by their index."""

    weights: dict[int, int]
    steps: dict[int, int]  # a matmul's input buffers, for each tile of u_kt
    sides: dict[int, int]  # the other input buffers
    patterns: dict[int, int]  # what a side would take instead, to keep all that it broadcasts


def _operands(op: Operator, split: Pair, storage: WeightStorage, ublock: Pair, width: int) -> _Operands:
    """Input buffers are double. A matmul takes a ublock's rows from the left, and `width` columns from the right."""
    found, (a, b) = _Operands({}, {}, {}, {}), ublock
    for index, read in enumerate(op.reads):
        if storage.preloads(read):
            found.weights[index] = _band_bytes(read, split, split[0] if storage.shares(read) else 1)
            if not storage.shares(read):
                continue
        if read.role in ("left", "right"):
            found.steps[index] = 2 * (a if read.role == "left" else width) * read.tensor.tile_bytes
        else:
            found.sides[index] = 2 * a * b * read.tensor.tile_bytes
            if read.is_broadcast:
                found.patterns[index] = 2 * _band_bytes(read, split)
    return found


def _waiting_bytes(op: Operator, cores: int, slices: int) -> float:
    """Of the slices on their way in to one core."""
    made = (read for read in op.reads if not read.tensor.is_constant)
    return sum(read.nbytes / cores * min(1, 1 / slices + read.halo) for read in made)


def models_that_fit(
    op: Operator,
    machine: Tensix,
    grid: Pair,
    split: Pair,
    streaming: Streaming,
    storage: WeightStorage,
    dest_tiles: int,
) -> Iterator[OpModel]:
    """A model for each u_kt that fits in L1, the deepest first. Spare L1 keeps the patterns of broadcast operands."""
    (matrices, rows, columns), cores, t = op.out.tiles, grid[0] * grid[1], streaming.t
    height, width = ceil_div(rows, split[0]) // t[0], ceil_div(columns, split[1] * t[1])
    ublock = _ublock(height, width, dest_tiles)
    mblock, slices = (height // ublock[0], width // ublock[1]), matrices * t[0]
    weights, steps, sides, patterns = _operands(op, split, storage, ublock, width)
    needs = [*_own_needs(op, height * width, prod(ublock), streaming.stacks)]
    needs += [Need("weights", *each) for each in weights.items()]
    room = usable_l1(machine) - sum(need.nbytes for need in needs) - sum(sides.values())
    room -= int(min(_waiting_bytes(op, cores, slices), max(0, room) / 2))  # up to half is left for the edges
    for u_kt in [op.u_kt] if op.u_kt else reversed(divisors(op.depth)) if op.kind == "matmul" else [0]:
        if (spare := room - u_kt * sum(steps.values())) < 0:
            continue
        kept = patterns if sum(nbytes - sides[index] for index, nbytes in patterns.items()) <= spare else {}
        inputs = {index: u_kt * step for index, step in steps.items()} | sides | kept
        buffers = [Need("input", *each) for each in inputs.items()] + needs
        intakes = [_intake(op, read, split, t, index in patterns and not kept) for index, read in enumerate(op.reads)]
        kernel = slices * t[1] * _kernel_cycles(op, machine, prod(mblock), ublock, u_kt)
        limits = {"kernel": kernel, **_transfer_limits(op, machine, cores, storage, intakes)}
        yield OpModel(grid, split, streaming, mblock, ublock, u_kt, storage, limits, buffers, intakes)

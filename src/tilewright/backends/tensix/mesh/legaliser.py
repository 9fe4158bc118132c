"""The ways in which one operator can run: its grids, slices, blocks, buffers and weights, within L1."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from math import inf, prod
from typing import Literal, NamedTuple, TypeAlias

from tilewright.backends.tensix.mesh.l1 import Need, usable_l1
from tilewright.backends.tensix.mesh.operators import BF16_TILE, Operator, Read
from tilewright.backends.tensix.mesh.options import BUDA_POLICIES, Options
from tilewright.errors import PlanError
from tilewright.hardware.operator_cycles import cycles, elementwise_terms, matmul_terms, operator_weights
from tilewright.hardware.tensix import Tensix
from tilewright.tiling.tensor import ceil_div

Pair: TypeAlias = tuple[int, int]
Weights: TypeAlias = Literal["resident", "shared", "streamed"]
PHASES = 4  # HiFi4, which multiplies every bit of bf16
_MOST_PADDING = 1.15
_FINE_SLICES = 16  # more than this neither shortens the pipeline's fill nor its buffers by much
_NEARLY_AS_FAST = 1.03
_DEEP_ENOUGH = 8  # a larger u_kt gains little, and takes L1 from the edges


class _Storage(NamedTuple):
    """Constants of more than `held_bytes` are streamed."""

    weights: Weights
    held_bytes: float


_IN_L1 = (_Storage("resident", inf), _Storage("shared", inf))
_IN_DRAM = (_Storage("streamed", 0),)


@dataclass(frozen=True, eq=False)
class OpModel:
    """For each matrix of each input, a core makes `t` mblocks, down and across, of ublocks of tiles.

    A matmul takes `u_kt` tiles of K at a time.
    `split` counts the bands of rows and of columns; it is the `grid`, unless rows must stay whole.
    Weights are `resident` if each core holds all that it needs, `shared` if the cores of a column hold them
    between them, and otherwise `streamed` from DRAM, but for constants of up to `held_bytes`.
    `limits` are cycles for one input, and `needs` one core's buffers.
    `operand_bytes` are what one core works on for one input, for each of the operator's reads.
    """

    grid: Pair
    split: Pair
    t: Pair
    mblock: Pair
    ublock: Pair
    u_kt: int
    weights: Weights
    held_bytes: float
    limits: Mapping[str, float]
    needs: Sequence[Need]
    operand_bytes: Sequence[float]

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

    @property
    def mblock_tiles(self) -> int:
        return prod(self.block_tiles)

    def is_preloaded(self, read: Read) -> bool:
        return _can_hold(read) and read.nbytes <= self.held_bytes


def _can_hold(read: Read) -> bool:
    return read.tensor.is_constant and read.role != "table"


def passes(operator: Operator, read: Read, t: Pair) -> float:
    """How often an operand reaches the cores for one input: a slice of rows needs all of the right one, and a slice
    of columns all of the left."""
    if read.role != "right":
        return t[1] if read.role == "left" else 1
    (matrices, _, columns), (own_matrices, _, own_columns) = operator.out.shape, read.tensor.shape
    return t[0] * (matrices * columns / (own_matrices * own_columns) if read.tensor.is_constant else 1)


@cache
def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _divides(bands: int, tiles: int) -> bool:
    """Allowing for a little padding, but not for a band of nothing else."""
    each = ceil_div(tiles, bands)
    return each * (bands - 1) < tiles and each * bands <= _MOST_PADDING * tiles


@cache
def _ublock(rows: int, columns: int, most: int) -> Pair:
    shapes = ((a, b) for a in _divisors(rows) for b in _divisors(columns) if a * b <= most)
    return max(shapes, key=lambda shape: (shape[0] * shape[1], shape[1]))


def _bands(read: Read, split: Pair) -> Pair:
    """Into how many bands of rows and of columns the cores divide an operand."""
    _, rows, columns = read.tensor.tiles
    is_whole = read.role == "right" or (rows == 1 and read.role == "side")
    return 1 if is_whole else split[0], 1 if read.role == "left" else min(split[1], columns)


def _held(read: Read, split: Pair, is_shared: bool) -> int:
    """The bytes of a constant on the core that has the most of it."""
    (_, rows, columns), (down, across) = read.tensor.tiles, _bands(read, split)
    share = read.nbytes * ceil_div(rows, down) * ceil_div(columns, across) / (rows * columns)
    return read.tensor.in_whole_tiles(share / (split[0] if is_shared else 1))


def _blocked(
    op: Operator, machine: Tensix, grid: Pair, split: Pair, t: Pair, storage: _Storage, dest_tiles: int
) -> Iterator[OpModel]:
    """A model for each u_kt that fits, the deepest first."""
    fits, (matrices, rows, columns), cores = operator_weights(machine.architecture), op.out.tiles, grid[0] * grid[1]
    height, width, slices = ceil_div(rows, split[0]) // t[0], ceil_div(columns, split[1] * t[1]), matrices * t[0]
    a, b = _ublock(height, width, dest_tiles)
    ublocks = height * width // (a * b)
    needs, steps = list[Need](), dict[int, int]()  # steps are an operand's bytes for each tile of u_kt
    operand_bytes = [read.nbytes / prod(_bands(read, split)) * passes(op, read, t) for read in op.reads]
    arriving = streamed = waiting = 0.0
    for index, read in enumerate(op.reads):
        tensor, repeats = read.tensor, passes(op, read, t)
        is_held = _can_hold(read) and read.nbytes <= storage.held_bytes
        is_shared = storage.weights == "shared" and read.role == "right"
        if is_held:
            needs.append(Need("weights", index, _held(read, split, is_shared)))
            if not is_shared:
                continue
        elif tensor.is_constant:
            streamed += read.nbytes * repeats
        else:
            waiting += read.nbytes / cores * min(1, 1 / slices + read.halo)
        arriving += operand_bytes[index]
        if read.role in ("left", "right"):
            steps[index] = 2 * (a if read.role == "left" else width) * tensor.tile_bytes
        else:
            needs.append(Need("input", index, 2 * a * b * tensor.tile_bytes))
    if op.kind == "matmul" and op.out.tile_bytes != BF16_TILE:  # otherwise partial sums wait in the output's buffer
        needs.append(Need("intermediate", None, height * width * BF16_TILE))
    elif len(op.work) + (op.kind == "matmul") > 1:  # fused kernels hand ublocks on
        needs.append(Need("intermediate", None, 2 * a * b * BF16_TILE))
    needs.append(Need("output", None, 2 * height * width * op.out.tile_bytes))
    room = usable_l1(machine) - sum(need.nbytes for need in needs)
    if room < 0:
        return
    room -= int(min(waiting, room / 2))  # for slices on their way in
    fused = sum(count * fits[name][1] for name, count in op.work.items()) * height * width
    transfers = {
        "NoC": max(arriving, op.out.nbytes / cores) / machine.noc.bytes_per_cycle,
        "DRAM": streamed / min(cores, len(machine.dram.banks)) / machine.bank_bytes_per_cycle,
    }
    depths = [u_kt for u_kt in reversed(_divisors(op.depth)) if u_kt * sum(steps.values()) <= room]
    for u_kt in depths if op.kind == "matmul" else [0]:
        if u_kt:
            kernel = cycles(fits["matmul"], matmul_terms(ublocks, a, b, op.depth // u_kt, u_kt, PHASES))
        else:
            kernel = cycles(fits["nop"], elementwise_terms(ublocks, a, b))
        limits = {"kernel": slices * t[1] * (fused + kernel), **transfers}
        buffers = [Need("input", index, u_kt * step) for index, step in steps.items()] + needs
        yield OpModel(grid, split, t, (height // a, width // b), (a, b), u_kt, *storage, limits, buffers, operand_bytes)


def _best_blocking(op: Operator, machine: Tensix, grid: Pair, split: Pair) -> list[OpModel]:
    """One, if any fits. Columns are sliced only if they must be, and weights stay in L1 if they can.

    Of blockings that are nearly as fast, finer slices of rows make a shorter pipeline.
    """

    def deepest(t: Pair, storage: _Storage) -> OpModel | None:
        models = _blocked(op, machine, grid, split, t, storage, machine.matrix.dest_tiles)
        return next((model for model in models if model.u_kt <= _DEEP_ENOUGH), None)

    matrices, rows, columns = op.out.tiles
    widths = 1 if op.needs_whole_rows else ceil_div(columns, split[1]).bit_length()
    for across, kinds in product((1 << power for power in range(widths)), (_IN_L1, _IN_DRAM)):
        trials = product(_divisors(ceil_div(rows, split[0])), kinds)
        if models := [model for down, kind in trials if (model := deepest((down, across), kind))]:
            limit = _NEARLY_AS_FAST * min(model.cycles for model in models)
            good = (model for model in models if model.cycles <= limit)
            return [max(good, key=lambda model: (min(matrices * model.t[0], _FINE_SLICES), -model.t[0]))]
    return []


def _every_blocking(op: Operator, machine: Tensix, grid: Pair, split: Pair, preloads: bool) -> Iterator[OpModel]:
    """As TT-BUDA lists them: whole, in bands of rows or in bands of columns, and with each u_kt.

    If L1 overflows, constants are streamed, the biggest first, and then the ublock is halved.
    Spare L1 makes shared weights resident.
    """
    (_, rows, columns), most = op.out.tiles, machine.matrix.dest_tiles
    streams = [(down, 1) for down in _divisors(ceil_div(rows, split[0]))]
    if not op.needs_whole_rows:
        streams += [(1, across) for across in _divisors(ceil_div(columns, split[1]))[1:]]
    smaller = sorted({read.nbytes for read in op.reads if _can_hold(read)}, reverse=True)[1:]
    partly = [(_Storage("streamed", nbytes),) for nbytes in smaller]
    preferences: Sequence[Sequence[_Storage]] = [_IN_L1, *partly, _IN_DRAM] if preloads else [_IN_DRAM]
    for t in streams:
        for halvings, kinds in product(range(most.bit_length()), preferences):
            by_depth: dict[int, OpModel] = {}
            for kind in kinds:
                for model in _blocked(op, machine, grid, split, t, kind, most >> halvings):
                    by_depth.setdefault(model.u_kt, model)
            if by_depth:
                yield from by_depth.values()
                break


def _models(op: Operator, machine: Tensix, options: Options) -> Iterator[OpModel]:
    """TT-BUDA's policies choose among blockings too. The others choose among grids, each at its best."""
    (_, rows, columns), (height, width) = op.out.tiles, machine.grid
    for r, c in product(range(1, height + 1), range(1, width + 1)):
        split = (r * c, 1) if op.needs_whole_rows else (r, c)
        if _divides(split[0], rows) and _divides(split[1], columns):
            every = _every_blocking(op, machine, (r, c), split, preloads=options.microbatch > 1)
            listed = list(every) if options.policy in BUDA_POLICIES else []
            yield from listed or _best_blocking(op, machine, (r, c), split)


def legalise(operators: Sequence[Operator], machine: Tensix, options: Options) -> dict[Operator, Sequence[OpModel]]:
    """Each operator's models, from the fewest cores up. Operators that are alike share theirs."""
    known: dict[object, list[OpModel]] = {}
    legal: dict[Operator, Sequence[OpModel]] = {}
    for op in operators:
        reads = tuple((r.tensor.shape, r.tensor.dtype, r.tensor.is_constant, *r[1:]) for r in op.reads)
        key = (op.kind, op.out.shape, op.out.dtype, op.depth, op.needs_whole_rows, reads, *op.work.items())
        if key not in known:
            known[key] = sorted(_models(op, machine, options), key=lambda model: (model.cores, model.cycles))
        legal[op] = models = known[key]
        if not models:
            shape = "x".join(map(str, op.out.shape))
            raise PlanError(f"{op.name} makes {shape}, and no grid holds a slice of that in L1; use shorter rows")
        if grid := options.grid.get(op.name):
            legal[op] = [model for model in models if model.grid == grid]
            if not legal[op]:
                choices = ", ".join(f"{r}x{c}" for r, c in sorted({model.grid for model in models}))
                raise PlanError(f"{op.name} cannot have grid {grid[0]}x{grid[1]}; its legal grids are {choices}")
    return legal

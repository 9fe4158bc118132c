"""The choices worth pricing."""

from collections.abc import Iterator
from itertools import product
from typing import TypeVar

from msgspec.structs import replace

from tilewright.backends.cpu.amx.microkernel import microtile_side
from tilewright.backends.cpu.amx.schedule import suits_amx
from tilewright.backends.cpu.amx.tiles import DEPTH
from tilewright.backends.cpu.blocked.conv_schedule import joins_columns, suits_winograd, winograd_tiles
from tilewright.backends.cpu.blocked.cost import STREAMS
from tilewright.backends.cpu.blocked.winograd import OUTPUTS, POINTS
from tilewright.backends.cpu.choices import (
    AmxConvChoices,
    AmxIntegerChoices,
    AmxMatmulChoices,
    CpuChoices,
    DepthwiseChoices,
    DotChoices,
    GemmChoices,
    ImplicitGemmChoices,
    IntegerChoices,
    MatmulChoices,
    PlanarChoices,
    StreamingChoices,
    WinogradChoices,
)
from tilewright.backends.cpu.integer.kernel import finished_columns
from tilewright.backends.cpu.integer.schedule import has_amx_bytes
from tilewright.backends.cpu.integer.words import Words
from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.backends.cpu.prepack import panel_widths
from tilewright.backends.cpu.quantized.schedule import rows_beside_codes
from tilewright.backends.cpu.schedule import factor_dtype, lanes_of
from tilewright.dtypes import accumulator
from tilewright.hardware.machine import Cpu
from tilewright.ops.coding import PANEL
from tilewright.ops.contraction import Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning.padding import preferred_pitch

Family = TypeVar("Family", bound=GemmChoices)

_TASK_FLOPS = 1 << 31  # a task ends within tens of milliseconds, so that Ctrl-C and idle threads need not wait
_MOST_DEPTH = 2048  # longer chains of additions lose accuracy
_LOAD_BOUND = 4  # kernels that wait for memory take about this many times longer for each flop
_SMALL_L2 = 512 << 10
_FEW = 256  # rows: above this, packing the other operand costs next to nothing


def _even_block(extent: int, most: int, multiple: int, ways: int = 1) -> int:
    """The size that cuts `extent` into equal blocks of at most about `most`, in a count that `ways` divides."""
    extent = max(extent, 1)
    most = extent if extent <= most else max(most - most % multiple, multiple)
    return round_up(ceil_div(extent, round_up(ceil_div(extent, most), ways)), multiple)


def _teams(machine: Cpu, flops: int, batch: int = 1) -> Iterator[tuple[int, int, int]]:
    """Threads, and how many blocks they need along m and along n."""
    # Each thread should get more work than it takes to wake.
    worthwhile = int(flops / (machine.wake_seconds * machine.clock_hz * machine.fma_bytes_per_cycle / 8))
    threads = max(1, min(machine.cores, worthwhile))
    if threads == 1 or worthwhile < 16 * threads:
        yield 1, 1, 1
    ways = ceil_div(threads, max(batch, 1))
    if threads > 1:
        yield threads, ceil_div(4 * threads, max(batch, 1)), 1
        # Of many cores some are always slow, and smaller blocks let the others take their share.
        for blocks in (ways, 2 * ways, 4 * ways) if threads > 2 else (ways,):
            yield from ((threads, down, blocks // down) for down in range(1, blocks + 1) if blocks % down == 0)


def _load_bound_threads(machine: Cpu, problem: Contraction) -> list[int]:
    """The numbers of threads worth trying in a kernel that waits for memory, fewest first."""
    return sorted({threads for threads, _, _ in _teams(machine, _LOAD_BOUND * problem.flops)})


def _microtiles(machine: Cpu, problem: Contraction, m: int, n: int) -> Iterator[tuple[int, int]]:
    """Of each width, the height that wastes the least."""
    widths = panel_widths(machine, problem.dtype)
    if isinstance(problem, Matmul) and 0 < m <= 2 and n > problem.b.panel > 0 and not problem.b.coding:
        yield m, 2 * problem.b.panel  # so few rows wait for memory, which gives a core a third more in two streams
    if len(widths) > 2 and isinstance(problem, Matmul) and not problem.b.panel:
        widths.insert(1, 3 * widths[-1])
    for nr in widths:
        if nr == widths[-1] or 2 * n > nr:
            most = 6 if nr == widths[0] else 8
            # A pass over a panel has a cost of its own, and under four rows cannot hide their loads.
            yield min(range(most, 0, -1), key=lambda mr: ceil_div(m, mr) * (mr + 0.35 + 0.5 * (mr < 4))), nr
            if nr == widths[0] and n % nr == 0 and (machine.cores <= 2 or n % (nr * machine.cores) == 0):
                return


def _blocks(
    family: type[Family], machine: Cpu, problem: Contraction, m: int, n: int, k: int, taps: int = 1, **flags: bool
) -> Iterator[Family]:
    size, lanes = factor_dtype(problem, machine).itemsize, lanes_of(machine, problem.dtype)
    room, sum_size = machine.l2.nbytes // 2 // size, accumulator(problem.dtype).itemsize
    for (mr, nr), (threads, down, across) in product(
        _microtiles(machine, problem, m, n), _teams(machine, problem.flops, problem.extents[0])
    ):
        # So deep that the rows stay in L1, or that all of this thread's columns stay in L2, or that one panel does.
        in_l1, columns = machine.l1.nbytes // 16 // size, round_up(max(ceil_div(n, across), 1), nr)
        depths = {min(_MOST_DEPTH, max(in_l1, room // width)) for width in (room, columns, nr)}
        if machine.l2.nbytes <= _SMALL_L2 and m >= _FEW // 2:
            depths.add(in_l1 // 2)  # for more columns, over which to spread the packing of a
        for most_depth in sorted(depths if flags.get("pack_b", True) else {STREAMS, 4 * STREAMS, *depths}):
            kc = _even_block(k, most_depth // taps, lanes if most_depth >= lanes * taps else 1)
            nc = _even_block(n, room // (kc * taps), nr, across)
            waiting_rows = SCRATCH_BYTES // 2 // (nc * sum_size) if k > kc else m  # whose sums wait between depths
            most_rows = min(waiting_rows, _TASK_FLOPS // (nc * max(k * taps, 1)))
            mc = _even_block(m, max(most_rows, 4 * _FEW), mr, down)
            yield family(mr, nr, mc, nc, kc, threads, **flags)


def _amx_blocks(
    machine: Cpu, problem: Contraction, m: int, n: int, k: int, taps: int = 1
) -> Iterator[tuple[int, int, int, int, int, int]]:
    """mr, nr, mc, nc, kc and threads."""
    mr, nr = microtile_side(m), microtile_side(n)
    teams = _teams(machine, problem.flops // 4 + 8 * problem.least_bytes, problem.extents[0])
    room = machine.l2.nbytes // 4  # for a block of b: with half of L2, deep products were up to a third slower
    for (threads, down, across), most_depth in product(teams, (512, 1024, 2048, 4096)):
        kc = _even_block(k, most_depth // taps, DEPTH)
        nc = _even_block(n, room // (2 * kc * taps), nr, across)
        for waiting_bytes in machine.l2.nbytes // 4, SCRATCH_BYTES // 2:
            most_rows = min(waiting_bytes // (4 * nc) if k > kc else m, 8 * _TASK_FLOPS // (nc * max(k * taps, 1)))
            yield mr, nr, _even_block(m, max(most_rows, mr), mr, down), nc, kc, threads


def _streaming(problem: Matmul, machine: Cpu) -> Iterator[StreamingChoices]:
    (batch, m, n, k), lanes = problem.extents, lanes_of(machine, problem.dtype)
    for vectors, (threads, down, across) in product((4, 2), _teams(machine, _LOAD_BOUND * problem.flops, batch)):
        nc = _even_block(n, _TASK_FLOPS // 16 // max(m * k, 1), PANEL, down * across)
        if m < 4 * lanes:
            for most in rows_beside_codes(machine, vectors), machine.vector_registers // vectors - 2:
                yield StreamingChoices(_even_block(m, min(most, 6), 1), vectors * lanes, max(m, 1), nc, threads)


def for_integers(problem: Matmul, machine: Cpu) -> Iterator[IntegerChoices]:
    batch, m, n, k = problem.extents
    room = machine.l2.nbytes // 2 // (4 * Words.on(machine).panel_rows(k))
    heights = dict.fromkeys(_even_block(m, most, 1) for most in (6, 5, 4))
    microtiles = [(IntegerChoices, mr, nr) for mr in heights for nr in panel_widths(machine, problem.dtype)]
    if has_amx_bytes(machine):
        microtiles.append((AmxIntegerChoices, microtile_side(m), microtile_side(n)))
    for (family, mr, nr), (threads, down, across) in product(microtiles, _teams(machine, problem.flops, batch)):
        nc = _even_block(n, room, finished_columns(Words.on(machine), nr), across)
        yield family(mr, nr, _even_block(m, _TASK_FLOPS // (nc * max(k, 1)), mr, down), nc, threads)


def for_matmul(problem: Matmul, machine: Cpu) -> Iterator[CpuChoices]:
    if problem.b.coding:
        yield from _streaming(problem, machine)
    yield from _for_whole_depth(problem, machine)
    batch, m, n, k = problem.extents
    if suits_amx(problem, machine):
        for swap in (False,) if problem.b.panel else (False, True):
            for blocks in _amx_blocks(machine, problem, *((n, m) if swap else (m, n)), k):
                yield from (AmxMatmulChoices(*blocks, swap=swap, pack_a=pack_a) for pack_a in (False, True))
    threads = max(_load_bound_threads(machine, problem))
    if threads > 1 and batch == 1 and not problem.b.panel and m * n * threads <= _FEW**2 and k >= _FEW * threads:
        a, b = (replace(tensor, shape=(*tensor.shape[:3], k // threads)) for tensor in problem.tensors[:2])
        for choices in _for_whole_depth(replace(problem, a=a, b=b), replace(machine, cores=1)):
            yield replace(choices, threads=threads, split_k=threads)


def _panel_by_panel(problem: Matmul, machine: Cpu, plain: list[MatmulChoices]) -> list[MatmulChoices]:
    """While `a` stays in the cache, a task is best one prepacked panel, under which the next is fetched."""
    (_, m, n, k), a, b = problem.extents, problem.a, problem.b
    is_in_place = a.dtype is accumulator(a.dtype) and a.is_contiguous_along(-1)
    if not b.panel or b.coding or not is_in_place or n < 4 * machine.cores * b.panel or k < _FEW // 2:
        return []
    most_rows = min(2 * _FEW, min(4 * machine.l2.nbytes, machine.l3_bytes // 4) // (k * a.dtype.itemsize))
    # A small L2 holds few columns of a deep b, so that there several blocks of rows are better taken in this way too.
    is_cramped = machine.l2.nbytes <= _SMALL_L2 and k >= 4 * _FEW and most_rows >= _FEW // 4
    least_rows = 3 if b.distinct_bytes > 2 * machine.l2.nbytes else 7  # a lone pass gains only if b comes from afar
    if m < least_rows or (m > most_rows and not is_cramped) or plain[0].nr != b.panel:
        return []
    mr, kc = plain[0].mr, _even_block(k, _MOST_DEPTH, lanes_of(machine, problem.dtype))
    return [MatmulChoices(mr, b.panel, _even_block(m, most_rows, mr), b.panel, kc, max(c.threads for c in plain))]


def blocked(problem: Matmul, machine: Cpu) -> Iterator[MatmulChoices]:
    return _blocks(MatmulChoices, machine, problem, *problem.extents[1:])


def _for_whole_depth(problem: Matmul, machine: Cpu) -> Iterator[CpuChoices]:
    batch, m, n, k = problem.extents
    lanes, size = lanes_of(machine, problem.dtype), accumulator(problem.dtype).itemsize
    plain = list(blocked(problem, machine))
    if by_panels := _panel_by_panel(problem, machine, plain):
        yield from by_panels
        return

    def and_repacked(in_place: list[MatmulChoices], rows: Tensor) -> Iterator[MatmulChoices]:
        yield from in_place
        if preferred_pitch(machine, rows.dtype, abs(rows.strides[2]), m, n).pad_bytes:
            yield from (replace(choices, pack_a=True) for choices in in_place)  # onto a pitch that spreads them

    yield from and_repacked(plain, problem.a)
    if problem.b.panel:
        return
    if m < _FEW * (1 if machine.cores <= 2 else 4) or not (
        problem.out.is_contiguous_along(-1) and problem.a.is_contiguous_along(-1)
    ):
        yield from and_repacked([*_blocks(MatmulChoices, machine, problem, n, m, k, swap=True)], problem.b)
    for swap, rows, columns, streamed in ((False, m, n, problem.b), (True, n, m, problem.a)):
        if rows < _FEW and streamed.is_contiguous_along(-2):
            yield from _blocks(MatmulChoices, machine, problem, rows, columns, k, swap=swap, pack_b=False)
        if rows < 2 * lanes:
            mr = _even_block(rows, machine.vector_registers // 8, 1)
            mc = _even_block(rows, machine.l2.nbytes // 2 // (max(k, 1) * size), mr)
            for threads, down, across in _teams(machine, _LOAD_BOUND * problem.flops, batch):
                if threads > 2 and batch * down * across < 4 * threads:
                    continue  # in so short a job, one late core would hold up the rest
                # Of two threads that read from the caches, one that steals a task loses more than it gains.
                is_cached = threads == 2 and problem.least_bytes <= machine.l3_bytes * 3 // 4
                ways = min(down * across, threads) if is_cached else down * across
                nc = _even_block(columns, _TASK_FLOPS // 16 // (mc * max(k, 1)), 4, ways)
                yield DotChoices(mr, mc, round_up(nc, lanes), threads, swap=swap)


def for_conv(problem: Conv, machine: Cpu) -> Iterator[CpuChoices]:
    (_, m, n, k), (r, s) = problem.extents, problem.b.shape[2:]
    taps = r if joins_columns(problem, machine) else r * s
    yield from _blocks(ImplicitGemmChoices, machine, problem, m, n, k // taps, taps)
    if suits_amx(problem, machine):
        yield from (AmxConvChoices(*blocks) for blocks in _amx_blocks(machine, problem, m, n, k // taps, taps))
    if suits_winograd(problem):
        yield from _for_winograd(problem, machine)


def _for_winograd(problem: Conv, machine: Cpu) -> Iterator[CpuChoices]:
    (groups, _, n, _), tiles, channels = problem.extents, winograd_tiles(problem), problem.b.shape[1]
    size, lanes = accumulator(problem.dtype).itemsize, lanes_of(machine, problem.dtype)
    for (mr, nr), (threads, down, across), share in product(
        _microtiles(machine, problem, tiles, n), _teams(machine, problem.flops, groups), (2, 4)
    ):
        room = machine.l2.nbytes // share // size // POINTS
        kc = _even_block(channels, min(room // nr, 8 * lanes), lanes)
        nc = _even_block(n, room // kc, nr, across)
        most_tiles = min(SCRATCH_BYTES // 2 // (OUTPUTS * nc * size), _TASK_FLOPS // (POINTS * nc * max(channels, 1)))
        yield WinogradChoices(mr, nr, _even_block(tiles, most_tiles, mr, down), nc, kc, threads)


def for_planar(problem: Conv, machine: Cpu) -> Iterator[CpuChoices]:
    (groups, _, filters, depth), (images, _, height, width) = problem.extents, problem.out.shape
    lanes = lanes_of(machine, problem.dtype)
    for most_vectors, threads in product((2, 4), _load_bound_threads(machine, problem)):
        nc = _even_block(width, most_vectors * lanes, lanes)
        mr = _even_block(filters, min(8, (machine.vector_registers - 1) // (nc // lanes) - 1), 1)
        ways = ceil_div(4 * threads, max(images * groups, 1)) if threads > 1 else 1
        rows = _even_block(height, _TASK_FLOPS // _LOAD_BOUND // max(filters * depth * width, 1), 1, ways)
        yield PlanarChoices(mr, rows * width, nc, threads)


def for_depthwise(problem: Conv, machine: Cpu) -> Iterator[CpuChoices]:
    (images, channels, height, columns), width = problem.out.shape, problem.b.shape[1]
    lanes = lanes_of(machine, problem.dtype)
    for vectors, pixels, threads in product((3, 2, 1), (7, 6, 4, 3, 2, 1), _load_bound_threads(machine, problem)):
        if vectors == 1 or (vectors * width <= 4 and vectors * lanes <= channels):
            rows = _even_block(images * height, _TASK_FLOPS // 64 // max(channels * columns, 1), 1, threads)
            yield DepthwiseChoices(pixels, vectors * lanes, rows * columns, threads)

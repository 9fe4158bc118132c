"""What the blocked kernel costs one thread."""

from tilewright.backends.cpu.blocked.loops import TaskSizes
from tilewright.backends.cpu.blocked.microkernel import Code
from tilewright.backends.cpu.blocked.winograd import OUTPUTS, POINTS, TAPS
from tilewright.backends.cpu.epilogue import instructions
from tilewright.backends.cpu.schedule import core_bandwidth, fma_cycles, l2_bytes_per_cycle
from tilewright.hardware.machine import Cpu
from tilewright.ops.contraction import Contraction
from tilewright.ops.tensor import ceil_div

# In cycles.
_MICROTILE, _TAP, _TASK = 100, 12, 300
_REREAD = 150  # of a shallow microtile whose panel is read in place yet again
_COPY_VECTOR, _TRANSPOSE_VECTOR, _SINGLE_ELEMENT = 4, 7, 1.5
_LOOP_OVERHEAD = 2.0  # of each step: counting, and prefetching
_INTERLEAVE = 1.5  # two vectors of bf16, between the FMAs
_EVICTED = 0.35  # of each step
_STRIDED = 0.7  # the same, where a panel of a wide b is read in place
_THRASHED, _FEW_WAYS = 0.3, 3  # of a step's time, where the rows of a leave the panel so few ways of an L1 set
_PART_PANEL = 0.3  # of the time to fetch b, where a single pass takes only some columns of each prepacked panel
STREAMS = 8  # as many rows as the hardware prefetches side by side
_TRANSFORM = 70  # 16 vectors, to or from Winograd's domain
_UNHIDDEN = 0.7  # the share of prefetched traffic that delays the FMAs even so
_SHARED_LINE_SECONDS = 50e-9


def _step(machine: Cpu, code: Code) -> float:
    vectors, from_l2 = code.nr // code.lanes, code.nr * code.forms[1].dtype.itemsize / l2_bytes_per_cycle(machine)
    # Two broadcasts, or one whole vector, load in the time of one FMA.
    fmas = fma_cycles(machine, code.mr * vectors, code.mr // 2 + vectors)
    if code.pairs:
        fmas = (fmas + _INTERLEAVE * vectors * (not code.interleaves)) / 2
    return max(fmas, from_l2) + _LOOP_OVERHEAD + 0.1 * from_l2


def _finish(code: Code, in_registers: bool) -> float:
    """For each vector of the output."""
    scattered = code.lanes * _SINGLE_ELEMENT * sum(form.strides[-1] is None for form in code.forms[2:])
    return (1 if in_registers else 5) + len(code.forms) - 2 + instructions(code.epilogue) + scattered


def _whole_block(code: Code, size: TaskSizes[int]) -> float:
    """Its microtiles."""
    panels = min(size.nc / code.nr, ceil_div(size.n, code.nr) - code.halves_last_panel / 2)
    return min(size.mc / code.mr, ceil_div(size.m, code.mr) * 1.0) * panels


def false_sharing(code: Code, size: TaskSizes[int], threads: int) -> float:
    """The seconds lost where blocks meet within a line of one output matrix."""
    down, across = ceil_div(size.m, size.mc), ceil_div(size.n, size.nc)
    seams = size.n * (down - 1) if code.forms[2].strides[-2] == 1 else size.m * (across - 1)
    if code.streams_b:  # a thread's panels are neighbours
        seams = size.m * (threads - 1)
    return max(seams, 0) * _SHARED_LINE_SECONDS * (threads > 1)


def limits(
    problem: Contraction, machine: Cpu, code: Code, size: TaskSizes[int], threads: int, crowding: float
) -> dict[str, float]:
    (a, b), batch = code.forms[:2], problem.extents[0]
    itemsize, vectors = code.dtype.itemsize, code.nr // code.lanes
    down, across, depths = ceil_div(size.m, size.mc), ceil_div(size.n, size.nc), max(1, ceil_div(size.k, size.kc))
    passes, depth, sums = ceil_div(size.m, code.mr), size.k * size.taps, code.mr * vectors
    microtiles = batch * passes * (ceil_div(size.n, code.nr) - code.halves_last_panel / 2)
    bandwidth = core_bandwidth(machine, problem.least_bytes, threads)

    # Rows of a that take over half of L1, or of one of its sets, are evicted by the panels that stream past them.
    evicted = max(crowding, code.mr * size.kc * code.factors.itemsize / machine.l1.nbytes) > 0.5
    step = _step(machine, code) * max(1, crowding) ** 2 + _EVICTED * evicted
    step *= 1 + _THRASHED * ((1 - crowding) * machine.l1.ways <= _FEW_WAYS)
    b_in_place = not (code.pack_b or b.panel)
    if b_in_place and size.kc > 4 * STREAMS:
        step *= 1 + _STRIDED * min(1, size.n / code.nr / STREAMS)
    finish = _finish(code, code.finishes_in_registers)
    cycles = depth * step + depths * (_MICROTILE + _TAP * size.taps) + sums * (3 * (depths - 1) + finish)
    cycles += _REREAD * (b_in_place and size.k <= 4 * STREAMS and passes > 2)
    if batch * down * across * 1.0 <= threads:  # all wait for a whole block, however little the last one holds
        microtiles = max(microtiles, batch * down * across * _whole_block(code, size))
    multiply = (microtiles * cycles + batch * down * across * _TASK) / machine.clock_hz

    # Packing waits for its source, unless that is dense rows of a. All else is fetched while the FMAs run.
    packing = streaming = 0.0
    operands = (a, size.m * size.k, across, code.pack_a, -1), (b, size.n * depth, down, code.pack_b, -2)
    for form, matrix, readings, is_packed, along in operands:
        nbytes = problem.b.distinct_bytes if form.coding else matrix * form.dtype.itemsize
        elements = batch * matrix * readings
        fetch = batch * nbytes * (1 / bandwidth + (readings - 1) / core_bandwidth(machine, nbytes, threads))
        if is_packed:
            dense = [stride == 1 for stride in form.strides[-2:]]
            each = _COPY_VECTOR if dense[along] else _TRANSPOSE_VECTOR if any(dense) else 3 * code.lanes
            packing += elements / code.lanes * each / machine.clock_hz
        if is_packed and not (along == -1 and form.strides[-1] == 1):
            packing += fetch
        else:
            streaming += fetch
    if code.nr < b.panel and passes == 1:
        streaming += _PART_PANEL * fetch
    packing += code.interleaves * batch * down * size.n * depth / code.lanes * _COPY_VECTOR / machine.clock_hz
    is_near = code.prefetch_b or problem.least_bytes <= machine.l3_bytes // 4
    if b_in_place and size.n > code.nr and size.kc > STREAMS * (4 if is_near else 1):
        # Too many rows of b for the hardware to prefetch: each is a miss of its own.
        packing += fetch * (1 + 0.25 * passes / max(down, 1))
    waiting = 2 * (depths - 1) * batch * size.m * size.n * itemsize
    streaming += waiting / core_bandwidth(machine, size.mc * size.nc * itemsize, threads)
    streaming += problem.out.distinct_bytes / bandwidth
    memory = max(streaming - multiply, 0) + _UNHIDDEN * streaming + batch * false_sharing(code, size, threads)
    return {"FMA units": multiply, "packing": packing, "memory": memory}


def winograd_limits(
    problem: Contraction, machine: Cpu, code: Code, size: TaskSizes[int], threads: int
) -> dict[str, float]:
    down, across, depths = ceil_div(size.m, size.mc), ceil_div(size.n, size.nc), max(1, ceil_div(size.k, size.kc))
    microtiles, vectors = POINTS * ceil_div(size.m, code.mr) * ceil_div(size.n, code.nr), ceil_div(size.n, code.lanes)
    multiply = microtiles * (size.k * _step(machine, code) + depths * (_TAP + 2 * code.mr * code.nr // code.lanes))
    filters = down * size.k * vectors * (_TRANSFORM + TAPS * 2 * _TRANSPOSE_VECTOR * code.pack_b)
    tiles = across * size.m * (ceil_div(size.k, code.lanes) * _TRANSFORM + depths * _MICROTILE)
    products = size.m * vectors * (depths * _TRANSFORM + OUTPUTS * _finish(code, in_registers=False))
    moved = problem.b.distinct_bytes * down + problem.a.distinct_bytes * across + problem.out.distinct_bytes * depths
    seconds = problem.extents[0] / machine.clock_hz
    return {
        "FMA units": multiply * seconds,
        "transforms": (filters + tiles + products) * seconds,
        "memory": 0.5 * moved / core_bandwidth(machine, problem.least_bytes, threads),
    }

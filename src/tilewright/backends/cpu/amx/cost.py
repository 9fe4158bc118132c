"""What the AMX kernel costs one thread."""

from tilewright.backends.cpu.amx.tiles import DEPTH, SIDE
from tilewright.backends.cpu.blocked.cost import false_sharing
from tilewright.backends.cpu.blocked.loops import TaskSizes
from tilewright.backends.cpu.blocked.microkernel import Code
from tilewright.backends.cpu.epilogue import instructions
from tilewright.backends.cpu.launch import LINE_BYTES
from tilewright.backends.cpu.schedule import core_bandwidth
from tilewright.hardware.machine import Cpu
from tilewright.ops.contraction import Contraction
from tilewright.ops.tensor import ceil_div

FLOPS_PER_CYCLE = 1024
# In cycles, fitted on an Emerald Rapids.
_PRODUCT = 45.0  # of one pair of tiles, as measured with all cores busy; 16 at best
_LOADED_ROW = 3.2  # of a tile that comes from L2
MICROTILE = 250.0  # to start and end one
_FINISH, _TURN = 6.0, 5.0  # a vector of sums
PACK, COPY = 5.0, 4.0  # a line of b, and one of a
_STRIP_ROW = 10.0  # for the hardware's prefetcher to notice it
_UNHIDDEN = 0.8  # the share of prefetched traffic that delays the products even so
_UNHIDDEN_PACKING = 0.5  # the share of the wait for b that transposing it does not hide


def product_cycles(mr: int, nr: int, steps: float, is_a_in_l1: bool) -> float:
    return steps * max(_PRODUCT * mr * nr / SIDE**2, _LOADED_ROW * (nr + mr * (not is_a_in_l1)))


def limits(
    problem: Contraction, machine: Cpu, code: Code, size: TaskSizes[int], threads: int, crowding: float
) -> dict[str, float]:
    batch, itemsize = problem.extents[0], problem.dtype.itemsize
    down, across, depths = ceil_div(size.m, size.mc), ceil_div(size.n, size.nc), max(1, ceil_div(size.k, size.kc))
    strips, steps = batch * ceil_div(size.m, code.mr), ceil_div(size.k, DEPTH) * size.taps
    microtiles, squares = strips * ceil_div(size.n, code.nr), code.mr * code.nr // SIDE**2
    in_l1 = code.mr * size.kc * size.taps * itemsize <= machine.l1.nbytes * 0.7 and crowding <= 1
    products = product_cycles(code.mr, code.nr, steps, in_l1)
    finish = squares * SIDE * (_FINISH + instructions(code.epilogue) + _TURN * (code.forms[2].strides[-1] != 1))
    multiply = microtiles * (products + depths * MICROTILE + finish) / machine.clock_hz

    bandwidth = core_bandwidth(machine, problem.least_bytes, threads)
    a_bytes, b_bytes = (batch * rows * size.k * itemsize for rows in (size.m, size.n * size.taps))
    fetch_a, fetch_b = (
        nbytes * (1 / bandwidth + (readings - 1) / core_bandwidth(machine, nbytes, threads))
        for nbytes, readings in ((a_bytes, across), (b_bytes, down))
    )
    rows_of_a = strips * across * code.mr
    copies = b_bytes * down / LINE_BYTES * PACK + rows_of_a * (code.pack_a * steps * COPY + depths * _STRIP_ROW)
    block_bytes = size.nc * (4 * size.mc + itemsize * size.kc * size.taps)
    waiting = 8 * (depths - 1) * batch * size.m * size.n / core_bandwidth(machine, block_bytes, threads)
    streaming = fetch_a + waiting + problem.out.distinct_bytes / bandwidth
    sharing = batch * false_sharing(code, size, threads)
    return {
        "AMX": multiply,
        "packing": _UNHIDDEN_PACKING * fetch_b + copies / machine.clock_hz,
        "memory": max(streaming - multiply, 0) + _UNHIDDEN * min(streaming, multiply) + sharing,
    }

"""What the blocked kernel costs one thread."""

from tilewright.backends.cpu.blocked.loops import Sizes
from tilewright.backends.cpu.blocked.microkernel import Code
from tilewright.backends.cpu.epilogue import instructions
from tilewright.backends.cpu.schedule import core_bandwidth, fma_cycles, l2_bytes_per_cycle
from tilewright.hardware.machine import Cpu
from tilewright.tiling.problem import Problem
from tilewright.tiling.tensor import ceil_div

# In cycles.
_MICROTILE, _TAP, _TASK = 60, 12, 300
_COPY_VECTOR, _TRANSPOSE_VECTOR, _SINGLE_ELEMENT = 2, 7, 1.5
_LOOP_OVERHEAD = 0.4  # of each step: counting, and prefetching
_UNHIDDEN = 0.15  # the share of prefetched traffic that delays the FMAs even so


def limits(
    problem: Problem, machine: Cpu, code: Code, size: Sizes[int], batch: int, crowding: float
) -> dict[str, float]:
    a, b, out = code.forms[:3]
    itemsize, vectors = code.dtype.itemsize, code.nr // code.lanes
    down, across, depths = ceil_div(size.m, size.mc), ceil_div(size.n, size.nc), max(1, ceil_div(size.k, size.kc))
    passes, depth, sums = ceil_div(size.m, code.mr), size.k * size.taps, code.mr * vectors
    microtiles = batch * passes * ceil_div(size.n, code.nr)
    bandwidth = core_bandwidth(machine, problem.least_bytes, size.threads)

    step = max(fma_cycles(machine, sums, code.mr + vectors), code.nr * b.dtype.itemsize / l2_bytes_per_cycle(machine))
    step = step * max(1, crowding) ** 2 + _LOOP_OVERHEAD
    finish: float = (1 if code.finishes_in_registers else 5) + len(code.forms) - 2 + instructions(code.epilogue)
    finish += code.lanes * _SINGLE_ELEMENT * (out.strides[-1] != 1)
    cycles = depth * step + depths * (_MICROTILE + _TAP * size.taps) + sums * (3 * (depths - 1) + finish)
    multiply = (microtiles * cycles + batch * down * across * _TASK) / machine.clock_hz

    # Packing waits for its source. All else is fetched while the FMAs run.
    a_elements, b_elements = batch * size.m * size.k * across, batch * size.n * depth * down
    packing = streaming = 0.0
    for form, elements, is_packed, along in ((a, a_elements, code.pack_a, -1), (b, b_elements, code.pack_b, -2)):
        fetch = elements * form.dtype.itemsize / bandwidth
        if is_packed:
            dense = [stride == 1 for stride in form.strides[-2:]]
            each = _COPY_VECTOR if dense[along] else _TRANSPOSE_VECTOR if any(dense) else 3 * code.lanes
            packing += fetch + elements / code.lanes * each / machine.clock_hz
        else:
            streaming += fetch
    if not (code.pack_b or b.panel) and size.kc * size.nc * itemsize > machine.l1.nbytes:
        # Rows of b that lie apart are no stream to the hardware, and may crowd the sets, at every pass.
        packing += 0.5 * batch * size.n * depth * itemsize * (passes - 1) / machine.l3_bandwidth
    waiting = 2 * (depths - 1) * batch * size.m * size.n * itemsize
    streaming += waiting / core_bandwidth(machine, size.mc * size.nc * itemsize, size.threads)
    streaming += problem.out.distinct_bytes / bandwidth
    return {"FMA units": multiply, "packing": packing, "memory": max(streaming - multiply, 0) + _UNHIDDEN * streaming}

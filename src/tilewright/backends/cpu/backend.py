"""The CPU's answers to the Backend protocol."""

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from tilewright.backends.cpu import jit, pool
from tilewright.backends.cpu.arguments import Form, packer
from tilewright.backends.cpu.matmul import MatmulCode, Sizes, matmul_source, prepack_source
from tilewright.backends.cpu.schedule import CpuChoices, CpuSchedule, lanes_of
from tilewright.dtypes import FLOATS, accumulator
from tilewright.errors import PlanError
from tilewright.hardware.machine import Cpu
from tilewright.tiling.problem import Matmul, Problem
from tilewright.tiling.schedule import Kernel, require
from tilewright.tiling.tensor import Tensor, ceil_div, round_up

CHOICES = CpuChoices
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05


def _panel_width(machine: Cpu, lanes: int) -> int:
    """With six rows, this fills three quarters of the registers with sums."""
    return lanes * machine.vector_registers // 8


def _even_block(extent: int, most: int, multiple: int, ways: int = 1) -> int:
    """The size that cuts `extent` into equal blocks of at most about `most`, in a count that `ways` divides."""
    extent = max(extent, 1)
    return round_up(ceil_div(extent, round_up(ceil_div(extent, most), ways)), multiple)


def candidates(problem: Problem, machine: Cpu) -> Iterator[CpuChoices]:
    _, m, n, k = problem.extents
    size, lanes = accumulator(problem.dtype).itemsize, lanes_of(machine, problem.dtype)
    widest = _panel_width(machine, lanes)
    kc = _even_block(k, machine.l1.nbytes // 16 // size, lanes)  # six rows of A take under half of L1
    most_columns = max(widest, machine.l2.nbytes // 2 // (kc * size))
    for mr, nr, threads in product((6, 2), (widest, lanes), sorted({1, machine.cores})):
        most_rows = pool.SCRATCH_BYTES // 2 // (most_columns * size) if k > kc else 1 << 14
        for down in (ways for ways in range(1, threads + 1) if threads % ways == 0):
            mc, nc = _even_block(m, most_rows, mr, down), _even_block(n, most_columns, nr, threads // down)
            yield CpuChoices(mr, nr, mc, nc, kc, threads)


def schedule(problem: Problem, machine: Cpu, choices: CpuChoices) -> CpuSchedule:
    if not isinstance(problem, Matmul):
        raise PlanError("the CPU runs only matmul")
    for tensor in problem.tensors:
        require(tensor.dtype in FLOATS, f"the CPU multiplies {', '.join(FLOATS)}, not {tensor.dtype}")
    require(problem.precision is None, f"precision={problem.precision!r} means nothing on a CPU; leave it out")
    return CpuSchedule(problem, machine, choices)


def representative(problem: Problem) -> Problem:
    return problem  # block sizes are run-time values, so neighbours share a kernel already


def _source(schedule: CpuSchedule) -> str:
    problem, c = schedule.problem, schedule.choices
    code = MatmulCode(
        forms=tuple(map(Form.of, problem.tensors)),
        dtype=schedule.dtype,
        lanes=schedule.lanes,
        mr=c.mr,
        nr=c.nr,
        pack_a=schedule.pack_a,
        pack_b=schedule.pack_b,
        epilogue=problem.epilogue.expr,
        scalars=problem.epilogue.scalars,
    )
    return matmul_source(code)


def sources(schedule: CpuSchedule) -> dict[str, str]:
    return {"matmul.ll": _source(schedule)}


def build(schedule: CpuSchedule, device: int) -> Kernel:
    problem, c, tasks = schedule.problem, schedule.choices, schedule.tasks
    _, m, n, k = problem.extents
    a_rows, a_pitch = schedule.a_block.shape
    sizes = Sizes(
        problem.out.shape[1],
        m,
        n,
        k,
        c.mc,
        c.nc,
        c.kc,
        a_rows,
        a_pitch,
        schedule.b_offset,
        schedule.sums_offset,
    )
    task, block = (
        jit.address_of("task", _source(schedule)),
        packer(problem.tensors, problem.epilogue.scalars, sizes),
    )
    quota = max(1, int(_SECONDS_BETWEEN_SIGNAL_CHECKS / (schedule.price.seconds or 1) * tasks / c.threads))
    return lambda addresses, scalars, _: pool.run(task, block(*addresses, *scalars), tasks, c.threads, quota)


def prepack(weights: Tensor, groups: int, machine: Cpu, device: int) -> tuple[Tensor, int, Kernel]:
    require(weights.dtype in FLOATS, f"the CPU multiplies {', '.join(FLOATS)}, not {weights.dtype}")
    (n, k), lanes = weights.shape, lanes_of(machine, weights.dtype)
    nr = _panel_width(machine, lanes)
    packed, panels = replace(Tensor(weights.dtype, (n, k), (1, nr)), panel=nr), ceil_div(n, nr)
    task = jit.address_of("task", prepack_source(Form.of(weights), Form.of(packed), lanes))
    block = packer([weights, packed], 0, [n, k])
    nbytes = panels * nr * k * weights.dtype.itemsize
    return (
        packed,
        nbytes,
        lambda addresses, *_: pool.run(task, block(*addresses), panels, machine.cores, panels),
    )

"""A gated product. A task calls both kernels on one block of the output, and the gate waits in its thread's cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from msgspec.structs import astuple, replace

from tilewright.backends.cpu import experts
from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.choices import GatedChoices
from tilewright.backends.cpu.experts import FEW_ROWS
from tilewright.backends.cpu.extended import alone
from tilewright.backends.cpu.ir import I64
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.nested import Callee, Nested, NestingSchedule, bytes_between_columns, with_callees
from tilewright.backends.cpu.pool import SCRATCH_BYTES, SPARE_BYTES
from tilewright.backends.cpu.schedule import shared_among
from tilewright.hardware.machine import Cpu
from tilewright.ops.coding import PANEL
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import require
from tilewright.sizes import example
from tilewright.tile.parts import Group

_MOST_ROWS, _LEAST_COLUMNS = 512, 256


@cache
def _source(forms: tuple[Form, ...], up_slots: int, gate: Callee, up: Callee) -> str:
    """The first so many operands are those of `up`. Each operand moves by so many bytes for a row and for a block."""
    with new_task("gated") as f:
        block, task, scratch = f.arguments
        views, _, (m, n, mc, nc, *rest) = unpack(block, forms, 0, 4 + 2 * len(forms) + gate.length + up.length)
        top, across = task // n.blocks_of(nc) * mc, task % n.blocks_of(nc)
        shape = (m - top).at_most(mc), (n - across * nc).at_most(nc)
        starts = [
            view.base.address.convert("ptrtoint", I64) + top * for_row + across * for_block
            for view, for_row, for_block in zip(views, rest[::2], rest[1::2], strict=False)
        ]
        waiting, rest = scratch.convert("ptrtoint", I64) + SCRATCH_BYTES, rest[2 * len(forms) :]
        gate.call("gate", [starts[0], starts[up_slots], waiting, *starts[up_slots + 1 :]], [], rest, shape, scratch)
        up.call("up", [*starts[:up_slots], waiting], [], rest[gate.length :], shape, scratch)
    return with_callees(f, {"gate": gate, "up": up})


@dataclass(frozen=True)
class GatedSchedule(NestingSchedule[GatedMatmul, GatedChoices]):
    def __post_init__(self) -> None:
        c, cores = self.choices, self.machine.cores
        require(c.threads <= cores, f"threads={c.threads} is over the {cores} cores")
        require(c.nc % PANEL == 0, f"nc={c.nc} must be a multiple of the {PANEL} columns of a panel")
        require(c.rows > 1 or c.mc == 1, "kernels that are planned for one row can take no more")
        nbytes = c.mc * c.nc * self.problem.gate.out.dtype.itemsize
        require(nbytes <= SPARE_BYTES, f"a block of the gate is over {SPARE_BYTES:,} bytes")
        assert self.nested

    @cached_property
    def nested(self) -> list[Nested]:
        op, c = self.problem, self.choices
        shape = c.rows, min(c.nc, op.up.extents[2])
        gate, up, *_ = astuple(op.one_expert(*shape))
        waiting = Tensor(gate.out.dtype, gate.out.shape, (0, 0, c.nc, 1))
        up = replace(up, epilogue=replace(up.epilogue, tensors=(*up.epilogue.tensors[:-1], waiting)))
        one_core = replace(self.machine, cores=1)
        return [Nested(alone(ExtendedMatmul(each), one_core, c.mc)) for each in (replace(gate, out=waiting), up)]

    @cached_property
    def blocks(self) -> Group:
        _, m, n, _ = self.problem.up.extents
        return Group("tasks", ceil_div(m, self.choices.mc), ceil_div(n, self.choices.nc))

    @property
    def parts(self) -> Sequence[Group]:
        return [self.blocks]

    def _steps(self) -> Iterator[int]:
        """In bytes, as `_source` takes them."""
        op, nc = self.problem, self.choices.nc
        for slot, tensor in enumerate(op.tensors):
            if slot in op.weight_slots:
                yield from (0, bytes_between_columns(tensor, nc, self.machine))
            else:
                yield tensor.strides[2] * tensor.dtype.itemsize
                yield tensor.strides[3] * tensor.dtype.itemsize * nc * (slot > 0)

    @cached_property
    def launches(self) -> list[Job]:
        op, c, (gate, up), (_, m, n, _) = self.problem, self.choices, self.nested, self.problem.up.extents
        forms = tuple(Form(tensor.dtype, (None,) * 4) for tensor in op.tensors)

        def source() -> str:
            return _source(forms, len(op.up.tensors) - 1, gate.callee, up.callee)

        runs = example(m) * n / max(c.rows * up.schedule.problem.extents[2], 1)
        limits = {name: runs * (seconds + gate.limits.get(name, 0)) for name, seconds in up.limits.items()}
        operands = [JobOperand(tensor, slot) for slot, tensor in enumerate(op.tensors)]
        sizes, tasks = [m, n, c.mc, c.nc, *self._steps(), *gate.words, *up.words], self.blocks.size
        step, shared = f"for the gate and then for up, {up.step}", shared_among(self.machine, tasks, c.threads, limits)
        return [Job("gated", step, source, operands, sizes, tasks, c.threads, shared)]


def _candidates(op: GatedMatmul, machine: Cpu) -> Iterator[GatedChoices]:
    """Blocks have room for twice the rows, as the other sizes of a bucket may need."""
    _, m, n, _ = op.up.extents
    rows = max(ceil_div(m, ceil_div(max(m, 1), _MOST_ROWS)), 1)
    mc = rows if rows == 1 or m > _MOST_ROWS else min(2 * rows, _MOST_ROWS)
    most = max(SPARE_BYTES // (mc * op.gate.out.dtype.itemsize) // 2, _LEAST_COLUMNS) // PANEL * PANEL
    for threads in dict.fromkeys((machine.cores, 1)):
        blocks = round_up(ceil_div(n, most), threads * (4 if threads > 2 else 1))
        yield GatedChoices(mc, round_up(ceil_div(n, blocks), PANEL), rows, threads)


def _one_expert(op: GatedMatmul, machine: Cpu, most_rows: int) -> GatedSchedule:
    """The kernel for an expert's many rows takes as many as a block of the gate can hold."""
    (choices,) = _candidates(op, machine)
    if choices.rows > FEW_ROWS[-1]:
        room = SPARE_BYTES // (choices.nc * op.gate.out.dtype.itemsize)
        choices = replace(choices, mc=max(choices.mc, min(most_rows, room)))
    return GatedSchedule(op, machine, choices)


_AMONG_EXPERTS = experts.planner(_one_expert)
PLANNER = Planner(_candidates, GatedSchedule, delegate=lambda op, machine: _AMONG_EXPERTS if op.offsets else None)

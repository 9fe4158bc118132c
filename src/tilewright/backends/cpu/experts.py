"""Experts. A task is one expert's rows by a block of columns, and calls the matmul kernel that suits so many rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

from msgspec.structs import replace

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.choices import ExpertChoices
from tilewright.backends.cpu.ir import I64, Value
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.memory import STORAGE
from tilewright.backends.cpu.nested import Callee, Nested, NestingSchedule, bytes_between_columns, with_callees
from tilewright.backends.cpu.schedule import JobSchedule, shared_among
from tilewright.dtypes import DType, accumulator
from tilewright.hardware.machine import Cpu
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.contraction import OUT_SLOT
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import require
from tilewright.sizes import example
from tilewright.tile.parts import Group

FEW_ROWS = 1, 4, 16  # up to each, an expert has a kernel of its own
_MOST_ROWS = 1024  # that share one copy of a block of weights
_PLANNED_ROWS = 48, 96, 192, 384, 768  # for the kernel of an expert with many
_ZEROS = 16  # stored at a time

Routed: TypeAlias = ExtendedMatmul | GatedMatmul
# (op, machine, rows): the best schedule of one expert's product on one core, with blocks for up to so many rows.
Alone: TypeAlias = Callable[[Any, Cpu, int], JobSchedule[Any, Any]]


@cache
def _source(forms: tuple[Form, ...], scalars: int, callees: tuple[Callee, ...]) -> str:
    """The last operand is the offsets. Each other moves by so many bytes for an expert, a row and a block."""
    named, moving = {f"rows{index}": callee for index, callee in enumerate(callees)}, len(forms) - 1
    with new_task("experts") as f:
        block, task, scratch = f.arguments
        count = 4 + 3 * moving + sum(callee.length for callee in callees)
        (*views, offsets), scalar_values, (experts, m, n, nc, *rest) = unpack(block, forms, scalars, count)
        expert, across = task % (experts + 1), task // (experts + 1)  # so each thread starts with a part of them all
        width = (n - across * nc).at_most(nc)

        def end_of(index: Value) -> Value:
            ended = offsets.at(index.at_most(experts - 1).at_least(0)).load(DType.i64).at_least(0).at_most(m)
            return (index < 0).select(m.like(0), (index < experts).select(ended, m))

        start = end_of(expert - 1)
        rows, addresses = end_of(expert) - start, []
        for slot, view in enumerate(views):
            for_expert, for_row, for_block = rest[3 * slot : 3 * slot + 3]
            first = view.base.address.convert("ptrtoint", I64)
            addresses.append(first + expert * for_expert + start * for_row + across * for_block)
        rest = rest[3 * moving :]
        for is_real in f.either(expert < experts):
            if not is_real:
                out, zero = views[OUT_SLOT], f.constant(0)
                zeros = f.constant(0, STORAGE[accumulator(out.base.dtype)], _ZEROS)
                with f.loop(start, m) as i, f.loop(0, width, _ZEROS) as j:
                    out.at(zero, zero, i, across * nc + j).store(zeros, width - j, out.strides[3])
                continue
            for tier, (name, callee) in enumerate(named.items()):
                fits = rows > (0, *FEW_ROWS)[tier]
                with f.when(fits & (rows < FEW_ROWS[tier] + 1) if tier < len(callees) - 1 else fits):
                    callee.call(name, addresses, scalar_values, rest, (rows, width), scratch)
                rest = rest[callee.length :]
    return with_callees(f, named)


@dataclass(frozen=True)
class ExpertsSchedule(NestingSchedule[Routed, ExpertChoices]):
    alone: Alone

    def __post_init__(self) -> None:
        c, cores = self.choices, self.machine.cores
        require(c.threads <= cores, f"threads={c.threads} is over the {cores} cores")
        require(c.nc % SCALE_BLOCK == 0 and c.nc < 2**31, f"nc={c.nc} must be a multiple of {SCALE_BLOCK}, under 2^31")
        require(FEW_ROWS[-1] < c.rows < 2**31, f"rows={c.rows} must be over {FEW_ROWS[-1]}, and under 2^31")
        assert self.nested

    @cached_property
    def nested(self) -> list[Nested]:
        """No more than the rows can need."""
        (_, m, n, _), c = self.problem.matmul.extents, self.choices
        counts = [*FEW_ROWS, c.rows][: 1 + sum(m > rows for rows in FEW_ROWS)]
        is_cached = self.problem.matmul.b.distinct_bytes <= self.machine.l3_bytes
        one_core = replace(self.machine, cores=1, l3_bytes=self.machine.l3_bytes * is_cached)
        return [
            Nested(self.alone(self.problem.one_expert(rows, min(c.nc, n)), one_core, _MOST_ROWS)) for rows in counts
        ]

    @property
    def parts(self) -> Sequence[Group]:
        experts, _, n, _ = self.problem.matmul.extents
        return [Group("tasks", experts, ceil_div(n, self.choices.nc))]

    def _steps(self) -> list[int]:
        """In bytes, as `_source` takes them."""
        op, nc = self.problem, self.choices.nc
        weight_slots, steps = op.weight_slots if isinstance(op, GatedMatmul) else (1,), list[int]()
        for slot, tensor in enumerate(op.tensors[: len(op.matmul.tensors)]):
            _, for_expert, for_row, for_column = (stride * tensor.dtype.itemsize for stride in tensor.strides)
            if slot not in weight_slots:
                steps += [for_expert, for_row, for_column * nc * (slot > 0)]
                continue
            if tensor.coding and for_expert:
                for_expert = tensor.coding.nbytes(*tensor.shape[2:])
            steps += [for_expert, 0, bytes_between_columns(tensor, nc, self.machine)]
        if isinstance(op, ExtendedMatmul):
            if scale := op.a_scale:
                steps += [each * scale.dtype.itemsize for each in (*scale.strides[1:3], 0)]
            if scale := op.b_scale:
                for_block = scale.strides[2] * (nc // op.columns_in_a_block)
                steps += [each * scale.dtype.itemsize for each in (scale.strides[1], 0, for_block)]
        return steps

    def _limits(self) -> dict[str, float]:
        """As if the rows were shared evenly."""
        (experts, m, n, _), c = map(example, self.problem.matmul.extents), self.choices
        busy = min(experts, m)
        rows = m / max(busy, 1)
        typical = self.nested[min(sum(rows > few for few in FEW_ROWS), len(self.nested) - 1)]
        _, height, width, _ = typical.schedule.problem.extents
        runs = busy * n / max(width, 1) * max(rows / height, 1)
        limits = {name: runs * seconds for name, seconds in typical.limits.items()}
        return shared_among(self.machine, busy * ceil_div(n, c.nc), c.threads, limits)

    @cached_property
    def launches(self) -> list[Job]:
        op, c, (experts, m, n, _) = self.problem, self.choices, self.problem.matmul.extents
        operands = [JobOperand(tensor, slot) for slot, tensor in enumerate(op.tensors)]
        forms = tuple(Form(tensor.dtype, (None,) * len(tensor.shape)) for tensor in op.tensors)
        forms = (*forms[:OUT_SLOT], Form.of(op.matmul.out), *forms[OUT_SLOT + 1 :])

        def source() -> str:
            return _source(forms, op.scalars, tuple(tier.callee for tier in self.nested))

        sizes = [experts, m, n, c.nc, *self._steps(), *(word for tier in self.nested for word in tier.words)]
        reaches = [*(f"up to {rows}" for rows in FEW_ROWS[: len(self.nested) - 1]), "any more"]
        ways = (f"for {reach}, {tier.step}" for reach, tier in zip(reaches, self.nested, strict=True))
        step, tasks = f"count each expert's rows; {'; '.join(ways)}", (experts + 1) * ceil_div(n, c.nc)
        return [Job("experts", step, source, operands, sizes, tasks, c.threads, self._limits(), op.scalars)]


def _candidates(op: Routed, machine: Cpu) -> Iterator[ExpertChoices]:
    experts, m, n, _ = op.extents
    rows = next((rows for rows in _PLANNED_ROWS if rows * experts >= m), _PLANNED_ROWS[-1])
    # One expert may get all the rows, and every thread should have a part of it even so.
    for threads, blocks in dict.fromkeys([(machine.cores, machine.cores), (machine.cores, 4 * machine.cores), (1, 1)]):
        yield ExpertChoices(round_up(max(ceil_div(n, blocks), 1), SCALE_BLOCK), rows, threads)


def planner(alone: Alone) -> Planner:
    return Planner(_candidates, lambda op, machine, choices: ExpertsSchedule(op, machine, choices, alone))

"""Split-K: threads share the depth, for a product whose output is too small to share.

Each share is a matmul of its own into the workspace. Their sums are then added in order, so the bits never vary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.choices import DotChoices, MatmulChoices
from tilewright.backends.cpu.epilogue import OutputWriter
from tilewright.backends.cpu.ir import Variable
from tilewright.backends.cpu.launch import WORKSPACE, Job, JobOperand
from tilewright.backends.cpu.memory import STORAGE
from tilewright.backends.cpu.schedule import CpuSchedule, shared_among
from tilewright.hardware.machine import Cpu
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor
from tilewright.planning.schedule import require
from tilewright.scalar.expr import Expr
from tilewright.tile.parts import Group, Ring, Tile


@dataclass(frozen=True)
class SplitSchedule(CpuSchedule[Matmul, MatmulChoices | DotChoices]):
    """For one matrix. `unsplit` schedules the shares."""

    unsplit: Callable[[Matmul, Cpu, Any], CpuSchedule[Matmul, Any]]

    def __post_init__(self) -> None:
        super().__post_init__()
        split, k = self.choices.split_k, self.problem.extents[3]
        require(split <= k, f"split_k={split} is over the depth of {k}")
        assert self.shares  # which checks the other choices

    @cached_property
    def sums(self) -> Tensor:
        (_, m, n, k), split = self.problem.extents, self.choices.split_k
        return Tensor.dense(self.dtype, (1, split + bool(k % split), m, n))

    @cached_property
    def shares(self) -> list[tuple[CpuSchedule[Matmul, Any], list[JobOperand]]]:
        """The equal shares as one batch, and then any depth that is left; each with its operands."""
        split, sums = self.choices.split_k, self.sums
        share, rest = divmod(self.problem.extents[3], split)
        shares, batches = [], [(0, split, share)]
        if rest:
            batches.append((split, 1, rest))
        for first, count, depth in batches:
            operands = []
            for tensor, slot, _ in self.given[:2]:
                step = tensor.strides[3]
                view = tensor.with_axes([(1, 0), (count, share * step), tensor.axes[2], (depth, step)])
                operands.append(JobOperand(view, slot, first * share * step * tensor.dtype.itemsize))
            out = sums.with_axes([(1, 0), (count, sums.strides[1]), *sums.axes[2:]])
            operands.append(JobOperand(out, WORKSPACE, first * sums.strides[1] * self.dtype.itemsize))
            problem = Matmul(operands[0].tensor, operands[1].tensor, out)
            shares.append((self.unsplit(problem, self.machine, self.choices), operands))
        return shares

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.shares[0][0].output_tile

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        return [*self.shares[0][0].parts, Group("shares", k=self.choices.split_k)]

    @cached_property
    def launches(self) -> list[Job]:
        launches = [
            launch._replace(operands=[operands[slot]._replace(tensor=tensor) for tensor, slot, _ in launch.operands])
            for schedule, operands in self.shares
            for launch in schedule.launches
        ]
        operands, epilogue = [JobOperand(self.sums, WORKSPACE), *self.given[2:]], self.problem.epilogue
        forms, (_, count, m, n) = tuple(Form.of(operand.tensor) for operand in operands), self.sums.shape
        total = Job(
            "total",
            f"add the {count} shares of the depth in order",
            partial(_source, forms, self.lanes, epilogue.expr, epilogue.scalars),
            operands,
            [count, n],
            m,
            1,
            shared_among(self.machine, m, 1, {"memory": 2 * self.sums.distinct_bytes / self.machine.core_bandwidth}),
            epilogue.scalars,
        )
        return [*launches, total]


@cache
def _source(forms: tuple[Form, ...], lanes: int, expr: Expr, scalars: int) -> str:
    """A task finishes one row."""
    dtype = forms[0].dtype
    with new_task("total") as f:
        (block, i, _), zero = f.arguments, f.constant(0)
        (sums, *outputs), scalar_values, (count, n) = unpack(block, forms, scalars, 2)
        output = OutputWriter(expr, dtype, outputs, scalar_values)
        with f.loop(0, n, lanes) as j:
            total = Variable(f.constant(0, STORAGE[dtype], lanes))
            with f.loop(0, count) as share:
                total.set(total.get() + sums.at(zero, share, i, j).load(dtype, lanes, n - j))
            output.store(total.get(), output.row(zero, zero, i, j), n - j)
    return f.source

"""An operator from outside the package, with two outputs, is planned, explained and run like any other."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tilewright.backends.cpu import backend as cpu
from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.ir import F32, Variable
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.schedule import JobSchedule, shared_among
from tilewright.backends.cpu.vector_math import OPERATIONS
from tilewright.dtypes import DType
from tilewright.frontends.eager.call import EagerCall, call
from tilewright.frontends.eager.lowering import Lowered
from tilewright.hardware.host import host_cpu
from tilewright.ops.tensor import Tensor
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Choices, require
from tilewright.planning.search import search


@dataclass(frozen=True)
class MinMax:
    """The least and the greatest element of each row."""

    tensors: tuple[Tensor, Tensor, Tensor]
    output_slots, scalars, pin_key = (1, 2), 0, ()

    @property
    def flops(self):
        return 2 * self.tensors[0].size

    @property
    def least_bytes(self):
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    def __str__(self):
        return f"minmax of {self.tensors[0].shape}"


class MinMaxChoices(Choices, frozen=True):
    threads: int


@dataclass(frozen=True)
class MinMaxSchedule(JobSchedule):
    def __post_init__(self):
        require(self.choices.threads <= self.machine.cores, "there are too few cores")

    def source(self):
        forms = [Form(tensor.dtype, (None,) * len(tensor.shape)) for tensor in self.problem.tensors]
        with new_task("minmax") as f:
            (x, *outputs), _, (columns,) = unpack(f.arguments[0], forms, 0, 1)
            row, extremes = f.arguments[1], [Variable(f.constant(start, F32)) for start in (inf, -inf)]
            with f.loop(0, columns) as column:
                for extreme, op in zip(extremes, ("min", "max"), strict=True):
                    extreme.set(OPERATIONS[op](extreme.get(), x.at(row, column).load(DType.f32)))
            for out, extreme in zip(outputs, extremes, strict=True):
                out.at(row).store(extreme.get())
        return f.source

    @cached_property
    def launches(self):
        (rows, columns), threads = self.problem.tensors[0].shape, self.choices.threads
        operands = [JobOperand(tensor, slot) for slot, tensor in enumerate(self.problem.tensors)]
        limits = shared_among(self.machine, rows, threads, {"comparing": self.problem.flops / self.machine.clock_hz})
        return [Job("minmax", "scan each row", self.source, operands, [columns], rows, threads, limits)]


def lower(x, low=None, high=None):
    results = tuple(given or Tensor.dense(x.dtype, x.shape[:1]) for given in (low, high))
    return Lowered(MinMax((x, *results)), results)


PLANNER = Planner(lambda op, machine: [MinMaxChoices(1), MinMaxChoices(machine.cores + 1)], MinMaxSchedule)
BACKEND = SimpleNamespace(PLANNERS={**cpu.PLANNERS, MinMax: PLANNER})
MINMAX = EagerCall("minmax", ("x", "low", "high"), lower, outputs=range(1, 3))
X = np.random.default_rng(0).standard_normal((37, 101), np.float32)
OP = lower(Tensor.dense(DType.f32, X.shape)).problem


def test_it_is_planned_and_explained():
    plan = tw.Plan(search(BACKEND, OP, host_cpu()))
    assert all(words in plan.explain() for words in ("minmax of (37, 101)", "threads=1", "too few cores"))
    assert "scan each row" in plan._page() and "minmax" in plan.source()
    with pytest.raises(tw.PlanError, match="threads=1 would work"):
        search(BACKEND, OP, host_cpu(), {"threads": 10**6})


def test_it_runs_with_each_output_given_or_allocated():
    decision, given = search(BACKEND, OP, host_cpu()), np.zeros(74, np.float32)[::2]
    for arrays in (X, None, None), (X, None, given), (X.T, None, None):
        low, high = call(MINMAX, arrays, (), (), None, decision)
        assert (low == arrays[0].min(1)).all() and (high == arrays[0].max(1)).all()
    assert (given == X.max(1)).all()
    with pytest.raises(tw.InputError, match="overlaps another output"):
        call(MINMAX, (X, given, given), (), (), None, decision)


def test_a_back_end_that_lacks_it_says_so():
    with pytest.raises(tw.PlanError, match="has no kernel for minmax"):
        search(cpu, OP, host_cpu())

"""The public face of a schedule, and its saved form."""

from __future__ import annotations

from codecs import BOM_UTF8
from typing import Any, Literal

import msgspec
import numpy as np

from tilewright.api.machines import MachineName, backend_of, check_runs_on, find_machine
from tilewright.errors import InputError, PlanError
from tilewright.hardware.catalog import AnyMachine
from tilewright.hardware.machine import Machine, Record
from tilewright.runtime.arrays import Device
from tilewright.scalar.meaning import evaluate
from tilewright.tiling.problem import Epilogue, Problem
from tilewright.tiling.schedule import AnySchedule
from tilewright.tiling.search import Decision


class _Saved(Record, frozen=True):
    """All else is derived again on loading."""

    version: Literal[1]
    problem: Problem
    machine: AnyMachine
    choices: dict[str, Any]


def _try_out(epilogue: Epilogue) -> None:
    """Fails if the expression names an operation or an input that does not exist."""
    one = np.ones(1)
    with np.errstate(all="ignore"):
        evaluate(epilogue.expr, one, [one] * len(epilogue.tensors), range(epilogue.scalars))


class Plan:
    """How a workload is tiled, laid out and shared on a machine. `tilewright.plan` makes one."""

    def __init__(self, decision: Decision, runs: int = 1) -> None:
        self._decision, self._schedule, self._runs = decision, decision.schedule, runs

    @property
    def predicted_seconds(self) -> float:
        return self._schedule.price.seconds * self._runs

    def explain(self) -> str:
        """The plan, its predicted time and bound, every launch, and why the runners-up lost."""
        from tilewright.report.text import explain

        return explain(self._decision, self._runs)

    def source(self) -> str:
        """The kernels' source, file after file."""
        return "\n".join(self._sources().values())

    def to_json(self) -> str:
        schedule = self._schedule
        saved = _Saved(1, schedule.problem, schedule.machine, msgspec.to_builtins(schedule.choices))  # type: ignore[arg-type]
        return msgspec.json.format(msgspec.json.encode(saved)).decode()

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Loads a saved plan, and checks it again."""
        try:
            content = text.encode() if isinstance(text, str) else text
            saved = msgspec.json.decode(content.removeprefix(BOM_UTF8), type=_Saved)
            backend = backend_of(saved.machine)
            choices = msgspec.convert(saved.choices, backend.CHOICES)
            _try_out(saved.problem.epilogue)
        except (msgspec.DecodeError, UnicodeError, AttributeError, TypeError, LookupError, RecursionError) as error:
            raise InputError(f"this is not a whole version-1 plan, as Plan.to_json writes: {error}") from None
        return Plan(Decision(backend.schedule(saved.problem, saved.machine, choices)))

    def __repr__(self) -> str:
        return f"<Plan for {self._schedule.problem} on {self._schedule.machine.name}: {self._schedule.choices}>"

    def _facts(self) -> dict[str, Any]:
        price, saved = self._schedule.price, msgspec.json.decode(self.to_json())
        facts = {"predicted_seconds": self.predicted_seconds, "bound": price.bound, "limits": price.limits}
        return {**facts, "steps": self._schedule.steps, "plan": saved}

    def _page(self) -> str:
        from tilewright.report.page import decision_page

        return decision_page(self._decision, self._runs, self._sources())

    def _files(self) -> dict[str, str]:
        return self._sources() | {"plan.json": self.to_json()}

    def _sources(self) -> dict[str, str]:
        return dict(backend_of(self._schedule.machine).sources(self._schedule))

    def _pinned(self, problem: Problem, name: MachineName | Machine, device: Device) -> AnySchedule:
        """This plan's choices for another m or batch, checked against the machine that will run them."""
        own, machine = self._schedule.problem, self._schedule.machine
        if (type(own), own.extents[2:], own.dtype) != (type(problem), problem.extents[2:], problem.dtype):
            raise PlanError(f"the plan is for {own}, not {problem}; only m and the batch may differ, so plan again")
        check_runs_on(machine, device)
        if name is not None or machine.kind == device.kind:
            machine = find_machine(name, device)
        if machine.kind != self._schedule.machine.kind:
            raise PlanError(f"the plan is for {self._schedule.machine.name}, not {machine.name}; leave machine out")
        try:
            return backend_of(machine).schedule(problem, machine, self._schedule.choices)
        except PlanError as reason:
            raise PlanError(f"the plan is not legal for {problem} on {machine.name}: {reason}; plan again") from None

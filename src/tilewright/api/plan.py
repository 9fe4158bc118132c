"""The public face of a decision."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from tilewright.errors import InputError
from tilewright.planning.search import Decision
from tilewright.runtime import plans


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
        return plans.to_json(self._decision)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Loads a saved plan, and checks it again."""
        return Plan(plans.from_json(text))

    def __repr__(self) -> str:
        return f"<Plan for {self._schedule.problem} on {self._schedule.machine.name}: {self._schedule.choices}>"

    def _facts(self) -> dict[str, Any]:
        price, saved = self._schedule.price, msgspec.json.decode(self.to_json())
        facts = {"predicted_seconds": self.predicted_seconds, "bound": price.bound, "limits": price.limits}
        return {**facts, "steps": self._schedule.steps, "plan": saved}

    def _data(self) -> Mapping[str, str | bytes]:
        """What else its emitted program needs in order to run."""
        return self._schedule.harness()

    def _page(self) -> str:
        from tilewright.report.page import decision_page

        return decision_page(self._decision, self._runs, self._sources())

    def _files(self) -> dict[str, str]:
        return self._sources() | {"plan.json": self.to_json()}

    def _sources(self) -> dict[str, str]:
        return dict(self._schedule.sources())

    def _pin(self) -> Decision:
        return self._decision


def pin_of(plan: object) -> Decision | None:
    """What a call's `plan` argument stands for."""
    if plan is None:
        return None
    if not isinstance(plan, Plan):
        raise InputError(f"plan={plan!r} must be a Plan, from tilewright.plan or Plan.from_json")
    return plan._pin()

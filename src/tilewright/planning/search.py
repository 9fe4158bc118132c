"""Enumerate, check, price, pick. Nothing is timed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from dataclasses import replace as changed
from functools import lru_cache, partial

import msgspec
from msgspec.structs import asdict, replace

from tilewright.errors import InputError, PlanError, unknown
from tilewright.hardware.machine import Machine
from tilewright.ops.op import Op
from tilewright.planning.backend import Backend, Planner, planner_of
from tilewright.planning.schedule import AnySchedule, Choices


@dataclass(frozen=True, eq=False)
class Decision:
    """The chosen schedule, the other legal ones from the cheapest up, and why the rest are illegal."""

    planner: Planner
    schedule: AnySchedule
    runners_up: tuple[AnySchedule, ...] = ()
    rejected: tuple[tuple[Choices, str], ...] = ()
    overrides: Mapping[str, object] = field(default_factory=dict)
    timed: int = 0  # under tuning, how many of the cheapest were timed to make the choice

    @property
    def _effective(self) -> Choices:
        return self.planner.spelling.settings(self.schedule.problem, self.schedule.machine, self.schedule.choices)

    @property
    def settings(self) -> Choices:
        """What is saved and pinned. An override that has no use here may have one on other operands, so it stays."""
        return replace(self._effective, **self.overrides)

    @property
    def unused(self) -> dict[str, str]:
        """The overrides that had no effect, and why."""
        effective, why = self._effective, self.planner.spelling.why_unused
        return {
            f"{key}={str(value).lower()}": why(self.schedule.problem, self.schedule.machine, key)
            for key, value in self.overrides.items()
            if getattr(effective, key) != value
        }


def search(backend: Backend, op: Op, machine: Machine, overrides: Mapping[str, object] | None = None) -> Decision:
    return decide(planner_of(backend, op, machine), op, machine, overrides)


def decide(planner: Planner, op: Op, machine: Machine, overrides: Mapping[str, object] | None) -> Decision:
    return _decide(planner, op, machine, overrides) if overrides else default(planner, op, machine)


def dictated(planner: Planner, op: Op, machine: Machine, settings: Choices) -> Decision:
    """The decision that leaves nothing to search for."""
    schedule = planner.schedule(op, machine, planner.spelling.choices(op, machine, settings))
    return Decision(planner, schedule, overrides=asdict(settings))


def default(planner: Planner, op: Op, machine: Machine) -> Decision:
    priced = planner.representative(op)
    decision = _remembered(planner, priced, machine)
    if priced == op:
        return decision
    return changed(decision, schedule=planner.schedule(op, machine, decision.schedule.choices))


def _decide(planner: Planner, op: Op, machine: Machine, overrides: Mapping[str, object]) -> Decision:
    candidates, spelling, pinned = list(planner.candidates(op, machine)), planner.spelling, {}
    if overrides:
        candidates = [spelling.settings(op, machine, choices) for choices in candidates]
        pinned = _parse_overrides(candidates[0], overrides)
        # Those that already agree come first, so that a refusal gives the most telling reason.
        keys = [key for key in candidates[0].__struct_fields__ if key in pinned]
        candidates.sort(key=lambda each: (sum(differs := [getattr(each, k) != pinned[k] for k in keys]), differs))
        candidates = [replace(settings, **pinned) for settings in candidates]
    legal, rejected = {}, []
    for choices in dict.fromkeys(candidates):
        try:
            choices = spelling.choices(op, machine, choices) if pinned else choices
            legal[choices] = planner.schedule(op, machine, choices)
        except PlanError as reason:
            rejected.append((choices, str(reason)))
    if not legal:
        message = f"no legal plan for {op} on {machine.name}: {rejected[0][1]}"
        if pinned:
            usual = default(planner, op, machine).settings
            message += f"; {', '.join(f'{key}={getattr(usual, key)}' for key in pinned)} would work"
        raise PlanError(message)
    best, *others = sorted(legal.values(), key=lambda schedule: schedule.price.seconds)
    return Decision(planner, best, tuple(others), tuple(rejected), pinned)


# Sizes that change from call to call mostly share a representative.
_remembered: Callable[..., Decision] = lru_cache(32)(partial(_decide, overrides={}))


def _parse_overrides(example: Choices, overrides: Mapping[str, object]) -> dict[str, object]:
    """The overrides as values of the right types, whether they came as such or as text."""
    fields, pinned = asdict(example), {}
    for key, value in overrides.items():
        if key not in fields:
            raise unknown("override", key, fields)
        try:
            pinned[key] = getattr(msgspec.convert({**fields, key: value}, type(example), strict=False), key)
        except msgspec.ValidationError as error:
            raise InputError(f"override {key}={value!r}: {error}; {key}={fields[key]} would work") from None
    return pinned

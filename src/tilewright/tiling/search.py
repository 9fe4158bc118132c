"""Enumerate, check, price, pick. Nothing is timed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import msgspec
from msgspec.structs import asdict, replace

from tilewright.errors import InputError, PlanError, unknown
from tilewright.hardware.machine import Machine
from tilewright.tiling.problem import Problem
from tilewright.tiling.schedule import AnySchedule, Backend, Choices


@dataclass(frozen=True)
class Decision:
    """The chosen schedule, the other legal ones from the cheapest up, and why the rest are illegal."""

    schedule: AnySchedule
    runners_up: tuple[AnySchedule, ...] = ()
    rejected: tuple[tuple[Choices, str], ...] = ()
    timed: int = 0  # under tuning, how many of the cheapest were timed to make the choice


def search(
    backend: Backend, problem: Problem, machine: Machine, overrides: Mapping[str, object] | None = None
) -> Decision:
    if overrides:
        return _decide(backend, problem, machine, overrides)
    priced = backend.representative(problem)
    decision = _default_decision(backend, priced, machine)
    if priced == problem:
        return decision
    return Decision(
        backend.schedule(problem, machine, decision.schedule.choices), decision.runners_up, decision.rejected
    )


def _decide(backend: Backend, problem: Problem, machine: Machine, overrides: Mapping[str, object]) -> Decision:
    candidates = list(backend.candidates(problem, machine))
    pinned = _parse_overrides(candidates[0], overrides)
    if pinned:
        # Those that already agree come first, so that a refusal gives the most telling reason.
        candidates.sort(key=lambda choices: sum(getattr(choices, key) != pinned[key] for key in pinned))
        candidates = [replace(choices, **pinned) for choices in candidates]
    legal, rejected = _check(backend, problem, machine, dict.fromkeys(candidates))
    if not legal:
        reason = f"no legal plan for {problem} on {machine.name}: {rejected[0][1]}"
        if pinned:
            default = search(backend, problem, machine).schedule.choices
            reason += f"; {', '.join(f'{key}={getattr(default, key)}' for key in pinned)} would work"
        raise PlanError(reason)
    best, *others = sorted(legal, key=lambda schedule: schedule.price.seconds)
    return Decision(best, tuple(others), tuple(rejected))


# Sizes that change from call to call mostly share a representative.
_default_decision: Callable[..., Decision] = lru_cache(32)(partial(_decide, overrides={}))


def _check(
    backend: Backend, problem: Problem, machine: Machine, candidates: Iterable[Choices]
) -> tuple[list[AnySchedule], list[tuple[Choices, str]]]:
    legal, rejected = [], []
    for choices in candidates:
        try:
            legal.append(backend.schedule(problem, machine, choices))
        except PlanError as reason:
            rejected.append((choices, str(reason)))
    return legal, rejected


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

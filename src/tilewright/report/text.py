"""A decision as plain text."""

import re
from collections import defaultdict
from collections.abc import Iterable

from tilewright.planning.schedule import AnySchedule, Choices
from tilewright.planning.search import Decision
from tilewright.report.bars import buffer_lines, timeline_lines
from tilewright.report.maps import buffer_rows, timeline_rows
from tilewright.report.units import duration, flop_rate
from tilewright.runtime.simulated import SimulatedSchedule

_SHOWN = 5


def differences(choices: Choices, chosen: Choices) -> str:
    return " ".join(setting for setting in choices.settings if setting not in chosen.settings)


def section(title: str, lines: Iterable[object]) -> list[str]:
    body = [f"  {line}" for line in lines]
    return ["", title, *body] if body else []


def _rejections(decision: Decision) -> list[str]:
    """One example of each rule that was broken."""
    by_rule = defaultdict(list)
    for choices, reason in decision.rejected:
        by_rule[re.sub(r"[\d,]+", "", reason)].append(f"{differences(choices, decision.schedule.choices)}: {reason}")
    return [f"{first} (and {len(more)} more like it)" if more else first for first, *more in by_rule.values()]


def _maps(schedule: AnySchedule) -> list[str]:
    rows, end, caption = timeline_rows(schedule)
    buffers = section("Buffer map, of one core", buffer_lines(buffer_rows(schedule)))
    return buffers + section(f"Timeline. {caption}", timeline_lines(rows, end))


def choices_title(decision: Decision) -> str:
    return f"Choices, the fastest of {decision.timed} timed" if decision.timed else "Choices"


def explain(decision: Decision, runs: int = 1, is_drawn: bool = False) -> str:
    """Beside pictures, it leaves out what they show."""
    schedule, others = decision.schedule, decision.runners_up
    problem, price = schedule.problem, schedule.price
    rate = flop_rate(problem.flops, price.seconds)
    repeated = [f"all of that {runs} times, over batch axes that do not merge"] if runs > 1 else []
    rounded = f", priced as {others[0].problem}" if others and others[0].problem != problem else ""
    losers = (
        f"{duration(other.price.seconds):>10}, bound by {other.price.bound}: "
        + differences(other.choices, schedule.choices)
        for other in others[:_SHOWN]
    )
    lines = [
        f"{problem} on {schedule.machine.name}",
        f"predicted {duration(price.seconds * runs)} ({rate}), bound by {price.bound}",
        *section("Overrides with no effect", (f"{setting}: {why}" for setting, why in decision.unused.items())),
        *section("Steps", [*schedule.steps, *repeated]),
        *section("Tiles, rings and groups", schedule.parts),
    ]
    if not is_drawn:
        lines[2:2] = section(choices_title(decision), [schedule.choices])
        lines += _maps(schedule) if isinstance(schedule, SimulatedSchedule) else []
        limits = (f"{duration(seconds):>10}  {name}" for name, seconds in price.limits.items() if seconds)
        lines += section("Limits, each alone", limits)
        lines += section(f"Runners-up, of {len(others)} other legal plans{rounded}", losers)
    return "\n".join([*lines, *section(f"Rejected, {len(decision.rejected)} in all", _rejections(decision))])

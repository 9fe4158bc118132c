"""A decision's saved form, and pinning it on other operands."""

from __future__ import annotations

from codecs import BOM_UTF8
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from tilewright.errors import InputError, PlanError
from tilewright.hardware.catalog import AnyMachine
from tilewright.hardware.machine import Machine, Record
from tilewright.ops.attention import Attention
from tilewright.ops.contraction import Contraction, Epilogue
from tilewright.ops.conv import Conv
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.planning.backend import planner_of
from tilewright.planning.search import Decision, dictated
from tilewright.runtime.arrays import Device
from tilewright.runtime.machines import MachineName, backend_of, check_runs_on, find_machine
from tilewright.scalar.meaning import evaluate
from tilewright.tile.lang.binding import check_saved
from tilewright.tile.program import TileProgram

# Those whose plans are saved: records, told apart by their tags.
SavedOp: TypeAlias = Matmul | ExtendedMatmul | Conv | Attention | TileProgram


class _Saved(Record, frozen=True):
    """All else is derived again on loading."""

    version: Literal[1]
    problem: SavedOp
    machine: AnyMachine
    choices: dict[str, Any]


def _try_out(epilogue: Epilogue) -> None:
    """Fails if the expression names an operation or an input that does not exist."""
    one = np.ones(1)
    with np.errstate(all="ignore"):
        evaluate(epilogue.expr, one, [one] * len(epilogue.tensors), range(epilogue.scalars))


def to_json(decision: Decision) -> str:
    schedule = decision.schedule
    saved = _Saved(1, schedule.problem, schedule.machine, msgspec.to_builtins(decision.settings))  # type: ignore[arg-type]
    return msgspec.json.format(msgspec.json.encode(saved)).decode()


def from_json(text: str | bytes) -> Decision:
    try:
        content = text.encode() if isinstance(text, str) else text
        saved = msgspec.json.decode(content.removeprefix(BOM_UTF8), type=_Saved)
        op, machine = saved.problem, saved.machine
        if isinstance(op, Contraction):
            _try_out(op.epilogue)
        elif isinstance(op, ExtendedMatmul):
            _try_out(op.matmul.epilogue)
        elif isinstance(op, TileProgram):
            check_saved(op)
        planner = planner_of(backend_of(machine), op, machine)
        example = planner.spelling.settings(op, machine, next(iter(planner.candidates(op, machine))))
        settings = msgspec.convert(saved.choices, type(example))
    except (msgspec.DecodeError, UnicodeError, AttributeError, TypeError, LookupError, RecursionError) as error:
        raise InputError(f"this is not a whole version-1 plan, as Plan.to_json writes: {error}") from None
    return dictated(planner, op, machine, settings)


def pinned(decision: Decision, op: Op, name: MachineName | Machine, device: Device) -> Decision:
    """The same choices for another op, checked against the machine that will run them."""
    own, machine = decision.schedule.problem, decision.schedule.machine
    if (type(own), own.pin_key) != (type(op), op.pin_key):
        free = "m and the batch" if isinstance(own, Contraction | ExtendedMatmul) else "the lengths and the batch"
        raise PlanError(f"the plan is for {own}, not {op}; only {free} may differ, so plan again")
    check_runs_on(machine, device)
    if name is not None or machine.kind == device.kind:
        machine = find_machine(name, device)
    if machine.kind != decision.schedule.machine.kind:
        raise PlanError(f"the plan is for {decision.schedule.machine.name}, not {machine.name}; leave machine out")
    try:
        return dictated(decision.planner, op, machine, decision.settings)
    except PlanError as reason:
        raise PlanError(f"the plan is not legal for {op} on {machine.name}: {reason}; plan again") from None

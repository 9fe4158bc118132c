"""Padding advice as plain text."""

from collections.abc import Mapping

from tilewright.hardware.machine import AmdGpu, Machine
from tilewright.ops.tensor import ceil_div
from tilewright.planning.padding import MEASURED_CHANGE, OperandPadding, ProductSizes, SetUse

_BARS = "·▁▂▃▄▅▆▇█"


def _picture(use: SetUse) -> str:
    """A bar for each set, which is full if all of the tile's lines are in it."""
    total = sum(use.lines)
    bars = "".join(_BARS[ceil_div(count * (len(_BARS) - 1), total)] for count in use.lines)
    return f"{bars}  {total} lines in {use.sets_used} of {len(use.lines)} sets, {use.serialisation:.3g}× an even load"


def _operand(name: str, operand: OperandPadding, machine: Machine, k: int) -> list[str]:
    pitch = operand.pitch
    verdict = f"pad {operand.row_bytes:,} → {operand.padded_bytes:,} bytes" if pitch.pad_bytes else "leave as it is"
    facts = {"why": pitch.reason}
    if operand.before and operand.after:
        facts["sets now"] = _picture(operand.before)
        if pitch.pad_bytes:
            facts["sets padded"] = _picture(operand.after)
    if pitch.pad_bytes:
        memory = f"+{operand.rows * pitch.pad_bytes:,} bytes ({operand.overhead:.1%})"
        facts["pad the buffer"] = f"{memory} and no more arithmetic: advised"
        facts["pad the tensor"] = (
            f"K {k} → {pitch.elements}: {memory}, to be zeroed, and {operand.overhead:.1%} more arithmetic"
        )
        for trial in operand.trials:
            flaw = "; rows straddle lines" if trial.straddles else ""
            facts[f"+{trial.pad_bytes} bytes"] = f"{_picture(trial.use)}{flaw}"
    if operand.swizzle_stride:
        facts["cache swizzle"] = f"stride {operand.swizzle_stride}, in the buffer descriptor, needs no padding"
    elif isinstance(machine, AmdGpu) and machine.cache_swizzle:
        facts["cache swizzle"] = f"none: the buffer descriptor's stride does not work for {operand.row_bytes:,} bytes"
    return ["", f"{name}: {verdict}", *(f"  {label:<16}{text}" for label, text in facts.items())]


def _evidence() -> list[str]:
    changes = ", ".join(f"{change:+.1%} at {nbytes} bytes" for nbytes, change in MEASURED_CHANGE.items())
    return [
        "",
        f"measured  by IREE's study, on a 4864×4096×4096 product in f16: time {changes}",
        "inferred  all of the above, from the cache's geometry; nothing here has run on an AMD GPU",
    ]


def explain_padding(product: ProductSizes, machine: Machine, operands: Mapping[str, OperandPadding]) -> str:
    lines = [line for name, operand in operands.items() for line in _operand(name, operand, machine, product.k)]
    evidence = _evidence() if isinstance(machine, AmdGpu) else []
    return "\n".join([f"{product.title} on {machine.name}", *lines, *evidence])

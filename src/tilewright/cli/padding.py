"""The command that advises on row padding."""

from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Argument, Option

from tilewright.api.compile import is_model_path
from tilewright.api.padding import PaddingAdvice, advise_padding
from tilewright.bench.padding import measure_padding
from tilewright.bench.tables import is_workload, workloads_of
from tilewright.cli import models
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.hardware.machine import Cpu, Gpu
from tilewright.ops.matmul import Matmul
from tilewright.report.units import duration
from tilewright.runtime.machines import find_machine

_TRIAL_BYTES = 128  # whole lines on every machine


def _measured(advice: PaddingAdvice) -> dict[str, Any]:
    """Where padding is declined, a trial amount shows what declining gives up."""
    if not isinstance(advice._problem, Matmul):
        raise InputError("--measure has no kernel for fp8 or int8; leave it out, or time f16 with half the K")
    pad_bytes = advice.pad_bytes if any(advice.pad_bytes.values()) else dict.fromkeys("ab", _TRIAL_BYTES)
    machine = advice._machine if isinstance(advice._machine, Cpu | Gpu) else find_machine(None)
    return {"on": machine.name, "pad_bytes": pad_bytes, "seconds": measure_padding(advice._problem, machine, pad_bytes)}


def _record(workload: str, advice: PaddingAdvice, measure: bool) -> dict[str, Any]:
    operands = {
        name: {
            "pitch_before": operand.row_bytes,
            "pitch_after": operand.padded_bytes,
            "memory_overhead": operand.overhead,
            "tensor_padded_k": operand.pitch.elements,
            "lines_in_sets_before": operand.before and operand.before.lines,
            "lines_in_sets_after": operand.after and operand.after.lines,
            "cache_swizzle_stride": operand.swizzle_stride,
            "trials": [
                {"pad_bytes": trial.pad_bytes, "lines_in_sets": trial.use.lines, "straddles_lines": trial.straddles}
                for trial in operand.trials
            ],
            "rule": operand.pitch.rule,
            "reason": operand.pitch.reason,
        }
        for name, operand in advice._operands.items()
    }
    record = {"workload": workload, "machine": advice._machine.name, "pad_bytes": advice.pad_bytes, **operands}
    return record | ({"measured": _measured(advice)} if measure else {})


def _timings(measured: dict[str, Any]) -> list[str]:
    times = ((name, seconds["dense"], seconds["padded"]) for name, seconds in measured["seconds"].items())
    return [f"{name} {duration(old)} → {duration(new)} ({new / old - 1:+.1%})" for name, old, new in times]


def _print_table(records: list[dict[str, Any]], measure: bool) -> None:
    measured_on = [f"Dense → padded, on {records[0]['measured']['on']}"] if measure else []
    table = Table("Workload", "Pad a", "Pad b", *measured_on, "Why", box=None)
    for record in records:
        timings = [", ".join(_timings(record["measured"]))] if measure else []
        table.add_row(record["workload"], *map(str, record["pad_bytes"].values()), *timings, record["b"]["reason"])
    Console(markup=False, width=250).print(table)


def pad(
    source: Annotated[str, Argument(metavar="WORKLOAD or FILE", help="MxNxK, a suite, a table, or a .onnx file.")],
    machine: o.MachineName = None,
    dtype: o.Dtype = None,
    measure: Annotated[bool, Option("--measure", help="Time padded against dense rows on the device here.")] = False,
    as_json: o.Json = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the model, with K padded, to this file.")
    ] = None,
    shapes: o.Shapes = None,
) -> None:
    """Say whether to pad the rows of a matmul's operands, by how much, and why; or pad a model."""
    if is_model_path(source):
        models.refuse(dtype=dtype, measure=measure)
        models.pad(source, machine, shapes, output, as_json)
        return
    models.require_none(output=output, shape=shapes)
    advised = [(workload, advise_padding(workload, machine=machine, dtype=dtype)) for workload in workloads_of(source)]
    progress = track(advised, "Timing", console=Console(stderr=True), transient=True, disable=not measure)
    records = [_record(workload, advice, measure) for workload, advice in progress]
    if as_json:
        o.print_json(records[0] if is_workload(source) else {"rows": records})
    elif not is_workload(source):
        _print_table(records, measure)
    else:
        print(advised[0][1].explain())
        if measured := records[0].get("measured"):
            a, b = measured["pad_bytes"].values()
            print(f"\nMeasured on {measured['on']}, dense → a padded by {a} bytes and b by {b}")
            print(*(f"  {line}" for line in _timings(measured)), sep="\n")

"""A model on Ascend, in words and in time."""

from itertools import accumulate

from tilewright.backends.ascend.model.program import AscendProgram
from tilewright.report.drawing import BLUE, ORANGE, Figure, Span, lanes
from tilewright.report.text import section
from tilewright.report.units import duration, time_tick


def explain_program(program: AscendProgram) -> str:
    launches, seconds = program.launches, sum(step.seconds for step in program.steps)
    kernels = len({launch.kernel for launch in launches})
    steps = (
        f"{duration(step.seconds):>10}  {step.name}: {step.summary}; {step.launches[0].kernel.routine.name}.cpp"
        for step in program.steps
    )
    ports = (
        f"{kind}{number}.bin: {name}, {placed.tensor.dtype} {placed.tensor.shape}"
        for kind, places in (("input", program.inputs), ("output", program.outputs))
        for number, (name, placed) in enumerate(places.items())
    )
    lines = [
        f"model of {len(launches)} launches of {kernels} kernels on {program.machine.name}, simulated",
        f"predicted {duration(seconds)}, in {program.block.nbytes:,} bytes of global memory",
        *([f"{len(program.blocked)} images stay in NC1HWC0 between layers"] if program.blocked else []),
        *section("Steps", steps),
        *section("Files of the emitted program, which its Makefile builds", ports),
    ]
    return "\n".join(lines)


def timeline(program: AscendProgram) -> Figure:
    spans: dict[str, list[Span]] = {"cube cores": [], "vector cores": []}
    times = [step.seconds for step in program.steps]
    for step, end in zip(program.steps, accumulate(times), strict=True):
        lane, colour = ("vector cores", ORANGE) if step.launches[0].kernel.is_vector else ("cube cores", BLUE)
        detail = f"{step.name}: {step.summary}, {duration(step.seconds)}"
        spans[lane].append(Span(end - step.seconds, step.seconds, step.name, detail, colour))
    rows = [(name, lane, duration(sum(span.length for span in lane))) for name, lane in spans.items()]
    return lanes("Steps in time", rows, sum(times), "Predicted.", time_tick)

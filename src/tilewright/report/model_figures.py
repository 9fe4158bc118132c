"""The pictures of a model's program: where its time goes, and where its tensors live."""

from dataclasses import replace
from itertools import accumulate

from tilewright.graph.arena import lifetimes
from tilewright.graph.nodes import ContractionNode, Foreign, Map, MapGroup, MultiMap
from tilewright.graph.program import GraphProgram
from tilewright.planning.search import search
from tilewright.report.drawing import BLUE, ORANGE, WIDTH, Box, Figure, Span, lanes
from tilewright.report.figures import decision_figures, roofline
from tilewright.report.model import describe
from tilewright.report.units import duration, time_tick

_ARENA_HEIGHT = 220


def _timeline(program: GraphProgram) -> Figure:
    times = [step.seconds for step in program.steps]
    spans: dict[str, list[Span]] = {"contractions": [], "maps and reduces": []}
    for step, end, seconds in zip(program.steps, accumulate(times), times, strict=True):
        is_map = isinstance(step.node, Map | MultiMap | MapGroup | Foreign)
        lane, colour = ("maps and reduces", ORANGE) if is_map else ("contractions", BLUE)
        detail = "\n".join([f"{step.node.name}: {duration(seconds)}", *describe(step)])
        spans[lane].append(Span(end - seconds, seconds, step.node.name, detail, colour))
    rows = [(name, lane, duration(sum(span.length for span in lane))) for name, lane in spans.items()]
    return lanes("Steps in time", rows, sum(times), "Predicted.", time_tick)


def _arena(program: GraphProgram) -> Figure:
    arena = program.arena
    figure = Figure("Activations", _ARENA_HEIGHT, "Steps run to the right, and the arena's addresses run down.")
    step, byte = WIDTH / max(len(program.steps), 1), _ARENA_HEIGHT / max(arena.nbytes, 1)
    for colour, (buffer, life) in enumerate(lifetimes(program.graph).items()):
        offset = arena.offsets[buffer]
        detail = f"{buffer.name}: {buffer.nbytes:,} bytes at {offset:,}, from step {life.start + 1} to {life.stop}"
        figure.boxes.append(
            Box(life.start * step, offset * byte, len(life) * step, buffer.nbytes * byte, colour, buffer.name, detail)
        )
    return figure


def program_figures(program: GraphProgram) -> list[Figure]:
    schedules = [step.schedule for step in program.steps if step.schedule and isinstance(step.node, ContractionNode)]
    figures = [_timeline(program), _arena(program), roofline(schedules)]
    if schedules:
        slowest = max(schedules, key=lambda schedule: schedule.price.seconds)
        decision = search(program.target.backend, slowest.problem, slowest.machine)
        for figure in decision_figures(replace(decision, schedule=slowest)):
            if figure.title != "Roofline":
                figures.append(replace(figure, title=f"{figure.title}, for the slowest step: {slowest.problem}"))
    return figures

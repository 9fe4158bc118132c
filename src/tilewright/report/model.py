"""A model's program as plain text."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tilewright.graph.nodes import BlockScaledNode, ContractionNode, Foreign, GatedNode, Graph, Layer
from tilewright.graph.padding import Padding
from tilewright.graph.program import GraphProgram, Step
from tilewright.graph.quantization import is_quantized, why_not_quantized
from tilewright.graph.views import View
from tilewright.ops.sweep import Sweep, SweepGroup
from tilewright.report.text import section
from tilewright.report.units import duration
from tilewright.scalar.expr import Expr, nodes

_SHOWN_PORTS = 8


def launches(program: GraphProgram) -> int:
    """Our own, counting the copies that a schedule makes."""
    return sum(len(step.schedule.steps) for step in program.steps if step.schedule)


def _operations(terms: Sequence[Expr]) -> str:
    return " ".join(dict.fromkeys(term.op for term in terms if term.args))


def describe(step: Step) -> list[str]:
    """What a step computes, and then each launch that it takes if that is more than the obvious one."""
    node, schedule = step.node, step.schedule
    if isinstance(node, Foreign) or schedule is None:
        return [f"PyTorch's {getattr(node, 'operator', '')}"]
    if isinstance(op := schedule.problem, Sweep | SweepGroup):
        first, *others = (f"{part}: {_operations(part.terms) or 'copy'}" for part in getattr(op, "parts", [op]))
        return [first, *(f"beside {other}" for other in others)]
    if not isinstance(node, ContractionNode):
        return [str(schedule.problem), *(schedule.steps if schedule.steps[1:] else ())]
    operations = _operations(nodes(node.expr))
    title = f"{schedule.problem}, prepacked" if step.weights else str(schedule.problem)
    return [f"{title}, then {operations}" if operations else title, *(schedule.steps if schedule.steps[1:] else ())]


def _step_lines(program: GraphProgram) -> list[str]:
    lines = []
    for step in program.steps:
        first, *more = describe(step)
        time = duration(step.seconds) if step.schedule else ""
        lines += [f"{time:>10}  {first}  [{step.node.name}]", *(f"{'':14}{line}" for line in more)]
    return lines


def padding_lines(paddings: Sequence[Padding]) -> list[str]:
    def line(padding: Padding) -> str:
        change = f"rows of {padding.row} on a pitch of {padding.pitch.elements} (+{padding.pitch.pad_bytes} bytes)"
        refusal = f"; not done, as {padding.obstacle}" if padding.obstacle else ""
        return f"{padding.tensor}: {change} for {padding.consumer}: {padding.pitch.reason}{refusal}"

    return [line(padding) for padding in paddings]


def padding_facts(padding: Padding) -> dict[str, object]:
    pitch = padding.pitch
    return {
        "tensor": padding.tensor,
        "kind": "weight" if padding.is_weight else "activation",
        "consumer": padding.consumer,
        "row": padding.row,
        "pitch": pitch.elements,
        "pad_bytes": pitch.pad_bytes,
        "rule": pitch.rule,
        "obstacle": padding.obstacle,
    }


def _ports(views: Mapping[str, View]) -> list[str]:
    lines = [f"{name}: {view.dtype} {view.shape}" for name, view in views.items() if view.size and not view.is_constant]
    hidden = len(lines) - _SHOWN_PORTS
    return [*lines[:_SHOWN_PORTS], f"and {hidden} more"] if hidden > 0 else lines


def _unquantized(graph: Graph) -> list[str]:
    """In a model that has any quantised weights."""
    products = (node.product if isinstance(node, BlockScaledNode) else node for node in graph.nodes)
    halves = (half for node in products for half in ((node.gate, node.up) if isinstance(node, GatedNode) else [node]))
    layers = [node for node in halves if isinstance(node, Layer) and node.b.buffer.constant]
    plain = [node for node in layers if not is_quantized(node)]
    reasons = [f"{node.name}: {why_not_quantized(node) or 'the model gives them so'}" for node in plain]
    return reasons if len(plain) < len(layers) else []


def explain_program(program: GraphProgram) -> str:
    graph, arena = program.graph, program.arena
    foreign = Counter(node.operator for node in graph.nodes if isinstance(node, Foreign))
    lines = [
        f"model of {launches(program)} launches on {program.target.machine.name}",
        f"predicted {duration(program.total_seconds)}{', without what is left to PyTorch' if foreign else ''}",
        f"activations take {arena.nbytes:,} bytes; the most alive at once is {arena.peak_bytes:,}",
        *section("Inputs", _ports(graph.inputs)),
        *section("Outputs", _ports(graph.outputs)),
        *section("Steps", _step_lines(program)),
        *section("Padded tensors, written in place by their producers", padding_lines(program.paddings)),
        *section("Weights left as they are", _unquantized(graph)),
        *section("Left to PyTorch", (f"{count} × {operator}" for operator, count in foreign.items())),
    ]
    return "\n".join(lines)


def explain_advice(machine: str, paddings: Sequence[Padding]) -> str:
    activations = padding_lines([padding for padding in paddings if not padding.is_weight])
    weights = padding_lines([padding for padding in paddings if padding.is_weight])
    remedies = ["`tilewright pad FILE -o OUT` pads K in the file; tilewright.pad_rows(module) moves PyTorch's weights"]
    lines = [
        f"model on {machine}, which has padding advice only",
        *section("Padding advice for activations", activations or ["none would gain"]),
        *section("Padding advice for weights", weights or ["none would gain"]),
        *section("To follow it", remedies if paddings else []),
    ]
    return "\n".join(lines)

"""A graph scheduled for a machine that runs one kernel at a time, from one memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.graph.arena import Arena, lifetimes, place
from tilewright.graph.nodes import ContractionNode, Foreign, Graph, Node
from tilewright.graph.padding import Padding, pad_rows
from tilewright.graph.passes import optimise
from tilewright.graph.views import Buffer, View
from tilewright.hardware.machine import Machine
from tilewright.ops.op import Op
from tilewright.ops.tensor import Tensor
from tilewright.planning.backend import Backend
from tilewright.planning.schedule import AnySchedule
from tilewright.planning.search import search


@dataclass(frozen=True)
class Target:
    machine: Machine
    backend: Backend


@dataclass(frozen=True)
class Step:
    """A node and its `schedule`, which a foreign one lacks. `weights` are prepacked for it."""

    node: Node
    schedule: AnySchedule | None = None
    weights: View | None = None
    workspace: Buffer | None = None

    @property
    def seconds(self) -> float:
        return self.schedule.price.seconds if self.schedule else 0.0


@dataclass(frozen=True)
class GraphProgram:
    graph: Graph
    target: Target
    steps: Sequence[Step]
    paddings: Sequence[Padding]
    arena: Arena

    @property
    def total_seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


def _weights(node: ContractionNode) -> View | None:
    """The constant operand as `prepack` takes it: filters, or one (n, k) matrix."""
    if not node.b.is_constant or not (node.windows or node.b.shape[:2] == (1, 1)):
        return None
    return node.b if node.windows else node.b.without((0, 1))


@lru_cache(4096)
def _schedule(target: Target, op: Op, overrides: tuple[tuple[str, object], ...]) -> AnySchedule:
    """Layers repeat, within a model and between its shapes."""
    return search(target.backend, op, target.machine, dict(overrides)).schedule


@lru_cache(1024)
def _prepacked(target: Target, weights: Tensor, groups: int) -> Tensor:
    packed = target.backend.prepack(weights, groups, target.machine, 0)[0]
    return packed.with_axes([(1, 0)] * (4 - len(packed.shape)) + packed.axes)


def _step(node: Node, target: Target, overrides: Mapping[str, object]) -> Step:
    if isinstance(node, Foreign):
        return Step(node)
    try:
        if not isinstance(node, ContractionNode):  # which alone `overrides` are for
            weights, schedule = None, _schedule(target, node.problem, ())
        else:
            problem, weights = node.problem, _weights(node)
            if weights:
                problem = replace(problem, b=_prepacked(target, weights.tensor, node.groups))
            schedule = _schedule(target, problem, tuple(overrides.items()))
    except PlanError as error:
        raise PlanError(f"{node.name}: {error}") from None
    workspace = Buffer(node.name, DType.u8, schedule.workspace_bytes)
    return Step(node, schedule, weights, workspace if workspace.size else None)


def schedule_graph(graph: Graph, target: Target, overrides: Mapping[str, object]) -> GraphProgram:
    graph, paddings = pad_rows(optimise(graph), target.machine)
    steps = [_step(node, target, overrides) for node in graph.nodes]
    workspaces = {step.workspace: range(at, at + 1) for at, step in enumerate(steps) if step.workspace}
    return GraphProgram(graph, target, steps, paddings, place(lifetimes(graph) | workspaces))

"""A graph scheduled for a machine that runs one kernel at a time, from one memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.graph.arena import Arena, lifetimes, place
from tilewright.graph.nodes import Contraction, Graph, Map, Node
from tilewright.graph.padding import Padding
from tilewright.graph.views import Buffer, View
from tilewright.hardware.machine import Machine
from tilewright.tiling.problem import Problem
from tilewright.tiling.schedule import AnySchedule, Backend
from tilewright.tiling.search import search
from tilewright.tiling.sweep import Sweep, SweepBackend
from tilewright.tiling.tensor import Tensor


@dataclass(frozen=True)
class Target:
    machine: Machine
    contractions: Backend
    sweeps: SweepBackend


@dataclass(frozen=True)
class Step:
    """A node and the `work` that it lowers to, which a foreign one lacks. `weights` are prepacked for it."""

    node: Node
    work: AnySchedule | Sweep | None = None
    weights: View | None = None
    workspace: Buffer | None = None


@dataclass(frozen=True)
class Program:
    graph: Graph
    target: Target
    steps: Sequence[Step]
    paddings: Sequence[Padding]
    arena: Arena

    def seconds(self, step: Step) -> float:
        if isinstance(step.work, Sweep):
            return self.target.sweeps.seconds(step.work, self.target.machine)
        return step.work.price.seconds if step.work else 0.0

    @property
    def total_seconds(self) -> float:
        return sum(map(self.seconds, self.steps))

    def sources(self, work: AnySchedule | Sweep) -> Mapping[str, str]:
        if isinstance(work, Sweep):
            return self.target.sweeps.sources(work, self.target.machine)
        return self.target.contractions.sources(work)


def _weights(node: Contraction) -> View | None:
    """The constant operand as `prepack` takes it: filters, or one (n, k) matrix."""
    if not node.b.is_constant or not (node.windows or node.b.shape[:2] == (1, 1)):
        return None
    return node.b if node.windows else node.b.without((0, 1))


@lru_cache(1024)
def _schedule(
    target: Target, problem: Problem, weights: Tensor | None, groups: int, overrides: tuple[tuple[str, object], ...]
) -> AnySchedule:
    """Layers repeat, within a model and between its shapes."""
    if weights:
        packed = target.contractions.prepack(weights, groups, target.machine, 0)[0]
        problem = replace(problem, b=packed.with_axes([(1, 0)] * (4 - len(packed.shape)) + packed.axes))
    return search(target.contractions, problem, target.machine, dict(overrides)).schedule


def _step(node: Node, target: Target, overrides: Mapping[str, object]) -> Step:
    if not isinstance(node, Contraction):
        return Step(node, node.problem if isinstance(node, Map) else None)
    weights = _weights(node)
    try:
        schedule = _schedule(target, node.problem, weights and weights.tensor, node.groups, tuple(overrides.items()))
    except PlanError as error:
        raise PlanError(f"{node.name}: {error}") from None
    workspace = Buffer(node.name, DType.u8, schedule.workspace_bytes)
    return Step(node, schedule, weights, workspace if workspace.size else None)


def schedule_graph(
    graph: Graph, paddings: Sequence[Padding], target: Target, overrides: Mapping[str, object]
) -> Program:
    steps = [_step(node, target, overrides) for node in graph.nodes]
    workspaces = {step.workspace: range(at, at + 1) for at, step in enumerate(steps) if step.workspace}
    return Program(graph, target, steps, paddings, place(lifetimes(graph) | workspaces))

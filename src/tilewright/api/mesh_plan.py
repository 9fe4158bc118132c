"""The public face of a mapping onto a Tenstorrent mesh."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.api.simulated_plan import SimulatedPlan, UnsimulatedCallError
from tilewright.backends.tensix.language.stores import InexactIntegerError
from tilewright.dtypes import FLOATS
from tilewright.errors import InputError, PlanError
from tilewright.frontends.eager.lowering import Lowered
from tilewright.graph.constants import check_inputs
from tilewright.graph.nodes import ContractionNode, Graph
from tilewright.graph.passes import optimise
from tilewright.graph.views import Constant, View
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.contest import map_graph
from tilewright.mesh.epoch import Epoch
from tilewright.mesh.program import MeshProgram
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor
from tilewright.report.mesh import text
from tilewright.report.mesh.facts import facts
from tilewright.report.mesh.figures import mesh_figures
from tilewright.report.page import page

_MOST_STEPS = 1_000_000  # about half a minute of simulating


class MeshPlan(SimulatedPlan):
    """Times are those of a whole microbatch."""

    def __init__(self, graph: Graph, machine: Tensix, overrides: Mapping[str, Any]) -> None:
        self._graph = optimise(graph)
        self._timed = map_graph(self._graph, machine, overrides)
        self._mapping = self._timed.mapping
        self._why_cpu: str | None = None  # of the last call

    @property
    def epochs(self) -> Sequence[Epoch]:
        """Each has `ops`, which have a `name`, their `cores` as (x, y), and the `cycles` that one input takes."""
        return self._mapping.epochs

    @property
    def predicted_seconds(self) -> float:
        return self._mapping.predicted_seconds

    def explain(self) -> str:
        """Every epoch with its operators, and every queue."""
        return text.explain_mapping(self._mapping, self._why_cpu)

    @property
    def _simulated_seconds(self) -> float:
        return self._timed.cycles / self._mapping.machine.clock_hz

    @cached_property
    def _program(self) -> MeshProgram:
        return MeshProgram(self._mapping)

    def _simulate(self, inputs: Mapping[str, NDArray[Any]]) -> Mapping[str, NDArray[Any]]:
        check_inputs(self._graph, inputs)
        if not self._mapping.has_full_precision:  # only the kernels round as the cheaper formats and fidelities do
            return self._run_kernels(inputs)
        self._why_cpu = self._obstacle
        if not self._why_cpu:
            try:
                return self._run_kernels(inputs)
            except (InexactIntegerError, PlanError) as refusal:
                self._why_cpu = str(refusal)
        raise UnsimulatedCallError(self._why_cpu)

    def _run_kernels(self, inputs: Mapping[str, NDArray[Any]]) -> Mapping[str, NDArray[Any]]:
        (outputs,), _ = self._program.run([inputs])
        return outputs

    @cached_property
    def _obstacle(self) -> str | None:
        """What keeps the kernels from every call, whatever its inputs."""
        try:
            steps = self._program.steps
        except PlanError as refusal:
            return str(refusal)
        return f"the kernels take some {steps:,.0f} instructions, over {_MOST_STEPS:,}" if steps > _MOST_STEPS else None

    def _why(self, name: str) -> str:
        return text.why(self._mapping, name)

    def _page(self) -> str:
        return page(self.explain().partition("\n\n")[0], mesh_figures(self._mapping, self._timed.timings), {})

    def _facts(self) -> dict[str, Any]:
        return facts(self._mapping)

    def _sources(self) -> dict[str, str]:
        return self._program.sources()

    def _files(self) -> dict[str, str]:
        return super()._files() | self._program.script()

    def _data(self) -> dict[str, bytes]:
        return self._program.weights()


def plan_product(lowered: Lowered, machine: Tensix, overrides: Mapping[str, Any]) -> MeshPlan:
    """One matmul as a model, whose weights are B and whatever its epilogue adds. They are random, if it is run."""
    problem = lowered.problem
    if not isinstance(problem, Matmul) or lowered.repeats or problem.epilogue.scalars:
        raise InputError("policy and dram apply to a model, or to a matmul with no alpha")
    overrides = {"precision": problem.precision, **overrides} if problem.precision else overrides
    if problem.dtype not in FLOATS:
        raise InputError(f"the mesh multiplies floats, as bf16, not {problem.dtype}")

    def weights(name: str, tensor: Tensor) -> View:
        view = View.allocate(name, tensor, known := Constant())
        known.load = partial(_random, view)
        return view

    a, out = View.allocate("a", problem.a), View.allocate("matmul", problem.out)
    sides = tuple(weights("bias", tensor) for tensor in problem.epilogue.tensors)
    node = ContractionNode("matmul", out, problem.epilogue.expr, sides, a, weights("weights", problem.b))
    return MeshPlan(Graph({"a": a}, {"out": out}, [node]), machine, overrides)


def _random(view: View) -> NDArray[Any]:
    return np.random.default_rng(view.buffer.size).standard_normal(view.buffer.size).astype(view.dtype.numpy)

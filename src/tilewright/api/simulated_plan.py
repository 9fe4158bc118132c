"""The public face of a model on a simulated machine, and of one on Ascend."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from tilewright.api.model_plan import GraphPlan
from tilewright.backends.ascend.model.program import AscendProgram
from tilewright.errors import InputError
from tilewright.graph.nodes import Graph
from tilewright.graph.passes import optimise
from tilewright.hardware.ascend import Ascend
from tilewright.ops.tensor import Tensor
from tilewright.report import ascend
from tilewright.report.page import page
from tilewright.runtime.arrays import HOST, Library, array_at


class UnsimulatedCallError(InputError):
    """A call that a plan's kernels cannot take, or only too slowly, and that the CPU may take instead."""


class SimulatedPlan(GraphPlan):
    _graph: Graph

    @abstractmethod
    def _simulate(self, inputs: Mapping[str, NDArray[Any]]) -> Mapping[str, NDArray[Any]]: ...

    def _run(self, library: Library, addresses: Mapping[str, int]) -> dict[str, Any]:
        """Takes the address of each input's first element, and gives arrays of the caller's library."""
        values = self._simulate(
            {name: array_at(addresses[name], view.tensor) for name, view in self._graph.inputs.items()}
        )
        outputs = {}
        for name, view in self._graph.outputs.items():
            layout = Tensor.dense(view.dtype, view.shape)
            outputs[name] = library.allocator(layout, HOST)()
            array_at(library.address(outputs[name]), layout)[...] = values[name]
        return outputs


class AscendPlan(SimulatedPlan):
    def __init__(self, graph: Graph, machine: Ascend, overrides: Mapping[str, Any]) -> None:
        self._graph = optimise(graph)
        self._program, self._simulated_seconds = AscendProgram(self._graph, machine, overrides), 0.0

    @property
    def predicted_seconds(self) -> float:
        return sum(step.seconds for step in self._program.steps)

    def explain(self) -> str:
        """Every launch, and the files of the emitted program."""
        return ascend.explain_program(self._program)

    def _simulate(self, inputs: Mapping[str, NDArray[Any]]) -> Mapping[str, NDArray[Any]]:
        outputs, timing = self._program.run(inputs)
        self._simulated_seconds = timing.seconds
        return outputs

    def _page(self) -> str:
        return page(self.explain(), [ascend.timeline(self._program)], self._sources())

    def _facts(self) -> dict[str, Any]:
        steps = [{"name": step.name, "op": step.summary, "seconds": step.seconds} for step in self._program.steps]
        return {"predicted_seconds": self.predicted_seconds, "machine": self._program.machine.name, "steps": steps}

    def _sources(self) -> dict[str, str]:
        return self._program.sources()

    def _data(self) -> dict[str, bytes]:
        return self._program.weights()

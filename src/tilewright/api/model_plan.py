"""The public face of a model's program."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tilewright.api.plan import Plan
from tilewright.errors import InputError
from tilewright.graph.nodes import Graph
from tilewright.graph.padding import Padding, pad_rows, weight_paddings
from tilewright.graph.passes import optimise
from tilewright.graph.program import GraphProgram, Target, schedule_graph
from tilewright.hardware.machine import AmdGpu, Cpu, Gpu, Machine
from tilewright.report.model import describe, explain_advice, explain_program, launches, padding_facts, padding_lines
from tilewright.report.model_figures import program_figures
from tilewright.report.page import page
from tilewright.runtime.machines import backend_of


class GraphPlan(Plan):
    """What sets the plan of any model apart from that of one call."""

    def to_json(self) -> str:
        raise InputError("a model's plan is not saved: it is derived from the model, and its kernels are cached")

    def __repr__(self) -> str:
        return f"<Plan for a {self.explain().splitlines()[0]}>"

    def _files(self) -> dict[str, str]:
        return self._sources() | {"plan.txt": self.explain()}

    def _pin(self) -> NoReturn:
        raise InputError("plan is a whole model's; pass one from tilewright.plan(tilewright.matmul, ...)")


class ModelPlan(GraphPlan):
    """A machine that is described only for padding advice gets that, and no program."""

    def __init__(self, graph: Graph, machine: Machine, overrides: Mapping[str, Any] | None = None) -> None:
        if not isinstance(machine, Cpu | Gpu | AmdGpu):
            raise InputError(f"models are planned for CPUs, GPUs and, from ONNX, Tenstorrent; not for {machine.name!r}")
        self._machine, self._scheduled = machine, None
        if isinstance(machine, AmdGpu):
            self._paddings: Sequence[Padding] = pad_rows(optimise(graph), machine)[1] + weight_paddings(graph, machine)
        else:
            self._scheduled = schedule_graph(graph, Target(machine, backend_of(machine)), overrides or {})
            self._paddings = self._scheduled.paddings

    @property
    def _program(self) -> GraphProgram:
        if self._scheduled is None:
            raise InputError(f"machine {self._machine.name!r} has padding advice only, which explain gives")
        return self._scheduled

    @property
    def predicted_seconds(self) -> float:
        return self._program.total_seconds

    def explain(self) -> str:
        """Every launch, each padded tensor with its reason, the memory, and the operators left to PyTorch."""
        if self._scheduled:
            return explain_program(self._scheduled)
        return explain_advice(self._machine.name, self._paddings)

    def _page(self) -> str:
        program = self._scheduled
        return page(self.explain(), *((program_figures(program), self._sources()) if program else ([], {})))

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"machine": self._machine.name, "padding": padding_lines(self._paddings)}
        facts["padded_tensors"] = list(map(padding_facts, self._paddings))
        if program := self._scheduled:
            facts |= {
                "predicted_seconds": self.predicted_seconds,
                "launches": launches(program),
                "activation_bytes": program.arena.nbytes,
                "peak_live_bytes": program.arena.peak_bytes,
                "steps": [f"{step.node.name}: {'; '.join(describe(step))}" for step in program.steps],
            }
        return facts

    def _sources(self) -> dict[str, str]:
        """Each distinct file once. A kernel's is numbered by the first step that uses it."""
        names: dict[str, str] = {}
        for number, step in enumerate(self._program.steps, 1):
            for name, text in step.schedule.sources().items() if step.schedule else ():
                names.setdefault(text, name if name.endswith(".cuh") else f"step{number}_{name}")
        return {name: text for text, name in names.items()}


class SplitPlan(GraphPlan):
    """The plans of a PyTorch function whose graph breaks into several."""

    def __init__(self, parts: Sequence[ModelPlan]) -> None:
        self._parts = parts

    @property
    def predicted_seconds(self) -> float:
        return sum(part.predicted_seconds for part in self._parts)

    def explain(self) -> str:
        graphs = (f"graph {number}: {part.explain()}" for number, part in enumerate(self._parts, 1))
        return "\n\n".join([f"model of {len(self._parts)} graphs, with Python between them", *graphs])

    def _page(self) -> str:
        return page(self.explain(), [], self._sources())

    def _facts(self) -> dict[str, Any]:
        return {"predicted_seconds": self.predicted_seconds, "graphs": [part._facts() for part in self._parts]}

    def _sources(self) -> dict[str, str]:
        return {
            f"graph{i}_{name}": text for i, part in enumerate(self._parts, 1) for name, text in part._sources().items()
        }

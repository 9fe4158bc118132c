"""The public face of a model's program."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NoReturn

from tilewright.api.plan import Plan
from tilewright.errors import InputError
from tilewright.frontends.serving.server import Visit
from tilewright.frontends.serving.source import HostStep
from tilewright.graph.nodes import Graph
from tilewright.graph.padding import Padding, pad_rows, weight_paddings
from tilewright.graph.passes import optimise
from tilewright.graph.program import GraphLayout, GraphProgram, Target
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

    def _data(self) -> Mapping[str, str | bytes]:
        return {}

    def _files(self) -> dict[str, str]:
        return self._sources() | {"plan.txt": self.explain()}

    def _pin(self) -> NoReturn:
        raise InputError("plan is a whole model's; pass one from tilewright.plan(tilewright.matmul, ...)")


class ModelPlan(GraphPlan):
    """A machine that is described only for padding advice gets that, and no program."""

    def __init__(self, machine: Machine, program: GraphProgram | None, paddings: Sequence[Padding] = ()) -> None:
        self._machine, self._scheduled, self._paddings = machine, program, program.paddings if program else paddings

    @staticmethod
    def of(graph: Graph, machine: Machine, overrides: Mapping[str, Any] | None = None) -> "ModelPlan":
        if isinstance(machine, AmdGpu):
            return ModelPlan(machine, None, pad_rows(optimise(graph), machine)[1] + weight_paddings(graph, machine))
        if not isinstance(machine, Cpu | Gpu):
            raise InputError(
                f"models are planned for CPUs, GPUs and, from ONNX, Tenstorrent and Ascend; not for {machine.name!r}"
            )
        return ModelPlan(machine, GraphLayout.of(graph, Target(machine, backend_of(machine)), overrides or {}).at())

    @property
    def _program(self) -> GraphProgram:
        if self._scheduled is None:
            self._run()
        return self._scheduled

    @property
    def predicted_seconds(self) -> float:
        return self._program.total_seconds

    def explain(self) -> str:
        """Every launch, each padded tensor with its reason, the memory, and the operators left to PyTorch."""
        if self._scheduled:
            return explain_program(self._scheduled)
        return explain_advice(self._machine.name, self._paddings)

    def _run(self, *_: object) -> NoReturn:
        raise InputError(f"machine {self._machine.name!r} has padding advice only, which explain gives")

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
    """The plans of a model that breaks into several graphs. A text stands for what the host does between them."""

    def __init__(self, parts: Sequence[ModelPlan | str], between: str = "Python") -> None:
        self._all, self._between = parts, between
        self._parts = [part for part in parts if isinstance(part, ModelPlan)]

    @property
    def predicted_seconds(self) -> float:
        return sum(part.predicted_seconds for part in self._parts)

    def explain(self) -> str:
        numbers = count(1)
        parts = (part if isinstance(part, str) else f"graph {next(numbers)}: {part.explain()}" for part in self._all)
        return "\n\n".join([f"model of {len(self._parts)} graphs, with {self._between} between them", *parts])

    def _page(self) -> str:
        return page(self.explain(), [], self._sources())

    def _facts(self) -> dict[str, Any]:
        facts = {"predicted_seconds": self.predicted_seconds, "graphs": [part._facts() for part in self._parts]}
        return facts | ({"host": texts} if (texts := [part for part in self._all if isinstance(part, str)]) else {})

    def _sources(self) -> dict[str, str]:
        return {
            f"graph{i}_{name}": text for i, part in enumerate(self._parts, 1) for name, text in part._sources().items()
        }


def _program(visit: Visit) -> GraphProgram:
    return visit.stage.lowering().layout.at(visit.numbers)


def plan_of_visits(visits: Sequence[Visit | HostStep], is_whole: bool) -> GraphPlan:
    """Before any call, it is known only as far as the host's first step."""
    parts: list[ModelPlan | str] = []
    for visit in visits:
        if isinstance(visit, HostStep):
            parts.append(f"{visit.description}  [{visit.name}]")
        else:
            parts.append(ModelPlan((program := _program(visit)).target.machine, program))
    if len(parts) == 1 and isinstance(parts[0], ModelPlan):
        return parts[0]
    return SplitPlan(parts if is_whole else [*parts, "What follows is planned by a call."], "the host")


def layers_of(visits: Sequence[Visit | HostStep]) -> list[tuple[str, str, float | None]]:
    """Each step's name, what it computes, and its predicted seconds."""
    layers: list[tuple[str, str, float | None]] = []
    for visit in visits:
        if isinstance(visit, HostStep):
            layers.append((visit.name, visit.description, None))
        else:
            layers += [(step.node.name, describe(step)[0], step.seconds) for step in _program(visit).steps]
    return layers

"""A compiled model. It is planned once for each region of sizes, and shares its weights between them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import InputError, unknown
from tilewright.frontends.serving.ports import Declared, Port, open_sizes
from tilewright.frontends.serving.server import Server, Visit, describe, inspect
from tilewright.frontends.serving.stages import Known, Stages, Value, split
from tilewright.hardware.ascend import Ascend
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cpu, Gpu
from tilewright.hardware.tensix import Tensix
from tilewright.runtime.machines import check_runs_on
from tilewright.runtime.profile import Timeline
from tilewright.runtime.recent import Recent
from tilewright.sizes import Trace

if TYPE_CHECKING:
    from tilewright.api.model_plan import GraphPlan
    from tilewright.api.profile import Profile
    from tilewright.frontends.serving.source import Imported

_REMEMBERED_SHAPES = 64
_ONNX_NAMES = {DType.f32: "float", DType.f64: "double"}


class Argument(NamedTuple):
    """An input or an output, in ONNX Runtime's words: `type` is such as "tensor(float)"."""

    name: str
    shape: list[int | str | None]
    type: str

    @staticmethod
    def _of(port: Port) -> "Argument":
        element = port.dtype and _ONNX_NAMES.get(port.dtype, port.dtype.long_name)
        return Argument(port.name, [None if own == "?" else own for own in port.shape or ()], f"tensor({element})")


class Model(ABC):
    """What `tilewright.compile` returns. Call it with its inputs by name, to get its outputs by name."""

    def __init__(self, stages: Stages, origin: Any = None) -> None:
        self._stages, self._source, self._machine, self._dtype = stages, stages.source, stages.machine, stages.dtype
        self._origin = origin  # what ONNX Runtime could open, as a peer
        self._declared: Declared | None = None

    @abstractmethod
    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def _declare(self, declared: Declared) -> None: ...

    @property
    @abstractmethod
    def plan(self) -> "GraphPlan":
        """The plan of the latest call or, before any, of the shapes that were given. Of a range, that is the end."""

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        return self._run(inputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """As in ONNX Runtime: the outputs of these names, or with none, all of them.

        An input may be a nested list. `run_options` changes nothing.
        """
        if not isinstance(input_feed, Mapping) or isinstance(output_names, str | Mapping):
            raise InputError(
                "run takes a list of outputs' names or None, and then the inputs by name: run(None, feeds)"
            )
        known = [port.name for port in self._source.outputs]
        wanted = list(output_names or known)
        for name in (name for name in wanted if name not in known):
            raise unknown("output", name, known)
        lists = {name: self._array(name, value) for name, value in input_feed.items() if isinstance(value, list)}
        outputs = self._run({**input_feed, **lists})
        return [outputs[name] for name in wanted]

    def _array(self, name: str, values: list[Any]) -> Any:
        ports = (*self._source.inputs, *self._source.optional_inputs)
        dtype = next((port.dtype.numpy for port in ports if port.name == name and port.dtype), None)
        try:
            return np.array(values, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"input {name} is a list that makes no array of its type: {error}") from None

    def get_inputs(self) -> list[Argument]:
        return [Argument._of(port) for port in self._source.inputs]

    def get_outputs(self) -> list[Argument]:
        return [Argument._of(port) for port in self._source.outputs]

    def profile(self, /, **inputs: Any) -> "Profile":
        """Runs a call a few times, and gives each layer's measured time beside its predicted one."""
        raise InputError(f"a profile needs a machine that runs for real, not {self._machine.name!r}; use cpu or cuda")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `tilewright.load`: the graph, the weights, and the plans and kernels made so far."""
        from tilewright.frontends.serving.saving import save

        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path={path!r} must be the name of a file, such as 'model.tw'")
        save(Path(path), self._stages, self._declared)

    def _no_plan(self) -> InputError:
        if self._declared:
            return InputError("the model's shapes depend on the values of its inputs; call it first")
        return open_sizes(self._source.inputs)

    def __repr__(self) -> str:
        return f"<Model {self._source.title} on {self._machine.name}: {', '.join(map(str, self._source.inputs))}>"


class _Served(Model):
    """On a CPU or a GPU."""

    def __init__(self, stages: Stages, origin: Any = None) -> None:
        super().__init__(stages, origin)
        self._server = Server(stages)
        self._plan: tuple[object, GraphPlan] | None = None

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._server.run(inputs)

    def _first_visit(self, declared: Declared) -> Visit:
        layouts = declared.largest()
        values = {name: layouts[name] for name in self._source.alive_at(0) if name in layouts}
        return Visit(*self._stages.find(0, values, alone=not declared.has_ranges))

    def _declare(self, declared: Declared) -> None:
        if declared.has_ranges:
            from tilewright.frontends.serving.ahead import build_ahead

            build_ahead(self._server, declared)
        else:
            stage, numbers = self._first_visit(declared)
            stage.kernels.at(numbers)

    @property
    def plan(self) -> "GraphPlan":
        from tilewright.api.model_plan import plan_of_visits

        if not (visits := self._server.latest):
            if not self._declared or (first := self._first_visit(self._declared)).stage.needed:
                raise self._no_plan()
            is_last = first.stage.stop == self._source.length
            visits = [first] if is_last else [first, self._source.host_step(first.stage.stop)]
        if not self._plan or self._plan[0] != visits:
            self._plan = visits, plan_of_visits(visits, is_whole=bool(self._server.latest))
        return self._plan[1]

    def profile(self, /, **inputs: Any) -> "Profile":
        from tilewright.api.model_plan import layers_of
        from tilewright.api.profile import ROUNDS, Profile

        self._run(inputs)
        timelines = [Timeline() for _ in range(ROUNDS)]
        for timeline in timelines:
            self._server.run(inputs, timeline)
        return Profile(self._machine.name, layers_of(timelines[0].visits), timelines)


class _Described(Model):
    """On a simulated machine, or on one that has only padding advice. Each shape has its own plan."""

    def __init__(self, stages: Stages, origin: Any = None) -> None:
        if isinstance(stages.machine, Tensix) and stages.dtype not in (None, DType.bf16):
            raise InputError(f"models run in bf16 on {stages.machine.name}, not in {stages.dtype}; leave dtype out")
        super().__init__(stages, origin)
        self._plans = Recent[Any](_REMEMBERED_SHAPES)
        self._latest: GraphPlan | None = None

    def _planned(self, imported: "Imported") -> "GraphPlan | str":
        from tilewright.api.mesh_plan import MeshPlan
        from tilewright.api.model_plan import ModelPlan
        from tilewright.api.simulated_plan import AscendPlan

        if imported.stop == 0 and imported.needed:
            return imported.needed
        if imported.stop < self._source.length:
            step = self._source.host_step(imported.stop)
            need = "a size that depends on the data" if imported.needed else step.description
            raise InputError(f"node {step.name!r} needs {need}, which is not supported on {self._machine.name}")
        if isinstance(self._machine, Tensix):
            return MeshPlan(imported.graph, self._machine, self._stages.overrides)
        if isinstance(self._machine, Ascend):
            return AscendPlan(imported.graph, self._machine, self._stages.overrides)
        return ModelPlan.of(imported.graph, self._machine, self._stages.overrides)

    def _plan_for(self, values: Mapping[str, Value]) -> Any:
        """Or the name of an input whose values it must be told."""
        form, numbers = split(values)
        dtype = None if isinstance(self._machine, Tensix) else self._dtype
        stages = Stages(self._source, self._machine, dtype, {})
        trace = Trace(numbers, range(len(numbers)))
        return self._plans.get((form, numbers), lambda: self._planned(stages.imported(0, form, trace)))

    def _declare(self, declared: Declared) -> None:
        if declared.has_ranges:
            raise InputError(f"{self._machine.name} plans one shape at a time; give a number in place of each range")
        plan = self._plan_for(declared.largest())
        self._latest = None if isinstance(plan, str) else plan

    @property
    def plan(self) -> "GraphPlan":
        if self._latest is None:
            raise self._no_plan()
        return self._latest

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        from tilewright.api.simulated_plan import UnsimulatedCallError

        inspected = {name: inspect(name, array) for name, array in inputs.items()}
        values, library, where = describe(self._source, {name: each[2] for name, each in inspected.items()})
        check_runs_on(self._machine, where)
        while isinstance(plan := self._plan_for(values), str):
            values[plan] = Known(np.array(library.to_host(inspected[plan][0])))
        self._latest = plan
        try:
            outputs: dict[str, Any] = plan._run(library, {name: each[1] for name, each in inspected.items()})
        except UnsimulatedCallError:
            return self._on_cpu._run(inputs)
        return outputs

    @cached_property
    def _on_cpu(self) -> _Served:
        return _Served(Stages(self._source, host_cpu(), None, {}))


def model_of(stages: Stages, shapes: Mapping[str, Any], origin: Any = None, is_built: bool = False) -> Model:
    """A loaded one `is_built` for its shapes already."""
    model = (_Served if isinstance(stages.machine, Cpu | Gpu) else _Described)(stages, origin)
    if declared := Declared.of(stages.source.inputs, shapes):
        model._declared = declared
        if not is_built:
            model._declare(declared)
    elif any(isinstance(part, range) or ".." in str(part) for shape in shapes.values() for part in (shape, *shape)):
        raise open_sizes(stages.source.inputs)
    return model

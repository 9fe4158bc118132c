"""A compiled ONNX model. It is planned again for each set of input shapes, and shares its weights between them."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.api.mesh_plan import MeshPlan
from tilewright.api.model_plan import GraphPlan, ModelPlan
from tilewright.dtypes import DType
from tilewright.errors import InputError, unknown
from tilewright.frontends.onnx.context import ValuesNeeded
from tilewright.frontends.onnx.importer import import_graph
from tilewright.frontends.onnx.loading import ModelFile, Port
from tilewright.hardware.machine import Machine
from tilewright.hardware.tensix import Tensix
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import HOST, Device, library_of
from tilewright.runtime.machines import check_runs_on, device_of
from tilewright.runtime.memory import Constants, GpuMemory, HostMemory
from tilewright.runtime.recent import Recent
from tilewright.runtime.runners import Runner, runner

_REMEMBERED_SHAPES = 64


def _extents(name: str, shape: object) -> tuple[int, ...]:
    parts = shape.lower().replace("×", "x").split("x") if isinstance(shape, str) else shape
    if not isinstance(parts, Sequence) or not all(str(part).strip().isdecimal() for part in parts):
        raise InputError(f"the shape of {name} is {shape!r}; give whole numbers, as in (8, 128) or '8x128'")
    return tuple(map(int, parts))


def _bind(port: Port, shape: tuple[int, ...], bound: dict[str, int]) -> None:
    """Checks a shape, and records the extents that it gives to names."""
    if port.shape is None:
        return
    if len(shape) != len(port.shape) or any(
        own != e for own, e in zip(port.shape, shape, strict=True) if isinstance(own, int)
    ):
        raise InputError(f"input {port} cannot have shape {shape}")
    bound |= {own: extent for own, extent in zip(port.shape, shape, strict=True) if isinstance(own, str) and own != "?"}


def input_layouts(ports: Sequence[Port], shapes: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """The shape of one input fixes those of others that name the same extents. None if some stay open."""
    by_name, bound = {port.name: port for port in ports}, dict[str, int]()
    given = {name: _extents(name, shape) for name, shape in shapes.items()}
    for name, shape in given.items():
        if name not in by_name:
            raise unknown("input", name, by_name)
        _bind(by_name[name], shape, bound)
    layouts = {}
    for port in ports:
        extents = given.get(port.name, port.shape)
        known = [bound.get(extent) if isinstance(extent, str) else extent for extent in extents or ()]
        if extents is None or None in known:
            return None
        layouts[port.name] = Tensor.dense(port.dtype, [extent or 0 for extent in known])
    return layouts


def open_sizes(ports: Sequence[Port]) -> InputError:
    return InputError(
        f"the model's inputs have open sizes: {', '.join(map(str, ports))}; give shapes=, or --shape NAME=8x128"
    )


class Model:
    """What `tilewright.compile` returns. Call it with its inputs by name, to get its outputs by name."""

    def __init__(
        self, path: Path, machine: Machine, dtype: DType | None, shapes: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> None:
        if isinstance(machine, Tensix) and dtype not in (None, DType.bf16):
            raise InputError(f"models run in bf16 on {machine.name}, not in {dtype}; leave dtype out")
        self._file, self._machine, self._dtype, self._overrides = ModelFile(path), machine, dtype, overrides
        self._valued: frozenset[str] = frozenset()  # inputs on whose values shapes depend
        self._plans = Recent[ModelPlan | MeshPlan](_REMEMBERED_SHAPES)
        self._runners = Recent[tuple[GraphPlan, Runner]](_REMEMBERED_SHAPES)
        self._constants: dict[Device, Constants] = {}
        self._latest: GraphPlan | None = None
        if (layouts := input_layouts(self._file.inputs, shapes)) is not None:
            try:
                self._latest = self._plan(layouts)
            except ValuesNeeded as needed:
                self._valued = frozenset(needed.names)

    @property
    def plan(self) -> GraphPlan:
        """The plan of the latest call or, before any, of the shapes that were given."""
        if self._latest is None and self._valued:
            raise InputError(
                f"the model's shapes depend on the values of {', '.join(sorted(self._valued))}; call it first"
            )
        if self._latest is None:
            raise open_sizes(self._file.inputs)
        return self._latest

    def _plan(self, inputs: Mapping[str, Tensor | NDArray[Any]]) -> ModelPlan | MeshPlan:
        key = tuple((name, x if isinstance(x, Tensor) else (x.shape, x.tobytes())) for name, x in inputs.items())
        if isinstance(mesh := self._machine, Tensix):
            return self._plans.get(key, lambda: MeshPlan(import_graph(self._file, inputs, None), mesh, self._overrides))
        return self._plans.get(
            key, lambda: ModelPlan(import_graph(self._file, inputs, self._dtype), self._machine, self._overrides)
        )

    def _prepare(
        self, ports: Sequence[Port], signatures: Sequence[Any], values: Mapping[str, NDArray[Any]]
    ) -> tuple[GraphPlan, Runner]:
        inputs: dict[str, Tensor | NDArray[Any]] = {}
        kinds = set()
        for port, signature in zip(ports, signatures, strict=True):
            layout, device = signature[0].describe(signature, port.name)
            if layout.dtype is not port.dtype:
                raise InputError(f"input {port} was given as {layout.dtype}; convert it to {port.dtype.long_name}")
            _bind(port, layout.shape, {})
            inputs[port.name] = values.get(port.name, layout)
            kinds.add((signature[0], device))
        if len(kinds) > 1:
            mixed = sorted(f"{kind.name} on {where}" for kind, where in kinds)
            raise InputError(f"the inputs mix {' and '.join(mixed)}; pass one kind")
        library, where = kinds.pop() if kinds else (library_of(np.ndarray), HOST)
        device = device_of(self._machine) if where == HOST else where
        check_runs_on(self._machine, device)
        plan = self._plan(inputs)
        if isinstance(plan, MeshPlan):
            return plan, partial(plan._run, library)
        constants = self._constants.setdefault(device, Constants((HostMemory if device == HOST else GpuMemory)(device)))
        return plan, runner(plan._program, constants, library, where)

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        optional = self._file.optional_inputs
        ports = [*self._file.inputs, *(Port.of(optional[name]) for name in inputs if name in optional)]
        for name in inputs.keys() - {port.name for port in ports}:
            raise unknown("input", name, [port.name for port in ports])
        if missing := [str(port) for port in ports if port.name not in inputs]:
            raise InputError(f"missing input: {', '.join(missing)}")
        inspected = {port.name: _inspect(port.name, inputs[port.name]) for port in ports}
        signatures = tuple(signature for _, _, signature in inspected.values())
        while True:
            values = {
                port.name: np.array(inputs[port.name].tolist(), port.dtype.numpy).reshape(inputs[port.name].shape)
                for port in ports
                if port.name in self._valued
            }
            try:
                key = (signatures, *(port.name for port in ports), *(value.tobytes() for value in values.values()))
                self._latest, run = self._runners.get(key, partial(self._prepare, ports, signatures, values))
            except ValuesNeeded as needed:
                self._valued |= needed.names
            else:
                return run([address for name, (_, address, _) in inspected.items() if name not in values])

    def __repr__(self) -> str:
        return f"<Model {self._file.path.name} on {self._machine.name}: {', '.join(map(str, self._file.inputs))}>"


def _inspect(name: str, array: Any) -> tuple[Any, int, Any]:
    array = np.asarray(array) if isinstance(array, np.generic) else array
    try:
        return library_of(type(array)).inspect(array)
    except InputError as error:
        raise InputError(f"input {name}: {error}") from None

"""Runs a call through a model's stages, and through the host's steps between them."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import FLOATS, DType, parse_dtype
from tilewright.errors import InputError, unknown
from tilewright.frontends.serving.source import HostStep, Source
from tilewright.frontends.serving.stages import Known, Stage, Stages, Value
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import HOST, Device, Library, library_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.machines import check_runs_on, device_of
from tilewright.runtime.memory import Constants, GpuMemory, HostMemory
from tilewright.runtime.profile import Timeline
from tilewright.runtime.recent import Recent
from tilewright.runtime.runners import Runner, runner
from tilewright.sizes import Numbers

_REMEMBERED_SHAPES = 64  # of each stage
_NUMPY_TYPES = {dtype.long_name for dtype in DType if dtype is not DType.e4m3}


class Visit(NamedTuple):
    stage: Stage
    numbers: Numbers


class Hidden(NamedTuple):
    """A value that only the host can hold."""

    value: Any


class _Prepared(NamedTuple):
    visit: Visit
    runner: Runner | None
    inputs: Sequence[str]
    known: Mapping[str, Known]


def inspect(name: str, array: Any) -> tuple[Any, int, Any]:
    if isinstance(array, Known):
        return array, 0, (array.array.dtype, array.array.shape, array.array.tobytes())
    if isinstance(array, Hidden):
        return array, 0, None
    array = np.asarray(array) if isinstance(array, np.generic) else array
    try:
        return library_of(type(array)).inspect(array)
    except InputError as error:
        raise InputError(f"input {name}: {error}") from None


def check_names(source: Source, inputs: Mapping[str, Any]) -> None:
    names = [port.name for port in (*source.inputs, *source.optional_inputs)]
    for name in inputs.keys() - set(names):
        raise unknown("input", name, [port.name for port in source.inputs])
    if missing := [str(port) for port in source.inputs if port.name not in inputs]:
        raise InputError(f"missing input: {', '.join(missing)}")


def describe(source: Source, signatures: Mapping[str, Any]) -> tuple[dict[str, Value], Library, Device]:
    """The caller's arrays, checked against the model's ports; and their kind."""
    check_names(source, signatures)
    layouts: dict[str, Tensor] = {}
    kinds, described = set(), dict[Any, tuple[Tensor, Device]]()
    for port in (port for port in (*source.inputs, *source.optional_inputs) if port.name in signatures):
        library = (signature := signatures[port.name])[0]
        if signature not in described:
            described[signature] = library.describe(signature, port.name)
        layout, device = described[signature]
        if port.dtype and layout.dtype is not port.dtype:
            raise InputError(f"input {port} was given as {layout.dtype}; convert it to {port.dtype.long_name}")
        port.check(layout.shape)
        layouts[port.name] = layout
        kinds.add((library, device))
    if len(kinds) > 1:
        mixed = sorted(f"{kind.name} on {where}" for kind, where in kinds)
        raise InputError(f"the inputs mix {' and '.join(mixed)}; pass one kind")
    library, device = kinds.pop() if kinds else (library_of(np.ndarray), HOST)
    source.check(layouts)
    return dict(layouts), library, device


class Server:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.source = stages, stages.source
        self.latest: Sequence[Visit | HostStep] = ()
        self._host_step, self._alive_at = cache(self.source.host_step), cache(self.source.alive_at)
        self._entries = Recent[tuple[_Prepared, Library, Device]](_REMEMBERED_SHAPES)
        self._later: Callable[[int], Recent[_Prepared]] = cache(lambda _: Recent(_REMEMBERED_SHAPES))
        self._devices: dict[Device, Constants] = {}

    def executable(self, stage: Stage, device: Device) -> Executable:
        if device not in self._devices:
            check_runs_on(self.stages.machine, device)
            memory = (HostMemory if device == HOST else GpuMemory)(device)
            self._devices.setdefault(device, Constants(memory))
        if device not in stage.executables:
            stage.executables.setdefault(device, Executable(stage.kernels, self._devices[device]))
        return stage.executables[device]

    def _prepare(self, start: int, values: Mapping[str, Value], library: Library, where: Device) -> _Prepared:
        stage, numbers = self.stages.find(
            start, {name: values[name] for name in self._alive_at(start) if name in values}
        )
        interface, sized = stage.at(numbers)
        known = {name: Known(np.asarray(own, dtype.numpy).reshape(shape)) for name, dtype, shape, own in sized}
        if not (interface.outputs or stage.launches.calls):
            return _Prepared(Visit(stage, numbers), None, (), known)
        run = self.executable(stage, device_of(self.stages.machine) if where == HOST else where).at(numbers)
        names = [name for name, _, _ in interface.inputs]
        return _Prepared(Visit(stage, numbers), runner(run, interface, library, where), names, known)

    def _enter(self, signatures: Mapping[str, Any]) -> tuple[_Prepared, Library, Device]:
        layouts, library, where = describe(self.source, signatures)
        return self._prepare(0, layouts, library, where), library, where

    def _continue(self, start: int, inspected: Mapping[str, Any], library: Library, where: Device) -> _Prepared:
        def value(name: str, array: Any, _: int, signature: Any) -> Value:
            is_tensor = not isinstance(array, Known | Hidden)
            return library.describe(signature, name)[0] if is_tensor else array if isinstance(array, Known) else None

        return self._prepare(start, {name: value(name, *each) for name, each in inspected.items()}, library, where)

    def _on_host(self, step: HostStep, values: Mapping[str, Any], library: Library, where: Device) -> dict[str, Any]:
        """What was narrowed is widened for the step, to meet the model's constants."""
        narrow = self.stages.dtype and self.stages.dtype.numpy

        def taken(value: Any) -> Any:
            array = value[0] if isinstance(value, Known | Hidden) else library.to_host(value)
            return array.astype(np.float32) if narrow and getattr(array, "dtype", None) == narrow else array

        def left(value: Any) -> Any:
            if not isinstance(value, np.ndarray | np.generic) or value.dtype.name not in _NUMPY_TYPES:
                return Hidden(value)
            is_narrowed = narrow and parse_dtype(value.dtype) in FLOATS
            return library.from_host(np.array(value, narrow if is_narrowed else None, order="C"), where)

        try:
            results = step.run({name: taken(values[name]) for name in step.reads if name in values})
        except (
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            RuntimeError,
            AssertionError,
            ImportError,
        ) as error:
            kind = type(error) if isinstance(error, InputError) else InputError
            raise kind(f"node {step.name!r}, {step.description}: {error}") from None
        return {name: left(value) for name, value in results.items() if name}

    def run(self, inputs: Mapping[str, Any], timeline: Timeline | None = None) -> dict[str, Any]:
        inspected = {name: inspect(name, array) for name, array in inputs.items()}
        signatures = {name: signature for name, (_, _, signature) in inspected.items()}
        prepared, library, where = self._entries.get(tuple(signatures.items()), partial(self._enter, signatures))
        visits: list[Visit | HostStep] = []
        while True:
            stage, outputs = prepared.visit.stage, {}
            if prepared.runner:
                visits.append(prepared.visit)
                outputs = prepared.runner([inspected[name][1] for name in prepared.inputs], timeline)
            if stage.stop == self.source.length:
                self.latest = visits
                if timeline:
                    timeline.visits = visits
                return outputs
            start = stage.stop
            values = {name: array for name, (array, _, _) in inspected.items()} | outputs | dict(prepared.known)
            if stage.needed:
                values[stage.needed] = Known(np.array(library.to_host(values[stage.needed])))
            else:
                visits.append(step := self._host_step(start))
                begun, start = time.perf_counter(), start + 1
                values |= self._on_host(step, values, library, where)
                if timeline:
                    timeline.seconds.append(time.perf_counter() - begun)
            inspected = {name: inspect(name, values[name]) for name in self._alive_at(start) if name in values}
            key = (library, where, *((name, signature) for name, (_, _, signature) in inspected.items()))
            prepared = self._later(start).get(key, partial(self._continue, start, inspected, library, where))

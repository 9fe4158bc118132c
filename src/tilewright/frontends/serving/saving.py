"""A model as one file.

Its `source` is what every later release reads: the graph, the weights, and what the user asked for. Its `plans` are a
cache of launch lists, prepacked weights and machine code. They are used only by the very code that wrote them, on a
machine like theirs.
"""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, msgpack, structs
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.frontends.serving.ports import Declared
from tilewright.frontends.serving.source import Source
from tilewright.frontends.serving.stages import Form, Recipe, Stage, Stages
from tilewright.graph.checks import Bounds, NonZero
from tilewright.graph.constants import array_of, elements_of, value_of
from tilewright.graph.program import Target, prepacked
from tilewright.graph.quantization import stored_codes
from tilewright.graph.views import Buffer, Constant, View
from tilewright.hardware.ascend import Ascend
from tilewright.hardware.catalog import AnyMachine
from tilewright.hardware.machine import Cpu, Gpu, Machine
from tilewright.hardware.tensix import Tensix
from tilewright.ops.tensor import Tensor
from tilewright.planning.schedule import Command
from tilewright.runtime import cache as kernel_cache
from tilewright.runtime import container
from tilewright.runtime.arrays import HOST
from tilewright.runtime.executable import sources_of
from tilewright.runtime.launch_list import Call, Fault, LaunchList, Stored
from tilewright.runtime.machines import MachineName, backend_of, find_machine, linker_of
from tilewright.runtime.memory import Constants, HostMemory, key_of
from tilewright.runtime.regions import Region
from tilewright.runtime.runners import Interface
from tilewright.runtime.variants import Variant
from tilewright.sizes import Guard, Size, Trace

_SOURCES = (".py", ".cuh", ".toml")


class _Weight(Struct):
    dtype: DType
    shape: tuple[int, ...]
    key: bytes


class _SourceRecord(Struct):
    """`shapes` has the start, stop and step of each declared extent. A weight's block is named by its key."""

    kind: str
    title: str
    definition: bytes
    weights: dict[str, _Weight]
    machine_kind: str
    dtype: DType | None
    overrides: dict[str, Any]
    shapes: dict[str, list[tuple[int, int, int]]]
    simulated: Tensix | Ascend | None = None  # a machine that is present everywhere


class _StageRecord(NamedTuple):
    guards: Any
    recipe: Any
    interface: Any
    calls: Any
    faults: Any
    block_keys: list[bytes]
    arena_bytes: int
    ops: int
    variants: bytes  # those of each op, which are decoded only if the stage is used


class _PlansRecord(Struct):
    """A stage is a nest of plain values, in which a size is an extension: its position among the `polynomials`."""

    machine: AnyMachine
    sources: list[str]
    binaries: dict[str, bytes]
    polynomials: list[Any]
    stages: list[tuple[int, Any, list[bytes]]]  # where they start, their form, and one for each region


@cache
def _release() -> bytes:
    """Of all our code and data."""
    folders = sorted(os.walk(Path(__file__).parents[2]))
    files = (f"{folder}/{name}" for folder, _, names in folders for name in sorted(names) if name.endswith(_SOURCES))
    return b"".join(zlib.crc32(Path(name).read_bytes()).to_bytes(4) for name in files)


def _bytes_of(elements: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(elements).view(np.uint8).data


def _packed_bytes(stored: Stored, machine: Machine) -> memoryview:
    """On the CPU our own kernel lays the weights out. A GPU's are plain strided tensors, so it need not be present."""
    view, groups = stored
    if not groups:
        return _bytes_of(elements_of(view.buffer))
    if isinstance(machine, Cpu) or stored_codes(view, machine):
        return _bytes_of(Constants(HostMemory(HOST)).get(view, groups, machine).owner)
    packed = prepacked(Target(machine, backend_of(machine)), view.tensor, groups)
    elements = np.zeros(backend_of(machine).prepack(view.tensor, groups, machine, 0)[1], np.uint8)
    array_of(View.allocate("", packed), elements.view(view.dtype.numpy))[...] = value_of(view)
    return elements.data


class _Writer:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.stored = stages, dict[bytes, Stored]()
        self.sources, self.polynomials = dict[str, int](), dict[Any, int]()
        self.encode = msgpack.Encoder(enc_hook=self._size).encode

    def _size(self, size: Any) -> msgpack.Ext:
        return msgpack.Ext(0, self._number(size.terms).to_bytes(4))

    def _number(self, terms: Any) -> int:
        return self.polynomials.setdefault(terms, len(self.polynomials))

    def _guards(self, region: Region[Any]) -> list[Any]:
        return [(self._number(terms), *bounds) for terms, *bounds in region.guards]

    def _variant(self, region: Region[Variant]) -> Any:
        commands, workspace_bytes = region.value
        numbered = [(self.sources.setdefault(source, len(self.sources)), *rest) for source, *rest in commands]
        return self._guards(region), self.encode((numbered, workspace_bytes))

    def stage(self, region: Region[Stage]) -> bytes:
        stage = self.stages.with_kernels(region)
        launches, keys = stage.launches, []
        for stored in launches.blocks:
            assert stored is not None
            self.stored[key := key_of(*stored)] = stored
            keys.append(key)
        faults = [
            (name, (own.extent, own.from_end) if isinstance(own, Bounds) else None) for name, own in launches.faults
        ]
        variants = [[self._variant(each) for each in own.regions] for own in stage.kernels.variants]
        calls, sizes = [call[:3] for call in launches.calls], (launches.arena_bytes, launches.ops)
        head = self._guards(region), stage.recipe, stage.interface
        return self.encode(_StageRecord(*head, calls, faults, keys, *sizes, self.encode(variants)))

    def plans(self) -> _PlansRecord:
        """Those of whole models. For one in several stages, only the machine code is kept."""
        machine, records, sources = self.stages.machine, [], list[str]()
        for (start, form), regions in self.stages.regions.items():
            whole = [each for each in regions.regions if start == 0 and each.value.stop == self.stages.source.length]
            records += [(start, form, [*map(self.stage, whole)])] if whole else []
            for region in regions.regions:
                sources += sources_of(
                    each for own in self.stages.with_kernels(region).kernels.variants for each in own.regions
                )
        binaries = linker_of(machine).compile_all(list(dict.fromkeys(sources)), machine, lambda _: None)
        assert isinstance(machine, Cpu | Gpu)
        return _PlansRecord(machine, list(self.sources), binaries, list(self.polynomials), records)


def _blocks(stages: Stages, declared: Declared | None) -> Iterator[tuple[str, bytes | memoryview]]:
    source, machine, writer = stages.source, stages.machine, _Writer(stages)
    weights = {name: _Weight(view.dtype, view.shape, key_of(view, 0)) for name, view in source.constants.items()}
    extents = declared.extents if declared else {}
    shapes = {name: [(each.start, each.stop, each.step) for each in own] for name, own in extents.items()}
    asked = (
        machine.kind,
        stages.dtype,
        dict(stages.overrides),
        shapes,
        machine if isinstance(machine, Tensix | Ascend) else None,
    )
    yield "source", msgpack.encode(_SourceRecord(source.kind, source.title, source.definition_bytes(), weights, *asked))
    if isinstance(machine, Cpu | Gpu):
        yield "release", _release()
        yield "plans", msgpack.encode(writer.plans())
    for key, stored in ({key_of(view, 0): Stored(view) for view in source.constants.values()} | writer.stored).items():
        yield key.hex(), _packed_bytes(stored, machine)


def save(path: Path, stages: Stages, declared: Declared | None) -> None:
    container.write(path, _blocks(stages, declared))


def _tuples(tree: Any) -> Any:
    return tuple(map(_tuples, tree)) if isinstance(tree, list) else tree


class _LazyVariant(Region[Variant]):
    """Most of a file's variants are never asked for."""

    def __init__(self, guards: tuple[Guard, ...], read: Any) -> None:
        self.guards, self._read = guards, cache(read)

    @property
    def value(self) -> Variant:  # type: ignore[override]
        variant: Variant = self._read()
        return variant


class SavedModel:
    def __init__(self, blocks: Mapping[str, memoryview], wait_for_check: Callable[[], None]) -> None:
        self._blocks, release = blocks, _release()
        wait_for_check()
        self._record = record = msgpack.decode(self._blocks["source"], type=_SourceRecord)
        self._has_plans = bytes(self._blocks.get("release", b"")) == release
        self.kind = record.kind
        self.shapes = {name: tuple(range(*each) for each in own) for name, own in record.shapes.items()}

    def constant(self, name: str, key: bytes, dtype: DType) -> Buffer:
        elements = np.frombuffer(self._blocks[key.hex()], dtype.numpy)
        return Buffer(name, dtype, elements.size, constant=Constant(key, elements.view))

    def source(self) -> tuple[str, bytes, dict[str, View]]:
        """Its title, its definition and its constants."""
        constants = {
            name: View(self.constant(name, own.key, own.dtype), (), ()).with_axes(
                Tensor.dense(own.dtype, own.shape).axes
            )
            for name, own in self._record.weights.items()
        }
        return self._record.title, self._record.definition, constants

    def _machine(self, name: MachineName) -> Machine:
        if name is None and self._record.simulated:
            return self._record.simulated
        if name is None and self._record.machine_kind == "cpu":
            name = "cpu"
        return find_machine(name)

    def _overrides(self, target: Machine, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Choices are for one kind of machine. `quantize` says what the model computes, so it outlasts them."""
        saved = self._record.overrides
        rounding = {"quantize": saved["quantize"]} if "quantize" in saved and isinstance(target, Cpu | Gpu) else {}
        keeps_choices = target.kind == self._record.machine_kind and given.keys() <= {"quantize"}
        return {**(saved if keeps_choices else rounding), **given}

    def stages(
        self, source: Source, machine: MachineName, dtype: DType | None, overrides: Mapping[str, Any]
    ) -> tuple[Stages, bool]:
        """And whether the file's plans are among them."""
        record, target = self._record, self._machine(machine)
        plans = msgpack.decode(self._blocks["plans"], type=_PlansRecord) if self._has_plans else None
        is_as_saved = dtype in (None, record.dtype) and dict(overrides) in ({}, record.overrides)
        if not (plans and is_as_saved and _serves(plans.machine, target)):
            return Stages(source, target, dtype or record.dtype, self._overrides(target, overrides)), False
        stages, reader = Stages(source, plans.machine, record.dtype, record.overrides), _Reader(self, plans)
        kernel_cache.provide(plans.binaries)
        for start, form, regions in plans.stages:
            stages.restore(start, _tuples(form), [reader.stage(stages, _tuples(form), each) for each in regions])
        return stages, True


def _serves(planned: Machine, present: Machine) -> bool:
    """Plans for a GPU of the catalogue serve a card that has all that they count on."""
    if isinstance(planned, Gpu) and isinstance(present, Gpu):
        sizes = ("capability", "sms", "shared_bytes", "resident_clusters")
        return all(getattr(planned, name) == getattr(present, name) for name in sizes)
    return planned == structs.replace(present, name=planned.name)


class _Reader:
    def __init__(self, saved: SavedModel, plans: _PlansRecord) -> None:
        self.saved, self.sources = saved, plans.sources
        self.terms = cache(lambda number: _tuples(plans.polynomials[number]))
        (ended := Trace(())).end()
        size = cache(lambda number: Size(self.terms(number), 0, ended))
        self.decode = msgpack.Decoder(ext_hook=lambda _, data: size(int.from_bytes(data))).decode

    def _guards(self, guards: Any) -> tuple[Guard, ...]:
        return tuple(Guard(self.terms(number), low, high, tuple(excluded)) for number, low, high, excluded in guards)

    def _variant(self, content: bytes) -> Variant:
        commands, workspace_bytes = _tuples(self.decode(content))
        return Variant(tuple(Command(self.sources[number], *rest) for number, *rest in commands), workspace_bytes)

    def _variants(self, content: bytes) -> list[list[Region[Variant]]]:
        return [
            [_LazyVariant(self._guards(own), partial(self._variant, rest)) for own, rest in op]
            for op in self.decode(content)
        ]

    def stage(self, stages: Stages, form: Form, content: bytes) -> Region[Stage]:
        saved = _StageRecord(*self.decode(content))
        blocks = [Stored(View(self.saved.constant("weights", key, DType.u8), (), ())) for key in saved.block_keys]
        faults = [Fault(name, Bounds(*bounds) if bounds else NonZero()) for name, bounds in saved.faults]
        calls, (inputs, outputs) = [Call(*call) for call in _tuples(saved.calls)], _tuples(saved.interface)
        launches = LaunchList(calls, saved.ops, faults, blocks, saved.arena_bytes)
        interface = Interface(inputs, tuple((name, DType(dtype), shape) for name, dtype, shape in outputs))
        lowering = stages.lowering_again(0, form, recipe := Recipe(*_tuples(saved.recipe)))
        variants = partial(self._variants, saved.variants)
        stage = Stage(recipe, stages.source.length, None, interface, (), launches, lowering, variants)
        return Region(self._guards(saved.guards), stage)

"""A model as stages, each planned once for a region of sizes. Most models are one stage.

A stage is found by where it starts and by the forms of the values that it is given: their types, ranks and
alignments. All else about them is the call's numbers: shapes, strides, and integers that shapes depend on.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType, parse_dtype
from tilewright.frontends.serving.source import Imported, Source
from tilewright.graph.constants import constant, value_of
from tilewright.graph.program import GraphLayout, Target
from tilewright.graph.size_values import MOST_SIZES, of_sizes, sizes_in
from tilewright.graph.views import View
from tilewright.hardware.machine import Machine
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import Device
from tilewright.runtime.executable import Executable, Kernels
from tilewright.runtime.launch_list import LaunchList, Lowering
from tilewright.runtime.machines import backend_of
from tilewright.runtime.open_tensors import open_tensor
from tilewright.runtime.recent import Recent
from tilewright.runtime.regions import Calls, Region, Regions
from tilewright.runtime.runners import Interface
from tilewright.runtime.variants import Variant
from tilewright.sizes import Numbers, Polynomial, Trace, evaluator

_MOST_REGIONS, _MOST_FORMS = 64, 1024


class Known(NamedTuple):
    """A value that planning may look into."""

    array: NDArray[Any]


Value: TypeAlias = Tensor | Known | None  # None for one that only the host can hold
Form: TypeAlias = tuple[tuple[Any, ...], ...]


def _has_sizes(value: Known) -> bool:
    return value.array.dtype in (np.int32, np.int64) and value.array.size <= MOST_SIZES


def _split(name: str, value: Value) -> tuple[tuple[Any, ...], Numbers]:
    """Into its form and its numbers."""
    if value is None:
        return (name,), ()
    if isinstance(value, Tensor):
        return (name, value.dtype, len(value.shape), value.alignment), (*value.shape, *value.strides)
    form = name, parse_dtype(value.array.dtype), value.array.shape
    return (form, value.array.ravel().tolist()) if _has_sizes(value) else ((*form, value.array.tobytes()), ())


def split(values: Mapping[str, Value]) -> tuple[Form, Numbers]:
    parts = [_split(name, value) for name, value in values.items()]
    return tuple(form for form, _ in parts), tuple(number for _, numbers in parts for number in numbers)


class Recipe(NamedTuple):
    """All that a stage's import hung on, so that it can be done again."""

    numbers: Numbers
    fixed: Sequence[int]
    solved: Sequence[tuple[int, Polynomial]]


@dataclass(eq=False)
class Stage:
    """`known` has each value's name, type and shape, and its sizes or its array. See `Imported` for the rest."""

    recipe: Recipe
    stop: int
    needed: str | None
    interface: Interface
    known: Sequence[tuple[str, DType, tuple[int, ...], Any]]
    launches: LaunchList
    lowering: Callable[[], Lowering]
    saved_variants: Callable[[], Sequence[Iterable[Region[Variant]]]] = tuple
    kernels: Kernels = field(init=False)
    executables: dict[Device, Executable] = field(default_factory=dict)

    @cached_property
    def at(self) -> Callable[[Numbers], tuple[Interface, Sequence[tuple[str, DType, tuple[int, ...], Any]]]]:
        return evaluator((self.interface, self.known))


class Stages:
    def __init__(self, source: Source, machine: Machine, dtype: DType | None, overrides: Mapping[str, Any]) -> None:
        self.source, self.machine, self.dtype, self.overrides = source, machine, dtype, overrides
        self._ports = {port.name: port for port in (*source.inputs, *source.optional_inputs)}
        self.regions = Recent[Regions[Stage]](_MOST_FORMS)

    def _extents(self, name: str, shape: Sequence[int], first: int, trace: Trace, named: dict[str, int]) -> list[int]:
        port, extents = self._ports.get(name), []
        for axis, position in enumerate(range(first, first + len(shape))):
            if port and port.shape and isinstance(port.shape[axis], int):
                extents.append(trace.constant(position))
            elif port and (key := port.axis_name(axis)) in named and trace.number(position) == named[key]:
                extents.append(named[key])
            else:
                extents.append(trace.symbol(position))
                named.setdefault(port.axis_name(axis) if port else "", extents[-1])
        return extents

    def imported(self, start: int, form: Form, trace: Trace) -> Imported:
        parts, position, named = {}, 0, dict[str, int]()
        for name, *facts in form:
            parts[name] = position, facts
            if facts:
                position += 2 * facts[1] if isinstance(facts[1], int) else 0 if facts[2:] else int(np.prod(facts[1]))

        def given(name: str) -> Tensor | View | None:
            match parts[name]:
                case first, [dtype, int(rank), alignment]:
                    shape, strides = (tuple(trace.numbers[at : at + rank]) for at in (first, first + rank))
                    extents = self._extents(name, shape, first, trace, named)
                    return open_tensor(trace, Tensor(DType(dtype), shape, strides, alignment), extents, first + rank)
                case first, [dtype, shape]:
                    sizes = map(trace.symbol, range(first, first + int(np.prod(shape))))
                    return of_sizes(list(sizes), shape, DType(dtype))
                case _, [dtype, shape, content]:
                    return constant(np.frombuffer(content, DType(dtype).numpy).reshape(shape), name)
            return None

        return self.source.import_stage(start, parts.keys(), given, self.dtype)

    def _lowered(self, imported: Imported) -> Lowering:
        target = Target(self.machine, backend_of(self.machine))
        return Lowering(GraphLayout.of(imported.graph, target, self.overrides))

    def lowering_again(self, start: int, form: Form, recipe: Recipe) -> Callable[[], Lowering]:
        """For a stage that was loaded, once sizes come that it has no kernels for."""

        def lowering() -> Lowering:
            trace = Trace(recipe.numbers, frozenset(recipe.fixed), dict(recipe.solved))
            return self._lowered(self.imported(start, form, trace))

        return cache(lowering)

    def _planned(self, start: int, form: Form, trace: Trace) -> Stage:
        imported = self.imported(start, form, trace)
        lowering, known = self._lowered(imported), []
        for name, view in imported.known.items():
            known.append((name, view.dtype, view.shape, sizes_in(view) or value_of(view)))
        recipe = Recipe(trace.numbers, sorted(trace.fixed), list(trace.solved.items()))
        interface = Interface.of(lowering.layout.graph)
        return Stage(recipe, imported.stop, imported.needed, interface, known, lowering.launches, lambda: lowering)

    def _regions(self, start: int, form: Form) -> Regions[Stage]:
        return self.regions.get((start, form), partial(Regions, _MOST_REGIONS))

    def restore(self, start: int, form: Form, regions: Sequence[Region[Stage]]) -> None:
        self.regions.get((start, form), partial(Regions, _MOST_REGIONS, regions))

    def with_kernels(self, region: Region[Stage]) -> Stage:
        if not hasattr(stage := region.value, "kernels"):
            stage.kernels = Kernels(stage.launches, self.machine, stage.lowering, region.guards, stage.saved_variants())
        return stage

    def find(self, start: int, values: Mapping[str, Value], alone: bool = False) -> tuple[Stage, Numbers]:
        """One that is planned `alone` serves just these sizes."""
        form, numbers = split(values)
        regions, make = self._regions(start, form), partial(self._planned, start, form)
        return self.with_kernels(regions.alone(numbers, make) if alone else regions.get(numbers, make)), numbers

    def cover(self, values: Mapping[str, Value], calls: Calls) -> Iterable[tuple[Stage, Calls]]:
        """The first stages of calls that have the form of these values."""
        form, _ = split(values)
        for region, own in self._regions(0, form).cover(calls, partial(self._planned, 0, form)):
            yield self.with_kernels(region), own

"""A torch.export program as plain records, and as a `Source`. Importing these needs no PyTorch."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct, msgpack

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.pytorch.aten.table import OPERATORS, AtenCall, Declined
from tilewright.frontends.pytorch.formulas import Formula, symbols_in, value_of
from tilewright.frontends.pytorch.guards import Guards
from tilewright.frontends.serving.ports import Port
from tilewright.frontends.serving.source import Given, HostStep, Imported
from tilewright.graph.builder import Builder
from tilewright.graph.constants import value_of as array_of
from tilewright.graph.size_values import of_sizes, sizes_in
from tilewright.graph.views import View
from tilewright.ops.tensor import Tensor


class Result(Struct, frozen=True):
    """One that nothing reads has no name."""

    name: str
    dtype: DType
    shape: tuple[Any, ...]  # of formulas


class Call(Struct, frozen=True):
    """An argument is plain, a list, or a dict of one entry: a "value" by name, a "size", or a name in "torch"."""

    name: str
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: tuple[Result, ...]


class Program(Struct, frozen=True):
    """`limits` has the largest value that each symbol was exported for, if there is one."""

    inputs: tuple[Result, ...]
    outputs: dict[str, Result]
    calls: tuple[Call, ...]
    limits: dict[str, int]
    guards: tuple[str, ...] = ()


def _formula(nest: Any) -> Formula:
    return tuple(map(_formula, nest)) if isinstance(nest, list | tuple) else nest


def filled(argument: Any, fill: Callable[[str, Any], Any]) -> Any:
    if isinstance(argument, dict):
        ((kind, content),) = argument.items()
        return fill(kind, _formula(content))
    return [filled(each, fill) for each in argument] if isinstance(argument, list) else argument


def _reads(call: Call) -> list[str]:
    """Values, and the symbols of sizes."""
    names = [symbol for result in call.results for extent in result.shape for symbol in symbols_in(_formula(extent))]

    def note(kind: str, content: Any) -> None:
        names.extend([content] if kind == "value" else symbols_in(content) if kind == "size" else [])

    filled([call.args, list(call.kwargs.values())], note)
    return list(dict.fromkeys(names))


def _port(name: str, result: Result) -> Port:
    extents = (each if isinstance(each, int | str) else "?" for each in result.shape)
    return Port(name, result.dtype, tuple(extents))


class _Stage:
    def __init__(self, source: "ExportedSource", names: Collection[str], given: Given) -> None:
        self.source, self.names, self.given, self.g = source, names, given, Builder()
        self.values: dict[str, View] = {}
        self.sizes: dict[Formula, int] = {}

    def bind_inputs(self) -> None:
        """Those that are one symbol first, for the others to be checked against."""
        inputs, limits = self.source.program.inputs, self.source.program.limits
        extents = [
            (each, *pair) for each in inputs for pair in zip(each.shape, self.view(each.name).shape, strict=True)
        ]
        for result, formula, extent in sorted(extents, key=lambda each: not isinstance(each[1], str)):
            given = f"input {result.name} has an extent of {extent}"
            for symbol in set(symbols_in(_formula(formula))) - self.sizes.keys():  # as in 2 * n + 1
                first, second = (value_of(_formula(formula), {symbol: n}) for n in (0, 1))
                self.sizes[symbol], rest = divmod(extent - first, step := second - first)
                if rest:
                    raise InputError(
                        f"{given}, but was exported for steps of {step}; {extent - rest + step} would work"
                    )
                if symbol in limits and extent > (limit := first + step * limits[symbol]):
                    raise InputError(f"{given}, but was exported for at most {limit}")
            if extent != (wanted := self.size(formula)):
                raise InputError(f"{given}, where the others call for {wanted}")

    def view(self, name: str) -> View:
        if name not in self.values:
            given = self.given(name) if name in self.names else self.source.constants[name]
            if given is None:
                raise InputError(f"{name} has a type that is not supported; use torch.compile")
            self.values[name] = self.g.input(name, given) if isinstance(given, Tensor) else given
        return self.values[name]

    def size(self, nest: Any) -> int:
        for symbol in (symbol for symbol in symbols_in(_formula(nest)) if symbol not in self.sizes):
            (self.sizes[symbol],) = sizes_in(self.view(symbol)) or [int(array_of(self.view(symbol)))]
        return value_of(_formula(nest), self.sizes)

    def translate(self, call: Call) -> None:
        def fill(kind: str, content: Any) -> Any:
            return self.view(content) if kind == "value" else self.size(content) if kind == "size" else content

        if call.operator not in OPERATORS:
            raise Declined
        self.g.name, shapes = call.name, [tuple(map(self.size, result.shape)) for result in call.results]
        kwargs = {key: filled(each, fill) for key, each in call.kwargs.items()}
        context = AtenCall(self.g, call.results[0].dtype, shapes[0], on_host=True)
        made = OPERATORS[call.operator](context, *filled(call.args, fill), **kwargs)
        views: dict[str, View] = {}
        for result, shape, view in zip(
            call.results, shapes, [made] if isinstance(made, View) else made or (), strict=True
        ):
            if result.name and (not view or view.shape != shape):
                raise Declined
            views |= {result.name: self.g.cast(view, result.dtype)} if result.name and view else {}
        self.values |= views

    def dense(self, name: str, view: View) -> View:
        self.g.name = name
        return self.g.output(view, Tensor.dense(view.dtype, view.shape))

    def left(self, stop: int) -> Imported:
        wanted = dict.fromkeys([*self.source.alive_at(stop), *_reads(self.source.program.calls[stop])])
        new = [name for name in wanted if name not in self.names]
        known = {name: of_sizes([self.sizes[name]], ()) for name in new if name in self.sizes}
        known |= {name: self.source.constants[name] for name in new if name in self.source.constants}
        outputs = {name: self.dense(name, self.values[name]) for name in new if name not in known}
        return Imported(self.g.graph(outputs), known, stop)


class ExportedSource:
    kind = "torch.export"
    optional_inputs: Sequence[Port] = ()

    def __init__(self, title: str, program: Program, constants: Mapping[str, View]) -> None:
        self.title, self.program, self.constants, self.length = title, program, constants, len(program.calls)
        self.inputs: Sequence[Port] = [_port(each.name, each) for each in program.inputs]
        self.outputs: Sequence[Port] = [_port(name, each) for name, each in program.outputs.items()]
        self._announced: set[str] = set()
        self._guards = Guards(title, program.guards)

    @staticmethod
    def restore(title: str, definition: bytes, constants: dict[str, View]) -> "ExportedSource":
        return ExportedSource(title, msgpack.decode(definition, type=Program), constants)

    def definition_bytes(self) -> bytes:
        return msgpack.encode(self.program)

    def check(self, inputs: Mapping[str, Tensor]) -> None:
        self._guards.check(inputs)

    def announce(self, operators: Collection[str]) -> None:
        if new := sorted(set(operators) - self._announced):
            self._announced.update(new)
            warnings.warn(f"{self.title} runs {', '.join(new)} on the host, through PyTorch", stacklevel=4)

    def _lives(self) -> Iterator[tuple[str, range]]:
        """A symbol is left by the first stage, which has it from the inputs."""
        calls = list(enumerate(self.program.calls))
        lasts = {name: position for position, call in calls for name in _reads(call)}
        lasts |= {each.name: self.length for each in self.program.outputs.values()}
        firsts = {result.name: position + 1 for position, call in calls for result in call.results}
        yield from ((each.name, range(lasts.pop(each.name, 0) + 1)) for each in self.program.inputs)
        yield from (
            (name, range(firsts.get(name, 0), last + 1)) for name, last in lasts.items() if name not in self.constants
        )

    @cached_property
    def _all_lives(self) -> dict[str, range]:
        return dict(self._lives())

    def alive_at(self, position: int) -> Sequence[str]:
        return [name for name, life in self._all_lives.items() if position in life]

    def import_stage(self, start: int, names: Collection[str], given: Given, dtype: DType | None) -> Imported:
        stage = _Stage(self, names, given)
        if start == 0:
            stage.bind_inputs()
        for position, call in enumerate(self.program.calls[start:], start):
            try:
                stage.translate(call)
            except Declined:
                return stage.left(position)
        outputs = {name: stage.dense(name, stage.view(each.name)) for name, each in self.program.outputs.items()}
        return Imported(stage.g.graph(outputs), {}, self.length)

    def host_step(self, position: int) -> HostStep:
        from tilewright.frontends.pytorch.host import on_host

        call = self.program.calls[position]
        self.announce([call.operator])
        run = on_host(
            call.operator, lambda fill: filled([call.args, list(call.kwargs.values())], fill), list(call.kwargs)
        )
        names = [result.name for result in call.results]
        description = f"{call.operator} on the host, through PyTorch"
        return HostStep(call.name, description, _reads(call), lambda values: dict(zip(names, run(values), strict=True)))

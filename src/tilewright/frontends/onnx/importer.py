"""Walks a model's nodes with its inputs' shapes known, so that shape arithmetic folds away as it is met.

It stops at a node that needs a value which kernels must first compute, or that only the host can run. What it has
by then is a stage, and the next one starts from there.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError
from tilewright.frontends.onnx.context import Context, ExtentsNeeded, ValueNeeded, arguments
from tilewright.frontends.onnx.host import HOST_OPERATORS
from tilewright.frontends.onnx.narrowing import Narrowing
from tilewright.frontends.onnx.source import Node, OnnxModel, Unsupported, extents_name
from tilewright.frontends.onnx.table import OPERATORS
from tilewright.frontends.serving.source import Given, Imported
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant, value_of
from tilewright.graph.nodes import Graph
from tilewright.graph.size_values import MOST_SIZES, sizes_in
from tilewright.graph.views import View
from tilewright.ops.tensor import Tensor

# None stands for a value that only the host can hold, such as a sequence.
Scope: TypeAlias = MutableMapping[str, View | None]
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_MOST_NESTING = 32


class _Outermost(dict[str, View | None]):
    """Looks up what the stage is given only once it is read, so that the rest leave no guards."""

    def __init__(self, find: Callable[[str], View | None]) -> None:
        self._find = find

    def __missing__(self, name: str) -> View | None:
        self[name] = self._find(name)
        return self[name]


class _Importer:
    def __init__(self, source: OnnxModel, names: Collection[str], given: Given, dtype: DType | None) -> None:
        self.source, self.names, self.given, self.g = source, names, given, Builder()
        self.narrowing, self.depth = Narrowing(self.g, dtype), 0
        self.scope, self.opset = _Outermost(self._find), source.definition.opsets.get("", 1)
        self.constants: MutableMapping[str, View] = ChainMap({}, source.constants)
        self.told: View | None = None

    def _find(self, name: str) -> View | None:
        if name not in self.names:
            if not (nodes := self.source.constant_nodes(name)):
                return self.source.constants.get(name)
            for node in nodes:
                self.run(node, self.scope, self.opset)
            return self.scope[name]
        if not isinstance(given := self.given(name), Tensor):
            return given
        view = self.g.input(name, given)
        if not any(port.name == name for port in (*self.source.inputs, *self.source.optional_inputs)):
            return self.narrowing.carried(view)
        return self.narrowing.narrowed(view) if view.rank > 1 else view  # a vector may give a shape

    def run(self, node: Node, scope: Scope, opset: int) -> None:
        inputs = [scope[name] if name else None for name in node.inputs]
        if any(name and view is None for name, view in zip(node.inputs, inputs, strict=True)):
            raise Unsupported("a type that we lack")
        self.g.name = self.g.name if self.depth else node.name
        try:
            results = self._results(node, inputs, scope, opset)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            kind = type(error) if isinstance(error, InputError) else InputError
            raise kind(f"{node.operator} node {node.name!r}: {error}") from None
        scope.update(zip(node.outputs, results, strict=False))

    def _nested(self, nodes: Sequence[Node], scope: Scope, opset: int, keeps_names: bool) -> None:
        if self.depth >= _MOST_NESTING:
            raise InputError(f"functions and branches nest over {_MOST_NESTING} deep, or call themselves")
        self.depth += 1
        try:
            for node in nodes:
                self.g.name = node.name if keeps_names else self.g.name
                self.run(node, scope, opset)
        finally:
            self.depth -= 1

    def _results(self, node: Node, inputs: Sequence[View | None], scope: Scope, opset: int) -> Sequence[View | None]:
        outputs = max((i + 1 for i, name in enumerate(node.outputs) if name), default=0)
        context = Context(self.g, opset, outputs, self.told, is_nested=self.depth > 0)
        is_constant = all(view.is_constant and not view.is_open for view in inputs if view)
        try:
            if not node.function and node.operator in OPERATORS:
                return self._translated(node, context, inputs, is_constant)
            if node.operator == "If" and inputs[0]:
                branch = node.bodies["then_branch" if context.value(inputs[0]).item() else "else_branch"]
                inner: Scope = ChainMap(
                    {name: self.constants.get(own) for name, own in branch.constants.items()}, scope
                )
                self._nested(branch.nodes, inner, opset, keeps_names=True)
                return _all_ours([inner[name] for name in branch.outputs])
            if node.operator in HOST_OPERATORS:
                raise Unsupported
            return self._expanded(node, inputs, opset)
        except Unsupported as reason:
            if (
                node.operator.startswith("com.microsoft.") and reason.args and not node.function
            ):  # onnx has none of these
                raise InputError(f"it is not supported with {reason}") from None
            if not is_constant or not node.inputs or node.bodies or node.function or node.operator.startswith(_RANDOM):
                raise
        from tilewright.frontends.onnx.standard import folded

        return [constant(result) for result in folded(node, [view and value_of(view) for view in inputs], opset)]

    def _translated(self, node: Node, c: Context, inputs: Sequence[View | None], is_constant: bool) -> Sequence[View]:
        tensors = _all_ours([self.constants.get(name) for name in node.tensors.values()])
        operands, values = arguments(node, inputs if is_constant else self.narrowing.inputs(node.operator, inputs))
        results = OPERATORS[node.operator](c, *operands, **values, **dict(zip(node.tensors, tensors, strict=True)))
        results = [results] if isinstance(results, View) else results
        if len(results) < c.outputs:
            raise Unsupported(f"{c.outputs} outputs")
        return self.narrowing.results(node.operator, inputs, results)

    def _expanded(self, node: Node, inputs: Sequence[View | None], opset: int) -> Sequence[View | None]:
        """Through the nodes that define it, in the model or in the standard."""
        from tilewright.frontends.onnx.standard import expansion

        body, names, own_opset, constants = expansion(self.source.definition, node, inputs, opset)
        inner: Scope = {name: view for name, view in zip(names, inputs, strict=False) if view}
        outer, self.constants = self.constants, constants
        try:
            self._nested(body.nodes, inner, own_opset, keeps_names=False)
        finally:
            self.constants = outer
        return [inner.get(name) for name in body.outputs]

    def _holder(self, node: Node, needed: View, built: int) -> str | None:
        """An input of the node through which it can be told a value. `built` counts our nodes from before it."""
        sources = {needed.buffer}
        for own in reversed(self.g.nodes[built:]):
            if any(view.buffer in sources for view in own.writes):
                sources |= {view.buffer for view in own.reads if not (view.buffer.constant or view.buffer.sizes)}
        views = {name: view for name in node.reads if (view := self.scope[name]) and view.buffer in sources}
        return next(iter(views), None) if all(view.size <= MOST_SIZES for view in views.values()) else None

    def _left(self, stop: int, needed: str | None) -> Imported:
        """A constant that the host reads is passed whole. Sizes as floats go as data, for a known float is not open."""
        hosted = () if needed else self.source.nodes[stop].reads
        outputs, known = {}, {}
        for name in dict.fromkeys([*self.source.alive_at(stop), *hosted]):
            is_default = name in self.source.constants and name not in hosted
            if name in self.names or is_default or (view := self.scope[name]) is None:
                continue
            self.g.name, is_fixed = name, not view.is_open
            is_wanted = is_fixed and (name in hosted or view.size <= MOST_SIZES)
            if is_wanted and (view.is_constant or (view.dtype not in FLOATS and sizes_in(view) is not None)):
                known[name] = view
            else:
                outputs[name] = self.g.output(view, Tensor.dense(view.dtype, view.shape))
        return Imported(self.g.graph(outputs), known, stop, needed)

    def _left_with_extents(self, stop: int, extents: View) -> Imported:
        name = extents_name(stop)
        computed = self.g.output(extents, Tensor.dense(DType.i64, extents.shape))
        left = self._left(stop, name)
        return replace(left, graph=self.g.graph({**left.graph.outputs, name: computed}))

    def stage(self, start: int) -> Imported:
        for name in self.names if start == 0 else ():
            self.g.name = name
            self.scope[name] = self._find(name)
        for position, node in enumerate(self.source.nodes[start:], start):
            built, self.told = len(self.g.nodes), self.scope[extents_name(position)]
            try:
                self.run(node, self.scope, self.opset)
            except ExtentsNeeded as error:
                return self._left_with_extents(position, error.view)
            except ValueNeeded as error:
                if (needed := self._holder(node, error.view, built)) in self.names:
                    return Imported(Graph({}, {}, []), {}, start, needed)  # it can be known from the start
                return self._left(position, needed)
            except Unsupported:
                return self._left(position, None)
        outputs = {}
        for name, declared in ((port.name, port.dtype) for port in self.source.outputs):
            if (view := self.scope[name]) is None:
                raise InputError(f"output {name!r} of {self.source.title} is not a tensor of {', '.join(DType)}")
            self.g.name, dtype = name, declared if declared and self.narrowing.dtype else view.dtype
            outputs[name] = self.g.output(view, Tensor.dense(dtype, view.shape))
        return Imported(self.g.graph(outputs), {}, len(self.source.nodes))


def _all_ours(views: Sequence[View | None]) -> list[View]:
    if None in views:
        raise Unsupported("a type that we lack")
    return [view for view in views if view]


def import_stage(source: OnnxModel, start: int, names: Collection[str], given: Given, dtype: DType | None) -> Imported:
    """`names` are the values that the caller or earlier stages have left."""
    return _Importer(source, names, given, dtype).stage(start)

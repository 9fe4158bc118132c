"""Walks a model's nodes with its inputs' shapes known, so that shape arithmetic folds away as it is met."""

import copy
from collections import ChainMap, Counter
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.onnx import elementwise, layers, resize, shapes  # noqa: F401  (they fill OPERATORS)
from tilewright.frontends.onnx.context import OPERATORS, Context
from tilewright.frontends.onnx.loading import ModelFile, Unsupported, dtype_of, in_running_order
from tilewright.frontends.onnx.narrowing import Narrowing
from tilewright.graph.builder import Builder
from tilewright.graph.constants import constant, value_of
from tilewright.graph.nodes import Graph
from tilewright.graph.views import View
from tilewright.ops.tensor import Tensor

# None stands for what an unsupported node would have made.
Scope: TypeAlias = MutableMapping[str, View | Unsupported | None]
_STANDARD = ("", "ai.onnx")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_MOST_NESTING = 32


def _opset(imports: Sequence[Any], default: int = 1) -> int:
    return next((int(entry.version) for entry in imports if entry.domain in _STANDARD), default)


class _Importer:
    def __init__(self, file: ModelFile, dtype: DType | None) -> None:
        self.file, self.g = file, Builder()
        self.narrowing = Narrowing(self.g, dtype)
        self.functions = {(each.domain, each.name, each.overload): each for each in file.proto.functions}
        self.unsupported: Counter[str] = Counter()
        self.depth = 0

    def run(self, nodes: Sequence[Any], scope: Scope, opset: int) -> None:
        self.depth += 1
        if self.depth > _MOST_NESTING:
            raise InputError(f"functions and branches nest over {_MOST_NESTING} deep, or call themselves")
        for node in nodes:
            if self.depth == 1 or node.name:
                self.g.name = node.name or next(iter(node.output), node.op_type)
            if missing := [name for name in node.input if name and name not in scope]:
                raise InputError(f"node {self.g.name!r} reads {missing[0]!r}, which nothing in the model makes")
            try:
                results: Sequence[View | None] = self._node(node, scope, opset)
            except Unsupported as reason:
                name = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
                self.unsupported[f"{name} with {reason}" if str(reason) else name] += 1
                results = []
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                kind = type(error) if isinstance(error, InputError) else InputError
                raise kind(f"{node.op_type} node {self.g.name!r}: {error}") from None
            scope.update({name: results[i] if i < len(results) else None for i, name in enumerate(node.output)})
        self.depth -= 1

    def _node(self, node: Any, scope: Scope, opset: int) -> Sequence[View | None]:
        is_standard = node.domain in _STANDARD
        translate = OPERATORS.get(node.op_type) if is_standard else None
        inputs = [_view(scope[name]) if name else None for name in node.input]
        if any(name and scope[name] is None for name in node.input):
            if translate or (is_standard and node.op_type == "If") or self._function(node, None, opset):
                return []
            raise Unsupported
        attributes = {attribute.name: attribute for attribute in node.attribute}
        is_constant = all(view.is_constant for view in inputs if view)
        context = Context(self.g, opset, max((i + 1 for i, name in enumerate(node.output) if name), default=0))
        if translate:
            operands = inputs if is_constant else self.narrowing.inputs(inputs)
            results = translate(context, *operands, **{name: self._attribute(a) for name, a in attributes.items()})
            results = [results] if isinstance(results, View) else results
            if len(results) < context.outputs:
                raise Unsupported(f"{context.outputs} outputs")
            return self.narrowing.results(node.op_type, inputs, results)
        if is_standard and node.op_type == "If" and inputs[0]:
            branch = attributes["then_branch" if context.value(inputs[0]).item() else "else_branch"].g
            inner: Scope = ChainMap(dict(self.file.constants(branch.initializer)), scope)
            self.run(in_running_order(branch.node), inner, opset)
            return [_view(inner[value.name]) for value in branch.output]
        if found := self._function(node, inputs, opset):
            function, defaults = found
            inner = {name: view for name, view in zip(function.input, inputs, strict=False) if view}
            absent = {name for name in function.input if name not in inner}
            _instantiate(function.node, absent, defaults | attributes)
            self.run(function.node, inner, _opset(function.opset_import, opset))
            return [_view(inner.get(name)) for name in function.output]
        if is_standard and is_constant and node.input and not node.op_type.startswith(_RANDOM):
            return _evaluated(node, inputs, opset)
        raise Unsupported

    def _attribute(self, attribute: Any) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return constant(self.file.array(value), self.g.name)
        return value.decode() if isinstance(value, bytes) else value

    def _function(
        self, node: Any, inputs: Sequence[View | None] | None, opset: int
    ) -> tuple[Any, dict[str, Any]] | None:
        """The nodes that define an operator, in the model or in the standard, and its attributes' defaults."""
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return copy.deepcopy(function), {attribute.name: attribute for attribute in function.attribute_proto}
        if node.domain not in _STANDARD or not onnx.defs.has(node.op_type, opset):
            return None
        schema, function = onnx.defs.get_schema(node.op_type, opset), onnx.FunctionProto()
        if schema.has_function:
            function.ParseFromString(schema.get_function_with_opset_version(max(schema.function_opset_versions)))
        elif not schema.has_context_dependent_function:
            return None
        elif inputs is not None:
            types = [_type(view).SerializeToString() for view in inputs]
            version = max(schema.context_dependent_function_opset_versions)
            function.ParseFromString(
                schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
            )
            if not function.node:
                return None
        return function, {
            name: each.default_value for name, each in schema.attributes.items() if each.default_value.type
        }


def _view(value: View | Unsupported | None) -> View | None:
    if isinstance(value, Unsupported):
        raise value
    return value


def _type(view: View | None) -> Any:
    if view is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(view.dtype.numpy), view.shape)


def _instantiate(nodes: Sequence[Any], absent: set[str], given: Mapping[str, Any]) -> None:
    """Edits a function's nodes for a call that has the `given` attributes, and leaves out the `absent` inputs."""
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                node.attribute.remove(attribute)
            else:
                _instantiate(attribute.g.node, absent, given)


def _evaluated(node: Any, inputs: Sequence[View | None], opset: int) -> list[View]:
    """Any standard operator will do in a subgraph of constants: ONNX's own evaluator folds it."""
    feeds = {name: np.array(value_of(view)) for name, view in zip(node.input, inputs, strict=True) if view}
    try:
        results = [np.asarray(result) for result in ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)]
        for result in results:
            dtype_of(onnx.helper.np_dtype_to_tensor_dtype(result.dtype))
    except (RuntimeError, ImportError):
        raise Unsupported from None
    return [constant(result) for result in results]


def import_graph(file: ModelFile, inputs: Mapping[str, Tensor | NDArray[Any]], dtype: DType | None) -> Graph:
    """An input that is given as an array is a constant."""
    importer = _Importer(file, dtype)
    g, scope = importer.g, dict[str, View | Unsupported | None](file.initializers)
    for name, given in inputs.items():
        g.name = name
        if isinstance(given, Tensor):
            scope[name] = importer.narrowing.narrowed(g.input(name, given))
        else:
            scope[name] = constant(given, name)
    importer.run(file.nodes, scope, _opset(file.proto.opset_import))
    if importer.unsupported:
        listed = ", ".join(
            f"{name}{f' ({count} nodes)' * (count > 1)}" for name, count in sorted(importer.unsupported.items())
        )
        raise InputError(f"{file.path.name} needs operators that are not supported: {listed}")
    outputs = {}
    for value in file.proto.graph.output:
        g.name = value.name
        if not isinstance(view := scope.get(value.name), View):
            raise InputError(
                f"output {value.name!r} is made by nothing in {file.path.name}, or has an unsupported type"
            )
        declared = value.type.tensor_type.elem_type
        outputs[value.name] = g.output(
            view, Tensor.dense(dtype_of(declared) if declared and dtype else view.dtype, view.shape)
        )
    return g.graph(outputs)

"""What we ask of the onnx package while importing: operators defined as functions, and its own evaluator."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import signature
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.frontends.onnx.context import arguments, is_refused
from tilewright.frontends.onnx.host import HOST_OPERATORS
from tilewright.frontends.onnx.loading import STANDARD, Reader, opsets_of
from tilewright.frontends.onnx.source import Body, Definition, Node, OnnxModel, Unsupported, dtype_of
from tilewright.frontends.onnx.table import OPERATORS
from tilewright.graph.views import View
from tilewright.sizes import is_open

_EVALUATED_DOMAINS = (*STANDARD, "ai.onnx.ml")


def _type(view: View | None) -> Any:
    if view is None:
        return onnx.TypeProto()
    shape = [None if is_open(extent) else extent for extent in view.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(view.dtype.numpy), shape)


def _schema(node: Any, opset: int) -> Any:
    is_standard = node.domain in STANDARD and onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset) if is_standard else None


def _standard_function(node: Any, inputs: Sequence[View | None], opset: int) -> tuple[Any, dict[str, Any]]:
    schema, function = _schema(node, opset), onnx.FunctionProto()
    if schema and schema.has_function:
        function.ParseFromString(schema.get_function_with_opset_version(max(schema.function_opset_versions)))
    elif schema and schema.has_context_dependent_function:
        types = [_type(view).SerializeToString() for view in inputs]
        version = max(schema.context_dependent_function_opset_versions)
        function.ParseFromString(
            schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        )
    if not function.node:
        raise Unsupported
    return function, {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}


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


def expansion(
    model: Definition, node: Node, inputs: Sequence[View | None], opset: int
) -> tuple[Body, Sequence[str], int, dict[str, View]]:
    """The nodes that define an operator, their names for its inputs, their opset, and their tensors."""
    call = onnx.NodeProto.FromString(node.proto)
    if node.function:
        function = onnx.FunctionProto.FromString(model.functions[node.function])
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
    else:
        function, defaults = _standard_function(call, inputs, opset)
    present = {name for name, view in zip(function.input, inputs, strict=False) if view}
    _instantiate(function.node, set(function.input) - present, defaults | {each.name: each for each in call.attribute})
    reader = Reader(node.operator, None, model.functions)
    body = Body(reader.nodes(function.node), tuple(function.output), {}, ())
    return body, function.input, opsets_of(function.opset_import).get("", opset), reader.constants


def _for_evaluator(node: Node, opset: int) -> list[Any]:
    """It takes every Hardmax for that of opset 13, before which the axes from `axis` on were one."""
    if node.operator != "Hardmax" or opset >= 13:
        return [onnx.NodeProto.FromString(node.proto)]
    rows, hot, shape = (f"{node.outputs[0]}\0{part}" for part in ("rows", "hot", "shape"))
    return [
        onnx.helper.make_node("Flatten", node.inputs, [rows], axis=node.values.get("axis", 1)),
        onnx.helper.make_node("Hardmax", [rows], [hot], axis=1),
        onnx.helper.make_node("Shape", node.inputs, [shape]),
        onnx.helper.make_node("Reshape", [hot, shape], node.outputs),
    ]


def _evaluator(node: Node, opsets: Mapping[str, int], functions: Mapping[str, bytes]) -> Any:
    from onnx.reference import ReferenceEvaluator

    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.reads, node.outputs)
    )
    graph = onnx.helper.make_graph(_for_evaluator(node, opsets.get("", 1)), node.name, inputs, outputs)
    needed = functions.values() if node.function or node.bodies else ()
    return ReferenceEvaluator(graph, dict(opsets), [onnx.FunctionProto.FromString(each) for each in needed])


def on_host(model: Definition, node: Node) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Runs the node through onnx's own implementation."""
    try:
        evaluator = _evaluator(node, model.opsets, model.functions)
    except (RuntimeError, ImportError, TypeError, ValueError) as error:
        raise InputError(f"{node.operator} node {node.name!r} is not supported in this form: {error}") from None
    tensors = {name: model.other_constants[name] for name in node.reads if name in model.other_constants}
    constants = {name: onnx.numpy_helper.to_array(onnx.TensorProto.FromString(each)) for name, each in tensors.items()}

    def run(values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(evaluator.output_names, evaluator.run(None, constants | dict(values)), strict=True))

    return run


def folded(node: Node, inputs: Sequence[NDArray[Any] | None], opset: int) -> list[NDArray[Any]]:
    """Any standard operator will do among constants."""
    feeds = {name: np.array(value) for name, value in zip(node.inputs, inputs, strict=True) if name}
    try:
        results = [np.asarray(result) for result in _evaluator(node, {"": opset}, {}).run(None, feeds)]
        if "Sequence" in node.operator or "Optional" in node.operator or "" in node.outputs[: len(results)]:
            raise Unsupported
        for result in results:
            dtype_of(onnx.helper.np_dtype_to_tensor_dtype(result.dtype))
    except (RuntimeError, ImportError):
        raise Unsupported from None
    return results


def _all_nodes(model: Definition) -> Iterator[Node]:
    """Those in branches and in the functions that are called, too."""
    pending, seen = list(model.nodes), set()
    while pending:
        yield (node := pending.pop())
        pending += (inner for body in node.bodies.values() for inner in body.nodes)
        if node.function and node.function not in seen:
            seen.add(node.function)
            function = onnx.FunctionProto.FromString(model.functions[node.function])
            _instantiate(function.node, set(), {})
            pending += Reader(node.operator, None, model.functions).nodes(function.node)


def _takes(node: Node) -> bool:
    inputs, values = arguments(node, node.inputs)
    try:
        bound = signature(OPERATORS[node.operator]).bind(None, *inputs, **values, **node.tensors)
    except TypeError:
        return False
    return not is_refused(node, {**node.values, **bound.arguments})


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name}{f' ({count} nodes)' * (count > 1)}" for name, count in sorted(counts.items()))


def survey(source: OnnxModel) -> set[str]:
    """The operators that will be left to onnx's evaluator. Refuses a model with any that nothing here can run."""
    model, missing, hosted = source.definition, Counter[str](), set()
    for node in _all_nodes(model):
        is_standard = "." not in node.operator
        if node.function or node.operator in (*HOST_OPERATORS, "If") or (is_standard and node.operator in OPERATORS):
            continue
        if node.operator in OPERATORS:
            missing[f"{node.operator} with these inputs or attributes"] += not _takes(node)
            continue
        proto = onnx.NodeProto.FromString(node.proto)
        schema = _schema(proto, model.opsets.get("", 1))
        if schema and (schema.has_function or schema.has_context_dependent_function):
            continue
        try:
            if proto.domain not in _EVALUATED_DOMAINS:
                raise NotImplementedError
            if not node.bodies:
                _evaluator(node, model.opsets, {})
            hosted.add(node.operator)
        except (RuntimeError, ImportError, TypeError, ValueError):
            missing[node.operator] += 1
    if missing := +missing:
        raise InputError(f"{source.title} needs operators that are not supported: {_listed(missing)}")
    return hosted

"""Reads a model file, and refuses one that is damaged, cyclic, or points outside its folder."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.frontends.onnx.source import Body, Definition, Node, OnnxModel, Unsupported, dtype_of
from tilewright.frontends.onnx.streaming import initializers
from tilewright.frontends.serving.ports import Port
from tilewright.graph.constants import constant
from tilewright.graph.views import View
from tilewright.ops.tensor import ceil_div

STANDARD = ("", "ai.onnx")
_IN_A_BYTE = {"int4": 2, "uint4": 2, "float4_e2m1fn": 2, "int2": 4, "uint2": 4}
_DEQUANTIZERS = "DequantizeLinear", "GatherBlockQuantized"
_CODE_TYPES = {
    onnx.TensorProto.INT4: DType.i8,
    onnx.TensorProto.UINT4: DType.i8,
    onnx.TensorProto.FLOAT8E4M3FN: DType.e4m3,
}


def _port(value: Any, is_output: bool = False) -> Port:
    declared, kind = value.type.tensor_type, value.type.WhichOneof("value")
    try:
        dtype = (
            None
            if is_output and kind in (None, "tensor_type") and not declared.elem_type
            else dtype_of(declared.elem_type)
        )
    except Unsupported:
        names = dict(zip(onnx.TensorProto.DataType.values(), onnx.TensorProto.DataType.keys(), strict=True))
        found = names.get(declared.elem_type, declared.elem_type) if kind == "tensor_type" else kind
        raise InputError(
            f"{value.name!r} has type {found}; inputs and outputs must be tensors of {', '.join(DType)}"
        ) from None
    extents = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?" for d in declared.shape.dim
    )
    return Port(value.name, dtype, tuple(extents) if declared.HasField("shape") else None)


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    return {"" if entry.domain in STANDARD else entry.domain: int(entry.version) for entry in imports}


def _function_key(domain: str, name: str, overload: str) -> str:
    return f"{domain}.{name}:{overload}"


def in_running_order(nodes: Sequence[Any]) -> Sequence[Any]:
    """The file's own order where that is a valid one, as it usually keeps the fewest tensors alive."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = {position: [makers[name] for name in node.input if name in makers] for position, node in enumerate(nodes)}
    if all(maker < position for position, needed in needs.items() for maker in needed):
        return nodes
    try:
        return [nodes[position] for position in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        names = (nodes[position].name or nodes[position].op_type for position in error.args[1])
        raise InputError(f"the model has a cycle: {' → '.join(names)}") from None


class Reader:
    """Turns protos into our records, and gathers their tensors. External data lies beside `path`."""

    def __init__(self, title: str, path: Path | None, functions: Iterable[str] = ()) -> None:
        self.title, self.path, self.functions = title, path, set(functions)
        self.constants: dict[str, View] = {}
        self.other_constants: dict[str, bytes] = {}

    def add(self, tensor: Any, name: str) -> str:
        try:
            self.constants[name] = constant(self.array(tensor), name)
        except Unsupported:
            self.other_constants[name] = self._whole(tensor).SerializeToString()
        return name

    def adopt_codes(self, nodes: Sequence[Node], outputs: Iterable[str]) -> None:
        """Weights in 4 bits or fp8 become constants of our own, a byte for each, if they are only ever dequantised."""
        tensors = {name: onnx.TensorProto.FromString(each) for name, each in self.other_constants.items()}
        codes, others = set[str](), set(outputs)
        for node in nodes:
            is_dequantizer = node.operator.endswith(_DEQUANTIZERS) and not node.function
            is_ours = is_dequantizer and any(name in tensors for name in node.inputs[:1])
            (codes if is_ours else others).update(name for name in node.reads if name in tensors)
        if codes.isdisjoint(others) and all(tensors[name].data_type in _CODE_TYPES for name in codes):
            for name in sorted(codes):
                dtype = _CODE_TYPES[tensors[name].data_type].numpy
                self.constants[name] = constant(self.array(tensors[name], dtype).astype(dtype), name)
                del self.other_constants[name]

    def _whole(self, tensor: Any) -> Any:
        """With its data inside it, for onnx's own evaluator."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(onnx.numpy_helper.from_array(self.array(tensor, dtype), tensor.name))
        return tensor

    def _inner(self, tensor: Any) -> str:
        """No name in a model is likely to hold a NUL."""
        return self.add(self._whole(tensor), f"\0{len(self.constants) + len(self.other_constants)}")

    def _body(self, graph: Any) -> Body:
        nodes, outputs = self.nodes(in_running_order(graph.node)), tuple(value.name for value in graph.output)
        constants = {tensor.name: self._inner(tensor) for tensor in graph.initializer}
        own = {*constants, *(value.name for value in graph.input), *(name for node in nodes for name in node.outputs)}
        reads = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
        return Body(nodes, outputs, constants, tuple(name for name in reads if name not in own))

    def _node(self, node: Any) -> Node:
        values, tensors, bodies = {}, {}, {}
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute) if attribute.type else None
            if isinstance(value, onnx.TensorProto):
                tensors[attribute.name] = self._inner(value)
            elif isinstance(value, onnx.GraphProto):
                bodies[attribute.name] = self._body(value)
            else:
                values[attribute.name] = _plain(value)
        operator = node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"
        key, name = (
            _function_key(node.domain, node.op_type, node.overload),
            node.name or next(iter(node.output), operator),
        )
        ports, function = (tuple(node.input), tuple(node.output)), key if key in self.functions else ""
        return Node(name, operator, *ports, node.SerializeToString(), values, tensors, bodies, function)

    def nodes(self, nodes: Iterable[Any]) -> tuple[Node, ...]:
        return tuple(map(self._node, nodes))

    def array(self, tensor: Any, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
        dtype = dtype_of(tensor.data_type).numpy if dtype is None else dtype
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("an extent is negative")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return np.asarray(onnx.numpy_helper.to_array(tensor))
            entries = {entry.key: entry.value for entry in tensor.external_data}
            file, count = self._external(entries.get("location", "")), prod(tensor.dims)
            offset, in_byte = int(entries.get("offset", 0)), _IN_A_BYTE.get(dtype.name, 1)
            if not 0 <= offset <= file.stat().st_size - (nbytes := ceil_div(count * dtype.itemsize, in_byte)):
                raise ValueError(f"{file.name} is too short to hold it")
            if in_byte > 1:
                raw = np.fromfile(file, np.uint8, nbytes, offset=offset).tobytes()
                return self.array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw), dtype)
            return np.fromfile(file, dtype, count, offset=offset).reshape(tuple(tensor.dims))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read tensor {tensor.name!r} of {self.path or self.title}: {error}") from None

    def _external(self, location: str) -> Path:
        """A download cache links the model and its data into another folder, so the real model's folder counts too."""
        if self.path is None:
            raise ValueError("its data is external; pass the model's path instead")
        file = (self.path.parent / location).resolve()
        if not any(file.is_relative_to(folder) for folder in (self.path.parent.resolve(), self.path.resolve().parent)):
            raise ValueError(f"its external data {location!r} lies outside the model's folder")
        return file


def _plain(value: Any) -> Any:
    """None for what only onnx's own evaluator reads."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return (
        value.decode(errors="replace")
        if isinstance(value, bytes)
        else value
        if isinstance(value, int | float)
        else None
    )


def read(model: Path | bytes | Any) -> OnnxModel:
    """From a file, from its bytes, or from a ModelProto."""
    path = model if isinstance(model, Path) else None
    reader, proto = Reader(path.name if path else "the model", path), onnx.ModelProto()
    try:
        if isinstance(model, onnx.ModelProto):
            proto = model
            for tensor in model.graph.initializer:
                reader.add(tensor, tensor.name)
        else:
            with model.open("rb") if isinstance(model, Path) else BytesIO(model) as file:
                for tensor in initializers(file, proto):
                    reader.add(tensor, tensor.name)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise InputError(f"{path or reader.title} is truncated, or is not an ONNX model") from None
    graph = proto.graph
    if not graph.output or not proto.opset_import:
        raise InputError(f"{path or reader.title} is truncated, or is not an ONNX model: it lacks outputs or an opset")
    defaults = {*reader.constants, *reader.other_constants}
    functions = {_function_key(f.domain, f.name, f.overload): f.SerializeToString() for f in proto.functions}
    reader.functions, nodes = set(functions), []
    for node in in_running_order(graph.node):
        if node.op_type == "Constant" and node.domain in STANDARD and [a.name for a in node.attribute] == ["value"]:
            reader.add(node.attribute[0].t, next(iter(node.output), ""))
        else:
            nodes.append(node)
    records = reader.nodes(nodes)
    reader.adopt_codes(records, (value.name for value in (*graph.input, *graph.output)))
    definition = Definition(
        inputs=tuple(_port(value) for value in graph.input if value.name not in defaults),
        optional_inputs=tuple(_port(value) for value in graph.input if value.name in reader.constants),
        outputs=tuple(_port(value, is_output=True) for value in graph.output),
        nodes=records,
        opsets=opsets_of(proto.opset_import),
        functions=functions,
        other_constants=reader.other_constants,
    )
    source = OnnxModel(reader.title, definition, reader.constants)
    source.check_reads()
    return source

"""Reads a model file, and refuses one that is damaged, cyclic, or points outside its folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tilewright.dtypes import DType, parse_dtype
from tilewright.errors import InputError
from tilewright.frontends.onnx.streaming import initializers
from tilewright.graph.constants import constant
from tilewright.graph.views import View


class Unsupported(Exception):
    """A valid model needs what we lack. These are collected, so that one error can list them all."""


def dtype_of(element_type: int) -> DType:
    try:
        return parse_dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except (InputError, KeyError):
        known = element_type in onnx.TensorProto.DataType.values()
        raise Unsupported(f"type {onnx.TensorProto.DataType.Name(element_type) if known else element_type}") from None


@dataclass(frozen=True)
class Port:
    """A model's input. An extent is a number, or the name of one that is open; a missing shape is None."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None

    @staticmethod
    def of(value: Any) -> "Port":
        declared = value.type.tensor_type
        try:
            dtype = dtype_of(declared.elem_type)
        except Unsupported as reason:
            raise InputError(f"{value.name!r} has {reason}; inputs must be tensors of {', '.join(DType)}") from None
        extents = (
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
            for d in declared.shape.dim
        )
        return Port(value.name, dtype, tuple(extents) if declared.HasField("shape") else None)

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name} ({self.dtype} {shape})"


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


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path, self.proto = path, onnx.ModelProto()
        try:
            with path.open("rb") as file:
                self.initializers = self.constants(initializers(file, self.proto))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except DecodeError:
            raise InputError(f"{path} is truncated, or is not an ONNX model") from None
        graph = self.proto.graph
        if not graph.output or not self.proto.opset_import:
            raise InputError(f"{path} is truncated, or is not an ONNX model: it lacks outputs or an opset")
        self.nodes = in_running_order(graph.node)
        self.inputs = [Port.of(value) for value in graph.input if value.name not in self.initializers]
        self.optional_inputs = {value.name: value for value in graph.input if value.name in self.initializers}

    def constants(self, tensors: Iterable[Any]) -> dict[str, View | Unsupported]:
        views: dict[str, View | Unsupported] = {}
        for tensor in tensors:
            try:
                views[tensor.name] = constant(self.array(tensor), tensor.name)
            except Unsupported as reason:
                views[tensor.name] = reason
        return views

    def array(self, tensor: Any) -> NDArray[Any]:
        dtype = dtype_of(tensor.data_type).numpy
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("an extent is negative")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return np.asarray(onnx.numpy_helper.to_array(tensor))
            entries = {entry.key: entry.value for entry in tensor.external_data}
            file, count = self._external(entries.get("location", "")), prod(tensor.dims)
            offset = int(entries.get("offset", 0))
            if not 0 <= offset <= file.stat().st_size - count * dtype.itemsize:
                raise ValueError(f"{file.name} is too short to hold it")
            return np.fromfile(file, dtype, count, offset=offset).reshape(tuple(tensor.dims))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read tensor {tensor.name!r} of {self.path}: {error}") from None

    def _external(self, location: str) -> Path:
        """A download cache links the model and its data into another folder, so the real model's folder counts too."""
        file = (self.path.parent / location).resolve()
        if not any(file.is_relative_to(folder) for folder in (self.path.parent.resolve(), self.path.resolve().parent)):
            raise ValueError(f"its external data {location!r} lies outside the model's folder")
        return file

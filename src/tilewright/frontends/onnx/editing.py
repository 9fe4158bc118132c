"""A model's top graph, open for edits: its shapes, its constants, and who makes and reads each tensor."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tilewright.errors import InputError, unknown
from tilewright.frontends.onnx.loading import in_running_order

_LARGEST_INLINE = 2**31 - 2**26  # protobuf stops at 2 GiB


def _reads(node: Any) -> Iterator[str]:
    """Including what its branches and loop bodies take from outside."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for body in (attribute.g, *attribute.graphs):
            yield from (value.name for value in body.output)
            yield from (name for inner in body.node for name in _reads(inner))


def _names(graph: Any) -> Iterator[str]:
    yield from (value.name for value in (*graph.input, *graph.initializer))
    for node in graph.node:
        yield from (node.name, *node.output)
        yield from (name for each in node.attribute for body in (each.g, *each.graphs) for name in _names(body))


def attribute(node: Any, name: str, default: Any) -> Any:
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def operator(node: Any) -> str:
    """Empty for one outside the standard."""
    return str(node.op_type) if node.domain in ("", "ai.onnx") else ""


def _inferred_shapes(model: Any, given: Mapping[str, Sequence[int]]) -> dict[str, list[int | None]]:
    """None is an open extent. The `given` shapes of inputs guide the inference, and stay out of the model."""
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    inputs = {value.name: value.type.tensor_type.shape for value in sized.graph.input}
    for name, extents in given.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        if len(extents) != len(inputs[name].dim):
            raise InputError(f"the shape of {name!r} must have {len(inputs[name].dim)} extents, not {len(extents)}")
        for dim, extent in zip(inputs[name].dim, extents, strict=True):
            dim.dim_value = extent
    graph = onnx.shape_inference.infer_shapes(sized, data_prop=True).graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    return {
        name: [dim.dim_value if dim.dim_value > 0 else None for dim in each.shape.dim]
        for name, each in types.items()
        if each.HasField("shape")
    }


class EditableModel:
    """`makers` and `readers` give positions in `nodes`, and describe the model as it was loaded."""

    def __init__(self, path: Path, input_shapes: Mapping[str, Sequence[int]]) -> None:
        try:
            self.model = onnx.load(path, format="protobuf", load_external_data=False)
            self.graph = graph = self.model.graph
            if not graph.output or not self.model.opset_import:
                raise DecodeError
            self.nodes = list(in_running_order(graph.node))
            self.shapes = _inferred_shapes(self.model, input_shapes)
            onnx.load_external_data_for_model(self.model, str(path.parent))
        except DecodeError:
            raise InputError(f"{path} is truncated, or is not an ONNX model") from None
        except (OSError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        self.opset = next((each.version for each in self.model.opset_import if each.domain in ("", "ai.onnx")), 1)
        self.outputs = {value.name for value in graph.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.makers: dict[str, int] = {}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            self.makers |= dict.fromkeys(node.output, position)
            for name in dict.fromkeys(_reads(node)):
                self.readers[name].append(position)
            if operator(node) == "Constant" and (value := attribute(node, "value", None)):
                self.constants[node.output[0]] = value
            elif operator(node) == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
        self._taken = set(_names(graph))

    def fresh_name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted

    def add_constant(self, wanted: str, array: NDArray[Any]) -> str:
        tensor = onnx.numpy_helper.from_array(array, self.fresh_name(wanted))
        self.graph.initializer.append(tensor)
        self.constants[tensor.name] = self.graph.initializer[-1]
        if self.model.ir_version < 4:  # which lists every initializer as an input
            self.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        return str(tensor.name)

    def replace_nodes(self, nodes: Sequence[Any]) -> None:
        """Constants that were in use, and no longer are, go too."""
        needed, kept = set(self.outputs), []
        for node in reversed(nodes):
            if not (node.output and node.output[0] in self.constants and node.output[0] not in needed):
                needed.update(_reads(node))
                kept.append(onnx.NodeProto.FromString(node.SerializeToString()))
        del self.graph.node[:]
        self.graph.node.extend(reversed(kept))
        unused = {
            name for name in self.constants if name not in needed and (name not in self.shapes or self.readers[name])
        }
        made = {name for node in kept for name in node.output}
        stale = unused | (self.makers.keys() - made)
        for entries in (self.graph.initializer, self.graph.input, self.graph.value_info):
            for position in reversed([at for at, entry in enumerate(entries) if entry.name in stale]):
                del entries[position]

    def save(self, path: Path) -> None:
        """Weights past protobuf's limit go into a second file, named after the first."""
        is_large = sum(tensor.ByteSize() for tensor in self.graph.initializer) > _LARGEST_INLINE
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
                draft = Path(folder) / path.name
                onnx.save(self.model, draft, "protobuf", save_as_external_data=is_large, location=f"{path.name}.data")
                for file in sorted(draft.parent.iterdir(), reverse=True):  # the weights first
                    file.replace(path.parent / file.name)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}; choose a writable folder") from None
